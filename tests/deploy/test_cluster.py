"""`baton serve` from end to end. A start is slow, so each class shares one, and stops it last."""

import ipaddress
import os
import re
import signal
import socket
import subprocess
from pathlib import Path

import psutil
import pytest
from huggingface_hub import constants

from tests.support.exactness import EXACT, Exactness, assert_exact_and_split, counters
from tests.support.models import SMOLLM, smollm, smollm_mla, tiny
from tests.support.service import BATON, Service, wait_until


def find(service, name):
    """The service's process with this name, once there is one."""
    named = wait_until(lambda: [p for p in service.processes() if p.name() == name], 120)
    return named[0]


def assert_stops_cleanly(service, number):
    folder = Path(find(service, "gcs_server").cwd())
    started = psutil.Process(service.process.pid).children(recursive=True)
    assert folder.name.startswith("baton-")
    status = service.stop(number)
    if number == signal.SIGKILL:
        wait_until(lambda: not service.processes(), 30)
    else:
        assert status == 0
        assert not [process for process in started if process.is_running()]
    assert not service.processes()
    assert not folder.exists()
    assert "Traceback" not in service.output


class TestKimiLinear(Exactness):
    """It hands over latents and recurrent state at once. tests/cluster has the other families."""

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
        # more workers than a small machine has cores.
        with Service(folder.name, *EXACT, "--prefill", 2, cwd=folder.parent) as service:
            yield service.wait_ready()

    def test_sigterm_leaves_nothing(self, service):
        assert_stops_cleanly(service, signal.SIGTERM)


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
        sockets = [each for process in service.processes() for each in process.net_connections()]
        listening = {each.laddr.port for each in sockets if each.status == psutil.CONN_LISTEN}
        assert {service.port, service.grpc_port} < listening
        addresses = {end.ip for each in sockets for end in (each.laddr, each.raddr) if end}
        for address in addresses:
            assert ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback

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

    def test_killed_workers_are_replaced(self, service, folder):
        killed = service.workers()
        for worker in killed:
            psutil.Process(worker["pid"]).kill()

        def replaced():
            ready = {worker["id"] for worker in service.workers() if worker["state"] == "ready"}
            return len(ready - {worker["id"] for worker in killed}) == 2

        wait_until(replaced, 120)
        assert sorted(worker["role"] for worker in service.workers()) == ["decode", "prefill"]
        assert all(f"worker {worker['id']}" in service.output for worker in killed)
        assert_exact_and_split(service, folder, recurrent=False, seed=2)

    def test_ctrl_c_leaves_nothing(self, service):
        assert_stops_cleanly(service, signal.SIGINT)


class TestSmolLMAsMLA:
    """With the default settings."""

    @pytest.fixture(scope="class")
    @classmethod
    def service(cls):
        with Service(smollm_mla()) as service:
            yield service.wait_ready()

    def test_it_answers_in_english(self, service):
        messages = [{"role": "user", "content": "What is the capital of France?"}]
        answer = service.post(
            "/v1/chat/completions", messages=messages, temperature=0, max_tokens=12
        )
        assert "capital of France is Paris" in answer["choices"][0]["message"]["content"]
        assert counters(service)["kv"] > 0

    def test_sigkill_leaves_nothing(self, service):
        assert_stops_cleanly(service, signal.SIGKILL)


def test_ctrl_c_while_ray_starts_leaves_nothing():
    with Service(tiny("llama", text=True)) as service:
        find(service, "raylet")
        assert_stops_cleanly(service, signal.SIGINT)
        assert "Try it" not in service.output


def test_a_replica_that_cannot_start_ends_it_with_one_line():
    with Service(tiny("llama", text=True), "--prefill", 0) as service:
        service.wait_for_output("Checking")  # The launcher has found the port free.
        with socket.create_server(("127.0.0.1", service.port)):
            assert service.process.wait(120) == 1
        *progress, error = service.output.splitlines()
        assert [line.split()[0] for line in progress] == ["Checking", "Starting"]
        assert error.startswith("error: ")
        assert str(service.port) in error
        assert not service.processes()
