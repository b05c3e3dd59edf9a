"""Which kernels serve which GPU, dtype and shape."""

from dataclasses import replace

import pytest
import torch

from baton.errors import SetupError
from baton.kernels.cuda import CudaKernels, attention
from baton.kernels.interface import AttentionShape, LatentShape
from baton.kernels.reference import attention as gather
from tests.baton.kernels.cuda.comparisons import (
    PAGE,
    PUBLISHED_HEADS,
    PUBLISHED_LATENT_HEADS,
    PUBLISHED_VARIANTS,
    Comparison,
    assert_close,
    make_batch,
)
from tests.baton.kernels.cuda.simulator import AMPERE, BLACKWELL, flashinfer_modules
from tests.gpu.harness import prebuild

ROWS = [(PAGE, 1), (3, 5)]
SHAPE = AttentionShape(4, 2, 64, 0.1, PAGE, torch.bfloat16)


@pytest.mark.parametrize("capability", [AMPERE, BLACKWELL, (12, 0)], ids=str)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_other_gpus_use_flashinfer(device, dtype):
    comparison = Comparison(device, dtype)
    batches = [make_batch(ROWS, device), make_batch(ROWS[:1], device, static=True)]
    comparison.attention(batches, 4, 2, 64)
    comparison.latent_attention(batches, 8, rank=256)
    assert comparison.cuda.capturable


def test_published_shapes_use_flashinfer_and_the_kit_has_their_modules(device, monkeypatch):
    built = set()
    monkeypatch.setattr(
        flashinfer_modules.PagedModule, "build_and_load", lambda m: built.add(m.variant) or m
    )
    comparison = Comparison(device, torch.bfloat16)
    batches = [make_batch(ROWS, device), make_batch(ROWS[:1], device, static=True)]
    for heads, kv_heads in PUBLISHED_HEADS:
        comparison.attention(batches, heads, kv_heads, 128)
    for sizes, options in PUBLISHED_VARIANTS.values():
        comparison.attention(batches, *sizes, **options)
    for heads in PUBLISHED_LATENT_HEADS:
        comparison.latent_attention(batches, heads)
    assert comparison.cuda.capturable
    assert built == set(prebuild.PAGED)


def test_shapes_of_attention_share_their_scratch(device):
    kernels = CudaKernels(device, torch.bfloat16)
    full, window = (kernels.attention(replace(SHAPE, window=size)) for size in (None, 8))
    assert full._scratch is window._scratch


@pytest.mark.parametrize(
    ("capability", "dtype", "kind", "sizes", "reason"),
    [
        (AMPERE, torch.bfloat16, "attention", (4, 2, 80), "head size of 80"),
        (AMPERE, torch.float32, "attention", (4, 2, 64), "torch.float32 queries"),
        (AMPERE, torch.bfloat16, "latent_attention", (4, 192), "latent of 192 + 64"),
        ((7, 5), torch.float16, "attention", (4, 2, 64), "Ampere"),
    ],
)
def test_a_refused_shape_falls_back_with_one_line(device, caplog, dtype, kind, sizes, reason):
    comparison = Comparison(device, dtype)
    getattr(comparison, kind)([make_batch(ROWS, device)] * 2, *sizes)
    (line,) = caplog.messages
    assert reason in line
    assert not comparison.cuda.capturable


def test_the_fall_back_gathers_a_bounded_number_of_tokens(device, monkeypatch):
    comparison = Comparison(device, torch.float32)
    batch = make_batch([(length - 1, 1) for length in (70, 9, 20, 3, 30, 32, 2)], device)
    qkv = comparison.random(7, 8, 64)
    cache = comparison.fp32(36, 2, 2, PAGE, 64)
    kernel = comparison.cuda.attention(SHAPE)
    gathered = []
    attend = gather._Group.attend
    kernel.prepare(batch)
    expected = kernel.attend(qkv, None, cache, batch)

    def spy(group, query, key, *args):
        gathered.append(key.shape[:2])
        return attend(group, query, key, *args)

    monkeypatch.setattr(gather._Group, "attend", spy)
    monkeypatch.setattr(gather, "MAX_GATHERED_TOKENS", 64)
    kernel.prepare(batch)
    assert_close(kernel.attend(qkv, None, cache, batch), expected, torch.float32)
    assert gathered == [(1, 70), (3, 20), (2, 32), (1, 2)]


def test_the_fall_back_takes_a_long_prompts_queries_in_chunks(device, monkeypatch):
    comparison = Comparison(device, torch.float32)
    batch = make_batch([(3, 1), (20, 11)], device)
    qkv = comparison.random(12, 8, 64)
    cache = comparison.fp32(6, 2, 2, PAGE, 64)
    kernel = comparison.cuda.attention(SHAPE)
    results = []
    for cells in (gather.MAX_MASK_CELLS, 4 * 31):
        monkeypatch.setattr(gather, "MAX_MASK_CELLS", cells)
        kernel.prepare(batch)
        results.append(kernel.attend(qkv, None, cache, batch))
    assert [group.mask.shape[2] for group in kernel._groups] == [1, 4, 4, 3]
    assert_close(*results, torch.float32)


def test_a_step_may_be_larger_than_an_mla_plan(device, monkeypatch):
    shape = LatentShape(128, 512, 64, True, 0.1, PAGE, torch.bfloat16, 2**20)
    kernel = CudaKernels(device, torch.bfloat16).latent_attention(shape)
    batch = make_batch([(5, 1), (900_000, 40), (0, 33_000)], device)
    kernel.prepare(batch)
    monkeypatch.setattr(attention, "MAX_PLAN_TOKENS", 16_385)
    with pytest.raises(Exception, match="native capacity is 16384"):
        kernel.prepare(batch)


def test_flashinfer_rejects_a_wrong_plan(device):
    kernel = CudaKernels(device, torch.bfloat16).attention(SHAPE)
    kernel.prepare(make_batch(ROWS[:1], device))
    batch = make_batch(ROWS, device)
    cache = torch.zeros(5, 2, 2, PAGE, 64).bfloat16()
    with pytest.raises(ValueError, match="dtype"):
        kernel.attend(torch.zeros(6, 8, 64).half(), None, cache, batch)


def test_a_misaligned_cache_is_refused(device):
    kernel = CudaKernels(device, torch.bfloat16).attention(SHAPE)
    cache = torch.zeros(5, 2, 2, PAGE, 65).bfloat16()[..., 1:]
    with pytest.raises(ValueError, match="aligned"):
        kernel.attend(torch.zeros(6, 8, 64).bfloat16(), None, cache, make_batch(ROWS, device))


def test_a_failed_build_is_one_line(device, monkeypatch):
    def build(module):
        raise RuntimeError("Could not find nvcc\nand so on")

    monkeypatch.setattr(flashinfer_modules.PagedModule, "build_and_load", build)
    with pytest.raises(SetupError, match=r"\AFlashInfer .*Could not find nvcc\Z"):
        CudaKernels(device, torch.bfloat16).attention(SHAPE)
