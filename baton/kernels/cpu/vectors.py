"""The few operations that LLVM won't vectorise from a plain loop, in portable LLVM vectors."""

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types

from baton.kernels.cpu.jit import helper, inline, intrinsic
from baton.kernels.cpu.memory import FLOAT, WORD, Pointer, widen

PANEL = 16
"""A tile's columns."""
TILE_ROWS = 6
"""A tile's most rows. Its sums take 12 of AVX2's 16 registers, or 24 of NEON's 32."""
SQUARE = 8
"""The side of what `transpose` turns."""

Rows = tuple[Pointer, Any]
"""A pointer and a row stride. For `multiply`'s b and `ahead`, the stride may be an offset table."""

_INDEX = ir.IntType(64)
_ROW = ir.VectorType(FLOAT, PANEL)


def _call(builder: ir.IRBuilder, name: str, result: ir.Type, *values: ir.Value) -> ir.Value:
    kind = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), values)


def _vector_at(builder: ir.IRBuilder, pointer: ir.Value, offset: ir.Value, lanes: int) -> ir.Value:
    start = builder.gep(pointer, [offset])
    return builder.bitcast(start, ir.VectorType(pointer.type.pointee, lanes).as_pointer())


def _shuffle(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, lanes: list[int]) -> ir.Value:
    return builder.shuffle_vector(a, b, ir.VectorType(WORD, len(lanes))(lanes))


def _prefetch(builder: ir.IRBuilder, pointer: ir.Value, offset: ir.Value) -> None:
    address = builder.bitcast(builder.gep(pointer, [offset]), cgutils.voidptr_t)
    _call(builder, "llvm.prefetch.p0", ir.VoidType(), address, WORD(0), WORD(2), WORD(1))


def _row_offset(builder: ir.IRBuilder, spacing: ir.Value, row: ir.Value) -> ir.Value:
    """`spacing` is a stride, or points at a table of offsets."""
    if spacing.type == _INDEX:
        return builder.mul(row, spacing)
    return builder.load(builder.gep(spacing, [row]))


def _emit_tile(
    context: Any, builder: ir.IRBuilder, stored: types.Type, rows: int, values: Any
) -> None:
    (c, c_stride), (a, a_stride), (b, spacing), (ahead, pace) = (
        cgutils.unpack_tuple(builder, operand) for operand in values[:4]
    )
    depth, add = values[4:]
    results = [_vector_at(builder, c, builder.mul(_INDEX(i), c_stride), PANEL) for i in range(rows)]
    sums = [cgutils.alloca_once_value(builder, _ROW(None)) for _ in range(rows)]
    with builder.if_then(add):
        for total, result in zip(sums, results, strict=True):
            builder.store(builder.load(result, align=4), total)
    with cgutils.for_range(builder, depth) as loop:
        _prefetch(builder, ahead, _row_offset(builder, pace, loop.index))
        right = _vector_at(builder, b, _row_offset(builder, spacing, loop.index), PANEL)
        right = widen(context, builder, builder.load(right, align=2), stored)
        for row, total in enumerate(sums):
            left = builder.gep(a, [builder.add(builder.mul(_INDEX(row), a_stride), loop.index)])
            left = builder.insert_element(_ROW(None), builder.load(left), WORD(0))
            terms = _shuffle(builder, left, left, [0] * PANEL), right, builder.load(total)
            builder.store(_call(builder, f"llvm.fmuladd.v{PANEL}f32", _ROW, *terms), total)
    for total, result in zip(sums, results, strict=True):
        builder.store(builder.load(total), result, align=4)


