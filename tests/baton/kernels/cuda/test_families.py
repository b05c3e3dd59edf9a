"""The rest of the families decode in a graph, and are right. Only the simulator can show both at
once: its stand-ins for FlashInfer's modules compute in fp32 too."""

from dataclasses import replace

import pytest
import torch
from flashinfer.jit.utils import filename_safe_dtype_map

from baton.kernels.cuda import attention
from tests.baton.kernels.cuda.engines import MORE_FAMILIES, checkpoint, gpu_engine, serve
from tests.support.oracle import assert_exact, random_prompt

# The first prompt has two chunks. Its window lets go of a page before decode, and one during it.
REQUESTS = [(8, 6), (1, 3)]
SIZES = dict(block_size=4, max_num_seqs=2, max_num_batched_tokens=6)


@pytest.mark.parametrize("family", MORE_FAMILIES)
def test_a_replay_is_exact(device, monkeypatch, family):
    refusal = attention.refusal

    def as_in_bfloat16(shape, dtype, capability):
        return refusal(replace(shape, cache_dtype=torch.bfloat16), torch.bfloat16, capability)

    monkeypatch.setattr(attention, "refusal", as_in_bfloat16)
    monkeypatch.setitem(filename_safe_dtype_map, torch.float32, "f32")
    with gpu_engine(family, dtype="float32", **SIZES) as engine:
        for pool in engine.pools.tensors.values():
            pool.fill_(torch.nan)
        results = serve(engine, REQUESTS)
        assert engine.decode_steps["graph"] >= 5
        assert engine.decode_steps.total() == engine.decode_steps["graph"]
    for index, ((length, _), result) in enumerate(zip(REQUESTS, results, strict=True)):
        assert_exact(checkpoint(family), random_prompt(length, index), *result)


@pytest.mark.parametrize("family", MORE_FAMILIES)
def test_bfloat16_is_captured(device, family):
    with gpu_engine(family, max_num_seqs=1, max_num_batched_tokens=1) as engine:
        ((_, logprobs),) = serve(engine, [(1, 2)])
        assert engine.decode_steps["graph"]
    assert all(-20 < logprob <= 0 for logprob in logprobs)
