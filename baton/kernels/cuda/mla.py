"""MLA from the heads' queries to their values: absorbed, or for long prompt chunks expanded.

Absorbed, a query and a key cost 576 + 512 multiplications for each head. Expanded they cost
192 + 128, but every token of the context must first be multiplied out to keys and values.
"""

# Triton reads annotations as its own types, so kernels have only `constexpr` ones.
# mypy: allow-untyped-defs, allow-incomplete-defs

from dataclasses import replace

import numpy as np
import torch
import triton
import triton.language as tl
from flashinfer import BatchPrefillWithRaggedKVCacheWrapper
from flashinfer.utils import get_device_sm_count, is_sm90a_supported
from numpy.typing import NDArray
from torch import Tensor

from baton.kernels.cuda import rope
from baton.kernels.cuda.attention import building, pinned
from baton.kernels.cuda.fp8_cache import FP16_SHORTFALL, as_fp16, for_triton
from baton.kernels.cuda.latent_attention import FlashLatentAttention
from baton.kernels.cuda.products import head_linear
from baton.kernels.cuda.trtllm_mla import TrtllmLatentAttention
from baton.kernels.fused import LatentWeights
from baton.kernels.interface import Batch, LatentShape

KEY_DIM = VALUE_DIM = 128
"""With 64 rotary dimensions, the one shape of unequal widths that FlashInfer has."""
FEWEST_TOKENS = 256
"""With fewer prompt tokens in a step, the launches would cost more than they save."""
_TILE_TOKENS = 128
"""The queries of one head that an SM takes at a time."""


class CudaMla:
    def __init__(
        self,
        absorbed: FlashLatentAttention | TrtllmLatentAttention,
        expanded: "ExpandedAttention | None",
    ) -> None:
        self._absorbed, self._expanded = absorbed, expanded
        self._absorbed_tokens = 0

    def prepare(self, batch: Batch) -> None:
        expands = self._expanded is not None and self._expanded.plan(batch)
        self._absorbed_tokens = batch.decodes if expands else len(batch.tokens)
        self._absorbed.prepare(_cut(batch, slice(self._absorbed_tokens)))

    def attend(
        self,
        query: Tensor,
        query_rope: Tensor,
        latent: Tensor,
        key_rope: Tensor,
        rotation: Tensor | None,
        cache: Tensor,
        batch: Batch,
        cache_scale: float,
        weights: LatentWeights,
    ) -> Tensor:
        def inputs(part: slice) -> tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor, Batch]:
            turn = None if rotation is None else rotation[part]
            return query_rope[part], latent[part], key_rope[part], turn, cache, _cut(batch, part)

        tokens, heads, _ = query.shape
        out = query.new_empty(tokens, heads, weights.values.outputs)
        first, rest = slice(self._absorbed_tokens), slice(self._absorbed_tokens, None)
        if self._expanded and self._absorbed_tokens < tokens:
            # Pools are sized by one step's peak of memory, and the next step may be absorbed.
            query.new_empty(2, tokens, heads, latent.shape[1])
            self._expanded.attend(query[rest], *inputs(rest), cache_scale, weights, out[rest])
        if self._absorbed_tokens:
            absorbed = head_linear(query[first], weights.absorb.data)
            mixed = self._absorbed.attend(absorbed, *inputs(first), cache_scale, weights.norm)
            head_linear(mixed, weights.values.data, out[first])
        return out.flatten(1)


def _cut(batch: Batch, tokens: slice) -> Batch:
    """As much of it as a cache write and a plan read."""
    pages, offsets = batch.pages[tokens], batch.offsets[tokens]
    return replace(batch, tokens=batch.tokens[tokens], pages=pages, offsets=offsets)


