"""Where the time to a request's first token went, and how much of its prompt was cached."""

import logging
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily

from baton.v1 import worker_pb2 as pb
from baton.worker.metrics import seconds_histogram
from baton.worker.stats import SECONDS, Histogram

logger = logging.getLogger(__name__)
_STAGES = {
    "queue": "Waiting to be admitted, on the decode and the prefill worker.",
    "prefill": "Computing the prompt.",
    "transfer": "Pulling what was left of the cache when prefill ended.",
    "first_step": "From a whole cache to the first token.",
}


@dataclass(slots=True)
class Progress:
    """Times are this worker's. The prefill worker says only how long its own queue took."""

    prompt_tokens: int
    arrived_at: float = field(default_factory=time.monotonic)
    admitted_at: float | None = None
    handoff: pb.Handoff | None = None
    prefilled_at: float | None = None
    received_at: float | None = None


class Stages:
    def __init__(self) -> None:
        self._stages = {stage: Histogram(SECONDS) for stage in _STAGES}
        self._queried = self._hit = 0

    def record(self, request_id: str, progress: Progress, first: pb.Output) -> None:
        """Also adds to the output the times that the router can't see."""
        now = time.monotonic()
        admitted = progress.admitted_at or progress.arrived_at
        prefilled = progress.prefilled_at or now
        received = progress.received_at or now
        queued_there = progress.handoff.queue_seconds if progress.handoff else 0
        seconds = {
            "queue": admitted - progress.arrived_at + queued_there,
            "prefill": prefilled - admitted - queued_there,
            "transfer": received - prefilled,
            "first_step": now - received,
        }
        for stage, histogram in self._stages.items():
            histogram.observe(seconds[stage])
        self._queried += progress.prompt_tokens
        self._hit += first.cached_tokens
        first.queue_seconds = admitted - progress.arrived_at
        first.first_step_seconds = seconds["first_step"]
        line = "request %s: queue %.3f s, prefill %.3f s, transfer %.3f s, first step %.3f s"
        logger.info(line, request_id, *seconds.values())

    def metrics(self) -> Iterator[Metric]:
        for stage, meaning in _STAGES.items():
            yield seconds_histogram(f"request_{stage}_time", meaning, self._stages[stage])
        yield CounterMetricFamily(
            "baton_prefix_cache_queries", "Prompt tokens of started requests.", self._queried
        )
        yield CounterMetricFamily(
            "baton_prefix_cache_hits", "Prompt tokens that no worker had to compute.", self._hit
        )
