"""Which product a quantized matrix gets on a GPU. A dry run asks too, without CUDA's packages."""

import torch

from baton.kernels.quantized import Encoding

_NVFP4 = Encoding("e2m1", 16, torch.float8_e4m3fn)
_BLACKWELL = ((10, 0), (10, 3))


def flashinfer_takes(
    encoding: Encoding | None, capability: tuple[int, int], dtype: torch.dtype
) -> bool:
    return encoding == _NVFP4 and capability in _BLACKWELL and dtype == torch.bfloat16


def product_name(
    encoding: Encoding, experts: bool, capability: tuple[int, int], dtype: torch.dtype
) -> str:
    if not flashinfer_takes(encoding, capability, dtype):
        return "Triton"
    if experts:  # It also depends on their shape and activation, and on the host's packages.
        return "FlashInfer cake_w4a16_fused_moe if it fits, else Triton"
    return "FlashInfer mm_bf16_fp4"
