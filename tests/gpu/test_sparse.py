"""Sparse attention: the kernels at published sizes, and the four families.

A 16-bit run is compared only with one that has the same kernels and steps, and so the same choices.
"""

import pytest
import torch

from baton.kernels.interface import E4M3
from baton.spec_decode.ngram import Drafter
from tests.baton.kernels.cuda import test_models as simulated
from tests.baton.kernels.cuda.comparisons import make_batch
from tests.baton.kernels.cuda.engines import assert_same, gpu_engine, serve
from tests.baton.kernels.cuda.sparse_comparisons import (
    PUBLISHED_ATTENTION,
    PUBLISHED_INDEXERS,
    PUBLISHED_POOLS,
    SparseComparison,
)
from tests.baton.kernels.cuda.test_sparse_families import (  # noqa: F401
    EACH,
    test_a_replay_is_exact,
    test_bfloat16_with_an_fp8_cache_is_captured,
)
from tests.gpu import test_engine, test_handoff, test_models
from tests.gpu.test_handoff import prefill_process  # noqa: F401
from tests.support.sparse_mtp import with_sparse_mtp


def long_batches(device):
    """Rows on both sides of the top-k, more rows than the scratch has scores for, and prompts."""
    return [
        make_batch([(40_000, 1), (2047, 1), (2048, 1), (0, 1)], device, static=True),
        make_batch([(1900 + 3 * row, 1) for row in range(128)], device, static=True),
        make_batch([(9000, 1), (0, 40), (1950, 150)], device),
    ]


@pytest.mark.parametrize("name", PUBLISHED_INDEXERS)
def test_choices_at_published_sizes(device, name):
    comparison = SparseComparison(device, torch.bfloat16)
    for batch in long_batches(device):
        comparison.choose_exactly(batch, *PUBLISHED_INDEXERS[name])
        comparison.choose_within_rounding(batch, *PUBLISHED_INDEXERS[name])


@pytest.mark.parametrize("cache_dtype", [torch.bfloat16, E4M3], ids=str)
@pytest.mark.parametrize("name", PUBLISHED_ATTENTION)
def test_attention_at_published_sizes(device, name, cache_dtype):
    comparison = SparseComparison(device, torch.bfloat16, cache_dtype)
    for batch in long_batches(device):
        comparison.attend_keys(batch, *PUBLISHED_ATTENTION[name], sinks="V4" in name)


def test_keys_and_streams_at_published_sizes(device):
    comparison = SparseComparison(device, torch.bfloat16)
    batch = make_batch([(1023, 1), (0, 300)], device)
    for group, width, dim in PUBLISHED_POOLS:
        comparison.pool_keys(batch, group, width, dim)
        comparison.write_keys(batch, dim, group)
    for interleaved in (True, False):
        comparison.rotate(300, 128, 64, interleaved)
    for hidden in (4096, 7168):
        comparison.streams(300, 4, hidden, 20)


@EACH
def test_a_checkpoint_made_on_this_host_serves(family):
    test_models.test_a_checkpoint_made_on_this_host_serves(family)


@EACH
def test_a_replay_equals_the_static_step(device, family):
    simulated.test_a_replay_equals_the_static_step(device, family)


@EACH
def test_split_serving_equals_unsplit(device, prefill_process, family):  # noqa: F811
    test_handoff.test_split_serving_equals_unsplit(device, prefill_process, family)


@EACH
def test_a_decode_step_never_waits_for_the_gpu(device, family):
    test_engine.test_a_decode_step_never_waits_for_the_gpu(device, family)


def test_graphs_equal_the_static_step_in_every_bucket(device, monkeypatch):
    test_engine.test_graphs_equal_the_static_step_in_every_bucket(
        device, "deepseek_v4", monkeypatch
    )


@EACH
def test_pieces_equal_the_uncaptured_step_in_every_bucket(device, family, monkeypatch):
    test_engine.test_pieces_equal_the_uncaptured_step_in_every_bucket(device, family, monkeypatch)


def test_a_captured_verify_step_keeps_only_the_accepted_tokens(device):
    simulated.test_a_captured_verify_step_keeps_only_the_accepted_tokens(device, "deepseek_v4")


@EACH
def test_the_mtp_layer_replays_as_it_runs(device, monkeypatch, family):
    monkeypatch.setattr(Drafter, "expect", lambda _, count: 100 * count)
    folder, requests = with_sparse_mtp(family), [(19, 9), (3, 6)]
    with gpu_engine(None, False, folder, speculative="mtp", max_num_seqs=2) as engine:
        expected = serve(engine, requests)
        engine.warm_up()
        assert_same(serve(engine, requests), expected)
        assert 0 < engine.decode_steps["graph"] == engine.decode_steps["static"]
