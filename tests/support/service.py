"""The real `baton serve` command as a subprocess, on free ports."""

import contextlib
import ctypes
import json
import os
import secrets
import signal
import socket
import ssl
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

import psutil
from prometheus_client.parser import text_string_to_metric_families

BATON = str(Path(sys.executable).with_name("baton"))
START_SECONDS = 600  # The first start compiles the CPU kernels.
PR_SET_PDEATHSIG = 1
_prctl = ctypes.CDLL(None).prctl
_claims = []


def free_ports(count):
    """Ports that stay free until they are used, whatever other tests run meanwhile.

    They are below those that the kernel hands out, and a named socket claims each for this process.
    """
    ports = []
    while len(ports) < count:
        port = 20_000 + secrets.randbelow(12_000)
        claim = socket.socket(socket.AF_UNIX)
        try:
            claim.bind(f"\0baton-test-port-{port}")
            socket.create_server(("127.0.0.1", port)).close()
        except OSError:
            claim.close()
        else:
            _claims.append(claim)
            ports.append(port)
    return ports


def wait_until(condition, seconds):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still not so after {seconds} s"
        time.sleep(0.1)
    return result


class Service:
    """Starts at once; call `wait_ready` before using it. Leaving its `with` block stops it."""

    def __init__(self, model, *flags, cwd=None, env=None, api_key=None, issuer=None):
        """With `issuer`, a certificate to trust, it is reached over TLS."""
        self.model = str(model)
        self.port, self.grpc_port = free_ports(2)
        self.url = f"{'https' if issuer else 'http'}://127.0.0.1:{self.port}"
        tls = urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=issuer))
        self._open = urllib.request.build_opener(urllib.request.ProxyHandler({}), tls).open
        self._headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        self._env = os.environ | (env or {}) | {"BATON_API_KEY": api_key or ""}
        self._config = tempfile.TemporaryDirectory()
        self._env["XDG_CONFIG_HOME"] = self._config.name
        self.key_folder = Path(self._config.name, "baton", str(self.port))
        if issuer:
            self._env["SSL_CERT_FILE"] = str(issuer)
        self._log = tempfile.NamedTemporaryFile("a")  # noqa: SIM115
        # Every descendant inherits this, so even an orphan can be found.
        self._mark = os.urandom(8).hex()
        ports = ["--port", self.port, "--grpc-port", self.grpc_port]
        self.process = subprocess.Popen(
            [BATON, "serve", *map(str, [model, *ports, *flags])],
            cwd=cwd,
            env=self._env | {"BATON_TEST_SERVICE": self._mark, "SPT_NOENV": "1"},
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
        self._config.cleanup()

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
        return self.process.wait(120)

    def processes(self):
        """The live processes that this command started, itself included."""
        return [
            process
            for process in psutil.process_iter(["environ"])
            if (process.info["environ"] or {}).get("BATON_TEST_SERVICE") == self._mark
        ]

    def command(self, *arguments, cwd=None):
        """Run another `baton` command against this service."""
        return subprocess.run(
            [BATON, *map(str, arguments), "--url", self.url],
            cwd=cwd,
            env=self._env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=START_SECONDS,
        )

    def join_flags(self):
        """The flags and environment with which another service joins this one's private Ray."""
        (raylet,) = (process for process in self.processes() if process.name() == "raylet")
        options = dict(part.split("=", 1) for part in raylet.cmdline() if "=" in part)
        own = {name: value for name, value in raylet.environ().items() if name.startswith("RAY_")}
        return ["--address", options["--gcs-address"]], own

    def get(self, path):
        with self._open(
            urllib.request.Request(self.url + path, None, self._headers), timeout=30
        ) as response:
            return response.read().decode()

    def post(self, path, **body):
        data = json.dumps({"model": self.model} | body).encode()
        request = urllib.request.Request(
            self.url + path, data, {"Content-Type": "application/json"} | self._headers
        )
        with self._open(request, timeout=120) as response:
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
