"""Quantized weights in one form, whichever format they came from."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

Code = Literal["e4m3", "e2m1", "int4", "int8"]
"""A byte holds two 4-bit codes, the low nibble first. `int4` is the nibble less 8."""

_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
NIBBLES = {"e2m1": (*_E2M1, *(-value for value in _E2M1)), "int4": tuple(map(float, range(-8, 8)))}
"""The value of each 4-bit code."""
_WIDENED_AT_ONCE = 2**20


@dataclass(frozen=True, slots=True)
class Encoding:
    """What a kernel must know of a format."""

    code: Code
    block: int | None = None
    """How many inputs of a row share a scale. The last block may be short."""
    scale_dtype: torch.dtype | None = None
    """Of the blocks' scales: fp32, bf16, fp16, e4m3 or e8m0."""

    @property
    def codes_per_byte(self) -> int:
        return 2 if self.code in NIBBLES else 1

    def row_bytes(self, inputs: int) -> int:
        total = inputs // self.codes_per_byte + torch.float32.itemsize
        if self.block and self.scale_dtype:
            total += -(-inputs // self.block) * self.scale_dtype.itemsize
        return total


@dataclass(frozen=True, slots=True)
class Quantized:
    """weight[i, j] = code[i, j] * scales[i, j // block] * row_scales[i].

    A stack of matrices has one more axis in front of each tensor.
    """

    encoding: Encoding
    data: Tensor  # [outputs, inputs / codes_per_byte], uint8
    scales: Tensor | None  # [outputs, blocks], or None if the encoding has no blocks
    row_scales: Tensor  # [outputs], fp32

    @classmethod
    def cat(cls, parts: Sequence["Quantized"]) -> "Quantized":
        """Matrices of one encoding, one below the other."""
        scales = [part.scales for part in parts if part.scales is not None]
        return cls(
            parts[0].encoding,
            torch.cat([part.data for part in parts]),
            torch.cat(scales) if scales else None,
            torch.cat([part.row_scales for part in parts]),
        )

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.data.shape[:-1], self.data.shape[-1] * self.encoding.codes_per_byte)

    def __getitem__(self, index: int | slice | Tensor) -> "Quantized":
        """Rows of a matrix, or a matrix of a stack."""
        scales = None if self.scales is None else self.scales[index]
        return Quantized(self.encoding, self.data[index], scales, self.row_scales[index])

    def widen(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """A few rows at a time, so that there is no second tensor of the result's size."""
        wide = self.data.new_empty(self.shape, dtype=dtype)
        step = max(1, _WIDENED_AT_ONCE // wide[0].numel())
        for first in range(0, len(wide), step):
            wide[first : first + step] = self[first : first + step]._values()
        return wide

    def _values(self) -> Tensor:
        code, block = self.encoding.code, self.encoding.block
        if code in NIBBLES:
            nibbles = torch.stack([self.data & 15, self.data >> 4], dim=-1).flatten(-2)
            values = torch.tensor(NIBBLES[code], device=nibbles.device)[nibbles.int()]
        else:
            values = self.data.view(torch.int8 if code == "int8" else torch.float8_e4m3fn).float()
        if self.scales is not None and block is not None:
            values *= self.scales.float().repeat_interleave(block, dim=-1)[..., : values.shape[-1]]
        return values * self.row_scales[..., None]


Weight = Tensor | Quantized
