"""Three routers that share real workers, and a real Prometheus that watches them."""

import contextlib
import json
import logging
import math
import re
import ssl
import time
from collections import Counter
from functools import partial
from types import SimpleNamespace

import httpx2
import pytest
from prometheus_client.parser import text_string_to_metric_families

from deploy.control import report
from deploy.control.snapshot import Snapshot
from deploy.control.update_state import Update
from deploy.monitoring import dashboards
from deploy.ray_compat.controller import Deployment, ReplicaInfo
from tests.monitoring.prometheus import ROOT, Prometheus, alerts, discovery, program, promtool
from tests.router.cluster import MODEL, PATIENCE_SECONDS, Loop, Service, Worker, samples, wait_until
from tests.router.test_access import make_certificate
from tests.support.models import tiny

STAGES = dashboards.STAGES.values()
ORIGIN = {"model_name", "role", "worker"}


class Site:
    def __init__(self, stack, secrets):
        small = dict(hidden_size=32, mamba_num_heads=2, ssm_state_size=16, chunk_size=16)
        self._folder = tiny("nemotron_h", text=True, vocab_size=49_280, **small)
        self._stack = stack
        self._loop = stack.enter_context(contextlib.closing(Loop()))
        self.routers = [Service(self._loop, self._folder) for _ in range(2)]
        self.leader = self.routers[0]
        self.issuer, key = make_certificate(secrets, "router", "-nodes", "-days", "30")
        # Some series exist only with these settings.
        optional = dict(ssl_certfile=self.issuer, ssl_keyfile=key, max_decode=4)
        self._all = [*self.routers, Service(self._loop, self._folder, **optional)]
        self.workers = []
        for router in self._all:
            stack.callback(router.stop)
            sizes = router.settings.worker_counts()
            steady = Snapshot(None, {}, sizes, 0, "", set(), Update(), {})
            series = partial(report.service_metrics, steady, router.router.fleet, Counter())
            router.router.pipeline.metrics.collectors.append(series)

    def add(self, role):
        worker = Worker(self._loop, role, self._folder)
        self.workers.append(worker)
        self._stack.callback(worker.stop)
        for router in self._all:
            router.set_workers(*self.workers)

    def fullest_scrape(self):
        url = self._all[-1].url.replace("http", "https")
        trust = ssl.create_default_context(cafile=self.issuer)
        return httpx2.get(f"{url}/metrics", verify=trust, trust_env=False).text

    def targets(self):
        """A service's routers share a port, and these can't. So each is listed on its own."""
        listed = []
        for router in self._all:
            alone = Deployment(1, [ReplicaInfo(router.url, "running", "127.0.0.1")], 0, 1, None)
            manager = SimpleNamespace(service="watched", settings=router.settings)
            listed += report.targets(
                manager, SimpleNamespace(routers=alone, leader=self.leader.url)
            )
        return listed


def complete(router, first_token):
    """Gives the request's id."""
    prompt = list(range(first_token, first_token + 40))
    return router.openai.completions.create(
        model=MODEL, prompt=prompt, max_tokens=5, extra_body={"ignore_eos": True}
    )._request_id


