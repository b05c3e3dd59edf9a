"""The online softmax for many queries, in int16.

The queries are the columns of panels, and a chunk's keys and values are rounded once for them all.
So nothing in the cache is transposed, and each query's softmax stays in one lane.
"""

import math

import numpy as np
import torch
from torch import Tensor

from baton.kernels.cpu import vectors
from baton.kernels.cpu.int16 import blocks, lanes
from baton.kernels.cpu.int16.lanes import Lanes
from baton.kernels.cpu.jit import helper, inline
from baton.kernels.cpu.memory import Pointer, on_stack
from baton.kernels.cpu.softmax import CHUNK, LOWEST
from baton.kernels.cpu.vectors import ONE, PANEL, ZERO, Rows

LOG2_E = np.float32(1 / math.log(2))
"""Scores are in powers of two."""
_SCALE, _PEAK, _TOTAL, _QUERY = (row * PANEL for row in range(4))
"""A panel's state, by rows: its queries' scales, highest scores and sums of weights, the queries'
words, and then the sums of values."""
_ROUNDER = np.float32(1.5 * 2**23 + 127)
_FLOOR, _HIDDEN = np.float32(-60), np.float32(-np.inf)
_SERIES = np.polynomial.Chebyshev.interpolate(np.exp2, 4, (-0.5, 0.5))
_C0, _C1, _C2, _C3, _C4 = map(np.float32, _SERIES.convert(kind=np.polynomial.Polynomial).coef)

_scores, _row = on_stack(CHUNK * PANEL), on_stack(PANEL)


