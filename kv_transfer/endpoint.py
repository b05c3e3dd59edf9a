"""A worker's end of all its transfers: the caches that it lends, and its links to other workers."""

import asyncio
from collections.abc import Callable
from typing import Protocol

from baton.cache.handoff import Handoff, Traffic
from baton.engine.engine import Engine
from baton.scheduler.plan import Extent
from kv_transfer.agents import Agents
from kv_transfer.handshake import AgentMetadata
from kv_transfer.leases import LeaseManager
from kv_transfer.source import Control, Source


class TransferConfig(Protocol):
    """The settings that bear on transfers."""

    lease_seconds: float
    hang_seconds: float
    checksum_transfers: bool

    @property
    def nixl_backend(self) -> str: ...


class Endpoint:
    def __init__(
        self, name: str, engine: Engine, dial: Callable[[str], Control], config: TransferConfig
    ) -> None:
        """Blocks."""
        self.agents = Agents(name, engine, config.nixl_backend)
        self.metadata = self.agents.metadata.encode()
        self.leases = LeaseManager(config.lease_seconds, self.agents.board)
        self.traffic = Traffic()
        self.config = config
        self._dial = dial
        self._sources: dict[str, Source] = {}
        self._watchers: dict[str, asyncio.Task[None]] = {}

    def checksum(self, metadata: bytes, extent: Extent) -> int:
        """Of what the worker with this metadata reads of the extent. Blocks."""
        return self.agents.checksum_lent(AgentMetadata.decode(metadata), extent)

    def source_of(self, handoff: Handoff) -> Source:
        peer = handoff.source_id
        if peer not in self._sources:
            self._sources[peer] = Source(peer, self.agents, self._dial(handoff.source_address))
            self._watchers[peer] = asyncio.create_task(self._close_when_lost(peer))
            self.traffic.peers[peer] = self._sources[peer].traffic
        return self._sources[peer]

    async def close(self) -> None:
        self.agents.board.erase_all()  # The pools may be freed while the process lives on.
        for watcher in self._watchers.values():
            watcher.cancel()
        await asyncio.gather(*(source.close() for source in self._sources.values()))

    async def _close_when_lost(self, peer: str) -> None:
        source = self._sources[peer]
        await source.control.until_lost()
        await source.disconnect_when_unused()
        del self._sources[peer], self._watchers[peer], self.traffic.peers[peer]
        await source.close()
