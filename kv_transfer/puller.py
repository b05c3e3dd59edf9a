"""The receiving end of a hand-off: shake hands, read, then confirm the lease."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Protocol, TypeVar

from baton.cache.layout import Kind
from baton.scheduler.plan import Extent
from kv_transfer.agent import Agent, Remote
from kv_transfer.handshake import Card, TransferError

T = TypeVar("T")
_IDLE_SECONDS = 600


class Control(Protocol):
    """The messages that go beside the data. They raise ConnectionError if the peer is lost."""

    async def handshake(self) -> bytes: ...

    async def release(self, lease_id: str) -> bool: ...

    async def close(self) -> None: ...


@dataclass(frozen=True, slots=True)
class Handoff:
    source_id: str
    source_address: str
    lease_id: str
    extent: Extent


class _Source:
    """The link to one peer. It has its own thread, so that a stuck peer holds up no other."""

    def __init__(self, agent: Agent, control: Control) -> None:
        self._agent, self._control = agent, control
        self._thread = ThreadPoolExecutor(1, "baton-pull")
        self._turn = asyncio.Lock()
        self._remote: Remote | None = None
        self.pulls = 0
        self.last_used = time.monotonic()

    async def pull(self, handoff: Handoff, target: Extent) -> Counter[Kind]:
        self.pulls += 1
        try:
            moved = await self._read(handoff.extent, target)
            # A read knows nothing of who owns the pages. Only a lease that outlasted it shows
            # that they were still this request's.
            if not await self._control.release(handoff.lease_id):
                raise TransferError("the lease ended before the read did")
            return moved
        except ConnectionError as error:
            raise TransferError(str(error)) from error
        finally:
            self.pulls -= 1
            self.last_used = time.monotonic()

    async def close(self) -> None:
        await self._disconnect()
        await self._control.close()
        self._thread.shutdown(wait=False)

    async def _read(self, source: Extent, target: Extent) -> Counter[Kind]:
        async with self._turn:
            if self._remote is None:
                card = Card.decode(await self._control.handshake())
                self._remote = await self._in_thread(self._agent.connect, card)
            try:
                return await self._in_thread(self._agent.read, self._remote, source, target)
            except TransferError:
                await self._disconnect()  # The next pull starts afresh.
                raise

    async def _disconnect(self) -> None:
        remote, self._remote = self._remote, None
        if remote is not None:
            await self._in_thread(self._agent.disconnect, remote)

    async def _in_thread(self, function: Callable[..., T], *arguments: object) -> T:
        return await asyncio.wrap_future(self._thread.submit(function, *arguments))


class Puller:
    def __init__(self, agent: Agent, dial: Callable[[str], Control]) -> None:
        self._agent, self._dial = agent, dial
        self._sources: dict[str, _Source] = {}

    async def pull(self, handoff: Handoff, target: Extent) -> Counter[Kind]:
        """Returns the bytes moved. Never cancel it: the target is in use until it has ended."""
        if handoff.source_id not in self._sources:
            # A new peer often replaces a dead one, whose link nothing else would close.
            await self.close(idle_seconds=_IDLE_SECONDS)
        if handoff.source_id not in self._sources:
            control = self._dial(handoff.source_address)
            self._sources[handoff.source_id] = _Source(self._agent, control)
        return await self._sources[handoff.source_id].pull(handoff, target)

    async def close(self, idle_seconds: float = 0) -> None:
        """Close the links that have been unused for this long."""
        horizon = time.monotonic() - idle_seconds
        idle = [key for key, s in self._sources.items() if not s.pulls and s.last_used <= horizon]
        await asyncio.gather(*(self._sources.pop(key).close() for key in idle))
