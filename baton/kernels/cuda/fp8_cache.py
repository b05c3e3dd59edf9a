"""A cache's e4m3 as bytes. Triton has the type itself only from Ada on."""

# Triton reads annotations as its own types, so kernels have only `constexpr` ones.
# mypy: allow-untyped-defs, allow-incomplete-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.interface import E4M3, E4M3_MAX

FP16_SHORTFALL = 256.0
"""What the result of `as_fp16` is to be multiplied by: fp16's exponent has a bias of 8 more."""
_LARGEST = tl.constexpr(E4M3_MAX)


def for_triton(cache: Tensor) -> Tensor:
    return cache.view(torch.uint8) if cache.dtype == E4M3 else cache


@triton.jit
def as_fp16(codes):
    word = codes.to(tl.int32)
    bits = (word & 0x7F) << 7
    # Only NaN's code is all ones, and so carries into the exponent's top bit, which makes it NaN.
    bits |= ((bits + 0x80) & 0x4000) | ((word & 0x80) << 8)
    return bits.to(tl.uint16).to(tl.float16, bitcast=True)


@triton.jit
def narrow(value):
    """The code nearest to an fp32, ties to even. It saturates."""
    size = tl.where(tl.abs(value) < _LARGEST, tl.abs(value), _LARGEST)
    rebiased = size.to(tl.int32, bitcast=True) - ((127 - 7) << 23)
    normal = (rebiased + ((rebiased >> 20) & 1) + 0x7FFFF) >> 20
    # The last place of 2^14 in fp32 is the smallest e4m3, so this sum rounds to a subnormal.
    subnormal = (size + 16384.0).to(tl.int32, bitcast=True) & 0xF
    code = tl.where(value != value, 0x7F, tl.where(size < 1 / 64, subnormal, normal))
    return (code | ((value.to(tl.int32, bitcast=True) >> 24) & 0x80)).to(tl.uint8)
