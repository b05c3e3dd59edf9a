"""`--quantization int8`, which is applied to 16-bit weights as they load."""

import torch
import torch.nn.functional as F
from torch import Tensor

from baton.kernels.quantized import Encoding, Quantized

_BLOCK = 32
_ROWS_AT_ONCE = 256
INT8 = Encoding("int8", _BLOCK, torch.float16)


def quantize(weight: Tensor) -> Quantized:
    """Each block's largest weight becomes 127. Its scale is a fraction of the row's."""
    *leading, inputs = weight.shape
    blocks = -(-inputs // _BLOCK)
    rows = weight.flatten(0, -2)
    codes = torch.empty(len(rows), inputs, dtype=torch.int8)
    scales = torch.empty(len(rows), blocks, dtype=torch.float16)
    row_scales = torch.empty(len(rows))
    for first in range(0, len(rows), _ROWS_AT_ONCE):
        some = slice(first, first + _ROWS_AT_ONCE)
        values = F.pad(rows[some].float(), (0, -inputs % _BLOCK)).unflatten(1, (blocks, _BLOCK))
        steps = values.abs().amax(2) / 127
        # A power of two, so that a block rounds alike in a whole row and in a rank's share of it.
        row_scales[some] = steps.amax(1).clamp(min=1e-30).log2().ceil().exp2()
        scales[some] = (steps / row_scales[some, None]).clamp(min=2**-14)
        values /= (scales[some] * row_scales[some, None])[..., None]
        codes[some] = values.round().clamp(-127, 127).flatten(1)[:, :inputs]
    data = codes.view(torch.uint8).view(*leading, inputs)
    return Quantized(INT8, data, scales.view(*leading, blocks), row_scales.view(leading))
