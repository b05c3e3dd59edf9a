"""The router's connection to one worker: one stream, shared by all of its requests."""

import asyncio
import enum
import time
from collections.abc import Callable
from typing import Self

import grpc

from baton.v1 import worker_pb2 as pb
from baton.v1.worker_pb2_grpc import WorkerStub
from baton.worker.wire import HEARTBEAT_SECONDS, credentials, open_channel
from router.dispatch.placement import WorkerView

CALL_TIMEOUT_SECONDS = 2.0
UNRESPONSIVE_BEATS = 3


class WorkerLoss(enum.Enum):
    BROKEN = enum.auto()
    """The worker died, hung or can't be reached."""
    LEAVING = enum.auto()
    """The worker is draining, and another can take over."""


Listener = Callable[[pb.Update | WorkerLoss], None]


class WorkerLink:
    def __init__(self, channel: grpc.aio.Channel, worker: pb.Description, secret: str) -> None:
        self.worker = worker
        self.view = WorkerView(worker)
        self.status = pb.Status()
        """The latest that the worker sent."""
        self.listed = True
        self.last_message_at = time.monotonic()
        self._channel = channel
        self._metadata = credentials(secret)
        self._stub = WorkerStub(channel)
        self._listeners: dict[str, Listener] = {}
        self._loads: dict[str, int] = {}
        self._outbox: list[pb.Command] = []
        self._outbox_filled = asyncio.Event()
        self._missed_beats = 0

    @classmethod
    async def connect(cls, address: str, secret: str) -> Self | None:
        """None if no worker of this cluster answers there."""
        channel = open_channel(address)
        worker = None
        try:
            worker = await WorkerStub(channel).Describe(
                pb.Empty(), timeout=CALL_TIMEOUT_SECONDS, metadata=credentials(secret)
            )
            return cls(channel, worker, secret)
        except grpc.RpcError:
            return None
        finally:
            if worker is None:
                await channel.close()

    @property
    def requests(self) -> int:
        return len(self._listeners)

    @property
    def in_service(self) -> bool:
        return self.listed and not self.status.draining

    @property
    def unresponsive(self) -> bool:
        """It may have hung, though it is too early to give it up."""
        return self._missed_beats >= UNRESPONSIVE_BEATS

    def open(self, command: pb.Command, listener: Listener, tokens: int) -> None:
        """Send a new request, count it as load, and tell `listener` what becomes of it."""
        self._listeners[command.request_id] = listener
        self.view.requests += 1
        self.set_load(command.request_id, tokens)
        self.send(command)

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

    def notify_all(self, loss: WorkerLoss) -> None:
        for request_id in list(self._listeners):
            if listener := self._listeners.get(request_id):  # One may have closed another.
                listener(loss)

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
        self, hang_seconds: float, on_drain: Callable[[], None], on_break: Callable[[], None]
    ) -> None:
        """Carry commands and updates until the stream breaks, falls silent or is cancelled."""
        call = self._stub.Exchange(metadata=self._metadata)
        jobs = self._read(call, on_drain), self._write(call), self._await_silence(hang_seconds)
        tasks = [asyncio.create_task(job) for job in jobs]
        try:
            await next(asyncio.as_completed(tasks))
        except (grpc.RpcError, asyncio.InvalidStateError):
            pass
        finally:
            for task in tasks:
                task.cancel()
            on_break()
            self.notify_all(WorkerLoss.BROKEN)
            await self._channel.close()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _read(self, call: grpc.aio.StreamStreamCall, on_drain: Callable[[], None]) -> None:
        async for message in call:
            self._missed_beats = 0
            self.last_message_at = time.monotonic()
            self.view.update(message)
            # Sliced, since iterating over a repeated field ends by raising an exception.
            for update in message.updates[:]:
                if listener := self._listeners.get(update.request_id):
                    listener(update)
            if message.HasField("status"):
                self.status = message.status
                if self.status.draining:
                    on_drain()

    async def _write(self, call: grpc.aio.StreamStreamCall) -> None:
        while await self._outbox_filled.wait():
            self._outbox_filled.clear()
            commands, self._outbox = self._outbox, []
            await call.write(pb.Commands(commands=commands))

    async def _await_silence(self, seconds: float) -> None:
        # Beats are counted, not timed, so that a router that was itself held up blames nobody.
        while self._missed_beats * HEARTBEAT_SECONDS <= seconds:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            self._missed_beats += 1
