"""What a scheduler tells its worker to do."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import IntEnum

from baton.scheduler.kinds import Kind


class RowKind(IntEnum):
    """In the order that a batch lays them out."""

    DECODE = 0
    SHORT_EXTEND = 1
    LONG_EXTEND = 2
    PREFILL = 3


def row_kind(offset: int, length: int, admitted_length: int, width: int) -> RowKind:
    # Even one token is a prefill if it is the first: its slot holds the last owner's state.
    if offset == 0:
        return RowKind.PREFILL
    if length > width:
        return RowKind.LONG_EXTEND
    return RowKind.SHORT_EXTEND if offset < admitted_length else RowKind.DECODE


def prefill_end(length: int, handed_off: bool) -> int:
    """A recurrence can't see a token twice, so the decode worker gets the last one."""
    return length - 1 if handed_off else length


@dataclass(slots=True)
class Row:
    request_id: str
    kind: RowKind
    offset: int
    """Tokens cached before this row."""
    length: int
    known: int
    """How many of its tokens aren't drafts."""
    tokens: Sequence[int] | None
    """The known tokens. None stands for the token last sampled, which only the engine may have."""
    successors: Sequence[int]
    """The token after each of a prompt chunk's tokens. The prompt's last one has none."""
    produces: int
    """The most tokens that it may give. 0 for a row that stops short of the last known token."""
    req_index: int
    """The request's index in the engine's tables, for as long as it runs."""
    slot: int | None
    new_pages: Sequence[int]
    """The pages that no earlier row has named. They are the last of `held_pages`."""
    held_pages: int
    new_window_pages: Sequence[int] = ()
    """Likewise. They come just before place `window_end` in the window layers' table."""
    window_end: int = 0
    tentative: bool = False
    """It follows drafts that are still in flight, so `offset` is only the most that it can be."""
    checkpoint: int = 0
    """The position at which the step is to leave the recurrent state, if the row gets there."""


def fix_offset(row: Row, offset: int) -> Row | None:
    """A tentative row at its true offset. None if the drafts have ended its request."""
    if offset > row.offset:
        return None
    produces = min(row.produces, row.checkpoint - offset if offset < row.checkpoint else row.length)
    return replace(row, offset=offset, produces=produces, tentative=False)


def can_replay(rows: Sequence[Row], width: int) -> bool:
    # A row with no history would read the state that its slot's last owner left.
    # A prompt chunk can have the captured width too, but its tokens aren't drafts.
    return all(row.offset > 0 and row.known == 1 and row.length == width for row in rows)


@dataclass(frozen=True, slots=True)
class Extent:
    """Where the cache of a request's first `tokens` tokens is, or is to go."""

    tokens: int
    pages: tuple[int, ...]
    slot: int | None
    window_pages: tuple[int, ...] = ()
    """For the same tokens as the last of `pages`."""

    def entries(self, kind: Kind) -> tuple[int, ...]:
        slots = () if self.slot is None else (self.slot,)
        return {"kv": self.pages, "window": self.window_pages, "state": slots}[kind]


@dataclass(frozen=True, slots=True)
class Copy:
    """One page or slot to another, each on the device unless it says otherwise."""

    kind: Kind
    source: int
    target: int
    from_host: bool = False
    to_host: bool = False


@dataclass(frozen=True, slots=True)
class Publish:
    """This much of a prompt's cache may be read. The whole of it is held until `LeaseEnded`."""

    request_id: str
    extent: Extent
    partial: bool = False


@dataclass(frozen=True, slots=True)
class Receive:
    """This extent is reserved. Fill it from another worker, and report `TransferDone`."""

    request_id: str
    extent: Extent
    first_page: int = 0
    """The pages before this one are cached here, and mustn't be written.

    The extent leaves out the window pages that are cached here.
    """
    offer: Extent | None = None
    """What the other worker may read from here meanwhile, so as not to compute it."""


@dataclass(frozen=True, slots=True)
class Load:
    """Make these copies beside the steps, and report `TransferDone`."""

    request_id: str
    copies: Sequence[Copy]


@dataclass(frozen=True, slots=True)
class Offload:
    """Once the steps planned so far are done, make these copies and report `OffloadDone`."""

    request_id: str
    copies: Sequence[Copy]
    retraction: bool


Operation = Publish | Receive | Load | Offload


@dataclass(frozen=True, slots=True)
class Plan:
    step: int
    """The number to report in `StepCompleted`, if `has_step`."""
    rows: Sequence[Row]
    operations: Sequence[Operation] = ()
    before: Sequence[Copy] = ()
    after: Sequence[Copy] = ()
    """These copies are part of the step: they come before and after its rows."""
    admitted: Sequence[str] = ()

    @property
    def has_step(self) -> bool:
        return bool(self.rows or self.before)
