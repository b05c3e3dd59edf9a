"""The agents of all a worker's ranks, as one. Each rank reads its own share for itself."""

from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import wait
from typing import Any, TypeVar

from baton.engine.engine import Engine
from baton.engine.rank import Rank
from baton.scheduler.kinds import Kind
from baton.scheduler.plan import Extent
from kv_transfer import transport
from kv_transfer.agent import Agent
from kv_transfer.board import LeaseBoard
from kv_transfer.handshake import AgentMetadata, RankMetadata
from kv_transfer.plan import Route

T = TypeVar("T")


class Agents:
    """Its methods block."""

    def __init__(self, name: str, engine: Engine, backend: str) -> None:
        self._executor = engine.executor
        ranks = self._executor.everywhere("any", _start, name, backend)
        self.metadata = AgentMetadata(ranks, engine.identity)
        self.board: LeaseBoard = self._executor.first.agent.board

    def connect(self, peer: str, metadata: AgentMetadata) -> None:
        self._on_all(_call, Agent.connect, peer, metadata.ranks)

    def disconnect(self, peer: str) -> None:
        self._on_all(_call, Agent.disconnect, peer)

    def read(self, peer: str, source: Extent, target: Extent, hosts: Sequence[str]) -> str:
        """Given the peer's `hosts`, also finds the transport: the slowest, if they differ."""
        found = set(self._on_all(_read, peer, source, target, hosts))
        return next(name for name in ("tcp", "", "rdma", "local") if name in found)

    def sees_lease(self, peer: str, lease_id: str) -> bool:
        first: Agent = self._executor.first.agent
        return first.sees_lease(peer, lease_id)

    def measure(self, extent: Extent) -> Counter[Kind]:
        """Its bytes, over all the ranks."""
        total = Counter[Kind]()
        for region in self.metadata.ranks[0].regions:
            entries = len(extent.entries(region.kind))
            total[region.kind] += entries * region.entry_bytes * len(self.metadata.ranks)
        return total

    def checksum_read(self, peer: str, source: Extent, target: Extent) -> int:
        return sum(self._on_all(_call, Agent.checksum_read, peer, source, target))

    def checksum_lent(self, reader: AgentMetadata, source: Extent) -> int:
        ours = [rank.regions for rank in self.metadata.ranks]
        routes = [Route(number, rank.regions, ours) for number, rank in enumerate(reader.ranks)]
        return sum(self._on_all(_call, Agent.checksum_lent, routes, source))

    def _on_all(self, function: Callable[..., T], *arguments: Any) -> list[T]:
        """Even after a failure on one rank, this waits for the rest, which may still be writing."""
        others = self._executor.tell_others("any", function, *arguments)
        try:
            own = function(self._executor.first, *arguments)
        finally:
            wait(others)
        return [own, *(future.result() for future in others)]


def _start(rank: Rank, name: str, backend: str) -> RankMetadata:
    rank.agent = Agent(name, rank.runner.pools, rank.number, backend)
    return rank.agent.metadata


def _call(rank: Rank, method: Callable[..., Any], *arguments: Any) -> Any:
    return method(rank.agent, *arguments)


def _read(rank: Rank, peer: str, source: Extent, target: Extent, hosts: Sequence[str]) -> str:
    agent: Agent = rank.agent
    tcp_bytes = transport.tcp_bytes_received() if hosts else 0
    moved = agent.read(peer, source, target)
    if not hosts:
        return ""
    return transport.name_transport(tcp_bytes, moved, same_host=set(hosts) == {agent.metadata.host})
