"""Bursts and the largest valid requests, under a memory cap, while a small stream goes on.

Run `python -m benchmarks.overload` from a checkout, on Linux. It exits with 1 if a promise was
broken. Of the times, only the ratio of the two protocols' refusals is judged.
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import random
import re
import resource
import statistics
import sys
import threading
import time
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from pathlib import Path

import psutil

import baton
from benchmarks.soak import traffic
from benchmarks.soak.traffic import TOKENS, Request
from benchmarks.soak.trial import Trial, make_model, until
from router.protocol.request import MAX_ANSWER_VALUES, MAX_CHOICES, MAX_REQUEST_TOKENS
from router.protocol.schema import MAX_REQUEST_BYTES, MAX_VALUES
from tests.support.service import Service

CAP_BYTES = 2 * 2**30
"""What each process may allocate beyond what it has after its first request."""
LONGEST = MAX_REQUEST_TOKENS // MAX_CHOICES
_CHECKED_EVERY = 10
FLAGS = ["--dtype", "float32", "--device", "cpu", "--num-blocks", 8192]


def memory(process: psutil.Process, name: str) -> int:
    status = Path(f"/proc/{process.pid}/status").read_text()
    return 1024 * int(re.findall(rf"{name}:\s*(\d+)", status)[0])


def largest_requests(rng: random.Random) -> Iterator[tuple[str, bytes, int]]:
    """Each with the number of its choices."""

    def body(**fields: object) -> bytes:
        return json.dumps(dict(max_tokens=2) | fields, separators=(",", ":")).encode()

    prompts = [rng.choices(TOKENS, k=LONGEST) for _ in range(8)]
    penalized = dict(repetition_penalty=1.2, logit_bias=dict.fromkeys(TOKENS, 1))
    yield f"8 prompts of {LONGEST} ids, n=128", body(prompt=prompts, n=128, **penalized), 1024
    length = MAX_VALUES // MAX_CHOICES - 2
    yield f"1024 prompts of {length} ids", body(prompt=[prompts[0][:length]] * 1024), 1024
    length = MAX_ANSWER_VALUES // (128 * 21)
    echo = dict(prompt=prompts[1][:length], n=128, echo=True, logprobs=20)
    yield f"An echo of {length} ids, 20 candidates, n=128", body(**echo), 128
    padded = body(prompt=[3, 4], user="a" * (MAX_REQUEST_BYTES - 100))
    yield "A body of 32 MiB", padded, 1


@contextlib.asynccontextmanager
async def beside_a_stream(trial: Trial, name: str) -> AsyncIterator[None]:
    """It has a thread and a connection of its own. A new one follows it if it ends."""
    times: list[float] = []
    over = threading.Event()

    def stream() -> None:
        with baton.Client(f"127.0.0.1:{trial.service.grpc_port}") as client:
            while not over.is_set():
                for _ in client.stream([5, 6, 7], max_tokens=2 * LONGEST - 3, ignore_eos=True):
                    times.append(time.monotonic())
                    if over.is_set():
                        return

    streaming = asyncio.create_task(asyncio.to_thread(stream))
    await until(lambda: times)
    try:
        yield
    finally:
        over.set()
    await streaming
    gap = max(b - a for a, b in itertools.pairwise(times))
    detail = f"{len(times)} tokens in {times[-1] - times[0]:.1f} s; longest gap {gap:.2f} s"
    trial.report(f"  the stream beside {name}", detail)
    sizes = [memory(trial.router(), name) // 2**20 for name in ("VmRSS", "VmData")]
    trial.report("  the router's MiB, resident and allocated", sizes)


async def burst(trial: Trial, size: int, protocol: str, rng: random.Random) -> float:
    """Returns the median seconds from its start to a refusal."""
    requests = [Request(rng.choices(TOKENS, k=30), 16) for _ in range(size)]
    async with beside_a_stream(trial, "them"):
        waits = await trial.burst(requests, protocol)
        outcomes = Counter(request.outcome for request in requests)
        named = outcomes.keys() == {"finished", "refused"}
        trial.report(f"{size} at once over {protocol}", dict(outcomes), named)
        median = statistics.median(waits or [float("nan")])
        trial.report("  seconds to the median refusal", f"{median:.2f}")
    return median


async def run(service: Service, options: argparse.Namespace) -> Trial:
    trial, rng = Trial(service), random.Random(0)
    await trial.send(Request(rng.choices(TOKENS, k=600), 16))
    rows = await trial.workers()
    processes = {"router": trial.router()} | {r["role"]: trial.process(r["pid"]) for r in rows}
    before = {name: memory(process, "VmRSS") for name, process in processes.items()}
    for process in processes.values():
        process.rlimit(resource.RLIMIT_DATA, (memory(process, "VmData") + CAP_BYTES,) * 2)

    grpc, http = [await burst(trial, options.burst, each, rng) for each in ("gRPC", "HTTP")]
    trial.report("gRPC's median refusal over HTTP's", f"{grpc / http:.2f}", grpc <= 2 * http)
    if large := options.times * options.burst:
        most_files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        await burst(trial, large, "gRPC", rng)
        await burst(trial, min(large, most_files - 1000), "HTTP", rng)
    for name, body, choices in largest_requests(rng) if options.times else ():
        async with beside_a_stream(trial, "it"):
            status, answer = await traffic.complete(service.port, body)
            whole = status == 200 and answer.count(b'"finish_reason":"') == choices
            trial.report(name, f"{len(answer)} bytes" if whole else answer[:200], whole)

    await trial.report_idle()
    same = await trial.workers() == rows and processes["router"].is_running()
    trial.report("Every process lived", "yes" if same else "no", same)
    for name, process in processes.items() if same else ():
        sizes = before[name], memory(process, "VmHWM")
        trial.report(f"MiB of {name}, before and at its peak", [size // 2**20 for size in sizes])
    await trial.client.close()
    return trial


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--burst", type=int, default=3000)
    parser.add_argument("--times", type=int, default=10, help="0 sends only the usual bursts")
    options = parser.parse_args()
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    folder = make_model(max_position_embeddings=2 * LONGEST)
    with Service(folder, *FLAGS) as service:
        service.wait_ready()
        try:
            trial = asyncio.run(run(service, options))
        finally:
            print(service.output, file=sys.stderr)
    trial.sent = trial.sent[::_CHECKED_EVERY]
    trial.check_tokens(folder)
    sys.exit(bool(trial.broken))


if __name__ == "__main__":
    main()
