"""DeepSeek's lightning indexer: a cheap score for every key, of which attention reads the best."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from baton.kernels.interface import E4M3
from baton.kernels.sparse import KeyChoice
from baton.layers.basic import ForwardContext, Linear, Mixer
from baton.layers.builder import Builder
from baton.layers.keys import KeyCache, PartialRope, Pooling

_LAYER_NORM_EPS = 1e-6


@dataclass(frozen=True, slots=True, kw_only=True)
class IndexerSizes:
    hidden: int
    query_rank: int
    heads: int
    dim: int
    count: int
    """How many keys a token chooses."""
    every: int = 1
    """How many tokens a key stands for."""


class Indexer:
    """Every rank runs all of it on the same input, so they make the same choice."""

    def __init__(
        self, build: Builder, sizes: IndexerSizes, key: Mixer, rope: PartialRope | None
    ) -> None:
        self.kernels, self.sizes, self._key, self._rope = build.kernels, sizes, key, rope
        self._query = Linear(build, {"wq_b": sizes.heads * sizes.dim}, sizes.query_rank)
        # The published score also has two constant factors, which change no choice.
        self._weights = build.fp32("weights_proj.weight", sizes.heads, sizes.hidden)
        dtype = torch.bfloat16 if build.kv_dtype == E4M3 else build.kv_dtype
        self._cache = KeyCache(build, "index_keys", sizes.dim, dtype, every=sizes.every)

    def __call__(self, x: Tensor, query_latent: Tensor, context: ForwardContext) -> KeyChoice:
        query = self._query(query_latent).unflatten(1, (self.sizes.heads, -1))
        if self._rope:
            self._rope(query, context)
        keys = self._cache.write(self._key(x, context), context)
        weights = F.linear(x.float(), self._weights)
        return self.kernels.choose_keys(query, weights, keys, self.sizes.count)


class IndexKey:
    """DeepSeek-V3.2's, for each token."""

    def __init__(self, build: Builder, sizes: IndexerSizes, rope: PartialRope | None) -> None:
        self._project, self._rope = Linear(build, {"wk": sizes.dim}, sizes.hidden), rope
        self._weight = build.fp32("k_norm.weight", sizes.dim)
        self._bias = build.fp32("k_norm.bias", sizes.dim)

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        key = self._project(x).float()
        key = F.layer_norm(key, key.shape[1:], self._weight, self._bias, _LAYER_NORM_EPS).to(
            x.dtype
        )
        return self._rope(key, context) if self._rope else key


class PooledIndexKey:
    """GLM-5.3-Flash's, for each group of tokens."""

    def __init__(self, build: Builder, sizes: IndexerSizes) -> None:
        self.kernels, self._key = build.kernels, IndexKey(build, sizes, rope=None)
        gate = build.weight("index_kpool_compress_gate", sizes.dim, sizes.hidden)
        self._gate = build.kernels.pack(gate)
        bias = build.fp32("index_kpool_compress_ape", sizes.every, sizes.dim)
        self._pooling = Pooling(build, "index_inputs", bias, sizes.dim)

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        both = [self._key(x, context), self.kernels.linear(x, self._gate)]
        return self._pooling(torch.cat(both, dim=1), context)
