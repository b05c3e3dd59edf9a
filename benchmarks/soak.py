"""Kill and pause the workers of a real `baton serve` under load, and check every token.

Run `python -m benchmarks.soak` from a checkout. The seed fixes the requests, the cancels and the
faults; where each fault finds the requests is up to the machine. It exits with 1 if a promise was
broken. Times are reported, not judged.
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import random
import signal
import statistics
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import grpc
import psutil
import torch
from prometheus_client.parser import text_string_to_metric_families
from transformers.utils import logging

import baton
from tests.support.models import tiny
from tests.support.oracle import assert_exact
from tests.support.service import Service

WORKERS, MAX_SEQS, QUEUE, CLIENTS = 4, 8, 24, 12
CAPACITY = 2 * MAX_SEQS + QUEUE
LEASE_SECONDS, PAUSE_SECONDS, PATIENCE_SECONDS = 1, 2.5, 300
# The prefix cache fills whatever pools it has, so they are pinned.
FLAGS = [
    *("--prefill", 2, "--decode", 2, "--dtype", "float32", "--device", "cpu"),
    *("--num-blocks", 256, "--num-state-slots", 32, "--max-model-len", 2048),
    *("--max-num-seqs", MAX_SEQS, "--max-num-batched-tokens", 48, "--max-num-queued-reqs", QUEUE),
    *("--lease-seconds", LEASE_SECONDS),
]
MODEL = dict(
    vocab_size=1000, hidden_size=32, mamba_num_heads=2, ssm_state_size=16,
    hybrid_override_pattern="M*M-", num_hidden_layers=4,
)  # fmt: skip
FAULTS = [(how, role) for how in ("kill", "pause", "hang") for role in ("decode", "prefill")]
HELD = {"pages_in_use", "state_slots_in_use", "leases_held", "num_requests_waiting"}


@dataclass
class Request:
    prompt: list[int]
    count: int
    seed: int | None = None
    """Without one, it is greedy."""
    cancel_after: float | None = None
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    times: list[float] = field(default_factory=list)
    outcome: str = "running"

    def end(self) -> None:
        self.outcome = "finished" if len(self.tokens) == self.count else "wrong length"


def requests(rng: random.Random) -> Iterator[Request]:
    """A third share one of four openings, so that the cache and reverse transfers take part."""
    openings = [rng.choices(range(3, 1000), k=40) for _ in range(4)]
    while True:
        prompt = rng.choices(range(3, 1000), k=rng.randint(1, 70))
        yield Request(
            prompt=rng.choice(openings) + prompt[:30] if rng.random() < 1 / 3 else prompt,
            count=rng.randint(1, 40),
            seed=rng.choice([None, rng.getrandbits(32)]),
            cancel_after=rng.expovariate(10) if rng.random() < 0.1 else None,
        )


class Soak:
    def __init__(self, service: Service, seed: int) -> None:
        self.service = service
        self.sent = list[Request]()
        self.client = baton.AsyncClient(f"127.0.0.1:{service.grpc_port}")
        self.requests = requests(random.Random(seed))
        self.rng = random.Random(f"faults {seed}")
        self.broken: list[str] = []

    def report(self, name: str, value: object, kept: bool = True) -> None:
        print(f"{name:<48}{value}{'' if kept else '  BROKEN'}", flush=True)
        self.broken += [] if kept else [name]

    async def send(self, request: Request) -> None:
        self.sent.append(request)
        stream = self.client.stream(
            request.prompt, max_tokens=request.count, seed=request.seed, logprobs=0,
            temperature=int(request.seed is not None), ignore_eos=True, timeout=PATIENCE_SECONDS,
        )  # fmt: skip
        try:
            async with asyncio.timeout(request.cancel_after), contextlib.aclosing(stream):
                async for piece in stream:
                    request.tokens += piece.token_ids
                    request.logprobs += [entry.logprob for entry in piece.logprobs]
                    request.times.append(time.monotonic())
            request.end()
        except TimeoutError:
            request.outcome = "cancelled"
        except grpc.RpcError as error:
            refused = error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED and not request.tokens
            request.outcome = "refused" if refused else f"{error.code().name}: {error.details()}"
            request.times.append(time.monotonic())

    async def workers(self) -> list[dict]:
        """Those in service, once all are."""
        async with asyncio.timeout(PATIENCE_SECONDS):
            while True:
                with contextlib.suppress(OSError):  # The router may be on its way back.
                    rows = await asyncio.to_thread(self.service.workers)
                    if [row["state"] for row in rows] == ["ready"] * WORKERS:
                        return rows
                await asyncio.sleep(0.25)

    def process(self, pid: int) -> psutil.Process:
        """Only ever one of our own service's."""
        (found,) = (process for process in self.service.processes() if process.pid == pid)
        return found

    def router(self) -> psutil.Process:
        port = self.service.port
        (found,) = (
            process
            for process in self.service.processes()
            if process.name().startswith("ray::Serve")
            and any(
                c.status == "LISTEN" and c.laddr.port == port for c in process.net_connections()
            )
        )
        return found

    async def series(self) -> list:
        page = await asyncio.to_thread(self.service.get, "/metrics")
        return [s for family in text_string_to_metric_families(page) for s in family.samples]

    async def report_idle(self) -> None:
        await self.workers()
        for _ in range(10):
            await asyncio.sleep(1.2)  # Metrics may be a second old.
            held = [s.value for s in await self.series() if s.name.removeprefix("baton_") in HELD]
            if idle := held == [0] * (WORKERS * len(HELD)):
                break
        self.report("Idle afterwards", "yes" if idle else held, idle)

    async def disturb(self, victim: psutil.Process, how: str) -> None:
        """A pause outlasts a lease. A hang outlasts the patience, and Baton must end it."""
        victim.send_signal(signal.SIGKILL if how == "kill" else signal.SIGSTOP)
        if how == "pause":
            await asyncio.sleep(PAUSE_SECONDS)
            victim.resume()
            return
        await until(lambda: not victim.is_running())
        while victim.pid in [row["pid"] for row in await self.workers()]:
            await asyncio.sleep(0.25)

    async def under_faults(self, count: int, faults: int) -> None:
        """Each fault comes a third of the way through its share of the requests.

        One worker of each role is never killed, so that its memory can be followed to the end.
        """
        spared = {row["role"]: row["pid"] for row in await self.workers()}
        watched = {"router": self.router()} | {r: self.process(pid) for r, pid in spared.items()}
        memory: dict[str, list[float]] = {name: [] for name in watched}
        plan = [FAULTS[n % len(FAULTS)] for n in range(faults)]
        share = -(-count // faults)
        self.rng.shuffle(plan)

        async def send_until(total: int) -> None:
            while len(self.sent) < total:
                await self.send(next(self.requests))

        for how, role in plan:
            rows = await self.workers()
            sent = len(self.sent)
            pids = [row["pid"] for row in rows if row["role"] == role]
            pids = [pid for pid in pids if how == "pause" or pid != spared[role]]
            victim = self.process(self.rng.choice(pids))
            clients = asyncio.gather(*(send_until(sent + share) for _ in range(CLIENTS)))
            await until(lambda due=sent + share / 3: len(self.sent) >= due)
            print(f"{len(self.sent)} requests: {how} {role}", file=sys.stderr, flush=True)
            await self.disturb(victim, how)
            await clients
            for name, process in watched.items():
                memory[name].append(process.memory_info().rss / 2**20)
        await self.report_load(plan, memory)

    async def report_load(self, plan: list[tuple[str, str]], memory: dict[str, list]) -> None:
        outcomes = Counter(request.outcome for request in self.sent)
        self.report("Faults", dict(Counter(how for how, _ in plan)))
        self.report("Requests", dict(outcomes))
        failed = outcomes.total() - outcomes["finished"] - outcomes["cancelled"]
        self.report("Failed streams", failed, not failed)
        for name in ("migrations", "handoff_retries"):
            total = sum(s.value for s in await self.series() if s.name == f"baton_{name}_total")
            self.report(f"baton_{name}_total", int(total))
        await self.report_idle()
        for name, sizes in memory.items():
            quarters = [sizes[(len(sizes) - 1) * part // 4] for part in range(5)]
            flat = sizes[-1] <= 1.05 * quarters[2]
            self.report(f"MiB of {name}, by quarter", " ".join(f"{q:.0f}" for q in quarters), flat)

    async def long_streams(self, count: int) -> tuple[list[Request], asyncio.Future]:
        """Returns when each has a token."""
        streams = [Request(next(self.requests).prompt, count) for _ in range(4)]
        sending = asyncio.gather(*map(self.send, streams))
        await until(lambda: all(stream.tokens for stream in streams))
        return streams, sending

    async def resumption(self, kills: int) -> None:
        """The longest silence of any stream, from just before each kill to the stream's end."""
        gaps, whole = [], True
        for _ in range(kills):
            rows = [row for row in await self.workers() if row["role"] == "decode"]
            victim = self.process(self.rng.choice(rows)["pid"])
            streams, sending = await self.long_streams(200)
            await self.disturb(victim, "kill")
            await sending
            whole &= all(stream.outcome == "finished" for stream in streams)
            gaps.append(max(b - a for s in streams for a, b in itertools.pairwise(s.times)))
        self.report("Seconds to resume after a kill", " ".join(f"{g:.2f}" for g in gaps), whole)

    async def post(self, request: Request) -> None:
        """As `send`, but over HTTP, on a connection of its own, and not streamed."""
        self.sent.append(request)
        options = dict(temperature=0, logprobs=0, ignore_eos=True, return_token_ids=True)
        body = json.dumps(dict(options, prompt=request.prompt, max_tokens=request.count))
        head = f"POST /v1/completions HTTP/1.0\r\nContent-Length: {len(body)}\r\n\r\n"
        reader, writer = await asyncio.open_connection("127.0.0.1", self.service.port)
        with contextlib.closing(writer):
            writer.write((head + body).encode())
            reply = await asyncio.wait_for(reader.read(), PATIENCE_SECONDS)
        request.times.append(time.monotonic())
        head, _, body = reply.decode().partition("\r\n\r\n")
        if (status := head.split()[1]) == "200":
            (choice,) = json.loads(body)["choices"]
            request.tokens = choice["token_ids"]
            request.logprobs = choice["logprobs"]["token_logprobs"]
            request.end()
        else:
            request.outcome = "refused" if status == "429" and "retry-after" in head else body

    async def overload(self) -> None:
        await self.workers()
        for protocol, send in {"HTTP": self.post, "gRPC": self.send}.items():
            burst = [Request(next(self.requests).prompt, 40) for _ in range(10 * CAPACITY)]
            started = time.monotonic()
            await asyncio.gather(*map(send, burst))
            outcomes = Counter(request.outcome for request in burst)
            name = f"{len(burst)} at once over {protocol}, with room for {CAPACITY}"
            self.report(name, dict(outcomes), outcomes.keys() == {"finished", "refused"})
            if waits := [each.times[0] - started for each in burst if each.outcome == "refused"]:
                spread = f"median {statistics.median(waits):.2f}, most {max(waits):.2f}"
                self.report("Seconds from the burst to a refusal", spread)
        await self.report_idle()

    async def router_death(self) -> None:
        """Workers that ran its streams to their end would be idle too, so count their steps."""

        async def steps() -> float:
            await asyncio.sleep(1.2)
            return sum(s.value for s in await self.series() if s.name == "baton_decode_steps_total")

        rows = await self.workers()
        router = self.router()
        before = await steps()
        length = 1900
        streams, sending = await self.long_streams(length)
        router.kill()
        killed_at = time.monotonic()
        await sending
        told = all(stream.outcome.startswith("UNAVAILABLE") for stream in streams)
        self.report("Router killed: its clients got UNAVAILABLE", "yes" if told else "no", told)
        same = await self.workers() == rows
        self.report("Seconds until it was back", f"{time.monotonic() - killed_at:.0f}", same)
        await self.report_idle()
        spent = await steps() - before
        self.report(f"Decode steps spent on its {length}-token streams", int(spent), spent < length)
        await self.client.close()  # Its channel is backing off.
        self.client = baton.AsyncClient(f"127.0.0.1:{self.service.grpc_port}")
        await self.send(last := Request([3, 4, 5], 8))
        self.report("The next request", last.outcome, last.outcome == "finished")

    def check_tokens(self, folder: Path) -> None:
        """Cancelled requests too, as far as they got."""
        answered = [request for request in self.sent if request.tokens]
        wrong = 0
        for each in answered:
            try:
                assert_exact(folder, each.prompt, each.tokens, each.logprobs, each.seed is None)
            except AssertionError as error:
                wrong += 1
                print(error, file=sys.stderr)
        tokens = sum(len(request.tokens) for request in answered)
        self.report("Checked against transformers", f"{tokens} tokens in {len(answered)} answers")
        self.report("Answers with a wrong token", wrong, not wrong)


async def until(condition: Callable[[], bool]) -> None:
    async with asyncio.timeout(PATIENCE_SECONDS):
        while not condition():
            await asyncio.sleep(0.01)


async def run(service: Service, options: argparse.Namespace) -> Soak:
    soak = Soak(service, options.seed)
    if options.faults:
        await soak.under_faults(options.requests, options.faults)
    await soak.resumption(options.timed_kills)
    await soak.overload()
    await soak.router_death()
    await soak.client.close()
    return soak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=2000, help="at least this many")
    parser.add_argument("--faults", type=int, default=20, help="0 leaves out the long phase")
    parser.add_argument("--timed-kills", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    logging.set_verbosity_error()
    torch.set_num_threads(1)  # The model is too small for more.
    logging.disable_progress_bar()
    folder = tiny("nemotron_h", text=True, **MODEL)
    with Service(folder, *FLAGS) as service:
        service.wait_ready()
        try:
            soak = asyncio.run(run(service, options))
        finally:
            print(service.output, file=sys.stderr)
    soak.check_tokens(folder)
    sys.exit(bool(soak.broken))


if __name__ == "__main__":
    main()
