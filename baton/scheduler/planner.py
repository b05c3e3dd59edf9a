"""Who gets into a step."""

from collections.abc import Sequence
from functools import partial
from operator import attrgetter

from baton.scheduler.admission import Admission
from baton.scheduler.plan import Copy, Plan, Row, RowKind, row_kind
from baton.scheduler.request import Decoding, Prefilled, Prefilling, Request, Room, prefill_end
from baton.scheduler.snapshots import Snapshots
from baton.scheduler.state import Ledger

_DECODABLE = (Decoding, Prefilled)
_DECODE = RowKind.DECODE
_NO_PAGES: Sequence[int] = []


class Planner:
    """Makes one plan. Requests change state as they are planned, without waiting for results."""

    def __init__(self, ledger: Ledger, width: int) -> None:
        self._ledger = ledger
        self._config = ledger.config
        self._width = width
        self._step = ledger.planned_step + 1
        self._budget = ledger.config.token_budget
        self._rows: list[Row] = []
        self._before: list[Copy] = []
        self._snapshots = Snapshots(ledger)

    def plan(self) -> Plan:
        ledger, mixing = self._ledger, self._config.mixing
        if mixing:
            self._decode(list(ledger.running))
        for request in sorted(ledger.filling, key=attrgetter("arrival")):
            self._prefill(request)
        admitted = self._admit() if ledger.waiting else []
        if not mixing and not self._rows:
            self._decode(list(ledger.running))
        after = self._snapshots.take_checkpoints()
        rows = sorted(self._rows, key=attrgetter("kind"))
        operations, ledger.operations = ledger.operations, []
        plan = Plan(self._step, rows, operations, self._before, after, admitted)
        if plan.has_step:
            ledger.planned_step = self._step
        return plan

    def _admit(self) -> list[str]:
        admission, admitted = Admission(self._ledger, self._before), []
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
        width, size, seats = self._width, self._config.page_size, self._ledger.seats
        rows, step = self._rows, self._step
        for request in () if self._config.prefill_only else requests:
            if self._budget < width:
                return
            state, length, unreported = request.state, len(request.tokens), request.unreported
            if not isinstance(state, _DECODABLE) or length + len(unreported) >= request.max_length:
                continue
            room, offset = state.room, length - 1 + sum(unreported)
            pages = len(room.pages)  # An earlier row has named them all, if this one is usual.
            in_page = (pages - 1) * size <= offset < pages * size - width
            usual = (
                type(state) is Decoding and not state.reserve and offset >= request.admitted_length
            )
            if not (usual and in_page):
                self._add_decode_row(request, state, offset)
                continue
            place = seats[request], room.slot, _NO_PAGES, pages
            rows.append(Row(request.id, _DECODE, offset, width, 1, None, (), width, *place))
            unreported.append(width)
            room.last_step = step
            self._budget -= width

    def _add_decode_row(self, request: Request, state: Prefilled | Decoding, offset: int) -> None:
        """Any kind: it may need pages, fill one, or be its request's first."""
        room, width, size = state.room, self._width, self._config.page_size
        reserve = state.reserve if isinstance(state, Decoding) else 0
        if not self._claim(request, room, offset + max(reserve, width)):
            return
        request.state = Decoding(room)
        produces = width if offset % size + width < size else self._cross(request, room, offset)
        tokens = request.tokens[-1:] if offset < request.admitted_length else None
        if request.followers and tokens:
            self._before += self._snapshots.fork(request, room)
        self._add_row(request, room, offset, width, tokens, (), produces)

    def _cross(self, request: Request, room: Room, offset: int) -> int:
        """For a row that may fill a page. Returns the most tokens that it may produce."""
        config, width = self._config, self._width
        if request.chain is None:
            return width
        self._ledger.on_landing(partial(self._settle_decoded, request, room, offset + width))
        if not config.prefix_caching or room.slot is None:
            return width
        rest = config.page_size - offset % config.page_size
        self._snapshots.want_checkpoint(request, room, offset + rest)
        return rest  # A state that has gone past the page's end can't be kept.

    def _settle_decoded(self, request: Request, room: Room, most: int) -> None:
        """Drafts may have been rejected, and a step may have run past the request's end."""
        self._ledger.settle(request, room, min(most, len(request.tokens) - 1))

    def _prefill(self, request: Request) -> None:
        state = request.state
        if not isinstance(state, Prefilling) or self._budget == 0:
            return
        room, start, end = state.room, state.computed, self._prefill_end(request)
        stop = min(end, start + self._budget, *(stop for stop in room.stops if stop > start))
        if not self._claim(request, room, stop):
            return
        tokens, successors = request.tokens[start:stop], request.tokens[start + 1 : stop + 1]
        produces = 1 if stop == len(request.tokens) else 0
        self._add_row(request, room, start, stop - start, tokens, successors, produces)
        request.state = Prefilled(room) if stop == end else Prefilling(room, stop)
        self._ledger.on_landing(partial(self._ledger.settle, request, room, stop))
        if stop in room.stops:
            self._snapshots.want_checkpoint(request, room, stop)

    def _prefill_end(self, request: Request) -> int:
        """A leader stops where a prefill worker would, since its followers resume from there."""
        handed_off = self._config.prefill_only or bool(request.followers)
        return prefill_end(len(request.tokens), handed_off)

    def _claim(self, request: Request, room: Room, tokens: int) -> bool:
        """Grow the room to hold `tokens`, evicting if need be. False: not in this step."""
        ledger = self._ledger
        missing = ledger.missing_pages(room, tokens)
        if missing == 0:
            return True
        while missing > ledger.pages.available:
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
        if self._config.prefill_only:  # A peer may be reading its rooms.
            return False
        alone = len(ledger.running) == 1
        for victim in reversed(ledger.running):
            if victim is request and not alone:
                break
            state = victim.state
            if not isinstance(state, Prefilling | Prefilled | Decoding):
                continue
            if state.room.last_step != self._step:
                ledger.preempt(victim, state.room)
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
            kind=row_kind(offset, length, request.admitted_length, self._width),
            offset=offset,
            length=length,
            known=1 if tokens is None else len(tokens),
            tokens=tokens,
            successors=successors,
            produces=produces,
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
