"""The CPU's attention kernels on an FP8 cache, against the reference."""

import pytest
import torch
from torch.testing import assert_close

from baton.kernels.cpu import CpuKernels
from baton.kernels.interface import AttentionShape, LatentShape
from tests.baton.kernels.test_cpu import (
    CLOSE,
    REFERENCE,
    ROWS,
    attend,
    make_batch,
    make_cache,
    make_rotation,
    strided,
)
from tests.support.fp8_cache import E4M3, every_rounding, rounded

EQUAL = dict(rtol=0, atol=0, equal_nan=True)


@pytest.fixture
def cpu():
    torch.manual_seed(0)
    return CpuKernels(1)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "window"), [(9, 3, 64, None), (4, 4, 22, None), (16, 1, 128, 40)]
)
def test_attention(cpu, heads, kv_heads, dim, window):
    shape = AttentionShape(heads, kv_heads, dim, dim**-0.5, 16, E4M3, window)
    batch, real = make_batch(ROWS)
    cache = make_cache(ROWS, batch, kv_heads, (2, 16, dim), torch.float32).to(E4M3)
    qkv = strided(len(real), heads + 2 * kv_heads, dim)
    qkv[~real] = torch.nan
    inputs = qkv, make_rotation(len(real), 16)
    options = dict(sinks=torch.randn(heads) if window else None, cache_scales=(2.0, 0.25))
    expected_cache = cache.clone()
    expected = attend(REFERENCE.attention(shape), batch, *inputs, expected_cache, **options)
    result = attend(cpu.attention(shape), batch, *inputs, cache, **options)
    assert_close(result[real], expected[real], **CLOSE)
    assert_close(cache.float(), expected_cache.float(), **EQUAL)


@pytest.mark.parametrize("heads", [2, 16])
def test_latent_attention(cpu, heads):
    shape = LatentShape(heads, 128, 64, True, 0.1, 16, E4M3, 512)
    batch, real = make_batch(ROWS)
    cache = make_cache(ROWS, batch, 1, (16, 192), torch.float32).to(E4M3)
    inputs = [strided(len(real), *size) for size in [(heads, 128), (heads, 64), (128,), (64,)]]
    inputs.append(make_rotation(len(real), 64))
    expected_cache = cache.clone()
    kernels = cpu.latent_attention(shape), REFERENCE.latent_attention(shape)
    result, expected = (
        attend(kernel, batch, *inputs, own, cache_scale=0.5)
        for kernel, own in zip(kernels, (cache, expected_cache), strict=True)
    )
    assert_close(result[real], expected[real], **CLOSE)
    assert_close(cache[1:].float(), expected_cache[1:].float(), **EQUAL)


@pytest.mark.parametrize("tuned", [True, False])
def test_writes_round_to_nearest_even_and_saturate_and_reads_are_exact(cpu, tuned):
    """A row of one token gets back its own value."""
    values = every_rounding().view(-1, 64)
    qkv = torch.stack([torch.zeros_like(values), torch.zeros_like(values), values], dim=1)
    batch, _ = make_batch([(0, 1)] * len(values), page_size=1)
    cache = torch.zeros(len(values) + 1, 1, 2, 1, 64, dtype=E4M3)
    kernel = (cpu if tuned else REFERENCE).attention(AttentionShape(1, 1, 64, 1.0, 1, E4M3))
    result = attend(kernel, batch, qkv, None, cache)
    assert torch.equal(result.isnan(), values.isnan())
    assert_close(result, rounded(values, 1.0), **EQUAL)
