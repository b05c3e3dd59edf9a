"""Kimi delta attention (KDA): a recurrent mixer whose state forgets channel by channel."""

import torch
from torch import Tensor

from baton.cache.layout import STATE, Field
from baton.layers.basic import ForwardContext, Linear, RMSNorm
from baton.layers.builder import Builder
from baton.layers.mamba import CausalConv
from baton.parallel import Size


class DeltaAttention:
    def __init__(
        self,
        build: Builder,
        hidden: int,
        heads: int,
        dim: int,
        taps: int,
        eps: float,
        lowest_decay: float | None = None,
    ) -> None:
        """With `lowest_decay`, as in GLM, a sigmoid keeps the decay's logarithm above that."""
        own = build.heads(heads)
        self.kernels = build.kernels
        self.shape = own.size, dim
        width = own * dim
        outputs: dict[str, Size] = dict.fromkeys(["q_proj", "k_proj", "v_proj"], width)
        self.project = Linear(build, outputs | dict(f_a_proj=dim, g_a_proj=dim, b_proj=own), hidden)
        self.sizes = (3 * width.size, dim, dim, own.size)
        filters = [build.fp32(f"{name}_conv1d.weight", width, 1, taps) for name in "qkv"]
        self.conv = CausalConv(build, width + width + width, torch.cat(filters))
        self.forget = Linear(build, {"f_b_proj": width}, dim)
        self.dt_bias = build.fp32("dt_bias", width)
        self.lowest_decay = lowest_decay
        shape = (1, 1, own, 1) if lowest_decay is None else (own,)  # As each is published.
        self.rate = build.fp32("A_log", *shape).flatten().exp().repeat_interleave(dim)
        self.negative_rate = -self.rate
        self.gate = Linear(build, {"g_b_proj": width}, dim)
        self.norm = RMSNorm(build / "o_norm", dim, eps)
        self.out = Linear(build, {"o_proj": hidden}, width)
        self.state = build.layout.declare(Field("kda", STATE, own, (dim, dim), torch.float32))

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        qkv, forget, gate, beta = self.project(x).split_with_sizes(self.sizes, -1)
        forget = self.forget(forget)
        if self.lowest_decay is None:
            decay = self.kernels.softplus(forget, self.dt_bias, self.negative_rate)
        else:
            decay = (self.rate * (forget + self.dt_bias)).sigmoid_().mul_(self.lowest_decay)
        y = context.by_rows(self._scan, qkv, decay.view(-1, *self.shape), beta.float().sigmoid())
        return self.out(self.norm.gated(y, self.gate(gate), "sigmoid"))

    def _scan(self, context: ForwardContext, qkv: Tensor, decay: Tensor, beta: Tensor) -> Tensor:
        qkv = self.conv(qkv, context).view(-1, 3, *self.shape)
        return context.recur(self.kernels.delta_scan, qkv, decay, beta, context.cache[self.state])
