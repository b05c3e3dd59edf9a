"""Which request is where, and which pages, slots and seats each one holds."""

from bisect import insort
from collections import deque
from collections.abc import Callable
from operator import attrgetter

from baton.scheduler.cache import Cache
from baton.scheduler.config import SchedulerConfig
from baton.scheduler.offload import Offloader
from baton.scheduler.plan import Extent, Offload, Operation, Publish
from baton.scheduler.pool import Pool, release
from baton.scheduler.request import (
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
    Room,
    Waiting,
)

_ARRIVAL = attrgetter("arrival")


class Ledger:
    def __init__(self, config: SchedulerConfig) -> None:
        self.config = config
        self.cache = Cache(config)
        self.pages, self.slots = self.cache.pages, self.cache.slots
        self.free_seats = Pool(config.max_rows)
        self.seats: dict[Request, int] = {}
        self.requests: dict[str, Request] = {}
        self.waiting: list[Request] = []  # By arrival, but see `queue_by_length`.
        self.running: list[Request] = []  # By arrival. These have seats.
        self.filling: dict[Request, Room] = {}  # Those of them whose prompts haven't all landed.
        self.leaving: dict[Request, None] = {}  # These have rooms that are on their way back.
        self.operations: list[Operation] = []  # For the next plan.
        self.planned_step = 0
        self.preemptions = self.retractions = 0
        self._landed_step = 0
        self._on_landing: deque[tuple[int, Callable[[], None]]] = deque()

    def enqueue(self, request: Request, state: Waiting | Retracted | None = None) -> None:
        request.state = state or Waiting()
        insort(self.waiting, request, key=_ARRIVAL)

    def admit(self, request: Request) -> Room:
        """Seat a waiting request, and give it a room with no pages yet."""
        self.waiting.remove(request)
        insort(self.running, request, key=_ARRIVAL)
        (self.seats[request],) = self.free_seats.take(1)
        request.admitted_length = len(request.tokens)
        request.offered = 0
        slot = None if self.config.slots is None else self.slots.take(1)[0]
        self.filling[request] = room = Room(slot)
        return room

    def resume(self, request: Request, room: Room, tokens: int) -> None:
        """The room covers `tokens` tokens, however it came by them. Go on from there."""
        if request.cached_tokens is None:
            request.cached_tokens = tokens
        if tokens == 0 or tokens < len(request.tokens) - 1:
            request.state = Prefilling(room, tokens)
        else:
            request.state = Prefilled(room) if self.config.prefill_only else Decoding(room)

    def settle(self, request: Request, room: Room, tokens: int) -> None:
        """The room's first `tokens` tokens have landed: others may read them."""
        self.cache.settle(request, room, tokens)
        if tokens >= request.admitted_length - 1 and not isinstance(request.state, Prefilling):
            self.filling.pop(request, None)
        if not (self.config.prefill_only and isinstance(request.state, Prefilling | Prefilled)):
            return
        if tokens == len(request.tokens) - 1:
            request.state = Held(room)
            self._unseat(request)
            self.operations.append(Publish(request.id, self.extent(room, tokens)))
        elif full := tokens // self.config.page_size:
            extent = Extent(full * self.config.page_size, tuple(room.pages[:full]), None)
            self.operations.append(Publish(request.id, extent, partial=True))

    def release_followers(self, leader: Request) -> None:
        for follower in leader.followers:
            self.enqueue(follower)
        leader.followers = []

    def missing_pages(self, room: Room, tokens: int) -> int:
        return max(0, self.config.pages_for(tokens) - len(room.pages))

    def extent(self, room: Room, tokens: int) -> Extent:
        return Extent(tokens, tuple(room.pages[: self.config.pages_for(tokens)]), room.slot)

    def on_landing(self, action: Callable[[], None]) -> None:
        """For when the step that is being planned has landed, before any room is freed."""
        self._on_landing.append((self.planned_step + 1, action))

    def land(self, step: int) -> None:
        self._landed_step = step
        while self._on_landing and self._on_landing[0][0] <= step:
            self._on_landing.popleft()[1]()
        for request in list(self.leaving):
            self._free_if_landed(request)

    def finish(self, request: Request, room: Room) -> None:
        """End a request whose room covers all but its last token."""
        if self.config.host_pages and self.config.prefix_caching:
            offloader = Offloader(self.config, self.cache, request, room)
            offloader.keep()
            if offloader.copies:
                self.operations.append(Offload(request.id, offloader.copies, retraction=False))
                self.evict(request, Draining(room, offloader.copy))
                return
            release(offloader.copy.held)
        self.evict(request, Finished(room))

    def preempt(self, victim: Request, room: Room) -> None:
        self.preemptions += 1
        if self.config.host_pages and not isinstance(victim.state, Prefilling):
            offloader = Offloader(self.config, self.cache, victim, room)
            if offloader.retract():
                self.retractions += 1
                self.operations.append(Offload(victim.id, offloader.copies, retraction=True))
                self.evict(victim, Retracting(room, offloader.copy))
                return
        self.evict(victim, Preempted(room))

    def evict(self, request: Request, state: Leaving) -> None:
        """Take a request out of every later step. Its room follows when the device has left it."""
        request.state = state
        self._unseat(request)
        self.leaving[request] = None
        self._free_if_landed(request)

    def _unseat(self, request: Request) -> None:
        if request in self.seats:
            self.running.remove(request)
            self.filling.pop(request, None)
            self.free_seats.release([self.seats.pop(request)])

    def _free_if_landed(self, request: Request) -> None:
        state = request.state
        if not isinstance(state, Preempted | Finished) or state.room.last_step > self._landed_step:
            return
        del self.leaving[request]
        self.pages.release(state.room.pages)
        if state.room.slot is not None:
            self.slots.release([state.room.slot])
        if isinstance(state, Finished):
            del self.requests[request.id]
        else:
            request.unreported.clear()
            self.enqueue(request, Retracted(state.copy) if state.copy else None)
