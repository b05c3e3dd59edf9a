"""How clients' requests share a worker's seats, however many choices each has."""

import itertools
from weakref import WeakValueDictionary

from baton.scheduler.request import Decoding, RequestGroup, Turn, Waiting
from baton.scheduler.state import TURN, SchedulerState

RESUMED = 0
"""The round of requests that another worker had begun. It comes before all others."""
_LOOKAHEAD = 8


class FairQueue:
    """Fair queuing: a group has one choice in each round, and a new one joins the next round."""

    def __init__(self, scheduler: SchedulerState) -> None:
        self._scheduler = scheduler
        self._arrivals = itertools.count()
        self._groups = WeakValueDictionary[str, RequestGroup]()

    def take(self, group_id: str | None, resumed: bool) -> tuple[Turn, RequestGroup]:
        group = self._groups.setdefault(group_id, RequestGroup()) if group_id else RequestGroup()
        if resumed:
            return Turn(RESUMED, next(self._arrivals)), group
        group.round = 1 + max(group.round, self._scheduler.round)
        return Turn(group.round, next(self._arrivals)), group


def share_seats(scheduler: SchedulerState) -> None:
    """A group with over half of the seats gives one up to a group that has none."""
    if scheduler.free_req_indices.available or not scheduler.waiting:
        return
    most = max(1, scheduler.config.max_rows // 2)
    for victim in reversed(scheduler.running):
        if victim.group.seats > most and isinstance(victim.state, Decoding):
            break
    else:
        return
    for request in scheduler.waiting[:_LOOKAHEAD]:
        # One that is short of pages would leave the seat to the victim's own group.
        fits = isinstance(request.state, Waiting) and request.state.shortage is None
        if fits and not request.group.seats:
            scheduler.preempt(victim, victim.state.allocation)
            victim.turn, request.turn = sorted([victim.turn, request.turn], reverse=True)
            scheduler.waiting.sort(key=TURN)
            return
