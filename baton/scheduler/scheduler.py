"""The three commands, and what each event does to a request."""

import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from baton.scheduler import events
from baton.scheduler.admission import queue_by_length
from baton.scheduler.cache import CacheEvents
from baton.scheduler.config import SchedulerConfig
from baton.scheduler.fairness import FairQueue
from baton.scheduler.keys import PageHashes
from baton.scheduler.plan import Plan, prefill_end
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
)
from baton.scheduler.state import SchedulerState


class Refused(ValueError):
    """A request that this worker can never serve."""


class InvalidTransition(RuntimeError):
    def __init__(self, request: Request, event: events.Event) -> None:
        state = type(request.state).__name__
        super().__init__(f"{type(event).__name__} for request {request.id!r}, which is {state}")


@dataclass(frozen=True, slots=True)
class Gauges:
    waiting: int
    running: int
    prefilling: int
    decoding: int
    receiving: int
    pages_in_use: int
    window_pages_in_use: int
    slots_in_use: int
    page_usage: float
    window_usage: float
    slot_usage: float
    cached_pages: int
    host_pages: int
    """In use or cached."""
    preemptions: int
    retractions: int
    """The preemptions that kept a copy on the host."""
    active: int
    """The requests that hold an allocation and haven't been aborted."""
    queued_tokens: int
    """Prompt tokens that no plan has had yet."""
    free_pages: int
    """Those that no request holds, less the most that the waiting prompts need."""
    free_window_pages: int
    """Those that no running or waiting request has a claim on."""


