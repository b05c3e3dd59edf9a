"""The three commands, and what each event does to a request."""

import itertools
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from baton.scheduler.admission import queue_by_length
from baton.scheduler.cache import Changes
from baton.scheduler.config import SchedulerConfig
from baton.scheduler.events import (
    Abort,
    Event,
    Finish,
    LeaseEnded,
    OffloadDone,
    RequestEvent,
    SetReserve,
    StepLanded,
    TokensProduced,
    TransferDone,
)
from baton.scheduler.keys import Chain
from baton.scheduler.plan import Plan
from baton.scheduler.planner import Planner
from baton.scheduler.pool import release
from baton.scheduler.request import (
    Decoding,
    Draining,
    Finished,
    Following,
    Held,
    Preempted,
    Prefilled,
    Prefilling,
    Receiving,
    Request,
    Retracted,
    Retracting,
    Waiting,
    prefill_end,
)
from baton.scheduler.state import Ledger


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
    cached_pages: int
    host_pages: int
    """In use or cached."""
    preemptions: int
    retractions: int
    """The preemptions that kept a copy on the host."""
    active: int
    """The requests that hold room and haven't been aborted."""
    queued_tokens: int
    """Prompt tokens that no plan has had yet."""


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
        *,
        receive: bool = False,
        offered: int = 0,
        salt: bytes = b"",
        cold: bool = False,
        fork_of: str | None = None,
    ) -> None:
        """`max_length` counts prompt and output.

        With `receive`, another worker can prefill; one has the cache of the first `offered` tokens.
        A `cold` request takes no hit. A fork waits for a request with the same prompt, if that one
        is still waiting, and starts from its cache.
        """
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
        chain = Chain(salt, config.page_size) if config.prefix_caching else None
        request = Request(
            request_id, next(self._arrivals), list(prompt), max_length or sys.maxsize, chain
        )
        request.receive, request.cold = receive, cold
        request.offered = 0 if cold or offered >= len(prompt) else offered
        ledger.requests[request_id] = request
        leader = ledger.requests.get(fork_of or "")
        if (
            leader
            and isinstance(leader.state, Waiting)
            and min(len(prompt), len(leader.tokens)) > 1
        ):
            if not config.prefix_caching:  # They cache under a salt that nobody else has.
                salt = str(leader.arrival).encode()
                leader.chain, request.chain = (Chain(salt, config.page_size) for _ in range(2))
            leader.followers.append(request)
            request.state = Following(leader)
        elif config.prefill_only:
            queue_by_length(ledger, request)
        else:
            ledger.enqueue(request)
        if request.chain is not None:  # Now, so that a plan needn't.
            request.chain.extend(prompt, len(prompt) - 1)

    def plan(self, width: int | None = None) -> Plan:
        """Decode rows have this width, by default the largest."""
        return Planner(self._ledger, width or self._config.width).plan()

    def report(self, *events: Event) -> None:
        for event in events:
            if isinstance(event, StepLanded):
                self._ledger.land(event.step)
            elif request := self._find(event.request_id):
                self._apply(request, event)

    @property
    def running(self) -> int:
        return len(self._ledger.running)

    def length(self, request_id: str) -> int | None:
        request = self._find(request_id)
        return None if not request or isinstance(request.state, Draining) else len(request.tokens)

    def cached_tokens(self, request_id: str) -> int:
        """How many tokens a request that has started didn't have to compute here."""
        return self._ledger.requests[request_id].cached_tokens or 0

    def cache_changes(self, everything: bool = False) -> Changes:
        return self._ledger.cache.changes(everything)

    def gauges(self) -> Gauges:
        ledger, cache = self._ledger, self._ledger.cache
        states, queued, aborted = Counter[type](), 0, 0
        for request in ledger.requests.values():
            state = request.state
            states[type(state)] += 1
            if isinstance(state, Waiting) and not request.receive:
                queued += len(request.tokens) - 1 - request.offered
            elif isinstance(state, Prefilling):
                queued += len(request.tokens) - 1 - state.computed
            aborted += isinstance(state, Receiving) and state.aborted
        return Gauges(
            waiting=sum(states[s] for s in (Waiting, Following, Preempted, Retracting, Retracted)),
            prefilling=states[Prefilling] + states[Prefilled],
            decoding=states[Decoding],
            receiving=states[Receiving],
            pages_in_use=len(cache.pages.holders),
            slots_in_use=len(cache.slots.holders),
            cached_pages=len(cache.pages.idle),
            host_pages=cache.host_pages.capacity - len(cache.host_pages.free),
            preemptions=ledger.preemptions,
            retractions=ledger.retractions,
            active=len(ledger.running) - aborted + states[Held],
            queued_tokens=queued,
        )

    def _find(self, request_id: str) -> Request | None:
        request = self._ledger.requests.get(request_id)
        return None if request is None or isinstance(request.state, Finished) else request

    def _apply(self, request: Request, event: RequestEvent) -> None:
        ledger = self._ledger
        match request.state, event:
            case Prefilled() | Decoding() | Preempted() | Retracting(), TokensProduced(tokens=new):
                request.tokens += new
                request.cold = False
                if request.unreported:
                    request.unreported.popleft()
            case Decoding(room), SetReserve(tokens=reserve):
                request.state = Decoding(room, reserve)
            case Preempted() | Retracting(), SetReserve():
                pass
            case Receiving() as state, TransferDone(success=success):
                self._end_transfer(request, state, success)
            case (Retracting() | Draining()) as state, OffloadDone(success=success):
                self._end_offload(request, state, success)
            case Draining(), _:
                pass  # It has ended, so this is late.
            case Held(room), LeaseEnded():
                ledger.finish(request, room)
            case Prefilled() | Decoding() | Preempted() | Retracting(), Finish():
                self._end(request)
            case _, Abort(tainted=tainted):
                if tainted:
                    ledger.cache.purge(request)
                self._end(request)
            case _:
                raise InvalidTransition(request, event)

    def _end(self, request: Request) -> None:
        ledger = self._ledger
        ledger.release_followers(request)
        match request.state:
            case Following(leader):
                leader.followers.remove(request)
                del ledger.requests[request.id]
            case (Waiting() | Retracted()) as state:
                if isinstance(state, Retracted):
                    release(state.copy.held)
                ledger.waiting.remove(request)
                del ledger.requests[request.id]
            case Prefilled(room) | Decoding(room):
                ledger.finish(request, room)
            case Prefilling(room):
                ledger.evict(request, Finished(room))
            case Preempted(room, copy):
                release(copy.held if copy else [])
                ledger.evict(request, Finished(room))
            case Retracting(room, copy):
                ledger.evict(request, Draining(room, copy))
            case Receiving() as state:
                state.aborted = True  # The transfer's end frees it, as a lease's end frees Held.

    def _end_transfer(self, request: Request, state: Receiving, success: bool) -> None:
        ledger = self._ledger
        release(state.sources)
        if state.aborted:
            ledger.evict(request, Finished(state.room))
        elif success and state.promotes:
            ledger.cache.settle(request, state.room, state.tokens)
            if state.room.slot is not None:
                ledger.cache.keep_checkpoint(request, state.room.slot, state.tokens)
            ledger.evict(request, Preempted(state.room))
        elif success:
            ledger.resume(request, state.room, state.tokens)
            ledger.settle(request, state.room, state.tokens)
        else:
            request.cold, request.receive = True, False  # Or it would ask for the same again.
            ledger.evict(request, Preempted(state.room))

    def _end_offload(self, request: Request, state: Retracting | Draining, success: bool) -> None:
        if success and request.chain is not None:
            for (pool, entry), key in state.copy.names:
                pool.name(entry, key)
        if success and isinstance(state, Retracting):
            self._ledger.evict(request, Preempted(state.room, state.copy))
            return
        release(state.copy.held)
        after = Preempted if isinstance(state, Retracting) else Finished
        self._ledger.evict(request, after(state.room))
