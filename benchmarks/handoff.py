"""A hand-off between two processes on one host, against `memcpy` of the same bytes.

Run `python -m benchmarks.handoff` from a checkout. A real prefill worker lends the pages of a
1,500-token prompt in SmolLM2's layout, and this process pulls them all at once, as a decode worker
would. The pages are drawn anew each time, from pools far larger than the CPU's caches, and every
page has been written before. The pull and the copies take turns.

A pull's time runs from the hand-off's arrival to its end: the change of thread, the read, and the
gRPC call that confirms the lease. It leaves out the handshake, which is made once for each peer.
"""

import asyncio
import ctypes
import multiprocessing
import random
import statistics
import time
from collections import defaultdict
from multiprocessing.connection import Connection
from pathlib import Path

import torch
import uvloop

from baton.cache.handoff import Handoff
from baton.scheduler.plan import Extent, Receive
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


def scattered() -> Extent:
    return Extent(TOKENS, tuple(random.sample(range(1, POOL_PAGES), PAGES)), None)


async def pull_seconds(endpoint: Endpoint, handoff: Handoff, target: Extent) -> float:
    ended = asyncio.get_running_loop().create_future()
    pull = Pull(endpoint, Receive("request", target), print, ended.set_result)
    await asyncio.sleep(REST_SECONDS)
    started = time.perf_counter()
    pull.add(handoff)
    assert await ended
    return time.perf_counter() - started


def memcpy_seconds(target: torch.Tensor, source: torch.Tensor, in_one_run: bool) -> float:
    def addresses(pool: torch.Tensor) -> list[int]:
        pages = [random.randrange(POOL_PAGES - PAGES)] if in_one_run else scattered().pages
        return [pool[page].data_ptr() for page in pages]

    pairs = list(zip(addresses(target), addresses(source), strict=True))
    size = PAGES * source[0].nbytes // len(pairs)
    time.sleep(REST_SECONDS)
    started = time.perf_counter()
    for here, there in pairs:
        ctypes.memmove(here, there, size)
    return time.perf_counter() - started


async def measure(folder: Path, pipe: Connection) -> None:
    def ask() -> tuple[Handoff, float]:
        pipe.send(scattered())
        return pipe.recv()

    server, pool = await start("decode", folder)
    endpoint = server.role.transfers
    local = torch.from_numpy(pool.numpy().copy())  # numpy asks for huge pages, as the pools do.
    await pull_seconds(endpoint, ask()[0], scattered())
    seconds, cpu = defaultdict[str, list[float]](list), defaultdict[str, list[float]](list)
    for _ in range(ROUNDS):
        handoff, theirs = ask()
        target = scattered()
        ours = time.process_time()
        read = endpoint.traffic.seconds
        seconds["The pull"].append(await pull_seconds(endpoint, handoff, target))
        cpu["reader"].append(1e3 * (time.process_time() - ours))
        cpu["source"].append(1e3 * (ask()[1] - theirs))
        seconds["Its read alone"].append(endpoint.traffic.seconds - read)
        assert pool[list(target.pages), -1].tolist() == [
            page % 251 for page in handoff.extent.pages
        ]
        seconds["memcpy, page by page"].append(memcpy_seconds(pool, local, in_one_run=False))
        seconds["memcpy, in one run"].append(memcpy_seconds(pool, local, in_one_run=True))

    size = PAGES * pool[0].nbytes
    (peer,) = endpoint.traffic.peers.values()
    print(f"{PAGES} pages, {size / 1e6:.1f} MB, transport {peer.transport}; medians of {ROUNDS}")
    print(f"{'':<22}{'ms (quartiles)':<24}{'GB/s':<7}{'of page by page':<22}of one run")
    for name, times in seconds.items():
        shares = [
            spread([copy / own for copy, own in zip(copies, times, strict=True)])
            for copies in (seconds["memcpy, page by page"], seconds["memcpy, in one run"])
        ]
        took = spread([1e3 * each for each in times])
        rate = size / statistics.median(times) / 1e9
        print(f"{name:<22}{took:<24}{rate:<7.1f}{shares[0]:<22}{shares[1]}")
    print(f"CPU ms for a pull: reader {spread(cpu['reader'])}, source {spread(cpu['source'])}")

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
