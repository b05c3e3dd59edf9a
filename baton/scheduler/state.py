"""Which request is where, and which pages, slots and indices each one holds."""

from bisect import insort
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from operator import attrgetter

from baton.scheduler.cache import Cache
from baton.scheduler.config import SchedulerConfig
from baton.scheduler.offload import Offloader
from baton.scheduler.plan import Extent, Offload, Operation, Publish
from baton.scheduler.pool import Pool, release
from baton.scheduler.request import (
    Allocation,
    Decoding,
    Draining,
    Finished,
    Held,
    Leaving,
    Preempted,
    Prefilled,
    Prefilling,
    Request,
    Retracted,
    Retracting,
    Waiting,
)
from baton.scheduler.window import WindowPages

TURN = attrgetter("turn")


class SchedulerState:
    def __init__(self, config: SchedulerConfig) -> None:
        self.config = config
        self.cache = Cache(config)
        self.pages, self.slots = self.cache.pages, self.cache.slots
        self.window_pages = WindowPages(config, self.cache.window_pages)
        self.free_req_indices = Pool(config.max_rows)
        self.req_indices: dict[Request, int] = {}
        self.requests: dict[str, Request] = {}
        self.waiting: list[Request] = []  # By turn, but see `queue_by_length`.
        self.running: list[Request] = []  # By turn. Each has a req_index.
        self.filling: dict[Request, Allocation] = {}  # Those with part of a prompt to come.
        self.leaving: dict[Request, None] = {}  # Their allocations are on their way back.
        self.operations: list[Operation] = []  # For the next plan.
        self.round = 0  # The latest that a request was admitted from.
        self.planned_step = 0
        self.preemptions = self.retractions = 0
        self._completed_step = 0
        self._on_completion = defaultdict[int, list[Callable[[], None]]](list)

    def enqueue(self, request: Request, state: Waiting | Retracted | None = None) -> None:
        request.state = state or Waiting()
        insort(self.waiting, request, key=TURN)

    def admit(self, request: Request) -> Allocation:
        """Start a waiting request, with an allocation that has no pages yet."""
        self.waiting.remove(request)
        insort(self.running, request, key=TURN)
        (self.req_indices[request],) = self.free_req_indices.take(1)
        self.round = max(self.round, request.turn.round)
        request.group.seats += 1
        request.admitted_length = len(request.tokens)
        request.offered = 0
        slot = None if self.config.slots is None else self.slots.take(1)[0]
        self.filling[request] = allocation = Allocation(slot)
        return allocation

    def resume(self, request: Request, allocation: Allocation, tokens: int) -> None:
        """The allocation covers `tokens` tokens, however it came by them. Go on from there."""
        if request.cached_tokens is None:
            request.cached_tokens = tokens
        if tokens == 0 or tokens < len(request.tokens) - 1:
            request.state = Prefilling(allocation, tokens)
        elif self.config.prefill_only:
            request.state = Prefilled(allocation)
        else:
            request.state = Decoding(allocation)

    def settle(self, request: Request, allocation: Allocation, tokens: int) -> None:
        """The allocation's first `tokens` tokens are written: others may read them."""
        self.cache.settle(request, allocation, tokens)
        if self.config.window and request in self.req_indices:  # An offload may be reading it.
            self.window_pages.slide(allocation.window, tokens)
        if tokens >= request.admitted_length - 1 and not isinstance(request.state, Prefilling):
            self.filling.pop(request, None)
        if not (self.config.prefill_only and isinstance(request.state, Prefilling | Prefilled)):
            return
        if tokens == len(request.tokens) - 1:
            request.state = Held(allocation)
            self._stop_running(request)
            self.operations.append(Publish(request.id, self.extent(allocation, tokens)))
        elif full := tokens // self.config.page_size:
            extent = Extent(full * self.config.page_size, tuple(allocation.pages[:full]), None)
            self.operations.append(Publish(request.id, extent, partial=True))

    def release_followers(self, leader: Request) -> None:
        for follower in leader.followers:
            self.enqueue(follower)
        leader.followers = []

    def extent(self, allocation: Allocation, tokens: int) -> Extent:
        count = self.config.pages_for(tokens)
        window = allocation.window.between(0, count)
        return Extent(tokens, tuple(allocation.pages[:count]), allocation.slot, tuple(window))

    def on_completion(
        self, action: Callable[..., None], *arguments: object, first: bool = False
    ) -> None:
        """For when the step that is being planned has completed, before anything is freed."""
        actions = self._on_completion[self.planned_step + 1]
        actions.insert(0 if first else len(actions), partial(action, *arguments))

    def complete(self, step: int) -> None:
        self._completed_step = step
        for due in [each for each in self._on_completion if each <= step]:
            for action in self._on_completion.pop(due):
                action()
        for request in list(self.leaving):
            self._free_if_completed(request)

    def finish(self, request: Request, allocation: Allocation) -> None:
        """End a request whose allocation covers all but its last token."""
        if self.config.host_pages and self.config.prefix_caching:
            offloader = Offloader(self.config, self.cache, request, allocation)
            offloader.keep()
            if offloader.copies:
                self.operations.append(Offload(request.id, offloader.copies, retraction=False))
                self.evict(request, Draining(allocation, offloader.copy))
                return
            release(offloader.copy.held)
        self.evict(request, Finished(allocation))

    def preempt(self, victim: Request, allocation: Allocation) -> None:
        self.preemptions += 1
        if self.config.host_pages and not isinstance(victim.state, Prefilling):
            offloader = Offloader(self.config, self.cache, victim, allocation)
            if offloader.retract():
                self.retractions += 1
                self.operations.append(Offload(victim.id, offloader.copies, retraction=True))
                self.evict(victim, Retracting(allocation, offloader.copy))
                return
        self.evict(victim, Preempted(allocation))

    def evict(self, request: Request, state: Leaving) -> None:
        """Take a request out of every later step. Its pages follow once the device is done."""
        request.state = state
        self._stop_running(request)
        self.leaving[request] = None
        self._free_if_completed(request)

    def _stop_running(self, request: Request) -> None:
        if request in self.req_indices:
            self.running.remove(request)
            request.group.seats -= 1
            self.filling.pop(request, None)
            self.free_req_indices.release([self.req_indices.pop(request)])

    def _free_if_completed(self, request: Request) -> None:
        state = request.state
        if not isinstance(state, Preempted | Finished):
            return
        if state.allocation.last_step > self._completed_step:
            return
        del self.leaving[request]
        self.pages.release(state.allocation.pages)
        self.cache.window_pages.release(state.allocation.window.pages)
        if state.allocation.slot is not None:
            self.slots.release([state.allocation.slot])
        if isinstance(state, Finished):
            del self.requests[request.id]
        else:
            request.unreported.clear()
            self.enqueue(request, Retracted(state.copy) if state.copy else None)
