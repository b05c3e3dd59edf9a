"""The link to one peer that this worker reads from."""

import asyncio
import contextlib
import time
from collections import Counter
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple, Protocol

from baton.cache.handoff import PeerTraffic
from baton.scheduler.kinds import Kind
from baton.scheduler.plan import Extent
from kv_transfer.agents import Agents
from kv_transfer.handshake import AgentMetadata, TransferError
from kv_transfer.transport import LEAST_BYTES

_POLL_SECONDS = 0.1


class Control(Protocol):
    """The messages that go beside the data. They raise ConnectionError if the peer is lost."""

    async def handshake(self) -> bytes: ...

    async def checksum(self, metadata: bytes, extent: Extent) -> int: ...

    async def renew(self, lease_id: str) -> bool: ...

    async def release(self, lease_id: str) -> bool: ...

    async def until_lost(self) -> None: ...

    async def close(self) -> None: ...


class Read(NamedTuple):
    moved: Counter[Kind]
    seconds: float
    confirmed: bool
    """The lease was seen to stand after the last byte had come."""


class Source:
    """It has its own thread, so that a stuck peer holds up no other."""

    def __init__(self, name: str, agents: Agents, control: Control) -> None:
        self.control = control
        self.traffic = PeerTraffic()
        self.pulls = 0
        self._name, self._agents = name, agents
        self._thread = ThreadPoolExecutor(1, "baton-pull")
        self._metadata: AgentMetadata | None = None
        self._connected = False
        self._releasing: set[asyncio.Task[None]] = set()

    async def handshake(self) -> None:
        if self._metadata is None:
            metadata = AgentMetadata.decode(await self.control.handshake())
            metadata.check_pairs_with(self._agents.metadata)
            self._metadata = metadata

    def read(self, source: Extent, target: Extent, lease_id: str | None) -> Future[Read]:
        """Then look for the lease, if given. Until done or cancelled, the target is in use."""
        return self._thread.submit(self._read, source, target, lease_id)

    def release_soon(self, lease_id: str) -> None:
        async def release() -> None:
            with contextlib.suppress(ConnectionError):  # Then the lease expires.
                await self.control.release(lease_id)

        self._releasing.add(task := asyncio.create_task(release()))
        task.add_done_callback(self._releasing.discard)

    async def check(self, source: Extent, target: Extent) -> None:
        """That what was read is what is there."""
        here = self._thread.submit(self._agents.checksum_read, self._name, source, target)
        there = self.control.checksum(self._agents.metadata.encode(), source)
        if len(set(await asyncio.gather(asyncio.wrap_future(here), there))) > 1:
            raise TransferError("the checksums at the two ends differ")

    async def disconnect_when_unused(self) -> None:
        """A peer that was only cut off may be pulled from meanwhile, which connects it again."""
        while self.pulls or self._connected:
            if self.pulls:
                await asyncio.sleep(_POLL_SECONDS)
            else:
                await asyncio.wrap_future(self._thread.submit(self._disconnect))

    async def close(self) -> None:
        self._thread.submit(self._disconnect)
        self._thread.shutdown(wait=False)
        for task in self._releasing:
            task.cancel()
        await self.control.close()

    def _read(self, source: Extent, target: Extent, lease_id: str | None) -> Read:
        assert self._metadata is not None
        traffic = self.traffic
        moved = self._agents.measure(target)
        least_bytes = LEAST_BYTES * len(self._agents.metadata.ranks)
        probing = not traffic.transport and moved.total() >= least_bytes
        hosts = [rank.host for rank in self._metadata.ranks if probing]
        try:
            if not self._connected:
                self._connected = True
                self._agents.connect(self._name, self._metadata)
            started = time.monotonic()
            found = self._agents.read(self._name, source, target, hosts)
            seconds = time.monotonic() - started
            confirmed = lease_id is not None and self._agents.sees_lease(self._name, lease_id)
        except TransferError:
            self._disconnect()  # The next read starts afresh.
            raise
        traffic.transport = traffic.transport or found
        traffic.bytes += moved.total()
        traffic.seconds += seconds
        return Read(moved, seconds, confirmed)

    def _disconnect(self) -> None:
        if self._connected:
            self._connected = False
            self._agents.disconnect(self._name)
