"""The series that every worker has. Most are read at a scrape, so a step pays nothing for them."""

from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import accumulate
from typing import get_args

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from baton.scheduler.kinds import Kind
from baton.worker.role import Role
from baton.worker.stats import Histogram


class WorkerMetrics(Collector):
    def __init__(self, role: Role) -> None:
        self._role = role

    def collect(self) -> Iterator[Metric]:
        now = self._role.loop.scheduler.gauges()
        stats = self._role.loop.stats
        leases, traffic = self._role.transfers.leases, self._role.transfers.traffic
        on_gpu = self._role.loop.engine.config.gpu is not None
        for name, meaning, value in [
            ("on_gpu", "1 on a GPU, and 0 on a CPU.", int(on_gpu)),
            ("num_requests_waiting", "Requests that wait to be admitted.", now.waiting),
            ("num_requests_running", "Requests being computed or received.", now.running),
            ("queued_prompt_tokens", "Prompt tokens still to compute.", now.queued_tokens),
            ("pages_in_use", "KV pages held by requests or transfers.", now.pages_in_use),
            (
                "window_pages_in_use",
                "Sliding-window pages held, likewise.",
                now.window_pages_in_use,
            ),
            ("state_slots_in_use", "State slots held by requests or transfers.", now.slots_in_use),
            ("kv_cache_usage_perc", "The share of KV pages in use, from 0 to 1.", now.page_usage),
            ("window_usage_ratio", "The share of window pages in use.", now.window_usage),
            ("state_slot_usage_ratio", "The share of state slots in use.", now.slot_usage),
            ("pages_cached", "KV pages that only the prefix cache holds.", now.cached_pages),
            ("host_pages_cached", "KV pages in the host tier.", now.host_pages),
            ("leases_held", "Caches held for a peer to read.", len(leases)),
            ("oldest_lease_age_seconds", "The age of the oldest lease.", leases.oldest_seconds),
        ]:
            yield GaugeMetricFamily(f"baton_{name}", meaning, value)
        for name, meaning, value in [
            ("num_preemptions", "Requests evicted for lack of pages.", now.preemptions),
            ("retractions", "Evictions that kept the cache on the host.", now.retractions),
            ("prompt_tokens_computed", "Prompt tokens run through the model.", stats.prompt_tokens),
            (
                "expert_tokens",
                "Tokens sent to this attention group's experts.",
                self._role.loop.engine.expert_load,
            ),
            ("kv_transfer_late_bytes", "Bytes left when prefill ended.", traffic.late_bytes),
            ("kv_transfer_checked_bytes", "Bytes whose checksums agreed.", traffic.checked_bytes),
            ("kv_transfer_seconds", "Time spent reading from other workers.", traffic.seconds),
            ("kv_transfer_failures", "Pulls that had to be discarded.", traffic.failures),
        ]:
            yield CounterMetricFamily(f"baton_{name}", meaning, value)
        moved = {kind: traffic.bytes[kind] for kind in get_args(Kind)}
        yield labelled_counter("baton_kv_transfer_bytes", "Bytes pulled from peers.", "kind", moved)
        transports = Counter(peer.transport for peer in traffic.peers.values())
        meaning = "Open links over which this worker pulls."
        links = GaugeMetricFamily("baton_kv_transfer_links", meaning, labels=["transport"])
        for transport in ("rdma", "local", "tcp"):
            links.add_metric([transport], transports[transport])
        yield links
        yield seconds_histogram("step_time", "How long a step took.", stats.step_seconds)
        meaning = "Rows of a kind, in the steps that have any."
        batch_rows = HistogramMetricFamily("baton_batch_rows", meaning, labels=["kind"])
        for kind, rows in stats.batch_rows.items():
            batch_rows.add_metric([kind.name.lower()], _buckets(rows), rows.sum)
        yield batch_rows
        yield from self._role.metrics()


def labelled_counter(name: str, meaning: str, label: str, values: Mapping[str, int]) -> Metric:
    counter = CounterMetricFamily(name, meaning, labels=[label])
    for key, value in values.items():
        counter.add_metric([key], value)
    return counter


def seconds_histogram(name: str, meaning: str, seconds: Histogram) -> Metric:
    return HistogramMetricFamily(f"baton_{name}_seconds", meaning, _buckets(seconds), seconds.sum)


def _buckets(histogram: Histogram) -> list[tuple[str, int]]:
    bounds = map(floatToGoString, histogram.bounds)
    return list(zip(bounds, accumulate(histogram.counts), strict=True))
