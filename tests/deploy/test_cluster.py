"""`baton serve` from end to end. A start is slow, so the tests share one, and stop it last."""

import os
import re
import signal
import socket
import subprocess
from pathlib import Path

import psutil
import pytest
from huggingface_hub import constants

from tests.support.exactness import EXACT, Exactness, counters
from tests.support.models import SMOLLM, smollm
from tests.support.operations import (
    assert_on_loopback,
    assert_stops_cleanly,
    find,
)
from tests.support.service import BATON, Service


class TestSmolLM(Exactness):
    """By its hub name, from a folder with modules named like ours, beside another Ray's address."""

    @pytest.fixture(scope="class")
    @classmethod
    def folder(cls):
        return smollm()

    @pytest.fixture
    def recurrent(self):
        return False

    @pytest.fixture(scope="class")
    @classmethod
    def home(cls, tmp_path_factory):
        home = tmp_path_factory.mktemp("home")
        for name in ("baton", "decode_worker", "deploy", "router"):
            (home / f"{name}.py").write_text("raise SystemExit('shadowed')")
        return home

    @pytest.fixture(scope="class")
    @classmethod
    def other_ray(cls):
        with socket.create_server(("127.0.0.1", 0)) as server:
            yield server

    @pytest.fixture(scope="class")
    @classmethod
    def service(cls, folder, home, other_ray):
        env = {
            "HOME": str(home),
            "HF_HUB_CACHE": constants.HF_HUB_CACHE,
            "RAY_ADDRESS": f"127.0.0.1:{other_ray.getsockname()[1]}",
        }
        with Service(SMOLLM, *EXACT, cwd=home, env=env) as service:
            yield service.wait_ready()

    def test_the_output_is_short_and_gives_the_addresses(self, service):
        assert f"{service.url}/v1" in service.output
        assert f"127.0.0.1:{service.grpc_port}" in service.output
        assert f"chat --url {service.url}" in service.output
        lines = [line for line in service.output.splitlines() if "of the weights" not in line]
        assert len(lines) < 15, service.output

    def test_requests_are_logged_to_a_file_and_not_to_the_terminal(self, service):
        service.post("/v1/completions", prompt="Hello", max_tokens=1)
        logs = Path(re.search(r"Logs +(.*)", service.output)[1])
        assert any("request " in file.read_text() for file in logs.glob("router*.log"))
        assert "request " not in service.output

    def test_baton_chat(self, service):
        before = counters(service)
        chat = subprocess.run(
            [BATON, "chat"],
            input="What is the capital of France? Answer in one word.\n",
            env=os.environ | {"BATON_URL": service.url},
            capture_output=True,
            text=True,
            timeout=240,
        )
        assert chat.returncode == 0, chat.stderr
        assert chat.stdout.strip()
        assert counters(service)["decode"] == before["decode"] + 1

    def test_every_socket_is_on_loopback(self, service):
        assert_on_loopback(service)

    def test_ray_is_private(self, service, home, other_ray):
        other_ray.setblocking(False)
        with pytest.raises(BlockingIOError):
            other_ray.accept()
        assert not (home / ".ray").exists()
        # With this file in its home, Ray doesn't ask the cloud metadata addresses.
        rays_home = Path(find(service, "gcs_server").environ()["HOME"])
        assert rays_home != home
        assert (rays_home / "ray_bootstrap_config.yaml").exists()

    def test_workers_keep_the_users_home_and_divide_the_cores(self, service, home):
        environments = [psutil.Process(worker["pid"]).environ() for worker in service.workers()]
        assert [environment["HOME"] for environment in environments] == [str(home)] * 2
        logs = Path(re.search(r"Logs +(.*)", service.output)[1])
        texts = [(logs / f"{worker['id']}.log").read_text() for worker in service.workers()]
        threads = sum(int(re.search(r"(\d+) CPU threads", text)[1]) for text in texts)
        assert 2 <= threads <= max(2, len(os.sched_getaffinity(0)))

    def test_ctrl_c_leaves_nothing(self, service):
        assert_stops_cleanly(service, signal.SIGINT)
