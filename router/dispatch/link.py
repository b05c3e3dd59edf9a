"""The router's connection to one worker: one stream, shared by all of its requests."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import grpc

from baton.v1 import worker_pb2 as pb
from baton.v1.worker_pb2_grpc import WorkerStub
from baton.worker.wire import HEARTBEAT_SECONDS, credentials, open_channel
from router.dispatch.placement import WorkerView

CALL_TIMEOUT_SECONDS = 2.0
UNRESPONSIVE_BEATS = 3


@dataclass(frozen=True, slots=True)
class Crash:
    """The worker died, hung or can't be reached."""

    alone: bool
    """It had the choices of no other request."""
    seated: bool
    """This request came early enough to have been running, rather than waiting for a seat."""


class DrainNotice:
    """The decode worker wants its requests taken elsewhere."""


Listener = Callable[[pb.Update | Crash | DrainNotice], None]


class WorkerLink:
    def __init__(
        self, channel: grpc.aio.Channel, worker: pb.Description, secret: str, flow: asyncio.Event
    ) -> None:
        self.worker = worker
        self.view = WorkerView(worker)
        self.status = pb.Status()
        """The latest that the worker sent."""
        self.listed = True
        self.groups = [self]
        """The links to its worker's attention groups, this one included."""
        self.last_message_at = time.monotonic()
        self._channel, self._flow = channel, flow
        self._metadata = credentials(secret)
        self._stub = WorkerStub(channel)
        self._listeners: dict[str, Listener] = {}
        self._loads: dict[str, int] = {}
        self._outbox: list[pb.Command] = []
        self._outbox_filled = asyncio.Event()
        self._missed_beats = 0

    @classmethod
    async def connect(cls, address: str, secret: str, flow: asyncio.Event) -> Self | None:
        """None if no worker of this cluster answers there."""
        channel = open_channel(address)
        worker = None
        try:
            worker = await WorkerStub(channel).Describe(
                pb.Empty(), timeout=CALL_TIMEOUT_SECONDS, metadata=credentials(secret)
            )
            return cls(channel, worker, secret, flow)
        except grpc.RpcError:
            return None
        finally:
            if worker is None:
                await channel.close()

    @property
    def requests(self) -> int:
        return len(self._listeners)

    @property
    def usable(self) -> bool:
        """A group can't step without the others."""
        return self.listed and len(self.groups) >= self.worker.groups

    @property
    def in_service(self) -> bool:
        alike = all(link.worker.role == self.worker.role for link in self.groups)
        return self.usable and alike and not any(link.status.draining for link in self.groups)

    @property
    def next_role(self) -> str:
        """Its role, once any flip is over."""
        return self.status.next_role or self.worker.role

    @property
    def unresponsive(self) -> bool:
        """It may have hung, though it is too early to give it up."""
        return self._missed_beats >= UNRESPONSIVE_BEATS

    def listen(self, request_id: str, listener: Listener, tokens: int) -> None:
        """Count a new request as load, and tell `listener` what becomes of it."""
        self._listeners[request_id] = listener
        self.view.requests += 1
        self.view.unreported_tokens += tokens
        self.set_load(request_id, tokens)

    def set_load(self, request_id: str, tokens: int) -> None:
        self.view.tokens += tokens - self._loads.get(request_id, 0)
        self._loads[request_id] = tokens

    def forget(self, request_id: str) -> None:
        if self._listeners.pop(request_id, None):
            self.view.requests -= 1
            self.view.tokens -= self._loads.pop(request_id)

    def send(self, command: pb.Command) -> None:
        """Never waits, so it is safe in a task that is being cancelled."""
        self._outbox.append(command)
        self._outbox_filled.set()

    def abort(self, request_id: str) -> None:
        self.forget(request_id)
        self.send(pb.Command(request_id=request_id, abort=pb.Empty()))

    def announce_drain(self) -> None:
        for request_id in list(self._listeners):
            self._tell(request_id, DrainNotice())

    async def flip(self, role: str) -> None:
        """A worker that doesn't answer keeps its role."""
        with contextlib.suppress(grpc.RpcError, grpc.aio.UsageError):
            await self._stub.Flip(
                pb.NextRole(role=role), timeout=CALL_TIMEOUT_SECONDS, metadata=self._metadata
            )
            self.status.next_role = role

    async def scrape(self) -> str:
        """The worker's metrics, or nothing if it doesn't answer in time."""
        try:
            answer = await self._stub.Scrape(
                pb.Empty(), timeout=CALL_TIMEOUT_SECONDS, metadata=self._metadata
            )
        except (grpc.RpcError, grpc.aio.UsageError):
            return ""
        return answer.text

    async def run(
        self, hang_seconds: float, on_change: Callable[[], None], on_break: Callable[[], None]
    ) -> None:
        """Carry commands and updates until the stream breaks, falls silent or is cancelled."""
        call = self._stub.Exchange(metadata=self._metadata)
        jobs = self._read(call, on_change), self._write(call), self._await_silence(hang_seconds)
        tasks = [asyncio.create_task(job) for job in jobs]
        try:
            await next(asyncio.as_completed(tasks))
        except (grpc.RpcError, asyncio.InvalidStateError):
            pass
        finally:
            for task in tasks:
                task.cancel()
            on_break()
            self._announce_crash()
            await self._channel.close()
            await asyncio.gather(*tasks, return_exceptions=True)

    def _announce_crash(self) -> None:
        attempts = [attempt_id for link in self.groups for attempt_id in link._listeners]
        requests = {attempt_id.rpartition(".")[0] for attempt_id in attempts}
        alone = len(requests) == 1 and not any(link.status.foreign_requests for link in self.groups)
        for place, request_id in enumerate(list(self._listeners)):
            self._tell(request_id, Crash(alone, seated=place < self.worker.seats))

    def _tell(self, request_id: str, loss: Crash | DrainNotice) -> None:
        if listener := self._listeners.get(request_id):  # Another may have closed it.
            listener(loss)

    async def _read(self, call: grpc.aio.StreamStreamCall, on_change: Callable[[], None]) -> None:
        async for message in call:
            await self._flow.wait()
            self._missed_beats = 0
            self.last_message_at = time.monotonic()
            self.view.update(message)
            # Sliced, since iterating over a repeated field ends by raising an exception.
            for update in message.updates[:]:
                if listener := self._listeners.get(update.request_id):
                    listener(update)
            if message.HasField("status"):
                was = self.status.draining, self.worker.role
                self.status = message.status
                self.worker.role = self.status.role
                if self.status.draining or was != (False, self.worker.role):
                    on_change()

    async def _write(self, call: grpc.aio.StreamStreamCall) -> None:
        while await self._outbox_filled.wait():
            await self._flow.wait()
            self._outbox_filled.clear()
            commands, self._outbox = self._outbox, []
            await call.write(pb.Commands(commands=commands))

    async def _await_silence(self, seconds: float) -> None:
        # Beats are counted, not timed, so that a router that was itself held up blames nobody.
        while self._missed_beats * HEARTBEAT_SECONDS <= seconds:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            self._missed_beats += 1
