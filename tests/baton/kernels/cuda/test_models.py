"""The engine on the CUDA back end. tests/gpu runs these too."""

import pytest
import torch

from baton.spec_decode.ngram import Drafter
from tests.baton.kernels.cuda.engines import FAMILIES, assert_same, gpu_engine, serve
from tests.support.drafts import run_scripted
from tests.support.mtp import with_mtp
from tests.support.oracle import random_prompt


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.sampled("deepseek_v3|nemotron_h")
def test_a_replay_equals_the_static_step(device, family):
    with gpu_engine(family, warm=False) as engine:
        expected = serve(engine)
        assert not engine.decode_steps["graph"]
        engine.warm_up()
        for pool in engine.pools.tensors.values():
            pool.fill_(torch.nan)
        assert_same(serve(engine), expected)
        assert engine.decode_steps["graph"] == engine.decode_steps["static"] >= 3


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.sampled("qwen3|deepseek_v2|kimi_linear")
def test_float32_is_exact(device, family):
    """FlashInfer has no fp32, so this is also the engine's way when it can't capture."""
    with gpu_engine(family, dtype="float32", kernels="reference") as engine:
        expected = serve(engine)
    with gpu_engine(family, dtype="float32") as engine:
        assert_same(serve(engine), expected)
        assert engine.decode_steps["static"]
        assert not engine.decode_steps["graph"]


@pytest.mark.parametrize("family", ["llama", "nemotron_h", "kimi_linear"])
@pytest.mark.sampled("llama|nemotron_h")
def test_a_captured_verify_step_keeps_only_the_accepted_tokens(device, family):
    sizes = dict(max_num_seqs=1, max_num_batched_tokens=3)
    options = dict(speculative="ngram", num_speculative_tokens=2, **sizes)
    prompts = [random_prompt(1)]
    script = dict(spoiled=lambda place: place == 2)
    with gpu_engine(family, False, dtype="float32", kernels="reference", **sizes) as engine:
        plain = serve(engine, [(1, 6)])
    with gpu_engine(family, False, dtype="float32", **options) as engine:
        driver, results = run_scripted(engine, prompts, plain, **script)
        assert_same(results, plain)
        assert 0 < driver.stats.accepted < driver.stats.drafted
    with gpu_engine(family, False, **options) as engine:
        _, expected = run_scripted(engine, prompts, plain, **script)
        engine.warm_up()
        driver, results = run_scripted(engine, prompts, plain, **script)
        assert_same(results, expected)
        assert driver.stats.accepted
        assert engine.decode_steps["graph"]


def test_the_mtp_layer_replays_as_it_runs(device, monkeypatch):
    monkeypatch.setattr(Drafter, "expect", lambda _, count: 100 * count)
    folder = with_mtp("deepseek_v3", damping=0.015, num_hidden_layers=1)
    runs = []
    with gpu_engine(None, False, folder, speculative="mtp", max_num_seqs=2) as engine:
        for warm_up in (lambda: None, engine.warm_up):
            warm_up()
            runs.append(serve(engine, [(13, 9), (3, 6)]))
        assert_same(*runs)
        assert 0 < engine.decode_steps["graph"] == engine.decode_steps["static"] < 7
