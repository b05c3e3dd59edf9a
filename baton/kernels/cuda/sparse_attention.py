"""Attention to chosen keys, which are read from their pages in place.

A program takes a tile of one token's heads. Where the tiles are too few for the GPU, each one's
keys are split between several programs, and a second kernel merges their results.
"""

# Triton reads annotations as its own types, so kernels have only `constexpr` ones.
# mypy: allow-untyped-defs, allow-incomplete-defs

import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from flashinfer.utils import get_device_sm_count
from torch import Tensor

from baton.kernels.cuda.fp8_cache import FP16_SHORTFALL
from baton.kernels.cuda.keys import dot_size, load_rows, locate, paging
from baton.kernels.interface import E4M3
from baton.kernels.sparse import Selection

TILE_BYTES = 64
"""The heads, and the keys, that a program holds, times the size of a number in the query."""
MOST_SPLITS = 32
SPLIT_KEYS = 64
"""Fewer aren't worth a program of their own."""


def _arguments(selection: Selection) -> tuple[Tensor | int, ...]:
    keys, choice = selection
    return *paging(keys), choice.numbers, choice.numbers.stride(0), choice.counts


def _alignment(selection: Selection) -> int:
    """Of every key, in bytes."""
    cache = selection[0].cache
    return math.gcd(16, cache.data_ptr(), *(step * cache.itemsize for step in cache.stride()[:2]))


