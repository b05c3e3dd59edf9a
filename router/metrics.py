"""The router's own series, and one page that merges them with the workers'."""

import asyncio
import time
import uuid
from collections.abc import Iterable

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, generate_latest
from prometheus_client.parser import text_string_to_metric_families

from router.fleet import Fleet
from router.request import Delta

_SECONDS = [round(step * 10.0**power, 4) for power in range(-3, 3) for step in (1, 1.5, 2, 3, 5, 7)]


class Metrics:
    def __init__(self, model_name: str) -> None:
        self._model_name = model_name
        self._id = f"router-{uuid.uuid4().hex[:8]}"
        self._registry = registry = CollectorRegistry()

        def histogram(name: str, meaning: str) -> Histogram:
            return Histogram(f"baton_{name}_seconds", meaning, buckets=_SECONDS, registry=registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"baton_{name}", meaning, labels, registry=registry)

        self._first_token = histogram("time_to_first_token", "From arrival to the first token.")
        self._gap = histogram("inter_token_latency", "Between one request's outputs.")
        self._latency = histogram("e2e_request_latency", "From arrival to the last token.")
        self._prompt_tokens = counter("prompt_tokens", "Prompt tokens of answered requests.")
        self._generated = counter("generation_tokens", "Tokens generated for clients.")
        self._success = counter("request_success", "Requests that finished.", "finished_reason")
        for reason in ("stop", "length"):
            self._success.labels(reason)

    def record(self, delta: Delta, arrived_at: float, previous_at: float | None) -> float:
        """Count a delta. Returns the time, which is the next delta's `previous_at`."""
        now = time.monotonic()
        if previous_at is None:
            self._first_token.observe(now - arrived_at)
            self._prompt_tokens.inc(delta.prompt_tokens)
        else:
            self._gap.observe(now - previous_at)
        self._generated.inc(len(delta.token_ids))
        if delta.finish_reason:
            self._latency.observe(now - arrived_at)
            self._success.labels(delta.finish_reason).inc()
        return now

    async def page(self, fleet: Fleet) -> bytes:
        """Prometheus' text format. A worker that doesn't answer is left out."""
        links = [member.link for member in fleet.members]
        texts = await asyncio.gather(*(link.scrape() for link in links))
        page = _Page(self._model_name)
        page.add([*self._registry.collect(), *fleet.metrics()], "router", self._id)
        for link, text in zip(links, texts, strict=True):
            page.add(text_string_to_metric_families(text), link.worker.role, link.worker.id)
        return generate_latest(page)


class _Page:
    """The format wants all the samples of one name together, whichever process they are from."""

    def __init__(self, model_name: str) -> None:
        self._model_name = model_name
        self._families: dict[str, Metric] = {}

    def add(self, families: Iterable[Metric], role: str, worker: str) -> None:
        origin = {"model_name": self._model_name, "role": role, "worker": worker}
        for family in families:
            for sample in family.samples:
                if sample.name.endswith("_created"):
                    continue
                if family.name not in self._families:
                    merged = Metric(family.name, family.documentation, family.type)
                    self._families[family.name] = merged
                labels = sample.labels | origin
                self._families[family.name].add_sample(sample.name, labels, sample.value)

    def collect(self) -> Iterable[Metric]:
        return self._families.values()
