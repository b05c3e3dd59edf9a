"""The Mamba2 mixer, and the short convolution that recurrent layers start with."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from baton.cache.layout import Field
from baton.layers.basic import Linear, Step
from baton.layers.builder import Builder


class CausalConv:
    def __init__(self, build: Builder, weight: Tensor, bias: Tensor | None = None) -> None:
        channels, _, taps = weight.shape
        self.kernels = build.kernels
        self.weight, self.bias = weight[:, 0].T.contiguous(), bias
        self.window = build.layout.declare(
            Field("convolution", "state", 1, (taps - 1, channels), build.kernels.dtype)
        )

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        window = step.cache[self.window]
        return self.kernels.causal_conv(x, self.weight, self.bias, window, step.batch)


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
        self.kernels, self.config = build.kernels, config
        heads, width = config.heads, config.heads * config.head_dim
        self.conv_sizes = (width, *2 * [config.groups * config.state_dim])  # x, B, C
        channels = sum(self.conv_sizes)
        self.sizes = (width, channels, heads)  # gate, what is convolved, dt

        self.project = Linear(build, {"in_proj": sum(self.sizes)}, config.hidden, config.bias)
        self.conv = CausalConv(
            build,
            build.fp32("conv1d.weight", channels, 1, config.taps),
            build.fp32("conv1d.bias", channels) if config.conv_bias else None,
        )
        # Some configs write "no limit" as 1e308, which doesn't fit fp32.
        self.dt_limits = [min(limit, torch.finfo(torch.float32).max) for limit in config.dt_limits]
        self.dt_bias = build.fp32("dt_bias", heads)
        self.a = -build.fp32("A_log", heads).exp()
        self.d = build.fp32("D", heads)
        self.norm = build.fp32("norm.weight", width)
        self.out = Linear(build, {"out_proj": config.hidden}, width, config.bias)
        self.state = build.layout.declare(
            Field("ssm", "state", heads, (config.head_dim, config.state_dim), torch.float32)
        )

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        config, tokens = self.config, x.shape[0]
        gate, x, dt = self.project(x).split_with_sizes(self.sizes, -1)
        x, b, c = self.conv(x, step).split_with_sizes(self.conv_sizes, -1)
        y = self.kernels.mamba_scan(
            x.view(tokens, config.heads, -1),
            F.softplus(dt + self.dt_bias).clamp_(*self.dt_limits),
            self.a,
            b.view(tokens, config.groups, -1),
            c.view(tokens, config.groups, -1),
            self.d,
            step.cache[self.state],
            step.batch,
        ).reshape(tokens, -1)
        return self.out(self.kernels.gated_rms_norm(y, gate, self.norm, config.groups, config.eps))
