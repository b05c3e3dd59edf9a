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
    slots = None if scheduler.config.slots is None else scheduler.slots
    has_seat = scheduler.free_req_indices.available and (slots is None or slots.available)
    if has_seat or not scheduler.waiting or (scheduler.leaving and slots and not slots.available):
        return
    seats = min(scheduler.config.max_rows, slots.capacity if slots else scheduler.config.max_rows)
    most = max(1, seats // 2)
    for victim in reversed(scheduler.running):
        if victim.group.seats > most and isinstance(victim.state, Decoding):
            break
    else:
        return
    for request in scheduler.waiting[:_LOOKAHEAD]:
        state = request.state
        if not isinstance(state, Waiting) or request.group.seats:
            continue
        # One that is short of pages would leave the seat to the victim's own group.
        if state.shortage is None or state.shortage.pages <= scheduler.pages.available:
            scheduler.preempt(victim, victim.state.allocation)
            victim.turn, request.turn = sorted([victim.turn, request.turn], reverse=True)
            scheduler.waiting.sort(key=TURN)
            return
