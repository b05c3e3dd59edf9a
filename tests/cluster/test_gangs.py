"""Workers of several ranks through `baton serve`."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.exactness import EXACT, Exactness, assert_exact_and_split
from tests.support.models import tiny
from tests.support.operations import (
    assert_on_loopback,
    assert_stops_cleanly,
    ids,
    long_request,
    ranks,
    run,
)
from tests.support.service import Service, wait_until
from tests.support.traffic import Traffic


class TestKimiLinearOnGangs(Exactness):
    """It hands over latents and recurrent state at once."""

    @pytest.fixture(scope="class")
    @classmethod
    def folder(cls):
        return tiny("kimi_linear", text=True)

    @pytest.fixture
    def recurrent(self):
        return True

    @pytest.fixture(scope="class")
    @classmethod
    def service(cls, folder):
        # By a relative path, which replicas must find from another working directory, and with
        # more ranks than a small machine has cores.
        flags = ["--prefill-tp", 2, "--decode-tp", 2, "--speculative", "ngram"]
        with Service(
            folder.name, *EXACT, *flags, "--drain-seconds", 240, cwd=folder.parent
        ) as service:
            yield service.wait_ready()

    def test_every_socket_is_on_loopback(self, service):
        assert_on_loopback(service)

    def test_a_killed_follower_loses_no_stream_and_its_gang_is_replaced(self, service, folder):
        _, worker = service.workers()
        old = ranks(service, "decode")
        (follower,) = (process for process in old if process.pid != worker["pid"])
        with Traffic(service, clients=2, max_tokens=40) as traffic:
            follower.kill()
            wait_until(lambda: ids(service, "decode") - {worker["id"]}, 240)
        traffic.assert_exact(folder)
        assert service.metric("baton_migrations_total") > 0
        assert not any(process.is_running() for process in old)
        assert len(ranks(service, "decode")) == 2
        listed = json.loads(service.get("/admin/status"))["workers"]
        assert [each["id"] for each in listed] == [each["id"] for each in service.workers()]

    def test_sigterm_finishes_a_stream_and_leaves_nothing(self, service):
        with ThreadPoolExecutor() as pool:
            answer = long_request(service, pool, 200)
            assert_stops_cleanly(service, signal.SIGTERM)
        assert answer.result()["usage"]["completion_tokens"] == 200


def test_attention_groups_serve_are_replaced_updated_and_drain_as_one_worker():
    folder = tiny("deepseek_v3", text=True)
    with Service(folder, *EXACT, "--decode-dp", 2, "--enable-expert-parallel") as service:
        assert_exact_and_split(service.wait_ready(), folder, recurrent=False)
        assert_on_loopback(service)
        _, worker = service.workers()
        (second,) = (
            process for process in ranks(service, "decode") if process.pid != worker["pid"]
        )
        assert f'worker="{worker["id"]}.1"' in service.get("/metrics")
        with Traffic(service, clients=2, max_tokens=40) as traffic:
            second.kill()
            wait_until(lambda: ids(service, "decode") - {worker["id"]}, 240)
        traffic.assert_exact(folder)
        assert service.metric("baton_migrations_total") > 0
        # A request that comes every so often meets each stage of the update at another delay.
        with Traffic(service, clients=2, max_tokens=10, pause=0.37) as traffic:
            run(service, "update", "--max-num-seqs", 7)
        traffic.assert_exact(folder)
        with ThreadPoolExecutor() as pool:
            answer = long_request(service, pool, 200)
            assert_stops_cleanly(service, signal.SIGTERM)
        assert answer.result()["usage"]["completion_tokens"] == 200
