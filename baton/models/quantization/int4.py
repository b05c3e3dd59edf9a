"""compressed-tensors' symmetric INT4, with eight codes in an int32."""

from dataclasses import replace

import torch

from baton.kernels.quantized import Encoding
from baton.models.quantization.weight_format import WeightFormat

ROW_INT4 = WeightFormat(
    name="INT4",
    encoding=Encoding("int4"),
    codes="_packed",
    codes_dtype="I32",
    row_scales="_scale",
    shape_record="_shape",
)


def group_int4(inputs: int) -> WeightFormat:
    encoding = Encoding("int4", inputs, torch.bfloat16)
    return replace(ROW_INT4, encoding=encoding, scales="_scale", row_scales=None)
