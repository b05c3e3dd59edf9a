"""What a worker counts as it goes."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence

from baton.scheduler.plan import Row, RowKind

SECONDS = [round(step * 10.0**power, 4) for power in range(-3, 3) for step in (1, 2, 5)]
_ROWS = [2**power for power in range(10)]


class Histogram:
    def __init__(self, bounds: Sequence[float]) -> None:
        self.bounds = [*bounds, float("inf")]
        self.counts = [0] * len(self.bounds)
        self.sum = 0.0

    def observe(self, value: float) -> None:
        self.counts[bisect_left(self.bounds, value)] += 1
        self.sum += value


class StepStats:
    def __init__(self) -> None:
        self.prompt_tokens = self.generated_tokens = self.steps = self.drafted = self.accepted = 0
        self.step_seconds = Histogram(SECONDS)
        self.batch_rows = {kind: Histogram(_ROWS) for kind in RowKind}

    def count_rows(self, rows: Sequence[Row]) -> None:
        self.prompt_tokens += sum(row.known for row in rows if row.kind is not RowKind.DECODE)
        for kind, count in Counter(row.kind for row in rows).items():
            self.batch_rows[kind].observe(count)
