"""MXFP4: e2m1 codes, and a power of two for each 32 inputs."""

from dataclasses import replace

import torch

from baton.kernels.quantized import Encoding
from baton.models.quantization.weight_format import WeightFormat

MXFP4 = WeightFormat(
    name="MXFP4",
    encoding=Encoding("e2m1", 32, torch.float8_e8m0fnu),
    codes="_blocks",
    codes_dtype="U8",
    scales="_scales",
    scales_dtypes=("U8", "F8_E8M0"),
    block_axis=True,
    transposed=True,
)
"""As gpt-oss has it."""
DEEPSEEK_MXFP4 = replace(
    MXFP4, codes="", codes_dtype="I8", scales="_scale_inv", block_axis=False, transposed=False
)
