"""The indexer's scores and its top-k, for as many tokens at a time as the scratch holds.

The grids depend only on shapes. Each program reads how many keys its token sees, and stops there.
"""

# Triton reads annotations as its own types, so kernels have only `constexpr` ones.
# mypy: allow-untyped-defs, allow-incomplete-defs

import torch
import triton
import triton.language as tl
from flashinfer.utils import get_device_sm_count
from torch import Tensor

from baton.kernels.cuda.keys import dot_size, load_rows, locate, paging
from baton.kernels.sparse import KeyChoice, PagedKeys

SCORE_BLOCK, SELECT_BLOCK = 128, 4096
LEAST_SPLITS = 16
"""Of a token's scoring, so that one long row doesn't hold up a batch that fills the GPU."""


def choose_keys(
    query: Tensor, weights: Tensor, keys: PagedKeys, count: int, scratch: Tensor
) -> KeyChoice:
    tokens, heads, dim = query.shape
    query, weights, positions = query.contiguous(), weights.contiguous(), keys.table.positions
    numbers = query.new_empty(tokens, count, dtype=torch.int32)
    counts = query.new_empty(tokens, dtype=torch.int32)
    ranks, most = scratch.view(torch.int32), keys.most
    row = triton.cdiv(most, 16) * 16  # So that loads are aligned.
    block = SCORE_BLOCK if query.itemsize == 2 else SCORE_BLOCK // 4
    for first in range(0, tokens, len(ranks) // row):
        tile = min(len(ranks) // row, tokens - first)
        room = max(LEAST_SPLITS, 4 * get_device_sm_count(query.device) // tile)
        _score_keys[tile, min(room, triton.cdiv(most, 4 * block))](
            *paging(keys), positions, query, weights, ranks, row, first, most,
            count, heads, dim, dot_size(heads), dot_size(dim), block,
        )  # fmt: skip
        _select_keys[(tile,)](
            positions, numbers, counts, ranks, row, first, most, count, keys.every, SELECT_BLOCK,
            num_warps=16,
        )  # fmt: skip
    return KeyChoice(numbers, counts)


@triton.jit
def _seen(positions, token, most, EVERY: tl.constexpr):
    return tl.minimum((tl.load(positions + token).to(tl.int32) + 1) // EVERY, most)


@triton.jit
def _rank(scores):
    """Bits that, unsigned, are in the order of the scores. Both zeros get the same."""
    bits = scores.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits) ^ -0x80000000


@triton.jit(do_not_specialize=["first_token", "most"], do_not_specialize_on_alignment=["positions"])
def _score_keys(
    cache, cache_page, pages, starts, PAGE: tl.constexpr, EVERY: tl.constexpr,
    positions, query, weights, ranks, ranks_row, first_token, most,
    COUNT: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr, HEAD_BLOCK: tl.constexpr,
    DIM_BLOCK: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """A token's programs take blocks of its keys in turn. A cache's scale changes no choice."""
    token, start = tl.program_id(0).to(tl.int64) + first_token, tl.program_id(1) * BLOCK
    seen = _seen(positions, token, most, EVERY)
    if (seen > COUNT) & (start < seen):
        head = tl.arange(0, HEAD_BLOCK)
        queries = load_rows(query + (token * HEADS + head) * DIM, head < HEADS, DIM, DIM_BLOCK)
        gains = tl.load(weights + token * HEADS + head, head < HEADS, 0.0)
        own_pages = pages + tl.load(starts + token)
        own_ranks = ranks + tl.program_id(0) * ranks_row
        for first in range(start, seen, tl.num_programs(1) * BLOCK):
            number = first + tl.arange(0, BLOCK)
            entry = locate(cache, cache_page, own_pages, number, number < seen, PAGE, EVERY, DIM)
            keys = load_rows(entry, number < seen, DIM, DIM_BLOCK).to(queries.dtype)
            products = tl.maximum(tl.dot(keys, tl.trans(queries)), 0.0)
            tl.store(own_ranks + number, _rank(tl.sum(products * gains[None, :], 1)), number < seen)


@triton.jit
def _load_ranks(ranks, number, seen):
    return tl.load(ranks + number, number < seen, 0).to(tl.uint32, bitcast=True)


@triton.jit
def next_byte(found, wanted):
    """From a count for each byte: that of the `wanted`-th highest, and its rank among its own."""
    enough = tl.sum(found) - tl.cumsum(found) + found >= wanted
    byte = (tl.sum(enough.to(tl.int32)) - 1).to(tl.uint32)
    return byte, wanted - tl.sum(tl.where(enough, 0, found))


@triton.jit
def _lowest_kept(ranks, seen, COUNT: tl.constexpr, BLOCK: tl.constexpr):
    """The COUNT-th highest rank, found a byte a pass, and how many keys of that rank are kept."""
    lowest, wanted = tl.zeros([], tl.uint32), tl.full([], COUNT, tl.int32)
    for done in range(4):
        found = tl.zeros([256], tl.int32)
        for first in range(0, seen, BLOCK):
            number = first + tl.arange(0, BLOCK)
            top = _load_ranks(ranks, number, seen) >> tl.cast(24 - 8 * done, tl.uint32)
            candidate = (number < seen) & (top >> 8 == lowest)
            found += tl.histogram((top & 255).to(tl.int32), 256, candidate)
        byte, wanted = next_byte(found, wanted)
        lowest = lowest << 8 | byte
    return lowest, wanted


@triton.jit(do_not_specialize=["first_token", "most"], do_not_specialize_on_alignment=["positions"])
def _select_keys(
    positions, numbers, counts, ranks, ranks_row, first_token, most,
    COUNT: tl.constexpr, EVERY: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """It sees only whole numbers, so it takes exactly COUNT keys whatever the scores were."""
    token = tl.program_id(0).to(tl.int64) + first_token
    seen = _seen(positions, token, most, EVERY)
    tl.store(counts + token, tl.minimum(seen, COUNT))
    numbers += token * COUNT
    ranks += tl.program_id(0) * ranks_row
    if seen <= COUNT:
        for first in range(0, seen, BLOCK):
            number = first + tl.arange(0, BLOCK)
            tl.store(numbers + number, number, number < seen)
    else:
        lowest, ties_left = _lowest_kept(ranks, seen, COUNT, BLOCK)
        taken = 0
        for first in range(0, seen, BLOCK):
            number = first + tl.arange(0, BLOCK)
            rank = _load_ranks(ranks, number, seen)
            tied = ((rank == lowest) & (number < seen)).to(tl.int32)
            kept = tl.where(tl.cumsum(tied) <= ties_left, tied, 0) + (rank > lowest).to(tl.int32)
            tl.store(numbers + taken + tl.cumsum(kept) - 1, number, kept > 0)
            taken += tl.sum(kept)
            ties_left -= tl.sum(tied)
