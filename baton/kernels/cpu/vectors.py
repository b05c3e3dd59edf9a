"""The few operations that LLVM won't vectorise from a plain loop, in portable LLVM vectors."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.core.registry import cpu_target

from baton.kernels.cpu.instructions import (
    accumulate,
    call,
    each_height,
    fetch,
    shuffle,
    splat,
    vector_at,
)
from baton.kernels.cpu.jit import helper, inline, intrinsic, primitive
from baton.kernels.cpu.memory import BF16, FLOAT, WORD, Pointer, widen

_, _CPU, _FEATURES = cpu_target.target_context.codegen().magic_tuple()
FEATURES = _FEATURES.split(",")
AVX512 = "+avx512f" in FEATURES
PREFETCH_RUNS = {"znver4": 0, "znver5": 1}.get(_CPU, 4)
"""How many runs of weights a tile that waits for memory prefetches side by side, as measured."""
PANEL = 32 if AVX512 else 16
"""A tile's columns."""
TILE_ROWS = 12 if AVX512 else 6
"""A tile's most rows. Its sums take 12 of AVX2's 16 registers, or 24 of AVX-512's or NEON's 32."""
WIDE_PANELS = 3
WIDE_ROWS = TILE_ROWS // WIDE_PANELS
"""So few rows would wait for their own sums, and for memory, with only one panel at a time."""
WIDE_LEAD = 8192
"""How many weights ahead a wide tile prefetches. The panels after it may fall to another thread."""
FEW_ROWS, DOTS = 3, 4
"""The rows of `paired_tile` and `dots`, and the columns of `dots`."""
SQUARE = 8
"""The side of what `transpose` turns."""

Rows = tuple[Pointer, Any]
"""A pointer and a row stride. For `multiply`'s b, the stride may be an offset table."""

_INDEX = ir.IntType(64)
_ROW = ir.VectorType(FLOAT, PANEL)


def _interleave(builder: ir.IRBuilder, index: ir.Value, count: ir.Value, runs: int) -> ir.Value:
    """Goes through `count` places as that many runs, side by side."""
    place, run = builder.udiv(index, _INDEX(runs)), builder.urem(index, _INDEX(runs))
    return builder.add(builder.mul(run, builder.udiv(count, _INDEX(runs))), place)


