"""Paged attention by gathering each row's pages and calling SDPA."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from typing import Generic, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from baton.kernels.interface import E4M3, E4M3_MAX, UNSCALED, AttentionShape, Batch, LatentShape

Shape = TypeVar("Shape", AttentionShape, LatentShape)

MAX_GATHERED_TOKENS = 2**16
"""Bounds the memory of one call, unless a single row's context is longer."""
MAX_MASK_CELLS = 2**24
"""Likewise for its queries times its context."""


def rotate(x: Tensor, rotation: Tensor | None, interleaved: bool = False) -> Tensor:
    """RoPE on [tokens, heads, dim]. Each dimension keeps its place."""
    if rotation is None:
        return x
    cos, sin = rotation[:, None].unbind(2)
    axis, split = (-1, (-1, 2)) if interleaved else (-2, (2, -1))
    turning, rest = x.tensor_split([2 * cos.shape[-1]], dim=-1)
    first, second = turning.unflatten(-1, split).unbind(axis)
    rotated = torch.stack([first * cos - second * sin, second * cos + first * sin], axis)
    return torch.cat([rotated.flatten(-2).to(x.dtype), rest], dim=-1)


def narrow(x: Tensor, dtype: torch.dtype, scale: float) -> Tensor:
    """As a cache of this type holds it."""
    if dtype == E4M3:
        x = (x.float() * (1 / scale)).clamp_(-E4M3_MAX, E4M3_MAX)
    return x.to(dtype)


@dataclass(frozen=True, slots=True)
class _Group:
    """Rows of one width, which attend in one call."""

    tokens: slice
    pages: Tensor  # [rows, context]: where each cached token is
    offsets: Tensor  # [rows, context]
    mask: Tensor  # [rows, 1, width, context]

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """query: [tokens, heads, dim]; key, value: [rows, context, kv_heads, dim]."""
        rows, _, width, _ = self.mask.shape
        kv_heads = key.shape[2]
        # The heads that share a key become extra queries, so that no key is repeated.
        query = query[self.tokens].unflatten(0, (rows, width)).unflatten(2, (kv_heads, -1))
        sharing = query.shape[3]
        result = F.scaled_dot_product_attention(
            query.permute(0, 2, 3, 1, 4).flatten(2, 3),
            key.transpose(1, 2),
            value.transpose(1, 2),
            self.mask.repeat(1, 1, sharing, 1),
            scale=scale,
        )
        result = result.unflatten(2, (sharing, width)).permute(0, 3, 1, 2, 4)
        return result.reshape(rows * width, kv_heads * sharing, -1)

    def log_total(self, query: Tensor, key: Tensor, scale: float) -> Tensor:
        """The logarithm of each softmax's denominator: [tokens, heads], fp32."""
        rows, _, width, _ = self.mask.shape
        query = query[self.tokens].unflatten(0, (rows, width)).unflatten(2, (key.shape[2], -1))
        scores = torch.einsum("rwhsd,rchd->rwhsc", query.float(), key.float()) * scale
        hidden = ~self.mask[:, 0, :, None, None]
        return scores.masked_fill_(hidden, -torch.inf).logsumexp(-1).flatten(2).flatten(0, 1)


def _decode_spans(lengths: list[int]) -> Iterator[tuple[int, int]]:
    """Runs of rows that fit one gather, in which every row is padded to the longest."""
    first = longest = 0
    for row, length in enumerate(lengths):
        longest = max(longest, length)
        if row > first and (row + 1 - first) * longest > MAX_GATHERED_TOKENS:
            yield first, row
            first, longest = row, length
    if lengths:
        yield first, len(lengths)


def _groups(batch: Batch, page_size: int, window: int | None) -> list[_Group]:
    """The decode rows in as few groups as hold them, then each other row alone."""
    table, device = batch.rows, batch.tokens.device
    spans = list(_decode_spans(table.lengths[: batch.decodes].tolist()))
    spans += [(row, row + 1) for row in range(batch.decodes, len(table.lengths))]
    groups = []
    for first, last in spans:
        tokens = slice(table.starts[first], table.starts[last])
        lengths = torch.as_tensor(table.lengths[first:last], device=device)
        context = torch.arange(int(table.lengths[first:last].max()), device=device)
        # Past its end a row rereads its last token: masking alone would let a NaN through.
        read = torch.minimum(context, lengths[:, None] - 1)
        pages = torch.as_tensor(table.pages[first:last], device=device).gather(1, read // page_size)
        width = (tokens.stop - tokens.start) // (last - first)
        places = (lengths[:, None] + torch.arange(-width, 0, device=device))[:, None, :, None]
        mask = context <= places
        if window is not None:
            mask &= context > places - window
        offsets = read % page_size
        step = max(1, MAX_MASK_CELLS // len(context))
        if last - first > 1:
            groups.append(_Group(tokens, pages, offsets, mask))
            continue
        for start, chunk in zip(count(tokens.start, step), mask.split(step, dim=2), strict=False):
            groups.append(_Group(slice(start, start + chunk.shape[2]), pages, offsets, chunk))
    return groups


class _Gather(Generic[Shape]):
    def __init__(self, shape: Shape, window: int | None = None) -> None:
        self._shape: Shape = shape
        self._window = window
        self._groups: list[_Group] = []

    def prepare(self, batch: Batch) -> None:
        self._groups = _groups(batch, self._shape.page_size, self._window)


class GatherAttention(_Gather[AttentionShape]):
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
        query, key, value = qkv.split([shape.heads, shape.kv_heads, shape.kv_heads], dim=1)
        key_scale, value_scale = cache_scales
        cache[batch.pages, :, 0, batch.offsets] = narrow(
            rotate(key, rotation), cache.dtype, key_scale
        )
        cache[batch.pages, :, 1, batch.offsets] = narrow(value, cache.dtype, value_scale)
        query, scale = rotate(query, rotation), shape.scale * key_scale
        results = []
        for group in self._groups:
            key, value = cache[group.pages, :, :, group.offsets].to(query.dtype).unbind(3)
            results.append(group.attend(query, key, value, scale) * value_scale)
            if sinks is not None:
                share = torch.sigmoid(group.log_total(query, key, scale) - sinks)
                results[-1] = (results[-1] * share[..., None]).to(query.dtype)
        return torch.cat(results).flatten(1)


class GatherLatentAttention(_Gather[LatentShape]):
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
        key_rope = rotate(key_rope[:, None], rotation, shape.interleaved)
        entry = torch.cat([latent[:, None], key_rope], dim=-1)
        cache[batch.pages, :, batch.offsets] = narrow(entry, cache.dtype, cache_scale)
        query = torch.cat([query, rotate(query_rope, rotation, shape.interleaved)], dim=-1)
        results = []
        for group in self._groups:
            key = cache[group.pages, :, group.offsets].to(query.dtype)
            # SDPA's fused kernels want values as wide as keys, so the rotary part is cut after.
            mixed = group.attend(query, key, key, shape.scale * cache_scale)
            results.append(mixed[..., : shape.rank] * cache_scale)
        return torch.cat(results)
