"""Which product a quantized matrix gets on a GPU. A dry run asks too, without the GPU's packages."""

import torch

from baton.kernels.quantized import Encoding

TRITON = "Triton"
WIDENED = "widened at load"
FLASHINFER_DENSE = "FlashInfer mm_bf16_fp4"

_NVFP4 = Encoding("e2m1", 16, torch.float8_e4m3fn)
_BLACKWELL = ((10, 0), (10, 3))


def product_name(
    encoding: Encoding, experts: bool, capability: tuple[int, int], dtype: torch.dtype
) -> str:
    if (encoding.block or 0) % 16:
        return WIDENED
    if encoding == _NVFP4 and capability in _BLACKWELL and dtype == torch.bfloat16 and not experts:
        return FLASHINFER_DENSE
    return TRITON