@pytest.fixture(scope="module")
def empty_site(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        yield Site(stack, tmp_path_factory.mktemp("secrets"))


@pytest.fixture(scope="module")
def site(empty_site):
    empty_site.add("prefill")
    empty_site.add("decode")
    return empty_site


@pytest.fixture(scope="module")
def prometheus(request, tmp_path_factory):
    """It has scraped every router before and after some traffic."""
    program("prometheus")
    site = request.getfixturevalue("empty_site")
    folder = tmp_path_factory.mktemp("prometheus")
    with (
        discovery(site.targets()) as address,
        contextlib.closing(Prometheus(folder, address, site.issuer)) as server,
    ):
        request.getfixturevalue("site")  # Now, since Prometheus takes seconds to begin.
        wait_until(lambda: len(server.query("baton_generation_tokens_total")) == 3)
        wait_until(lambda: len(server.query("baton_pages_in_use")) == len(site.workers))
        for number, router in enumerate(site.routers):
            complete(router, 100 * number)
        assert site.leader.http("/v1/completions", {"prompt": []}).status == 400
        after = f"timestamp(baton_generation_tokens_total) > {time.time()}"
        wait_until(lambda: len(server.query(after)) == 3)
        yield server


def assert_all(items, holds):
    """Each may take a while: on a busy machine a scrape can time out, which hides its series."""
    assert items
    deadline = time.monotonic() + PATIENCE_SECONDS
    while True:
        items = [item for item in items if not holds(item)]
        if not items or time.monotonic() >= deadline:
            break
        time.sleep(0.2)
    assert not items


@pytest.mark.parametrize("name", ["overview", "workers"])
def test_every_query_of_every_panel_returns_data(prometheus, name):
    board = json.loads((dashboards.FOLDER / f"{name}.json").read_text())
    [variable] = [each for each in board["templating"]["list"] if each["type"] == "query"]
    series, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", variable["query"]).groups()
    [service] = {labels[label] for labels, _ in prometheus.query(f"last_over_time({series}[10m])")}

    def draws_named_lines(target):
        query = target["expr"].replace("$__rate_interval", "10m")
        found = prometheus.query(query.replace(f"${variable['name']}", service))
        legend = set(re.findall(r"{{(\w+)}}", target["legendFormat"]))
        lines = [labels for labels, value in found if math.isfinite(value)]
        return lines and all(legend <= labels.keys() for labels in lines)

    charts = [panel for panel in board["panels"] if panel["type"] != "row"]
    assert_all([target for chart in charts for target in chart["targets"]], draws_named_lines)


def test_alerts_read_series_that_exist_and_are_quiet(prometheus):
    conditions = {rule["alert"]: rule["expr"] for rule in alerts()}
    selectors = re.findall(r"\b(?:baton_\w+|up)\b(?:{.*?})?", " ".join(conditions.values()))
    assert_all(selectors, prometheus.query)
    untimed = [condition for name, condition in conditions.items() if "Slo" not in name]
    assert_all(untimed, lambda condition: not prometheus.query(condition))


def test_workers_are_counted_once_and_found_as_they_come(site, prometheus):
    def agrees(name, expected):
        wait_until(lambda: prometheus.values(f"sum({name})") == [expected])

    agrees("baton_prompt_tokens_computed_total", sum(w.computed() for w in site.workers))
    generated = "baton_generation_tokens_total"
    agrees(generated, sum(router.total(generated) for router in site.routers))
    # Copies would merge into one series, and their interleaved samples would look like resets.
    own = [
        s for s in samples(site.routers[1].http("/metrics").text) if s.labels["role"] == "router"
    ]
    instance = site.routers[1].url.removeprefix("http://")
    agrees(f'scrape_samples_post_metric_relabeling{{instance="{instance}"}}', len(own))
    site.add("decode")
    agrees("group by (worker) (baton_decode_steps_total)", 2)
    found = prometheus.query("last_over_time(baton_decode_steps_total{mode='eager'}[10m])")
    assert not any({"instance", "leader"} & labels.keys() for labels, _ in found)


def test_promtool_accepts_a_scrape(site):
    promtool("check", "metrics", text=site.fullest_scrape())


def test_only_a_router_with_a_certificate_says_when_it_expires(site):
    name = "baton_certificate_expiry_timestamp_seconds"
    [expiry] = [each.value for each in samples(site.fullest_scrape()) if each.name == name]
    assert (expiry - time.time()) / 86_400 == pytest.approx(30, abs=0.1)
    assert name not in site.leader.http("/metrics").text


def test_the_manual_lists_exactly_the_series_of_a_scrape(site):
    scraped = {}
    for family in text_string_to_metric_families(site.fullest_scrape()):
        name = f"{family.name}_total" if family.type == "counter" else family.name
        labels = {key for sample in family.samples for key in sample.labels} - ORIGIN - {"le"}
        scraped[name] = family.type, labels, {sample.labels["role"] for sample in family.samples}

    listed, roles = {}, None
    headings = {"Router": {"router"}, "Every worker": {"prefill", "decode"}, "Decode": {"decode"}}
    for line in (ROOT / "docs" / "monitoring.md").read_text().splitlines():
        if line.startswith("### "):
            roles = headings.get(line[4:])
        elif row := re.match(r"\| `(baton_\w+)(?:{(.*?)})?` \| (\w+) \|", line):
            name, labels, kind = row.groups("")
            listed[name] = kind, set(re.findall(r"\w+", labels)), roles
    assert listed == scraped


def test_the_stages_are_parts_of_the_time_to_first_token(site):
    def read():
        names = [*STAGES, "time_to_first_token_seconds"]
        return [site.leader.total(f"baton_{name}_sum") for name in names]

    before = read()
    complete(site.leader, 300)
    *stages, whole = (now - then for now, then in zip(read(), before, strict=True))
    assert min(stages) > 0
    assert sum(stages) < whole


def test_the_clients_request_id_is_in_all_three_logs(site, caplog):
    caplog.set_level(logging.INFO)
    request_id = complete(site.leader, 400)
    records = [r for r in caplog.records if f"request {request_id}.0: " in r.getMessage()]
    packages = [record.name.partition(".")[0] for record in records]
    assert packages == ["router", "prefill_worker", "decode_worker"]
