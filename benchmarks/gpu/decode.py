"""Decode runs: graph against eager, the host's time, and how much of a run the GPU works."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from baton.engine.buckets import Buckets
from baton.engine.engine import Engine, Mode
from benchmarks.gpu import runs
from benchmarks.gpu.model import random_engine
from benchmarks.gpu.workload import Figure, Workload

BUSY_TARGET = 0.95
_MODES: tuple[Mode, ...] = ("graph", "eager")


@contextmanager
def _warm_engine(work: Workload) -> Iterator[Engine]:
    with random_engine(work, max(work.batches), work.decode_context + work.decode_steps) as engine:
        engine.warm_up()
        yield engine


def _step_ms(work: Workload, engine: Engine, rows: int, mode: Mode) -> list[float]:
    """A step's mean time over one run, and its CPU time."""
    # This is all that --enforce-eager changes, and a card may not hold a second engine.
    engine.runner.buckets = Buckets.of(replace(engine.config, enforce_eager=mode == "eager"))
    driver = runs.submit(engine, rows, work.decode_context, work.decode_steps, receive=True)
    engine.decode_steps.clear()
    seconds = runs.finish(driver)
    if engine.decode_steps != {mode: work.decode_steps}:
        raise RuntimeError(f"wanted {work.decode_steps} {mode} steps, got {engine.decode_steps}")
    return [1000 * each / work.decode_steps for each in seconds]


def measure_steps(work: Workload) -> Iterator[Figure]:
    with _warm_engine(work) as engine:
        for rows in work.batches:
            for mode in _MODES:
                _step_ms(replace(work, decode_steps=2), engine, rows, mode)
            rounds = [[_step_ms(work, engine, rows, m) for m in _MODES] for _ in range(work.rounds)]
            (graph, graph_cpu), (eager, eager_cpu) = np.median(rounds, axis=0)
            basis = f"graph {graph:.2f} ms, eager {eager:.2f} ms a step"
            yield Figure(
                f"Graph's speed over eager's, batch {rows}", eager / graph, basis, form=".2f"
            )
            basis = f"{graph_cpu / graph:.0%} of the step; eager takes {eager_cpu:.2f} ms"
            yield Figure(f"Host CPU ms a graph step, batch {rows}", graph_cpu, basis, form=".2f")


def _covered_share(spans: list[tuple[float, float]]) -> float:
    """Of the time from the first start to the last end. Spans may overlap."""
    if not spans:
        raise RuntimeError("torch's profiler saw no work on the GPU; it needs CUPTI")
    covered, reached = 0.0, -math.inf
    for start, end in sorted(spans):
        covered += max(0, end - max(start, reached))
        reached = max(reached, end)
    return covered / (reached - min(spans)[0])


def measure_busy(work: Workload) -> Iterator[Figure]:
    with _warm_engine(work) as engine:
        # All before the first trace, since the profiler's hooks outlast it.
        untraced = {rows: _step_ms(work, engine, rows, "graph")[0] for rows in work.traced_batches}
        for rows, plain in untraced.items():
            with profile(activities=[ProfilerActivity.CUDA]) as trace:
                traced, _ = _step_ms(work, engine, rows, "graph")
            times = [e.time_range for e in trace.events() if e.device_type == DeviceType.CUDA]
            share = _covered_share([(time.start, time.end) for time in times])
            basis = f"{traced:.2f} ms a step traced, {plain:.2f} ms not"
            yield Figure(f"GPU busy in a decode run, batch {rows}", share, basis, BUSY_TARGET)
