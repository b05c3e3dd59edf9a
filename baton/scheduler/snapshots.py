"""Copies of a running request's cache, for others to start from.

None is worth a victim, so each is skipped when no page or slot is to be had.
"""

from baton.scheduler.kinds import Kind
from baton.scheduler.plan import Copy
from baton.scheduler.pool import Place, release
from baton.scheduler.request import Allocation, Request
from baton.scheduler.state import SchedulerState


class Snapshots:
    """For one plan."""

    def __init__(self, scheduler: SchedulerState) -> None:
        self._scheduler = scheduler
        self._wanted: list[tuple[Request, Allocation, int]] = []

    def want_checkpoint(self, request: Request, allocation: Allocation, position: int) -> None:
        """The request's row in this step may end at `position`, which is a page's end."""
        self._wanted.append((request, allocation, position))

    def take_checkpoints(self) -> list[Copy]:
        """Call last, so that waiting requests have had the first pick of the slots."""
        slots = self._scheduler.slots
        copies = []
        for request, allocation, position in self._wanted[: slots.available]:
            assert allocation.slot is not None
            (slot,) = slots.take(1)
            copies.append(Copy("state", allocation.slot, slot))
            self._scheduler.on_completion(
                self._complete_checkpoint, request, allocation, slot, position, first=True
            )
        return copies

    def fork(self, leader: Request, allocation: Allocation) -> list[Copy]:
        """Copy the partial pages and the state, before the leader's first row changes them."""
        scheduler = self._scheduler
        sources: dict[Kind, list[int]] = {"state": [allocation.slot] if allocation.slot else []}
        page, rest = divmod(len(leader.tokens) - 1, scheduler.config.page_size)
        if rest:
            sources["kv"] = allocation.pages[page : page + 1]
            sources["window"] = allocation.window.between(page, page + 1)
        copies = []
        for kind, pool in scheduler.cache.device.items():
            if sources.get(kind) and pool.available:
                copies.append(Copy(kind, sources[kind][0], pool.take(1)[0]))
        scheduler.on_completion(self._complete_fork, leader, copies, len(leader.tokens) - 1)
        return copies

    def _complete_checkpoint(
        self, request: Request, allocation: Allocation, slot: int, position: int
    ) -> None:
        """Call before the step's pages are settled: the state is right if it filled that page."""
        # If the drafts before it filled the page, the row has gone on from there.
        began_before = allocation.settled_pages * self._scheduler.config.page_size < position
        # Otherwise the row ran past the request's end, or its drafts were rejected.
        reached = position < len(request.tokens)
        if began_before and reached:
            self._scheduler.cache.keep_checkpoint(request, slot, position)
        self._scheduler.slots.release([slot])

    def _complete_fork(self, leader: Request, copies: list[Copy], position: int) -> None:
        places = [Place(self._scheduler.cache.device[copy.kind], copy.target) for copy in copies]
        if leader.hashes is not None:
            for pool, entry in places:
                pool.name(entry, leader.hashes.key_at(leader.tokens, position))
        release(places)
        self._scheduler.release_followers(leader)
