"""Norms, RoPE and the cache write in one launch, where torch takes over twenty."""

# Triton reads annotations as its own types, so kernels have only `constexpr` ones.
# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.cuda import fp8_cache
from baton.kernels.fused import HeadNorms, Norm
from baton.kernels.interface import Batch


@triton.jit
def _move(
    source, source_head, target, target_head, weight, eps, rotation, factor,
    HEADS: tl.constexpr, BLOCK: tl.constexpr, DIM: tl.constexpr, PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
):  # fmt: skip
    """Copy one token's [HEADS, DIM] vectors, with their first PAIRS pairs turned by `rotation`.

    With a `weight` they are normed first. If the target is FP8, they are multiplied by `factor`.
    """
    head, pair = tl.arange(0, BLOCK)[:, None], tl.arange(0, DIM // 2)[None, :]
    inside = head < HEADS
    if INTERLEAVED:
        left, right = 2 * pair, 2 * pair + 1
    elif PAIRS > 0 and 2 * PAIRS < DIM:  # The rest pair up too, and turn by no angle.
        left = tl.where(pair < PAIRS, pair, pair + PAIRS)
        right = tl.where(pair < PAIRS, pair + PAIRS, pair + DIM // 2)
    else:
        left, right = pair, pair + DIM // 2
    first = tl.load(source + head * source_head + left, inside, 0.0).to(tl.float32)
    second = tl.load(source + head * source_head + right, inside, 0.0).to(tl.float32)
    if weight is not None:
        scale = tl.rsqrt(tl.sum(first * first + second * second, 1) / DIM + eps)[:, None]
        first *= scale * tl.load(weight + left)
        second *= scale * tl.load(weight + right)
    if rotation is not None:
        cos = tl.load(rotation + pair, pair < PAIRS, 1.0)
        sin = tl.load(rotation + PAIRS + pair, pair < PAIRS, 0.0)
        first, second = first * cos - second * sin, second * cos + first * sin
    if target.dtype.element_ty == tl.uint8:
        first, second = fp8_cache.narrow(first * factor), fp8_cache.narrow(second * factor)
    tl.store(target + head * target_head + left, first, inside)
    tl.store(target + head * target_head + right, second, inside)


# Where these start depends on the batch, and a new alignment would compile the kernel again.
@triton.jit(do_not_specialize_on_alignment=["pages", "offsets"])
def _append_keys_values(
    qkv, rotation, cache, pages, offsets, out, qkv_token, qkv_head, cache_page, cache_head,
    cache_values, key_factor, value_factor, query_norm, query_eps, key_norm, key_eps, value_norm,
    value_eps,
    HEADS: tl.constexpr, BLOCK: tl.constexpr, KV_HEADS: tl.constexpr, KV_BLOCK: tl.constexpr,
    DIM: tl.constexpr, PAIRS: tl.constexpr, FIRST_VALUE: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    if rotation is not None:
        rotation += token * 2 * PAIRS
    query = qkv + token * qkv_token
    key, value = query + HEADS * qkv_head, query + FIRST_VALUE * qkv_head
    entry = cache + tl.load(pages + token) * cache_page + tl.load(offsets + token) * DIM
    out += token * HEADS * DIM
    _move(
        query, qkv_head, out, DIM, query_norm, query_eps, rotation, 1.0, HEADS, BLOCK, DIM, PAIRS,
        False,
    )  # fmt: skip
    _move(
        key, qkv_head, entry, cache_head, key_norm, key_eps, rotation, key_factor, KV_HEADS,
        KV_BLOCK, DIM, PAIRS, False,
    )  # fmt: skip
    _move(
        value, qkv_head, entry + cache_values, cache_head, value_norm, value_eps, None,
        value_factor, KV_HEADS, KV_BLOCK, DIM, 0, False,
    )  # fmt: skip


def append_keys_values(
    qkv: Tensor,
    rotation: Tensor | None,
    cache: Tensor,
    batch: Batch,
    scales: tuple[float, float],
    norms: HeadNorms | None = None,
) -> Tensor:
    """Write this step's keys and values to the cache, and return the rotated queries."""
    tokens, all_heads, dim = qkv.shape
    kv_heads = cache.shape[1]
    heads = all_heads - (1 if norms and norms.keys_as_values else 2) * kv_heads
    query, key, value = (norms.query, norms.key, norms.value) if norms else (None, None, None)
    out = qkv.new_empty(tokens, heads, dim)
    _append_keys_values[(tokens,)](
        qkv, _dense(rotation), fp8_cache.for_triton(cache), batch.pages, batch.offsets, out,
        *qkv.stride()[:2], *cache.stride()[:3], *(1 / scale for scale in scales),
        *_weight_and_eps(query), *_weight_and_eps(key), *_weight_and_eps(value),
        heads, triton.next_power_of_2(heads), kv_heads, triton.next_power_of_2(kv_heads), dim,
        0 if rotation is None else rotation.shape[-1], all_heads - kv_heads,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize_on_alignment=["pages", "offsets"])
def _append_latents(
    query, latent, key, rotation, cache, pages, offsets, out, query_token, query_head, latent_token,
    key_token, cache_page, factor, norm, eps,
    HEADS: tl.constexpr, BLOCK: tl.constexpr, RANK: tl.constexpr, DIM: tl.constexpr,
    INTERLEAVED: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    if rotation is not None:
        rotation += token * DIM
    entry = cache + tl.load(pages + token) * cache_page + tl.load(offsets + token) * (RANK + DIM)
    query += token * query_token
    out += token * HEADS * DIM
    _move(
        query, query_head, out, DIM, None, 0.0, rotation, 1.0, HEADS, BLOCK, DIM, DIM // 2,
        INTERLEAVED,
    )  # fmt: skip
    _move(latent + token * latent_token, 0, entry, 0, norm, eps, None, factor, 1, 1, RANK, 0, False)
    key += token * key_token
    _move(key, 0, entry + RANK, 0, None, 0.0, rotation, factor, 1, 1, DIM, DIM // 2, INTERLEAVED)


def append_latents(
    query_rope: Tensor,
    latent: Tensor,
    key_rope: Tensor,
    rotation: Tensor | None,
    cache: Tensor,
    batch: Batch,
    interleaved: bool,
    scale: float,
    norm: Norm | None,
) -> Tensor:
    """Write this step's latents and keys to the cache, and return the rotated `query_rope`.

    Both widths are powers of two.
    """
    tokens, heads, dim = query_rope.shape
    out = query_rope.new_empty(tokens, heads, dim)
    _append_latents[(tokens,)](
        query_rope, latent, key_rope, _dense(rotation), fp8_cache.for_triton(cache), batch.pages,
        batch.offsets, out, *query_rope.stride()[:2], latent.stride(0), key_rope.stride(0),
        cache.stride(0), 1 / scale, *_weight_and_eps(norm), heads, triton.next_power_of_2(heads),
        latent.shape[1], dim, interleaved,
    )  # fmt: skip
    return out


def _weight_and_eps(norm: Norm | None) -> tuple[Tensor | None, float]:
    return (None, 0.0) if norm is None else (norm.weight, norm.eps)


def _dense(rotation: Tensor | None) -> Tensor | None:
    return None if rotation is None else rotation.contiguous()
