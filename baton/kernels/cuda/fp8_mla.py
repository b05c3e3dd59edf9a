"""MLA on an FP8 cache, in Triton, with 16-bit queries.

A program takes a tile of one row's (token, head) pairs, and reads the row's pages in place. Where
the tiles are too few for the GPU, each one's context is split between several programs.
"""

# Triton reads annotations as its own types, so kernels have only `constexpr` ones.
# mypy: allow-untyped-defs, allow-incomplete-defs

import torch
import triton
import triton.language as tl
from flashinfer.utils import get_device_sm_count
from torch import Tensor

from baton.kernels.cuda.attention import PagedRows
from baton.kernels.cuda.fp8_cache import FP16_SHORTFALL, as_fp16, for_triton
from baton.kernels.interface import LatentShape

TILE = 32
"""Both the pairs and the keys that a program holds. More wouldn't fit 99 KiB of shared memory."""
MOST_SPLITS = 64
SPLIT_TOKENS = 256
"""A shorter context isn't worth splitting."""


class Fp8LatentPlan:
    def __init__(
        self,
        shape: LatentShape,
        heads: int,
        device: torch.device,
        static_buffers: list[Tensor] | None = None,
    ) -> None:
        """With `static_buffers`, a run may be captured, and replayed after another plan."""
        self._shape, self._heads, self._device = shape, heads, device
        self._static = static_buffers is not None
        self._tables = static_buffers or []

    def plan(self, rows: PagedRows) -> None:
        tables = rows.starts, rows.page_starts, rows.lengths, rows.pages
        if self._static:
            for buffer, table in zip(self._tables, tables, strict=True):
                buffer[: len(table)].copy_(table, non_blocking=True)
        else:
            self._tables = [table.to(self._device, non_blocking=True) for table in tables]
        longest = self._shape.max_model_len if self._static else int(rows.lengths.max())
        tiles = triton.cdiv(int(rows.starts.diff().max()) * self._heads, TILE)
        room = 2 * get_device_sm_count(self._device) // (tiles * len(rows.lengths))
        splits = max(1, min(room, longest // SPLIT_TOKENS, MOST_SPLITS))
        self._grid = tiles, len(rows.lengths), splits

    def run(
        self, query: Tensor, query_rope: Tensor, cache: Tensor, scale: float, out: Tensor
    ) -> None:
        """`query_rope` and `out` are contiguous."""
        shape, splits = self._shape, self._grid[-1]
        pairs = len(query) * self._heads
        log_totals = out.new_empty(pairs, 1, splits, dtype=torch.float32)
        parts = log_totals.new_empty(pairs if splits > 1 else 1, splits, shape.rank)
        scale *= FP16_SHORTFALL
        _attend_to_fp8_latents[self._grid](
            query.contiguous(), query_rope, for_triton(cache), *self._tables, out, parts,
            log_totals, cache.stride(0), shape.scale * scale, scale,
            self._heads, shape.rank, shape.rope_dim, shape.page_size, TILE,
            num_warps=8, num_stages=1,
        )  # fmt: skip
        if splits > 1:
            out.view(pairs, 1, -1).copy_(log_totals.softmax(-1) @ parts)


@triton.jit
def _attend_to_fp8_latents(
    query, query_rope, cache, starts, page_starts, lengths, pages, out, parts, log_totals,
    cache_page, score_scale, value_scale,
    HEADS: tl.constexpr, RANK: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr,
    TILE: tl.constexpr,
):  # fmt: skip
    row, split, splits = tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    first_pair = tl.load(starts + row) * HEADS + tl.program_id(0) * TILE
    end_token = tl.load(starts + row + 1)
    if first_pair < end_token * HEADS:
        pair = first_pair.to(tl.int64) + tl.arange(0, TILE)
        real = pair < end_token * HEADS
        inner, turned = tl.arange(0, RANK)[None, :], tl.arange(0, DIM)[None, :]
        queries = tl.load(query + pair[:, None] * RANK + inner, real[:, None], 0.0)
        rotary = tl.load(query_rope + pair[:, None] * DIM + turned, real[:, None], 0.0)
        length = tl.load(lengths + row)
        visible = tl.minimum(length - end_token + 1 + (pair // HEADS).to(tl.int32), length)
        span = tl.cdiv(tl.max(visible), splits * TILE) * TILE
        end = tl.minimum((split + 1) * span, tl.max(visible))
        own_pages = pages + tl.load(page_starts + row)

        peak = tl.full([TILE], -1e30, tl.float32)
        total = tl.zeros([TILE], tl.float32)
        mixed = tl.zeros([TILE, RANK], tl.float32)
        for first in range(split * span, end, TILE):
            key = first + tl.arange(0, TILE)
            page = tl.load(own_pages + key // PAGE, key < end, 0).to(tl.int64)
            entry = (cache + page * cache_page + key % PAGE * (RANK + DIM))[:, None]
            written = (key < end)[:, None]
            latents = as_fp16(tl.load(entry + inner, written, 0)).to(queries.dtype)
            keys = as_fp16(tl.load(entry + RANK + turned, written, 0)).to(queries.dtype)
            scores = tl.dot(queries, tl.trans(latents), tl.dot(rotary, tl.trans(keys)))
            scores = tl.where(key[None, :] < visible[:, None], scores * score_scale, -float("inf"))
            highest = tl.maximum(peak, tl.max(scores, 1))
            weights, shrink = tl.exp(scores - highest[:, None]), tl.exp(peak - highest)
            total = total * shrink + tl.sum(weights, 1)
            mixed = tl.dot(weights.to(queries.dtype), latents, mixed * shrink[:, None])
            peak = highest

        mixed *= tl.where(total == 0, 0.0, value_scale / total)[:, None]
        if splits == 1:
            tl.store(out + pair[:, None] * RANK + inner, mixed, real[:, None])
        else:
            part = pair * splits + split
            tl.store(parts + part[:, None] * RANK + inner, mixed, real[:, None])
            tl.store(log_totals + part, peak + tl.log(total), real)
