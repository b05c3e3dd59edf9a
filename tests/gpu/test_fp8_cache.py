"""The FP8 cache, and on Blackwell the TRT-LLM kernel: the CPU's cases, then long rows."""

from dataclasses import replace

import pytest
import torch

from tests.baton.kernels.cuda import test_fp8_cache as simulated
from tests.baton.kernels.cuda.comparisons import PUBLISHED_LATENT_HEADS, make_batch
from tests.baton.kernels.cuda.test_fp8_cache import (  # noqa: F401
    E4M3,
    LATENT,
    CacheComparison,
    few_splits,
    test_a_replay_equals_the_static_step,
    test_attention,
    test_latent_attention,
    test_the_triton_kernel,
    test_writes_round_to_nearest_even_and_saturate,
)
from tests.gpu.test_kernels import long_batches


@pytest.mark.parametrize("cache", ["auto", "fp8"])
def test_the_mtp_layer_replays_as_it_runs(device, monkeypatch, tmp_path, cache):
    simulated.test_the_mtp_layer_replays_as_it_runs(device, monkeypatch, tmp_path, cache)


def test_attention_on_long_rows(device):
    CacheComparison(device, torch.bfloat16).grouped(long_batches(device), 32, 8, 128)


@pytest.mark.parametrize("heads", PUBLISHED_LATENT_HEADS)
@pytest.mark.parametrize(
    ("dtype", "cache_dtype"),
    [(torch.bfloat16, torch.bfloat16), (torch.bfloat16, E4M3), (torch.float16, E4M3)],
    ids=["bf16", "fp8", "fp8 on Triton"],
)
def test_latent_attention_on_long_rows(device, dtype, cache_dtype, heads, record_property):
    drafts = make_batch([(5000, 4), (61, 4)], device, static=True, page_size=32)
    batches = [*long_batches(device, 32), replace(drafts, decodes=2, width=4)]
    shape = replace(LATENT, heads=heads, cache_dtype=cache_dtype)
    record_property("kernel", type(CacheComparison(device, dtype).latent(batches, shape)).__name__)
