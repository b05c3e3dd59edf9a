"""A worker's rates, from the totals that it sends."""

from collections import deque
from collections.abc import Sequence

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


def load_of(meters: Sequence[Meter], starved: bool) -> RoleLoad:
    return RoleLoad(
        workers=len(meters),
        requests=sum(meter.status.waiting + meter.status.running for meter in meters),
        busy=sum(meter.rate("busy_seconds") for meter in meters),
        queued_seconds=sum(meter.status.queued_tokens * meter.token_seconds for meter in meters),
        cache_usage=sum(meter.status.cache_usage for meter in meters),
        step_seconds=sum(meter.step_seconds for meter in meters) / max(1, len(meters)),
        starved=starved,
    )
