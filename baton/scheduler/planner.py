"""Who gets into a step."""

from collections.abc import Sequence
from operator import attrgetter

from baton.scheduler.ledger import Ledger
from baton.scheduler.plan import Plan, Receive, Row, row_kind
from baton.scheduler.request import (
    Decoding,
    Preempted,
    Prefilled,
    Prefilling,
    Receiving,
    Request,
    Room,
    Waiting,
    prefill_end,
)

MAX_OVERTAKES = 8
"""How often a waiting request may be passed, and how far past the queue's head a plan looks."""


class Planner:
    """Makes one plan. Requests change state as they are planned, without waiting for results."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._config = ledger.config
        self._step = ledger.planned_step + 1
        self._budget = ledger.config.token_budget
        self._rows: list[Row] = []

    def plan(self) -> Plan:
        ledger = self._ledger
        if self._config.mixing:
            self._decode()
        for request in list(ledger.running):
            self._prefill(request)
        self._admit()
        if not self._config.mixing and not self._rows:
            self._decode()
        if self._rows:
            ledger.planned_step = self._step
        operations, ledger.operations = ledger.operations, []
        return Plan(self._step, sorted(self._rows, key=attrgetter("kind")), operations)

    def _decode(self) -> None:
        if self._config.prefill_only:
            return
        width = self._config.width
        for request in list(self._ledger.running):
            state = request.state
            if self._budget < width:
                return
            if not isinstance(state, Prefilled | Decoding) or not request.wants_more:
                continue
            offset = request.next_offset
            reserve = state.reserve if isinstance(state, Decoding) else 0
            if self._claim(request, state.room, offset + max(reserve, width)):
                resumed = offset < request.admitted_length
                tokens = request.tokens[-1:] if resumed else None
                self._add_row(request, state.room, offset, width, tokens, (), produces=width)
                request.state = Decoding(state.room)

    def _prefill(self, request: Request) -> None:
        state = request.state
        if not isinstance(state, Prefilling) or self._budget == 0:
            return
        start, end = state.computed, self._prefill_end(request)
        stop = min(end, start + self._budget)
        if not self._claim(request, state.room, stop):
            return
        tokens, successors = request.tokens[start:stop], request.tokens[start + 1 : stop + 1]
        produces = 1 if stop == len(request.tokens) else 0
        self._add_row(request, state.room, start, stop - start, tokens, successors, produces)
        request.state = Prefilled(state.room) if stop == end else Prefilling(state.room, stop)

    def _prefill_end(self, request: Request) -> int:
        return prefill_end(len(request.tokens), self._config.prefill_only)

    def _admit(self) -> None:
        ledger = self._ledger
        passed: list[Waiting] = []
        while len(passed) < min(len(ledger.waiting), MAX_OVERTAKES) and ledger.has_seat_and_slot:
            request = ledger.waiting[len(passed)]
            assert isinstance(request.state, Waiting)
            if self._fits(request):
                self._start(request)
                for state in passed:
                    state.overtaken += 1
            else:
                passed.append(request.state)
            if any(state.overtaken >= MAX_OVERTAKES for state in passed):
                return

    def _fits(self, request: Request) -> bool:
        """Whether the whole prompt fits beside what the running requests will need next.

        So half-done prompts never wait for each other's pages, and a victim doesn't come straight
        back to take the page that it was evicted for.
        """
        if self._budget == 0 and not request.receive:
            return False
        ledger = self._ledger
        needed = self._config.pages_for(self._prefill_end(request))
        if not self._config.prefill_only:
            needed += len(ledger.running)
        for other in ledger.running:
            if isinstance(other.state, Prefilling):
                needed += ledger.missing_pages(other.state.room, self._prefill_end(other))
        return needed <= len(ledger.pages.free)

    def _start(self, request: Request) -> None:
        ledger, receive = self._ledger, request.receive
        room = ledger.admit(request)
        if receive:
            length = len(request.tokens)
            room.pages += ledger.pages.take(ledger.missing_pages(room, length))
            extent = ledger.extent(room, prefill_end(length, handed_off=True))
            ledger.operations.append(Receive(request.id, extent))
            request.state = Receiving(room)
        else:
            request.state = Prefilling(room)
            self._prefill(request)

    def _claim(self, request: Request, room: Room, tokens: int) -> bool:
        """Grow the room to hold `tokens`, evicting if need be. False: not in this step."""
        ledger = self._ledger
        missing = ledger.missing_pages(room, tokens)
        if missing == 0:
            return True
        while missing > len(ledger.pages.free):
            # Pages that are on their way back may be enough, so one victim at a time.
            if ledger.leaving or not self._preempt_for(request):
                return False
        room.pages += ledger.pages.take(missing)
        return True

    def _preempt_for(self, request: Request) -> bool:
        """Evict the youngest request that is younger than this one. So the oldest always moves.

        A request that has the worker to itself has nobody to wait for, and is evicted itself.
        """
        ledger = self._ledger
        alone = len(ledger.requests) - len(ledger.waiting) == 1
        for victim in reversed(ledger.running):
            if victim is request and not alone:
                break
            state = victim.state
            if not isinstance(state, Prefilling | Prefilled | Decoding):
                continue
            if state.room.last_step != self._step:
                ledger.preemptions += 1
                ledger.evict(victim, Preempted(state.room))
                return victim is not request
        return False

    def _add_row(
        self,
        request: Request,
        room: Room,
        offset: int,
        length: int,
        tokens: Sequence[int] | None,
        successors: Sequence[int],
        produces: int,
    ) -> None:
        row = Row(
            request_id=request.id,
            kind=row_kind(offset, length, request.admitted_length, self._config.width),
            offset=offset,
            length=length,
            known=1 if tokens is None else len(tokens),
            tokens=tokens,
            successors=successors,
            samples=produces > 0,
            seat=self._ledger.seats[request],
            slot=room.slot,
            new_pages=room.pages[room.named_pages :],
            held_pages=len(room.pages),
        )
        self._rows.append(row)
        self._budget -= length
        room.named_pages, room.last_step = len(room.pages), self._step
        if produces:
            request.unreported.append(produces)
