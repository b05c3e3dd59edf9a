"""Which request is where, and which pages, slots and seats each one holds."""

from bisect import insort
from operator import attrgetter

from baton.scheduler.config import SchedulerConfig
from baton.scheduler.plan import Extent, Operation
from baton.scheduler.request import Finished, Preempted, Request, Room, Waiting

_ARRIVAL = attrgetter("arrival")


class FreeList:
    """The ids from 1 to size - 1. Id 0 is scratch, for padding rows."""

    def __init__(self, size: int) -> None:
        self.capacity = size - 1
        # Last in, first out: memory that is never needed is never touched.
        self.free = list(range(size - 1, 0, -1))

    @property
    def in_use(self) -> int:
        return self.capacity - len(self.free)

    def take(self, count: int) -> list[int]:
        return [self.free.pop() for _ in range(count)]

    def give_back(self, ids: list[int]) -> None:
        self.free.extend(reversed(ids))


class Ledger:
    def __init__(self, config: SchedulerConfig) -> None:
        self.config = config
        self.pages = FreeList(config.pages)
        self.slots = FreeList(config.slots or 1)
        self._free_seats = FreeList(config.max_rows + 1)
        self.seats: dict[Request, int] = {}
        self.requests: dict[str, Request] = {}
        self.waiting: list[Request] = []  # By arrival.
        self.running: list[Request] = []  # By arrival. These have seats.
        self.leaving: list[tuple[Request, Room]] = []
        self.operations: list[Operation] = []  # For the next plan.
        self.planned_step = 0
        self.landed_step = 0
        self.preemptions = 0

    @property
    def has_seat_and_slot(self) -> bool:
        return bool(self._free_seats.free) and (self.config.slots is None or bool(self.slots.free))

    def enqueue(self, request: Request) -> None:
        request.state = Waiting()
        insort(self.waiting, request, key=_ARRIVAL)

    def admit(self, request: Request) -> Room:
        """Seat a waiting request, and give it a room with no pages yet."""
        self.waiting.remove(request)
        insort(self.running, request, key=_ARRIVAL)
        (self.seats[request],) = self._free_seats.take(1)
        request.admitted_length = len(request.tokens)
        request.receive = False
        return Room(slot=None if self.config.slots is None else self.slots.take(1)[0])

    def unseat(self, request: Request) -> None:
        if request in self.seats:
            self.running.remove(request)
            self._free_seats.give_back([self.seats.pop(request)])

    def missing_pages(self, room: Room, tokens: int) -> int:
        return max(0, self.config.pages_for(tokens) - len(room.pages))

    def extent(self, room: Room, tokens: int) -> Extent:
        return Extent(tokens, tuple(room.pages[: self.config.pages_for(tokens)]), room.slot)

    def evict(self, request: Request, state: Preempted | Finished) -> None:
        """Take a request out of every later step. Its room follows when the device has left it."""
        request.state = state
        self.unseat(request)
        self.leaving.append((request, state.room))
        self.free_landed()

    def free_landed(self) -> None:
        leaving, self.leaving = self.leaving, []
        for request, room in leaving:
            if room.last_step > self.landed_step:
                self.leaving.append((request, room))
                continue
            self.pages.give_back(room.pages)
            if room.slot is not None:
                self.slots.give_back([room.slot])
            if isinstance(request.state, Preempted):
                request.unreported.clear()
                self.enqueue(request)
            else:
                del self.requests[request.id]
