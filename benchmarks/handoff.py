"""A hand-off between two processes on one host, against `memcpy` of the same bytes.

Run `python -m benchmarks.handoff` from a checkout. A real prefill worker lends the pages of a
1,500-token prompt in SmolLM2's layout, and this process pulls them all at once, as a decode worker
would. The pages are drawn anew each time, in each of three ways, from pools far larger than the
CPU's caches, and every page has been written before. The pull and the copies take turns.

A pull's time runs from the hand-off's arrival until the cache may be used: the read, the lease's
confirmation, and the change of thread each way. It leaves out the handshake, which is made once for
each peer, and the call that then frees the source's pages. The CPU times include that call.
"""

import asyncio
import ctypes
import itertools
import multiprocessing
import random
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection
from pathlib import Path

import torch
import uvloop

from baton.cache.handoff import Handoff
from baton.scheduler.plan import Extent, Receive
from baton.scheduler.pool import Pool
from baton.settings import Settings
from baton.worker.server import WorkerServer
from benchmarks.spread import spread
from kv_transfer.endpoint import Endpoint
from kv_transfer.pull import Pull
from tests.support.models import SMOLLM, smollm
from tests.support.workers import start_worker

TOKENS, PAGE_SIZE, POOL_PAGES = 1500, 16, 1024
PAGES = -(-TOKENS // PAGE_SIZE)
ROUNDS = 101
IDLE_SECONDS = 3
EARLIER_REQUESTS = 500
REST_SECONDS = 0.01
"""Before a pull, whose pages are reserved long before its prefill ends, and so before a copy."""


async def start(role: str, folder: Path) -> tuple[WorkerServer, torch.Tensor]:
    """A worker and its pool, as bytes. Each byte holds its page's number, modulo 251."""
    sizes = dict(block_size=PAGE_SIZE, num_blocks=POOL_PAGES, max_num_seqs=1)
    server = await start_worker(role, folder, Settings(model=SMOLLM, device="cpu", **sizes))
    (pool,) = server.role.loop.engine.pools.tensors.values()
    pool = pool.flatten(1).view(torch.uint8)
    pool.copy_((torch.arange(len(pool)) % 251).to(torch.uint8)[:, None])
    return server, pool


def lend(folder: Path, pipe: Connection) -> None:
    """The prefill worker's process. It answers each extent with a hand-off, and its CPU time."""

    async def serve() -> None:
        server, _ = await start("prefill", folder)
        context, leases = server.role.context, server.role.transfers.leases

        while extent := await asyncio.to_thread(pipe.recv):
            lease = leases.grant(), leases.seconds
            handoff = Handoff(context.worker_id, context.address, *lease, extent)
            pipe.send((handoff, time.process_time()))

    uvloop.run(serve())


def scattered() -> Iterator[Sequence[int]]:
    while True:
        yield random.sample(range(1, POOL_PAGES), PAGES)


def in_one_run() -> Iterator[Sequence[int]]:
    while True:
        first = random.randrange(1, POOL_PAGES - PAGES)
        yield range(first, first + PAGES)


def allocated(at_once: int, growth: int) -> Iterator[Sequence[int]]:
    """From the scheduler's pool, once its prefix cache is full. Other prompts come between.

    Between two arrivals, each request gains `growth` pages, one at a time as a stream does.
    """
    pool, running, keys = Pool(POOL_PAGES - 1), list[list[int]](), itertools.count()
    for number in itertools.count():
        if len(running) == at_once:
            ended = running.pop(0)
            for page in ended[:-1]:  # The last isn't full.
                pool.name(page, next(keys).to_bytes(8, "little"))
            pool.release(ended)
        running.append(pool.take(PAGES if number % 2 else random.randint(8, 128)))
        if number % 2 and number > EARLIER_REQUESTS:
            yield tuple(running[-1])
        for pages in running * growth:
            pages += pool.take(1)


def count_runs(sources: Sequence[int], targets: Sequence[int]) -> int:
    """Of pages that are neighbours at both ends. NIXL makes each run one descriptor."""
    pairs = itertools.pairwise(zip(sources, targets, strict=True))
    return 1 + sum(second != (there + 1, here + 1) for (there, here), second in pairs)


async def pull_seconds(endpoint: Endpoint, handoff: Handoff, target: Extent) -> float:
    ended = asyncio.get_running_loop().create_future()
    pull = Pull(endpoint, Receive("request", target), print, ended.set_result)
    await asyncio.sleep(REST_SECONDS)
    started = time.perf_counter()
    pull.add(handoff)
    assert await ended
    return time.perf_counter() - started


def memcpy_seconds(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> float:
    pairs = zip(targets, sources, strict=True)
    copies = [(here.data_ptr(), there.data_ptr(), there.nbytes) for here, there in pairs]
    time.sleep(REST_SECONDS)
    started = time.perf_counter()
    for copy in copies:
        ctypes.memmove(*copy)
    return time.perf_counter() - started


def report(seconds: dict[str, list[float]], size: int) -> None:
    print(f"{'':<22}{'ms (quartiles)':<24}{'GB/s':<7}{'of page by page':<22}of one run")
    for name, times in seconds.items():
        shares = [
            spread([copy / own for copy, own in zip(copies, times, strict=True)])
            for copies in (seconds["memcpy, page by page"], seconds["memcpy, in one run"])
        ]
        took = spread([1e3 * each for each in times])
        rate = size / statistics.median(times) / 1e9
        print(f"{name:<22}{took:<24}{rate:<7.1f}{shares[0]:<22}{shares[1]}")


async def measure(folder: Path, pipe: Connection) -> None:
    def extent(pages: Iterator[Sequence[int]]) -> Extent:
        return Extent(TOKENS, tuple(next(pages)), None)

    def ask(pages: Iterator[Sequence[int]] | None = None) -> tuple[Handoff, float]:
        pipe.send(extent(pages or scattered()))
        return pipe.recv()

    def span(pool: torch.Tensor) -> list[torch.Tensor]:
        return [pool[next(in_one_run())[0] :][:PAGES]]

    server, pool = await start("decode", folder)
    endpoint = server.role.transfers
    local = torch.from_numpy(pool.numpy().copy())  # numpy asks for huge pages, as the pools do.
    await pull_seconds(endpoint, ask()[0], extent(scattered()))
    layouts = {
        "Scattered": (scattered(), scattered()),
        "As the allocator gives them": (allocated(2, growth=0), allocated(4, growth=2)),
        "In one run": (in_one_run(), in_one_run()),
    }
    seconds = {name: defaultdict[str, list[float]](list) for name in layouts}
    runs, cpu = defaultdict[str, list[int]](list), defaultdict[str, list[float]](list)
    for name, (lent, reserved) in [*layouts.items()] * ROUNDS:
        (handoff, theirs), target = ask(lent), extent(reserved)
        sources, targets, times = handoff.extent.pages, target.pages, seconds[name]
        ours, read = time.process_time(), endpoint.traffic.seconds
        times["The pull"].append(await pull_seconds(endpoint, handoff, target))
        times["Its read alone"].append(endpoint.traffic.seconds - read)
        await asyncio.sleep(REST_SECONDS)  # For the lease's release.
        cpu["reader"].append(1e3 * (time.process_time() - ours))
        cpu["source"].append(1e3 * (ask()[1] - theirs))
        runs[name].append(count_runs(sources, targets))
        assert pool[list(targets), -1].tolist() == [page % 251 for page in sources]
        pages = ([each[page] for page in next(scattered())] for each in (pool, local))
        times["memcpy, page by page"].append(memcpy_seconds(*pages))
        times["memcpy, in one run"].append(memcpy_seconds(span(pool), span(local)))

    size = PAGES * pool[0].nbytes
    (peer,) = endpoint.traffic.peers.values()
    print(f"{PAGES} pages, {size / 1e6:.1f} MB, transport {peer.transport}; medians of {ROUNDS}")
    for name in layouts:
        print(f"\n{name}. Descriptors: {spread(runs[name], digits=0)}")
        report(seconds[name], size)
    print(f"\nCPU ms for a pull: reader {spread(cpu['reader'])}, source {spread(cpu['source'])}")

    ours = time.process_time()
    theirs = ask()[1]
    await asyncio.sleep(IDLE_SECONDS)
    ours, theirs = time.process_time() - ours, ask()[1] - theirs
    print(f"Idle, of a core: reader {ours / IDLE_SECONDS:.2%}, source {theirs / IDLE_SECONDS:.2%}")
    await server.stop()


def main() -> None:
    random.seed(0)
    folder = smollm()
    spawn = multiprocessing.get_context("spawn")
    ours, theirs = spawn.Pipe()
    (lender := spawn.Process(target=lend, args=(folder, theirs))).start()
    try:
        uvloop.run(measure(folder, ours))
    finally:
        lender.kill()


if __name__ == "__main__":
    main()
