"""DeepSeek-V4's attention: a short window, and pooled keys for everything before it.

One vector is both key and value, for every head.
"""

from dataclasses import dataclass

from torch import Tensor

from baton.layers.basic import ForwardContext, Linear, RMSNorm
from baton.layers.builder import Builder
from baton.layers.indexer import Indexer
from baton.layers.keys import KeyCache, PartialRope, Pooling, whole_choice, window_choice


@dataclass(frozen=True, slots=True, kw_only=True)
class CompressedSizes:
    hidden: int
    heads: int
    dim: int
    query_rank: int
    groups: int
    """The heads' results are narrowed group by group, each to `output_rank`."""
    output_rank: int
    window: int
    eps: float


class Compressor:
    """A key for each `every` tokens. With `overlap`, it also draws on the group before."""

    def __init__(
        self,
        build: Builder,
        sizes: CompressedSizes,
        dim: int,
        every: int,
        overlap: bool,
        rope: PartialRope,
    ) -> None:
        width = 2 * dim if overlap else dim
        self.every, self._rope = every, rope
        self._project = Linear(build, {"wkv": width, "wgate": width}, sizes.hidden)
        bias = build.fp32("ape", every, width)
        self._pooling = Pooling(build, f"inputs_of_{every}_to_{dim}", bias, dim)
        self._norm = RMSNorm(build / "norm", dim, sizes.eps)

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        key = self._norm(self._pooling(self._project(x), context))
        return self._rope(key, context, lag=self.every - 1)


class CompressedAttention:
    """Without an indexer it sees every pooled key, and without a compressor only the window."""

    def __init__(
        self,
        build: Builder,
        sizes: CompressedSizes,
        rope: PartialRope,
        compressor: Compressor | None,
        indexer: Indexer | None,
    ) -> None:
        self.kernels, self.sizes, self.rope = build.kernels, sizes, rope
        self.compressor, self.indexer = compressor, indexer
        hidden, dim, rank = sizes.hidden, sizes.dim, sizes.output_rank
        groups = build.heads(sizes.groups)
        heads = groups * (sizes.heads // sizes.groups)
        self.down = Linear(build, {"wq_a": sizes.query_rank, "wkv": dim}, hidden)
        self.query_norm = RMSNorm(build / "q_norm", sizes.query_rank, sizes.eps)
        self.up = Linear(build, {"wq_b": heads * dim}, sizes.query_rank)
        self.head_norm = RMSNorm(build, dim, sizes.eps, scale="1")
        self.key_norm = RMSNorm(build / "kv_norm", dim, sizes.eps)
        self.sinks = build.fp32("attn_sink", heads)

        self.group_width = sizes.heads // sizes.groups * dim
        narrow = build.weight("wo_a.weight", groups * rank, self.group_width)
        self.narrow = build.stack(
            range(groups.size), narrow.view(groups.size, rank, -1).__getitem__
        )
        self.out = Linear(build, {"wo_b": hidden}, groups * rank)

        dtype, scale = build.kv_dtype, max(build.kv_scales(1))
        self.recent = KeyCache(build, "keys", dim, dtype, sizes.window, scale=scale)
        if compressor:
            every = compressor.every
            self.pooled = KeyCache(build, f"keys_of_{every}", dim, dtype, every=every, scale=scale)

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        return context.by_rows(self._attend, x)

    def _attend(self, context: ForwardContext, x: Tensor) -> Tensor:
        sizes, tokens = self.sizes, x.shape[0]
        query_latent, key = self.down(x).split_with_sizes((sizes.query_rank, sizes.dim), -1)
        query_latent = self.query_norm(query_latent)
        query = self.rope(
            self.head_norm(self.up(query_latent).view(tokens, -1, sizes.dim)), context
        )
        recent = self.recent.write(self.rope(self.key_norm(key), context), context)
        selections = [(recent, window_choice(sizes.window, context))]
        if self.compressor:
            pooled = self.pooled.write(self.compressor(x, context), context)
            if self.indexer:
                selections.append((pooled, self.indexer(x, query_latent, context)))
            else:
                selections.append((pooled, whole_choice(pooled, context)))
        y = self.kernels.attend_keys(query, selections, sizes.dim**-0.5, sizes.dim, self.sinks)
        # The values are turned too, so this leaves each at its distance from the query.
        grouped = self.rope.undo(y, context).view(tokens, -1, self.group_width)
        return self.out(self.kernels.head_linear(grouped, self.narrow).reshape(tokens, -1))
