"""The CPU's kernels for quantized weights, against the same weights in fp32.

`test_cpu_runtime` runs some of these again, compiled for older CPUs.
"""

import platform
from dataclasses import replace

import numba
import pytest
import torch
from torch.testing import assert_close

from baton.kernels.cpu import CpuKernels, unpacking
from baton.kernels.cpu.memory import at, view
from baton.kernels.cpu.vectors import FEATURES
from baton.kernels.quantized import Encoding, Quantized
from baton.models.quantization.int8 import INT8, quantize
from tests.baton.kernels.test_cpu import CLOSE, REFERENCE, strided

E4M3, E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu
ENCODINGS = dict(
    fp8=Encoding("e4m3"),
    block_fp8=Encoding("e4m3", 128, torch.float32),
    nvfp4=Encoding("e2m1", 16, E4M3),
    nvfp4_from_within_a_block=Encoding("e2m1", 4, E4M3),
    mxfp4=Encoding("e2m1", 32, E8M0),
    row_int4=Encoding("int4"),
    int4=Encoding("int4", 32, torch.bfloat16),
    int4_fp16=Encoding("int4", 128, torch.float16),
    int4_fp32=Encoding("int4", 64, torch.float32),
    int8=INT8,
)
NVFP4 = ENCODINGS["nvfp4"]
each_encoding = pytest.mark.parametrize("encoding", ENCODINGS.values(), ids=ENCODINGS)


@pytest.fixture
def cpu():
    torch.manual_seed(0)
    return CpuKernels(2)


