"""FlashInfer's Blackwell products of NVFP4 weights and bf16 activations.

They read the layout that Triton's product reads, so that one serves wherever they don't.
A matrix's first product tries them out. That is an eager step: a capture always follows one.
"""

import functools
import logging
from collections.abc import Callable

import flashinfer
import torch
from flashinfer.cute_dsl import availability
from flashinfer.fused_moe import cake_w4a16
from torch import Tensor

from baton.kernels.interface import Activation, Matrix

logger = logging.getLogger(__name__)

MAX_DENSE_TOKENS = 512
"""The dense kernel unpacks the weights again for every 16 tokens, and Triton's for every 64."""
INSTALL_CUTE_DSL = "pip install 'nvidia-cutlass-dsl[cu13]==4.8.1'"
_WIDTH_UNIT = 256
_MAX_CHOICES = 32


class Nvfp4Products:
    """Each product returns None if FlashInfer has none that fits."""

    def __init__(self) -> None:
        self._dense: dict[tuple[int, int], bool] = {}
        self._experts: dict[tuple[int, int, int, int], _FusedExperts | None] = {}
        self._expert_scales = functools.cache(_expert_scales)
        self._fall_back = functools.cache(_fall_back)  # One line for each reason.

    def linear(self, x: Tensor, matrix: Matrix, bias: Tensor | None) -> Tensor | None:
        assert matrix.row_scales is not None
        if (shape := (matrix.outputs, matrix.inputs)) not in self._dense:
            self._dense[shape] = matrix.inputs % 16 == 0 and self._builds(
                "dense layers",
                # It has one kernel for up to 16 tokens, and another for more.
                lambda: [_dense(x.new_zeros(tokens, matrix.inputs), matrix) for tokens in (1, 17)],
            )
        if not (self._dense[shape] and 0 < len(x) <= MAX_DENSE_TOKENS):
            return None
        # It takes one scale for the matrix, but projections that were joined have one each.
        result = _dense(x, matrix)
        if bias is None:
            return result.mul_(matrix.row_scales)
        return torch.addcmul(bias, result, matrix.row_scales, out=result)

    def experts(
        self,
        x: Tensor,
        up: Matrix,
        down: Matrix,
        activation: Activation,
        chosen: Tensor,
        weights: Tensor,
        biased: bool,
    ) -> Tensor | None:
        shape = up.inputs, down.inputs, len(up.data), chosen.shape[1]
        if reason := _refusal(shape, activation, biased):
            self._fall_back("experts", reason)
            return None
        if (scales := self._expert_scales(up, down)) is None:
            self._fall_back("experts", "FlashInfer's kernel takes no scale for each row")
            return None
        if shape not in self._experts:
            fused = _FusedExperts(shape, x.device)
            built = self._builds("experts", lambda: fused.build(up, down, scales))
            self._experts[shape] = fused if built else None
        kernel = self._experts[shape]
        return None if kernel is None else kernel(x, up, down, scales, chosen, weights)

    def _builds(self, layers: str, trial: Callable[[], object]) -> bool:
        try:
            trial()
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, OSError, ImportError, AssertionError) as error:
            logger.debug("FlashInfer's build failed.", exc_info=True)
            cause = str(error).partition("\n")[0].removesuffix(".")
            self._fall_back(layers, f"FlashInfer couldn't build its kernel: {cause}")
            return False
        return True


def _fall_back(layers: str, reason: str) -> None:
    logger.warning("NVFP4 %s run on Triton's product: %s.", layers, reason)


def _loadable(x: Tensor) -> Tensor:
    return x if x.is_contiguous() and x.data_ptr() % 16 == 0 else x.new_empty(x.shape).copy_(x)


def _dense(x: Tensor, matrix: Matrix) -> Tensor:
    result: Tensor = flashinfer.mm_bf16_fp4(
        _loadable(x), matrix.data, matrix.scales, backend="blackwell-native"
    )
    return result


def _refusal(shape: tuple[int, int, int, int], activation: Activation, biased: bool) -> str | None:
    hidden, inner, _, choices = shape
    if activation != "swiglu" or biased:
        return "FlashInfer's kernel takes only SwiGLU without biases"
    if hidden % _WIDTH_UNIT or inner % _WIDTH_UNIT:
        return f"their widths, {hidden} and {inner}, aren't both multiples of {_WIDTH_UNIT}"
    if choices > _MAX_CHOICES:
        return f"a token has more than {_MAX_CHOICES} experts"
    return None


def _expert_scales(up: Matrix, down: Matrix) -> tuple[Tensor, Tensor] | None:
    """Each expert's scale for its first product and its second, if two will do. It waits."""
    assert up.row_scales is not None
    assert down.row_scales is not None
    rows = (*up.row_scales.chunk(2, dim=1), down.row_scales)
    gate_scale, up_scale, down_scale = (scales[:, 0] for scales in rows)
    # The kernel gives up the gate's scale. All that follows is linear in up, so down makes it good.
    second = down_scale * (up_scale / gate_scale)
    if second.isfinite().all() and all((scales == scales[:, :1]).all() for scales in rows):
        return gate_scale.contiguous(), second
    return None


class _FusedExperts:
    """For the layers of one shape, which share scratch."""

    def __init__(self, shape: tuple[int, int, int, int], device: torch.device) -> None:
        self._shape, self._device = shape, device
        self._max_tokens = 0
        self._scratch: list[Tensor] = []
        """The last is in use. A graph may still hold another."""

    def build(self, up: Matrix, down: Matrix, scales: tuple[Tensor, Tensor]) -> None:
        """It picks a kernel by the number of tokens. No request should wait for one's build."""
        if not availability.is_cute_dsl_available():
            raise ImportError(f"it needs CuTe DSL ({INSTALL_CUTE_DSL})")
        logger.info("Loading FlashInfer's experts. The first start compiles them, for minutes.")
        hidden, _, experts, choices = self._shape
        x = torch.zeros(1, hidden, dtype=torch.bfloat16, device=self._device)
        chosen = torch.arange(choices, device=self._device).clamp(max=experts)[None]
        for cell in cake_w4a16.CELLS:
            self(x, up, down, scales, chosen, torch.zeros_like(chosen, dtype=torch.float32), cell)

    def __call__(
        self,
        x: Tensor,
        up: Matrix,
        down: Matrix,
        scales: tuple[Tensor, Tensor],
        chosen: Tensor,
        weights: Tensor,
        cell: cake_w4a16.Cell | None = None,
    ) -> Tensor:
        if len(x) > self._max_tokens:
            self._max_tokens = max(len(x), 2 * self._max_tokens)
            size = cake_w4a16.cake_w4a16_workspace_size(self._max_tokens, *self._shape)
            self._scratch.append(torch.empty(size, dtype=torch.uint8, device=self._device))
        assert up.scales is not None
        assert down.scales is not None
        experts = len(up.data)
        result: Tensor = cake_w4a16.cake_w4a16_fused_moe(
            _loadable(x),
            chosen.int().masked_fill_(chosen == experts, -1),
            _loadable(weights),
            up.data,
            up.scales,
            down.data,
            down.scales,
            num_experts=experts,
            workspace_buffer=self._scratch[-1],
            fc1_alpha=scales[0],
            fc2_alpha=scales[1],
            cell=cell,
        )
        return result
