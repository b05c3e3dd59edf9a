"""A worker's rates, from the totals that it sends."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from statistics import fmean

from baton.v1 import worker_pb2 as pb
from deploy.control.autoscale import RoleLoad

WINDOW = 6  # Readings, a second apart.


class Meter:
    def __init__(self) -> None:
        self._readings: deque[tuple[float, pb.Status]] = deque(maxlen=WINDOW)
        self.token_seconds = 0.0

    def read(self, now: float, status: pb.Status) -> None:
        self.status = status
        self._readings.append((now, status))
        if tokens := self.rate("prompt_tokens"):  # Else it is idle, or in a long step.
            self.token_seconds = self.rate("busy_seconds") / tokens

    @property
    def step_seconds(self) -> float:
        steps = self.rate("steps")
        return self.rate("busy_seconds") / steps if steps else 0

    def rate(self, total: str) -> float:
        (start, first), (end, last) = self._readings[0], self._readings[-1]
        return (getattr(last, total) - getattr(first, total)) / (end - start) if end > start else 0


def load_of(workers: Sequence[Sequence[Meter]], starved: bool) -> RoleLoad:
    """Each worker has a meter for each attention group, and is as loaded as their mean."""

    def total(figure: Callable[[Meter], float]) -> float:
        return sum(fmean(map(figure, groups)) for groups in workers)

    return RoleLoad(
        workers=len(workers),
        requests=math.ceil(total(lambda meter: meter.status.waiting + meter.status.running)),
        busy=total(lambda meter: meter.rate("busy_seconds")),
        queued_seconds=total(lambda meter: meter.status.queued_tokens * meter.token_seconds),
        cache_usage=total(lambda meter: meter.status.cache_usage),
        step_seconds=total(lambda meter: meter.step_seconds) / max(1, len(workers)),
        starved=starved,
    )
