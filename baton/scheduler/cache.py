"""The prefix cache: what a request can start from, and what it leaves for others."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from baton.scheduler.config import SchedulerConfig
from baton.scheduler.keys import Key
from baton.scheduler.kinds import Kind
from baton.scheduler.pool import Place, Pool
from baton.scheduler.request import Allocation, Request, Retracted


@dataclass(slots=True)
class Hit:
    """The cache of a request's first `tokens` tokens, wherever its parts are."""

    tokens: int = 0
    pages: list[Place] = field(default_factory=list)
    window: list[Place] = field(default_factory=list)
    """For the same tokens as the last of `pages`."""
    state: Place | None = None
    matched: list[Place] = field(default_factory=list)
    """All the full pages that match. Going on from one takes its window and its state too."""


@dataclass(frozen=True, slots=True)
class CacheEvents:
    """For each key that has come or gone, whether a tier has it now."""

    pages: dict[Key, bool]
    checkpoints: dict[Key, bool]


class Cache:
    def __init__(self, config: SchedulerConfig) -> None:
        self._config = config
        self.pages, self.slots = Pool(config.pages - 1), Pool((config.slots or 1) - 1, "state")
        self.window_pages = Pool(config.window_pages - 1, "window")
        self.host_pages = Pool(config.host_pages, host=True)
        self.host_window_pages = Pool(config.host_window_pages, "window", host=True)
        self.host_slots = Pool(config.host_slots, "state", host=True)
        self.device = {pool.kind: pool for pool in (self.pages, self.window_pages, self.slots)}
        on_host = self.host_pages, self.host_window_pages, self.host_slots
        self.host = {pool.kind: pool for pool in on_host}

    def match(self, request: Request, host: bool = True) -> Hit:
        """The longest prefix that every cache group can serve.

        A hit never covers the last token, which a row must feed to get logits.
        """
        size = self._config.page_size
        end = len(request.tokens) - 1
        hashes = None if request.cold else request.hashes
        keys = hashes.extend(request.tokens, end)[: end // size] if hashes else []
        matched = self.find_run("kv", keys, host)

        if isinstance(request.state, Retracted):
            copy = request.state.copy
            rest = copy.pages[len(matched) : self._config.pages_for(end)]
            window = [copy.window[place] for place in self._config.window_at(end)]
            return Hit(end, matched + rest, window, copy.state, matched)
        found, ends = list(matched), range(len(matched) * size, 0, -size)
        if hashes and len(matched) == len(keys) and end % size:
            keys.append(hashes.key_at(request.tokens, end))  # A leader's, for its followers.
            found += self.find_run("kv", keys[-1:], host)
        for tokens in [end, *ends] if len(found) > len(matched) else ends:
            count, places = self._config.pages_for(tokens), self._config.window_at(tokens)
            state = self.find_run("state", [keys[count - 1]], host)
            if state or self._config.slots is None:
                window = self.find_run("window", (keys[at] for at in reversed(places)), host)
                if len(window) == len(places):
                    return Hit(
                        tokens, found[:count], window[::-1], next(iter(state), None), matched
                    )
        return Hit(matched=matched)

    def find_run(self, kind: Kind, keys: Iterable[Key], host: bool) -> list[Place]:
        """Where the keys are cached, up to the first that isn't."""
        tiers = [self.device[kind], self.host[kind]] if host else [self.device[kind]]
        places = []
        for key in keys:
            if (place := _find(key, tiers)) is None:
                break
            places.append(place)
        return places

    def settle(self, request: Request, allocation: Allocation, tokens: int) -> None:
        """The allocation's first `tokens` tokens are written: cache their full pages."""
        count, window = tokens // self._config.page_size, allocation.window
        if request.hashes is not None and count > allocation.settled_pages:
            keys = request.hashes.extend(request.tokens, tokens)
            for index in range(allocation.settled_pages, count):
                self.pages.name(allocation.pages[index], keys[index])
            first = max(allocation.settled_pages, window.first)
            for index, page in enumerate(window.between(first, count), first):
                self.window_pages.name(page, keys[index])
            allocation.settled_pages = count

    def keep_checkpoint(self, request: Request, slot: int, position: int) -> None:
        """A held slot has the state after exactly `position` tokens, and won't change."""
        if request.hashes is None:
            return
        key = request.hashes.key_at(request.tokens, position)
        self.slots.name(slot, key)
        if position < request.admitted_length:
            request.checkpoints.append(key)
            return
        if request.latest_checkpoint and request.latest_checkpoint != key:
            self.slots.forget(request.latest_checkpoint)
        request.latest_checkpoint = key

    def purge(self, request: Request) -> None:
        """Uncache all that the request has read or written, now and when its steps complete."""
        if request.hashes is not None:
            keys = list(request.hashes.keys)
            if request.admitted_length > 1:  # Where forks start.
                keys.append(request.hashes.key_at(request.tokens, request.admitted_length - 1))
            for key in keys:
                for pool in (*self.device.values(), *self.host.values()):
                    pool.forget(key)
        request.hashes = None

    def changes(self, everything: bool) -> CacheEvents:
        """Those since the last call; or, leaving those for the next, all that is cached."""

        def report(device: Pool, host: Pool) -> dict[Key, bool]:
            if everything:
                return dict.fromkeys([*device.ids, *host.ids], True)
            keys = device.changed | host.changed
            device.changed, host.changed = set(), set()
            return {key: key in device.ids or key in host.ids for key in keys}

        self.window_pages.changed.clear()  # A router goes by the full layers' pages.
        self.host_window_pages.changed.clear()
        return CacheEvents(report(self.pages, self.host_pages), report(self.slots, self.host_slots))


def _find(key: Key, tiers: list[Pool]) -> Place | None:
    for pool in tiers:
        if (entry := pool.ids.get(key)) is not None:
            return Place(pool, entry)
    return None
