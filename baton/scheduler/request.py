"""A request and its states. Each state holds what it owns."""

from collections import deque
from dataclasses import dataclass, field


@dataclass(slots=True)
class Room:
    """A request's share of the pools."""

    slot: int | None
    pages: list[int] = field(default_factory=list)
    named_pages: int = 0
    """How many of the pages a row has told the engine about."""
    last_step: int = 0
    """The latest step that writes here."""


@dataclass(slots=True)
class Waiting:
    overtaken: int = 0


@dataclass(slots=True)
class Prefilling:
    room: Room
    computed: int = 0


@dataclass(slots=True)
class Prefilled:
    room: Room


@dataclass(slots=True)
class Decoding:
    room: Room
    reserve: int = 0


@dataclass(slots=True)
class Held:
    """A decode worker may be reading the room."""

    room: Room


@dataclass(slots=True)
class Receiving:
    """A transfer may be writing to the room."""

    room: Room
    aborted: bool = False


@dataclass(slots=True)
class Preempted:
    """A victim: Waiting, as soon as its steps have landed and delivered their tokens."""

    room: Room


@dataclass(slots=True)
class Finished:
    """Forgotten, as soon as its steps have landed."""

    room: Room


State = Waiting | Prefilling | Prefilled | Decoding | Held | Receiving | Preempted | Finished


@dataclass(slots=True, eq=False)
class Request:
    id: str
    arrival: int
    tokens: list[int]
    """The prompt, and the output reported so far."""
    max_length: int | None
    receive: bool
    """Another worker computes the prompt. True until the request is first admitted."""
    state: State = field(default_factory=Waiting)
    admitted_length: int = 0
    unreported: deque[int] = field(default_factory=deque)
    """For each planned row whose tokens are still to come, the most that it can produce."""

    @property
    def next_offset(self) -> int:
        """Where the next decode row starts, if every draft in flight is accepted."""
        return len(self.tokens) - 1 + sum(self.unreported)

    @property
    def wants_more(self) -> bool:
        return self.max_length is None or len(self.tokens) + len(self.unreported) < self.max_length


def prefill_end(length: int, handed_off: bool) -> int:
    """A recurrence can't see a token twice, so the decode worker gets the last one."""
    return length - 1 if handed_off else length
