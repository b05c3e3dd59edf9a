"""The tuned CPU back end: numba kernels with fp32 activations.

Weights and caches stay in the form that they come in, and are widened as they are read. The
exceptions are `int16`, and int8 weights, which have integer products.
`jit`, `memory`, `instructions` and `vectors` are the small language that kernels are written in.
"""

from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from baton.kernels import interface
from baton.kernels.cpu import linear, pointwise, recurrent, rope, sampling
from baton.kernels.cpu.attention import PagedAttention, PagedLatentAttention
from baton.kernels.cpu.graphs import CpuGraphs
from baton.kernels.cpu.int16 import weights as fixed_point
from baton.kernels.cpu.pointwise import gated_rms_norm, rms_norm, swiglu, weighted_sum
from baton.kernels.cpu.sparse import CpuSparse
from baton.kernels.cpu.streams import CpuStreams
from baton.kernels.cpu.thread_pool import ThreadPool
from baton.kernels.interface import Activation, Matrix
from baton.kernels.quantized import Weight
from baton.kernels.reference import ReferenceKernels

_ACTIVATIONS = {
    "geglu": pointwise.geglu,
    "swiglu_oai": pointwise.swiglu_oai,
    "swiglu_limited": pointwise.swiglu_limited,
    "relu2": pointwise.relu2,
}


class CpuKernels(recurrent.CpuRecurrence, CpuSparse, CpuStreams, ReferenceKernels):
    def __init__(
        self, threads: int, allowed: Callable[[], int] | None = None, int16: bool = False
    ) -> None:
        """`allowed` says how many of the threads may be used just now.

        With `int16`, bf16 weights and their activations are multiplied in fixed point.
        """
        if threads < 1:
            raise ValueError(f"threads must be at least 1, not {threads}")
        super().__init__(torch.device("cpu"), torch.float32)
        self.pool = ThreadPool(threads, allowed or (lambda: threads))
        self._int16 = int16
        self._graphs = CpuGraphs(self.pool)
        self.allocate_sparse_scratch()

    def run_graph(self, name: str, shape: Hashable, step: Callable[[], None]) -> None:
        self._graphs.run_graph(name, shape, step)

    def pack(self, weight: Weight) -> Matrix:
        if self._int16 and isinstance(weight, Tensor) and weight.dtype == torch.bfloat16:
            return fixed_point.pack(weight, self.pool)
        return linear.pack(weight)

    def embed(self, tokens: Tensor, matrix: Matrix) -> Tensor:
        return linear.embed(tokens, matrix, self.pool)

    def linear(self, x: Tensor, matrix: Matrix, bias: Tensor | None = None) -> Tensor:
        result = linear.product(x, matrix, self.pool)
        return result if bias is None else result.add_(bias)

    def head_linear(self, x: Tensor, stack: Matrix) -> Tensor:
        return linear.product(x, stack, self.pool)

    def activate(self, x: Tensor, activation: Activation) -> Tensor:
        tokens, width = x.shape
        width = width if activation == "relu2" else width // 2
        if activation == "swiglu":
            return self._swiglu(x, x, width, width)
        result = x.new_empty(tokens, width)
        self.pool.run(_ACTIVATIONS[activation], tokens, result, x, width)
        return result

    def experts(
        self,
        x: Tensor,
        up: Matrix,
        down: Matrix,
        activation: Activation,
        chosen: Tensor,
        weights: Tensor,
        biases: tuple[Tensor, Tensor] | None = None,
    ) -> Tensor:
        tokens, choices = chosen.shape
        expert_ids, order = chosen.flatten().sort()
        hidden = x.index_select(0, order // choices)
        up_bias, down_bias = biases or (None, None)
        hidden = self.activate(self._routed(hidden, up, up_bias, expert_ids), activation)
        outputs = self._routed(hidden, down, down_bias, expert_ids)
        result = x.new_empty(*x.shape)
        places = order.argsort().view(tokens, choices)
        self.pool.run(weighted_sum, tokens, result, outputs, places, weights, choices, x.shape[1])
        return result

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return self._rms_norm(x, None, weight, eps)

    def add_rms_norm(self, residual: Tensor, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return self._rms_norm(residual, x, weight, eps)

    def gated_rms_norm(
        self, x: Tensor, gate: Tensor, weight: Tensor, groups: int, eps: float
    ) -> Tensor:
        tokens, width = x.shape
        gated = self._swiglu(gate, x, 0, width)
        result = x.new_empty(tokens, width)
        self.pool.run(gated_rms_norm, tokens, result, gated, weight, groups, width // groups, eps)
        return result

    def rotation(self, positions: Tensor, frequencies: Tensor, amplitude: float) -> Tensor:
        tokens, pairs = len(positions), len(frequencies)
        result = frequencies.new_empty(tokens, 2, pairs)
        self.pool.run(rope.cos_sin, tokens, result, positions, frequencies, pairs, float(amplitude))
        return result

    def attention(self, shape: interface.AttentionShape) -> interface.AttentionBackend:
        return PagedAttention(shape, self.pool, self._int16)

    def latent_attention(self, shape: interface.LatentShape) -> interface.LatentAttentionBackend:
        return PagedLatentAttention(shape, self.pool, self._int16)

    def sample(self, logits: Tensor, params: interface.SamplingBatch) -> Tensor:
        return sampling.sample(logits, params, self.pool)

    def _routed(self, x: Tensor, stack: Matrix, biases: Tensor | None, ids: Tensor) -> Tensor:
        y = linear.product(x, stack, self.pool, ids)
        if biases is not None:
            add = pointwise.add_expert_bias
            self.pool.run(add, len(y), y, biases, ids, *biases.shape, overwrites=y)
        return y

    def _swiglu(self, gate: Tensor, up: Tensor, shift: int, width: int) -> Tensor:
        tokens = gate.shape[0]
        result = gate.new_empty(tokens, width)
        self.pool.run(swiglu, tokens, result, gate, up, shift, width)
        return result

    def _rms_norm(self, x: Tensor, addend: Tensor | None, weight: Tensor, eps: float) -> Tensor:
        heads = x.shape[1] if x.ndim == 3 else 1
        tasks = x.shape[0] * heads
        result = x.new_empty(*x.shape)
        changed = None if addend is None else x
        self.pool.run(
            rms_norm, tasks, result, x, addend, weight, heads, x.shape[-1], eps, overwrites=changed
        )
        return result
