"""The shapes that steps are padded to."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass

from baton.engine_config import EngineConfig
from baton.kernels.interface import Batch

PIECEWISE_TOKENS = (16, *range(32, 513, 32))
"""In a larger step the arithmetic should hide the launches. This hasn't been tuned on a GPU."""


@dataclass(frozen=True, slots=True)
class Buckets:
    """Row counts. An engine that is all eager has none."""

    plain: Sequence[int]
    with_drafts: Sequence[int]
    width: int
    piecewise: Sequence[int] = ()
    """Token counts, for the steps that aren't static."""

    @classmethod
    def of(cls, config: EngineConfig) -> "Buckets":
        """On a GPU each costs a capture. On a CPU a padding row costs as much as a real one."""
        if config.enforce_eager:
            return cls([], [], config.width)
        most = config.max_rows
        if config.gpu is None:
            sizes = [*range(1, 8), *range(8, most, 2)]
        else:
            sizes = [1, 2, 4, *range(8, 256, 8), *range(256, most, 32)]
        sizes = [*(size for size in sizes if size < most), most]
        drafting = bisect_left(sizes, config.drafting_rows) + 1 if config.drafting_rows else 0
        tokens = [] if config.gpu is None else PIECEWISE_TOKENS
        piecewise = [count for count in tokens if count <= config.token_budget]
        return cls(sizes, sizes[:drafting], config.width, piecewise)

    def fit(self, rows: int) -> int | None:
        return self.plain[bisect_left(self.plain, rows)] if self.plain else None

    def fit_pieces(self, batch: Batch) -> int | None:
        # After drafts, recurrences run again on their inputs, which later gaps would overwrite.
        if batch.static or batch.width > 1:
            return None
        return next((count for count in self.piecewise if count >= len(batch.tokens)), None)

    @property
    def shapes(self) -> list[tuple[int, int]]:
        """Rows and width, from the most tokens to the fewest."""
        shapes = [(rows, 1) for rows in self.plain]
        shapes += [(rows, self.width) for rows in self.with_drafts]
        return sorted(shapes, key=math.prod, reverse=True)
