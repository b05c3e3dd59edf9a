"""bf16 weights in fixed point, for the int16 products of `blocks`.

A block's scale is a power of two, so all but its smallest weights are exact. Each int16 then has
bf16's 8 significant bits, and is held in 12: 9 for a signed number, and 3 to shift it by.
Three words hold four pairs: one each in bits 15 to 7 and 2 to 0 of their halves, and the fourth
in the bits between.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from llvmlite import ir
from numba.core import cgutils, types
from torch import Tensor

from baton import huge_pages
from baton.kernels.cpu.instructions import fetch
from baton.kernels.cpu.int16 import blocks
from baton.kernels.cpu.int16.blocks import SHORTS
from baton.kernels.cpu.jit import WORD64, helper, inline, intrinsic, kernel
from baton.kernels.cpu.memory import Pointer, View, at, on_stack, view
from baton.kernels.cpu.pointwise import TOKEN_GRAIN
from baton.kernels.cpu.thread_pool import ThreadPool
from baton.kernels.cpu.vectors import ONE, PANEL, TILE_ROWS, ZERO, Rows
from baton.kernels.interface import Matrix

MOST_ROWS = 192
"""That `multiply` takes."""
_BLOCK = 128
"""Inputs that share a scale."""
_GROUP = 8
"""Inputs that share three words."""
_BLOCK_WORDS = (1 + _BLOCK // _GROUP * 3) * PANEL
"""A panel's block is its columns' scales, and then its groups."""
_ROW_WORDS = _BLOCK // 2 + 1
_FEW_ROWS = 2 * TILE_ROWS // 3
"""A tile of so few has registers left to unpack in. Over two tiles, a block is unpacked first."""
_LEAD = 1024
"""How many words ahead the weights are prefetched."""
_LINE = 16
"""Words in a cache line."""

_columns, _totals = on_stack(_BLOCK // 2 * PANEL), on_stack(MOST_ROWS * PANEL)
_zeros = on_stack(PANEL)


def holds(matrix: Matrix) -> bool:
    return matrix.data.dtype == torch.int32


def _whole_lanes(x: Tensor) -> Tensor:
    return F.pad(x, (0, missing)) if (missing := -x.shape[-1] % PANEL) else x


def pack(weight: Tensor, pool: ThreadPool) -> Matrix:
    outputs, inputs = weight.shape
    weight = _whole_lanes(weight).contiguous()
    words = (-(-inputs // _BLOCK) + weight.shape[1] // _GROUP * 3) * PANEL
    data = huge_pages.empty((-(-outputs // PANEL), words), torch.int32, weight.device)
    data[-1] = 0
    pool.run(_pack, outputs, data, data.view(torch.float32), weight, weight.shape[1])
    return Matrix(data, outputs, inputs)


@inline
def _code(value: np.float32) -> int:
    """The nearest whole number, as 9 bits at the top of 16, and how far down they belong."""
    whole = np.rint(value)
    exponent = int(np.float32(whole).view(np.int32)) >> 23 & 255
    shift = min(max(exponent - 134, 0), 7)
    return int(whole) << 7 - shift & 0xFF80 | 7 - shift


@inline
def _power_of_two_above(x: np.float32) -> np.float32:
    """NaN stays."""
    bits = np.float32(x).view(np.int32)
    return x if x != x else np.int32(bits + 0x7FFFFF & 0x7F800000).view(np.float32)


@kernel(PANEL)
def _pack(row: int, thread: int, words: View, scales: View, weight: View, inputs: int) -> None:
    for block in range((inputs + _BLOCK - 1) // _BLOCK):
        source, count = at(weight, row, block * _BLOCK), min(_BLOCK, inputs - block * _BLOCK)
        place = block * _BLOCK_WORDS + row % PANEL
        scale = _power_of_two_above(blocks.scale_of(source, count))
        at(scales, row // PANEL)[place], factor = scale, ONE / scale
        target = at(words, row // PANEL, place + PANEL)
        for group in range(count // _GROUP):
            values = source + group * _GROUP
            last = _code(values[6] * factor) | _code(values[7] * factor) << 16
            spread = last >> 9, last >> 5, last >> 1 & 0x400040 | last << 3 & 0x380038
            for i in range(3):
                own = _code(values[2 * i] * factor) | _code(values[2 * i + 1] * factor) << 16
                target[(3 * group + i) * PANEL] = own | spread[i] & 0x780078


def _unpack_group(builder: ir.IRBuilder, groups: ir.Value, group: ir.Value) -> Iterator[ir.Value]:
    start = builder.gep(groups, [builder.mul(group, WORD64(3 * PANEL))])

    def bits(word: ir.Value, mask: int, up: int = 0) -> ir.Value:
        moved = builder.shl(word, SHORTS(up)) if up >= 0 else builder.lshr(word, SHORTS(-up))
        return builder.and_(moved, SHORTS(mask))

    words = []
    for i in range(3):
        pointer = builder.gep(builder.bitcast(start, SHORTS.as_pointer()), [WORD64(i)])
        words.append(word := builder.load(pointer, align=4))
        yield builder.ashr(bits(word, 0xFF80), bits(word, 7))
    first, second, third = words
    number = builder.or_(bits(first, 0xF000, 9), bits(second, 0x0F00, 5))
    yield builder.ashr(builder.or_(number, bits(third, 0x80, 1)), bits(third, 7, -3))


def _read_group(
    builder: ir.IRBuilder, groups: ir.Value, group: ir.Value, *_ahead: ir.Value
) -> Iterator[ir.Value]:
    start = builder.gep(groups, [builder.mul(group, WORD64(3 * PANEL))])
    for line in range(0, 3 * PANEL, _LINE):
        fetch(builder, start, WORD64(_LEAD + line), level=1)
    return _unpack_group(builder, groups, group)


_multiply_packed = blocks.multiplier(_FEW_ROWS, _read_group, _GROUP // 2)


@intrinsic
def _unpack(typing: Any, columns: Any, groups: Any, count: Any) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        columns, groups, count = values
        columns = builder.bitcast(columns, SHORTS.as_pointer())
        with cgutils.for_range(builder, count) as group:
            first = builder.gep(columns, [builder.mul(group.index, WORD64(_GROUP // 2))])
            for i, pairs in enumerate(_unpack_group(builder, groups, group.index)):
                builder.store(pairs, builder.gep(first, [WORD64(i)]), align=64)

    return types.void(columns, groups, types.intp), emit


def weights_of(matrix: Matrix) -> tuple[View]:
    return (view(matrix.data.view(torch.float32).flatten(0, -2)),)


def activations_for(x: Tensor, pool: ThreadPool) -> Tensor:
    """What `multiply` takes: each row's blocks, one after another."""
    x = _whole_lanes(x)
    *leading, inputs = x.shape
    rows = x.new_empty(*leading, -(-inputs // _BLOCK) * _ROW_WORDS)
    pool.run(_round, math.prod(leading), rows, x, math.prod(leading[1:]), inputs)
    return rows


@kernel(TOKEN_GRAIN, repeatable=True)
def _round(task: int, thread: int, rows: View, x: View, groups: int, inputs: int) -> None:
    token, group = task // groups, task % groups
    for block in range((inputs + _BLOCK - 1) // _BLOCK):
        count = min(_BLOCK, inputs - block * _BLOCK)
        row, source = at(rows, token, group), at(x, token, group)
        blocks.round_block(row + block * _ROW_WORDS, source + block * _BLOCK, count)


@helper
def multiply(c: Rows, a: Rows, panel: Pointer, rows: int, inputs: int) -> None:
    """c[rows, PANEL] = a[rows, inputs] times a panel. Only finished sums are stored in c."""
    columns, totals, zeros = _columns(), (_totals(), PANEL), _zeros()
    for i in range(PANEL):
        zeros[i] = ZERO
    start, stride = a
    count = (inputs + _BLOCK - 1) // _BLOCK
    for block in range(count):
        words = min(_BLOCK, inputs + -inputs % PANEL - block * _BLOCK) // 2
        groups = 2 * words // _GROUP
        target, earlier = c if block == count - 1 else totals, totals if block else (zeros, 0)
        scales, left = panel + block * _BLOCK_WORDS, (start + block * _ROW_WORDS, stride, 1, words)
        ahead = scales + 2 * _BLOCK_WORDS, (1 + 3 * groups) * PANEL
        if rows <= 2 * _FEW_ROWS:
            _multiply_packed(target, earlier, left, (scales + PANEL, scales), rows, words, ahead)
        else:
            _unpack(columns, scales + PANEL, groups)
            blocks.multiply(target, earlier, left, (columns, scales), rows, words, ahead)


def embed(tokens: Tensor, matrix: Matrix, pool: ThreadPool) -> Tensor:
    result = torch.empty(len(tokens), matrix.inputs, dtype=torch.float32)
    panels = matrix.data.view(torch.float32)
    pool.run(_embed, len(tokens), result, tokens, panels, matrix.outputs, matrix.inputs)
    return result


@kernel(TOKEN_GRAIN)
def _embed(
    task: int, thread: int, result: View, tokens: View, panels: View, rows: int, inputs: int
) -> None:
    """A token that has no row gets the nearest, so that nothing is read out of bounds."""
    panel, column = divmod(min(max(at(tokens, task)[0], 0), rows - 1), PANEL)
    columns = _columns()
    for block in range((inputs + _BLOCK - 1) // _BLOCK):
        scales, target = at(panels, panel, block * _BLOCK_WORDS), at(result, task, block * _BLOCK)
        count = min(_BLOCK, inputs - block * _BLOCK)
        _unpack(columns, scales + PANEL, (count + _GROUP - 1) // _GROUP)
        for i in range(count):
            word = np.float32(columns[i // 2 * PANEL + column]).view(np.int32)
            target[i] = np.int16(word >> 16 * (i % 2)) * scales[column]
