"""Triton's matrix product, which unpacks quantized weights in registers. Activations stay wide."""

# Triton reads annotations as its own types, so kernels have only `constexpr` ones.
# mypy: allow-untyped-defs, allow-incomplete-defs

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.interface import Matrix

_LINES = 64
"""How many of a matrix's rows a program takes."""
_BYTE_SCALES = {torch.float8_e4m3fn: "e4m3", torch.float8_e8m0fnu: "e8m0"}


def linear(x: Tensor, matrix: Matrix, bias: Tensor | None) -> Tensor:
    rows = 16 if len(x) <= 16 else 64
    return _launch(x, matrix, bias, None, triton.cdiv(len(x), rows), rows)


def grouped_linear(x: Tensor, stack: Matrix, ends: Tensor) -> Tensor:
    experts = len(stack.data)
    return _launch(x, stack, None, ends, experts, rows=16 if len(x) <= 16 * experts else 64)


def head_linear(x: Tensor, stack: Tensor, out: Tensor | None = None) -> Tensor:
    """[tokens, heads, inputs] times [heads, outputs, inputs], on cuBLAS.

    It writes token by token, so that the heads' results lie side by side without a copy.
    """
    out = x.new_empty(len(x), *stack.shape[:2]) if out is None else out
    torch.bmm(x.transpose(0, 1), stack.mT, out=out.transpose(0, 1))
    return out


def embed(tokens: Tensor, matrix: Matrix, dtype: torch.dtype) -> Tensor:
    out = tokens.new_empty(len(tokens), matrix.inputs, dtype=dtype)
    rows, depth = 4, 256
    _embed[triton.cdiv(len(tokens), rows), triton.cdiv(matrix.inputs, depth)](
        tokens.contiguous(), out, len(tokens), ROWS=rows, **_weight_arguments(matrix, depth)
    )
    return out


def _launch(
    x: Tensor, matrix: Matrix, bias: Tensor | None, ends: Tensor | None, groups: int, rows: int
) -> Tensor:
    out = x.new_empty(len(x), matrix.outputs)
    # Wider operands take shallower tiles, to fit the smallest GPU's shared memory.
    depth = 128 if matrix.encoding and x.element_size() == 2 else 64
    _product[triton.cdiv(matrix.outputs, _LINES), groups](
        x.contiguous(), bias, ends, out, len(x), OUTPUTS=matrix.outputs, ROWS=rows, LINES=_LINES,
        **_weight_arguments(matrix, depth),
    )  # fmt: skip
    return out


def _weight_arguments(matrix: Matrix, depth: int) -> dict[str, Any]:
    """For tiles of `depth` inputs, in which each run of RUN inputs has one scale."""
    encoding, scales = matrix.encoding, matrix.scales
    block = (encoding and encoding.block) or depth
    scale_code = None if scales is None else _BYTE_SCALES.get(scales.dtype)
    return dict(
        data=matrix.data.contiguous(),
        scales=scales.view(torch.uint8) if scales is not None and scale_code else scales,
        row_scales=matrix.row_scales,
        CODE=encoding and encoding.code,
        SCALE_CODE=scale_code,
        INPUTS=matrix.inputs,
        BLOCK=block,
        RUN=math.gcd(block, depth),
        DEPTH=depth,
    )


