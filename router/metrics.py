"""The router's own series, and one page that merges them with the workers'."""

import asyncio
import bisect
import itertools
import json
import re
import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterator
from typing import get_args

from prometheus_client import Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.utils import floatToGoString

from baton.settings import RoleName
from router.dispatch.fleet import Fleet
from router.protocol.request import Delta

_SECONDS = [round(step * 10.0**power, 4) for power in range(-3, 3) for step in (1, 1.5, 2, 3, 5, 7)]
_BOUNDS = [*map(floatToGoString, _SECONDS), "+Inf"]
_AFTER_NAME = re.compile("[{ ]")


class _Histogram:
    """prometheus_client's takes locks and walks its buckets, which is too much for every token."""

    def __init__(self, name: str, help_text: str) -> None:
        self._name, self._help_text = name, help_text
        self._counts = [0] * len(_BOUNDS)
        self._sum = 0.0

    def observe(self, seconds: float) -> None:
        self._counts[bisect.bisect_left(_SECONDS, seconds)] += 1
        self._sum += seconds

    def family(self) -> Metric:
        buckets = list(zip(_BOUNDS, itertools.accumulate(self._counts), strict=True))
        return HistogramMetricFamily(f"baton_{self._name}", self._help_text, buckets, self._sum)


class Metrics:
    """For use on the event loop only."""

    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self.collectors: list[Callable[[], Iterator[Metric]]] = []
        """The host may add series of its own."""
        self._id = f"router-{uuid.uuid4().hex[:8]}"
        self.ttft = _Histogram("time_to_first_token_seconds", "From arrival to the first token.")
        self.itl = _Histogram("inter_token_latency_seconds", "Between one choice's outputs.")
        self.e2e = _Histogram("e2e_request_latency_seconds", "From arrival to the last token.")
        self.prompt_tokens = self.generated = 0
        self.certificate_expiry: float | None = None
        self.finished = Counter(stop=0, length=0, tool_calls=0)
        # A series that starts at its first event would have no rate for that event.
        self.failures = Counter(dict.fromkeys((400, 401, 404, 408, 413, 429, 500, 503), 0))
        self._slo = Counter({(slo, met): 0 for slo in self.slo_seconds for met in (True, False)})

    @property
    def slo_seconds(self) -> dict[str, float]:
        settings = self._fleet.settings
        return {"ttft": settings.ttft_slo_ms / 1000, "itl": settings.itl_slo_ms / 1000}

    def count_slo(self, slo: str, seconds: float) -> None:
        self._slo[slo, seconds <= self.slo_seconds[slo]] += 1

    async def page(self) -> bytes:
        """Prometheus' text format. A worker that doesn't answer is left out."""
        links = list(self._fleet.links.values())
        texts = await asyncio.gather(*(link.scrape() for link in links))
        families: dict[str, list[str]] = {}
        self._merge(families, generate_latest(self).decode(), "router", self._id)
        for link, text in zip(links, texts, strict=True):
            self._merge(families, text, link.worker.role, link.worker.id)
        return "".join(f"{line}\n" for lines in families.values() for line in lines).encode()

    def collect(self) -> Iterator[Metric]:
        yield from (each.family() for each in (self.ttft, self.itl, self.e2e))
        if (expiry := self.certificate_expiry) is not None:
            name = "baton_certificate_expiry_timestamp_seconds"
            yield GaugeMetricFamily(name, "When the certificate in use expires.", expiry)
        retries = self._fleet.retries
        for name, help_text, total in (
            ("prompt_tokens", "Prompt tokens of answered requests.", self.prompt_tokens),
            ("generation_tokens", "Tokens generated for clients.", self.generated),
            ("migrations", "Choices moved to another worker.", retries["migration"]),
            ("handoff_retries", "Hand-offs that failed and were redone.", retries["handoff"]),
        ):
            yield CounterMetricFamily(f"baton_{name}", help_text, total)
        finished = {(reason,): count for reason, count in self.finished.items()}
        yield _counters("request_success", "Choices that finished.", ["finished_reason"], finished)
        failures = {(str(code),): count for code, count in self.failures.items()}
        yield _counters("request_failures", "Errors sent, by HTTP status.", ["code"], failures)
        by_slo = {(slo, str(met).lower()): count for (slo, met), count in self._slo.items()}
        yield _counters("slo_requests", "Requests, by target met.", ["slo", "met"], by_slo)
        workers = GaugeMetricFamily("baton_workers", "Workers in service.", labels=["pool"])
        for role in get_args(RoleName):
            workers.add_metric([role], len(self._fleet.serving(role)))
        yield workers
        losses = {(role,): self._fleet.losses[role] for role in get_args(RoleName)}
        yield _counters("worker_losses", "Workers lost without a drain.", ["pool"], losses)
        for collector in self.collectors:
            yield from collector()

    def _merge(self, families: dict[str, list[str]], text: str, role: str, worker: str) -> None:
        """The format wants all the samples of one name together, whichever process they are from.

        The texts are our own, so they are spliced line by line: parsing would stall the streams.
        """
        settings = self._fleet.settings
        values = {
            "model_name": settings.model_name,
            "role": role,
            "worker": worker,
        }
        origin = ",".join(f"{k}={json.dumps(v, ensure_ascii=False)}" for k, v in values.items())
        for block in f"\n{text}".split("\n# HELP ")[1:]:
            help_line, type_line, *samples = block.rstrip("\n").split("\n")
            name, _, _ = help_line.partition(" ")
            if name.endswith("_created"):
                continue
            lines = families.setdefault(name, [f"# HELP {help_line}", type_line])
            for sample in samples:
                series, rest = _AFTER_NAME.split(sample, maxsplit=1)
                separator = "," if sample[len(series)] == "{" else "} "
                lines.append(f"{series}{{{origin}{separator}{rest}")


class RequestTimer:
    """Counts one request's deltas."""

    def __init__(self, metrics: Metrics) -> None:
        self._metrics = metrics
        self._arrived_at = time.monotonic()
        self._previous_at: dict[int, float] = {}
        self._later_tokens, self._later_seconds = 0, 0.0

    def record(self, delta: Delta) -> None:
        metrics = self._metrics
        now = time.monotonic()
        if (previous_at := self._previous_at.get(delta.index)) is not None:
            metrics.itl.observe(now - previous_at)
            self._later_tokens += len(delta.token_ids)
            self._later_seconds += now - previous_at
        elif not self._previous_at:
            metrics.ttft.observe(now - self._arrived_at)
            metrics.count_slo("ttft", now - self._arrived_at)
            metrics.prompt_tokens += delta.usage.prompt_tokens
        self._previous_at[delta.index] = now
        metrics.generated += len(delta.token_ids)
        if delta.finish_reason:
            metrics.finished[delta.finish_reason] += 1
        if delta.last:
            metrics.e2e.observe(now - self._arrived_at)

    def close(self) -> None:
        """A client that gave up counts too, or an overload would look like success."""
        waited = time.monotonic() - self._arrived_at
        if self._later_tokens:
            self._metrics.count_slo("itl", self._later_seconds / self._later_tokens)
        elif not self._previous_at and waited > self._metrics.slo_seconds["ttft"]:
            self._metrics.count_slo("ttft", waited)


def _counters(name: str, help_text: str, labels: list[str], counts: dict) -> Metric:
    family = CounterMetricFamily(f"baton_{name}", help_text, labels=labels)
    for values, count in counts.items():
        family.add_metric(values, count)
    return family
