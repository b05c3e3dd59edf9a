"""What goes to the host tier when a request ends or is retracted."""

from collections.abc import Sequence

from baton.scheduler.cache import Cache
from baton.scheduler.config import SchedulerConfig
from baton.scheduler.keys import Key
from baton.scheduler.kinds import Kind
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
        """All that the rows planned so far leave: the partial pages and the live state too."""
        allocation, window = self._allocation, self._allocation.window
        count = self._config.pages_for(self._request.next_offset)
        keys = self._keys + [None] * (count - len(self._keys))
        window_pages = window.between(window.first, count)
        window_keys = keys[window.first :][: len(window_pages)]
        if (
            self._affordable("kv", keys) < count
            or self._affordable("window", window_keys) < len(window_keys)
            or (allocation.slot is not None and not self._cache.host_slots.available)
        ):
            return False
        self.copy.pages = self._keep("kv", allocation.pages, keys)
        kept = self._keep("window", window_pages, window_keys)
        self.copy.window = dict(enumerate(kept, window.first))
        if allocation.slot is not None:
            self.copy.state = self._claim("state", allocation.slot, None)
        return True

    def keep(self) -> None:
        """The full pages, windows and checkpoints, as far as they fit. Never the live state."""
        request, window = self._request, self._allocation.window
        self._keep("kv", self._allocation.pages, self._keys[: self._affordable("kv", self._keys)])
        window_pages = window.between(window.first, len(self._keys))
        window_keys = self._keys[window.first :][: len(window_pages)]
        if self._affordable("window", window_keys) == len(window_keys):
            self._keep("window", window_pages, window_keys)
        earlier = [at for places in window.worth_caching for at in places if at < window.first]
        self._keep_cached("window", [self._keys[at] for at in earlier if at < len(self._keys)])
        self._keep_cached("state", [request.latest_checkpoint, *reversed(request.checkpoints)])

    def _affordable(self, kind: Kind, keys: Sequence[Key | None]) -> int:
        pool = self._cache.host[kind]
        spare = pool.available
        for count, key in enumerate(keys):
            if key is None or pool.ids.get(key) not in pool.holders:
                spare -= 1
            if spare < 0:
                return count
        return len(keys)

    def _keep(self, kind: Kind, pages: Sequence[int], keys: Sequence[Key | None]) -> list[Place]:
        pool = self._cache.host[kind]
        there = [None if key is None else pool.ids.get(key) for key in keys]
        pool.share(entry for entry in there if entry)  # First, so that no claim evicts them.
        places = []
        for page, key, entry in zip(pages, keys, there, strict=False):
            if entry:
                self.copy.held.append(Place(pool, entry))
            places.append(Place(pool, entry) if entry else self._claim(kind, page, key))
        return places

    def _keep_cached(self, kind: Kind, keys: Sequence[Key | None]) -> None:
        """What the request has left in the device's cache, and no longer holds."""
        device, host = self._cache.device[kind], self._cache.host[kind]
        for key in dict.fromkeys(keys):
            if key is None or key in host.ids or not host.available:
                continue
            if entry := device.ids.get(key):
                device.share([entry])
                self.copy.held.append(Place(device, entry))
                self._claim(kind, entry, key)

    def _claim(self, kind: Kind, source: int, key: Key | None) -> Place:
        pool = self._cache.host[kind]
        (target,) = pool.take(1)
        self.copies.append(Copy(kind, source, target, to_host=True))
        place = Place(pool, target)
        self.copy.held.append(place)
        if key is not None:
            self.copy.names.append((place, key))
        return place
