"""`--kv-cache-dtype fp8`, with the checkpoint's scales."""

import contextlib
import shutil
import statistics

import pytest
import torch

from baton.engine.load_plan import LoadPlan
from baton.engine_config import EngineConfig
from baton.errors import SetupError
from tests.support.checkpoints import edit_tensors
from tests.support.engine import generate, make_engine
from tests.support.fp8_cache import oracle_logprobs, with_scales
from tests.support.models import tiny
from tests.support.oracle import TOLERANCE, random_prompt, reference_logprobs

FP8 = EngineConfig(kv_cache_dtype="fp8")
NAMES = [
    ("k_scale", "v_scale"),  # compressed-tensors
    ("k_proj.k_scale", "v_proj.v_scale"),  # ModelOpt
    ("qkv_proj.k_scale", "qkv_proj.v_scale"),
    ("attn.k_scale", "attn.v_scale"),
    ("k_proj.output_scale", "v_proj.output_scale"),
    ("k_cache.scale", "v_cache.scale"),
    ("kv_scale",),
]
GAIN = 2**12
PROMPTS = [random_prompt(length) for length in range(8, 24)]


def answers(folder, prompts, count, **changes):
    with contextlib.closing(make_engine(folder, kv_cache_dtype="fp8", **changes)) as engine:
        return generate(engine, prompts, count)


@pytest.mark.parametrize("kernels", ["tuned", "reference"])
@pytest.mark.parametrize("family", ["llama", "gpt_oss", "deepseek_v3"])
def test_exact_against_transformers_with_a_cache_that_rounds(family, kernels, tmp_path):
    """The median, since in some prompts a number is so near a tie that the two round it apart."""
    source, prompts = tiny(family), PROMPTS[:7]
    results = answers(with_scales(source, tmp_path / "m"), prompts, 4, kernels=kernels)
    rounding, unrounded = [], []
    for prompt, (tokens, logprobs) in zip(prompts, results, strict=True):
        ours = torch.tensor(logprobs)
        rounding.append((ours - oracle_logprobs(source, prompt, tokens)).abs().max())
        plain = reference_logprobs(source, prompt, tokens)[range(4), tokens]
        unrounded.append((ours - plain).abs().max())
    assert statistics.median(rounding) <= TOLERANCE
    assert statistics.median(unrounded) > 10 * TOLERANCE


def past_the_range(tensors):
    """The same model, with all that it caches GAIN times as large."""
    for name, tensor in tensors.items():
        module = name.split(".")[-2]
        if module in ("k_proj", "v_proj", "kv_a_layernorm"):
            tensor *= GAIN
        elif module in ("q_proj", "kv_b_proj") or (module == "o_proj" and tensor.shape[1] == 256):
            tensor /= GAIN
        elif module == "kv_a_proj_with_mqa":
            tensor[512:] *= GAIN
        elif module == "q_b_proj":
            tensor.view(-1, 192, tensor.shape[1])[:, 128:] /= GAIN
    return tensors


@pytest.mark.parametrize(
    ("family", "sizes", "namings"),
    # Without experts, whose choice would turn a small error into a large one.
    [("llama", {}, NAMES), ("deepseek_v3", dict(first_k_dense_replace=3), NAMES[:2])],
)
def test_keys_and_values_past_the_range_need_their_scales(family, sizes, namings, tmp_path, caplog):
    """Near is no further from the unrounded answer than `transformers` is, when it rounds too."""
    original = tiny(family, **sizes)
    edit_tensors(large := shutil.copytree(original, tmp_path / "large"), past_the_range)

    def mean_error(results):
        return statistics.fmean(
            abs(logprob - reference_logprobs(original, prompt, [token])[0, token].item())
            for prompt, ([token], [logprob]) in zip(PROMPTS, results, strict=True)
        )

    near = None
    for names in namings:
        folder = with_scales(large, tmp_path / names[0], lambda _: [GAIN / 50] * 2, names)
        results = answers(folder, PROMPTS, 1)
        near = near or mean_error(
            (tokens, oracle_logprobs(original, prompt, tokens, lambda _: [1 / 50] * 2).tolist())
            for prompt, (tokens, _) in zip(PROMPTS, results, strict=True)
        )
        assert mean_error(results) < 1.1 * near, names
    assert "no FP8 cache scales" not in caplog.text
    assert 10 * near < mean_error(answers(large, PROMPTS, 1)) < 100  # Far, but not NaN.
    assert "no FP8 cache scales for 3 layers" in caplog.text


@pytest.mark.parametrize(
    ("scale", "message"),
    [
        (torch.nan, "gives a scale that isn't finite"),
        (torch.inf, "gives a scale that isn't finite"),
        (0.0, "gives a scale that isn't positive"),
        (1e-42, "gives a scale that isn't positive"),
        ([1.0, -1.0], "gives a scale that isn't positive"),
        ([1.0] * 3, r"is F32 \[3\], but .* each of 2 heads"),
        ([[1.0] * 2] * 2, r"is F32 \[2, 2\]"),
        ([], r"is F32 \[0\]"),
        (torch.tensor(1, dtype=torch.uint8), "is U8"),
    ],
)
def test_a_bad_scale_stops_the_start(scale, message, tmp_path):
    folder = with_scales(tiny("llama"), tmp_path / "m", lambda n: (1.0, scale if n == 2 else 1.0))
    with pytest.raises(SetupError, match=rf"model\.layers\.2\.self_attn\.v_scale {message}"):
        LoadPlan.read(folder, FP8)
    LoadPlan.read(folder, EngineConfig())  # Another cache has no use for it.


def test_half_of_a_pair_stops_the_start(tmp_path):
    folder = with_scales(tiny("llama"), tmp_path / "m", names=["k_scale"])
    with pytest.raises(SetupError, match=r"layers\.0\.self_attn.* no v_scale"):
        LoadPlan.read(folder, FP8)


def test_of_the_heads_scales_the_largest_serves(tmp_path):
    folder = with_scales(tiny("llama"), tmp_path / "m", lambda _: ([[[2.0]], [[3.0]]], [0.5]))
    checkpoint = LoadPlan.read(folder, FP8).checkpoint
    assert checkpoint.kv_scales("model.layers.1.self_attn.", 2) == (3.0, 0.5)
