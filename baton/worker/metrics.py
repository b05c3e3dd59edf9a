"""The series that every worker has. They are read at a scrape, so a step pays nothing for them."""

from collections.abc import Iterator

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from baton.worker.role import Role


class WorkerMetrics(Collector):
    def __init__(self, role: Role) -> None:
        self._role = role

    def collect(self) -> Iterator[Metric]:
        loop = self._role.loop
        now = loop.scheduler.gauges()
        running = now.prefilling + now.decoding + now.receiving
        usage = now.pages_in_use / (loop.engine.sizes.pages - 1)
        for name, meaning, value in [
            ("num_requests_waiting", "Requests that wait to be admitted.", now.waiting),
            ("num_requests_running", "Requests being computed or received.", running),
            ("pages_in_use", "KV pages held by requests or transfers.", now.pages_in_use),
            ("state_slots_in_use", "State slots held by requests or transfers.", now.slots_in_use),
            ("kv_cache_usage_perc", "The share of KV pages in use, from 0 to 1.", usage),
        ]:
            yield GaugeMetricFamily(f"baton_{name}", meaning, value)
        yield CounterMetricFamily(
            "baton_num_preemptions", "Requests evicted for lack of pages.", now.preemptions
        )
        yield CounterMetricFamily(
            "baton_prompt_tokens_computed",
            "Prompt tokens run through the model.",
            loop.prompt_tokens_computed,
        )
        yield from self._role.metrics()


def labelled_counter(name: str, meaning: str, label: str, values: dict[str, int]) -> Metric:
    counter = CounterMetricFamily(name, meaning, labels=[label])
    for key, value in values.items():
        counter.add_metric([key], value)
    return counter


def leases_held(count: int) -> Metric:
    return GaugeMetricFamily("baton_leases_held", "Caches held for a peer to read.", count)
