"""The FP8 cache, and the TRT-LLM kernel. tests/gpu runs the tests that take any card too."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from flashinfer.mla._batch_mla._backends import trtllm_gen_backend

from baton.kernels.cuda import CudaKernels, fp8_mla, rope, trtllm_mla
from baton.kernels.interface import AttentionShape, LatentShape
from baton.spec_decode.ngram import Drafter
from tests.baton.kernels.cuda.comparisons import Comparison, assert_close, make_batch
from tests.baton.kernels.cuda.engines import assert_same, checkpoint, gpu_engine, serve
from tests.baton.kernels.cuda.simulator import (
    AMPERE,
    BLACKWELL,
    HOPPER,
    triton_launches,
    trtllm_module,
)
from tests.support.fp8_cache import E4M3, every_rounding, rounded, with_scales
from tests.support.mtp import with_mtp

ROWS = [(33, 1), (1, 1), (0, 3), (30, 4)]
LATENT = LatentShape(16, 512, 64, True, 512**-0.5, 32, E4M3, 2**14)


def batches(device, page_size=16):
    """A static size comes back with other lengths, and then with drafts."""
    options = dict(device=device, page_size=page_size)
    return [
        make_batch([(140, 1), (31, 1)], static=True, **options),
        make_batch(ROWS, **options),
        make_batch([(2, 1), (64, 1)], static=True, **options),
        replace(make_batch([(62, 3), (1, 3)], static=True, **options), decodes=2, width=3),
    ]


class CacheComparison(Comparison):
    """Both sides have the cache's own type. Inputs and rotations are such that both round alike."""

    def coarse(self, *shape):
        """FP8 holds these, and their quarter turns, at each scale that is used here."""
        return self.random(*shape).mul_(2).round_().clamp_(-7, 7).div_(2)

    def quarter_turns(self, tokens, dim):
        angles = torch.randint(4, (tokens, dim // 2), device=self.device) * torch.pi / 2
        return torch.stack([angles.cos(), angles.sin()], dim=1).round()

    def history(self, batch, dtype, heads, *shape):
        table, page_size = batch.rows, shape[-2]
        size = int(table.pages.max()) + 1, heads, self.layers, *shape
        pool = torch.full(size, torch.nan, device=self.device)
        for pages, cached in zip(table.pages, table.lengths - np.diff(table.starts), strict=True):
            for first, page in zip(range(0, cached, page_size), pages, strict=False):
                pool[page, :, 1, ..., : cached - first, :].normal_()
        return pool.to(dtype)[:, :, 1]

    def compare(self, kernels, batch, inputs, cache, *options):
        ours, theirs = kernels
        ours.prepare(batch)
        theirs.prepare(batch)
        expected_cache = cache.clone()
        expected = theirs.attend(*(x.float() for x in inputs), expected_cache, batch, *options)
        assert expected.isfinite().all()
        assert_close(ours.attend(*inputs, cache, batch, *options), expected, self.dtype)
        written = ~expected_cache.float().isnan()
        assert torch.equal(cache.float()[written], expected_cache.float()[written])

    def grouped(self, batches, heads, kv_heads, dim, window=None):
        shape = AttentionShape(heads, kv_heads, dim, dim**-0.5, 16, E4M3, window)
        sinks = 3 + self.fp32(heads) if window else None
        kernels = self.cuda.attention(shape), self.reference.attention(shape)
        for batch in batches:
            tokens = len(batch.tokens)
            inputs = self.random(tokens, heads + 2 * kv_heads, dim), self.quarter_turns(tokens, 64)
            cache = self.history(batch, E4M3, kv_heads, 2, 16, dim)
            self.compare(kernels, batch, inputs, cache, sinks, (2.0, 0.25))
        assert self.cuda.capturable

    def latent(self, batches, shape, scale=0.5):
        """Returns the kernel that was chosen."""
        kernels = self.cuda.latent_attention(shape), self.reference.latent_attention(shape)
        scale = scale if shape.cache_dtype == E4M3 else 1.0
        for batch in batches:
            tokens = len(batch.tokens)
            query = self.coarse(shape.heads, tokens, shape.rank).transpose(0, 1)
            inputs = [query, self.coarse(tokens, shape.heads, 64)]
            inputs = [x / max(1, scale) for x in inputs]
            inputs += [self.random(tokens, width) * scale for width in (shape.rank, 64)]
            cache = self.history(batch, shape.cache_dtype, 1, shape.page_size, shape.rank + 64)
            self.compare(kernels, batch, [*inputs, self.quarter_turns(tokens, 64)], cache, scale)
        assert self.cuda.capturable
        return kernels[0]


@pytest.fixture
def few_splits(monkeypatch):
    """The interpreter takes milliseconds for each."""
    monkeypatch.setattr(fp8_mla, "MOST_SPLITS", 3)
    monkeypatch.setattr(fp8_mla, "SPLIT_TOKENS", 40)


def test_writes_round_to_nearest_even_and_saturate(device):
    values = every_rounding().view(-1, 128).to(device)
    batch = make_batch([(0, len(values))], device)
    cache = torch.zeros(2, 1, 2, 16, 128, device=device).to(E4M3)
    rope.append_keys_values(values[:, None].repeat(1, 3, 1), None, cache, batch, (1.0, 4.0))
    for part, scale in zip(cache[1, 0, :, : len(values)], (1.0, 4.0), strict=True):
        torch.testing.assert_close(
            part.float() * scale, rounded(values, scale), rtol=0, atol=0, equal_nan=True
        )


@pytest.mark.parametrize("window", [None, 17])
def test_attention(device, window):
    CacheComparison(device, torch.bfloat16).grouped(batches(device), 6, 2, 128, window)


def test_latent_attention(device):
    CacheComparison(device, torch.bfloat16).latent(batches(device, 32), replace(LATENT, heads=20))


def test_the_triton_kernel(device, few_splits):
    """FlashInfer reads no FP8 latents in fp16, on any card."""
    shape = replace(LATENT, heads=12, rank=128, page_size=5)
    kernel = CacheComparison(device, torch.float16).latent(batches(device, 5), shape)
    assert type(kernel).__name__ == "TritonLatentAttention"


@pytest.mark.parametrize("family", ["llama", "deepseek_v2"])
def test_a_replay_equals_the_static_step(device, tmp_path, family):
    folder = with_scales(checkpoint(family), tmp_path / "scaled")
    options = dict(kv_cache_dtype="fp8", max_num_seqs=1, max_num_batched_tokens=2)
    with gpu_engine(None, False, folder, **options) as engine:
        expected = serve(engine, [(2, 3)])
        engine.warm_up()
        assert_same(serve(engine, [(2, 3)]), expected)
        assert engine.decode_steps["graph"] >= 2


@pytest.mark.parametrize("capability", [BLACKWELL], ids=str)
@pytest.mark.parametrize("cache", ["auto", "fp8"])
def test_the_mtp_layer_replays_as_it_runs(device, monkeypatch, tmp_path, cache):
    """On Blackwell this is the TRT-LLM kernel, with one query token a row and with three."""
    monkeypatch.setattr(Drafter, "expect", lambda _, count: 100 * count)
    source = with_mtp("deepseek_v3", damping=0.015, num_hidden_layers=1)
    options = dict(kv_cache_dtype=cache, block_size=32, speculative="mtp", num_speculative_tokens=2)
    options |= dict(max_num_seqs=1, max_num_batched_tokens=3)
    widths, launch = set(), trtllm_mla.trtllm_batch_decode_with_kv_cache_mla

    def spy(query, **options):
        widths.add(query.shape[1])
        return launch(query, **options)

    monkeypatch.setattr(trtllm_mla, "trtllm_batch_decode_with_kv_cache_mla", spy)
    with gpu_engine(None, False, with_scales(source, tmp_path / "scaled"), **options) as engine:
        expected = serve(engine, [(3, 5)])
        engine.warm_up()
        for pool in engine.pools.tensors.values():
            pool.view(torch.uint8).fill_(0xFF)  # NaN, in both types.
        assert_same(serve(engine, [(3, 5)]), expected)
        assert 0 < engine.decode_steps["graph"] == engine.decode_steps["static"]
    on_blackwell = torch.cuda.get_device_capability(device) in trtllm_mla.TRTLLM_CARDS
    assert widths == ({1, 3} if on_blackwell else set())


@pytest.mark.parametrize("capability", [BLACKWELL], ids=str)
@pytest.mark.parametrize(
    "changes",
    [dict(cache_dtype=torch.bfloat16, heads=80, page_size=64), dict(heads=8, rank=256)],
    ids=["bf16", "fp8"],
)
def test_blackwell_decodes_with_trtllm(device, changes):
    shape = replace(LATENT, **changes)
    comparison = CacheComparison(device, torch.bfloat16)
    kernel = comparison.latent(batches(device, shape.page_size), shape)
    assert isinstance(kernel, trtllm_mla.TrtllmLatentAttention)
    comparison.latent(batches(device, shape.page_size)[:1], shape, scale=4096.0)


@pytest.mark.parametrize("capability", [BLACKWELL], ids=str)
def test_trtllm_would_spread_a_nan_from_past_a_rows_end(device, monkeypatch):
    monkeypatch.setattr(trtllm_mla, "_clear_last_pages", {(2,): lambda *args: None})
    with pytest.raises(AssertionError):
        CacheComparison(device, torch.bfloat16).latent(batches(device, 32)[:1], LATENT)


@pytest.mark.parametrize(
    ("capability", "dtype", "changes", "chosen", "reason"),
    [
        (HOPPER, torch.bfloat16, {}, "Flash", None),
        (HOPPER, torch.bfloat16, dict(rank=256), "Triton", None),
        (AMPERE, torch.bfloat16, {}, "Triton", None),
        ((12, 0), torch.bfloat16, {}, "Triton", None),
        ((10, 3), torch.bfloat16, {}, "Trtllm", None),
        (BLACKWELL, torch.bfloat16, dict(page_size=16), "Triton", "--block-size 32 or 64, not 16"),
        (BLACKWELL, torch.bfloat16, dict(rank=128), "Triton", "no latent of 128"),
        (BLACKWELL, torch.float16, dict(cache_dtype=torch.float16), "Flash", "--dtype bfloat16"),
    ],
)
def test_each_card_gets_a_kernel_that_a_graph_can_hold(
    device, caplog, dtype, changes, chosen, reason
):
    kernels = CudaKernels(device, dtype)
    kernel = kernels.latent_attention(replace(LATENT, **changes))
    assert type(kernel).__name__ == f"{chosen}LatentAttention"
    assert kernels.capturable
    assert [reason in line for line in caplog.messages] == ([True] if reason else [])


@pytest.mark.parametrize("capability", [BLACKWELL], ids=str)
def test_a_host_that_cannot_fetch_trtllm_serves_without_it(device, monkeypatch, caplog):
    def absent():
        raise RuntimeError("Artifact not found locally\nand so on")

    monkeypatch.setattr(trtllm_gen_backend, "get_trtllm_gen_fmha_module", absent)
    shape = replace(LATENT, cache_dtype=torch.bfloat16)
    CacheComparison(device, torch.bfloat16).latent(batches(device, 32)[:1], shape)
    (line,) = caplog.messages
    assert line.endswith("it didn't load: Artifact not found locally.")


@pytest.mark.filterwarnings("ignore:TRITON_DEFAULT_FP_FUSION")
@pytest.mark.parametrize("capability", [(8, 6), BLACKWELL], ids=str)
def test_the_triton_kernels_compile(device, monkeypatch, capability):
    """The first card has no FP8 type, and the least shared memory."""
    monkeypatch.setattr(trtllm_module, "launch", lambda kernel: None)
    compiled = triton_launches.compile_only(monkeypatch, capability)
    comparison = CacheComparison(device, torch.bfloat16)
    kernel = comparison.cuda.latent_attention(LATENT)
    cache = torch.zeros(9, 1, 32, 576, dtype=E4M3)
    for batch in batches(device, 32)[:2]:
        sizes = (16, 512), (16, 64), (512,), (64,)
        inputs = [comparison.random(len(batch.tokens), *size) for size in sizes]
        kernel.prepare(batch)
        kernel.attend(*inputs, comparison.quarter_turns(len(batch.tokens), 64), cache, batch, 0.5)
    expected = {"_append_latents", "_attend_to_fp8_latents"}
    expected |= {"_clear_last_pages"} if capability == BLACKWELL else set()
    assert {one.name for one in compiled if one.asm["cubin"]} == expected
    most = 99 if capability == (8, 6) else 227
    assert max(one.metadata.shared for one in compiled) <= most * 1024