@triton.jit
def _decode(raw, CODE: tl.constexpr):
    """A small float's bits, moved to where fp16 has them, give its value over a power of two.

    Any GPU can do that.
    """
    if CODE == "e4m3":
        word = raw.to(tl.uint16)
        word = ((word & 0x7F) << 7) | ((word & 0x80) << 8)
        value = word.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * 256.0
    elif CODE == "e2m1":
        word = raw.to(tl.uint16)
        word = ((word & 7) << 9) | ((word & 8) << 12)
        value = word.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * 16384.0
    elif CODE == "e8m0":
        value = (raw.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    elif CODE == "int4":
        value = raw.to(tl.float32) - 8.0
    elif CODE == "int8":
        value = raw.to(tl.int8, bitcast=True).to(tl.float32)
    else:
        value = raw
    return value


@triton.jit
def _tile(
    data, scales, line, inside, first,
    CODE: tl.constexpr, SCALE_CODE: tl.constexpr, INPUTS: tl.constexpr, BLOCK: tl.constexpr,
    RUN: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """[lines, DEPTH] weights from input `first` on, short of their rows' scales."""
    if CODE == "e2m1" or CODE == "int4":
        byte = first // 2 + tl.arange(0, DEPTH // 2)[None, :]
        pairs = tl.load(data + line * (INPUTS // 2) + byte, inside & (byte < INPUTS // 2), 0)
        values = _decode(tl.interleave(pairs & 15, pairs >> 4), CODE)
    else:
        k = first + tl.arange(0, DEPTH)[None, :]
        values = _decode(tl.load(data + line * INPUTS + k, inside & (k < INPUTS), 0), CODE)
    if scales is not None:
        start = first + RUN * tl.arange(0, DEPTH // RUN)[None, :]
        place = line * ((INPUTS + BLOCK - 1) // BLOCK) + start // BLOCK
        factors = _decode(tl.load(scales + place, inside & (start < INPUTS), 0), SCALE_CODE)
        runs = tl.reshape(values, (values.shape[0], DEPTH // RUN, RUN))
        values = tl.reshape(runs * factors.to(tl.float32)[:, :, None], values.shape)
    return values


@triton.jit(do_not_specialize=["tokens"])
def _product(
    x, bias, ends, out, tokens, data, scales, row_scales,
    CODE: tl.constexpr, SCALE_CODE: tl.constexpr, INPUTS: tl.constexpr, BLOCK: tl.constexpr,
    RUN: tl.constexpr, DEPTH: tl.constexpr, OUTPUTS: tl.constexpr, ROWS: tl.constexpr,
    LINES: tl.constexpr,
):  # fmt: skip
    """Without `ends` there is one matrix, and a group is a tile of rows.

    The weights are the left operand, which tensor cores take from registers.
    """
    group = tl.program_id(1).to(tl.int64)
    output = tl.program_id(0) * LINES + tl.arange(0, LINES)[:, None]
    inside = output < OUTPUTS
    if ends is None:
        line = output.to(tl.int64)
        start = group * ROWS
        end = tl.minimum(start + ROWS, tokens)
    else:
        line = group * OUTPUTS + output
        start = tl.load(ends + group - 1, group > 0, 0)
        end = tl.load(ends + group)
    for first in range(start, end, ROWS):
        row = first + tl.arange(0, ROWS)[None, :].to(tl.int64)
        total = tl.zeros((LINES, ROWS), tl.float32)
        for done in range(0, INPUTS, DEPTH):
            k = done + tl.arange(0, DEPTH)[:, None]
            right = tl.load(x + row * INPUTS + k, (row < end) & (k < INPUTS), 0.0)
            left = _tile(
                data, scales, line, inside, done, CODE, SCALE_CODE, INPUTS, BLOCK, RUN, DEPTH
            )
            total = tl.dot(left.to(right.dtype), right, total, input_precision="ieee")
        if row_scales is not None:
            total *= tl.load(row_scales + line, inside, 0.0)
        if bias is not None:
            total += tl.load(bias + output, inside, 0.0)
        tl.store(out + row * OUTPUTS + output, total, (row < end) & inside)


@triton.jit(do_not_specialize=["count"])
def _embed(
    tokens, out, count, data, scales, row_scales,
    CODE: tl.constexpr, SCALE_CODE: tl.constexpr, INPUTS: tl.constexpr, BLOCK: tl.constexpr,
    RUN: tl.constexpr, DEPTH: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    inside = row < count
    line, first = tl.load(tokens + row, inside, 0), tl.program_id(1) * DEPTH
    values = _tile(data, scales, line, inside, first, CODE, SCALE_CODE, INPUTS, BLOCK, RUN, DEPTH)
    values *= tl.load(row_scales + line, inside, 0.0)
    k = first + tl.arange(0, DEPTH)[None, :]
    tl.store(out + row * INPUTS + k, values, inside & (k < INPUTS))