@intrinsic
def _tile(typing: Any, rows: Any, c: Any, a: Any, b: Any, ahead: Any, depth: Any, add: Any) -> Any:
    """`multiply` for up to TILE_ROWS rows, whose sums stay in registers."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        for height in range(1, TILE_ROWS + 1):
            with builder.if_then(builder.icmp_signed("==", values[0], _INDEX(height))):
                _emit_tile(context, builder, b[0].stored, height, values[1:])

    return types.void(types.intp, c, a, b, ahead, types.intp, types.boolean), emit


@helper
def multiply(
    c: Rows, a: Rows, b: Rows, rows: int, depth: int, add: bool, ahead: Rows, share: int
) -> None:
    """c[rows, PANEL] = a[rows, depth] b[depth, PANEL], plus c if `add`. Only b may be 16-bit.

    Each sum runs in order of depth, so a row's result doesn't depend on the other rows. Each tile
    prefetches `depth` rows of `ahead`, starting `share` elements further on than the last tile.
    """
    tiles = (rows + TILE_ROWS - 1) // TILE_ROWS
    height = (rows + tiles - 1) // tiles
    for row in range(0, rows, height):
        sums, left = (c[0] + row * c[1], c[1]), (a[0] + row * a[1], a[1])
        _tile(min(height, rows - row), sums, left, b, ahead, depth, add)
        ahead = ahead[0] + share, ahead[1]


@intrinsic
def transpose(typing: Any, panel: Any, source: Any, offsets: Any) -> Any:
    """panel[i, j] = source[offsets[j] + i], for i and j below SQUARE."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        rows, targets = [], []
        for i in range(SQUARE):
            row = _vector_at(builder, values[1], _row_offset(builder, values[2], _INDEX(i)), SQUARE)
            rows.append(widen(context, builder, builder.load(row, align=2), source.stored))
            targets.append(_vector_at(builder, values[0], _INDEX(i * PANEL), SQUARE))
        # Each round swaps a bit of the row's number with one of the lane's, by a shuffle that is
        # one instruction on AVX.
        for bit, low, high in (
            (1, [0, 8, 1, 9, 4, 12, 5, 13], [2, 10, 3, 11, 6, 14, 7, 15]),
            (2, [0, 1, 8, 9, 4, 5, 12, 13], [2, 3, 10, 11, 6, 7, 14, 15]),
            (4, [0, 1, 2, 3, 8, 9, 10, 11], [4, 5, 6, 7, 12, 13, 14, 15]),
        ):
            rows = [
                _shuffle(builder, rows[row & ~bit], rows[row | bit], high if row & bit else low)
                for row in range(SQUARE)
            ]
        for row, column in zip(rows, (0, 2, 1, 3, 4, 6, 5, 7), strict=True):
            builder.store(row, targets[column], align=4)

    return types.void(panel, source, offsets), emit


@intrinsic
def larger(typing: Any, a: Any, b: Any) -> Any:
    """A maximum that vectorises in a loop. If either is NaN, the result is any number."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        result = _call(builder, "llvm.maxnum.f32", FLOAT, *values)
        result.fastmath.add("nnan")
        return result

    return types.float32(types.float32, types.float32), emit


@intrinsic
def _power_of_two(typing: Any, rounded: Any) -> Any:
    """2 ** n, given n + `_ROUNDER`, whose last bits are then n's biased exponent."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        return builder.bitcast(builder.shl(builder.bitcast(values[0], WORD), WORD(23)), FLOAT)

    return types.float32(types.float32), emit


ZERO, ONE = np.float32(0), np.float32(1)
_ROUNDER = np.float32(1.5 * 2**23 + 127)
_LOG2_E = np.float32(1 / np.log(2))
_LN2_HIGH, _LN2_LOW = np.float32(355 / 512), np.float32(np.log(2) - 355 / 512)
_C2, _C3, _C4, _C5, _C6 = (np.float32(1 / math.factorial(n)) for n in range(2, 7))
_EXP_LIMIT = np.float32(80)


@inline
def exp(x: np.float32) -> np.float32:
    """Within 3e-7, with no call or branch. 0 below -80, and level above 80."""
    x = _EXP_LIMIT if x > _EXP_LIMIT else x
    rounded = x * _LOG2_E + _ROUNDER
    n = rounded - _ROUNDER
    r = x - n * _LN2_HIGH - n * _LN2_LOW
    series = ONE + r * (ONE + r * (_C2 + r * (_C3 + r * (_C4 + r * (_C5 + r * _C6)))))
    return ZERO if x < -_EXP_LIMIT else series * _power_of_two(rounded)


@inline
def silu(x: np.float32) -> np.float32:
    return x / (ONE + exp(-x))
