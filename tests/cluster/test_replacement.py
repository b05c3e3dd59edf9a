"""Workers of one rank and of two are scaled and replaced, in order, on one service each."""

import psutil
import pytest

from tests.support.exactness import EXACT, assert_exact_and_split
from tests.support.models import tiny
from tests.support.operations import healthy, ids, ranks, run
from tests.support.service import Service, wait_until
from tests.support.traffic import Traffic

pytestmark = pytest.mark.sampled("one rank")


@pytest.fixture(scope="module")
def folder():
    return tiny("nemotron_h", text=True)


@pytest.fixture(scope="module", params=[1, 2], ids=["one rank", "two ranks"])
def size(request):
    return request.param


@pytest.fixture(scope="module")
def service(folder, size):
    with Service(folder, *EXACT, "--decode-tp", size, "--drain-seconds", 240) as service:
        yield service.wait_ready()


def test_scaling_counts_workers_and_loses_no_stream(service, folder, size):
    assert "2 decode (pinned)" in run(service, "scale", "--decode", 2)
    assert (len(ids(service, "decode")), len(ranks(service, "decode"))) == (2, 2 * size)
    with Traffic(service, clients=4, max_tokens=60) as traffic:
        run(service, "scale", "--decode", 1)
    traffic.assert_exact(folder)
    wait_until(lambda: len(ranks(service, "decode")) == size, 60)
    assert "Lost" not in service.output


def test_a_restart_under_load_replaces_every_worker_and_loses_no_stream(service, folder):
    old = service.workers()
    with Traffic(service, clients=1) as traffic:
        run(service, "restart")
    traffic.assert_exact(folder)
    assert len({worker["pid"] for worker in [*old, *service.workers()]}) == 4
    assert "Lost" not in service.output


def test_a_hung_worker_and_a_killed_router_come_back(service, folder):
    prefill, decode = service.workers()
    hung = psutil.Process(decode["pid"])
    (router,) = (each for each in service.processes() if ":router" in " ".join(each.cmdline()))
    hung.suspend()
    router.kill()
    wait_until(lambda: not hung.is_running(), 60)
    service.wait_for_output("A router died")
    wait_until(lambda: healthy(service), 120)
    assert ids(service, "prefill") == {prefill["id"]}
    assert_exact_and_split(service, folder, recurrent=True, seed=1)
    assert "1 decode (pinned)" in run(service, "status")
    assert "pinned" not in run(service, "scale", "--auto")


def test_killed_workers_are_replaced(service, folder):
    killed = service.workers()
    for worker in killed:
        psutil.Process(worker["pid"]).kill()

    def replaced():
        ready = {worker["id"] for worker in service.workers() if worker["state"] == "ready"}
        return len(ready - {worker["id"] for worker in killed}) == 2

    wait_until(replaced, 120)
    assert sorted(worker["role"] for worker in service.workers()) == ["decode", "prefill"]
    assert all(f"worker {worker['id']}" in service.output for worker in killed)
    assert_exact_and_split(service, folder, recurrent=True, seed=2)