def weight(encoding, *shape):
    """Random codes and scales, in rows of norm 1."""
    *rows, inputs = shape
    data = torch.randint(256, (*rows, inputs // encoding.codes_per_byte), dtype=torch.uint8)
    if encoding.code == "e4m3":
        data[data & 0x7F == 0x7F] = 1
    scales = None
    if encoding.block:
        scales = (8 ** torch.rand(*rows, -(-inputs // encoding.block))).to(encoding.scale_dtype)
    unscaled = Quantized(encoding, data, scales, torch.ones(rows))
    return replace(unscaled, row_scales=1 / unscaled.widen().norm(dim=-1).clamp(min=1))


def whole_steps(*shape):
    """Activations that lose nothing in int16: each row's peak is 32,767 of its own steps."""
    x = strided(*shape).mul_(4000).round_()
    x[..., 0] = -32767
    return x.mul_(2.0 ** torch.randint(-17, -12, (*shape[:-1], 1)))


def stack(kernels, weights):
    matrices = [kernels.pack(weights[index]) for index in range(weights.shape[0])]
    names = [
        name for name in ("data", "scales", "row_scales") if getattr(matrices[0], name) is not None
    ]
    return replace(
        matrices[0], **{n: torch.stack([getattr(m, n) for m in matrices]) for n in names}
    )


@each_encoding
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 2), (37, 70), (130, 2048)])
def test_products(cpu, encoding, outputs, inputs):
    values = weight(encoding, outputs, inputs)
    packed, wide = cpu.pack(values), values.widen()
    assert packed.encoding == encoding
    for tokens in 0, 1, 15, 101:
        x = whole_steps(tokens, inputs)
        x = x.contiguous() if tokens > 15 else x
        assert_close(cpu.linear(x, packed), x @ wide.T, **CLOSE)


@pytest.mark.parametrize("encoding", [ENCODINGS["block_fp8"], INT8])
def test_an_odd_number_of_inputs(cpu, encoding):
    values, x = weight(encoding, 40, 131), whole_steps(3, 131)
    assert_close(cpu.linear(x, cpu.pack(values)), x @ values.widen().T, **CLOSE)


def test_blocks_smaller_than_a_unit(cpu):
    values, x = weight(replace(NVFP4, block=2), 40, 30), strided(3, 30)
    assert_close(cpu.linear(x, cpu.pack(values)), x @ values.widen().T, **CLOSE)


@each_encoding
def test_every_code_widens_exactly_in_every_place(cpu, encoding):
    codes = torch.arange(256).to(torch.uint8)
    data = torch.cat([torch.stack([codes, 0 * codes], 1), torch.stack([0 * codes, codes], 1)])
    scales = torch.ones(512, 1).to(encoding.scale_dtype) if encoding.block else None
    values = Quantized(encoding, data, scales, torch.ones(512))
    x = 32767 * torch.eye(values.shape[1])
    expected = x @ values.widen().T  # One NaN spoils its row's every product.
    assert_close(cpu.linear(x, cpu.pack(values)), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [E4M3, E8M0])
def test_every_8_bit_scale_widens_exactly(cpu, dtype):
    scales = torch.arange(1, 255).to(torch.uint8)
    scales = scales[scales.view(dtype).float().isfinite(), None].view(dtype)
    ones = torch.full((len(scales), 2), 0x22, dtype=torch.uint8)
    values = Quantized(Encoding("e2m1", 4, dtype), ones, scales, torch.ones(len(scales)))
    assert torch.equal(cpu.embed(torch.arange(len(scales)), cpu.pack(values)), values.widen())


@each_encoding
def test_a_row_has_the_same_bits_in_any_batch(cpu, encoding):
    packed = cpu.pack(weight(encoding, 140, 300))
    x = torch.randn(23, 300) * 10.0 ** torch.randint(-9, 9, (23, 1))
    x[3, 7], x[4, 9], x[5] = torch.nan, torch.inf, 0
    alone = torch.cat([cpu.linear(row[None], packed) for row in x])
    assert_close(cpu.linear(x, packed), alone, rtol=0, atol=0, equal_nan=True)
    assert alone.isfinite().sum(1).tolist() == [0 if row in (3, 4) else 140 for row in range(23)]
    assert not alone[5].any()


@each_encoding
def test_embed_follows_its_tokens_in_a_replay(cpu, encoding):
    values = weight(encoding, 70, 150)
    packed, tokens, result = cpu.pack(values), torch.arange(70), torch.empty(70, 150)
    for _ in range(2):
        tokens.copy_(torch.randperm(70))
        cpu.run_graph("embed", 70, lambda: result.copy_(cpu.embed(tokens, packed)))
        assert torch.equal(result, values.widen()[tokens])


@pytest.mark.parametrize("name", ["block_fp8", "mxfp4", "row_int4", "int8"])
@pytest.mark.parametrize("tokens", [1, 200])
def test_experts(cpu, name, tokens):
    encoding = ENCODINGS[name]
    up, down = weight(encoding, 5, 140, 1100), weight(encoding, 5, 1100, 70)
    chosen = (torch.rand(tokens, 6) * torch.tensor([1, 0, 9, 1, 1, 1])).topk(3).indices
    x, weights = whole_steps(tokens, 1100), torch.rand(tokens, 3).masked_fill(chosen == 5, 0)
    result, expected = (
        k.experts(x, stack(k, up), stack(k, down), "swiglu", chosen, weights)
        for k in (cpu, REFERENCE)
    )
    # int8 rounds the hidden activations, each by up to 2**-16 of its row's peak.
    assert_close(result, expected, **dict(rtol=0, atol=2e-4) if name == "int8" else CLOSE)


@pytest.mark.parametrize("encoding", [NVFP4, INT8])
def test_head_linear(cpu, encoding):
    values, x = weight(encoding, 3, 40, 70), whole_steps(9, 3, 70)
    expected = torch.einsum("thi,hoi->tho", x, values.widen())
    assert_close(cpu.head_linear(x, stack(cpu, values)), expected, **CLOSE)


def test_int8_rounds_activations_to_the_nearest_of_16_bits(cpu):
    identity = Quantized(Encoding("int8"), torch.eye(600, dtype=torch.uint8), None, torch.ones(600))
    x = torch.randn(5, 600)
    x[:, 77] = 1000
    error = (cpu.linear(x, cpu.pack(identity)) - x).abs().max()
    assert 0.45 < error / (1000 / 32767) < 0.51


def test_int8s_largest_sums_dont_overflow(cpu):
    lowest = torch.full((1, 4096), 0x80, dtype=torch.uint8)
    packed = cpu.pack(Quantized(Encoding("int8"), lowest, None, torch.ones(1)))
    assert cpu.linear(torch.full((1, 4096), -32767.0), packed).item() == 4096 * 128 * 32767


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it reads x86 assembly")
def test_int8_compiles_to_the_cpus_integer_dot_product(cpu):
    @numba.njit
    def product(x, weights, rows):
        unpacking.multiply((at(x, 0), 0), (at(x, 0), 0), weights, 0, rows)

    product(view(None), unpacking.weights_of(cpu.pack(weight(INT8, 1, 2))), 0)
    (assembly,) = product.inspect_asm().values()
    vnni = "+avx512vnni" in FEATURES or "+avxvnni" in FEATURES
    assert ("vpdpwssd" in assembly) == vnni
    assert vnni or "pmaddwd" in assembly
    assert "pmulld" not in assembly


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("inputs", [64, 75])
def test_int8_weights_are_within_half_a_step_of_their_block(dtype, inputs):
    torch.manual_seed(0)
    original = torch.randn(2, 150, inputs) * 10.0 ** torch.randint(-6, 3, (2, 150, 1))
    original[..., 3] *= 100
    original[0, 0] = 0
    original = original.to(dtype)
    given = original.clone()
    error = (quantize(given).widen() - original).abs()
    assert torch.equal(given, original)
    for errors, block in zip(error.split(32, -1), original.float().split(32, -1), strict=True):
        assert (errors.amax(-1) <= 0.501 * block.abs().amax(-1) / 127).all()