class Scheduler:
    def __init__(self, config: SchedulerConfig) -> None:
        self._config = config
        self._state = SchedulerState(config)
        self._fair_queue = FairQueue(self._state)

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
        group: str | None = None,
        resumed: bool = False,
    ) -> None:
        """`max_length` counts prompt and output.

        With `receive`, another worker can prefill; one has the cache of the first `offered` tokens.
        A `cold` request takes no hit. A fork waits for a request with the same prompt, if that one
        is still waiting, and starts from its cache. Each `group` gets its turn at the seats, after
        the `resumed` requests.
        """
        config, scheduler = self._config, self._state
        if request_id in scheduler.requests:
            raise Refused(f"request {request_id!r} is already here")
        cached = prefill_end(len(prompt), config.prefill_only)
        if cached < 1:
            raise Refused("the prompt has no token to compute")
        if max_length is not None:
            if max_length <= len(prompt):
                raise Refused("the request has no token to generate")
            cached = max_length - 2 + config.width  # The last row starts two tokens from the end.
        if config.pages_for(cached) > scheduler.pages.capacity:
            raise Refused(
                f"the request needs {config.pages_for(cached)} pages, "
                f"and the pool has {scheduler.pages.capacity}"
            )
        if config.window:
            needed = min(config.pages_for(cached), config.window.most_pages(config.width))
            if needed > (capacity := scheduler.cache.window_pages.capacity):
                raise Refused(
                    f"the request needs {needed} window pages, and the pool has {capacity}"
                )
        hashes = PageHashes(salt, config.page_size) if config.prefix_caching else None
        turn, members = self._fair_queue.take(group, resumed)
        length = max_length or sys.maxsize
        request = Request(request_id, turn, members, list(prompt), length, hashes)
        request.receive, request.cold = receive, cold
        request.offered = 0 if cold or offered >= len(prompt) else offered
        scheduler.requests[request_id] = request
        leader = scheduler.requests.get(fork_of or "")
        has_prefix = leader and min(len(prompt), len(leader.tokens)) > 1
        if leader and has_prefix and isinstance(leader.state, Waiting):
            self._follow(leader, request)
        elif config.prefill_only and not resumed:
            queue_by_length(scheduler, request)
        else:
            scheduler.enqueue(request)
        if request.hashes is not None:  # Now, so that a plan needn't.
            request.hashes.extend(prompt, len(prompt) - 1)

    def plan(self, width: int | None = None) -> Plan:
        """Decode rows have this width, by default the largest."""
        return Planner(self._state, width or self._config.width).plan()

    def report(self, *reported: events.Event) -> None:
        for event in reported:
            if isinstance(event, events.StepCompleted):
                self._state.complete(event.step)
            elif request := self._find(event.request_id):
                self._apply(request, event)

    @property
    def is_empty(self) -> bool:
        return not self._state.requests

    @property
    def prefill_only(self) -> bool:
        return self._config.prefill_only

    def set_prefill_only(self, prefill_only: bool) -> None:
        """The prefix cache stays."""
        assert self.is_empty
        self._config = self._state.config = replace(self._config, prefill_only=prefill_only)

    @property
    def running(self) -> int:
        return len(self._state.running)

    @property
    def has_request_to_start(self) -> bool:
        """Whether one waits for admission, or could be planned as far as its first token."""
        return bool(self._state.waiting) or any(
            request.next_offset < request.admitted_length
            for request in self._state.running
            if not isinstance(request.state, Receiving)
        )

    def length(self, request_id: str) -> int | None:
        request = self._find(request_id)
        return None if not request or isinstance(request.state, Draining) else len(request.tokens)

    def cached_tokens(self, request_id: str) -> int:
        """How many tokens a request that has started didn't have to compute here."""
        return self._state.requests[request_id].cached_tokens or 0

    def cache_changes(self, everything: bool = False) -> CacheEvents:
        return self._state.cache.changes(everything)

    def gauges(self) -> Gauges:
        scheduler, cache = self._state, self._state.cache
        states = Counter[type]()
        queued = aborted = wanted_pages = 0
        free_window_pages = scheduler.window_pages.unpromised(scheduler.running)
        for request in scheduler.requests.values():
            state = request.state
            states[type(state)] += 1
            if isinstance(state, Waiting | Retracted):
                wanted_pages += self._config.pages_for(len(request.tokens))
                free_window_pages -= scheduler.window_pages.quota(request)
            if isinstance(state, Waiting) and not request.receive:
                queued += len(request.tokens) - 1 - request.offered
            elif isinstance(state, Prefilling):
                queued += len(request.tokens) - 1 - state.computed
            elif isinstance(state, Receiving) and state.aborted:
                aborted += 1
        return Gauges(
            waiting=sum(states[s] for s in (Waiting, Following, Preempted, Retracting, Retracted)),
            running=self.running,
            prefilling=states[Prefilling] + states[Prefilled],
            decoding=states[Decoding],
            receiving=states[Receiving],
            pages_in_use=len(cache.pages.holders),
            window_pages_in_use=len(cache.window_pages.holders),
            slots_in_use=len(cache.slots.holders),
            page_usage=cache.pages.usage,
            window_usage=cache.window_pages.usage,
            slot_usage=cache.slots.usage,
            cached_pages=len(cache.pages.idle),
            host_pages=cache.host_pages.capacity - len(cache.host_pages.free),
            preemptions=scheduler.preemptions,
            retractions=scheduler.retractions,
            active=len(scheduler.running) - aborted + states[Held],
            queued_tokens=queued,
            free_pages=cache.pages.available - wanted_pages,
            free_window_pages=free_window_pages,
        )

    def _follow(self, leader: Request, fork: Request) -> None:
        if leader.hashes is None:  # They cache under a salt that nobody else has.
            leader.hashes = PageHashes(str(leader.turn.arrival).encode(), self._config.page_size)
            leader.hashes.extend(leader.tokens, len(leader.tokens) - 1)
        fork.hashes = leader.hashes.copy()
        fork.state = Following(leader)
        leader.followers.append(fork)

    def _find(self, request_id: str) -> Request | None:
        request = self._state.requests.get(request_id)
        return None if request is None or isinstance(request.state, Finished) else request

    def _apply(self, request: Request, event: events.RequestEvent) -> None:
        scheduler = self._state
        match request.state, event:
            case Prefilled() | Decoding() | Preempted() | Retracting(), events.TokensProduced():
                request.tokens += event.tokens
                request.cold = False
                if request.unreported:
                    request.unreported.popleft()
            case Receiving() as state, events.TransferDone(success=success):
                self._end_transfer(request, state, success)
            case (Retracting() | Draining()) as state, events.OffloadDone(success=success):
                self._end_offload(request, state, success)
            case Draining(), _:
                pass  # It has ended, so this is late.
            case Held(allocation), events.LeaseEnded():
                scheduler.finish(request, allocation)
            case Prefilled() | Decoding() | Preempted() | Retracting(), events.Finish():
                self._end(request)
            case _, events.Abort(tainted=tainted):
                if tainted:
                    scheduler.cache.purge(request)
                self._end(request)
            case _:
                raise InvalidTransition(request, event)

    def _end(self, request: Request) -> None:
        scheduler = self._state
        scheduler.release_followers(request)
        match request.state:
            case Following(leader):
                leader.followers.remove(request)
                del scheduler.requests[request.id]
            case (Waiting() | Retracted()) as state:
                if isinstance(state, Retracted):
                    release(state.copy.held)
                scheduler.waiting.remove(request)
                del scheduler.requests[request.id]
            case Prefilled(allocation) | Decoding(allocation):
                scheduler.finish(request, allocation)
            case Prefilling(allocation):
                scheduler.evict(request, Finished(allocation))
            case Preempted(allocation, copy):
                release(copy.held if copy else [])
                scheduler.evict(request, Finished(allocation))
            case Retracting(allocation, copy):
                scheduler.evict(request, Draining(allocation, copy))
            case Receiving() as state:
                state.aborted = True  # The transfer's end frees it, as a lease's end frees Held.

    def _end_transfer(self, request: Request, state: Receiving, success: bool) -> None:
        scheduler = self._state
        release(state.sources)
        if state.aborted:
            scheduler.evict(request, Finished(state.allocation))
        elif success and state.promotes:
            scheduler.cache.settle(request, state.allocation, state.tokens)
            if state.allocation.slot is not None:
                scheduler.cache.keep_checkpoint(request, state.allocation.slot, state.tokens)
            scheduler.evict(request, Preempted(state.allocation))
        elif success:
            scheduler.resume(request, state.allocation, state.tokens)
            scheduler.settle(request, state.allocation, state.tokens)
        else:
            request.cold, request.receive = True, False  # Or it would ask for the same again.
            scheduler.evict(request, Preempted(state.allocation))

    def _end_offload(self, request: Request, state: Retracting | Draining, success: bool) -> None:
        if success and request.hashes is not None:
            for (pool, entry), key in state.copy.names:
                pool.name(entry, key)
        if success and isinstance(state, Retracting):
            self._state.evict(request, Preempted(state.allocation, state.copy))
            return
        release(state.copy.held)
        after = Preempted if isinstance(state, Retracting) else Finished
        self._state.evict(request, after(state.allocation))
