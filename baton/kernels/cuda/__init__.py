"""GPU kernels: FlashInfer for attention, fla for recurrent prefill, and Triton for the rest."""

import functools
import logging
import os

import torch
from torch import Tensor

from baton.errors import SetupError
from baton.kernels import fused, interface, toolchain
from baton.kernels.cuda_products import flashinfer_takes
from baton.kernels.fused import HeldExperts
from baton.kernels.interface import Activation, Matrix
from baton.kernels.quantized import Quantized, Weight
from baton.kernels.reference import ReferenceKernels
from baton.kernels.reference.fused import AbsorbedMla, NormThenAttend
from baton.kernels.sparse import KeyChoice, PagedKeys

try:
    import fla  # noqa: F401  Its kernels take seconds to import, so they wait for their layer.

    from baton.kernels.cuda import activations, attention, experts, mla, norms, products, recurrent
    from baton.kernels.cuda.indexer import choose_keys
    from baton.kernels.cuda.keys import pool_keys, rotate, write_keys
    from baton.kernels.cuda.latent_attention import FlashLatentAttention, for_any_rows
    from baton.kernels.cuda.nvfp4 import Nvfp4Products
    from baton.kernels.cuda.routing import route
    from baton.kernels.cuda.sampling import sample
    from baton.kernels.cuda.sparse_attention import attend_keys
    from baton.kernels.cuda.streams import read_streams, write_streams
    from baton.kernels.cuda.trtllm_mla import TRTLLM_CARDS, TrtllmLatentAttention, with_trtllm
except ModuleNotFoundError as error:
    raise SetupError(
        f"Serving on a GPU needs {error.name}: start with `make serve`, run "
        "`pip install --no-deps -r requirements/cuda.txt` in Baton's source, or pass --device cpu."
    ) from error

logger = logging.getLogger(__name__)


