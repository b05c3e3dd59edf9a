"""Sparse attention: pool and cache keys, score them for the indexer, and attend to the chosen."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from baton.kernels.cpu import vectors
from baton.kernels.cpu.jit import helper, inline, kernel
from baton.kernels.cpu.memory import Pointer, View, at, present, view
from baton.kernels.cpu.pointwise import TOKEN_GRAIN
from baton.kernels.cpu.rope import rotate_in_place
from baton.kernels.cpu.softmax import (
    CHUNK,
    LOWEST,
    PEAK,
    TOTAL,
    mix_values,
    score_keys,
    update_softmax,
)
from baton.kernels.cpu.thread_pool import ThreadPool
from baton.kernels.cpu.vectors import ONE, PANEL, TILE_ROWS, ZERO, exp
from baton.kernels.sparse import KeyChoice, PagedKeys, Selection

_MOST_HEADS = 72
"""In a task of attention."""
_TILE = 16
"""How many tokens' index scores exist at a time."""
_SCORES = 2**24
_THREAD_SCRATCH = 2**19
_SIGN = -(2**31)

Keys = tuple[View, View, View, int, int]
"""The cache, the table's pages and starts, the page size, and how many tokens a key stands for."""


def _keys(keys: PagedKeys) -> Keys:
    table = keys.table
    return view(keys.cache), view(table.pages), view(table.starts), table.page_size, keys.every


