"""A running service, what was sent to it, and which promises it has broken."""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

import psutil
import torch
from prometheus_client.parser import text_string_to_metric_families
from transformers.utils import logging

import baton
from benchmarks.soak import traffic
from benchmarks.soak.traffic import PATIENCE_SECONDS, Request
from tests.support.models import tiny
from tests.support.service import Service

_MODEL = dict(
    vocab_size=1000, hidden_size=32, mamba_num_heads=2, ssm_state_size=16,
    hybrid_override_pattern="M*M-", num_hidden_layers=4,
)  # fmt: skip
_HELD = {
    "pages_in_use",
    "window_pages_in_use",
    "state_slots_in_use",
    "leases_held",
    "num_requests_waiting",
}


def make_model(**changes: object) -> Path:
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    torch.set_num_threads(1)  # The model is too small for more.
    return tiny("nemotron_h", text=True, **_MODEL | changes)


async def until(condition: Callable[[], object]) -> None:
    async with asyncio.timeout(PATIENCE_SECONDS):
        while not condition():
            await asyncio.sleep(0.01)


class Trial:
    def __init__(self, service: Service) -> None:
        self.service = service
        self.client = self.connect()
        self.sent = list[Request]()
        self.broken: list[str] = []
        self._workers = len(service.workers())

    def connect(self) -> baton.AsyncClient:
        return baton.AsyncClient(f"127.0.0.1:{self.service.grpc_port}")

    def report(self, name: str, value: object, kept: bool = True) -> None:
        print(f"{name:<52}{value}{'' if kept else '  BROKEN'}", flush=True)
        self.broken += [] if kept else [name]

    async def send(self, request: Request, protocol: str = "gRPC") -> None:
        self.sent.append(request)
        if protocol == "gRPC":
            await traffic.call(self.client, request)
        else:
            await traffic.post(self.service.port, request)

    async def burst(self, requests: Sequence[Request], protocol: str) -> list[float]:
        """Returns the seconds from its start to each refusal."""
        started = time.monotonic()
        await asyncio.gather(*(self.send(request, protocol) for request in requests))
        return [each.times[0] - started for each in requests if each.outcome == "refused"]

    async def workers(self, without: object = None) -> list[dict]:
        """Those in service, once all are, and none has that process id."""
        async with asyncio.timeout(PATIENCE_SECONDS):
            while True:
                with contextlib.suppress(OSError):  # The router may be on its way back.
                    rows = await asyncio.to_thread(self.service.workers)
                    states = [row["pid"] != without and row["state"] for row in rows]
                    if states == ["ready"] * self._workers:
                        return rows
                await asyncio.sleep(0.25)

    def process(self, pid: int) -> psutil.Process:
        """Only ever one of our own service's."""
        (found,) = (process for process in self.service.processes() if process.pid == pid)
        return found

    def router(self) -> psutil.Process:
        def listens(process: psutil.Process) -> bool:
            ports = {c.laddr.port for c in process.net_connections() if c.status == "LISTEN"}
            return self.service.port in ports

        (found,) = filter(listens, self.named("ray::Serve"))
        return found

    def named(self, prefix: str) -> list[psutil.Process]:
        found = []
        for process in self.service.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                found += [process] * " ".join(process.cmdline()).startswith(prefix)
        return found

    async def series(self) -> list:
        page = await asyncio.to_thread(self.service.get, "/metrics")
        return [s for family in text_string_to_metric_families(page) for s in family.samples]

    async def total(self, name: str) -> int:
        return int(sum(s.value for s in await self.series() if s.name == f"baton_{name}_total"))

    async def report_idle(self) -> None:
        await self.workers()
        for _ in range(10):
            await asyncio.sleep(1.2)  # Metrics may be a second old.
            held = [s.value for s in await self.series() if s.name.removeprefix("baton_") in _HELD]
            if idle := held == [0] * (self._workers * len(_HELD)):
                break
        self.report("Idle afterwards", "yes" if idle else held, idle)

    def check_tokens(self, *folders: Path) -> None:
        """Cancelled requests too, as far as they got."""
        answered = [request for request in self.sent if request.tokens]
        models = Counter(traffic.model_of(request, folders) for request in answered)
        tokens = sum(len(request.tokens) for request in answered)
        self.report("Checked against transformers", f"{tokens} tokens in {len(answered)} answers")
        self.report("Answers by model", [models[folder] for folder in folders])
        self.report("Answers with a wrong token", models[None], not models[None])
