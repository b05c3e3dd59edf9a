"""NVFP4: e2m1 codes, an e4m3 scale for each 16 inputs, and one more scale for the matrix."""

from dataclasses import replace

import torch

from baton.kernels.quantized import Encoding
from baton.models.quantization.weight_format import WeightFormat

MODELOPT_NVFP4 = WeightFormat(
    name="NVFP4",
    encoding=Encoding("e2m1", 16, torch.float8_e4m3fn),
    codes="",
    codes_dtype="U8",
    scales="_scale",
    scales_dtypes=("F8_E4M3",),
    row_scales="_scale_2",
)
COMPRESSED_NVFP4 = replace(
    MODELOPT_NVFP4, codes="_packed", row_scales="_global_scale", divides=True
)