class CpuSparse:
    """The sparse-attention methods of `CpuKernels`."""

    pool: ThreadPool

    def allocate_sparse_scratch(self) -> None:
        """It holds nothing between kernels, and costs no memory until it is written."""
        self._scores = torch.empty(_SCORES, dtype=torch.float32)
        self._scratch = torch.empty(self.pool.size, _THREAD_SCRATCH, dtype=torch.float32)
        self._offsets = torch.empty(self.pool.size, 2, CHUNK, dtype=torch.int64)

    def rotate(self, x: Tensor, rotation: Tensor, interleaved: bool) -> None:
        tokens, heads, dim = x.shape
        self.pool.run(rotate_in_place, tokens, x, rotation, heads, dim, interleaved, overwrites=x)

    def write_keys(self, x: Tensor, keys: PagedKeys) -> None:
        factor = np.float32(1 / keys.scale)
        self.pool.run(_write, len(x), x, _keys(keys), keys.table.positions, x.shape[1], factor)

    def pool_keys(self, raw: PagedKeys, bias: Tensor, dim: int) -> Tensor:
        positions = raw.table.positions
        result = bias.new_empty(len(positions), dim)
        scratch, sizes = self._thread_scratch(2 * dim), (*bias.shape, dim)
        self.pool.run(_pool, len(result), result, _keys(raw), positions, bias, scratch, sizes)
        return result

    def choose_keys(self, query: Tensor, weights: Tensor, keys: PagedKeys, count: int) -> KeyChoice:
        tokens, heads, dim = query.shape
        query, positions, most = query.contiguous(), keys.table.positions, keys.most
        numbers = query.new_empty(tokens, count, dtype=torch.int32)
        counts = query.new_empty(tokens, dtype=torch.int32)
        tile = min(_TILE, _SCORES // most)
        scores = self._scores[: tile * most].view(tile, most)
        scratch = self._thread_scratch(heads * CHUNK + dim * PANEL)
        for first in range(0, tokens, tile):
            some, limits = min(tile, tokens - first), (first, keys.every, most, count)
            parts = -(-4 * self.pool.size // some)
            self.pool.run(
                _score, some * parts, scores, query, weights, _keys(keys), positions, limits,
                scratch, self._offsets, (parts, heads, dim),
            )  # fmt: skip
            bits = scores.view(torch.int32)
            self.pool.run(_select, some, numbers, counts, bits, positions, limits)
        return KeyChoice(numbers, counts)

    def attend_keys(
        self,
        query: Tensor,
        selections: Sequence[Selection],
        scale: float,
        value_dim: int,
        sinks: Tensor | None = None,
    ) -> Tensor:
        tokens, heads, dim = query.shape
        result = query.new_empty(tokens, heads, value_dim)
        blocks = max(-(-heads // _MOST_HEADS), min(self.pool.size // tokens, heads // TILE_ROWS))
        block = -(-heads // blocks)
        sources = [(_keys(keys), view(one.numbers), view(one.counts)) for keys, one in selections]
        stored = selections[0][0].scale
        scratch = self._thread_scratch((block + PANEL) * (dim + value_dim + PANEL + CHUNK + 2))
        self.pool.run(
            _attend, tokens * -(-heads // block), result, query, (sources[0], sources[-1]), sinks,
            scratch, self._offsets, (len(sources), heads, block, dim, value_dim),
            (np.float32(scale * stored), np.float32(stored)),
        )  # fmt: skip
        return result

    def _thread_scratch(self, size: int) -> Tensor:
        if size > _THREAD_SCRATCH:
            raise ValueError(f"a thread would need {size} numbers of scratch for such large heads")
        return self._scratch


@inline
def _offset(keys: Keys, token: int, number: int) -> int:
    """Of a key, from the cache's start."""
    cache, pages, starts, page_size, every = keys
    _tag, _address, page_stride, key_stride, _ = cache
    index, place = divmod((number + 1) * every - 1, page_size)
    page = at(pages, 0)[at(starts, token)[0] + index]
    return page * page_stride + place // every * key_stride


@kernel(TOKEN_GRAIN)
def _write(
    token: int, thread: int, x: View, keys: Keys, positions: View, dim: int, factor: np.float32
) -> None:
    cache, _pages, _starts, _page_size, every = keys
    position = at(positions, token)[0]
    if (position + 1) % every == 0:
        target, source = at(cache, 0) + _offset(keys, token, position // every), at(x, token)
        for i in range(dim):
            target[i] = source[i] * factor


@kernel(TOKEN_GRAIN)
def _pool(
    token: int,
    thread: int,
    result: View,
    raw: Keys,
    positions: View,
    bias: View,
    scratch: View,
    sizes: tuple[int, int, int],
) -> None:
    group, width, dim = sizes
    end, pooled = at(positions, token)[0] + 1, at(result, token)
    peaks, totals = at(scratch, thread), at(scratch, thread) + dim
    for i in range(dim):
        pooled[i], peaks[i], totals[i] = ZERO, LOWEST, ZERO
    if end % group:
        return
    for weighing in range(2):
        for position in range(max(0, end - group * width // dim), end):
            first = width - dim if position >= end - group else 0
            values = at(raw[0], 0) + _offset(raw, token, position) + first
            gates, biases = values + width, at(bias, position % group) + first
            if weighing:
                for i in range(dim):
                    weight = exp(gates[i] + biases[i] - peaks[i])
                    totals[i] += weight
                    pooled[i] += weight * values[i]
            else:
                for i in range(dim):
                    peaks[i] = vectors.larger(peaks[i], gates[i] + biases[i])
    for i in range(dim):
        pooled[i] /= totals[i]


@helper
def _locate(offsets: Pointer, keys: Keys, token: int, numbers: View, first: int, end: int) -> None:
    """A chunk's keys, which are consecutive if there are no `numbers`. The last one repeats."""
    for i in range(CHUNK):
        place = min(first + i, end - 1)
        offsets[i] = _offset(keys, token, at(numbers, token)[place] if present(numbers) else place)


@kernel()
def _score(
    task: int,
    thread: int,
    scores: View,
    query: View,
    weights: View,
    keys: Keys,
    positions: View,
    limits: tuple[int, int, int, int],
    scratch: View,
    offsets: View,
    sizes: tuple[int, int, int],
) -> None:
    """A task has a part of a token's keys."""
    first_token, every, most, count = limits
    parts, heads, dim = sizes
    token = first_token + task // parts
    seen = min(most, (at(positions, token)[0] + 1) // every)
    size = (seen + parts * CHUNK - 1) // (parts * CHUNK) * CHUNK
    first, end = task % parts * size, min(seen, (task % parts + 1) * size)
    if seen <= count or first >= end:
        return
    products, panel = at(scratch, thread), at(scratch, thread) + heads * CHUNK
    here, upcoming = at(offsets, thread, 0), at(offsets, thread, 1)
    consecutive = np.int32(0), 0, 0, 0, 0
    _locate(here, keys, token, consecutive, first, end)
    for start in range(first, end, CHUNK):
        depth = min(CHUNK, end - start)
        _locate(upcoming, keys, token, consecutive, start + CHUNK, end)
        shape = heads, depth, dim
        score_keys(products, at(query, token), (at(keys[0], 0), here), upcoming, panel, shape)
        target = at(scores, task // parts) + start
        for i in range(depth):
            target[i] = ZERO
        for head in range(heads):
            weight, row = at(weights, token)[head], products + head * CHUNK
            for i in range(depth):
                target[i] += weight * vectors.larger(row[i], ZERO)
        here, upcoming = upcoming, here


@helper
def _count_from(ranks: Pointer, length: int, least: np.int32) -> np.int32:
    total = np.int32(0)
    for i in range(length):
        total += np.int32(ranks[i] >= least)
    return total


@kernel()
def _select(
    task: int,
    thread: int,
    numbers: View,
    counts: View,
    bits: View,
    positions: View,
    limits: tuple[int, int, int, int],
) -> None:
    """Finds the lowest score that is kept, a bit at a time. Then one pass takes the keys."""
    first_token, every, most, count = limits
    token = first_token + task
    seen = min(most, (at(positions, token)[0] + 1) // every)
    chosen, ranks = at(numbers, token), at(bits, task)
    at(counts, token)[0] = min(seen, count)
    if seen <= count:
        for i in range(seen):
            chosen[i] = i
        return
    for i in range(seen):  # Whole numbers in the order of the scores.
        ranks[i] = ranks[i] if ranks[i] >= 0 else _SIGN - ranks[i]
    lowest = _SIGN
    for bit in range(31, -1, -1):
        if _count_from(ranks, seen, np.int32(lowest + (1 << bit))) >= count:
            lowest += 1 << bit
    ties, taken = count, 0
    for i in range(seen):
        ties -= ranks[i] > lowest
    for i in range(seen):
        if ranks[i] > lowest or (ranks[i] == lowest and ties > 0):
            ties -= ranks[i] == lowest
            chosen[taken] = i
            taken += 1


@kernel()
def _attend(
    task: int,
    thread: int,
    result: View,
    query: View,
    sources: tuple[tuple[Keys, View, View], ...],
    sinks: View,
    scratch: View,
    offsets: View,
    sizes: tuple[int, int, int, int, int],
    scales: tuple[np.float32, np.float32],
) -> None:
    """A task has a block of one token's heads."""
    source_count, heads, block, dim, value_dim = sizes
    scale, value_scale = scales
    token, part = divmod(task, (heads + block - 1) // block)
    first_head, width = part * block, value_dim + -value_dim % PANEL
    count = min(block, heads - first_head)
    queries = at(scratch, thread)
    mixed = queries + block * dim
    scores = mixed + block * width
    panel = scores + block * CHUNK
    running = panel + max(dim, CHUNK) * PANEL
    here, upcoming = at(offsets, thread, 0), at(offsets, thread, 1)

    for q in range(count):
        own = at(query, token, first_head + q)
        for i in range(dim):
            queries[q * dim + i] = own[i] * scale
        running[2 * q + PEAK], running[2 * q + TOTAL] = LOWEST, ZERO
        if present(sinks):
            running[2 * q + PEAK], running[2 * q + TOTAL] = at(sinks, first_head + q)[0], ONE
    for i in range(count * width):
        mixed[i] = ZERO

    for source in range(source_count):
        keys, numbers, counts = sources[source]
        cache, length = at(keys[0], 0), np.int64(at(counts, token)[0])
        if length:
            _locate(here, keys, token, numbers, 0, length)
        for start in range(0, length, CHUNK):
            depth = min(CHUNK, length - start)
            _locate(upcoming, keys, token, numbers, start + CHUNK, length)
            score_keys(scores, queries, (cache, here), upcoming, panel, (count, depth, dim))
            for q in range(count):
                sums = mixed + q * width
                update_softmax(scores + q * CHUNK, (0, depth), running + 2 * q, sums, value_dim)
            shape = count, depth, value_dim
            mix_values((mixed, width), scores, (cache, here), upcoming, panel, shape)
            here, upcoming = upcoming, here

    for q in range(count):
        output, share = at(result, token, first_head + q), value_scale / running[2 * q + TOTAL]
        for i in range(value_dim):
            output[i] = mixed[q * width + i] * share
