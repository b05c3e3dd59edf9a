"""What a scheduler tells its worker to do."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum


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
    samples: bool
    seat: int
    """The request's line in the engine's tables, for as long as it runs."""
    slot: int | None
    new_pages: Sequence[int]
    """The pages that no earlier row has named. They are the last of `held_pages`."""
    held_pages: int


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


@dataclass(frozen=True, slots=True)
class Publish:
    """This cache is complete, and is held until `LeaseEnded`."""

    request_id: str
    extent: Extent


@dataclass(frozen=True, slots=True)
class Receive:
    """This room is reserved. Fill it, and report `TransferDone`."""

    request_id: str
    extent: Extent


Operation = Publish | Receive


@dataclass(frozen=True, slots=True)
class Plan:
    step: int
    """The number to report in `StepLanded`, if there are rows."""
    rows: Sequence[Row]
    operations: Sequence[Operation]
