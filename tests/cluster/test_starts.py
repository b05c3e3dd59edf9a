"""Starts with the default settings, and starts that are cut short."""

import signal
import socket

import pytest

from tests.support.exactness import counters
from tests.support.models import smollm_mla, tiny
from tests.support.operations import assert_stops_cleanly, find
from tests.support.service import Service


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
