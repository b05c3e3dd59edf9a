"""A worker's end of all its transfers: the caches that it lends, and its links to other workers."""

import asyncio
import time
from collections.abc import Callable
from typing import Protocol

from baton.cache.handoff import Handoff, Traffic
from baton.engine.engine import Engine
from baton.scheduler.plan import Extent
from kv_transfer.agents import Agents
from kv_transfer.handshake import Card
from kv_transfer.leases import Leases
from kv_transfer.source import Control, Source

_IDLE_SECONDS = 600


class Terms(Protocol):
    """The settings that bear on transfers."""

    @property
    def lease_seconds(self) -> float: ...

    @property
    def hang_seconds(self) -> float: ...

    @property
    def checksum_transfers(self) -> bool: ...


class Endpoint:
    def __init__(
        self, name: str, engine: Engine, dial: Callable[[str], Control], terms: Terms
    ) -> None:
        """Blocks."""
        self.agents = Agents(name, engine)
        self.card = self.agents.card.encode()
        self.leases = Leases(terms.lease_seconds)
        self.traffic = Traffic()
        self.terms = terms
        self._dial = dial
        self._sources: dict[str, Source] = {}

    def checksum(self, card: bytes, extent: Extent) -> int:
        """Of what the worker with this card reads of the extent. Blocks."""
        return self.agents.checksum_lent(Card.decode(card), extent)

    async def source_of(self, handoff: Handoff) -> Source:
        if handoff.source_id not in self._sources:
            # A new peer often replaces a dead one, whose link nothing else would close.
            await self.close(idle_seconds=_IDLE_SECONDS)
        if handoff.source_id not in self._sources:
            source = Source(handoff.source_id, self.agents, self._dial(handoff.source_address))
            self._sources[handoff.source_id] = source
            self.traffic.peers[handoff.source_id] = source.traffic
        return self._sources[handoff.source_id]

    async def close(self, idle_seconds: float = 0) -> None:
        """Close the links that have been unused for this long."""
        horizon = time.monotonic() - idle_seconds
        idle = [key for key, s in self._sources.items() if not s.pulls and s.last_used <= horizon]
        for key in idle:
            del self.traffic.peers[key]
        await asyncio.gather(*(self._sources.pop(key).close() for key in idle))
