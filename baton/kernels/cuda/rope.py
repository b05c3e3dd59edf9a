"""RoPE and the cache write in one launch, where torch takes about twenty."""

# Triton reads annotations as its own types, so kernels have only `constexpr` ones.
# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.interface import Batch


@triton.jit
def _move(
    source, source_head, target, target_head, rotation,
    HEADS: tl.constexpr, BLOCK: tl.constexpr, DIM: tl.constexpr, INTERLEAVED: tl.constexpr,
):  # fmt: skip
    """Copy one token's [HEADS, DIM] vectors, turned by `rotation` if there is one."""
    head, pair = tl.arange(0, BLOCK)[:, None], tl.arange(0, DIM // 2)[None, :]
    inside = head < HEADS
    if INTERLEAVED:
        left, right = 2 * pair, 2 * pair + 1
    else:
        left, right = pair, pair + DIM // 2
    first = tl.load(source + head * source_head + left, inside).to(tl.float32)
    second = tl.load(source + head * source_head + right, inside).to(tl.float32)
    if rotation is not None:
        cos, sin = tl.load(rotation + pair), tl.load(rotation + DIM // 2 + pair)
        first, second = first * cos - second * sin, second * cos + first * sin
    tl.store(target + head * target_head + left, first, inside)
    tl.store(target + head * target_head + right, second, inside)


# Where these start depends on the batch, and a new alignment would compile the kernel again.
@triton.jit(do_not_specialize_on_alignment=["pages", "offsets"])
def _append_keys_values(
    qkv, rotation, cache, pages, offsets, out, qkv_token, qkv_head, cache_page, cache_head,
    cache_values,
    HEADS: tl.constexpr, BLOCK: tl.constexpr, KV_HEADS: tl.constexpr, KV_BLOCK: tl.constexpr,
    DIM: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    if rotation is not None:
        rotation += token * DIM
    query = qkv + token * qkv_token
    key, value = query + HEADS * qkv_head, query + (HEADS + KV_HEADS) * qkv_head
    entry = cache + tl.load(pages + token) * cache_page + tl.load(offsets + token) * DIM
    _move(query, qkv_head, out + token * HEADS * DIM, DIM, rotation, HEADS, BLOCK, DIM, False)
    _move(key, qkv_head, entry, cache_head, rotation, KV_HEADS, KV_BLOCK, DIM, False)
    _move(value, qkv_head, entry + cache_values, cache_head, None, KV_HEADS, KV_BLOCK, DIM, False)


def append_keys_values(qkv: Tensor, rotation: Tensor | None, cache: Tensor, batch: Batch) -> Tensor:
    """Write this step's keys and values to the cache, and return the rotated queries."""
    tokens, all_heads, dim = qkv.shape
    kv_heads = cache.shape[1]
    heads = all_heads - 2 * kv_heads
    out = qkv.new_empty(tokens, heads, dim)
    _append_keys_values[(tokens,)](
        qkv, _dense(rotation), cache, batch.pages, batch.offsets, out,
        *qkv.stride()[:2], *cache.stride()[:3],
        heads, triton.next_power_of_2(heads), kv_heads, triton.next_power_of_2(kv_heads), dim,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize_on_alignment=["pages", "offsets"])
def _append_latents(
    query, latent, key, rotation, cache, pages, offsets, out, query_token, query_head, latent_token,
    key_token, cache_page,
    HEADS: tl.constexpr, RANK: tl.constexpr, DIM: tl.constexpr, INTERLEAVED: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    if rotation is not None:
        rotation += token * DIM
    entry = cache + tl.load(pages + token) * cache_page + tl.load(offsets + token) * (RANK + DIM)
    query += token * query_token
    _move(
        query, query_head, out + token * HEADS * DIM, DIM, rotation, HEADS, HEADS, DIM, INTERLEAVED
    )
    _move(latent + token * latent_token, 0, entry, 0, None, 1, 1, RANK, False)
    _move(key + token * key_token, 0, entry + RANK, 0, rotation, 1, 1, DIM, INTERLEAVED)


def append_latents(
    query_rope: Tensor,
    latent: Tensor,
    key_rope: Tensor,
    rotation: Tensor | None,
    cache: Tensor,
    batch: Batch,
    interleaved: bool,
) -> Tensor:
    """Write this step's latents and keys to the cache, and return the rotated `query_rope`.

    The head count and both widths are powers of two.
    """
    tokens, heads, dim = query_rope.shape
    out = query_rope.new_empty(tokens, heads, dim)
    _append_latents[(tokens,)](
        query_rope, latent, key_rope, _dense(rotation), cache, batch.pages, batch.offsets, out,
        *query_rope.stride()[:2], latent.stride(0), key_rope.stride(0), cache.stride(0),
        heads, latent.shape[1], dim, interleaved,
    )  # fmt: skip
    return out


def _dense(rotation: Tensor | None) -> Tensor | None:
    return None if rotation is None else rotation.contiguous()
