"""Paged attention: rotate and append, then one online-softmax kernel for every kind of row.

A task is a block of the queries that share a key head: a decode row's group, or some tokens of a
prompt. It reads the row's pages in place, a chunk at a time, so a key comes from memory once for
all those queries. MLA is the case of one key head whose values are the start of its keys.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from baton.kernels.cpu.jit import helper, kernel
from baton.kernels.cpu.memory import Pointer, View, at, present, stride, view
from baton.kernels.cpu.pointwise import TOKEN_GRAIN, copy
from baton.kernels.cpu.vectors import (
    ONE,
    PANEL,
    SQUARE,
    TILE_ROWS,
    ZERO,
    Rows,
    exp,
    larger,
    multiply,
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
        scratch = {
            "queries": (_QUERIES, key_dim),
            "mixed values": (_QUERIES, value_dim + -value_dim % PANEL),
            "scores": (_QUERIES, _CHUNK),
            "peak score and total weight": (_QUERIES, 2),
            "panel": (max(key_dim, _CHUNK), PANEL),
        }
        self._scratch = [
            torch.zeros(threads, *size, dtype=torch.float32) for size in scratch.values()
        ]
        self._offsets = torch.zeros(threads, 2, _CHUNK, dtype=torch.int64)
        self._scratch_views = tuple(map(view, self._scratch)), view(self._offsets)

    def prepare(self, batch: Batch) -> None:
        """Cut the rows into blocks: (row, first query, queries, position minus token index).

        A key head's queries are numbered token * group + head.
        """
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
        result = query.new_empty(query.shape[0], self._heads, self._value_dim)
        _attend(
            self._blocks.shape[0] * self._kv_heads,
            self._threads,
            *(view(result), view(query), view(cache), view(self._blocks), view(self._pages)),
            *(*self._scratch_views, self._sizes, value_offset, self._scale),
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
        copy(entry, at(qkv, token, heads + head), dim)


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
    copy(entry, at(key, token), rank + rope_dim)


@helper
def _locate(offsets: Pointer, paging: tuple[Any, ...], first: int, length: int) -> None:
    """Where a chunk's keys are. Past the row's end the last one repeats: the rest may be NaN."""
    pages, page_stride, page_size, key_dim = paging
    page, place = divmod(min(first, length - 1), page_size)
    for i in range(_CHUNK):
        offsets[i] = pages[page] * page_stride + place * key_dim
        if first + i + 1 < length:
            page, place = (page, place + 1) if place + 1 < page_size else (page + 1, 0)


@helper
def _pack_keys(panel: Pointer, cache: Pointer, keys: Pointer, dim: int) -> None:
    """Turn PANEL keys into columns."""
    whole = dim - dim % SQUARE
    for first in range(0, PANEL, SQUARE):
        for i in range(0, whole, SQUARE):
            transpose(panel + i * PANEL + first, cache + i, keys + first)
    for i in range(whole, dim):
        for key in range(PANEL):
            panel[i * PANEL + key] = cache[keys[key] + i]


@helper
def _update_softmax(
    scores: Pointer, visible: int, running: Pointer, mixed: Pointer, dim: int
) -> None:
    """Turn a query's scores for a chunk into weights, and rescale its sums so far to match."""
    for i in range(max(visible, 0), _CHUNK):
        scores[i] = -np.inf
    peak, total = running[0], running[1]
    highest = peak
    for i in range(_CHUNK):
        highest = larger(highest, scores[i])
    if highest > peak:
        shrink = exp(peak - highest)
        total *= shrink
        for i in range(dim):
            mixed[i] *= shrink
    for i in range(_CHUNK):
        scores[i] = exp(scores[i] - highest)
        total += scores[i]
    running[0], running[1] = highest, total


@helper
def _mix_values(
    mixed: Rows, weights: Rows, values: Rows, upcoming: Rows, panel: Pointer, sizes: tuple[int, ...]
) -> None:
    """mixed += weights values, while the upcoming keys are fetched."""
    (sums, width), (cache, offsets), (count, depth, dim) = mixed, values, sizes
    whole = dim - dim % PANEL
    for i in range(0, whole, PANEL):
        ahead = upcoming[0] + i, upcoming[1]
        multiply((sums + i, width), weights, (cache + i, offsets), count, depth, True, ahead, 0)
    if whole < dim:
        # A whole panel would read past the end of each value.
        for key in range(depth):
            copy(panel + key * PANEL, cache + offsets[key] + whole, dim - whole)
        ahead = cache, PANEL
        multiply((sums + whole, width), weights, (panel, PANEL), count, depth, True, ahead, 0)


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
    offsets: View,
    sizes: tuple[int, ...],
    value_offset: int,
    scale: np.float32,
) -> None:
    kv_heads, group, key_dim, value_dim, page_size = sizes
    block, kv_head = at(blocks, task // kv_heads), task % kv_heads
    row, first, count, shift = block[0], block[1], block[2], block[3]
    queries, mixed, scores = at(scratch[0], thread), at(scratch[1], thread), at(scratch[2], thread)
    running, panel = at(scratch[3], thread), at(scratch[4], thread)
    keys, values = at(offsets, thread, 0), at(offsets, thread, 1)
    entries, paging = at(cache, 0, kv_head), (at(pages, row), stride(cache), page_size, key_dim)
    width = value_dim + -value_dim % PANEL

    for q in range(count):
        source = at(query, (first + q) // group, kv_head * group + (first + q) % group)
        for i in range(key_dim):
            queries[q * key_dim + i] = source[i] * scale
        running[2 * q], running[2 * q + 1] = _LOWEST, ZERO
    for i in range(count * width):
        mixed[i] = ZERO

    length = (first + count - 1) // group + shift + 1
    _locate(keys, paging, 0, length)
    for start in range(0, length, _CHUNK):
        depth = min(_CHUNK, length - start)
        for key in range(depth):
            values[key] = keys[key] + value_offset
        for key in range(0, depth, PANEL):
            _pack_keys(panel, entries, keys + key, key_dim)
            target, ahead = (scores + key, _CHUNK), (entries + values[key], PANEL)
            multiply(target, (queries, key_dim), (panel, PANEL), count, key_dim, False, ahead, 0)
        for q in range(count):
            visible, sums = (first + q) // group + shift + 1 - start, mixed + q * width
            _update_softmax(scores + q * _CHUNK, visible, running + 2 * q, sums, value_dim)
        _locate(keys, paging, start + _CHUNK, length)
        weights, shape = (scores, _CHUNK), (count, depth, value_dim)
        _mix_values((mixed, width), weights, (entries, values), (entries, keys), panel, shape)

    for q in range(count):
        output = at(result, (first + q) // group, kv_head * group + (first + q) % group)
        share = ONE / running[2 * q + 1]
        for i in range(value_dim):
            output[i] = mixed[q * width + i] * share
