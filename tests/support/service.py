"""The real `baton serve` command as a subprocess, on free ports."""

import contextlib
import ctypes
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

import psutil
from prometheus_client.parser import text_string_to_metric_families

BATON = str(Path(sys.executable).with_name("baton"))
START_SECONDS = 300  # The first start compiles the CPU kernels.
PR_SET_PDEATHSIG = 1
_prctl = ctypes.CDLL(None).prctl
_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def free_ports(count):
    with contextlib.ExitStack() as stack:
        servers = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [server.getsockname()[1] for server in servers]


def wait_until(condition, seconds):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still not so after {seconds} s"
        time.sleep(0.1)
    return result


class Service:
    """Starts at once; call `wait_ready` before using it. Leaving its `with` block stops it."""

    def __init__(self, model, *flags, cwd=None, env=None):
        self.model = str(model)
        self.port, self.grpc_port = free_ports(2)
        self.url = f"http://127.0.0.1:{self.port}"
        self._log = tempfile.NamedTemporaryFile("a")  # noqa: SIM115
        # Every descendant inherits this, so even an orphan can be found.
        self._mark = os.urandom(8).hex()
        ports = ["--port", self.port, "--grpc-port", self.grpc_port]
        self.process = subprocess.Popen(
            [BATON, "serve", *map(str, [model, *ports, *flags])],
            cwd=cwd,
            env=os.environ | (env or {}) | {"BATON_TEST_SERVICE": self._mark, "SPT_NOENV": "1"},
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=subprocess.STDOUT,
            process_group=0,
            # So that a test run that is killed leaves no service behind.
            preexec_fn=lambda: _prctl(PR_SET_PDEATHSIG, signal.SIGTERM),
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()
        self._log.close()

    @property
    def output(self):
        return Path(self._log.name).read_text()

    def wait_for_output(self, text, seconds=START_SECONDS):
        with contextlib.suppress(AssertionError):
            wait_until(lambda: text in self.output or self.process.poll() is not None, seconds)
        assert text in self.output, self.output

    def wait_ready(self):
        self.wait_for_output("Try it")
        return self

    def stop(self, number=signal.SIGTERM):
        """Signal the command's process group, as a terminal does, and return the exit status."""
        if self.process.poll() is None:
            os.killpg(self.process.pid, number)
        return self.process.wait(30)

    def processes(self):
        """The live processes that this command started, itself included."""
        return [
            process
            for process in psutil.process_iter(["environ"])
            if (process.info["environ"] or {}).get("BATON_TEST_SERVICE") == self._mark
        ]

    def get(self, path):
        with _direct.open(self.url + path, timeout=30) as response:
            return response.read().decode()

    def post(self, path, **body):
        data = json.dumps({"model": self.model} | body).encode()
        request = urllib.request.Request(
            self.url + path, data, {"Content-Type": "application/json"}
        )
        with _direct.open(request, timeout=120) as response:
            return json.load(response)

    def workers(self):
        return json.loads(self.get("/admin/workers"))

    def metric(self, name, **labels):
        """The sum of the series with this name and these labels."""
        return sum(
            sample.value
            for family in text_string_to_metric_families(self.get("/metrics"))
            for sample in family.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        )
