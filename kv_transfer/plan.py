"""Which bytes go where, between two workers that may divide the model differently.

Each rank knows which runs of an undivided entry it holds. So a plan is just where those overlap.
"""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple

from baton.scheduler.plan import Extent
from kv_transfer.handshake import Region, TransferError


@dataclass(frozen=True, slots=True)
class Piece:
    """Bytes of an entry that lie together on the reading rank, and on each rank that has them."""

    region: int
    offset: int
    length: int
    sources: tuple[tuple[int, int], ...]
    """A rank, and the offset there. There are several where ranks hold copies."""


class Move(NamedTuple):
    """One piece of several entries, from one rank."""

    piece: int
    source_rank: int
    source_offset: int
    source_entries: Sequence[int]
    target_entries: Sequence[int]


class Route:
    """For one reading rank."""

    def __init__(
        self, rank: int, ours: Sequence[Region], theirs: Sequence[Sequence[Region]]
    ) -> None:
        self.rank, self.ours, self.theirs = rank, ours, theirs
        self.pieces = [
            piece
            for index, region in enumerate(ours)
            for piece in _pieces(index, region, [regions[index] for regions in theirs])
        ]

    def moves(self, source: Extent, target: Extent) -> Iterator[Move]:
        """Reads of what several ranks hold take turns."""
        for number, piece in enumerate(self.pieces):
            ours, theirs = self.ours[piece.region], self.theirs[0][piece.region]
            sources, targets = source.entries(ours.kind), target.entries(ours.kind)
            if len(sources) != len(targets):
                raise TransferError(
                    f"{len(sources)} entries of {ours.layout} aren't {len(targets)}"
                )
            for entry in (min(sources), max(sources)) if sources else ():
                if not 0 < entry < theirs.entries:
                    raise TransferError(f"{theirs.layout} has no entry {entry}")
            holders = len(piece.sources)
            for first in range(min(holders, len(sources))):
                holder = piece.sources[(first + number + self.rank) % holders]
                yield Move(number, *holder, sources[first::holders], targets[first::holders])


def _pieces(index: int, ours: Region, theirs: Sequence[Region]) -> Iterator[Piece]:
    cuts = sorted({edge for region in theirs for run in region.runs for edge in run})
    tables = [(*zip(*region.runs, strict=True), _offsets(region)) for region in theirs]
    for (start, stop), offset in zip(ours.runs, _offsets(ours), strict=False):
        inner = cuts[bisect_right(cuts, start) : bisect_right(cuts, stop - 1)]
        for first, last in pairwise([start, *inner, stop]):
            sources = []
            for rank, (starts, stops, offsets) in enumerate(tables):
                run = bisect_right(starts, first) - 1
                if run >= 0 and last <= stops[run]:
                    sources.append((rank, offsets[run] + first - starts[run]))
            if not sources:
                raise TransferError(f"no rank there holds all of {ours.layout}")
            yield Piece(index, offset + first - start, last - first, tuple(sources))


def _offsets(region: Region) -> list[int]:
    return list(accumulate((stop - start for start, stop in region.runs), initial=0))