class ExpandedAttention:
    """For the rows after a batch's decodes, with their whole contexts in the scratch.

    It takes as many heads at a time as fit there, so no partial results need merging.
    """

    def __init__(self, shape: LatentShape, dtype: torch.dtype, scratch: Tensor) -> None:
        self._shape, self._scratch, self._device = shape, scratch.view(dtype), scratch.device
        backend = "fa3" if is_sm90a_supported(self._device) else "fa2"
        # It splits no context, so it needs no room for partial results.
        self._wrapper = BatchPrefillWithRaggedKVCacheWrapper(scratch.new_empty(16), backend=backend)
        with building():
            one = np.ones(1, np.int64)
            self._plan_attention(one, one, heads=1)

    def plan(self, batch: Batch) -> bool:
        """Returns whether these rows are to be expanded."""
        rows, page_size = batch.rows, self._shape.page_size
        new = np.diff(rows.starts[batch.decodes :]).astype(np.int64)
        if new.sum() < FEWEST_TOKENS:
            return False
        lengths = rows.lengths[batch.decodes :].astype(np.int64)
        self._heads = self._heads_that_fit(int(lengths.sum()))
        if not (self._heads and self._pays(new, lengths)):
            return False
        positions = np.concatenate([np.arange(length) for length in lengths])
        pages = rows.pages[batch.decodes :][
            np.arange(len(new)).repeat(lengths), positions // page_size
        ]
        entries = pinned(np.stack([pages, positions % page_size], axis=1))
        self._entries = entries.to(self._device, non_blocking=True)
        self._plan_attention(new, lengths, self._heads)
        return True

    def _heads_that_fit(self, context: int) -> int:
        """A divisor of the heads, or 0."""
        shape = self._shape
        room = len(self._scratch) // context - shape.rank
        most = min(room // (KEY_DIM + shape.rope_dim + VALUE_DIM), shape.heads)
        return max((count for count in range(1, most + 1) if shape.heads % count == 0), default=0)

    def _pays(self, new: NDArray[np.int64], lengths: NDArray[np.int64]) -> bool:
        """By a head's multiplications. Only the absorbed kernel fills the GPU with few tiles."""
        rank, rope_dim, expanded = self._shape.rank, self._shape.rope_dim, KEY_DIM + VALUE_DIM
        pairs = (new * (lengths - new / 2)).sum()
        tiles = self._heads * (-(-new // _TILE_TOKENS)).sum()
        slowdown = max(1, get_device_sm_count(self._device) / tiles)
        saved = pairs * (2 * rank + rope_dim - slowdown * (expanded + rope_dim))
        return bool(saved > (lengths - new).sum() * rank * expanded)

    def _plan_attention(
        self, new: NDArray[np.int64], lengths: NDArray[np.int64], heads: int
    ) -> None:
        self._wrapper.plan(
            qo_indptr=pinned(np.append(0, new.cumsum())),
            kv_indptr=pinned(np.append(0, lengths.cumsum())),
            num_qo_heads=heads,
            num_kv_heads=heads,
            head_dim_qk=KEY_DIM + self._shape.rope_dim,
            head_dim_vo=VALUE_DIM,
            causal=True,
            sm_scale=self._shape.scale,
            q_data_type=self._scratch.dtype,
            disable_split_kv=True,
        )

    def attend(
        self,
        query: Tensor,
        query_rope: Tensor,
        latent: Tensor,
        key_rope: Tensor,
        rotation: Tensor | None,
        cache: Tensor,
        batch: Batch,
        cache_scale: float,
        weights: LatentWeights,
        out: Tensor,
    ) -> None:
        """This step's keys come back from the cache too, rounded as later steps will find them."""
        shape, heads, context = self._shape, self._heads, len(self._entries)
        query_rope = rope.append_latents(
            query_rope, latent, key_rope, rotation, cache, batch, shape.interleaved, cache_scale,
            weights.norm,
        )  # fmt: skip
        query = torch.cat([query, query_rope], dim=-1)
        widths = shape.rank, heads * query.shape[-1], heads * VALUE_DIM
        parts = self._scratch[: context * sum(widths)].split([context * one for one in widths])
        latents = parts[0].view(context, 1, -1).expand(-1, heads, -1)
        keys, values = (part.view(context, heads, -1) for part in parts[1:])
        rows = 8
        _read_latents[(triton.cdiv(context, rows),)](
            for_triton(cache), self._entries, parts[0], keys, cache.stride(0), context, heads,
            cache_scale * FP16_SHORTFALL, shape.rank, KEY_DIM, shape.rope_dim, rows,
        )  # fmt: skip
        for first in range(0, shape.heads, heads):
            group = slice(first, first + heads)
            head_linear(latents, weights.absorb.data[group].mT, keys[..., :KEY_DIM])
            head_linear(latents, weights.values.data[group], values)
            if heads == shape.heads:
                self._wrapper.run(query, keys, values, out=out)
            else:
                out[:, group] = self._wrapper.run(query[:, group], keys, values)


@triton.jit
def _load_cached(pointers, inside, fp8_scale):
    values = tl.load(pointers, inside, 0)
    if values.dtype == tl.uint8:
        values = as_fp16(values).to(tl.float32) * fp8_scale
    return values.to(tl.float32)


@triton.jit(do_not_specialize=["context", "heads"])
def _read_latents(
    cache, entries, latents, keys, cache_page, context, heads, fp8_scale,
    RANK: tl.constexpr, KEY: tl.constexpr, DIM: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """From each token's page and offset to `latents`, and to the end of every head's key.

    fa3 reads whole tiles of values, on into the next row's, and a weight of 0 lets NaN through.
    So a latent that isn't finite spoils its rotary key instead, which only its own row sees.
    """
    token = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    inside = token < context
    page = tl.load(entries + 2 * token, inside, 0).to(tl.int64)
    entry = cache + page * cache_page + tl.load(entries + 2 * token + 1, inside, 0) * (RANK + DIM)
    inner, turned = tl.arange(0, RANK)[None, :], tl.arange(0, DIM)[None, :]
    latent = _load_cached(entry + inner, inside, fp8_scale)
    finite = tl.abs(latent) < float("inf")
    tl.store(latents + token * RANK + inner, tl.where(finite, latent, 0.0), inside)
    rotary = _load_cached(entry + RANK + turned, inside, fp8_scale)
    rotary = tl.where(tl.min(finite.to(tl.int32), 1)[:, None] > 0, rotary, float("nan"))
    for head in range(heads):
        tl.store(keys + (token * heads + head) * (KEY + DIM) + KEY + turned, rotary, inside)
