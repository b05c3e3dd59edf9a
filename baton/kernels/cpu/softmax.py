"""The three steps of an online softmax, over a chunk of keys that may be anywhere in a cache."""

import numpy as np

from baton.kernels.cpu import vectors
from baton.kernels.cpu.jit import helper
from baton.kernels.cpu.memory import Pointer
from baton.kernels.cpu.pointwise import copy
from baton.kernels.cpu.vectors import DOTS, FEW_ROWS, PANEL, SQUARE, Rows, exp

CHUNK = 128
"""Keys between updates of the softmax."""
_FEW_QUERIES = 3 * FEW_ROWS
"""For so few, transposing the keys would cost more than it saves."""
_RUN = 8
"""Values that few queries mix at a time, so that memory is read nearly in order."""
_LINE = 32
"""16-bit numbers in a cache line."""
LOWEST = np.finfo(np.float32).min
PEAK, TOTAL = range(2)
"""A query's running softmax: its highest score, and the sum of its weights."""


@helper
def _fetch(cache: Pointer, offsets: Pointer, depth: int, dim: int, done: int, count: int) -> None:
    """Prefetch `count` more of a chunk's entries, far apart: memory serves one run more slowly."""
    for run in range(count):
        entry = cache + offsets[(run * depth + done) // count]
        for i in range(0, dim, _LINE):
            vectors.prefetch(entry + i)


@helper
def _pack_keys(panel: Pointer, cache: Pointer, keys: Pointer, dim: int) -> None:
    """Turn PANEL keys into columns."""
    whole = dim - dim % SQUARE
    for first in range(0, PANEL, SQUARE):
        for i in range(0, whole, SQUARE):
            vectors.transpose(panel + i * PANEL + first, cache + i, keys + first)
    for i in range(whole, dim):
        for key in range(PANEL):
            panel[i * PANEL + key] = cache[keys[key] + i]


@helper
def score_keys(
    scores: Pointer,
    queries: Pointer,
    keys: Rows,
    upcoming: Pointer,
    panel: Pointer,
    sizes: tuple[int, ...],
) -> None:
    """scores = queries keys, while the upcoming keys are fetched."""
    cache, offsets = keys
    count, depth, dim = sizes
    if count <= _FEW_QUERIES and dim % SQUARE == 0:
        for key in range(0, depth, DOTS):
            _fetch(cache, upcoming, depth, dim, key, DOTS)
            for q in range(0, count, FEW_ROWS):
                target, left = (scores + q * CHUNK + key, CHUNK), (queries + q * dim, dim)
                vectors.dots(min(FEW_ROWS, count - q), target, left, (cache, offsets + key))
        return
    for key in range(0, depth, PANEL):
        _pack_keys(panel, cache, offsets + key, dim)
        target, ahead = (scores + key, CHUNK), (cache + upcoming[key], PANEL)
        vectors.multiply(target, (queries, dim), (panel, PANEL), count, dim, False, ahead, 0)


@helper
def update_softmax(
    scores: Pointer, visible: tuple[int, int], running: Pointer, mixed: Pointer, dim: int
) -> None:
    """Turn a query's scores for a chunk into weights, and rescale its sums so far to match."""
    first, end = visible
    for i in range(min(first, CHUNK)):
        scores[i] = -np.inf
    for i in range(max(end, 0), CHUNK):
        scores[i] = -np.inf
    peak, total = running[PEAK], running[TOTAL]
    highest = peak
    for i in range(CHUNK):
        highest = vectors.larger(highest, scores[i])
    if highest > peak:
        shrink = exp(peak - highest)
        total *= shrink
        for i in range(dim):
            mixed[i] *= shrink
    for i in range(CHUNK):
        scores[i] = exp(scores[i] - highest)
        total += scores[i]
    running[PEAK], running[TOTAL] = highest, total


@helper
def mix_values(
    mixed: Rows,
    weights: Pointer,
    values: Rows,
    upcoming: Pointer,
    panel: Pointer,
    sizes: tuple[int, ...],
) -> None:
    """mixed += weights values, while the upcoming values are fetched."""
    (sums, width), (cache, offsets) = mixed, values
    count, depth, dim = sizes
    whole = dim - dim % PANEL
    paired = dim - dim % (2 * PANEL) if count <= FEW_ROWS else 0
    few = count <= _FEW_QUERIES
    step = _RUN if few else depth
    for key in range(0, depth, step):
        left = weights + key, CHUNK
        run = min(step, depth - key)
        if few:
            _fetch(cache, upcoming, depth, dim, key, _RUN)
        for i in range(0, whole, PANEL):
            # Or each pass fetches a share of the values whole. Memory is slow to give parts.
            ahead = (cache, 0) if few else (cache + upcoming[i * run // dim], PANEL)
            target, right = (sums + i, width), (cache + i, offsets + key)
            if i >= paired:
                vectors.multiply(target, left, right, count, run, True, ahead, 0)
            elif i % (2 * PANEL) == 0:
                vectors.paired_tile(count, target, left, right, ahead, run, True)
    if whole < dim:
        # A whole panel would read past the end of each value.
        for key in range(depth):
            copy(panel + key * PANEL, cache + offsets[key] + whole, dim - whole)
        left, packed = (weights, CHUNK), (panel, PANEL)
        vectors.multiply((sums + whole, width), left, packed, count, depth, True, packed, 0)
