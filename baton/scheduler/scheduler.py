"""The three commands, and what each event does to a request."""

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from baton.scheduler.config import SchedulerConfig
from baton.scheduler.events import (
    Abort,
    Event,
    Finish,
    LeaseEnded,
    RequestEvent,
    SetReserve,
    StepLanded,
    TokensProduced,
    TransferDone,
)
from baton.scheduler.ledger import Ledger
from baton.scheduler.plan import Plan, Publish
from baton.scheduler.planner import Planner
from baton.scheduler.request import (
    Decoding,
    Finished,
    Held,
    Preempted,
    Prefilled,
    Prefilling,
    Receiving,
    Request,
    Waiting,
    prefill_end,
)


class Refused(ValueError):
    """A request that this worker can never serve."""


class InvalidTransition(RuntimeError):
    def __init__(self, request: Request, event: Event) -> None:
        state = type(request.state).__name__
        super().__init__(f"{type(event).__name__} for request {request.id!r}, which is {state}")


@dataclass(frozen=True, slots=True)
class Gauges:
    waiting: int
    prefilling: int
    decoding: int
    receiving: int
    pages_in_use: int
    slots_in_use: int
    preemptions: int


class Scheduler:
    def __init__(self, config: SchedulerConfig) -> None:
        self._config = config
        self._ledger = Ledger(config)
        self._arrivals = itertools.count()

    def submit(
        self,
        request_id: str,
        prompt: Sequence[int],
        max_length: int | None = None,
        receive: bool = False,
    ) -> None:
        """`max_length` counts prompt and output. With `receive`, another worker prefills."""
        config, ledger = self._config, self._ledger
        if request_id in ledger.requests:
            raise Refused(f"request {request_id!r} is already here")
        cached = prefill_end(len(prompt), config.prefill_only)
        if cached < 1:
            raise Refused("the prompt has no token to compute")
        if max_length is not None:
            if max_length <= len(prompt):
                raise Refused("the request has no token to generate")
            cached = max_length - 2 + config.width  # The last row starts two tokens from the end.
        if config.pages_for(cached) > ledger.pages.capacity:
            raise Refused(
                f"the request needs {config.pages_for(cached)} pages, "
                f"and the pool has {ledger.pages.capacity}"
            )
        receive = receive and len(prompt) > 1
        request = Request(request_id, next(self._arrivals), list(prompt), max_length, receive)
        ledger.requests[request_id] = request
        ledger.enqueue(request)

    def plan(self) -> Plan:
        return Planner(self._ledger).plan()

    def report(self, *events: Event) -> None:
        for event in events:
            if isinstance(event, StepLanded):
                self._land(event.step)
            elif request := self._find(event.request_id):
                self._apply(request, event)

    def length(self, request_id: str) -> int | None:
        request = self._find(request_id)
        return None if request is None else len(request.tokens)

    def gauges(self) -> Gauges:
        ledger = self._ledger
        states = Counter(type(request.state) for request in ledger.running)
        states.update(type(request.state) for request, _ in ledger.leaving)
        return Gauges(
            waiting=len(ledger.waiting) + states[Preempted],
            prefilling=states[Prefilling] + states[Prefilled],
            decoding=states[Decoding],
            receiving=states[Receiving],
            pages_in_use=ledger.pages.in_use,
            slots_in_use=ledger.slots.in_use,
            preemptions=ledger.preemptions,
        )

    def _find(self, request_id: str) -> Request | None:
        request = self._ledger.requests.get(request_id)
        return None if request is None or isinstance(request.state, Finished) else request

    def _apply(self, request: Request, event: RequestEvent) -> None:
        ledger = self._ledger
        match request.state, event:
            case Prefilled() | Decoding() | Preempted(), TokensProduced(tokens=tokens):
                request.tokens += tokens
                if request.unreported:
                    request.unreported.popleft()
            case Decoding(room), SetReserve(tokens=reserve):
                request.state = Decoding(room, reserve)
            case Preempted(), SetReserve():
                pass
            case Preempted(room), Finish() | Abort():
                request.state = Finished(room)
            case Waiting(), Abort():
                ledger.waiting.remove(request)
                del ledger.requests[request.id]
            case Held(), Abort():
                pass  # The lease's end frees it.
            case Receiving(room), Abort():
                request.state = Receiving(room, aborted=True)
            case Receiving(room, aborted=False), TransferDone(success=True):
                request.state = Decoding(room)
            case Receiving(room, aborted=False), TransferDone(success=False):
                ledger.evict(request, Preempted(room))
            case (
                (Prefilled(room) | Decoding(room), Finish() | Abort())
                | (Prefilling(room), Abort())
                | (Receiving(room, aborted=True), TransferDone())
                | (Held(room), LeaseEnded())
            ):
                ledger.evict(request, Finished(room))
            case _:
                raise InvalidTransition(request, event)

    def _land(self, step: int) -> None:
        ledger = self._ledger
        ledger.landed_step = step
        ledger.free_landed()
        if not self._config.prefill_only:
            return
        for request in list(ledger.running):
            state = request.state
            if isinstance(state, Prefilled) and state.room.last_step <= step:
                request.state = Held(state.room)
                ledger.unseat(request)
                extent = ledger.extent(state.room, prefill_end(len(request.tokens), True))
                ledger.operations.append(Publish(request.id, extent))
