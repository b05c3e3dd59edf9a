"""Timing, and the card's two limits. The data is random, since a card is faster on zeros."""

import statistics
import time
from collections.abc import Callable

import torch

from benchmarks.gpu.workload import Workload


def seconds_per_call(work: Workload, call: Callable[[], object]) -> float:
    """The median over rounds, after one to warm up."""
    rounds = []
    for _ in range(1 + work.rounds):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(work.calls):
            call()
        torch.cuda.synchronize()
        rounds.append((time.perf_counter() - start) / work.calls)
    return statistics.median(rounds[1:])


def copy_bandwidth(work: Workload) -> float:
    """Bytes a second, counting those read and those written."""
    source, target = torch.randn(2, work.copy_bytes // 4, device=work.device)
    return 2 * source.nbytes / seconds_per_call(work, lambda: target.copy_(source))


def gemm_rate(work: Workload) -> float:
    """FLOPs a second."""
    side = work.gemm_side
    left, right, out = torch.randn(3, side, side, dtype=torch.bfloat16, device=work.device)
    return 2 * side**3 / seconds_per_call(work, lambda: torch.mm(left, right.T, out=out))
