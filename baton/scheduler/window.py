"""How running requests share the window pages.

Each has a quota: the most that its next row can need. While the quotas fit the pool, every request
can go on. A prompt's chunk may take more, which it gives back when its step completes.
"""

from collections.abc import Collection, Sequence

from baton.scheduler.config import SchedulerConfig
from baton.scheduler.pool import Place, Pool
from baton.scheduler.request import Receiving, Request, WindowTable


class WindowPages:
    def __init__(self, config: SchedulerConfig, pool: Pool) -> None:
        self._config, self._pool = config, pool
        most = config.window.most_pages(config.width) if config.window else 0
        self._most = min(most, pool.capacity)

    def quota(self, request: Request) -> int:
        tokens = request.next_offset + self._config.width
        return min(self._most, self._config.pages_for(tokens))

    def unpromised(self, running: Sequence[Request]) -> int:
        """Below 0, requests have grown, and one has to go."""
        return self._pool.capacity - sum(map(self.promised, running)) if self._most else 0

    def promised(self, request: Request) -> int:
        """While it receives, a request also holds the window that it has offered."""
        if not isinstance(state := request.state, Receiving):
            return self.quota(request)
        return self.quota(request) + self.count(state.sources, state.allocation.window.pages)

    def growth(self, running: Sequence[Request], most: int | None = None) -> int:
        """What the short requests' quotas may yet gain, if none gains over `most` pages."""
        if not self._most:
            return 0
        lasts = (min(self._most, self._config.pages_for(each.max_length)) for each in running)
        gains = (max(0, last - self.quota(each)) for each, last in zip(running, lasts, strict=True))
        return sum(gain if most is None else min(gain, most) for gain in gains)

    def count(self, places: Sequence[Place], but: Collection[int]) -> int:
        """Of the places that are pages of this pool."""
        return len({entry for pool, entry in places if pool is self._pool}.difference(but))

    def chunk_limit(self, table: WindowTable, start: int, others: int) -> int:
        """Where a chunk has to end. It leaves a page for each of the others' next rows."""
        spare = max(0, self._pool.available - others)
        pages = max(table.end + spare, start // self._config.page_size + 1)
        return pages * self._config.page_size

    def grow(self, table: WindowTable, tokens: int) -> bool:
        """To hold the last of `tokens` tokens, if there are pages for it."""
        missing = self._config.pages_for(tokens) - table.end
        if missing > self._pool.available:
            return False
        table.pages += self._pool.take(max(0, missing))
        return True

    def slide(self, table: WindowTable, position: int) -> None:
        """Give back the pages that no row from `position` on can see."""
        first = max(table.first, self._config.window_at(position).start)
        for place, page in enumerate(table.between(table.first, first), table.first):
            if any(place in window for window in table.worth_caching):
                self._pool.release([page])
            else:  # Or one long prompt would push every other window out of the cache.
                self._pool.discard(page)
        del table.pages[: first - table.first]
        table.first = first
