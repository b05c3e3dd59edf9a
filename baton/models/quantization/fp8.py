"""FP8 (e4m3), with a scale for the matrix, for each row, or for each block."""

import torch

from baton.kernels.quantized import Encoding
from baton.models.quantization.weight_format import WeightFormat
from baton.models.tensor_files import FLOATS

FP8 = WeightFormat(
    name="FP8", encoding=Encoding("e4m3"), codes="", codes_dtype="F8_E4M3", row_scales="_scale"
)


def block_fp8(rows: int, columns: int, scales: str) -> WeightFormat:
    """DeepSeek calls the scales `_scale_inv`, though they multiply the codes as others' do."""
    return WeightFormat(
        name="block FP8",
        encoding=Encoding("e4m3", columns, torch.float32),
        codes="",
        codes_dtype="F8_E4M3",
        scales=scales,
        scales_dtypes=(*FLOATS, "F8_E8M0", "U8"),
        block_rows=rows,
    )


MODELOPT_BLOCK_FP8 = block_fp8(128, 128, "_scale"), block_fp8(128, 128, "_scale_inv")
"""As ModelOpt writes it, and as it leaves the layers that were FP8 in its source."""
