"""The contenders. Each runs only during its own turn, so that it has the cores to itself."""

import contextlib
import os
import signal
import subprocess
import tempfile
import urllib.request
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from benchmarks.serving.client import BenchmarkError
from benchmarks.serving.rows import BACKGROUND_TOKENS, FEWEST_REQUESTS, SHORT_TOKENS
from deploy.resources import usable_cores
from tests.support.service import Service, free_ports, wait_until

# No prompt comes twice, so keeping finished ones would only slow a server.
NO_PREFIX_CACHE = "--no-enable-prefix-caching"


class Contender(Protocol):
    def settings(self, row: str) -> Sequence[str]:
        """The flags to try for a row."""
        return [""]

    def flags(self, row: str, setting: str) -> Sequence[str]:
        """Consecutive measurements with the same flags share one start."""
        return []

    def serve(self, flags: Sequence[str]) -> contextlib.AbstractContextManager[str]:
        """Gives the URL of a server that is ready."""


@dataclass(frozen=True)
class Running(Contender):
    url: str

    def serve(self, flags: Sequence[str]) -> contextlib.AbstractContextManager[str]:
        return contextlib.nullcontext(self.url)


@dataclass(frozen=True)
class Baton(Contender):
    model: str
    mode: Sequence[str] = ()

    def settings(self, row: str) -> Sequence[str]:
        if row == "interference" and "--prefill" not in self.mode:
            return ["", "--itl-slo-ms 40", "--itl-slo-ms 10"]
        return [""]

    def flags(self, row: str, setting: str) -> Sequence[str]:
        return [NO_PREFIX_CACHE, *setting.split()]

    @contextlib.contextmanager
    def serve(self, flags: Sequence[str]) -> Iterator[str]:
        with Service(self.model, *self.mode, *flags) as service:
            yield service.wait_ready().url


# -b caps a step's tokens. Flash attention is on by default, but is slow below 64 tokens a step.
# -kvu keeps every slot's KV in one buffer. For goodput, one stall is forgiven, which suits the
# default, and -b 32 to 48 is about where both limits can hold with no stall.
LLAMA_SETTINGS = {
    "interference": [
        "",
        "-b 128",
        "-b 68",
        "-b 96 -fa off",
        "-b 64 -fa off",
        "-b 64 -kvu",
        "-b 32 -fa off",
    ],
    "throughput": ["", "-fa off", "-kvu"],
    "goodput": ["", "-b 48 -fa off", "-b 32 -fa off", "-b 32 -kvu -fa off"],
    "stream": ["", "-fa off"],
    "prefill": ["", "-ub 2048", "-ub 128", "-fa off"],
}
LLAMA_SLOTS = {  # How many, and the tokens that each must hold.
    "interference": (5, SHORT_TOKENS + BACKGROUND_TOKENS),
    "throughput": (16, 448),
    "goodput": (FEWEST_REQUESTS, 1628),
    "stream": (1, 288),
    "prefill": (1, 2049),
}


@dataclass(frozen=True)
class Llama(Contender):
    program: Path
    gguf: Path

    def settings(self, row: str) -> Sequence[str]:
        return LLAMA_SETTINGS[row]

    def flags(self, row: str, setting: str) -> Sequence[str]:
        slots, tokens = LLAMA_SLOTS[row]
        context = slots * 256 * (tokens // 256 + 1)
        # With -kvu, saving finished prompts is what clears them out of attention's way.
        saving = "" if "-kvu" in setting else "--cache-ram 0"
        return f"-np {slots} -c {context} -ctk f16 -ctv f16 {saving} {setting}".split()

    @contextlib.contextmanager
    def serve(self, flags: Sequence[str]) -> Iterator[str]:
        (port,) = free_ports(1)
        url = f"http://127.0.0.1:{port}"
        listen = ["--host", "127.0.0.1", "--port", port, "--offline"]
        command = map(str, [self.program, "-m", self.gguf, "-t", usable_cores(), *listen, *flags])
        with _running(list(command), url):
            yield url

    def version(self) -> str:
        output = subprocess.check_output([self.program, "--version"], stderr=subprocess.STDOUT)
        return ", ".join(output.decode().strip().splitlines())


VLLM_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_KVCACHE_SPACE": "4",
}


@dataclass(frozen=True)
class Vllm(Contender):
    """A CPU build."""

    program: Path
    folder: Path

    def settings(self, row: str) -> Sequence[str]:
        # Emulated bf16 is several times slower than fp32.
        native = "avx512_bf16" in Path("/proc/cpuinfo").read_text()
        usual = f"--dtype {'bfloat16' if native else 'float32'}"
        budgets = {"interference": (128, 48), "goodput": (128,)}.get(row, ())
        return [*(f"{usual} --max-num-batched-tokens {budget}" for budget in budgets), usual]

    def flags(self, row: str, setting: str) -> Sequence[str]:
        longest = str(SHORT_TOKENS + BACKGROUND_TOKENS)
        return ["--max-model-len", longest, NO_PREFIX_CACHE, *setting.split()]

    @contextlib.contextmanager
    def serve(self, flags: Sequence[str]) -> Iterator[str]:
        (port,) = free_ports(1)
        url = f"http://127.0.0.1:{port}"
        command = [
            self.program,
            "serve",
            self.folder,
            "--host",
            "127.0.0.1",
            "--port",
            port,
            *flags,
        ]
        cores = ",".join(map(str, sorted(os.sched_getaffinity(0))[: usable_cores()]))
        environment = {"VLLM_CPU_OMP_THREADS_BIND": cores} | VLLM_ENVIRONMENT
        with _running(list(map(str, command)), url, environment):
            yield url

    def version(self) -> str:
        command = [self.program, "--version"]
        output = subprocess.check_output(command, env=os.environ | VLLM_ENVIRONMENT, text=True)
        return output.strip().splitlines()[-1]


@contextlib.contextmanager
def _running(command: list[str], url: str, environment: Mapping[str, str] = {}) -> Iterator[None]:
    """In a process group of its own, so that its children end with it."""
    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen(
            command, stdout=log, stderr=log, env={**os.environ, **environment}, process_group=0
        ) as process,
    ):
        try:
            wait_until(lambda: process.poll() is not None or _healthy(url), 900)
            if process.returncode is not None:
                raise BenchmarkError(f"{command[0]} ended:\n{Path(log.name).read_text()}")
            yield
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def _healthy(url: str) -> bool:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with contextlib.suppress(OSError), direct.open(f"{url}/health", timeout=5):
        return True
    return False
