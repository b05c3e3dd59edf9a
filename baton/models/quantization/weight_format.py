"""How a quantized matrix is spread over a checkpoint's tensors, and how a rank reads its share."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import torch
from torch import Tensor

from baton.errors import SetupError
from baton.kernels.quantized import Encoding, Quantized
from baton.models.tensor_files import FLOATS, Entry, Shape, mismatch
from baton.parallel import Shard, Size, held, whole

Part = tuple[Sequence[str], Sequence[Shape]]
"""The dtypes and the shapes that a tensor may have."""

_Axis = TypeVar("_Axis", bound=Size)
_CODE_BYTES = {"U8": 1, "I8": 1, "F8_E4M3": 1, "I32": 4}


@dataclass(frozen=True, slots=True, kw_only=True)
class WeightFormat:
    """Each tensor's name is the matrix's, and one of these suffixes."""

    name: str
    encoding: Encoding
    codes: str
    codes_dtype: str
    scales: str | None = None
    """One for each block."""
    scales_dtypes: tuple[str, ...] = FLOATS
    block_rows: int = 1
    row_scales: str | None = None
    """One for each row, or one for them all."""
    divides: bool = False
    """Whether a weight is divided by its row's scale."""
    shape_record: str | None = None
    """A tensor that only repeats the matrix's shape."""
    block_axis: bool = False
    """Whether each block of codes has an axis of its own."""
    transposed: bool = False
    """Whether it has the last two axes the other way round from an unquantized checkpoint."""

    def parts(self, name: str, shape: Shape) -> dict[str, Part]:
        *experts, rows, columns = self._oriented(shape)
        per_entry = self.encoding.codes_per_byte * _CODE_BYTES[self.codes_dtype]
        block = self.encoding.block or columns
        blocks = -(-columns // block)
        row = (blocks, block // per_entry) if self.block_axis else (-(-columns // per_entry),)
        parts: dict[str, Part] = {name + self.codes: ([self.codes_dtype], [(*experts, rows, *row)])}
        if self.scales:
            bands = -(-rows // self.block_rows)
            shapes = [(*experts, bands, blocks)]
            if self.block_rows > 1:  # ModelOpt keeps an axis for each side of a block.
                shapes.append((*experts, bands, 1, blocks, 1))
            parts[name + self.scales] = self.scales_dtypes, shapes
        if self.row_scales:
            each_row = (*experts, rows)
            parts[name + self.row_scales] = FLOATS, [(), (1,), (1, 1), each_row, (*each_row, 1)]
        return parts

    def faults(self, entries: Mapping[str, Entry], name: str, shape: Shape) -> list[str]:
        """Why these tensors aren't the matrix in this format."""
        parts = self.parts(name, shape)
        return [fault for key in parts if (fault := mismatch(entries, key, *parts[key]))]

    def held_as(self, entries: Mapping[str, Entry], name: str) -> Encoding:
        """A scale for each short block is too many to widen, so those stay as they are stored."""
        if self.encoding.code != "int4" or self.scales is None:
            return self.encoding
        return replace(self.encoding, scale_dtype=entries[name + self.scales].torch_dtype)

    def read(self, entries: Mapping[str, Entry], name: str, shape: Sequence[Size]) -> Quantized:
        *leading, columns = self._oriented(shape)
        encoding = self.held_as(entries, name)
        (span,) = Shard.of(columns).ranges
        data = self._read_codes(entries[name + self.codes], leading, span)
        row_scales = torch.ones(*map(held, leading))
        if self.row_scales:
            row_scales *= self._read_row_scales(entries[name + self.row_scales], leading)
        if not (self.scales and encoding.block and encoding.scale_dtype):
            return Quantized(encoding, data, None, row_scales)
        scales = self._read_scales(entries[name + self.scales], leading, span, encoding.block)
        # A shard that starts within a block has smaller ones.
        block = math.gcd(encoding.block, span.start)
        if block != encoding.block:
            first = span.start // encoding.block
            scales = scales[..., torch.tensor(span[::block]) // encoding.block - first]
        scales = scales.to(encoding.scale_dtype)
        return Quantized(replace(encoding, block=block), data, scales, row_scales)

    def _oriented(self, shape: Sequence[_Axis]) -> Sequence[_Axis]:
        return (*shape[:-2], shape[-1], shape[-2]) if self.transposed else shape

    def _read_codes(self, entry: Entry, leading: Sequence[Size], span: range) -> Tensor:
        per_byte = self.encoding.codes_per_byte
        if span.start % per_byte or span.stop % per_byte:
            raise SetupError(
                f"{entry.key} has two weights in a byte, so a rank can't hold its inputs "
                f"{span.start} to {span.stop - 1}; choose another tensor-parallel size"
            )
        rows = tuple(map(whole, leading))
        row_bytes = len(entry.span) // math.prod(rows)
        own = Shard(row_bytes, (range(span.start // per_byte, span.stop // per_byte),))
        return replace(entry, shape=(*rows, row_bytes), dtype="U8").read([*leading, own])

    def _read_scales(
        self, entry: Entry, leading: Sequence[Size], span: range, block: int
    ) -> Tensor:
        *experts, rows = leading
        if len(entry.shape) > len(leading) + 1:
            entry = replace(entry, shape=(*entry.shape[:-3], entry.shape[-2]))
        if entry.dtype == "U8":
            entry = replace(entry, dtype="F8_E8M0")
        blocks = Shard(entry.shape[-1], (range(span.start // block, -(-span.stop // block)),))
        if self.block_rows == 1:
            return entry.finite(entry.read([*experts, rows, blocks]))
        scales = entry.finite(entry.read([*experts, entry.shape[-2], blocks]))
        own = torch.tensor([row for run in Shard.of(rows).ranges for row in run])
        return scales[..., own // self.block_rows, :]

    def _read_row_scales(self, entry: Entry, leading: Sequence[Size]) -> Tensor:
        if math.prod(entry.shape) == 1:
            scales = entry.read().reshape(()).float()
        else:
            scales = replace(entry, shape=tuple(map(whole, leading))).read(leading).float()
        entry.finite(scales)
        return entry.finite(1 / scales) if self.divides else scales
