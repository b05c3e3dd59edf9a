"""The sparse-attention families decode in a graph, top-k included. tests/gpu runs these too.

Only fp32 is compared with `transformers`: in 16 bits a rounded index key may flip a close choice.
"""

import pytest
import torch

from tests.baton.kernels.cuda.engines import SPARSE_FAMILIES, checkpoint, gpu_engine, serve
from tests.support.oracle import assert_exact, random_prompt

# The first prompt has two chunks, and passes the top-k. The second never does.
REQUESTS = [(6, 4), (1, 2)]
SIZES = dict(block_size=2, max_model_len=16, max_num_seqs=2, max_num_batched_tokens=4)
EACH = pytest.mark.parametrize("family", SPARSE_FAMILIES)


@EACH
def test_a_replay_is_exact(device, family):
    with gpu_engine(family, dtype="float32", **SIZES) as engine:
        for pool in engine.pools.tensors.values():
            pool.fill_(torch.nan)
        results = serve(engine, REQUESTS)
        assert engine.decode_steps.total() == engine.decode_steps["graph"] >= 2
    for index, ((length, _), result) in enumerate(zip(REQUESTS, results, strict=True)):
        assert_exact(checkpoint(family), random_prompt(length, index), *result)


@pytest.mark.parametrize("family", ["deepseek_v32", "deepseek_v4"])
def test_bfloat16_with_an_fp8_cache_is_captured(device, family):
    sizes = dict(max_num_seqs=1, max_num_batched_tokens=1)
    with gpu_engine(family, kv_cache_dtype="fp8", **sizes) as engine:
        ((_, logprobs),) = serve(engine, [(1, 2)])
        assert engine.decode_steps["graph"]
    assert all(-20 < logprob <= 0 for logprob in logprobs)
