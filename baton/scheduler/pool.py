"""Pages or slots, by id: who holds each, and which cached prefix it has."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from baton.scheduler.keys import Key
from baton.scheduler.kinds import Kind


class Pool:
    """An id is free, held, or idle: held by nobody, but cached until it is the longest unused."""

    def __init__(self, capacity: int, kind: Kind = "kv", host: bool = False) -> None:
        """The ids start at 1. On the device, 0 is scratch, for padding rows."""
        self.capacity, self.kind, self.host = capacity, kind, host
        # Last in, first out: memory that is never needed is never touched.
        self.free = list(range(capacity, 0, -1))
        self.holders: dict[int, int] = {}
        self.idle: OrderedDict[int, None] = OrderedDict()
        self.ids: dict[Key, int] = {}
        self.changed: set[Key] = set()
        """The keys that have come or gone since the owner last emptied this."""
        self._keys: dict[int, Key] = {}

    @property
    def available(self) -> int:
        return self.capacity - len(self.holders)

    @property
    def usage(self) -> float:
        return len(self.holders) / (self.capacity or 1)

    def take(self, count: int) -> list[int]:
        """Ids to write to."""
        while len(self.free) < count:
            self.unname(next(iter(self.idle)))
        taken = [self.free.pop() for _ in range(count)]
        self.holders.update(dict.fromkeys(taken, 1))
        return taken

    def share(self, ids: Iterable[int]) -> None:
        """Hold ids to read from."""
        for entry in ids:
            self.idle.pop(entry, None)
            self.holders[entry] = self.holders.get(entry, 0) + 1

    def release(self, ids: Sequence[int]) -> None:
        # A page is no use without those before it, so the last is the first to be evicted.
        for entry in reversed(ids):
            self.holders[entry] -= 1
            if self.holders[entry] == 0:
                del self.holders[entry]
                if entry in self._keys:
                    self.idle[entry] = None
                else:
                    self.free.append(entry)

    def discard(self, entry: int) -> None:
        """Release an id that is the first to evict, if it stays cached."""
        self.release([entry])
        if entry in self.idle:
            self.idle.move_to_end(entry, last=False)

    def name(self, entry: int, key: Key) -> None:
        """Cache a held id whose content is final. It replaces any older copy."""
        if (older := self.ids.get(key)) != entry:
            if older is not None:
                self.unname(older)
            self.ids[key], self._keys[entry] = entry, key
            self.changed.add(key)

    def unname(self, entry: int) -> None:
        if (key := self._keys.pop(entry, None)) is not None:
            del self.ids[key]
            self.changed.add(key)
            if entry in self.idle:
                del self.idle[entry]
                self.free.append(entry)

    def forget(self, key: Key) -> None:
        if key in self.ids:
            self.unname(self.ids[key])


class Place(NamedTuple):
    pool: Pool
    entry: int


def release(places: Sequence[Place]) -> None:
    for pool, entry in reversed(places):
        pool.release([entry])
