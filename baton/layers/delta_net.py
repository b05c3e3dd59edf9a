"""The gated delta net: a recurrent mixer whose state forgets head by head."""

from dataclasses import dataclass
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from baton.cache.layout import STATE, Field
from baton.layers.basic import ForwardContext, Linear, RMSNorm
from baton.layers.builder import Builder
from baton.layers.mamba import CausalConv
from baton.parallel import Shard, Size


@dataclass(frozen=True, slots=True, kw_only=True)
class DeltaNetConfig:
    hidden: int
    heads: int
    """Of values, each with a state. Several share the query and key of one key head."""
    key_heads: int
    dim: int
    taps: int
    eps: float
    grouped: bool = False
    """The checkpoint has `in_proj_qkvz` and `in_proj_ba`, each in the order of the key heads."""


class GatedDeltaNet:
    def __init__(self, build: Builder, config: DeltaNetConfig) -> None:
        self.kernels = build.kernels
        hidden, dim = config.hidden, config.dim
        heads, key_heads = build.heads(config.heads), build.heads(config.key_heads, shared=True)
        channels = (key_heads + key_heads + heads) * dim
        self.dim, self.sizes = dim, (channels.size, heads.size * dim)

        # FP8 checkpoints leave b and a in 16 bits, so those are a matrix of their own.
        qkvz: dict[str, Size] = {"in_proj_qkv": channels, "in_proj_z": heads * dim}
        ba: dict[str, Size] = {"in_proj_b": heads, "in_proj_a": heads}
        if config.grouped:
            groups = config.key_heads
            qkvz = {"in_proj_qkvz": _ungrouped(groups, key_heads, key_heads, heads, heads) * dim}
            ba = {"in_proj_ba": _ungrouped(groups, heads, heads)}
        self.qkvz, self.ba = Linear(build, qkvz, hidden), Linear(build, ba, hidden)
        filters = build.fp32("conv1d.weight", channels, 1, config.taps)
        self.conv = CausalConv(build, channels, filters)
        self.dt_bias = build.fp32("dt_bias", heads)
        self.a = -build.fp32("A_log", heads).exp()
        self.norm = RMSNorm(build / "norm", dim, config.eps)
        self.out = Linear(build, {"out_proj": hidden}, heads * dim)
        self.state = build.layout.declare(
            Field("delta_net", STATE, heads, (dim, dim), torch.float32)
        )

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        qkv, gate = self.qkvz(x).split_with_sizes(self.sizes, -1)
        beta, dt = self.ba(x).float().chunk(2, -1)
        decay = self.kernels.softplus(dt, self.dt_bias, self.a)
        y = context.by_rows(self._scan, qkv, decay, beta.sigmoid())
        return self.out(self.norm.gated(y, gate, "silu"))

    def _scan(self, context: ForwardContext, qkv: Tensor, decay: Tensor, beta: Tensor) -> Tensor:
        qkv = self.conv(qkv, context).view(qkv.shape[0], -1, self.dim)
        state = context.cache[self.state]
        return context.recur(self.kernels.gated_delta_scan, qkv, decay, beta, state)


def _ungrouped(groups: int, *parts: Shard) -> Shard:
    """The parts one after another, from an axis on which each group has a slice of every part."""
    edges = list(accumulate((part.total // groups for part in parts), initial=0))
    places = [
        head // (stop - start) * edges[-1] + start + head % (stop - start)
        for part, (start, stop) in zip(parts, pairwise(edges), strict=True)
        for head in part.ranges[0]
    ]
    return Shard(groups * edges[-1], tuple(range(place, place + 1) for place in places))