def scratch(threads: int, queries: int, key_dim: int, value_dim: int) -> tuple[Tensor, ...]:
    """Each thread's panels, and its rounded keys and values."""
    sizes = (
        (queries // PANEL, _QUERY + (key_dim // 2 + value_dim) * PANEL),
        (CHUNK, key_dim // 2 + 1),
        (CHUNK // 2 + 1, value_dim),
    )
    return tuple(torch.zeros(threads, *size, dtype=torch.float32) for size in sizes)


@inline
def _sums(panel: Pointer, key_dim: int) -> Pointer:
    return panel + _QUERY + key_dim // 2 * PANEL


@inline
def _exp2(x: Lanes) -> Lanes:
    """Within 4e-6, for x up to 0. It is level below `_FLOOR`, which is too little to count."""
    x = lanes.at_least(x, _FLOOR)
    rounded = x + _ROUNDER
    r = x - (rounded - _ROUNDER)
    return (_C0 + r * (_C1 + r * (_C2 + r * (_C3 + r * _C4)))) * lanes.shifted(rounded)


@helper
def clear(panel: Pointer, key_dim: int, value_dim: int) -> None:
    for i in range(_QUERY + (key_dim // 2 + value_dim) * PANEL):
        panel[i] = ZERO
    lanes.store(panel + _PEAK, lanes.full(LOWEST))


@helper
def set_query(panel: Pointer, column: int, query: Pointer, dim: int, words: Pointer) -> None:
    """`words` is scratch."""
    blocks.round_block(words, query, dim)
    panel[_SCALE + column] = words[dim // 2]
    for i in range(dim // 2):
        panel[_QUERY + i * PANEL + column] = words[i]


@inline
def set_sink(panel: Pointer, column: int, sink: np.float32) -> None:
    panel[_PEAK + column], panel[_TOTAL + column] = sink * LOG2_E, ONE


@helper
def round_keys(words: Pointer, keys: Rows, upcoming: Pointer, depth: int, dim: int) -> None:
    cache, offsets = keys
    for key in range(depth):
        blocks.round_block(words + key * (dim // 2 + 1), cache + offsets[key], dim)
        for i in range(0, dim, PANEL):
            vectors.prefetch(cache + upcoming[key] + i)


@helper
def round_values(words: Pointer, values: Rows, upcoming: Pointer, depth: int, dim: int) -> None:
    """A block is one dimension of the chunk's values. The last row of `words` has the scales."""
    cache, offsets = values
    for i in range(0, dim, PANEL):
        peaks = squares = lanes.full(ZERO)
        for key in range(depth):
            part = lanes.load(cache + offsets[key] + i)
            peaks, squares = lanes.at_least(peaks, lanes.magnitude(part)), squares + part * part
        scales = blocks.scales_for(peaks, squares)
        lanes.store(words + CHUNK // 2 * dim + i, scales)
        factors = ONE / scales
        for key in range(0, depth, 2):
            first = lanes.load(cache + offsets[key] + i) * factors
            second = lanes.load(cache + offsets[key + 1] + i) * factors
            lanes.store(words + key // 2 * dim + i, lanes.paired(first, second))
            vectors.prefetch(cache + upcoming[key] + i)
            vectors.prefetch(cache + upcoming[key + 1] + i)


@helper
def update(
    panel: Pointer,
    keys: Pointer,
    values: Pointer,
    ends: Pointer,
    window: int,
    sizes: tuple[int, ...],
) -> None:
    """Attend to an even `depth` of keys. Query i sees the `window` before key number ends[i]."""
    depth, key_dim, value_dim = sizes
    scores, row, words, nothing = _scores(), _row(), key_dim // 2, (panel, 0)
    lanes.store(row, lanes.full(ZERO))
    left, queries = (keys, words + 1, 1, words), (panel + _QUERY, panel + _SCALE)
    blocks.multiply((scores, PANEL), (row, 0), left, queries, depth, words, nothing)
    if ends[0] < depth or ends[PANEL - 1] > window:
        _mask(scores, lanes.load(ends), np.float32(window), depth)
    shrink = _weigh(scores, row, panel, depth)
    sums = _sums(panel, key_dim)
    for i in range(0, value_dim * PANEL, PANEL):
        lanes.store(sums + i, lanes.load(sums + i) * shrink)
    left, target = (values, 1, value_dim, CHUNK // 2 * value_dim), (sums, PANEL)
    blocks.multiply(target, target, left, (scores, row), value_dim, depth // 2, nothing)


@inline
def _mask(scores: Pointer, ends: Lanes, window: np.float32, depth: int) -> None:
    for key in range(depth):
        own, number = scores + key * PANEL, np.float32(key)
        seen = lanes.where_less(number, ends, lanes.load(own), _HIDDEN)
        lanes.store(own, lanes.where_less(number, ends - window, _HIDDEN, seen))


@inline
def _weigh(scores: Pointer, scales: Pointer, panel: Pointer, depth: int) -> Lanes:
    """Turn scores into the words and scales of weights. Returns what earlier sums shrink by."""
    earlier = peak = other = lanes.load(panel + _PEAK)
    for i in range(0, depth * PANEL, 2 * PANEL):
        peak = lanes.at_least(peak, lanes.load(scores + i))
        other = lanes.at_least(other, lanes.load(scores + i + PANEL))
    highest = lanes.at_least(peak, other)
    total = squares = lanes.full(ZERO)
    for i in range(0, depth * PANEL, PANEL):
        weight = _exp2(lanes.load(scores + i) - highest)
        lanes.store(scores + i, weight)
        total, squares = total + weight, squares + weight * weight
    own = blocks.scales_for(lanes.root(squares), squares)
    factors = ONE / own
    for i in range(0, depth * PANEL, 2 * PANEL):
        first, second = lanes.load(scores + i), lanes.load(scores + i + PANEL)
        lanes.store(scores + i // 2, lanes.paired(first * factors, second * factors))
    shrink = _exp2(earlier - highest)
    lanes.store(scales, own)
    lanes.store(panel + _PEAK, highest)
    lanes.store(panel + _TOTAL, lanes.load(panel + _TOTAL) * shrink + total)
    return shrink


@helper
def read_result(
    output: Pointer, panel: Pointer, column: int, key_dim: int, value_dim: int, scale: np.float32
) -> None:
    sums, share = _sums(panel, key_dim) + column, scale / panel[_TOTAL + column]
    for i in range(value_dim):
        output[i] = sums[i * PANEL] * share
