"""What the soak does to the service. Each fault returns when the service is whole again."""

import asyncio
import contextlib
import json
import random
import signal
from collections.abc import AsyncIterator
from pathlib import Path

import psutil

from benchmarks.soak import traffic
from benchmarks.soak.traffic import TOKENS, Request
from benchmarks.soak.trial import Trial, until

CLIENTS, BURST, PAUSE_SECONDS = 12, 400, 2.5
LONG_PROMPT = 1100
"""Too long for the prefill workers."""
_ROLES = ("decode", "prefill")
CYCLE = [
    *[("kill", role) for role in _ROLES * 2],
    *[("pause", role) for role in _ROLES * 3],
    *[(how, role) for how in ("hang", "drain") for role in _ROLES],
    *[("burst", protocol) for protocol in ("gRPC", "gRPC", "HTTP")],
    ("swap_weights",),
    ("restart_controller",),
    ("largest_request",),
]


class Faults:
    def __init__(self, trial: Trial, seed: int, link: Path, other_model: Path) -> None:
        """The service's model is `link`."""
        self.trial, self._link, self._other_model = trial, link, other_model
        self.rng = random.Random(f"faults {seed}")
        self.requests = traffic.requests(random.Random(seed), LONG_PROMPT)
        self.share = 0
        """The ordinary requests that go with each fault."""
        self.spared: set[int] = set()
        """Processes that are only ever paused."""
        self.refusable: set[int] = set()
        """The places in `trial.sent` of requests that met a burst."""

    async def kill(self, role: str, number: int = signal.SIGKILL) -> None:
        victim = await self._victim(role)
        async with self._under_load():
            victim.send_signal(number)
            await self.trial.workers(without=victim.pid)
            await until(lambda: not victim.is_running())

    async def hang(self, role: str) -> None:
        """It outlasts the patience, and Baton must end it."""
        await self.kill(role, signal.SIGSTOP)

    async def pause(self, role: str) -> None:
        """It outlasts a lease."""
        rows = [row for row in await self.trial.workers() if row["role"] == role]
        victim = self.trial.process(self.rng.choice(rows)["pid"])
        async with self._under_load():
            victim.suspend()
            await asyncio.sleep(PAUSE_SECONDS)
            victim.resume()

    async def drain(self, role: str) -> None:
        pid = (await self._victim(role)).pid
        (worker,) = (row["id"] for row in await self.trial.workers() if row["pid"] == pid)
        async with self.long_streams(1500), self._under_load():
            await asyncio.to_thread(self.trial.service.command, "drain", worker)
            await self.trial.workers(without=pid)

    async def swap_weights(self) -> None:
        """A decode worker dies and comes back with other weights. Then it is drained."""
        with self.swapped():
            await self.kill("decode")
        if len({row["identity"] for row in await self.trial.workers()}) != 2:
            self.trial.report("The swapped weights were loaded", "no", kept=False)
        await self.drain("decode")

    async def restart_controller(self) -> None:
        trial = self.trial
        before = await trial.workers()
        (controller,) = trial.named("ray::ServeController")
        async with self.long_streams(1500), self._under_load():
            controller.kill()
            await until(lambda: not controller.is_running())
            while (await asyncio.to_thread(trial.service.command, "status")).returncode:
                await asyncio.sleep(1)
        if await trial.workers() != before:
            trial.report("The workers outlived the controller", "no", kept=False)

    async def burst(self, protocol: str) -> None:
        first = len(self.trial.sent)
        burst = [Request(next(self.requests).prompt[:70], 20) for _ in range(BURST)]
        async with self._under_load():
            await self.trial.burst(burst, protocol)
        self.refusable.update(range(first, len(self.trial.sent)))

    async def largest_request(self) -> None:
        """The most choices, each with a prompt that fills the context."""
        prompts = [self.rng.choices(TOKENS, k=2046) for _ in range(8)]
        fields = dict(prompt=prompts, n=128, max_tokens=2, temperature=0, logprobs=0)
        body = json.dumps(fields | dict(ignore_eos=True, return_token_ids=True)).encode()
        async with self._under_load():
            status, answer = await traffic.complete(self.trial.service.port, body)
        if status != 200:
            self.trial.report("The largest request", answer, kept=False)
            return
        for choice in json.loads(answer)["choices"]:
            request = Request(prompts[choice["index"] // 128], 2, tokens=choice["token_ids"])
            request.logprobs = choice["logprobs"]["token_logprobs"]
            request.end()
            self.trial.sent.append(request)

    @contextlib.contextmanager
    def swapped(self):
        usual = self._link.resolve()
        self._point_at(self._other_model)
        yield
        self._point_at(usual)

    @contextlib.asynccontextmanager
    async def long_streams(self, count: int) -> AsyncIterator[list[Request]]:
        """Entered when each has a token, and left when each has ended."""
        streams = [Request(next(self.requests).prompt[:70], count) for _ in range(4)]
        sending = asyncio.gather(*map(self.trial.send, streams))
        await until(lambda: all(stream.times for stream in streams))
        yield streams
        await sending

    @contextlib.asynccontextmanager
    async def _under_load(self) -> AsyncIterator[None]:
        """Entered a third of the way through a share of the requests."""
        left = [next(self.requests) for _ in range(self.share)]

        async def client() -> None:
            while left:
                await self.trial.send(left.pop())

        clients = asyncio.gather(*(client() for _ in range(CLIENTS)))
        await until(lambda: len(left) <= self.share * 2 / 3)
        yield
        await clients

    async def _victim(self, role: str) -> psutil.Process:
        pids = {row["pid"] for row in await self.trial.workers() if row["role"] == role}
        return self.trial.process(self.rng.choice(sorted(pids - self.spared)))

    def _point_at(self, folder: Path) -> None:
        self._link.unlink()
        self._link.symlink_to(folder)
