"""The tuned CPU back end: numba kernels with fp32 activations and sums.

Weights and caches stay in the dtype that they come in, and are widened as they are read. `jit`,
`memory` and `vectors` are the small language that the other modules write their kernels in.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from baton.kernels.cpu import linear, pointwise, recurrent, sampling
from baton.kernels.cpu.attention import PagedAttention, PagedLatentAttention
from baton.kernels.cpu.memory import view
from baton.kernels.interface import (
    Activation,
    Attention,
    AttentionShape,
    Batch,
    Draws,
    LatentAttention,
    LatentShape,
    Matrix,
    Quantized,
)
from baton.kernels.reference import ReferenceKernels


class CpuKernels(ReferenceKernels):
    def __init__(self, threads: int) -> None:
        if threads < 1:
            raise ValueError(f"threads must be at least 1, not {threads}")
        super().__init__(torch.device("cpu"), torch.float32)
        self._threads = threads

    def pack(self, weight: Tensor | Quantized) -> Matrix:
        return linear.pack(weight.widen() if isinstance(weight, Quantized) else weight)

    def embed(self, tokens: Tensor, matrix: Matrix) -> Tensor:
        return linear.embed(tokens, matrix)

    def linear(self, x: Tensor, matrix: Matrix, bias: Tensor | None = None) -> Tensor:
        result = linear.product(x, matrix, self._threads)
        return result if bias is None else result.add_(bias)

    def head_linear(self, x: Tensor, stack: Matrix) -> Tensor:
        return linear.product(x, stack, self._threads, groups=x.shape[1])

    def activate(self, x: Tensor, activation: Activation) -> Tensor:
        tokens, width = x.shape
        if activation == "swiglu":
            return self._swiglu(x, x, width // 2, width // 2)
        result = x.new_empty(tokens, width)
        pointwise.relu2(tokens, self._threads, view(result), view(x), width)
        return result

    def experts(
        self,
        x: Tensor,
        up: Matrix,
        down: Matrix,
        activation: Activation,
        chosen: Tensor,
        weights: Tensor,
    ) -> Tensor:
        count = up.data.shape[0]
        experts, order = chosen.flatten().sort()
        bounds = torch.searchsorted(experts, torch.arange(count + 1))
        hidden = x.index_select(0, order // chosen.shape[1])
        hidden = self.activate(linear.product(hidden, up, self._threads, count, bounds), activation)
        outputs = linear.product(hidden, down, self._threads, count, bounds)
        outputs[int(bounds[-1]) :] = 0  # Other ranks' experts.
        places = order.argsort().view(chosen.shape)
        return F.embedding_bag(places, outputs, mode="sum", per_sample_weights=weights)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return self._rms_norm(x, None, weight, eps)

    def add_rms_norm(self, residual: Tensor, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return self._rms_norm(residual, x, weight, eps)

    def gated_rms_norm(
        self, x: Tensor, gate: Tensor, weight: Tensor, groups: int, eps: float
    ) -> Tensor:
        tokens, width = x.shape
        gated, result = self._swiglu(gate, x, 0, width), x.new_empty(tokens, width)
        views = view(result), view(gated), view(weight)
        pointwise.gated_rms_norm(tokens, self._threads, *views, groups, width // groups, eps)
        return result

    def attention(self, shape: AttentionShape) -> Attention:
        return PagedAttention(shape, self._threads)

    def latent_attention(self, shape: LatentShape) -> LatentAttention:
        return PagedLatentAttention(shape, self._threads)

    def causal_conv(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, window: Tensor, batch: Batch
    ) -> Tensor:
        return recurrent.causal_conv(x, weight, bias, window, batch, self._threads)

    def mamba_scan(
        self,
        x: Tensor,
        dt: Tensor,
        a: Tensor,
        b: Tensor,
        c: Tensor,
        d: Tensor,
        state: Tensor,
        batch: Batch,
    ) -> Tensor:
        return recurrent.mamba_scan(x, dt, a, b, c, d, state, batch, self._threads)

    def delta_scan(
        self, qkv: Tensor, decay: Tensor, beta: Tensor, state: Tensor, batch: Batch
    ) -> Tensor:
        return recurrent.delta_scan(qkv, decay, beta, state, batch, self._threads)

    def sample(self, logits: Tensor, draws: Draws) -> Tensor:
        return sampling.sample(logits, draws, self._threads)

    def _swiglu(self, gate: Tensor, up: Tensor, shift: int, width: int) -> Tensor:
        tokens = gate.shape[0]
        result = gate.new_empty(tokens, width)
        pointwise.swiglu(tokens, self._threads, view(result), view(gate), view(up), shift, width)
        return result

    def _rms_norm(self, x: Tensor, addend: Tensor | None, weight: Tensor, eps: float) -> Tensor:
        shape = x.shape
        result, heads = x.new_empty(*shape), shape[1] if len(shape) == 3 else 1
        views = view(result), view(x), view(addend), view(weight)
        pointwise.rms_norm(shape[0] * heads, self._threads, *views, heads, shape[-1], eps)
        return result
