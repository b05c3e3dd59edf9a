"""One request's cache arriving: each chunk as it is published, then the lease's confirmation."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace

from baton.cache.handoff import Handoff
from baton.scheduler.plan import Extent, Receive
from kv_transfer.endpoint import Endpoint
from kv_transfer.handshake import TransferError
from kv_transfer.source import Read, Source

_SLOWEST_BYTES_PER_SECOND = 10**7


class Pull:
    """`on_failure` hears at once why the cache won't come, unless the pull was cancelled.

    `on_end` is always called, once, with whether the cache is whole: but only when nothing more can
    be written to the target. A read can't be cancelled, so that may be much later.
    """

    def __init__(
        self,
        endpoint: Endpoint,
        receive: Receive,
        on_failure: Callable[[str], None],
        on_end: Callable[[bool], None],
    ) -> None:
        self._endpoint, self._target = endpoint, receive.extent
        self._on_failure, self._on_end = on_failure, on_end
        self._pages = receive.first_page  # How many are here.
        self._handoffs = asyncio.Queue[Handoff]()
        self._reading: Future[Read] | None = None
        self._source: Source | None = None
        self._task = asyncio.create_task(self._run())
        self._task.add_done_callback(self._end)

    @property
    def writing(self) -> bool:
        """Whether bytes may still arrive in the target."""
        return self._reading is not None and not self._reading.done()

    def add(self, handoff: Handoff) -> None:
        if not handoff.partial:
            rest = replace(self._target, pages=self._target.pages[self._pages :])
            self._endpoint.traffic.late_bytes += self._endpoint.agents.measure(rest).total()
        self._handoffs.put_nowait(handoff)

    def cancel(self) -> None:
        self._task.cancel()

    async def _run(self) -> None:
        handoff = await self._handoffs.get()
        self._source = source = self._endpoint.source_of(handoff)
        source.pulls += 1
        async with asyncio.TaskGroup() as tasks:
            renewing = tasks.create_task(self._renew(source, handoff))
            await source.handshake()
            while handoff.partial:
                await self._read(source, handoff)
                handoff = await self._handoffs.get()
            confirmed = await self._read(source, handoff)
            renewing.cancel()
        # A read knows nothing of who owns the pages. Only a lease that outlasted every read shows
        # that they were this request's throughout.
        if confirmed:  # After `on_end`, so that the request's first step doesn't wait for the call.
            self._task.add_done_callback(lambda _: source.release_soon(handoff.lease_id))
        elif not await source.control.release(handoff.lease_id):
            raise TransferError("the lease ended before the read did")

    async def _renew(self, source: Source, handoff: Handoff) -> None:
        while handoff.lease_seconds:
            await asyncio.sleep(handoff.lease_seconds / 4)
            if not await source.control.renew(handoff.lease_id):
                raise TransferError("the lease ended before the read did")

    async def _read(self, source: Source, handoff: Handoff) -> bool:
        """Whether this was the last read, and the source's board showed the lease after it."""
        theirs, ours = handoff.extent, self._target
        count = len(theirs.pages)
        whole = (theirs.tokens, count) == (ours.tokens, len(ours.pages))
        if count > len(ours.pages) or not (whole or handoff.partial):
            raise TransferError(
                f"the hand-off has {theirs.tokens} tokens in {count} pages, "
                f"not {ours.tokens} in {len(ours.pages)}"
            )
        new = slice(self._pages, count)
        # Only the last hand-off has the state and the window, whose start may be cached here.
        cached = max(0, len(theirs.window_pages) - len(ours.window_pages))
        part = replace(theirs, pages=theirs.pages[new], window_pages=theirs.window_pages[cached:])
        target = replace(ours, pages=ours.pages[new])
        if handoff.partial:
            target = Extent(theirs.tokens, target.pages, None)
        self._reading = source.read(part, target, None if handoff.partial else handoff.lease_id)
        size = self._endpoint.agents.measure(target).total()
        patience = self._endpoint.config.hang_seconds + size / _SLOWEST_BYTES_PER_SECOND
        reading = asyncio.wrap_future(self._reading)
        try:
            while not reading.done():  # Waiting behind reads that do end is no fault.
                before = source.traffic.bytes
                await asyncio.wait([reading], timeout=patience)
                if not reading.done() and source.traffic.bytes == before:
                    raise TransferError(f"a read has been stuck for {patience:.0f} s")
        finally:
            reading.cancel()  # Only one that hasn't begun obeys.
        moved, seconds, confirmed = reading.result()
        self._pages = max(self._pages, count)
        self._endpoint.traffic.bytes += moved
        self._endpoint.traffic.seconds += seconds
        if self._endpoint.config.checksum_transfers:
            await source.check(part, target)
            self._endpoint.traffic.checked_bytes += size
        return confirmed

    def _end(self, task: asyncio.Task[None]) -> None:
        error = None if task.cancelled() else task.exception()
        while isinstance(error, ExceptionGroup):
            error = error.exceptions[0]
        if error is not None:
            self._endpoint.traffic.failures += 1
            self._on_failure(str(error) or repr(error))

        def end() -> None:
            if self._source is not None:
                self._source.pulls -= 1
            self._on_end(error is None and not task.cancelled())

        if self._reading is None or not self.writing:
            end()
        else:
            loop = task.get_loop()
            self._reading.add_done_callback(lambda _: loop.call_soon_threadsafe(end))
