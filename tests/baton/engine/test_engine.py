"""A colocated engine under the real scheduler, against transformers."""

import math
import shutil
import statistics

import pytest
import torch
from safetensors.torch import load_file, save_file

from baton.sampling.params import SamplingParams
from tests.support.engine import Driver, generate, make_engine
from tests.support.models import tiny
from tests.support.oracle import (
    TOLERANCE,
    assert_exact,
    logprob_error,
    random_prompt,
    reference_logprobs,
)

FAMILIES = ["llama", "deepseek_v3", "nemotron_h", "kimi_linear"]


def poison(engine):
    for pool in engine.pools.tensors.values():
        pool.fill_(math.nan)


def assert_all_exact(folder, prompts, results):
    for prompt, result in zip(prompts, results, strict=True):
        assert_exact(folder, prompt, *result)


@pytest.mark.parametrize("kernels", ["tuned", "reference"])
@pytest.mark.parametrize("family", FAMILIES)
def test_chunked_mixed_batches_are_exact(family, kernels):
    engine = make_engine(tiny(family), kernels=kernels, max_num_batched_tokens=40)
    poison(engine)
    prompts = [random_prompt(length) for length in (1, 2, 16, 17, 41, 300)]
    assert_all_exact(tiny(family), prompts, generate(engine, prompts, 12))
    assert engine.decode_steps["eager"] > 0
    assert engine.decode_steps["static"] > 0


@pytest.mark.parametrize("warm", [True, False])
@pytest.mark.parametrize("family", FAMILIES)
def test_growing_and_shrinking_batches_ignore_nan_in_unused_cache(family, warm):
    engine = make_engine(tiny(family))
    poison(engine)
    if warm:
        engine.warm_up()
    driver = Driver(engine)
    sizes = set()
    # Seed 14 leads DeepSeek-V3 to a tie between two experts, which each CPU rounds its own way.
    prompts = [random_prompt(1 + index % 5 * 7, seed=index % 14) for index in range(17)]
    for index, prompt in enumerate(prompts):
        driver.submit(str(index), prompt, 40)
        for _ in range(2):  # The second step has decodes alone, and is padded.
            driver.step()
            sizes.add(driver.scheduler.gauges().decoding)
    driver.drain()
    assert sizes >= set(range(1, 18))
    assert_all_exact(tiny(family), prompts, map(driver.result, map(str, range(17))))


@pytest.mark.parametrize("family", FAMILIES)
def test_recomputed_victims_are_exact(family):
    driver = Driver(make_engine(tiny(family), num_blocks=10))
    prompts = [random_prompt(10, seed) for seed in range(4)]
    for index, prompt in enumerate(prompts):
        driver.submit(str(index), prompt, 50)
    driver.drain()
    assert 0 < driver.scheduler.gauges().preemptions <= 4
    assert_all_exact(tiny(family), prompts, map(driver.result, "0123"))


@pytest.mark.parametrize(
    "changes",
    [dict(enforce_eager=True), dict(threads=2), dict(block_size=1), dict(block_size=24)],
    ids=str,
)
@pytest.mark.parametrize("family", FAMILIES)
def test_settings_do_not_change_the_result(family, changes):
    engine = make_engine(tiny(family), **changes)
    prompts = [random_prompt(length) for length in (3, 60)]
    assert_all_exact(tiny(family), prompts, generate(engine, prompts, 10))
    assert (engine.decode_steps["static"] == 0) == ("enforce_eager" in changes)


def test_a_seed_gives_the_same_tokens_in_any_batch_and_after_preemption():
    folder = tiny("nemotron_h")
    prompt = random_prompt(10)
    sampling = SamplingParams(temperature=1.0, top_p=0.95, seed=7, logprobs=0)
    ((alone, logprobs),) = generate(make_engine(folder), [prompt], 50, sampling)
    assert_exact(folder, prompt, alone, logprobs, greedy=False)
    crowd = [random_prompt(10, seed) for seed in (1, 2, 3)] + [prompt]
    assert generate(make_engine(folder, num_blocks=10), crowd, 50, sampling)[-1][0] == alone
    other_seed = SamplingParams(temperature=1.0, top_p=0.95, seed=8)
    assert generate(make_engine(folder), [prompt], 50, other_seed)[0][0] != alone


def test_top_logprobs_are_the_likeliest_tokens_of_each_row():
    folder = tiny("llama")
    prompt = random_prompt(9)
    driver = Driver(make_engine(folder))
    for count in (None, 2, 5):
        driver.submit(str(count), prompt, 1, SamplingParams(logprobs=count))
    driver.drain()
    assert driver.samples["None"][0].logprob is None
    for count in (2, 5):
        (sample,) = driver.samples[str(count)]
        values, tokens = reference_logprobs(folder, prompt, [sample.token])[0].topk(count)
        assert [token for token, _ in sample.top] == tokens.tolist()
        assert [value for _, value in sample.top] == pytest.approx(values.tolist(), abs=TOLERANCE)


def test_an_eager_engine_has_no_static_buffers_and_auto_halves_the_cache():
    engine = make_engine(tiny("nemotron_h"), dtype="auto", enforce_eager=True)
    dtypes = {field.name: pool.dtype for field, pool in engine.pools.tensors.items()}
    assert dtypes == {
        "keys_values": torch.float16,
        "convolution": torch.float32,
        "ssm": torch.float32,
    }
    assert engine.runner.buckets.shapes == []


@pytest.mark.parametrize("family", [*FAMILIES, "deepseek_v4", "gemma4", "gpt_oss", "qwen3_5_moe"])
@pytest.mark.sampled("deepseek_v3|gpt_oss")
def test_the_default_precision_stays_close_to_transformers(family):
    """By the median prompt, since rounding may swap two experts that nearly tie."""
    prompts = [random_prompt(60, seed) for seed in range(5)]
    results = generate(make_engine(tiny(family), dtype="auto"), prompts, 8)
    pairs = zip(prompts, results, strict=True)
    assert statistics.median(logprob_error(tiny(family), p, *result) for p, result in pairs) < 0.02


@pytest.mark.parametrize("length", [1, 40])
@pytest.mark.parametrize(("large", "small"), [("k_proj", "q_proj"), ("v_proj", "o_proj")])
def test_a_cache_that_overflows_float16_fails_the_request(large, small, length, tmp_path):
    """One projection grows as much as its partner shrinks, so the model is the same."""
    folder = shutil.copytree(tiny("llama"), tmp_path / "model")
    for file in folder.glob("*.safetensors"):
        tensors = load_file(file)
        for name in tensors:
            tensors[name] *= 2.0**20 if large in name else 2.0**-20 if small in name else 1
        save_file(tensors, file, metadata={"format": "pt"})
    prompt = random_prompt(length)
    driver = Driver(make_engine(folder, dtype="auto"))
    driver.submit("0", prompt, 1)
    driver.drain()
    assert "--kv-cache-dtype bfloat16" in driver.samples["0"][0].fault.message
    driver = Driver(make_engine(folder, dtype="auto", kv_cache_dtype="bfloat16"))
    driver.submit("0", prompt, 1)
    driver.drain()
    assert driver.samples["0"][0].fault is None
