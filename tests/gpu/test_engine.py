"""What only real graphs and streams can show."""

import pytest
import torch

from baton.engine.buckets import PIECEWISE_TOKENS
from tests.baton.kernels.cuda.engines import FAMILIES, assert_same, gpu_engine, serve
from tests.baton.kernels.cuda.pieces import replays
from tests.support.drafts import run_scripted, two_steps_without_the_loop
from tests.support.engine import Driver
from tests.support.oracle import random_prompt

LARGE = dict(num_blocks=8192, max_num_seqs=256, max_num_batched_tokens=2048, max_model_len=512)
# Requests end a few at a time, so the batch passes through every bucket.
STAGGERED = [(5 + 7 * index % 200, 50 + index // 2) for index in range(256)]

EVERY_FAMILY = pytest.mark.parametrize("family", FAMILIES)


def decoding(engine, rows, steps):
    """A driver whose next `steps` steps are all decodes of `rows` rows."""
    driver = Driver(engine)
    for index in range(rows):
        driver.submit(str(index), random_prompt(100, index), steps + 30)
    while len(driver.samples) < rows:
        driver.step()
    driver.step()
    return driver


@EVERY_FAMILY
def test_graphs_equal_the_static_step_in_every_bucket(device, family, monkeypatch):
    with gpu_engine(family, warm=False, **LARGE) as engine:
        expected = serve(engine, STAGGERED)
        engine.warm_up()
        runner = engine.runner
        sizes = set()
        replay = runner.graphs.replay

        def late_replay(key):
            """Hold the GPU back, so that the host plans the next step before this one starts."""
            sizes.add(key[1])
            torch.cuda._sleep(10_000_000)
            replay(key)

        monkeypatch.setattr(runner.graphs, "replay", late_replay)
        assert_same(serve(engine, STAGGERED), expected)
        assert sizes >= set(runner.buckets.plain[2:])


@pytest.mark.parametrize("family", ["llama", "nemotron_h"])
def test_a_step_planned_ahead_waits_for_the_accepted_counts(device, family, monkeypatch):
    prompts = [random_prompt(1)]

    def start(driver):
        two_steps_without_the_loop(driver)
        assert all(drafted for drafted, _ in two_steps_without_the_loop(driver))

    with gpu_engine(family, speculative="ngram", num_speculative_tokens=2) as engine:
        plain = serve(engine, [(1, 20)])
        _, expected = run_scripted(engine, prompts, plain)
        replay = engine.runner.graphs.replay

        def late_replay(key):
            torch.cuda._sleep(10_000_000)
            replay(key)

        monkeypatch.setattr(engine.runner.graphs, "replay", late_replay)
        driver, results = run_scripted(engine, prompts, plain, start=start)
        assert_same(results, expected)
        assert 0 < driver.stats.accepted < driver.stats.drafted


@EVERY_FAMILY
def test_pieces_equal_the_uncaptured_step_in_every_bucket(device, family, monkeypatch):
    """With two seats, each later prompt runs beside the first one's decode, and is padded."""
    requests = [(1, 60), *((bucket - 2, 1) for bucket in PIECEWISE_TOKENS)]
    with gpu_engine(family, **LARGE | dict(max_num_seqs=2)) as engine:
        keys = replays(engine, requests, monkeypatch, lambda: torch.cuda._sleep(2_000_000))
    assert {bucket for bucket, _ in keys} == set(PIECEWISE_TOKENS)


@EVERY_FAMILY
def test_a_decode_step_never_waits_for_the_gpu(device, family):
    with gpu_engine(family, **LARGE) as engine:
        driver = decoding(engine, rows=5, steps=20)
        replays = engine.decode_steps["graph"]
        torch.cuda.set_sync_debug_mode("error")
        try:
            for _ in range(20):
                driver.step()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert engine.decode_steps["graph"] == replays + 20
        driver.drain()
