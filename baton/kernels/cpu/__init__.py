"""The tuned CPU back end: numba kernels with fp32 activations and sums.

Weights and caches stay in the dtype that they come in, and are widened as they are read. `jit`,
`memory` and `vectors` are the small language that the other modules write their kernels in.
"""

from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from baton.kernels.cpu import linear, pointwise, recurrent, sampling
from baton.kernels.cpu.attention import PagedAttention, PagedLatentAttention
from baton.kernels.cpu.graphs import CpuGraphs
from baton.kernels.cpu.memory import view
from baton.kernels.cpu.thread_pool import ThreadPool
from baton.kernels.interface import (
    Activation,
    AttentionBackend,
    AttentionShape,
    Batch,
    LatentAttentionBackend,
    LatentShape,
    Matrix,
    Quantized,
    SamplingBatch,
)
from baton.kernels.reference import ReferenceKernels


class CpuKernels(ReferenceKernels):
    def __init__(self, threads: int, allowed: Callable[[], int] | None = None) -> None:
        """`allowed` says how many of the threads may be used just now."""
        if threads < 1:
            raise ValueError(f"threads must be at least 1, not {threads}")
        super().__init__(torch.device("cpu"), torch.float32)
        self.pool = ThreadPool(threads, allowed or (lambda: threads))
        self._graphs = CpuGraphs(self.pool)

    def play(self, name: str, shape: Hashable, step: Callable[[], None]) -> None:
        self._graphs.play(name, shape, step)

    def pack(self, weight: Tensor | Quantized) -> Matrix:
        return linear.pack(weight.widen() if isinstance(weight, Quantized) else weight)

    def embed(self, tokens: Tensor, matrix: Matrix) -> Tensor:
        return linear.embed(tokens, matrix)

    def linear(self, x: Tensor, matrix: Matrix, bias: Tensor | None = None) -> Tensor:
        result = linear.product(x, matrix, self.pool)
        return result if bias is None else result.add_(bias)

    def head_linear(self, x: Tensor, stack: Matrix) -> Tensor:
        return linear.product(x, stack, self.pool)

    def activate(self, x: Tensor, activation: Activation) -> Tensor:
        tokens, width = x.shape
        if activation == "swiglu":
            return self._swiglu(x, x, width // 2, width // 2)
        result = x.new_empty(tokens, width)
        self.pool.run(pointwise.relu2, tokens, view(result), view(x), width)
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
        expert_ids, order = chosen.flatten().sort()
        hidden = x.index_select(0, order // chosen.shape[1])
        hidden = self.activate(linear.product(hidden, up, self.pool, expert_ids), activation)
        outputs = linear.product(hidden, down, self.pool, expert_ids)
        result, places = x.new_empty(*x.shape), order.argsort().view(chosen.shape)
        views = view(result), view(outputs), view(places), view(weights)
        self.pool.run(pointwise.weighted_sum, len(x), *views, chosen.shape[1], x.shape[1])
        return result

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
        self.pool.run(pointwise.gated_rms_norm, tokens, *views, groups, width // groups, eps)
        return result

    def attention(self, shape: AttentionShape) -> AttentionBackend:
        return PagedAttention(shape, self.pool)

    def latent_attention(self, shape: LatentShape) -> LatentAttentionBackend:
        return PagedLatentAttention(shape, self.pool)

    def causal_conv(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, window: Tensor, batch: Batch
    ) -> Tensor:
        return recurrent.causal_conv(x, weight, bias, window, batch, self.pool)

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
        return recurrent.mamba_scan(x, dt, a, b, c, d, state, batch, self.pool)

    def delta_scan(
        self, qkv: Tensor, decay: Tensor, beta: Tensor, state: Tensor, batch: Batch
    ) -> Tensor:
        return recurrent.delta_scan(qkv, decay, beta, state, batch, self.pool)

    def sample(self, logits: Tensor, params: SamplingBatch) -> Tensor:
        return sampling.sample(logits, params, self.pool)

    def _swiglu(self, gate: Tensor, up: Tensor, shift: int, width: int) -> Tensor:
        tokens = gate.shape[0]
        result = gate.new_empty(tokens, width)
        self.pool.run(pointwise.swiglu, tokens, view(result), view(gate), view(up), shift, width)
        return result

    def _rms_norm(self, x: Tensor, addend: Tensor | None, weight: Tensor, eps: float) -> Tensor:
        shape = x.shape
        result, heads = x.new_empty(*shape), shape[1] if len(shape) == 3 else 1
        views = view(result), view(x), view(addend), view(weight)
        sizes, changed = (heads, shape[-1], eps), None if addend is None else x
        self.pool.run(pointwise.rms_norm, shape[0] * heads, *views, *sizes, overwrites=changed)
        return result
