"""Paged attention: rotate and append, then one online-softmax kernel for every kind of row.

A task is a block of the queries that share a key head: a decode row's group, or some tokens of a
prompt. It walks the row's pages a chunk at a time, widening into scratch that stays in the core's
cache, so a key is read from memory once for all those queries. MLA is the case of one key head
whose values are the start of its keys.
"""

import numpy as np
import torch
from torch import Tensor

from baton.kernels.cpu.jit import helper, kernel
from baton.kernels.cpu.memory import Pointer, View, at, present, stride, view
from baton.kernels.cpu.pointwise import TOKEN_GRAIN
from baton.kernels.cpu.vectors import (
    ONE,
    PANEL,
    SQUARE,
    TILE_ROWS,
    ZERO,
    exp,
    larger,
    multiply,
    prefetch,
    transpose,
)
from baton.kernels.interface import AttentionShape, Batch, LatentShape

_QUERIES = 16 * TILE_ROWS
"""The most in a task."""
_CHUNK = 8 * PANEL
"""Keys between updates of the softmax."""
_LOWEST = np.finfo(np.float32).min


class _Paged:
    def __init__(
        self,
        shape: AttentionShape | LatentShape,
        kv_heads: int,
        key_dim: int,
        value_dim: int,
        threads: int,
    ) -> None:
        self._threads = threads
        self._heads, self._kv_heads, self._value_dim = shape.heads, kv_heads, value_dim
        self._sizes = (kv_heads, shape.heads // kv_heads, key_dim, value_dim, shape.page_size)
        self._scale = np.float32(shape.scale)
        width = -(-key_dim // PANEL) * PANEL
        # For each thread: queries, weighted values, scores, each query's peak score and total
        # weight, widened entries, and a panel of keys.
        shapes = [(_QUERIES, width)] * 2 + [(_QUERIES, _CHUNK), (2, _QUERIES)]
        shapes += [(_CHUNK, width), (width, PANEL)]
        self._scratch = [torch.zeros(threads, *shape, dtype=torch.float32) for shape in shapes]
        self._scratch_views = tuple(map(view, self._scratch))

    def prepare(self, batch: Batch) -> None:
        rows, group = batch.rows, self._heads // self._kv_heads
        blocks = []
        for row, length in enumerate(rows.lengths.tolist()):
            start, end = rows.starts[row : row + 2].tolist()
            for first in range(start * group, end * group, _QUERIES):
                blocks.append((row, first, min(_QUERIES, end * group - first), length - end))
        # A prompt's last blocks are its slowest, so threads finish together if those go first.
        self._blocks = torch.from_numpy(np.array(blocks[::-1], np.int64))
        self._pages = torch.from_numpy(np.array(rows.pages, np.int32, order="C"))

    def _attend(self, query: Tensor, cache: Tensor, value_offset: int) -> Tensor:
        result = query.new_empty((query.shape[0], self._heads, self._value_dim))
        _attend(
            self._blocks.shape[0] * self._kv_heads,
            self._threads,
            *(view(result), view(query), view(cache), view(self._blocks), view(self._pages)),
            *(self._scratch_views, self._sizes, value_offset, self._scale),
        )
        return result


class PagedAttention(_Paged):
    def __init__(self, shape: AttentionShape, threads: int) -> None:
        super().__init__(shape, shape.kv_heads, shape.head_dim, shape.head_dim, threads)
        self._shape = shape

    def attend(self, qkv: Tensor, rotation: Tensor | None, cache: Tensor, batch: Batch) -> Tensor:
        shape = self._shape
        _append_keys_values(
            qkv.shape[0],
            self._threads,
            *(view(qkv), view(rotation), view(cache), view(batch.pages), view(batch.offsets)),
            *(shape.heads, shape.kv_heads, shape.head_dim),
        )
        return self._attend(qkv, cache, cache.stride(2)).flatten(1)


class PagedLatentAttention(_Paged):
    def __init__(self, shape: LatentShape, threads: int) -> None:
        super().__init__(shape, 1, shape.rank + shape.rope_dim, shape.rank, threads)
        self._shape = shape

    def attend(
        self,
        query: Tensor,
        query_rope: Tensor,
        latent: Tensor,
        key_rope: Tensor,
        rotation: Tensor | None,
        cache: Tensor,
        batch: Batch,
    ) -> Tensor:
        shape = self._shape
        query, key = torch.cat([query, query_rope], -1), torch.cat([latent, key_rope], -1)
        _append_latents(
            query.shape[0],
            self._threads,
            *(view(query), view(key), view(rotation), view(cache)),
            *(view(batch.pages), view(batch.offsets)),
            *(shape.heads, shape.rank, shape.rope_dim, shape.interleaved),
        )
        return self._attend(query, cache, 0)


@helper
def _copy(target: Pointer, source: Pointer, count: int) -> None:
    for i in range(count):
        target[i] = source[i]


@helper
def _rotate(x: Pointer, rotation: View, token: int, dim: int, interleaved: bool) -> None:
    if not present(rotation):
        return
    cos, sin = at(rotation, token, 0), at(rotation, token, 1)
    step, partner = (2, x + 1) if interleaved else (1, x + dim // 2)
    for i in range(dim // 2):
        first, second = x[i * step], partner[i * step]
        x[i * step] = first * cos[i] - second * sin[i]
        partner[i * step] = second * cos[i] + first * sin[i]


@kernel(TOKEN_GRAIN)
def _append_keys_values(
    token: int,
    thread: int,
    qkv: View,
    rotation: View,
    cache: View,
    pages: View,
    offsets: View,
    heads: int,
    kv_heads: int,
    dim: int,
) -> None:
    for head in range(heads + kv_heads):
        _rotate(at(qkv, token, head), rotation, token, dim, False)
    page, offset = at(pages, token)[0], at(offsets, token)[0]
    for head in range(2 * kv_heads):
        entry = at(cache, page, head % kv_heads, head // kv_heads) + offset * dim
        _copy(entry, at(qkv, token, heads + head), dim)


@kernel(TOKEN_GRAIN)
def _append_latents(
    token: int,
    thread: int,
    query: View,
    key: View,
    rotation: View,
    cache: View,
    pages: View,
    offsets: View,
    heads: int,
    rank: int,
    rope_dim: int,
    interleaved: bool,
) -> None:
    for head in range(heads):
        _rotate(at(query, token, head) + rank, rotation, token, rope_dim, interleaved)
    _rotate(at(key, token) + rank, rotation, token, rope_dim, interleaved)
    entry = at(cache, at(pages, token)[0], 0, at(offsets, token)[0])
    _copy(entry, at(key, token), rank + rope_dim)


@helper
def _widen_entries(
    target: Pointer, width: int, source: tuple[Pointer, ...], first: int, end: int, dim: int
) -> None:
    """Copy `dim` elements of a row's entries from `first` up to `end`, `width` apart."""
    base, page_stride, pages, page_size, entry_dim = source
    while first < end:
        offset = first % page_size
        count = min(page_size - offset, end - first)
        entries = base + pages[first // page_size] * page_stride + offset * entry_dim
        if dim == width and dim == entry_dim:
            _copy(target, entries, count * dim)
        else:
            for i in range(count):
                _copy(target + i * width, entries + i * entry_dim, dim)
        target, first = target + count * width, first + count


@helper
def _prefetch_entries(source: tuple[Pointer, ...], first: int, end: int) -> None:
    base, page_stride, pages, page_size, entry_dim = source
    if first < end:
        offset = first % page_size
        entries = base + pages[first // page_size] * page_stride + offset * entry_dim
        prefetch(entries, min(page_size - offset, PANEL) * entry_dim)


@helper
def _update_softmax(
    scores: Pointer, visible: int, peak: Pointer, total: Pointer, mixed: Pointer, dim: int
) -> None:
    """Turn a query's scores for a chunk into weights, and rescale its sums so far to match."""
    for i in range(max(visible, 0), _CHUNK):
        scores[i] = -np.inf
    highest = peak[0]
    for i in range(_CHUNK):
        highest = larger(highest, scores[i])
    weight = ZERO
    for i in range(_CHUNK):
        scores[i] = exp(scores[i] - highest)
        weight += scores[i]
    if highest > peak[0]:
        shrink = exp(peak[0] - highest)
        peak[0], total[0] = highest, total[0] * shrink
        for i in range(dim):
            mixed[i] *= shrink
    total[0] += weight


@kernel()
def _attend(
    task: int,
    thread: int,
    result: View,
    query: View,
    cache: View,
    blocks: View,
    pages: View,
    scratch: tuple[View, ...],
    sizes: tuple[int, ...],
    value_offset: int,
    scale: np.float32,
) -> None:
    """A key head's queries are numbered token * group + head; token + shift is a position."""
    kv_heads, group, key_dim, value_dim, page_size = sizes
    block, kv_head = at(blocks, task // kv_heads), task % kv_heads
    row, first, count, shift = block[0], block[1], block[2], block[3]
    queries, mixed, scores = at(scratch[0], thread), at(scratch[1], thread), at(scratch[2], thread)
    peaks, totals = at(scratch[3], thread, 0), at(scratch[3], thread, 1)
    entries, panel = at(scratch[4], thread), at(scratch[5], thread)
    width = (key_dim + PANEL - 1) // PANEL * PANEL
    paging = stride(cache), at(pages, row), page_size, key_dim
    keys = (at(cache, 0, kv_head), *paging)
    values = (at(cache, 0, kv_head) + value_offset, *paging)

    for q in range(count):
        source = at(query, (first + q) // group, kv_head * group + (first + q) % group)
        for i in range(key_dim):
            queries[q * width + i], mixed[q * width + i] = source[i] * scale, ZERO
        peaks[q], totals[q] = _LOWEST, ZERO

    length = (first + count - 1) // group + shift + 1
    for start in range(0, length, _CHUNK):
        end = min(start + _CHUNK, length)
        for key in range(start, end, PANEL):
            _widen_entries(entries, width, keys, key, min(key + PANEL, end), key_dim)
            _prefetch_entries(keys, key + 2 * PANEL, length)
            for i in range(0, key_dim, SQUARE):
                for j in range(0, PANEL, SQUARE):
                    transpose(panel + i * PANEL + j, PANEL, entries + j * width + i, width)
            _prefetch_entries(values, key, length)
            target = scores + (key - start)
            multiply(target, _CHUNK, queries, width, panel, PANEL, count, key_dim, False)
        for q in range(count):
            visible = (first + q) // group + shift + 1 - start
            sums = mixed + q * width
            _update_softmax(scores + q * _CHUNK, visible, peaks + q, totals + q, sums, value_dim)
        _widen_entries(entries, width, values, start, end, value_dim)
        for i in range(0, value_dim, PANEL):
            multiply(mixed + i, width, scores, _CHUNK, entries + i, width, count, end - start, True)

    for q in range(count):
        target = at(result, (first + q) // group, kv_head * group + (first + q) % group)
        share = ONE / totals[q]
        for i in range(value_dim):
            target[i] = mixed[q * width + i] * share
