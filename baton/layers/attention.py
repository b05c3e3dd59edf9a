"""Grouped-query attention over paged keys and values."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from baton.cache.layout import CacheGroup, Field
from baton.kernels.fused import HeadNorms
from baton.kernels.interface import AttentionShape
from baton.layers.basic import ForwardContext, Linear, RMSNorm
from baton.layers.builder import Builder
from baton.layers.causal_lm import Rope
from baton.parallel import Shard, Size


@dataclass(frozen=True, slots=True, kw_only=True)
class AttentionConfig:
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    scale: float | None = None
    """None is 1 / sqrt(head_dim)."""
    bias: bool = False
    out_bias: bool = False
    window: int | None = None
    """How many keys a query sees, its own included."""
    rope: Rope | bool = True
    """Whether the model's RoPE applies, or another that does."""
    sinks: bool = False
    gate: Literal["q_proj", "gate_proj"] | None = None
    """Where a sigmoid gate on the result comes from. In `q_proj`, each head's follows its query."""
    keys_as_values: bool = False
    """There is no `v_proj`. Keys and values still differ, by `EachHeadNorm` and by RoPE."""


class Attention:
    def __init__(
        self,
        build: Builder,
        config: AttentionConfig,
        norms: "EachHeadNorm | AllHeadsNorm | None" = None,
    ) -> None:
        self.kernels, self.config = build.kernels, config
        self.all_heads_norm = norms if isinstance(norms, AllHeadsNorm) else None
        self.head_norms = norms.for_kernel(config) if isinstance(norms, EachHeadNorm) else None
        hidden, dim = config.hidden, config.head_dim
        heads, kv_heads = build.heads(config.heads), build.heads(config.kv_heads, shared=True)
        query, key = heads * dim, kv_heads * dim
        outputs: dict[str, Size] = {"q_proj": query, "k_proj": key, "v_proj": key}
        if config.gate == "q_proj":
            (own,) = heads.ranges
            halves = [
                range(2 * head + half, 2 * head + half + 1) for half in (1, 0) for head in own
            ]
            outputs["q_proj"] = Shard(2 * heads.total, tuple(halves)) * dim  # Gates first.
        elif config.gate:
            outputs = {config.gate: query, **outputs}
        if config.keys_as_values:
            del outputs["v_proj"]
        self.project = Linear(build, outputs, hidden, config.bias)
        self.out = Linear(build, {"o_proj": hidden}, query, config.out_bias)
        self.sinks = build.fp32("sinks", heads) if config.sinks else None
        self.heads, self.kv_heads = heads.size, kv_heads.size

        page_size, dtype = build.page_size, build.kv_dtype
        scale = dim**-0.5 if config.scale is None else config.scale
        self.kernel = build.attention(
            AttentionShape(heads.size, kv_heads.size, dim, scale, page_size, dtype, config.window)
        )
        self.cache_scales = build.kv_scales(config.kv_heads)
        self.cache = build.layout.declare(
            Field(
                "keys_values",
                CacheGroup.sliding(config.window),
                kv_heads,
                (2, page_size, dim),
                dtype,
            )
        )

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        config, heads, kv_heads = self.config, self.heads, self.kv_heads
        qkv = self.project(x).view(x.shape[0], -1, config.head_dim)
        if config.gate:
            gate, qkv = qkv[:, :heads], qkv[:, heads:]
        if self.all_heads_norm:
            parts = qkv.split_with_sizes((heads, kv_heads, kv_heads), 1)
            qkv = torch.cat([*self.all_heads_norm(*parts)], dim=1)
        y = context.by_rows(self._attend, qkv)
        return self.out(self.kernels.sigmoid_gate(y, gate.flatten(1)) if config.gate else y)

    def _attend(self, context: ForwardContext, qkv: Tensor) -> Tensor:
        rotation, cache = context.rotation_for(self.config.rope), context.cache[self.cache]
        batch = context.batch.seen_through(self.config.window)
        return self.kernel.attend(
            qkv, rotation, cache, batch, self.sinks, self.cache_scales, self.head_norms
        )


@dataclass(frozen=True, slots=True)
class EachHeadNorm:
    query: RMSNorm
    key: RMSNorm
    value: RMSNorm | None = None

    def for_kernel(self, config: AttentionConfig) -> HeadNorms:
        value = self.value.arguments if self.value else None
        return HeadNorms(self.query.arguments, self.key.arguments, value, config.keys_as_values)


class AllHeadsNorm:
    """One norm over all the queries of a token, and one over all its keys."""

    def __init__(self, build: Builder, config: AttentionConfig, eps: float) -> None:
        self.group, self.eps = build.group, eps
        heads, kv_heads = build.heads(config.heads), build.heads(config.kv_heads, shared=True)
        self.norms = (
            RMSNorm(build / "q_norm", heads * config.head_dim, eps),
            RMSNorm(build / "k_norm", kv_heads * config.head_dim, eps),
        )

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Sequence[Tensor]:
        parts = list(zip(self.norms, (query.flatten(1), key.flatten(1)), strict=True))
        if self.group.size == 1:
            queries, keys = (norm(x) for norm, x in parts)
        else:
            # Each KV head has as many copies as any other, so the ranks' means can be averaged.
            means = torch.stack([x.float().square().mean(-1, keepdim=True) for _, x in parts])
            scales = (self.group.sum(means) / self.group.size + self.eps).rsqrt()
            queries, keys = (
                (x * scale * norm.weight).to(x.dtype)
                for (norm, x), scale in zip(parts, scales, strict=True)
            )
        return queries.view(query.shape), keys.view(key.shape), value
