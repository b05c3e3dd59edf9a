"""Triton's numerics, and our calls through FlashInfer's wrappers. tests/gpu runs these too."""

from dataclasses import replace
from typing import get_args

import pytest
import torch

from baton.kernels.cuda import attention
from baton.kernels.interface import Activation, Matrix
from tests.baton.kernels.cuda.comparisons import PAGE, Comparison, assert_close, make_batch

EVERY_DTYPE = pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str
)
DECODES = [(1, 1), (PAGE - 1, 1), (PAGE, 1), (2 * PAGE + 3, 1)]
PREFILLS = [(0, PAGE + 1), (PAGE - 2, 2), (0, 1), (5, 1), (0, 2)]


def batches(device):
    """A static size comes back with other lengths, after its neighbours have planned."""
    return [
        make_batch(DECODES, device, static=True),
        make_batch(DECODES + PREFILLS, device),
        make_batch(DECODES[:1], device, static=True),
        make_batch(PREFILLS[:2], device),
        make_batch(DECODES, device),
        make_batch([(3 * PAGE, 1), *DECODES[:3]], device, static=True),
    ]


@EVERY_DTYPE
def test_norms(device, dtype):
    Comparison(device, dtype).norms(tokens=3, width=200)


@EVERY_DTYPE
@pytest.mark.parametrize(
    ("tokens", "width", "inner", "activation"),
    [(1, 128, 64, "swiglu"), (70, 72, 40, "relu2"), (18, 100, 36, "swiglu")],
)
def test_experts(device, dtype, tokens, width, inner, activation):
    Comparison(device, dtype).experts(tokens, 6, 2, width, inner, activation)


@EVERY_DTYPE
@pytest.mark.parametrize("activation", get_args(Activation))
def test_activations_and_expert_biases(device, dtype, activation):
    comparison = Comparison(device, dtype)
    comparison.activate(5, 600, activation)
    comparison.experts(3, 4, 2, 64, 40, activation, biased=True)
    for x in comparison.random(2, 1, 2).index_fill(2, torch.tensor(0, device=device), torch.nan):
        assert comparison.cuda.activate(x, activation).isnan().any()


@pytest.mark.parametrize(
    "options",
    [dict(window=1), dict(window=PAGE + 1, sinks=True), dict(sinks=True, rope_dim=48)],
    ids=str,
)
def test_windows_sinks_and_partial_rope(device, options):
    comparison = Comparison(device, torch.bfloat16)
    static, mixed, *_, again = batches(device)
    drafts = replace(make_batch([(2, 3), (40, 3)], device, static=True), decodes=2, width=3)
    comparison.attention([static, mixed, drafts, again], 6, 2, 128, **options)
    assert comparison.cuda.capturable


@pytest.mark.parametrize(("heads", "kv_heads", "rotary"), [(9, 3, True), (4, 1, False)])
def test_attention(device, heads, kv_heads, rotary):
    comparison = Comparison(device, torch.bfloat16)
    comparison.attention(batches(device), heads, kv_heads, 128, rotary)
    assert comparison.cuda.capturable


@pytest.mark.parametrize(
    ("heads", "options"), [(16, {}), (128, {"interleaved": False}), (20, {"rotary": False})]
)
def test_latent_attention(device, heads, options):
    comparison = Comparison(device, torch.bfloat16)
    # With 20 heads unpadded, a tile of the last batch would end inside the token at position 64.
    comparison.latent_attention(
        [*batches(device), make_batch([(58, 10)], device)], heads, **options
    )
    assert comparison.cuda.capturable


def test_attention_in_several_plans(device, monkeypatch):
    """Plans end between decode rows, inside a prompt, and where a prompt does."""
    monkeypatch.setattr(attention, "MAX_PLAN_TOKENS", 3)
    comparison = Comparison(device, torch.bfloat16)
    batch = make_batch([*DECODES, (PAGE - 4, 8), (0, 1), (0, 2), (5, 3)], device)
    comparison.attention([batch], 4, 2, 128)
    comparison.attention([batch], 4, 2, 128, window=5, sinks=True)
    comparison.latent_attention([batch], 16)


@EVERY_DTYPE
@pytest.mark.parametrize(("taps", "bias"), [(4, True), (3, False)])
def test_causal_conv(device, dtype, taps, bias):
    comparison = Comparison(device, dtype)
    for rows in (DECODES + PREFILLS, PREFILLS[:2], DECODES[:1]):
        comparison.causal_conv(make_batch(rows, device), 300, taps, bias)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_mamba_scan(device, dtype):
    comparison = Comparison(device, dtype)
    for rows in ([*DECODES[:2], (0, 70), (9, 3)], [(0, 1)]):
        comparison.mamba_scan(make_batch(rows, device), 4, 2, 64, 128)
    comparison.mamba_scan(make_batch(DECODES[:2], device), 3, 1, 80, 48)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_delta_scan(device, dtype):
    """fla has other kernels for 16 bits than for 32."""
    comparison = Comparison(device, dtype)
    comparison.delta_scan(make_batch([*DECODES[:2], (0, 66), (9, 3), (0, 1)], device), 2, 128)
    comparison.delta_scan(make_batch(DECODES[:2], device), 3, 48)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_gated_delta_scan(device, dtype):
    comparison = Comparison(device, dtype)
    comparison.gated_delta_scan(make_batch([DECODES[0], (0, 66), (9, 3)], device), 1, 2, 128)
    comparison.gated_delta_scan(make_batch([(0, 1)], device), 2, 4, 32)
    drafts = replace(make_batch([(5, 3), (9, 3)], device, static=True), decodes=2, width=3)
    for kept in (0, 3):
        batch = replace(drafts, kept=torch.full((2,), kept, device=device))
        comparison.gated_delta_scan(batch, 2, 4, 24)


def test_delta_steps_go_on_from_a_prefill(device):
    """The state is square, so only its values show whether the two kernels agree on its axes."""
    comparison = Comparison(device, torch.bfloat16)
    inputs = comparison.delta_inputs(8, 2, 128)
    ours, theirs = (comparison.pool(2, 2, 128, 128, dtype=torch.float32) for _ in range(2))
    expected = comparison.reference.delta_scan(*inputs, theirs, make_batch([(0, 8)], device))
    for done, new in [(0, 4), (4, 1), (5, 2), (7, 1)]:
        *chunk, wanted = (one[done : done + new] for one in (*inputs, expected))
        result = comparison.cuda.delta_scan(*chunk, ours, make_batch([(done, new)], device))
        assert_close(result, wanted.float(), torch.bfloat16)
    assert_close(ours, theirs, torch.bfloat16)


@EVERY_DTYPE
def test_another_ranks_experts_are_passed_over(device, dtype):
    comparison = Comparison(device, dtype)
    up, down = (Matrix(comparison.fp32(3, 64, 64).to(dtype) / 8, 64, 64) for _ in range(2))
    chosen = torch.tensor([[0, 3], [3, 3], [2, 1]], device=device)
    weights = comparison.fp32(3, 2).masked_fill(chosen == 3, 0)
    comparison.check("experts", comparison.random(3, 64), up, down, "relu2", chosen, weights)
    biases = tuple(comparison.pool(2, 3, 64, dtype=torch.float32).normal_())
    comparison.check(
        "experts", comparison.random(3, 64), up, down, "relu2", chosen, weights, biases
    )
