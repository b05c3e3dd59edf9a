"""What goes to the host tier when a request ends or is retracted."""

from typing import Literal

from baton.scheduler.cache import Cache
from baton.scheduler.config import SchedulerConfig
from baton.scheduler.keys import Key
from baton.scheduler.plan import Copy
from baton.scheduler.pool import Place
from baton.scheduler.request import Allocation, HostCopy, Request


class Offloader:
    """Claims host pages and slots for one request. Pages that are there already are shared."""

    def __init__(
        self, config: SchedulerConfig, cache: Cache, request: Request, allocation: Allocation
    ) -> None:
        self.copy = HostCopy()
        self.copies: list[Copy] = []
        self._config, self._cache = config, cache
        self._request, self._allocation = request, allocation
        end = len(request.tokens) - 1
        keys = request.hashes.extend(request.tokens, end) if request.hashes else []
        self._keys: list[Key | None] = [*keys[: end // config.page_size]]

    def retract(self) -> bool:
        """All that the rows planned so far leave: the partial page and the live state too."""
        cache, slot = self._cache, self._allocation.slot
        count = self._config.pages_for(self._request.next_offset)
        keys = self._keys + [None] * (count - len(self._keys))
        if self._affordable(keys) < count or (slot is not None and not cache.host_slots.available):
            return False
        self._keep_pages(keys)
        if slot is not None:
            self.copy.state = self._claim("state", slot, None)
        return True

    def keep(self) -> None:
        """The full pages and the checkpoints, as far as they fit. Never the live state."""
        cache, request = self._cache, self._request
        self._keep_pages(self._keys[: self._affordable(self._keys)])
        for key in dict.fromkeys([request.latest_checkpoint, *reversed(request.checkpoints)]):
            if key is None or key in cache.host_slots.ids or not cache.host_slots.available:
                continue
            if slot := cache.slots.ids.get(key):
                cache.slots.share([slot])
                self.copy.held.append(Place(cache.slots, slot))
                self._claim("state", slot, key)

    def _affordable(self, keys: list[Key | None]) -> int:
        pool = self._cache.host_pages
        spare = pool.available
        for count, key in enumerate(keys):
            if key is None or pool.ids.get(key) not in pool.holders:
                spare -= 1
            if spare < 0:
                return count
        return len(keys)

    def _keep_pages(self, keys: list[Key | None]) -> None:
        pool = self._cache.host_pages
        there = [None if key is None else pool.ids.get(key) for key in keys]
        pool.share(entry for entry in there if entry)  # First, so that no claim evicts them.
        for page, key, entry in zip(self._allocation.pages, keys, there, strict=False):
            if entry:
                self.copy.held.append(Place(pool, entry))
            self.copy.pages.append(Place(pool, entry) if entry else self._claim("kv", page, key))

    def _claim(self, kind: Literal["kv", "state"], source: int, key: Key | None) -> Place:
        pool = self._cache.host_pages if kind == "kv" else self._cache.host_slots
        (target,) = pool.take(1)
        self.copies.append(Copy(kind, source, target, to_host=True))
        place = Place(pool, target)
        self.copy.held.append(place)
        if key is not None:
            self.copy.names.append((place, key))
        return place
