"""Quantized weights: the CPU's cases, every format's checkpoint, then published widths."""

import pytest
import torch

from tests.baton.kernels.cuda.packed import ENCODINGS, random_experts, random_weight
from tests.baton.kernels.cuda.test_nvfp4 import (  # noqa: F401
    calls,
    captured,
    comparison,
    test_deepseek_with_mtp_decodes_in_the_graph,
    test_dense_layers,
    test_experts_replay_with_other_choices_after_their_scratch_has_grown,
    test_experts_whose_gate_and_up_have_other_scales,
)
from tests.baton.kernels.cuda.test_quantized import (  # noqa: F401
    check_checkpoint,
    check_replay,
    packed_bytes,
    test_an_embedding_is_its_widened_rows_to_the_bit,
    test_every_e4m3_scale_is_read,
    test_experts,
    test_int8_with_a_tied_embedding_is_exact_and_replays,
    test_linear,
)

CHECKPOINTS = [
    ("gpt_oss", "mxfp4"),
    ("qwen3_moe", "modelopt_fp8"),
    ("qwen3_moe", "compressed_nvfp4"),
    ("qwen3_moe", "compressed_int4"),
]


@pytest.mark.parametrize(("family", "name"), CHECKPOINTS)
def test_a_checkpoint_is_exact_and_replays(device, packed_bytes, family, name):  # noqa: F811
    check_replay(check_checkpoint(family, name, packed_bytes))


@pytest.mark.parametrize("name", ENCODINGS)
def test_linear_at_a_published_width(comparison, name):  # noqa: F811
    weight = random_weight(ENCODINGS[name], 2048, 4096)
    for tokens in (1, 200, 2000):
        comparison.linear(weight, tokens)


@pytest.mark.parametrize(
    ("name", "width", "inner", "options"),
    [
        ("NVFP4", 7168, 2048, {}),
        ("block FP8", 7168, 2048, {}),
        ("INT4", 7168, 2048, {}),
        ("MXFP4", 2880, 2880, dict(activation="swiglu_oai", biased=True)),
    ],
    ids=["DeepSeek-R1 in NVFP4", "DeepSeek-R1", "Kimi-K2.5", "gpt-oss"],
)
def test_experts_at_published_widths(device, comparison, name, width, inner, options):  # noqa: F811
    with torch.device(device):
        weights = random_experts(ENCODINGS[name], 8, width, inner)
    for tokens in (1, 32, 2000):
        comparison.packed_experts(*weights, tokens, 4, **options)
