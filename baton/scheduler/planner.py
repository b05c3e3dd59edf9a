"""Who gets into a step."""

from collections.abc import Sequence
from operator import attrgetter

from baton.scheduler.admission import Admission
from baton.scheduler.fairness import share_seats
from baton.scheduler.plan import Copy, Plan, Row, RowKind, prefill_end, row_kind
from baton.scheduler.request import Allocation, Decoding, Prefilled, Prefilling, Request
from baton.scheduler.snapshots import Snapshots
from baton.scheduler.state import TURN, SchedulerState

_DECODABLE = (Decoding, Prefilled)
DECODE = RowKind.DECODE


class Planner:
    """Makes one plan. Requests change state as they are planned, without waiting for results."""

    def __init__(self, scheduler: SchedulerState, width: int) -> None:
        self._scheduler = scheduler
        self._config = scheduler.config
        self._width = width
        self._step = scheduler.planned_step + 1
        self._budget = scheduler.config.token_budget
        self._rows: list[Row] = []
        self._before: list[Copy] = []
        self._snapshots = Snapshots(scheduler)

    def plan(self) -> Plan:
        scheduler, mixing = self._scheduler, self._config.mixing
        share_seats(scheduler)
        if mixing:
            self._decode(list(scheduler.running))
        for request in sorted(scheduler.filling, key=TURN):
            self._prefill(request)
        admitted = self._admit() if scheduler.waiting else []
        if not mixing and not self._rows:
            self._decode(list(scheduler.running))
        after = self._snapshots.take_checkpoints()
        rows = sorted(self._rows, key=attrgetter("kind"))
        operations, scheduler.operations = scheduler.operations, []
        plan = Plan(self._step, rows, operations, self._before, after, admitted)
        if plan.has_step:
            scheduler.planned_step = self._step
        return plan

    def _admit(self) -> list[str]:
        admission = Admission(self._scheduler, self._before)
        admitted = []
        admission.has_budget = self._budget > 0
        for request in admission.admit():
            admitted.append(request.id)
            if self._config.mixing:
                self._decode([request])
            self._prefill(request)
            admission.has_budget = self._budget > 0
        return admitted

    def _decode(self, requests: list[Request]) -> None:
        """This runs for every token of every request, so the usual row makes few calls."""
        width, size, req_indices = self._width, self._config.page_size, self._scheduler.req_indices
        rows, step, never_drafts = self._rows, self._step, self._config.width == 1
        if self._config.prefill_only:
            return
        for request in requests:
            if self._budget < width:
                return
            state, unreported = request.state, request.unreported
            in_flight = len(unreported)
            offset = len(request.tokens) - 1 + in_flight  # If no draft in flight is accepted.
            if offset + 1 >= request.max_length or not isinstance(state, _DECODABLE):
                continue
            allocation = state.allocation
            pages = len(allocation.pages)  # An earlier row has named them, if this one is usual.
            in_page = (pages - 1) * size <= offset < pages * size - width
            exact = never_drafts or sum(unreported) == in_flight
            going_on = type(state) is Decoding and offset >= request.admitted_length
            if not (going_on and in_page and exact):
                self._add_decode_row(request, state, offset)
                continue
            index = req_indices[request]
            slot = allocation.slot
            # As `_add_row` would make it, but positional, since keywords cost time in every row.
            row = Row(request.id, DECODE, offset, width, 1, None, (), width, index, slot, [], pages)
            rows.append(row)
            unreported.append(width)
            allocation.last_step = step
            self._budget -= width

    def _add_decode_row(self, request: Request, state: Prefilled | Decoding, least: int) -> None:
        """Any kind: it may need pages, fill one, follow drafts, or be its request's first.

        It starts at `least`, or later by the drafts in flight that turn out to be accepted.
        """
        allocation, width, size = state.allocation, self._width, self._config.page_size
        most = request.next_offset
        if tentative := most > least:
            most = min(most, request.max_length - 2)  # Any later, and it has ended.
        if not self._claim(request, allocation, most + width):
            return
        request.state = Decoding(allocation)
        page_end = least - least % size + size
        in_page = most + width < page_end
        checkpoint = 0 if in_page else self._cross(request, allocation, page_end, most + width)
        # A state that has gone past the page's end can't be kept.
        produces = checkpoint - least if checkpoint and not tentative else width
        tokens = request.tokens[-1:] if least < request.admitted_length else None
        if request.followers and tokens:
            self._before += self._snapshots.fork(request, allocation)
        row = self._add_row(request, allocation, most, width, tokens, (), produces)
        row.tentative, row.checkpoint = tentative, checkpoint

    def _cross(self, request: Request, allocation: Allocation, page_end: int, most: int) -> int:
        """For a row that may fill a page. Returns the position of its checkpoint, or 0."""
        config = self._config
        if request.hashes is None and config.window is None:
            return 0
        self._scheduler.on_completion(self._settle_decoded, request, allocation, most)
        if request.hashes is None or not config.prefix_caching or allocation.slot is None:
            return 0
        self._snapshots.want_checkpoint(request, allocation, page_end)
        return page_end

    def _settle_decoded(self, request: Request, allocation: Allocation, most: int) -> None:
        """Drafts may have been rejected, and a step may have run past the request's end."""
        self._scheduler.settle(request, allocation, min(most, len(request.tokens) - 1))

    def _prefill(self, request: Request) -> None:
        state = request.state
        if not isinstance(state, Prefilling) or self._budget == 0:
            return
        allocation, start = state.allocation, state.computed
        end = self._prefill_end(request)
        stop = min(end, start + self._budget, *(stop for stop in allocation.stops if stop > start))
        if self._config.window:
            others = len(self._scheduler.running) - 1
            stop = min(
                stop, self._scheduler.window_pages.chunk_limit(allocation.window, start, others)
            )
        if not self._claim(request, allocation, stop):
            return
        tokens, successors = request.tokens[start:stop], request.tokens[start + 1 : stop + 1]
        produces = 1 if stop == len(request.tokens) else 0
        self._add_row(request, allocation, start, stop - start, tokens, successors, produces)
        request.state = Prefilled(allocation) if stop == end else Prefilling(allocation, stop)
        self._scheduler.on_completion(self._scheduler.settle, request, allocation, stop)
        if stop in allocation.stops:
            self._snapshots.want_checkpoint(request, allocation, stop)

    def _prefill_end(self, request: Request) -> int:
        """A leader stops where a prefill worker would, since its followers resume from there."""
        handed_off = self._config.prefill_only or bool(request.followers)
        return prefill_end(len(request.tokens), handed_off)

    def _claim(self, request: Request, allocation: Allocation, tokens: int) -> bool:
        """Grow the allocation to hold `tokens`, evicting if need be. False: not in this step."""
        scheduler = self._scheduler
        missing = self._config.pages_for(tokens) - len(allocation.pages)
        while missing > scheduler.pages.available:
            # Pages that are on their way back may be enough, so one victim at a time.
            if scheduler.leaving or not self._preempt_for(request):
                return False
        while self._config.window and not scheduler.window_pages.grow(allocation.window, tokens):
            # While the quotas fit, the pages come back with the steps in flight.
            waits = scheduler.leaving or scheduler.window_pages.unpromised(scheduler.running) >= 0
            if waits or not self._preempt_for(request):
                return False
        allocation.pages += scheduler.pages.take(max(0, missing))
        return True

    def _preempt_for(self, request: Request) -> bool:
        """Evict the youngest request that is younger than this one. So the oldest always moves.

        A request that has the worker to itself has nobody to wait for, and is evicted itself.
        """
        scheduler = self._scheduler
        if self._config.prefill_only:  # A peer may be reading its pages.
            return False
        alone = len(scheduler.running) == 1
        for victim in reversed(scheduler.running):
            if victim is request and not alone:
                break
            state = victim.state
            if not isinstance(state, Prefilling | Prefilled | Decoding):
                continue
            if state.allocation.last_step != self._step:
                scheduler.preempt(victim, state.allocation)
                return victim is not request
        return False

    def _add_row(
        self,
        request: Request,
        allocation: Allocation,
        offset: int,
        length: int,
        tokens: Sequence[int] | None,
        successors: Sequence[int],
        produces: int,
    ) -> Row:
        window = allocation.window
        row = Row(
            request_id=request.id,
            kind=row_kind(offset, length, request.admitted_length, self._width),
            offset=offset,
            length=length,
            known=1 if tokens is None else len(tokens),
            tokens=tokens,
            successors=successors,
            produces=produces,
            req_index=self._scheduler.req_indices[request],
            slot=allocation.slot,
            new_pages=allocation.pages[allocation.named_pages :],
            held_pages=len(allocation.pages),
            new_window_pages=window.between(window.named_end, window.end),
            window_end=window.end,
        )
        self._rows.append(row)
        self._budget -= length
        allocation.named_pages, window.named_end = len(allocation.pages), window.end
        allocation.last_step = self._step
        if produces:
            request.unreported.append(produces)
        return row
