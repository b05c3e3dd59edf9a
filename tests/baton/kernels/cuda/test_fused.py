"""The fused kernels, the sampler and expanded MLA. tests/gpu runs these too."""

import pytest
import torch
import triton
import triton.language as tl

from baton.kernels.cuda import experts, mla, sampling
from baton.kernels.fused import Routing
from baton.kernels.interface import LatentShape
from baton.kernels.reference import sampling as reference_sampling
from tests.baton.kernels.cuda.comparisons import PAGE, make_batch
from tests.baton.kernels.cuda.fused_comparisons import (
    PUBLISHED_ROUTINGS,
    FusedComparison,
    sampling_params,
)

ROWS = [(PAGE, 1), (3, 1), (0, 3), (PAGE + 13, 5), (2, 1)]
SETTINGS = [
    (0, None, 1), (1, None, 1), (0.7, 20, 1), (1.5, None, 0.6), (2, 40, 0.5), (5, 1, 1),
    (50, None, 1e-30), (1e-6, None, 0.9), (9, 250, 0.2),
]  # fmt: skip


@pytest.fixture
def comparison(device):
    return FusedComparison(device, torch.bfloat16)


@pytest.fixture
def always_expanding(monkeypatch):
    monkeypatch.setattr(mla, "FEWEST_TOKENS", 1)
    monkeypatch.setattr(mla.ExpandedAttention, "_pays", lambda *args: True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_gates(device, dtype):
    comparison = FusedComparison(device, dtype)
    comparison.gates(2, 3, 100)
    comparison.softplus(5, 300)


@pytest.mark.parametrize("routing", PUBLISHED_ROUTINGS.values(), ids=PUBLISHED_ROUTINGS)
def test_route(comparison, routing):
    comparison.route(2, routing)


def test_route_weighs_given_experts(comparison):
    comparison.route(2, PUBLISHED_ROUTINGS["DeepSeek-V4"], fixed=True)


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
def test_ties_and_nans_choose_experts_that_exist_once_each(comparison, scoring):
    routing = Routing(
        scoring=scoring, experts=9, per_token=5, groups=3, kept_groups=2, normalize=True
    )
    logits = comparison.fp32(4, 9)
    logits[0], logits[1], logits[2], logits[3, 4] = 0, -torch.inf, torch.nan, torch.nan
    correction = None if scoring == "softmax" else torch.zeros_like(logits[0])
    chosen, weights = comparison.cuda.route(logits, routing, correction, None)
    for picks in chosen.tolist():
        assert len(set(picks) & set(range(9))) == 5
        assert len({pick // 3 for pick in picks}) == 2
    assert weights[2:].isnan().all()


@pytest.mark.parametrize("most_counted", [0, experts.MOST_COUNTED], ids=["sorted", "counted"])
def test_a_ranks_experts_and_a_shared_one(comparison, monkeypatch, most_counted):
    monkeypatch.setattr(experts, "MOST_COUNTED", most_counted)
    comparison.mix_experts(5, 3, first=2, count=5, total=9)


def test_counting_sorts_past_one_block(comparison):
    chosen = comparison.fp32(4, 90).topk(40).indices
    x = comparison.random(4, 150)
    rows = experts.sort_by_expert(x, chosen, 10, 70)
    own = (chosen - 10).masked_fill((chosen < 10) | (chosen >= 80), 70).flatten()
    ids, order = own.sort(stable=True)
    assert torch.equal(rows.expert_ids, ids)
    assert torch.equal(rows.places.flatten(), order.argsort())
    assert rows.ends.tolist() == own.bincount().cumsum(0)[:70].tolist()
    assert torch.equal(rows.inputs[: rows.ends[-1]], x[order[: rows.ends[-1]] // 40])


@pytest.mark.parametrize(("rope_dim", "keys_as_values"), [(48, False), (128, True)])
def test_head_norms(comparison, device, rope_dim, keys_as_values):
    comparison.normed_attention([make_batch(ROWS[:3], device)], 6, 2, 128, rope_dim, keys_as_values)


def test_absorbed_mla(comparison, device):
    batches = [make_batch(ROWS[:3], device), make_batch(ROWS[:2], device, static=True)]
    assert comparison.mla(batches, heads=3) == [0, 0]


@pytest.mark.parametrize("options", [{}, dict(rotary=False, fp8_scale=0.5)], ids=str)
def test_expanded_mla(comparison, device, always_expanding, options):
    batches = [make_batch(rows, device) for rows in (ROWS, ROWS[:1], ROWS[2:3])]
    assert comparison.mla(batches, heads=3, **options) == [9, 0, 3]


def test_expanded_mla_keeps_a_nan_to_its_own_row(comparison, device, always_expanding):
    batch = make_batch([(0, 2), (1, 2), (0, 1)], device)
    assert comparison.mla_with_a_nan(batch, token=2) == [False, False, True, True, False]


def test_expanded_mla_takes_the_heads_that_fit_the_scratch(comparison, device, always_expanding):
    """40 tokens leave room for three heads, of which it takes two. 62 leave room for one."""
    batches = [make_batch([(cached, 2)], device) for cached in (38, 60)]
    assert comparison.mla(batches, heads=4, room=40 * (512 + 3 * 320)) == [2, 2]


@pytest.mark.parametrize(
    ("heads", "rows", "expanded"),
    [
        (16, [(9, 1), (0, 2048)], True),
        (16, [(0, 100)], False),  # Too few tokens.
        (16, [(8000, 2048)], True),
        (16, [(8000, 256)], False),  # Too few tiles.
        (128, [(1000, 256)], True),
        (128, [(400, 30)] * 9, False),  # Expanding the contexts would cost more.
        (128, [(150_000, 8192)], True),
        (128, [(170_000, 8192)], False),  # Not one head's keys fit.
    ],
)
def test_mla_expands_where_that_is_less_work(comparison, device, heads, rows, expanded):
    shape = LatentShape(heads, 512, 64, True, 0.1, PAGE, torch.bfloat16, 2**20)
    kernel = mla.ExpandedAttention(shape, torch.bfloat16, comparison.cuda._scratch)
    assert kernel.plan(make_batch(rows, device)) == expanded


def test_the_sampler_draws_the_references_tokens(comparison, monkeypatch):
    monkeypatch.setattr(sampling, "BLOCK", 256)
    logits = 3 * comparison.fp32(len(SETTINGS), 300)
    tokens = comparison.sample(logits, sampling_params(SETTINGS, 300))
    assert (tokens != logits.argmax(-1)).sum() >= 3


def test_the_sampler_keeps_ties_and_passes_over_barred_tokens(comparison):
    settings = [(0, None, 1), *[(3, 2, 1), (3, None, 0.05), (3, 90, 0.9)] * 2]
    logits = comparison.fp32(len(settings), 100).round().clamp(max=1) - 1
    logits[:, ::2] = -torch.inf
    tokens = comparison.sample(logits, sampling_params(settings, 100))
    assert (tokens % 2).all()
    assert len(set(tokens.tolist())) > 3


def test_a_row_that_is_not_finite_gets_a_token_and_spoils_no_other(comparison):
    logits = comparison.fp32(4, 100)
    params = sampling_params([(1, 30, 0.9)] * 4, 100)
    expected = comparison.reference.sample(logits, params)
    logits[0], logits[1, 7], logits[2, 9] = -torch.inf, torch.inf, torch.nan
    tokens = comparison.cuda.sample(logits, params)
    assert tokens.tolist() == [0, 7, 9, expected[3]]


@triton.jit
def _noise(out, first_key, second_key, COUNT: tl.constexpr):
    token = tl.program_id(0) * COUNT + tl.arange(0, COUNT)
    keys = tl.load(first_key).to(tl.uint32), tl.load(second_key).to(tl.uint32)
    tl.store(out + token, sampling.gumbel_noise(token, *keys))


def test_the_samplers_noise_is_the_references(device):
    """Most of all the largest, which comes from the uniforms nearest to 0."""
    keys = torch.tensor([[2**32 - 5, 12345]], device=device)
    noise = torch.empty(2**16, device=device)
    _noise[(8,)](noise, *keys[0], 2**13)
    expected = reference_sampling.gumbel_noise(keys, len(noise))[0]
    torch.testing.assert_close(noise, expected, rtol=0, atol=4e-6)
