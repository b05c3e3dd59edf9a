"""A request and its states. Each state holds what it owns."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from baton.scheduler.keys import Key, PageHashes
from baton.scheduler.pool import Place


@dataclass(slots=True)
class WindowTable:
    """A request's window pages. The ones before place `first` have been given back."""

    first: int = 0
    pages: list[int] = field(default_factory=list)
    named_end: int = 0
    """Rows have told the engine about the pages before this place."""
    worth_caching: Sequence[range] = ()
    """The windows that later requests are likely to go on from."""

    @property
    def end(self) -> int:
        return self.first + len(self.pages)

    def between(self, start: int, stop: int) -> list[int]:
        return self.pages[max(0, start - self.first) : max(0, stop - self.first)]


@dataclass(slots=True)
class Allocation:
    """A request's share of the pools."""

    slot: int | None
    pages: list[int] = field(default_factory=list)
    window: WindowTable = field(default_factory=WindowTable)
    named_pages: int = 0
    """How many of the pages a row has told the engine about."""
    last_step: int = 0
    """The latest step that writes here."""
    settled_pages: int = 0
    """How many of the pages are full, written and cached."""
    stops: Sequence[int] = ()
    """The prompt positions at which to take a checkpoint."""


@dataclass(slots=True)
class HostCopy:
    """What a request holds for its copy on the host."""

    pages: list[Place] = field(default_factory=list)
    window: dict[int, Place] = field(default_factory=dict)
    state: Place | None = None
    """A retracted request's window pages, by their places in its table, and its live state."""
    held: list[Place] = field(default_factory=list)
    """Those, and the checkpoints that go with them, at both ends."""
    names: list[tuple[Place, Key]] = field(default_factory=list)
    """What to cache once the copy is done."""


@dataclass(frozen=True, slots=True)
class Shortage:
    """Why a request didn't fit. Looking again costs as much as its prefix is long."""

    pages: int
    slots: int
    """It needs this many available."""
    until_step: int
    """By then others may have come to hold part of its prefix."""


@dataclass(slots=True)
class Waiting:
    overtaken: int = 0
    shortage: Shortage | None = None
    uncached: int = 0
    """On a prefill worker: the tokens to compute, as far as was known on arrival."""


@dataclass(slots=True)
class Retracted:
    """Waiting, with all but the last token's cache on the host."""

    copy: HostCopy
    overtaken: int = 0
    shortage: Shortage | None = None


@dataclass(slots=True)
class Following:
    """Waiting, as soon as its leader has cached their prompt."""

    leader: "Request"


@dataclass(slots=True)
class Prefilling:
    allocation: Allocation
    computed: int = 0


@dataclass(slots=True)
class Prefilled:
    allocation: Allocation


@dataclass(slots=True)
class Decoding:
    allocation: Allocation


@dataclass(slots=True)
class Held:
    """A decode worker may be reading the allocation."""

    allocation: Allocation


@dataclass(slots=True)
class Receiving:
    """A transfer may be writing to the allocation."""

    allocation: Allocation
    tokens: int
    """How many the allocation will then cover."""
    sources: Sequence[Place] = ()
    """Held here for the transfer to read."""
    aborted: bool = False
    promotes: bool = False
    """It only brings a prefix from the host into the cache. The request then waits again."""


@dataclass(slots=True)
class Retracting:
    """A victim whose allocation is being copied to the host."""

    allocation: Allocation
    copy: HostCopy


@dataclass(slots=True)
class Draining:
    """It has ended, and its allocation is being copied to the host."""

    allocation: Allocation
    copy: HostCopy


@dataclass(slots=True)
class Preempted:
    """A victim: Waiting or Retracted, once its steps have completed and delivered their tokens."""

    allocation: Allocation
    copy: HostCopy | None = None


@dataclass(slots=True)
class Finished:
    """Forgotten, as soon as its steps have completed."""

    allocation: Allocation


Running = Prefilling | Prefilled | Decoding | Receiving
Leaving = Retracting | Draining | Preempted | Finished
State = Waiting | Retracted | Following | Running | Held | Leaving


@dataclass(slots=True, eq=False, weakref_slot=True)
class RequestGroup:
    """The choices of one client's request."""

    round: int = 0
    """That of the latest to arrive."""
    seats: int = 0
    """How many of them are running."""


class Turn(NamedTuple):
    """The lowest is the first to be admitted, and the last to be evicted."""

    round: int
    arrival: int


@dataclass(slots=True, eq=False)
class Request:
    id: str
    turn: Turn
    group: RequestGroup
    tokens: list[int]
    """The prompt, and the output reported so far."""
    max_length: int
    hashes: PageHashes | None
    """None if it takes no part in the prefix cache."""
    receive: bool = False
    """Another worker can compute what the cache lacks, also after an eviction."""
    offered: int = 0
    """Another worker has the cache of this many tokens. Until the request is first admitted."""
    promoted: bool = False
    """Its prefix has been brought from the host once, to be offered."""
    cold: bool = False
    """It takes no hit, until it has a token."""
    cached_tokens: int | None = None
    """How many tokens it first went on from."""
    followers: list["Request"] = field(default_factory=list)
    checkpoints: list[Key] = field(default_factory=list)
    """Those taken in its prompt."""
    latest_checkpoint: Key | None = None
    """The one taken while it decodes."""
    state: State = field(default_factory=Waiting)
    admitted_length: int = 0
    unreported: deque[int] = field(default_factory=deque)
    """For each planned row whose tokens are still to come, the most that it can produce."""

    @property
    def next_offset(self) -> int:
        """Where the next decode row starts, if every draft in flight is accepted."""
        return min(len(self.tokens) + sum(self.unreported), self.max_length) - 1
