"""RoPE: on keys as they go into the cache, and on queries as attention loads them."""

import numpy as np

from baton.kernels.cpu.jit import helper, inline, kernel
from baton.kernels.cpu.memory import Pointer, View, at, present
from baton.kernels.cpu.pointwise import TOKEN_GRAIN
from baton.kernels.cpu.vectors import ONE

Rotary = tuple[View, View, int, int, bool]
"""The query's rotary dimensions, the rotation, their place and number, and if they interleave."""


@kernel(TOKEN_GRAIN)
def cos_sin(
    token: int,
    thread: int,
    result: View,
    positions: View,
    frequencies: View,
    pairs: int,
    amplitude: float,
) -> None:
    """The angle is rounded to fp32, as it was in training."""
    position, factor = np.float32(at(positions, token)[0]), np.float32(amplitude)
    for i in range(pairs):
        angle = position * at(frequencies, i)[0]
        at(result, token, 0)[i] = np.cos(angle) * factor
        at(result, token, 1)[i] = np.sin(angle) * factor


@helper
def _scale(target: Pointer, x: Pointer, dim: int, factor: np.float32) -> None:
    for i in range(dim):
        target[i] = x[i] * factor


@helper
def _rotate(
    target: Pointer,
    x: Pointer,
    rotation: View,
    token: int,
    dim: int,
    interleaved: bool,
    factor: np.float32,
) -> None:
    if not present(rotation):
        _scale(target, x, dim, factor)
        return
    cos, sin = at(rotation, token, 0), at(rotation, token, 1)
    if interleaved:
        _turn(target, x, cos, sin, dim, 2, 1, factor)
    else:  # With its step known, the loop vectorises.
        _turn(target, x, cos, sin, dim, 1, dim // 2, factor)


@inline
def _turn(
    target: Pointer,
    x: Pointer,
    cos: Pointer,
    sin: Pointer,
    dim: int,
    step: int,
    partner: int,
    factor: np.float32,
) -> None:
    for i in range(dim // 2):
        first, second = x[i * step] * factor, x[i * step + partner] * factor
        target[i * step] = first * cos[i] - second * sin[i]
        target[i * step + partner] = second * cos[i] + first * sin[i]


@kernel(TOKEN_GRAIN)
def append_keys_values(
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
    rope_dim: int,
    key_factor: np.float32,
    value_factor: np.float32,
) -> None:
    page = at(pages, token)[0]
    place = at(offsets, token)[0] * dim
    for head in range(kv_heads):
        key, value = at(qkv, token, heads + head), at(qkv, token, heads + kv_heads + head)
        entry = at(cache, page, head, 0) + place
        _rotate(entry, key, rotation, token, rope_dim, False, key_factor)
        _scale(entry + rope_dim, key + rope_dim, dim - rope_dim, key_factor)
        _scale(at(cache, page, head, 1) + place, value, dim, value_factor)


@kernel(TOKEN_GRAIN)
def append_latents(
    token: int,
    thread: int,
    latent: View,
    key_rope: View,
    rotation: View,
    cache: View,
    pages: View,
    offsets: View,
    rank: int,
    rope_dim: int,
    interleaved: bool,
    factor: np.float32,
) -> None:
    entry = at(cache, at(pages, token)[0], 0, at(offsets, token)[0])
    _scale(entry, at(latent, token), rank, factor)
    _rotate(entry + rank, at(key_rope, token), rotation, token, rope_dim, interleaved, factor)


@helper
def load_query(
    target: Pointer, query: View, rope: Rotary, token: int, head: int, dim: int, scale: np.float32
) -> None:
    rotary, rotation, start, rope_dim, interleaved = rope
    source, end = at(query, token, head), start + rope_dim
    _scale(target, source, start, scale)
    _rotate(target + start, at(rotary, token, head), rotation, token, rope_dim, interleaved, scale)
    _scale(target + end, source + end, dim - end, scale)


@kernel(TOKEN_GRAIN)
def rotate_in_place(
    token: int, thread: int, x: View, rotation: View, heads: int, dim: int, interleaved: bool
) -> None:
    for head in range(heads):
        _rotate(at(x, token, head), at(x, token, head), rotation, token, dim, interleaved, ONE)
