"""The keys of sparse attention: where one is cached, and how it is turned, written and pooled."""

# Triton reads annotations as its own types, so kernels have only `constexpr` ones.
# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.cuda.fp8_cache import as_fp16, for_triton, narrow
from baton.kernels.sparse import PagedKeys


def paging(keys: PagedKeys) -> tuple[Tensor, int, Tensor, Tensor, int, int]:
    """A kernel's `cache, cache_page, pages, starts, PAGE, EVERY`."""
    cache, table = for_triton(keys.cache), keys.table
    return cache, cache.stride(0), table.pages, table.starts, table.page_size, keys.every


@triton.jit
def locate(
    cache, cache_page, own_pages, numbers, inside,
    PAGE: tl.constexpr, EVERY: tl.constexpr, DIM: tl.constexpr,
):  # fmt: skip
    """Where each of a token's keys starts."""
    last = (numbers + 1) * EVERY - 1
    page = tl.load(own_pages + last // PAGE, inside, 0).to(tl.int64)
    return cache + (page * cache_page + last % PAGE // EVERY * DIM)


@triton.jit
def load_rows(rows, inside, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """[rows, BLOCK], filled out with zeros. FP8 comes as from `as_fp16`."""
    column = tl.arange(0, BLOCK)[None, :]
    values = tl.load(rows[:, None] + column, inside[:, None] & (column < WIDTH), 0)
    if values.dtype == tl.uint8:
        values = as_fp16(values)
    return values


def dot_size(size: int) -> int:
    """The least that `tl.dot` takes and that holds this many."""
    return max(16, triton.next_power_of_2(size))


@triton.jit
def _rotate(
    x, rotation, x_token, x_head,
    HEADS: tl.constexpr, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr, ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    pair = tl.arange(0, BLOCK)[None, :]
    inside = (head < HEADS) & (pair < PAIRS)
    x += token * x_token + head * x_head
    if INTERLEAVED:
        left, right = x + 2 * pair, x + 2 * pair + 1
    else:
        left, right = x + pair, x + pair + PAIRS
    rotation += token * 2 * PAIRS + pair
    cos, sin = tl.load(rotation, pair < PAIRS), tl.load(rotation + PAIRS, pair < PAIRS)
    first, second = tl.load(left, inside).to(tl.float32), tl.load(right, inside).to(tl.float32)
    tl.store(left, first * cos - second * sin, inside)
    tl.store(right, second * cos + first * sin, inside)


def rotate(x: Tensor, rotation: Tensor, interleaved: bool) -> None:
    tokens, heads, dim = x.shape
    rows = min(32, triton.next_power_of_2(heads))
    _rotate[tokens, triton.cdiv(heads, rows)](
        x, rotation.contiguous(), *x.stride()[:2], heads, dim // 2, interleaved, rows,
        triton.next_power_of_2(dim // 2),
    )  # fmt: skip


# Where `positions` starts depends on the batch, and a new alignment would compile the kernel again.
@triton.jit(do_not_specialize_on_alignment=["positions"])
def _write_keys(
    cache, cache_page, pages, starts, PAGE: tl.constexpr, EVERY: tl.constexpr,
    positions, x, x_token, factor, DIM: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    position = tl.load(positions + token).to(tl.int32)
    if (position + 1) % EVERY == 0:
        column = tl.arange(0, BLOCK)
        value = tl.load(x + token * x_token + column, column < DIM).to(tl.float32)
        if cache.dtype.element_ty == tl.uint8:
            value = narrow(value * factor)
        own_pages = pages + tl.load(starts + token)
        entry = locate(cache, cache_page, own_pages, position // EVERY, True, PAGE, EVERY, DIM)
        tl.store(entry + column, value, column < DIM)


def write_keys(x: Tensor, keys: PagedKeys) -> None:
    tokens, dim = x.shape
    _write_keys[(tokens,)](
        *paging(keys), keys.table.positions, x, x.stride(0), 1 / keys.scale, dim,
        triton.next_power_of_2(dim),
    )  # fmt: skip


@triton.jit(do_not_specialize_on_alignment=["positions"])
def _pool_keys(
    cache, cache_page, pages, starts, PAGE: tl.constexpr, EVERY: tl.constexpr,
    positions, bias, out,
    GROUP: tl.constexpr, WIDTH: tl.constexpr, DIM: tl.constexpr, ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    end = tl.load(positions + token).to(tl.int32) + 1
    pooled = tl.zeros([BLOCK], tl.float32)
    if end % GROUP == 0:
        row = tl.arange(0, ROWS)[:, None]
        position = end - GROUP * WIDTH // DIM + row
        real = (position >= 0) & (position < end)
        inside = real & (column[None, :] < DIM)
        channel = row // GROUP * DIM + column[None, :]
        own_pages = pages + tl.load(starts + token)
        entry = locate(cache, cache_page, own_pages, position, real, PAGE, EVERY, 2 * WIDTH)
        values = tl.load(entry + channel, inside, 0.0).to(tl.float32)
        gates = tl.load(entry + WIDTH + channel, inside, 0.0).to(tl.float32)
        gates += tl.load(bias + row % GROUP * WIDTH + channel, inside, -float("inf"))
        weights = tl.exp(gates - tl.max(gates, 0)[None, :])
        pooled = tl.sum(weights * values, 0) / tl.sum(weights, 0)
    tl.store(out + token * DIM + column, pooled, column < DIM)


def pool_keys(raw: PagedKeys, bias: Tensor, dim: int) -> Tensor:
    positions, (group, width) = raw.table.positions, bias.shape
    out = raw.cache.new_empty(len(positions), dim)
    rows = triton.next_power_of_2(group * width // dim)
    block = min(triton.next_power_of_2(dim), max(16, 4096 // rows))
    _pool_keys[len(out), triton.cdiv(dim, block)](
        *paging(raw), positions, bias.contiguous(), out, group, width, dim, rows, block
    )
    return out
