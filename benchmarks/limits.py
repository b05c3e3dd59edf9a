"""Whole steps of SmolLM2-135M against what the machine's memory and arithmetic allow.

Run `python -m benchmarks.limits` from a checkout. Each round measures both limits and then the
steps, so a change in the machine's speed affects both sides.
"""

import argparse
import mmap
import statistics
import time
from collections.abc import Callable
from contextlib import closing
from itertools import pairwise

import torch

from baton.engine_config import EngineConfig
from baton.kernels.cpu import CpuKernels
from baton.model_config import ModelConfig
from baton.scheduler.plan import Row
from benchmarks.spread import spread
from benchmarks.steps import CONTEXT, decode_rows, load, prefill_rows, step_seconds
from tests.support.models import smollm

BATCHES = (1, 16, 32)
WEIGHT_BYTES = 12.25 / 8


def demand(rows: list[Row]) -> tuple[int, int]:
    """The bytes that a step must read, and the operations that it must do."""
    size = ModelConfig.read(smollm()).values
    hidden, layers = size["hidden_size"], size["num_hidden_layers"]
    kv_width = hidden // size["num_attention_heads"] * size["num_key_value_heads"]
    body = layers * hidden * (2 * hidden + 2 * kv_width + 3 * size["intermediate_size"])
    head = hidden * size["vocab_size"]
    tokens, cached = sum(row.length for row in rows), sum(row.offset for row in rows)
    pairs = sum(row.length * (2 * row.offset + row.length + 1) // 2 for row in rows)
    operations = 2 * (tokens * body + len(rows) * head + pairs * layers * 2 * hidden)
    return int(WEIGHT_BYTES * (body + head)) + 2 * cached * layers * 2 * kv_width, operations


def seconds(work: Callable[[], object], times: int) -> list[float]:
    clock = [time.perf_counter()]
    for _ in range(times):
        work()
        clock.append(time.perf_counter())
    return [end - start for start, end in pairwise(clock)]


class Limits:
    """The best of several tries: of torch's reads, and of one int16 product within the caches."""

    def __init__(self, threads: int) -> None:
        memory = mmap.mmap(-1, 2**28, mmap.MAP_PRIVATE)
        memory.madvise(mmap.MADV_HUGEPAGE)
        self._block = torch.frombuffer(memory, dtype=torch.float32).view(-1, 4096).fill_(1)
        self._kernels = CpuKernels(threads, int16=True)
        self._matrix = self._kernels.pack(torch.randn(3072, 1024).bfloat16())
        self._x = torch.randn(384, 1024)

    def bytes_per_second(self) -> float:
        block = self._block
        ways = block.sum, block.max, lambda: block @ block[0]
        return block.nbytes / min(min(seconds(way, 2)) for way in ways)

    def operations_per_second(self) -> float:
        times = seconds(lambda: self._kernels.linear(self._x, self._matrix), 10)
        return 2 * self._x.numel() * self._matrix.outputs / min(times)


def measure(threads: int, rounds: int) -> None:
    torch.set_num_threads(threads)
    limits = Limits(threads)
    steps = {f"Decode, batch {batch}": decode_rows(batch) for batch in BATCHES}
    steps[f"Prefill, {CONTEXT} tokens"] = prefill_rows()
    rates = []
    times = {name: [] for name in steps}
    with closing(load(smollm(), EngineConfig(threads=threads))) as engine:
        for _ in range(rounds):
            rates.append((limits.bytes_per_second(), limits.operations_per_second()))
            time.sleep(0.05)  # Until this thread's helpers have stopped polling.
            for name, rows in steps.items():
                repeats = [
                    step_seconds(engine, rows) for _ in range(5 if rows[0].length == 1 else 1)
                ]
                times[name].append(statistics.median(repeats))

    bandwidth, gemm = (statistics.median(each) / 1e9 for each in zip(*rates, strict=True))
    print(f"\n{threads} thread(s): memory {bandwidth:.1f} GB/s, products {gemm:.0f} GOP/s")
    print(f"{'Step':<22}{'ms':>8}{'floor':>8}   ratio (quartiles)")
    for name, rows in steps.items():
        size, operations = demand(rows)
        floors = [max(size / read, operations / compute) for read, compute in rates]
        ratios = [taken / floor for taken, floor in zip(times[name], floors, strict=True)]
        taken, floor = (1000 * statistics.median(each) for each in (times[name], floors))
        print(f"{name:<22}{taken:>8.1f}{floor:>8.1f}    {spread(ratios)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--rounds", type=int, default=11)
    options = parser.parse_args()
    torch.manual_seed(0)
    for threads in options.threads:
        measure(threads, options.rounds)


if __name__ == "__main__":
    main()
