"""The router's connection to one worker: one stream, shared by all of its requests."""

import asyncio
import time
from collections.abc import Callable
from typing import Self

import grpc

from baton.v1 import worker_pb2 as pb
from baton.v1.worker_pb2_grpc import WorkerStub

CALL_TIMEOUT_SECONDS = 2.0
_CHANNEL_OPTIONS = [
    ("grpc.enable_http_proxy", 0),
    ("grpc.max_receive_message_length", -1),
    # Otherwise a new worker inherits the reconnection back-off of a dead one at its address.
    ("grpc.use_local_subchannel_pool", 1),
]

Inbox = asyncio.Queue[tuple["Link", pb.Update | None]]
"""What a request hears from its workers. None means that the link broke."""


class Link:
    def __init__(self, channel: grpc.aio.Channel, worker: pb.Description) -> None:
        self.worker = worker
        self.prompt_tokens = 0
        """The prompts of the requests that are open here, summed."""
        self.heard_at = time.monotonic()
        self._channel = channel
        self._stub = WorkerStub(channel)
        self._open: dict[str, tuple[Inbox, int]] = {}
        self._outbox: list[pb.Command] = []
        self._outbox_filled = asyncio.Event()

    @classmethod
    async def connect(cls, address: str) -> Self | None:
        """None if no worker answers there."""
        channel = grpc.aio.insecure_channel(address, _CHANNEL_OPTIONS)
        worker = None
        try:
            worker = await WorkerStub(channel).Describe(pb.Empty(), timeout=CALL_TIMEOUT_SECONDS)
            return cls(channel, worker)
        except grpc.RpcError:
            return None
        finally:
            if worker is None:
                await channel.close()

    @property
    def requests(self) -> int:
        return len(self._open)

    def open(self, request_id: str, inbox: Inbox, prompt_tokens: int) -> None:
        """Deliver this request's updates to `inbox`, and count it as load."""
        self._open[request_id] = inbox, prompt_tokens
        self.prompt_tokens += prompt_tokens

    def forget(self, request_id: str) -> None:
        if request_id in self._open:
            self.prompt_tokens -= self._open.pop(request_id)[1]

    def send(self, command: pb.Command) -> None:
        """Never waits, so it is safe in a task that is being cancelled."""
        self._outbox.append(command)
        self._outbox_filled.set()

    def abort(self, request_id: str) -> None:
        self.forget(request_id)
        self.send(pb.Command(request_id=request_id, abort=pb.Empty()))

    async def scrape(self) -> str:
        """The worker's metrics, or nothing if it doesn't answer in time."""
        try:
            return (await self._stub.Scrape(pb.Empty(), timeout=CALL_TIMEOUT_SECONDS)).text
        except (grpc.RpcError, grpc.aio.UsageError):
            return ""

    async def run(self, on_break: Callable[[], None]) -> None:
        """Carry commands and updates until the stream breaks or this task is cancelled."""
        call = self._stub.Exchange()
        writer = asyncio.create_task(self._write(call))
        try:
            async for message in call:
                self.heard_at = time.monotonic()
                for update in message.updates:
                    if entry := self._open.get(update.request_id):
                        entry[0].put_nowait((self, update))
        except grpc.RpcError:
            pass
        finally:
            on_break()
            for inbox, _ in self._open.values():
                inbox.put_nowait((self, None))
            writer.cancel()
            await self._channel.close()

    async def _write(self, call: grpc.aio.StreamStreamCall) -> None:
        while await self._outbox_filled.wait():
            self._outbox_filled.clear()
            commands, self._outbox = self._outbox, []
            try:
                await call.write(pb.Commands(commands=commands))
            except (grpc.RpcError, asyncio.InvalidStateError):
                return  # The reader sees the same break.
