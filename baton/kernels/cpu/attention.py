"""Paged attention: rotate and append, then one online-softmax kernel for every kind of row.

A task is a block of the queries that share a key head: a decode row's group, or some tokens of a
prompt. It reads the row's pages in place, a chunk at a time, so a key comes from memory once for
all those queries, and none before their windows is read. MLA is the case of one key head whose
values are the start of its keys.
"""

from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from baton.kernels.cpu import vectors
from baton.kernels.cpu.jit import helper, kernel
from baton.kernels.cpu.memory import Pointer, View, at, present, view
from baton.kernels.cpu.rope import Rotary, append_keys_values, append_latents, load_query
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
from baton.kernels.cpu.vectors import ONE, PANEL, ZERO
from baton.kernels.interface import UNSCALED, AttentionShape, Batch, LatentShape

_QUERIES = 96
"""The most in a task."""
_NO_WINDOW = 2**62
_ROW, _FIRST, _COUNT, _SKIPPED, _LENGTH, _SHIFT = range(6)
"""A block's words: its row, first query, queries, keys skipped and keys read. Token t's own key
is number t + shift of those read."""


class _Paged:
    def __init__(
        self,
        shape: AttentionShape | LatentShape,
        kv_heads: int,
        key_dim: int,
        value_dim: int,
        pool: ThreadPool,
        window: int | None = None,
    ) -> None:
        self._pool, self._window = pool, window or _NO_WINDOW
        self._heads, self._kv_heads, self._value_dim = shape.heads, kv_heads, value_dim
        self._sizes = (kv_heads, shape.heads // kv_heads, key_dim, value_dim, shape.page_size)
        self._scale = shape.scale
        scratch = {
            "queries": (_QUERIES, key_dim),
            "mixed values": (_QUERIES, value_dim + -value_dim % PANEL),
            "scores": (_QUERIES, CHUNK),
            "peak score and total weight": (_QUERIES, 2),
            "panel": (max(key_dim, CHUNK), PANEL),
        }
        self._scratch = [
            torch.zeros(pool.size, *size, dtype=torch.float32) for size in scratch.values()
        ]
        self._offsets = torch.zeros(pool.size, 2, CHUNK, dtype=torch.int64)
        self._scratch_views = tuple(map(view, self._scratch))
        # A replay has its arguments fixed, so it finds each step's tables through this.
        self._table_pointers = torch.zeros(2, 2, dtype=torch.int64)

    def prepare(self, batch: Batch) -> None:
        """Cut the rows into blocks. A key head's queries are numbered token * group + head."""
        group = self._heads // self._kv_heads
        blocks = []
        starts, lengths = batch.rows.starts.tolist(), batch.rows.lengths.tolist()
        for row, (start, end) in enumerate(pairwise(starts)):
            shift = lengths[row] - end
            for first in range(start * group, end * group, _QUERIES):
                count = min(_QUERIES, end * group - first)
                skipped = max(0, first // group + shift + 1 - self._window)
                length = (first + count - 1) // group + shift + 1 - skipped
                blocks.append((row, first, count, skipped, length, shift - skipped))
        # A prompt's last blocks are its slowest, so threads finish together if those go first.
        self._blocks = np.array(blocks[::-1], np.int64)
        self._pages = np.array(batch.rows.pages, np.int64, order="C")
        pointers = [(table.ctypes.data, table.shape[1]) for table in (self._blocks, self._pages)]
        self._table_pointers.numpy()[:] = pointers

    def _attend(
        self,
        query: Tensor,
        rope: Rotary,
        cache: Tensor,
        value_offset: int,
        sinks: Tensor | None,
        cache_scales: tuple[float, float],
    ) -> Tensor:
        key_scale, value_scale = cache_scales
        scales = np.float32(self._scale * key_scale), np.float32(value_scale)
        result = query.new_empty(query.shape[0], self._heads, self._value_dim)
        tasks = len(self._blocks) * self._kv_heads
        self._pool.run(
            _attend, tasks, result, query, rope, cache, self._table_pointers, self._scratch_views,
            self._offsets, self._sizes, value_offset, scales, self._window, sinks, tasks,
        )  # fmt: skip
        return result


class PagedAttention(_Paged):
    def __init__(self, shape: AttentionShape, pool: ThreadPool) -> None:
        super().__init__(shape, shape.kv_heads, shape.head_dim, shape.head_dim, pool, shape.window)
        self._shape = shape

    def attend(
        self,
        qkv: Tensor,
        rotation: Tensor | None,
        cache: Tensor,
        batch: Batch,
        sinks: Tensor | None = None,
        cache_scales: tuple[float, float] = UNSCALED,
    ) -> Tensor:
        shape = self._shape
        rope_dim = 0 if rotation is None else 2 * rotation.shape[-1]
        self._pool.run(
            append_keys_values, qkv.shape[0], qkv, rotation, cache, batch.pages, batch.offsets,
            shape.heads, shape.kv_heads, shape.head_dim, rope_dim,
            *(np.float32(1 / scale) for scale in cache_scales),
        )  # fmt: skip
        rope = view(qkv), view(rotation), 0, rope_dim, False
        return self._attend(qkv, rope, cache, cache.stride(2), sinks, cache_scales).flatten(1)


class PagedLatentAttention(_Paged):
    def __init__(self, shape: LatentShape, pool: ThreadPool) -> None:
        super().__init__(shape, 1, shape.rank + shape.rope_dim, shape.rank, pool)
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
        cache_scale: float = 1.0,
    ) -> Tensor:
        shape = self._shape
        self._pool.run(
            append_latents, query.shape[0], latent, key_rope, rotation, cache, batch.pages,
            batch.offsets, shape.rank, shape.rope_dim, shape.interleaved,
            np.float32(1 / cache_scale),
        )  # fmt: skip
        rope = view(query_rope), view(rotation), shape.rank, shape.rope_dim, shape.interleaved
        return self._attend(query, rope, cache, 0, None, (cache_scale, cache_scale))


@helper
def _table(tables: View, index: int) -> View:
    address, width = at(tables, index)[0], at(tables, index)[1]
    return np.int64(0), address, width, 1, 0


@helper
def _locate(offsets: Pointer, paging: tuple[Any, ...], task: int, first: int) -> None:
    """Where a chunk's keys are. Past the task's end the last one repeats: the rest may be NaN."""
    blocks, pages, cache, kv_heads, key_dim, page_size = paging
    _tag, _address, page_stride, head_stride, _ = cache
    block = at(blocks, task // kv_heads)
    page, place = divmod(block[_SKIPPED] + first, page_size)
    done = 0
    count = min(CHUNK, block[_LENGTH] - first)
    while done < count:
        start = at(pages, block[_ROW])[page] * page_stride + task % kv_heads * head_stride
        # The pages' addresses are then translated side by side.
        vectors.prefetch(at(cache, 0) + start)
        run = min(page_size - place, count - done)
        for i in range(run):
            offsets[done + i] = start + (place + i) * key_dim
        done += run
        page += 1
        place = 0
    for i in range(count, CHUNK):
        offsets[i] = offsets[count - 1]


@kernel(repeatable=True)
def _attend(
    task: int,
    thread: int,
    result: View,
    query: View,
    rope: Rotary,
    cache: View,
    tables: View,
    scratch: tuple[View, ...],
    offsets: View,
    sizes: tuple[int, ...],
    value_offset: int,
    scales: tuple[np.float32, np.float32],
    window: int,
    sinks: View,
    tasks: int,
) -> None:
    kv_heads, group, key_dim, value_dim, page_size = sizes
    scale, value_scale = scales
    blocks, pages = _table(tables, 0), _table(tables, 1)
    block = at(blocks, task // kv_heads)
    kv_head = task % kv_heads
    first, count, shift, length = block[_FIRST], block[_COUNT], block[_SHIFT], block[_LENGTH]
    all_queries, all_mixed, all_scores, all_running, all_panels = scratch
    queries, mixed, scores = at(all_queries, thread), at(all_mixed, thread), at(all_scores, thread)
    running, panel = at(all_running, thread), at(all_panels, thread)
    here, upcoming = at(offsets, thread, 0), at(offsets, thread, 1)
    keys = at(cache, 0)
    values = keys + value_offset
    paging = blocks, pages, cache, kv_heads, key_dim, page_size
    width = value_dim + -value_dim % PANEL
    _locate(here, paging, task, 0)

    for q in range(count):
        token = (first + q) // group
        head = kv_head * group + (first + q) % group
        load_query(queries + q * key_dim, query, rope, token, head, key_dim, scale)
        running[2 * q + PEAK], running[2 * q + TOTAL] = LOWEST, ZERO
        if present(sinks):
            running[2 * q + PEAK], running[2 * q + TOTAL] = at(sinks, head)[0], ONE
    for i in range(count * width):
        mixed[i] = ZERO

    # Chunks are of one size, so that each has the time to fetch the next.
    chunks = (length + CHUNK - 1) // CHUNK
    size = (length + chunks * PANEL - 1) // (chunks * PANEL) * PANEL
    for start in range(0, length, size):
        depth = min(size, length - start)
        if start + size < length:
            _locate(upcoming, paging, task, start + size)
        else:
            _locate(upcoming, paging, min(task + 1, tasks - 1), 0)
        score_keys(scores, queries, (keys, here), upcoming, panel, (count, depth, key_dim))
        for q in range(count):
            end = (first + q) // group + shift + 1 - start
            visible = end - window, min(depth, end)
            sums = mixed + q * width
            update_softmax(scores + q * CHUNK, visible, running + 2 * q, sums, value_dim)
        shape = count, depth, value_dim
        mix_values((mixed, width), scores, (values, here), upcoming, panel, shape)
        here, upcoming = upcoming, here

    for q in range(count):
        output = at(result, (first + q) // group, kv_head * group + (first + q) % group)
        share = value_scale / running[2 * q + TOTAL]
        for i in range(value_dim):
            output[i] = mixed[q * width + i] * share
