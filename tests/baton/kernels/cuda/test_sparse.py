"""Sparse attention and hyper-connections, kernel by kernel. tests/gpu runs these too."""

import pytest
import torch

from baton.kernels.cuda import indexer
from baton.kernels.interface import E4M3
from baton.kernels.sparse import KeyChoice
from tests.baton.kernels.cuda.comparisons import assert_close, make_batch
from tests.baton.kernels.cuda.sparse_comparisons import SparseComparison, chosen

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
DTYPES = pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
# The model's type and the cache's. Beside an FP8 cache, index keys are always in bf16.
CACHES = pytest.mark.parametrize(
    "dtypes",
    [(BF16, BF16), (FP16, FP16), (FP32, FP32), (BF16, E4M3), (FP16, E4M3), (FP32, E4M3)],
    ids=str,
)


@DTYPES
@pytest.mark.parametrize("interleaved", [True, False])
def test_rotate(device, dtype, interleaved):
    SparseComparison(device, dtype).rotate(2, 35, 24, interleaved)


@CACHES
@pytest.mark.parametrize("every", [1, 3, 32])
def test_write_keys(device, dtypes, every):
    SparseComparison(device, *dtypes).write_keys(make_batch([(0, 1), (30, 3)], device), 72, every)


@DTYPES
@pytest.mark.parametrize("sizes", [(3, 48, 24), (128, 40, 40)], ids=["overlapping", "long"])
def test_pool_keys(device, dtype, sizes):
    """A first group, which has none before it, an unfinished one, and one that crosses a page."""
    group = sizes[0]
    batch = make_batch([(group - 1, 2), (6 * group - 1, 1)], device)
    SparseComparison(device, dtype).pool_keys(batch, *sizes)


@CACHES
def test_choices_and_ties(device, dtypes):
    """On both sides of the count, and with keys for several programs."""
    batch = make_batch([(600, 1), (19, 2)], device)
    SparseComparison(device, *dtypes).choose_exactly(batch, 3, 24, 20)


@pytest.mark.parametrize("dtypes", [(BF16, BF16), (FP16, BF16), (FP32, FP32)], ids=str)
def test_choices_of_pooled_keys(device, dtypes):
    """The first token sees no key."""
    batch = make_batch([(300, 1), (1, 1)], device)
    SparseComparison(device, *dtypes).choose_within_rounding(batch, 20, 32, 9, every=3)


def test_choices_in_several_tiles_and_blocks(device, monkeypatch):
    """The scratch holds two tokens' scores. The last token is a draft, past the longest context."""
    monkeypatch.setattr(indexer, "SELECT_BLOCK", 32)
    comparison = SparseComparison(device, BF16, longest=80)
    comparison.cuda._scratch = torch.empty(2 * 80 * 4, dtype=torch.uint8, device=device)
    comparison.choose_exactly(make_batch([(36, 1), (79, 2)], device, static=True), 1, 16, 40)


@pytest.mark.parametrize("spoiled", [torch.nan, -torch.nan, torch.inf, -torch.inf], ids=repr)
def test_any_scores_give_a_full_choice_of_the_tokens_own_keys(device, spoiled):
    comparison = SparseComparison(device, FP32)
    batch = make_batch([(30, 2)], device)
    query, weights, keys = comparison.index_inputs(batch, 2, 16, 1, comparison.fp32)
    weights[0, 0], keys.cache[1, ::3] = spoiled, spoiled
    for numbers in chosen(comparison.cuda.choose_keys(query, weights, keys, 12)):
        assert numbers == sorted(set(numbers) & set(range(32)))
        assert len(numbers) == 12


@CACHES
def test_attention_to_one_selection(device, dtypes):
    batch = make_batch([(70, 1), (0, 1)], device)
    SparseComparison(device, *dtypes).attend_keys(batch, 3, 56, 48, [(1, 40)])


@CACHES
def test_attention_to_two_selections_is_split_between_programs(device, dtypes):
    """The second token leaves a selection, and all but one of its programs, without a key."""
    batch = make_batch([(250, 1), (1, 1)], device)
    sources = [(1, 5), (3, 190)]
    SparseComparison(device, *dtypes).attend_keys(batch, 2, 32, 32, sources, sinks=True)


def test_attention_of_many_heads_to_a_list_that_tokens_share(device):
    comparison = SparseComparison(device, BF16)
    keys = comparison.history(make_batch([(8, 2)], device), 32)
    numbers = torch.arange(12, dtype=torch.int32, device=device).expand(2, -1)
    inputs = [(keys, KeyChoice(numbers, numbers.new_tensor([9, 10])))], 0.2, 32, comparison.fp32(40)
    query = comparison.random(2, 40, 32)
    expected = comparison.reference.attend_keys(query.float(), *inputs)
    assert_close(comparison.cuda.attend_keys(query, *inputs), expected, BF16)


def test_a_page_past_32_bits(device):
    """Only the page that is used is ever touched."""
    comparison = SparseComparison(device, FP16, E4M3)
    whole = torch.empty(2**31 + 2**12, dtype=E4M3, device=device)
    comparison.pool = lambda *shape, dtype: whole.as_strided(shape, (2**30, 0, shape[-1], 1))
    comparison.attend_keys(make_batch([(3, 1)], device, first_page=2), 2, 32, 32, [(1, 4)])


@DTYPES
@pytest.mark.parametrize("sizes", [(4, 2100, 3), (3, 40, 1)], ids=str)
def test_streams(device, dtype, sizes):
    SparseComparison(device, dtype).streams(2, *sizes)


def test_a_graph_chooses_and_attends_in_contexts_longer_than_it_was_captured_on(device):
    comparison = SparseComparison(device, BF16)
    cuda, draw = comparison.cuda, comparison.whole_numbers
    batch = make_batch([(200, 1), (90, 1)], device, static=True)
    query, weights, keys = comparison.index_inputs(batch, 2, 16, 1, draw)

    def step(kernels, query):
        choice = kernels.choose_keys(query, weights, keys, 128)
        return choice, kernels.attend_keys(query, [(keys, choice)], 0.1, 16)

    positions = batch.positions.clone()
    batch.positions.zero_()
    step(cuda, query)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        choice, result = step(cuda, query)
    batch.positions.copy_(positions)
    graph.replay()
    expected_choice, expected = step(comparison.reference, query.float())
    assert chosen(choice) == chosen(expected_choice)
    assert_close(result, expected, BF16)
