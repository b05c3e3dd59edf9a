"""Products of quantized weights against those of the same weights, widened, in fp32."""

from dataclasses import replace

import torch

from baton.kernels.interface import Matrix
from baton.kernels.quantized import Encoding, Quantized
from tests.baton.kernels.cuda.comparisons import Comparison, assert_close

NVFP4 = Encoding("e2m1", 16, torch.float8_e4m3fn)
ENCODINGS = {
    "FP8": Encoding("e4m3"),
    "block FP8": Encoding("e4m3", 128, torch.float32),
    "NVFP4": NVFP4,
    "MXFP4": Encoding("e2m1", 32, torch.float8_e8m0fnu),
    "INT4": Encoding("int4", 32, torch.bfloat16),
    "INT4 by row": Encoding("int4"),
    "int8": Encoding("int8", 32, torch.float16),
}
# A rank's share may start within a block, and a config may name any size.
ODD_BLOCKS = {
    "NVFP4 in 2s": replace(NVFP4, block=2),
    "FP8 in 48s": Encoding("e4m3", 48, torch.float32),
    "INT4 in 256s": Encoding("int4", 256, torch.float16),
}
_TYPICAL_CODE = dict(e4m3=100, e2m1=3, int4=5, int8=74)


def random_weight(encoding, *shape, bands=None):
    """Every code, and scales far apart. Rows have one each, or one for each of a few `bands`."""
    *leading, inputs = shape
    data = torch.randint(256, (*leading, inputs // encoding.codes_per_byte), dtype=torch.uint8)
    if encoding.code == "e4m3":
        data[data & 0x7F == 0x7F] = 0  # NaN.
    scales = None
    if encoding.block:
        scales = (8 ** -torch.rand(*leading, -(-inputs // encoding.block))).to(encoding.scale_dtype)
    bands = bands or leading[-1]
    row_scales = (4 ** torch.rand(*leading[:-1], bands)).repeat_interleave(leading[-1] // bands, -1)
    row_scales /= _TYPICAL_CODE[encoding.code] * inputs**0.5
    return Quantized(encoding, data, scales, row_scales)


class PackedComparison(Comparison):
    def linear(self, weight, tokens, biased=False):
        outputs, inputs = weight.shape
        matrix, wide = self.cuda.pack(weight), self.reference.pack(weight)
        held = (matrix.data, matrix.scales, matrix.row_scales)
        held_bytes = sum(part.nbytes for part in held if part is not None)
        assert held_bytes == outputs * weight.encoding.row_bytes(inputs)
        x, bias = self.random(tokens, inputs), self.fp32(outputs) if biased else None
        result = self.cuda.linear(x, matrix, bias)
        assert result.dtype == self.dtype
        assert_close(result, self.reference.linear(x.float(), wide, bias), self.dtype)

    def expert_inputs(self, up, down, tokens, choices, activation="swiglu", biased=False):
        """One choice in the range is another rank's expert."""
        experts, outputs, width = up.shape
        chosen = self.fp32(tokens, experts + 1).topk(choices).indices
        weights = self.fp32(tokens, choices).masked_fill(chosen == experts, 0)
        biases = (self.fp32(experts, outputs), self.fp32(experts, width)) if biased else None
        stacks = map(self.stack, (up, down))
        return [self.random(tokens, width), *stacks, activation, chosen, weights, biases]

    def packed_experts(self, up, down, *sizes, **options):
        x, *stacks, activation, chosen, weights, biases = self.expert_inputs(
            up, down, *sizes, **options
        )
        wide = [Matrix(one.widen().to(self.device), *one.shape[1:]) for one in (up, down)]
        expected = self.reference.experts(x.float(), *wide, activation, chosen, weights, biases)
        result = self.cuda.experts(x, *stacks, activation, chosen, weights, biases)
        assert result.dtype == self.dtype
        assert_close(result, expected, self.dtype)

    def stack(self, weight):
        parts = (weight.data, weight.scales, weight.row_scales)
        data, *scales = (None if part is None else part.to(self.device) for part in parts)
        return Matrix(data, *weight.shape[1:], weight.encoding, *scales)


def random_experts(encoding, experts, width, inner, gated=True):
    """As published, gate, up and down each have one scale."""
    parts = 2 if gated else 1
    up = random_weight(encoding, experts, parts * inner, width, bands=parts)
    return up, random_weight(encoding, experts, width, inner, bands=1)