class CudaKernels(recurrent.CudaRecurrence, ReferenceKernels):
    """Kernels launch on the calling thread's current device, which must be `device`."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        self._capability = torch.cuda.get_device_capability(device)
        flashinfer = dtype != torch.float32 and self._capability >= (8, 0)
        if missing := toolchain.missing_tools(flashinfer, hopper=self._capability == (9, 0)):
            raise SetupError(f"Building the GPU's kernels needs {'; '.join(missing)}.")
        self.capturable = True
        self._nvfp4 = Nvfp4Products()
        if dtype == torch.float32:
            # Triton would round the operands of fp32 products to TF32.
            os.environ.setdefault("TRITON_F32_DEFAULT", "ieee")

    def pack(self, weight: Weight) -> Matrix:
        if not isinstance(weight, Quantized):
            return super().pack(weight)

        def upload(tensor: Tensor) -> Tensor:
            return tensor.contiguous().to(self.device, copy=True)

        outputs, inputs = weight.shape
        scales = None if weight.scales is None else upload(weight.scales)
        data, row_scales = upload(weight.data), upload(weight.row_scales)
        if weight.encoding.code == "e4m3":  # A tile would read NaN as 480, so it moves to the row.
            row_scales.masked_fill_((data & 0x7F).amax(1) == 0x7F, torch.nan)
        return Matrix(data, outputs, inputs, weight.encoding, scales, row_scales)

    def embed(self, tokens: Tensor, matrix: Matrix) -> Tensor:
        if matrix.encoding is None:
            return super().embed(tokens, matrix)
        return products.embed(tokens, matrix, self.dtype)

    def linear(self, x: Tensor, matrix: Matrix, bias: Tensor | None = None) -> Tensor:
        if matrix.encoding is None:
            return super().linear(x, matrix, bias)
        result = self._nvfp4.linear(x, matrix, bias) if self._suits_flashinfer(matrix) else None
        return products.linear(x, matrix, bias) if result is None else result

    def head_linear(self, x: Tensor, stack: Matrix) -> Tensor:
        return products.head_linear(x, stack.data)

    def activate(self, x: Tensor, activation: Activation) -> Tensor:
        return activations.activate(x, activation)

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
        held = HeldExperts(up, down, activation, biases, 0, len(up.data))
        return self.mix_experts(x, held, chosen, weights, None)

    def mix_experts(
        self, x: Tensor, held: HeldExperts, chosen: Tensor, weights: Tensor, addend: Tensor | None
    ) -> Tensor:
        up, down, activation = held.up, held.down, held.activation
        if self._suits_flashinfer(up) and self._suits_flashinfer(down):
            own = held.renumber(chosen, weights)
            result = self._nvfp4.experts(x, up, down, activation, *own, bool(held.biases))
            if result is not None:
                return result if addend is None else result.add_(addend)
        up_bias, down_bias = held.biases or (None, None)
        rows = experts.sort_by_expert(x, chosen, held.first, len(up.data))
        hidden = experts.grouped_linear(rows.inputs, up, rows.ends, self._capability)
        hidden = activations.activate(hidden, activation, up_bias, rows.expert_ids)
        outputs = experts.grouped_linear(hidden, down, rows.ends, self._capability)
        return experts.combine(outputs, rows, weights, down_bias, addend)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        grouped = x if x.ndim == 3 else x[:, None]
        return norms.rms_norm(grouped, weight.expand(grouped.shape[1:]), eps).view(x.shape)

    def add_rms_norm(self, residual: Tensor, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return norms.rms_norm(residual[:, None], weight[None], eps, addend=x).view(x.shape)

    def gated_rms_norm(
        self, x: Tensor, gate: Tensor, weight: Tensor, groups: int, eps: float
    ) -> Tensor:
        grouped = x.unflatten(1, (groups, -1))
        return norms.rms_norm(grouped, weight.view(groups, -1), eps, gate=gate).view(x.shape)

    def norm_then_gate(
        self, x: Tensor, norm: fused.Norm, gate: Tensor, function: fused.GateFunction
    ) -> Tensor:
        weight = norm.weight.expand(x.shape[1:])
        return norms.rms_norm(x, weight, norm.eps, gate=gate, after=function).flatten(1)

    def attention(self, shape: interface.AttentionShape) -> interface.AttentionBackend:
        if self._falls_back(shape):
            return super().attention(shape)
        return attention.FlashAttention(shape, self.dtype, self._scratch)

    def latent_attention(self, shape: interface.LatentShape) -> interface.LatentAttentionBackend:
        if self._falls_back(shape):
            return super().latent_attention(shape)
        kernel = for_any_rows(shape, self.dtype, self._capability, self._scratch)
        if self._capability in TRTLLM_CARDS:
            return with_trtllm(kernel, shape, self.dtype, self._scratch)
        return kernel

    def normed_attention(self, shape: interface.AttentionShape) -> fused.NormedAttentionBackend:
        kernel = self.attention(shape)
        if isinstance(kernel, attention.FlashAttention):
            return kernel
        return NormThenAttend(self, shape, kernel)

    def mla(self, shape: interface.LatentShape, key_dim: int, value_dim: int) -> fused.MlaBackend:
        kernel = self.latent_attention(shape)
        if not isinstance(kernel, FlashLatentAttention | TrtllmLatentAttention):
            return AbsorbedMla(self, kernel)
        if (key_dim, value_dim) != (mla.KEY_DIM, mla.VALUE_DIM):
            return mla.CudaMla(kernel, None)
        return mla.CudaMla(kernel, mla.ExpandedAttention(shape, self.dtype, self._scratch))

    def choose_keys(self, query: Tensor, weights: Tensor, keys: PagedKeys, count: int) -> KeyChoice:
        return choose_keys(query, weights, keys, count, self._scratch)

    route = staticmethod(route)
    sample = staticmethod(sample)
    sigmoid_gate = staticmethod(activations.sigmoid_gate)
    softplus = staticmethod(activations.softplus)
    rotate = staticmethod(rotate)
    write_keys = staticmethod(write_keys)
    pool_keys = staticmethod(pool_keys)
    attend_keys = staticmethod(attend_keys)
    read_streams = staticmethod(read_streams)
    write_streams = staticmethod(write_streams)

    @functools.cached_property
    def _scratch(self) -> Tensor:
        """It holds nothing between layers, so all shapes of attention share it."""
        return torch.empty(attention.SCRATCH_BYTES, dtype=torch.uint8, device=self.device)

    def _suits_flashinfer(self, matrix: Matrix) -> bool:
        return flashinfer_takes(matrix.encoding, self._capability, self.dtype)

    def _falls_back(self, shape: interface.AttentionShape | interface.LatentShape) -> bool:
        reason = attention.refusal(shape, self.dtype, self._capability)
        if reason is not None:
            logger.warning("Attention runs in plain torch, without CUDA graphs: %s.", reason)
            self.capturable = False
        return reason is not None
