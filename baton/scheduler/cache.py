"""The prefix cache: what a request can start from, and what it leaves for others."""

from dataclasses import dataclass, field

from baton.scheduler.config import SchedulerConfig
from baton.scheduler.keys import Key
from baton.scheduler.pool import Place, Pool
from baton.scheduler.request import Allocation, Request, Retracted


@dataclass(slots=True)
class Hit:
    """The cache of a request's first `tokens` tokens, wherever its parts are."""

    tokens: int = 0
    pages: list[Place] = field(default_factory=list)
    state: Place | None = None
    matched: list[Place] = field(default_factory=list)
    """All the full pages that match. Past the deepest checkpoint, they can't be gone on from."""


@dataclass(frozen=True, slots=True)
class CacheEvents:
    """For each key that has come or gone, whether a tier has it now."""

    pages: dict[Key, bool]
    checkpoints: dict[Key, bool]


class Cache:
    def __init__(self, config: SchedulerConfig) -> None:
        self._config = config
        self.pages, self.slots = Pool(config.pages - 1), Pool((config.slots or 1) - 1)
        self.host_pages = Pool(config.host_pages, host=True)
        self.host_slots = Pool(config.host_slots, host=True)

    def match(self, request: Request, host: bool = True) -> Hit:
        """A hit never covers the last token, which a row must feed to get logits."""
        size = self._config.page_size
        end = len(request.tokens) - 1
        pages = [self.pages, self.host_pages] if host else [self.pages]
        slots = [self.slots, self.host_slots] if host else [self.slots]
        keys, matched = [], []
        if request.hashes is not None and not request.cold:
            keys = request.hashes.extend(request.tokens, end)[: end // size]
        for key in keys:
            if (place := _find(key, pages)) is None:
                break
            matched.append(place)

        if isinstance(request.state, Retracted):
            copy = request.state.copy
            rest = copy.pages[len(matched) : self._config.pages_for(end)]
            return Hit(end, matched + rest, copy.state, matched)
        recurrent = self._config.slots is not None
        if request.hashes is not None and not request.cold and len(matched) == len(keys) and end:
            key = request.hashes.key_at(request.tokens, end)  # A leader's, for its followers.
            tail, state = _find(key, pages), _find(key, slots)
            if end % size and tail and (state or not recurrent):
                return Hit(end, [*matched, tail], state, matched)
        for count in range(len(matched), 0, -1):
            if (state := _find(keys[count - 1], slots)) or not recurrent:
                return Hit(count * size, matched[:count], state, matched)
        return Hit(matched=matched)

    def settle(self, request: Request, allocation: Allocation, tokens: int) -> None:
        """The allocation's first `tokens` tokens are written: cache their full pages."""
        count = tokens // self._config.page_size
        if request.hashes is not None and count > allocation.settled_pages:
            keys = request.hashes.extend(request.tokens, tokens)
            for index in range(allocation.settled_pages, count):
                self.pages.name(allocation.pages[index], keys[index])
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
                for pool in (self.pages, self.slots, self.host_pages, self.host_slots):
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

        return CacheEvents(report(self.pages, self.host_pages), report(self.slots, self.host_slots))


def _find(key: Key, tiers: list[Pool]) -> Place | None:
    for pool in tiers:
        if (entry := pool.ids.get(key)) is not None:
            return Place(pool, entry)
    return None
