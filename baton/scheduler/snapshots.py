"""Copies of a running request's cache, for others to start from.

None is worth a victim, so each is skipped when no page or slot is to be had.
"""

from functools import partial

from baton.scheduler.plan import Copy
from baton.scheduler.pool import Place, release
from baton.scheduler.request import Request, Room
from baton.scheduler.state import Ledger


class Snapshots:
    """For one plan."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._wanted: list[tuple[Request, int, int]] = []

    def want_checkpoint(self, request: Request, room: Room, position: int) -> None:
        """The request's row in this step ends at `position`."""
        assert room.slot is not None
        self._wanted.append((request, room.slot, position))

    def take_checkpoints(self) -> list[Copy]:
        """Call last, so that waiting requests have had the first pick of the slots."""
        slots, copies = self._ledger.slots, []
        for request, live, position in self._wanted[: slots.available]:
            copies.append(copy := Copy("state", live, slots.take(1)[0]))
            self._ledger.on_landing(partial(self._land_checkpoint, request, copy.target, position))
        return copies

    def fork(self, leader: Request, room: Room) -> list[Copy]:
        """Copy the partial page and the state, before the leader's first row changes them."""
        ledger, copies = self._ledger, []
        page, rest = divmod(len(leader.tokens) - 1, ledger.config.page_size)
        if rest and ledger.pages.available:
            copies.append(Copy("kv", room.pages[page], ledger.pages.take(1)[0]))
        if room.slot is not None and ledger.slots.available:
            copies.append(Copy("state", room.slot, ledger.slots.take(1)[0]))
        places = [(ledger.pages if c.kind == "kv" else ledger.slots, c.target) for c in copies]
        ledger.on_landing(partial(self._land_fork, leader, places, len(leader.tokens) - 1))
        return copies

    def _land_checkpoint(self, request: Request, slot: int, position: int) -> None:
        # Otherwise the row ran past the request's end, or its drafts were rejected.
        if position < len(request.tokens):
            self._ledger.cache.keep_checkpoint(request, slot, position)
        self._ledger.slots.release([slot])

    def _land_fork(self, leader: Request, places: list[Place], position: int) -> None:
        if leader.chain is not None:
            for pool, entry in places:
                pool.name(entry, leader.chain.key_at(leader.tokens, position))
        release(places)
        self._ledger.release_followers(leader)
