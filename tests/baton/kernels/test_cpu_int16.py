"""The CPU's int16 products against the reference.

The standard is fp16: they may err by no more than rounding their inputs to fp16 would.
"""

import pytest
import torch
from torch.testing import assert_close

from baton.kernels.cpu import CpuKernels
from baton.kernels.interface import AttentionShape, LatentShape
from tests.baton.kernels.test_cpu import (
    REFERENCE,
    ROWS,
    attend,
    make_batch,
    make_cache,
    make_rotation,
    stack,
    strided,
    weight,
)

FP16_ROUNDING = 2**-11


@pytest.fixture
def cpu():
    torch.manual_seed(0)
    return CpuKernels(2, int16=True)


def assert_rows_close(result, expected):
    errors = (result - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert errors.max() < FP16_ROUNDING


@pytest.mark.parametrize(("outputs", "inputs"), [(9, 1), (16, 64), (37, 19), (130, 1500)])
def test_products(cpu, outputs, inputs):
    values = weight(outputs, inputs, dtype=torch.bfloat16)
    packed = cpu.pack(values)
    for tokens in [*range(1, 27), 401]:
        x = strided(tokens, inputs).mul_(torch.logspace(-12, 12, tokens)[:, None])
        assert_rows_close(cpu.linear(x, packed).double(), x.double() @ values.double().T)
    assert cpu.linear(torch.ones(0, inputs), packed).shape == (0, outputs)


def test_weights_take_12_bits_and_only_the_smallest_change(cpu):
    values = weight(64, 1024, dtype=torch.bfloat16)
    packed = cpu.pack(values)
    assert 8 * packed.data.nbytes / values.numel() == 12.25
    held, values = cpu.embed(torch.arange(64), packed), values.float()
    large = values.abs() > values.std() / 8
    assert torch.equal(held[large], values[large])
    assert (held - values).abs().max() < values.std() * FP16_ROUNDING


@pytest.mark.parametrize("size", [1, 2, 3, 127, 128, 1000])
def test_the_largest_dot_products_dont_overflow(cpu, size):
    """Each row meets itself and its opposite, with every bf16 mantissa."""
    x = torch.arange(128, 256.0)[:, None] * torch.randn(size).sign()
    x = torch.cat([x, -x])
    assert_close(cpu.linear(x, cpu.pack(x.bfloat16())), x @ x.T, rtol=FP16_ROUNDING, atol=0)


def test_an_outlier_costs_only_its_own_block(cpu):
    values, x = weight(64, 1024, dtype=torch.bfloat16), torch.randn(20, 1024)
    values[:, :128], x[:, 7] = 0, 1e6
    assert_rows_close(cpu.linear(x, cpu.pack(values)), x @ values.float().T)


def test_a_row_has_the_same_bits_in_any_batch_and_keeps_its_nan(cpu):
    values, x = weight(140, 300, dtype=torch.bfloat16), torch.randn(20, 300)
    x[3, 200], x[4, 0], x[5, 9], x[6] = torch.nan, -torch.inf, 1e30, 0
    values[1, 299], values[2, 0], values[3] = torch.nan, torch.inf, 0
    packed = cpu.pack(values)
    alone = torch.cat([cpu.linear(row[None], packed) for row in x])
    assert_close(cpu.linear(x, packed), alone, rtol=0, atol=0, equal_nan=True)
    spoiled = torch.zeros(20, 140, dtype=torch.bool)
    spoiled[3:6] = spoiled[:, 1:3] = True
    assert torch.equal(alone.isnan(), spoiled)
    assert not alone[6, 3:].any()
    assert not alone[7:, 3].any()


def test_stacks(cpu):
    up, down = (weight(5, *size, dtype=torch.bfloat16) for size in ((80, 200), (200, 40)))
    x = strided(30, 5, 200)
    expected = REFERENCE.head_linear(x, stack(REFERENCE, up))
    assert_rows_close(cpu.head_linear(x, stack(cpu, up)), expected)
    chosen = torch.rand(500, 6).topk(3).indices  # Expert 5 is another rank's.
    x, weights = strided(500, 200), torch.rand(500, 3).masked_fill(chosen == 5, 0)
    result, expected = (
        k.experts(x, stack(k, up), stack(k, down), "swiglu", chosen, weights)
        for k in (cpu, REFERENCE)
    )
    assert_rows_close(result, expected)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "page_size", "window", "sunk"),
    [(9, 3, 64, 16, None, False), (8, 1, 32, 5, 128, True), (2, 2, 256, 1, 1, False)],
)
def test_attention(cpu, heads, kv_heads, dim, page_size, window, sunk):
    rows = [*ROWS, (400, 131)]
    shape = AttentionShape(heads, kv_heads, dim, 2 * dim**-0.5, page_size, torch.float16, window)
    batch, real = make_batch(rows, page_size)
    cache = make_cache(rows, batch, kv_heads, (2, page_size, dim), torch.float16)
    qkv = strided(len(real), heads + 2 * kv_heads, dim)
    qkv[~real] = torch.nan
    inputs = qkv, make_rotation(len(real), dim)
    sinks = torch.linspace(-90, 9, heads) if sunk else None
    expected = attend(REFERENCE.attention(shape), batch, *inputs, cache.clone(), sinks=sinks)
    result = attend(cpu.attention(shape), batch, *inputs, cache.clone(), sinks=sinks)
    assert_rows_close(result[real], expected[real])
    in_fp32 = attend(CpuKernels(1).attention(shape), batch, *inputs, cache, sinks=sinks)
    assert torch.equal(result[:4], in_fp32[:4])
    assert not torch.equal(result[-1], in_fp32[-1])


@pytest.mark.parametrize("part", [0, 1], ids=["key", "value"])
def test_attention_passes_on_a_nan_in_the_cache(cpu, part):
    shape = AttentionShape(1, 1, 32, 0.2, 16, torch.float16)
    batch, _ = make_batch(rows := [(150, 60)])
    cache = make_cache(rows, batch, 1, (2, 16, 32), torch.float16)
    cache[batch.rows.pages[0, 1], 0, part, 3, 5] = torch.nan
    assert (
        attend(cpu.attention(shape), batch, torch.randn(60, 3, 32), None, cache).isnan()[:, 5].all()
    )


def test_latent_attention(cpu):
    shape = LatentShape(50, 64, 32, True, 0.1, 16, torch.float16, 512)
    batch, real = make_batch(ROWS)
    cache = make_cache(ROWS, batch, 1, (16, 96), torch.float16)
    tokens = len(real)
    sizes = (50, 64), (50, 32), (64,), (32,)
    inputs = *(strided(tokens, *size) for size in sizes), make_rotation(tokens, 32)
    expected = attend(REFERENCE.latent_attention(shape), batch, *inputs, cache.clone())
    result = attend(cpu.latent_attention(shape), batch, *inputs, cache)
    assert_rows_close(result[real].flatten(1), expected[real].flatten(1))
