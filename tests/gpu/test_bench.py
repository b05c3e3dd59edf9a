"""A short `make bench-gpu`. Its figures go in the results, and none is judged."""

import math
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest

from benchmarks.gpu.report import MEASURES
from benchmarks.gpu.workload import V2_LITE, Workload

LAYERS = 4
SHORT = dict(rounds=3, batches=(1, 32), traced_batches=(32,), decode_steps=32, prompts=4)


def measure(part, device):
    work = Workload(V2_LITE | {"num_hidden_layers": LAYERS}, device, **SHORT)
    return list(MEASURES[part](work))


def record(record_property, figures, setting):
    assert figures
    for figure in figures:
        value = format(figure.value, figure.form)
        record_property(f"{figure.name}, {setting}", f"{value} ({figure.basis})")
        assert 0 < figure.value < math.inf


@pytest.mark.parametrize("part", ["mla", "decode", "prefill"])
def test_part(device, part, record_property):
    record(record_property, measure(part, device), f"{LAYERS} layers")


@pytest.mark.parametrize("cache", ["n", "y"])
def test_nixl_with_and_without_ucxs_mapping_cache(device, cache, monkeypatch, record_property):
    monkeypatch.setenv("UCX_CUDA_IPC_CACHE", cache)  # UCX reads it once in a process.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        figures = process.submit(measure, "nixl", device).result()
    record(record_property, figures, f"{LAYERS} layers, UCX_CUDA_IPC_CACHE={cache}")


def test_busy(device, record_property):
    """Last, since the profiler's hooks outlast it."""
    record(record_property, measure("busy", device), f"{LAYERS} layers")
