"""The fused kernels, the sampler and expanded MLA: the CPU's cases, then published sizes."""

import pytest

from tests.baton.kernels.cuda.comparisons import make_batch
from tests.baton.kernels.cuda.fused_comparisons import PUBLISHED_ROUTINGS, sampling_params
from tests.baton.kernels.cuda.test_fused import (  # noqa: F401
    SETTINGS,
    always_expanding,
    comparison,
    test_a_ranks_experts_and_a_shared_one,
    test_a_row_that_is_not_finite_gets_a_token_and_spoils_no_other,
    test_absorbed_mla,
    test_counting_sorts_past_one_block,
    test_expanded_mla,
    test_expanded_mla_keeps_a_nan_to_its_own_row,
    test_expanded_mla_takes_the_heads_that_fit_the_scratch,
    test_gates,
    test_head_norms,
    test_route_weighs_given_experts,
    test_the_sampler_draws_the_references_tokens,
    test_the_sampler_keeps_ties_and_passes_over_barred_tokens,
    test_the_samplers_noise_is_the_references,
    test_ties_and_nans_choose_experts_that_exist_once_each,
)
from tests.gpu.test_kernels import long_batches

# ruff: noqa: F811  The tests name the fixtures that are imported.


@pytest.mark.parametrize("routing", PUBLISHED_ROUTINGS.values(), ids=PUBLISHED_ROUTINGS)
def test_route(comparison, routing):
    comparison.route(32, routing)


@pytest.mark.parametrize("tokens", [1, 1024, 1025])
def test_one_of_deepseek_r1s_ranks(comparison, tokens):
    """Past 1,024 tokens the choices are sorted, not counted."""
    comparison.mix_experts(tokens, 8, first=96, count=32, total=256, width=7168)


def test_head_norms_on_long_rows(comparison, device):
    comparison.normed_attention(long_batches(device), 32, 8, 128, 128)


@pytest.mark.parametrize("heads", [16, 128])
def test_long_chunks_are_expanded(comparison, device, heads):
    """With 128 heads, the second batch takes 64 at a time."""
    chunks = [[(0, 2048)], [(3000, 1), (7, 1), (0, 700), (2500, 1100), (40, 3)]]
    assert comparison.mla([make_batch(rows, device) for rows in chunks], heads) == [2048, 1803]


@pytest.mark.parametrize("vocab_size", [129_280, 151_936])
def test_the_sampler_on_a_published_vocabulary(comparison, vocab_size):
    logits = (4 * comparison.fp32(8 * len(SETTINGS), vocab_size)).bfloat16().float()
    comparison.sample(logits, sampling_params(8 * SETTINGS, vocab_size))