def _fetch_order(builder: ir.IRBuilder, index: ir.Value, depth: ir.Value, panels: int) -> ir.Value:
    """The row of weights to prefetch. Memory serves several runs faster than one."""
    if panels == 1:
        return _interleave(builder, index, depth, 4)
    block = _INDEX(WIDE_LEAD // PANEL)
    within = builder.urem(index, block)
    return builder.add(
        builder.sub(index, within), _interleave(builder, within, block, PREFETCH_RUNS or 1)
    )


def _row_offset(builder: ir.IRBuilder, spacing: ir.Value, row: ir.Value) -> ir.Value:
    """`spacing` is a stride, or points at a table of offsets."""
    if spacing.type == _INDEX:
        return builder.mul(row, spacing)
    return builder.load(builder.gep(spacing, [row]))


def _load_row(
    context: Any, builder: ir.IRBuilder, pointer: ir.Value, stored: types.Type
) -> ir.Value:
    """A row of b. In bf16 its even columns come first: a shift widens those, and a mask the odd."""
    if stored != BF16:
        return widen(context, builder, builder.load(pointer, align=2), stored)
    words = ir.VectorType(WORD, PANEL // 2)
    pairs = builder.load(builder.bitcast(pointer, words.as_pointer()), align=2)
    even, odd = builder.shl(pairs, words(16)), builder.and_(pairs, words(0xFFFF0000))
    return builder.bitcast(shuffle(builder, even, odd, list(range(PANEL))), _ROW)


def _emit_tile(
    context: Any, builder: ir.IRBuilder, stored: types.Type, rows: int, panels: int, values: Any
) -> None:
    *operands, depth, add = values
    pairs = (cgutils.unpack_tuple(builder, operand) for operand in operands)
    (c, c_stride), (a, a_stride), (b, spacing), (ahead, pace) = pairs
    order = sorted(range(PANEL), key=lambda column: stored == BF16 and column % 2)
    results, sums = {}, {}
    for row, panel in itertools.product(range(rows), range(panels)):
        start = builder.add(builder.mul(_INDEX(row), c_stride), _INDEX(panel * PANEL))
        results[row, panel] = vector_at(builder, c, start, PANEL)
        sums[row, panel] = cgutils.alloca_once_value(builder, _ROW(None))
    with builder.if_then(add):
        for place, result in results.items():
            earlier = builder.load(result, align=4)
            builder.store(shuffle(builder, earlier, earlier, order), sums[place])
    waits_for_memory = spacing.type == _INDEX and rows <= 2 * TILE_ROWS // 3
    with cgutils.for_range(builder, depth) as loop:
        fetched = loop.index
        if waits_for_memory:
            fetched = _fetch_order(builder, loop.index, depth, panels)
        fetched = builder.mul(pace, fetched)
        for panel in range(panels):
            # Packed panels follow each other. With a table, they are side by side.
            size = builder.mul(depth, spacing) if spacing.type == _INDEX else _INDEX(PANEL)
            start = builder.mul(_INDEX(panel), size)
            if PREFETCH_RUNS or panels != WIDE_PANELS:
                fetch(builder, ahead, builder.add(start, fetched), 1 if waits_for_memory else 2)
            start = builder.add(start, _row_offset(builder, spacing, loop.index))
            right = vector_at(builder, b, start, PANEL)
            right = _load_row(context, builder, right, stored)
            for row in range(rows):
                left = builder.gep(a, [builder.add(builder.mul(_INDEX(row), a_stride), loop.index)])
                left = splat(builder, builder.load(left), PANEL)
                accumulate(builder, sums[row, panel], left, right)
    back = [order.index(column) for column in range(PANEL)]
    for place, result in results.items():
        total = builder.load(sums[place])
        builder.store(shuffle(builder, total, total, back), result, align=4)


def _tiler(most_rows: int, panels: int) -> Callable[..., None]:
    """`multiply` for so few rows that their sums stay in registers."""

    @intrinsic
    def tile(
        typing: Any, rows: Any, c: Any, a: Any, b: Any, ahead: Any, depth: Any, add: Any
    ) -> Any:
        def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
            count, *operands = values
            pointer, _ = b
            for height in each_height(builder, count, most_rows):
                _emit_tile(context, builder, pointer.stored, height, panels, operands)

        return types.void(types.intp, c, a, b, ahead, types.intp, types.boolean), emit

    return tile


_tile, wide_tile = _tiler(TILE_ROWS, 1), _tiler(WIDE_ROWS, WIDE_PANELS)
paired_tile = _tiler(FEW_ROWS, 2)


@helper
def multiply(
    c: Rows, a: Rows, b: Rows, rows: int, depth: int, add: bool, ahead: Rows, share: int
) -> None:
    """c[rows, PANEL] = a[rows, depth] b[depth, PANEL], plus c if `add`. Only b may be 16-bit.

    Each sum runs in order of depth, so a row's result doesn't depend on the other rows. Each tile
    prefetches `depth` rows of `ahead`, starting `share` elements further on than the last tile.
    """
    tiles = (rows + TILE_ROWS - 1) // TILE_ROWS
    height, taller = rows // tiles, rows % tiles
    (c_start, c_stride), (a_start, a_stride), (upcoming, pace) = c, a, ahead
    row = 0
    for tile in range(tiles):
        count = height + 1 if tile < taller else height
        sums, left = (c_start + row * c_stride, c_stride), (a_start + row * a_stride, a_stride)
        _tile(count, sums, left, b, (upcoming, pace), depth, add)
        row += count
        upcoming = upcoming + share


def _emit_dots(
    context: Any, builder: ir.IRBuilder, stored: types.Type, rows: int, values: Any
) -> None:
    (c, c_stride), (a, dim), (b, table) = (cgutils.unpack_tuple(builder, one) for one in values)
    lanes = ir.VectorType(FLOAT, SQUARE)
    sums = [
        [cgutils.alloca_once_value(builder, lanes(None)) for _ in range(DOTS)] for _ in range(rows)
    ]
    starts = [_row_offset(builder, table, _INDEX(column)) for column in range(DOTS)]
    with cgutils.for_range_slice(builder, _INDEX(0), dim, _INDEX(SQUARE)) as (i, _):
        places = (builder.add(builder.mul(_INDEX(row), dim), i) for row in range(rows))
        lefts = [builder.load(vector_at(builder, a, place, SQUARE), align=4) for place in places]
        for column, start in enumerate(starts):
            right = builder.load(vector_at(builder, b, builder.add(start, i), SQUARE), align=2)
            right = widen(context, builder, right, stored)
            for left, totals in zip(lefts, sums, strict=True):
                accumulate(builder, totals[column], left, right)

    def fold(x: ir.Value, y: ir.Value, first: list[int], gap: int) -> ir.Value:
        second = [lane + gap for lane in first]
        return builder.fadd(shuffle(builder, x, y, first), shuffle(builder, x, y, second))

    evens = [0, 2, 8, 10, 4, 6, 12, 14]
    for row, totals in enumerate(sums):
        w, x, y, z = map(builder.load, totals)
        halves = fold(fold(w, x, evens, 1), fold(y, z, evens, 1), evens, 1)
        result = vector_at(builder, c, builder.mul(_INDEX(row), c_stride), DOTS)
        builder.store(fold(halves, halves, [0, 1, 2, 3], 4), result, align=4)


@intrinsic
def dots(typing: Any, rows: Any, c: Any, a: Any, b: Any) -> Any:
    """c[rows, DOTS] = a[rows, dim] times the transpose of b[DOTS, dim].

    dim is a's stride, and a multiple of SQUARE. b has an offset table.
    """

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        count, *operands = values
        pointer, _ = b
        for height in each_height(builder, count, FEW_ROWS):
            _emit_dots(context, builder, pointer.stored, height, operands)

    return types.void(types.intp, c, a, b), emit


@intrinsic
def prefetch(typing: Any, pointer: Any) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        (address,) = values
        fetch(builder, address, _INDEX(0), level=1)

    return types.void(pointer), emit


@intrinsic
def transpose(typing: Any, panel: Any, source: Any, offsets: Any) -> Any:
    """panel[i, j] = source[offsets[j] + i], for i and j below SQUARE."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        target, start, table = values
        rows, targets = [], []
        for i in range(SQUARE):
            row = vector_at(builder, start, _row_offset(builder, table, _INDEX(i)), SQUARE)
            rows.append(widen(context, builder, builder.load(row, align=2), source.stored))
            targets.append(vector_at(builder, target, _INDEX(i * PANEL), SQUARE))
        # Each round swaps a bit of the row's number with one of the lane's, by a shuffle that is
        # one instruction on AVX.
        for bit, low, high in (
            (1, [0, 8, 1, 9, 4, 12, 5, 13], [2, 10, 3, 11, 6, 14, 7, 15]),
            (2, [0, 1, 8, 9, 4, 5, 12, 13], [2, 3, 10, 11, 6, 7, 14, 15]),
            (4, [0, 1, 2, 3, 8, 9, 10, 11], [4, 5, 6, 7, 12, 13, 14, 15]),
        ):
            rows = [
                shuffle(builder, rows[row & ~bit], rows[row | bit], high if row & bit else low)
                for row in range(SQUARE)
            ]
        for row, column in zip(rows, (0, 2, 1, 3, 4, 6, 5, 7), strict=True):
            builder.store(row, targets[column], align=4)

    return types.void(panel, source, offsets), emit


@primitive(types.float32(types.float32, types.float32))
def larger(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
    """A maximum that vectorises in a loop. If either is NaN, the result is any number."""
    result = call(builder, "llvm.maxnum.f32", FLOAT, a, b)
    result.fastmath.add("nnan")
    return result


@primitive(types.float32(types.float32))
def _power_of_two(builder: ir.IRBuilder, rounded: ir.Value) -> ir.Value:
    """2 ** n, given n + `_ROUNDER`, whose last bits are then n's biased exponent."""
    return builder.bitcast(builder.shl(builder.bitcast(rounded, WORD), WORD(23)), FLOAT)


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
