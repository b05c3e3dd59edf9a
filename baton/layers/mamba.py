"""The Mamba2 mixer, and the short convolution that recurrent layers start with."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from baton.cache.layout import STATE, Field
from baton.layers.basic import ForwardContext, Linear
from baton.layers.builder import Builder
from baton.parallel import Shard


class CausalConv:
    def __init__(
        self, build: Builder, channels: Shard, weight: Tensor, bias: Tensor | None = None
    ) -> None:
        taps = weight.shape[-1]
        self.kernels = build.kernels
        self.weight = weight[:, 0].T.contiguous()
        self.bias = bias
        self.window = build.layout.declare(
            Field("convolution", STATE, 1, (taps - 1, channels), build.kernels.dtype)
        )

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        window = context.cache[self.window]
        return context.recur(self.kernels.causal_conv, x, self.weight, self.bias, window)


@dataclass(frozen=True, slots=True, kw_only=True)
class MambaConfig:
    hidden: int
    heads: int
    head_dim: int
    state_dim: int
    groups: int
    taps: int
    eps: float
    dt_limits: tuple[float, float]
    conv_bias: bool
    bias: bool


class Mamba2:
    def __init__(self, build: Builder, config: MambaConfig) -> None:
        self.kernels, self.group, self.config = build.kernels, build.group, config
        heads, self.groups = build.heads(config.heads), build.heads(config.groups, shared=True)
        width, shared = heads * config.head_dim, self.groups * config.state_dim
        channels = width + shared + shared
        self.heads = heads.size
        self.conv_sizes = (width.size, shared.size, shared.size)  # x, B, C
        self.sizes = (width.size, channels.size, heads.size)  # gate, what is convolved, dt

        outputs = {"in_proj": width + channels + heads}
        self.project = Linear(build, outputs, config.hidden, config.bias)
        self.conv = CausalConv(
            build,
            channels,
            build.fp32("conv1d.weight", channels, 1, config.taps),
            build.fp32("conv1d.bias", channels) if config.conv_bias else None,
        )
        # Some configs write "no limit" as 1e308, which doesn't fit fp32.
        low, high = (min(limit, torch.finfo(torch.float32).max) for limit in config.dt_limits)
        self.dt_limits = float(low), float(high)
        self.dt_bias = build.fp32("dt_bias", heads)
        self.a = -build.fp32("A_log", heads).exp()
        self.d = build.fp32("D", heads)
        self.norm = build.fp32("norm.weight", width)
        self.out = Linear(build, {"out_proj": config.hidden}, width, config.bias)
        self.state = build.layout.declare(
            Field("ssm", STATE, heads, (config.head_dim, config.state_dim), torch.float32)
        )

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        gate, x, dt = self.project(x).split_with_sizes(self.sizes, -1)
        dt = self.kernels.softplus(dt, self.dt_bias, limits=self.dt_limits)
        return self.out(self._gated_norm(context.by_rows(self._scan, x, dt), gate))

    def _scan(self, context: ForwardContext, x: Tensor, dt: Tensor) -> Tensor:
        tokens = x.shape[0]
        x, b, c = self.conv(x, context).split_with_sizes(self.conv_sizes, -1)
        y = context.recur(
            self.kernels.mamba_scan,
            x.view(tokens, self.heads, -1),
            dt,
            self.a,
            b.view(tokens, self.groups.size, -1),
            c.view(tokens, self.groups.size, -1),
            self.d,
            context.cache[self.state],
        )
        return y.reshape(tokens, -1)

    def _gated_norm(self, y: Tensor, gate: Tensor) -> Tensor:
        groups, eps, ranks = self.groups, self.config.eps, self.group.size
        if groups.total >= ranks:
            return self.kernels.gated_rms_norm(y, gate, self.norm, groups.size, eps)
        # A group's channels are on several ranks.
        gated = y.float() * F.silu(gate.float())
        squares = gated.new_zeros(len(y), groups.total)
        squares[:, groups.start] = gated.square().mean(-1) * groups.total / ranks
        mean = self.group.sum(squares)[:, groups.start, None]
        return (gated * (mean + eps).rsqrt() * self.norm).to(y.dtype)
