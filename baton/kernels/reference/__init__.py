"""Plain torch kernels: the standard for the other back ends, and what they fall back to."""

from collections.abc import Callable, Hashable

import torch
import torch.nn.functional as F
from torch import Tensor

from baton.kernels import interface
from baton.kernels.interface import OAI_ALPHA, OAI_LIMIT, SWIGLU_LIMIT, Activation, Matrix
from baton.kernels.quantized import Quantized, Weight
from baton.kernels.reference import recurrent, sampling
from baton.kernels.reference.attention import GatherAttention, GatherLatentAttention
from baton.kernels.reference.fused import ReferenceFused
from baton.kernels.reference.sparse import ReferenceSparse


class ReferenceKernels(ReferenceFused, ReferenceSparse):
    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype
        self.capturable = False

    def run_graph(self, name: str, shape: Hashable, step: Callable[[], None]) -> None:
        step()

    def pack(self, weight: Weight) -> Matrix:
        weight = weight.widen() if isinstance(weight, Quantized) else weight
        outputs, inputs = weight.shape
        data = torch.empty(outputs, inputs, dtype=self.dtype, device=self.device)
        return Matrix(data.copy_(weight), outputs, inputs)

    def embed(self, tokens: Tensor, matrix: Matrix) -> Tensor:
        return F.embedding(tokens, matrix.data)

    def linear(self, x: Tensor, matrix: Matrix, bias: Tensor | None = None) -> Tensor:
        return F.linear(x, matrix.data, None if bias is None else bias.to(x.dtype))

    def head_linear(self, x: Tensor, stack: Matrix) -> Tensor:
        return torch.bmm(x.transpose(0, 1), stack.data.mT).transpose(0, 1)

    def activate(self, x: Tensor, activation: Activation) -> Tensor:
        if activation == "relu2":
            return F.relu(x).square()
        gate, up = x.chunk(2, dim=-1)
        if activation == "swiglu_oai":
            gate, up = gate.clamp(max=OAI_LIMIT), up.clamp(-OAI_LIMIT, OAI_LIMIT)
            return gate * torch.sigmoid(OAI_ALPHA * gate) * (up + 1)
        if activation == "swiglu_limited":
            gate, up = gate.clamp(max=SWIGLU_LIMIT), up.clamp(-SWIGLU_LIMIT, SWIGLU_LIMIT)
        return (F.gelu(gate, approximate="tanh") if activation == "geglu" else F.silu(gate)) * up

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
        total = torch.zeros_like(x, dtype=torch.float32)
        for expert in chosen[chosen < len(up.data)].unique().tolist():
            tokens, ranks = torch.where(chosen == expert)
            up_bias, down_bias = [b[expert].to(x.dtype) for b in biases] if biases else (None, None)
            hidden = self.activate(F.linear(x[tokens], up.data[expert], up_bias), activation)
            output = F.linear(hidden, down.data[expert], down_bias)
            total.index_add_(0, tokens, output * weights[tokens, ranks, None])
        return total.to(x.dtype)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return F.rms_norm(x.float(), weight.shape, weight, eps).to(x.dtype)

    def add_rms_norm(self, residual: Tensor, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return self.rms_norm(residual.add_(x), weight, eps)

    def gated_rms_norm(
        self, x: Tensor, gate: Tensor, weight: Tensor, groups: int, eps: float
    ) -> Tensor:
        grouped = (x.float() * F.silu(gate.float())).unflatten(-1, (groups, -1))
        return (F.rms_norm(grouped, grouped.shape[-1:], eps=eps).flatten(-2) * weight).to(x.dtype)

    def rotation(self, positions: Tensor, frequencies: Tensor, amplitude: float) -> Tensor:
        angles = positions[:, None] * frequencies
        return torch.stack([angles.cos(), angles.sin()], dim=1) * amplitude

    def attention(self, shape: interface.AttentionShape) -> interface.AttentionBackend:
        return GatherAttention(shape, shape.window)

    def latent_attention(self, shape: interface.LatentShape) -> interface.LatentAttentionBackend:
        return GatherLatentAttention(shape)

    causal_conv = staticmethod(recurrent.causal_conv)
    mamba_scan = staticmethod(recurrent.mamba_scan)
    delta_scan = staticmethod(recurrent.delta_scan)
    gated_delta_scan = staticmethod(recurrent.gated_delta_scan)
    sample = staticmethod(sampling.sample)
