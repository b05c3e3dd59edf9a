"""Blocks of int16 that share a scale, and their products.

The scale brings a block's Euclidean length to at most `_LONGEST`. So no dot product of two blocks
leaves an int32, and each is exact. A word holds two neighbours, which `vpdpwssd` takes at once.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types

from baton.kernels.cpu.instructions import (
    accumulate,
    each_height,
    fetch,
    scale,
    shuffle,
    splat,
    vector_at,
)
from baton.kernels.cpu.int16 import lanes
from baton.kernels.cpu.int16.lanes import ROW, WORDS, Lanes
from baton.kernels.cpu.jit import WORD64, helper, inline, intrinsic
from baton.kernels.cpu.memory import WORD, Pointer
from baton.kernels.cpu.vectors import ONE, PANEL, TILE_ROWS, ZERO, Rows

_LONGEST = np.float32(46_000)
"""The root of 2**31, less a margin for rounding."""
_LARGEST = np.float32(2**15 - 1)
_LEAST_SCALE = np.float32(2.0**-70)
"""A number whose square underflows is a few of these at most."""
_PER_LENGTH, _PER_PEAK = ONE / _LONGEST, ONE / _LARGEST

SHORTS = ir.VectorType(ir.IntType(16), 2 * PANEL)
"""A word for each of a panel's columns."""

Left = tuple[Pointer, int, int, int]
"""Rows of words: the first; the steps to the next row, to a row's next word, and to its scale."""
Right = tuple[Pointer, Pointer]
"""A panel's words, and its columns' scales."""
Reader = Callable[..., Iterator[ir.Value]]
"""Emits a turn of a tile's loop: its prefetching, and the reading of some rows of words."""


@inline
def scales_for(peaks: Lanes, squares: Lanes) -> Lanes:
    """Of a block in each lane, from its largest magnitude and its sum of squares."""
    least = lanes.at_least(peaks * _PER_PEAK, _LEAST_SCALE)
    return lanes.at_least(lanes.root(squares) * _PER_LENGTH, least) + squares * ZERO


@inline
def scale_of(x: Pointer, count: int) -> np.float32:
    """Of one block of whole `Lanes`. Like those, it is NaN unless the squares' sum is finite."""
    peaks = squares = lanes.full(ZERO)
    for i in range(0, count, PANEL):
        part = lanes.load(x + i)
        peaks, squares = lanes.at_least(peaks, lanes.magnitude(part)), squares + part * part
    total = lanes.total(squares)
    least = max(lanes.highest(peaks) * _PER_PEAK, _LEAST_SCALE)
    return max(np.sqrt(total) * _PER_LENGTH, least) + total * ZERO


@inline
def round_block(words: Pointer, x: Pointer, count: int) -> None:
    """The scale goes after the words."""
    words[count // 2] = own = scale_of(x, count)
    for i in range(0, count, PANEL):
        lanes.store_int16(words + i // 2, lanes.load(x + i) * (ONE / own))


def pair_products(builder: ir.IRBuilder, columns: ir.Value, word: ir.Value) -> ir.Value:
    """Each column's two integers times a word's two int16, summed."""
    wide = ir.VectorType(WORD, 2 * PANEL)
    left = builder.bitcast(splat(builder, builder.bitcast(word, WORD), PANEL), SHORTS)
    products = builder.mul(builder.sext(left, wide), builder.sext(columns, wide))
    places = (list(range(first, 2 * PANEL, 2)) for first in (0, 1))
    even, odd = (shuffle(builder, products, products, each) for each in places)
    return builder.add(even, odd)


def _emit_tile(
    builder: ir.IRBuilder, rows: int, read: Reader, turn_words: int, values: Any
) -> None:
    *operands, words = values
    result, earlier, left, right, ahead = (cgutils.unpack_tuple(builder, one) for one in operands)
    (a, a_stride, a_step, to_scale), (b, scales) = left, right

    def row_of(start: ir.Value, stride: ir.Value, row: int) -> ir.Value:
        return builder.gep(start, [builder.mul(WORD64(row), stride)])

    sums = [cgutils.alloca_once_value(builder, WORDS(None)) for _ in range(rows)]
    with cgutils.for_range(builder, builder.udiv(words, WORD64(turn_words))) as turn:
        for number, columns in enumerate(read(builder, b, turn.index, *ahead)):
            word = builder.add(builder.mul(turn.index, WORD64(turn_words)), WORD64(number))
            first = builder.gep(a, [builder.mul(word, a_step)])
            for row, total in enumerate(sums):
                pair = builder.load(row_of(first, a_stride, row))
                products = pair_products(builder, columns, pair)
                builder.store(builder.add(builder.load(total), products), total)
    column_scales = builder.load(vector_at(builder, scales, WORD64(0), PANEL), align=4)
    for row, total in enumerate(sums):
        source, target = (
            vector_at(builder, row_of(start, stride, row), WORD64(0), PANEL)
            for start, stride in (earlier, result)
        )
        value = cgutils.alloca_once_value(builder, builder.load(source, align=4))
        own = builder.load(row_of(builder.gep(a, [to_scale]), a_stride, row))
        term = scale(builder, builder.sitofp(builder.load(total), ROW), column_scales)
        accumulate(builder, value, term, splat(builder, own, PANEL))
        builder.store(builder.load(value), target, align=4)


@inline
def _below(rows: Rows, count: int) -> Rows:
    start, stride = rows
    return start + count * stride, stride


def multiplier(tile_rows: int, read: Reader, turn_words: int) -> Callable[..., None]:
    """A `multiply` whose tiles have at most so many rows, and `read` so many words in a turn."""

    @intrinsic
    def tile(
        typing: Any, rows: Any, c: Any, earlier: Any, a: Any, b: Any, ahead: Any, words: Any
    ) -> Any:
        def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
            count, *operands = values
            for height in each_height(builder, count, tile_rows):
                _emit_tile(builder, height, read, turn_words, operands)

        return types.void(types.intp, c, earlier, a, b, ahead, types.intp), emit

    @helper
    def tiles(
        c: Rows, earlier: Rows, a: Left, b: Right, rows: int, words: int, ahead: Rows
    ) -> None:
        count = (rows + tile_rows - 1) // tile_rows
        (start, stride, step, to_scale), (upcoming, size) = a, ahead
        pace = (size + count * words - 1) // (count * words)
        least, taller = divmod(rows, count)
        row = 0
        for number in range(count):
            height = least + 1 if number < taller else least
            left = start + row * stride, stride, step, to_scale
            fetched = upcoming + number * words * pace, pace
            tile(height, _below(c, row), _below(earlier, row), left, b, fetched, words)
            row += height

    return tiles


def _read_words(
    builder: ir.IRBuilder, b: ir.Value, turn: ir.Value, ahead: ir.Value, pace: ir.Value
) -> Iterator[ir.Value]:
    fetch(builder, ahead, builder.mul(turn, pace))
    yield builder.load(builder.gep(builder.bitcast(b, SHORTS.as_pointer()), [turn]), align=4)


multiply = multiplier(TILE_ROWS, _read_words, 1)
"""(c, earlier, a, b, rows, words, ahead): c[rows, PANEL] = earlier + a b, for one block.

`ahead` is where to prefetch meanwhile, and how many words.
"""
