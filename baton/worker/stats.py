"""What a worker counts as it goes."""

from collections import Counter
from collections.abc import Sequence

from prometheus_client import Histogram

from baton.scheduler.plan import Row, RowKind

_SECONDS = [round(step * 10.0**power, 4) for power in range(-3, 3) for step in (1, 2, 5)]


def seconds_histogram(name: str, meaning: str) -> Histogram:
    return Histogram(f"baton_{name}_seconds", meaning, buckets=_SECONDS, registry=None)


class StepStats:
    def __init__(self) -> None:
        self.prompt_tokens = self.generated_tokens = self.steps = 0
        self.busy_seconds = 0.0
        self.step_seconds = seconds_histogram("step_time", "How long a step took.")
        self.batch_rows = Histogram(
            "baton_batch_rows",
            "Rows of a kind, in the steps that have any.",
            ["kind"],
            buckets=[2**power for power in range(10)],
            registry=None,
        )
        self._rows = {kind: self.batch_rows.labels(kind.name.lower()) for kind in RowKind}

    def count_rows(self, rows: Sequence[Row]) -> None:
        self.prompt_tokens += sum(row.known for row in rows if row.kind is not RowKind.DECODE)
        for kind, count in Counter(row.kind for row in rows).items():
            self._rows[kind].observe(count)

    def count_completion(self, seconds: float) -> None:
        self.steps += 1
        self.busy_seconds += seconds
        self.step_seconds.observe(seconds)
