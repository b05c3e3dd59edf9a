"""The rest of the families decode in a graph, and are right. Only the simulator can show both at
once: its stand-ins for FlashInfer's modules compute in fp32 too."""

from dataclasses import replace

import pytest
import torch
from flashinfer import prefill
from flashinfer.mla._batch_mla._backends import _fa_common, fa3_backend

from baton.kernels.cuda import attention, mla
from tests.baton.kernels.cuda.engines import MORE_FAMILIES, checkpoint, gpu_engine, serve
from tests.support.oracle import assert_exact, random_prompt

# The first prompt has two chunks. Its window lets go of a page before decode, and one during it.
REQUESTS = [(6, 4), (2, 3)]
SIZES = dict(block_size=2, max_model_len=16, max_num_seqs=2, max_num_batched_tokens=4)


@pytest.fixture
def flashinfer_in_fp32(device, monkeypatch):
    refusal = attention.refusal

    def as_in_bfloat16(shape, dtype, capability):
        return refusal(replace(shape, cache_dtype=torch.bfloat16), torch.bfloat16, capability)

    monkeypatch.setattr(attention, "refusal", as_in_bfloat16)
    monkeypatch.setattr(prefill, "get_batch_prefill_uri", lambda *options: "fp32")
    for module in (_fa_common, fa3_backend):
        monkeypatch.setattr(module, "_validate_generated_fa_plan", lambda **options: None)


@pytest.mark.parametrize("family", MORE_FAMILIES)
@pytest.mark.sampled("minimax_m2|qwen3_5_moe|gpt_oss|gemma4")
def test_a_replay_is_exact(flashinfer_in_fp32, family):
    with gpu_engine(family, dtype="float32", **SIZES) as engine:
        for pool in engine.pools.tensors.values():
            pool.fill_(torch.nan)
        results = serve(engine, REQUESTS)
        assert engine.decode_steps["graph"] >= 3
        assert engine.decode_steps.total() == engine.decode_steps["graph"]
    for index, ((length, _), result) in enumerate(zip(REQUESTS, results, strict=True)):
        assert_exact(checkpoint(family), random_prompt(length, index), *result)


def test_expanded_mla_is_exact(flashinfer_in_fp32, monkeypatch):
    """Each prompt takes several chunks, so some have a cached context."""
    expanded = []
    monkeypatch.setattr(mla, "FEWEST_TOKENS", 1)
    monkeypatch.setattr(
        mla.ExpandedAttention, "_pays", lambda _, new, lengths: not expanded.extend(lengths - new)
    )
    requests = [(7, 3), (5, 1)]
    with gpu_engine("deepseek_v2", warm=False, dtype="float32", **SIZES) as engine:
        results = serve(engine, requests)
    assert any(expanded)
    for index, ((length, _), result) in enumerate(zip(requests, results, strict=True)):
        assert_exact(checkpoint("deepseek_v2"), random_prompt(length, index), *result)


@pytest.mark.parametrize("family", MORE_FAMILIES)
def test_bfloat16_is_captured(device, family):
    with gpu_engine(family, max_num_seqs=1, max_num_batched_tokens=1) as engine:
        ((_, logprobs),) = serve(engine, [(1, 2)])
        assert engine.decode_steps["graph"]
    assert all(-20 < logprob <= 0 for logprob in logprobs)