def attend_keys(
    query: Tensor,
    selections: Sequence[Selection],
    scale: float,
    value_dim: int,
    sinks: Tensor | None = None,
) -> Tensor:
    tokens, heads, dim = query.shape
    tile = TILE_BYTES // query.itemsize
    head_tile = min(tile, dot_size(heads))
    head_tiles = triton.cdiv(heads, head_tile)
    most = sum(choice.numbers.shape[1] for _, choice in selections)
    room = 2 * get_device_sm_count(query.device) // (tokens * head_tiles)
    splits = max(1, min(room, most // SPLIT_KEYS, MOST_SPLITS))

    out = query.new_empty(tokens, heads, value_dim)
    pairs = tokens * heads if splits > 1 else 1
    log_totals = query.new_empty(pairs, splits, dtype=torch.float32)
    parts = log_totals.new_empty(pairs, splits, value_dim)
    keys = selections[0][0]
    stored = keys.scale * FP16_SHORTFALL if keys.cache.dtype == E4M3 else 1.0
    _attend_to_keys[tokens * head_tiles, splits](
        *_arguments(selections[0]), *_arguments(selections[-1]), query, *query.stride()[:2],
        sinks, out, parts, log_totals, scale * stored, stored,
        len(selections) == 2, heads, dim, value_dim, dot_size(value_dim),
        dot_size(dim - value_dim), head_tile, tile, min(map(_alignment, selections)),
        num_warps=8, num_stages=2,
    )  # fmt: skip
    if splits > 1:
        block = 128
        _merge_splits[pairs, triton.cdiv(value_dim, block)](
            parts, log_totals, out, splits, value_dim, MOST_SPLITS, block
        )
    return out


@triton.jit(do_not_specialize=["numbers_token", "more_numbers_token"])
def _attend_to_keys(
    cache, cache_page, pages, starts, PAGE: tl.constexpr, EVERY: tl.constexpr,
    numbers, numbers_token, counts,
    more_cache, more_cache_page, more_pages, more_starts, MORE_PAGE: tl.constexpr,
    MORE_EVERY: tl.constexpr, more_numbers, more_numbers_token, more_counts,
    query, query_token, query_head, sinks, out, parts, log_totals, score_scale, value_scale,
    MORE: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr, VALUE: tl.constexpr,
    VALUE_BLOCK: tl.constexpr, REST_BLOCK: tl.constexpr, HEAD_TILE: tl.constexpr,
    TILE: tl.constexpr, ALIGNMENT: tl.constexpr,
):  # fmt: skip
    """With MORE, a second selection's keys follow the first's, as one list."""
    head_tiles: tl.constexpr = (HEADS + HEAD_TILE - 1) // HEAD_TILE
    token = (tl.program_id(0) // head_tiles).to(tl.int64)
    head = (tl.program_id(0) % head_tiles).to(tl.int64) * HEAD_TILE + tl.arange(0, HEAD_TILE)
    split, splits, real = tl.program_id(1), tl.num_programs(1), head < HEADS
    query += token * query_token + head * query_head
    queries = load_rows(query, real, VALUE, VALUE_BLOCK)
    if DIM > VALUE:
        query_rest = load_rows(query + VALUE, real, DIM - VALUE, REST_BLOCK)

    count = tl.load(counts + token)
    both = count + tl.load(more_counts + token) if MORE else count
    span = tl.cdiv(both, splits * TILE) * TILE
    end = tl.minimum((split + 1) * span, both)
    numbers += token * numbers_token
    pages += tl.load(starts + token)
    more_numbers += token * more_numbers_token - count
    more_pages += tl.load(more_starts + token)

    peak = tl.full([HEAD_TILE], -1e30, tl.float32)
    total = tl.zeros([HEAD_TILE], tl.float32)
    mixed = tl.zeros([HEAD_TILE, VALUE_BLOCK], tl.float32)
    if sinks is not None:
        peak = tl.load(sinks + head, real & (split == 0), -1e30)
        total += (split == 0).to(tl.float32)
    for first in range(split * span, end, TILE):
        place = first + tl.arange(0, TILE)
        inside, early = place < end, place < count
        number = tl.load(numbers + place, early, 0)
        entry = locate(cache, cache_page, pages, number, early, PAGE, EVERY, DIM)
        if MORE:
            late = inside & (place >= count)
            number = tl.load(more_numbers + place, late, 0)
            other = locate(
                more_cache, more_cache_page, more_pages, number, late, MORE_PAGE, MORE_EVERY, DIM
            )
            # The compiler forgets alignment across `where`, and would load a number at a time.
            entry = tl.multiple_of(tl.where(early, entry, other), ALIGNMENT)
        values = load_rows(entry, inside, VALUE, VALUE_BLOCK).to(queries.dtype)
        scores = tl.dot(queries, tl.trans(values))
        if DIM > VALUE:
            rest = load_rows(entry + VALUE, inside, DIM - VALUE, REST_BLOCK).to(queries.dtype)
            scores = tl.dot(query_rest, tl.trans(rest), scores)
        scores = tl.where(inside[None, :], scores * score_scale, -float("inf"))
        highest = tl.maximum(peak, tl.max(scores, 1))
        weights, shrink = tl.exp(scores - highest[:, None]), tl.exp(peak - highest)
        total = total * shrink + tl.sum(weights, 1)
        mixed = tl.dot(weights.to(queries.dtype), values, mixed * shrink[:, None])
        peak = highest

    mixed *= tl.where(total == 0, 0.0, value_scale / total)[:, None]
    part, column = (token * HEADS + head) * splits + split, tl.arange(0, VALUE_BLOCK)[None, :]
    offsets, written = part[:, None] * VALUE + column, real[:, None] & (column < VALUE)
    if splits == 1:
        tl.store(out + offsets, mixed, written)
    else:
        tl.store(parts + offsets, mixed, written)
        tl.store(log_totals + part, peak + tl.log(total), real)


@triton.jit(do_not_specialize=["splits"])
def _merge_splits(
    parts, log_totals, out, splits, VALUE: tl.constexpr, SPLITS: tl.constexpr, BLOCK: tl.constexpr
):
    pair, split = tl.program_id(0).to(tl.int64), tl.arange(0, SPLITS)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    part = pair * splits + split
    logs = tl.load(log_totals + part, split < splits, -float("inf"))
    shares = tl.exp(logs - tl.max(logs))
    inside = (split < splits)[:, None] & (column < VALUE)[None, :]
    values = tl.load(parts + part[:, None] * VALUE + column[None, :], inside, 0.0)
    merged = tl.sum(values * shares[:, None], 0) / tl.sum(shares)
    tl.store(out + pair * VALUE + column, merged, column < VALUE)
