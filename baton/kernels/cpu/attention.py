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
from baton.kernels.cpu.int16 import softmax as int16
from baton.kernels.cpu.jit import helper, kernel
from baton.kernels.cpu.memory import Pointer, View, at, on_stack, present, view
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

_QUERIES, _INT16_QUERIES = 96, 384
"""The most in a task."""
_FEWEST_INT16_QUERIES = 48
"""For fewer, rounding the keys and values would cost more than it saves."""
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
        in_int16: bool,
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
        self._in_int16 = in_int16 and key_dim % PANEL == value_dim % PANEL == 0
        queries = _INT16_QUERIES * self._in_int16
        self._int16_scratch = int16.scratch(pool.size, queries, key_dim, value_dim)
        self._int16_views = (*map(view, self._int16_scratch), self._scratch_views[0])
        # A replay has its arguments fixed, so it finds each step's tables through this.
        self._table_pointers = torch.zeros(2, 2, 2, dtype=torch.int64)

    def prepare(self, batch: Batch) -> None:
        """Cut the rows into blocks. A key head's queries are numbered token * group + head."""
        group = self._heads // self._kv_heads
        tables: tuple[list[tuple[int, ...]], ...] = [], []
        starts, lengths = batch.rows.starts.tolist(), batch.rows.lengths.tolist()
        for row, (start, end) in enumerate(pairwise(starts)):
            shift = lengths[row] - end
            in_int16 = self._in_int16 and (end - start) * group >= _FEWEST_INT16_QUERIES
            most = _INT16_QUERIES if in_int16 else _QUERIES
            for first in range(start * group, end * group, most):
                count = min(most, end * group - first)
                skipped = max(0, first // group + shift + 1 - self._window)
                length = (first + count - 1) // group + shift + 1 - skipped
                tables[in_int16].append((row, first, count, skipped, length, shift - skipped))
        # A prompt's last blocks are its slowest, so threads finish together if those go first.
        self._blocks = [np.array(blocks[::-1], np.int64).reshape(-1, 6) for blocks in tables]
        self._pages = np.array(batch.rows.pages, np.int64, order="C")
        self._table_pointers.numpy()[:] = [
            [(table.ctypes.data, table.shape[1]) for table in (blocks, self._pages)]
            for blocks in self._blocks
        ]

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
        kinds = (_attend, self._scratch_views), (_attend_in_int16, self._int16_views)
        for kind, (attend, scratch) in enumerate(kinds):
            if tasks := len(self._blocks[kind]) * self._kv_heads:
                self._pool.run(
                    attend, tasks, result, query, rope, cache, self._table_pointers[kind], scratch,
                    self._offsets, self._sizes, value_offset, scales, self._window, sinks, tasks,
                )  # fmt: skip
        return result


class PagedAttention(_Paged):
    def __init__(self, shape: AttentionShape, pool: ThreadPool, in_int16: bool) -> None:
        dim = shape.head_dim
        super().__init__(shape, shape.kv_heads, dim, dim, pool, in_int16, shape.window)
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
    def __init__(self, shape: LatentShape, pool: ThreadPool, in_int16: bool) -> None:
        super().__init__(shape, 1, shape.rank + shape.rope_dim, shape.rank, pool, in_int16)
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


_ends = on_stack(PANEL)


@kernel(repeatable=True)
def _attend_in_int16(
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
    block, first_head = at(blocks, task // kv_heads), task % kv_heads * group
    first, count, shift, length = block[_FIRST], block[_COUNT], block[_SHIFT], block[_LENGTH]
    panels, all_keys, all_values, all_queries = scratch
    keys, values, loaded = at(all_keys, thread), at(all_values, thread), at(all_queries, thread)
    here, upcoming, ends = at(offsets, thread, 0), at(offsets, thread, 1), _ends()
    paging = blocks, pages, cache, kv_heads, key_dim, page_size
    _locate(here, paging, task, 0)

    for q in range(count):
        panel, (token, head) = at(panels, thread, q // PANEL), divmod(first + q, group)
        if q % PANEL == 0:
            int16.clear(panel, key_dim, value_dim)
        load_query(loaded, query, rope, token, first_head + head, key_dim, scale * int16.LOG2_E)
        int16.set_query(panel, q % PANEL, loaded, key_dim, keys)
        if present(sinks):
            int16.set_sink(panel, q % PANEL, at(sinks, first_head + head)[0])

    for start in range(0, length, CHUNK):
        depth = min(CHUNK, length + length % 2 - start)
        _locate(upcoming, paging, task, start + CHUNK if start + CHUNK < length else start)
        int16.round_keys(keys, (at(cache, 0), here), upcoming, depth, key_dim)
        int16.round_values(values, (at(cache, 0) + value_offset, here), upcoming, depth, value_dim)
        for q in range(0, count, PANEL):
            token, head = divmod(first + q, group)
            for column in range(PANEL):  # Without a division for each.
                ends[column] = token + shift + 1 - start
                token, head = (token, head + 1) if head + 1 < group else (token + 1, 0)
            seen = min(depth, int(ends[PANEL - 1]))
            if seen > 0 and ends[0] - window < seen:
                shape = seen + seen % 2, key_dim, value_dim
                int16.update(at(panels, thread, q // PANEL), keys, values, ends, window, shape)
        here, upcoming = upcoming, here

    for q in range(count):
        panel, (token, head) = at(panels, thread, q // PANEL), divmod(first + q, group)
        output = at(result, token, first_head + head)
        int16.read_result(output, panel, q % PANEL, key_dim, value_dim, value_scale)
