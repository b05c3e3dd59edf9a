"""The link to one peer that this worker reads from."""

import time
from collections import Counter
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Protocol

from baton.cache.handoff import PeerTraffic
from baton.cache.layout import Kind
from baton.scheduler.plan import Extent
from kv_transfer import transport
from kv_transfer.agent import Agent, Remote
from kv_transfer.handshake import Card, TransferError


class Control(Protocol):
    """The messages that go beside the data. They raise ConnectionError if the peer is lost."""

    async def handshake(self) -> bytes: ...

    async def checksum(self, extent: Extent) -> int: ...

    async def renew(self, lease_id: str) -> bool: ...

    async def release(self, lease_id: str) -> bool: ...

    async def close(self) -> None: ...


class Source:
    """It has its own thread, so that a stuck peer holds up no other."""

    def __init__(self, agent: Agent, control: Control) -> None:
        self.control = control
        self.traffic = PeerTraffic()
        self.pulls = 0
        self.last_used = time.monotonic()
        self._agent = agent
        self._thread = ThreadPoolExecutor(1, "baton-pull")
        self._card: Card | None = None
        self._remote: Remote | None = None

    async def shake_hands(self) -> None:
        if self._card is None:
            card = Card.decode(await self.control.handshake())
            card.check_pairs_with(self._agent.card)
            self._card = card

    def read(self, source: Extent, target: Extent) -> Future[tuple[Counter[Kind], float]]:
        """The bytes and seconds. Until the future is done or cancelled, the target is in use."""
        return self._thread.submit(self._read, source, target)

    async def close(self) -> None:
        self._thread.submit(self._disconnect)
        self._thread.shutdown(wait=False)
        await self.control.close()

    def _read(self, source: Extent, target: Extent) -> tuple[Counter[Kind], float]:
        assert self._card is not None
        size, traffic = self._agent.measure(target).total(), self.traffic
        self._remote = self._remote or self._agent.connect(self._card)
        probing = not traffic.transport and size >= transport.LEAST_BYTES
        tcp_bytes = transport.tcp_bytes_received() if probing else 0
        started = time.monotonic()
        try:
            moved = self._agent.read(self._remote, source, target)
        except TransferError:
            self._disconnect()  # The next read starts afresh.
            raise
        seconds = time.monotonic() - started
        traffic.bytes += size
        traffic.seconds += seconds
        if probing:
            same_host = self._card.host == self._agent.card.host
            traffic.transport = transport.name_transport(tcp_bytes, size, same_host)
        return moved, seconds

    def _disconnect(self) -> None:
        remote, self._remote = self._remote, None
        if remote is not None:
            self._agent.disconnect(remote)
