"""What a worker's step loop and gRPC service ask of the role that they host."""

import asyncio
import contextlib
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import ClassVar

from prometheus_client import Metric

from baton.sampling import Sample
from baton.scheduler.plan import Operation
from baton.settings import RoleName, Settings
from baton.v1 import worker_pb2 as pb
from baton.worker.loop import StepLoop
from baton.worker.wire import HEARTBEAT_SECONDS


class Link:
    """The way back to one router. Whatever is sent in one turn of the loop is one message."""

    def __init__(self) -> None:
        self._updates: list[pb.Update] = []
        self._pending = asyncio.Event()

    def send(self, update: pb.Update) -> None:
        self._updates.append(update)
        self._pending.set()

    async def next_message(self) -> pb.Updates:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._pending.wait(), HEARTBEAT_SECONDS)
        self._pending.clear()
        updates, self._updates = self._updates, []
        return pb.Updates(updates=updates)


class Role(ABC):
    name: ClassVar[RoleName]

    def __init__(self, loop: StepLoop, settings: Settings, worker_id: str, address: str) -> None:
        """Runs off the event loop, and may block."""
        self.loop = loop
        self.worker_id, self.address = worker_id, address
        self.links: dict[str, Link] = {}
        """For each request that is here, the router that sent it."""

    @abstractmethod
    def command(self, command: pb.Command, link: Link) -> None:
        """Anything but an abort. Raises `Refused`, having changed nothing."""

    @abstractmethod
    def abort(self, request_id: str) -> None:
        """The request is in `links`."""

    @abstractmethod
    def operate(self, operation: Operation) -> None:
        """Carry out a plan's cache operation."""

    @abstractmethod
    def metrics(self) -> Iterator[Metric]: ...

    def deliver(self, request_id: str, sample: Sample) -> None:
        raise AssertionError(f"a {self.name} worker sampled a token")

    def handshake(self) -> bytes | None:
        """What a peer needs to read this worker's pools, if it offers them."""
        return None

    def release(self, lease_id: str) -> bool:
        """End a lease. Whether it had held until now."""
        return False

    async def close(self) -> None:  # noqa: B027 (Only a role with links to peers has work here.)
        """The step loop has stopped."""
