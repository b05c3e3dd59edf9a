"""Products on quantized weights, which are unpacked in registers.

A unit is 16 bits of a row: two codes of 8 bits, or four of 4. A block's products are summed before
they are scaled. Every tile does so in one order, so a row's result doesn't depend on other rows.

int8 weights multiply int16 activations, two at a time: `vpdpwssd` with VNNI, and `vpmaddwd` and an
addition without. Activations of 8 bits would be lost beside a row's outliers.
"""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from llvmlite import ir
from numba.core import cgutils, types
from torch import Tensor

from baton.kernels.cpu.instructions import accumulate, call, fetch, scale, shuffle, splat, vector_at
from baton.kernels.cpu.int16.blocks import pair_products
from baton.kernels.cpu.jit import WORD64, intrinsic, kernel, primitive
from baton.kernels.cpu.memory import BF16, FLOAT, FP16, WORD, View, at, widen
from baton.kernels.cpu.pointwise import TOKEN_GRAIN
from baton.kernels.cpu.thread_pool import ThreadPool
from baton.kernels.cpu.vectors import AVX512, PANEL, PREFETCH_RUNS, ZERO, larger
from baton.kernels.interface import Matrix
from baton.kernels.quantized import NIBBLES, Code, Encoding, Quantized

Weights = tuple[Any, ...]
"""A scalar whose type stands for the code; the addresses of the units, the scales and the rows'
scales; the units in a row and in a block; the scales' place in `_SCALES`, and a panel's bytes of
them. So there is one kernel to compile for each code, whatever its scales."""

_Span = tuple[ir.Value, ir.Value, ir.Value]
"""The start, end and step of a loop over units."""

_TAGS: dict[Code, Any] = {
    "e4m3": np.uint8(0),
    "e2m1": np.uint32(0),
    "int4": np.uint64(0),
    "int8": np.int8(0),
}
_CODES = {types.Integer(tag.dtype.name): code for code, tag in _TAGS.items()}
_E4M3, _E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu
_SCALES = None, torch.float32, torch.bfloat16, torch.float16, _E4M3, _E8M0
_HEIGHTS = (8, 4, 2, 1) if AVX512 else (4, 2, 1)
"""The rows that a tile may have. Its sums take half the registers, and unpacking needs the rest."""
_LONGEST_BLOCK = 512
"""An int32 holds the sum of this many products of int8 and int16."""
_RUNS, _LINE = PREFETCH_RUNS or 4, 64
_WINDOW = 4096 * _RUNS
"""A tile prefetches the next window's bytes as that many runs."""
_SCALES_LEAD = 1024
_INT16_MAX, _LEAST_PEAK = np.float32(2**15 - 1), np.float32(1e-30)

_BYTE, _UNIT = ir.IntType(8), ir.IntType(16)
_BYTES, _UNITS, _WORDS, _ROW = (ir.VectorType(one, PANEL) for one in (_BYTE, _UNIT, WORD, FLOAT))


def takes(encoding: Encoding) -> bool:
    """Whether each block is whole units. A shard that starts within a block may break that."""
    return (encoding.block or 0) % (2 * encoding.codes_per_byte) == 0


def as_units(weight: Quantized) -> tuple[Tensor, Tensor]:
    """The codes, and the rows' scales. A tile doesn't know e4m3's NaN, so that moves to the row."""
    codes, row_scales = weight.data, weight.row_scales
    if weight.encoding.code == "e4m3":
        row_scales = row_scales.masked_fill((codes & 0x7F).amax(1) == 0x7F, torch.nan)
    if codes.shape[1] % 2:
        codes = F.pad(codes, (0, 1))
    return codes.contiguous().view(torch.int16), row_scales


def weights_of(matrix: Matrix) -> Weights:
    encoding, scales, row_scales = matrix.encoding, matrix.scales, matrix.row_scales
    assert encoding is not None
    assert row_scales is not None
    return (
        _TAGS[encoding.code],
        matrix.data.data_ptr(),
        0 if scales is None else scales.data_ptr(),
        row_scales.data_ptr(),
        matrix.data.shape[-2],
        (encoding.block or _LONGEST_BLOCK) // (2 * encoding.codes_per_byte),
        _SCALES.index(None if scales is None else scales.dtype),
        0 if scales is None else scales.shape[-2] * PANEL * scales.itemsize,
    )


def padded_inputs(matrix: Matrix) -> int:
    assert matrix.encoding is not None
    return matrix.data.shape[-2] * 2 * matrix.encoding.codes_per_byte


def activations_for(matrix: Matrix, x: Tensor, pool: ThreadPool) -> Tensor:
    """What `multiply` takes. For int8, a row becomes pairs of int16 and then their scale."""
    assert matrix.encoding is not None
    if missing := padded_inputs(matrix) - matrix.inputs:
        x = F.pad(x, (0, missing))
    if matrix.encoding.code != "int8":
        return x
    leading, units = x.shape[:-1], x.shape[-1] // 2
    pairs = x.new_empty(*leading, units + 1)
    pool.run(_round_to_int16, math.prod(leading), pairs, x, math.prod(leading[1:]), units)
    return pairs


@primitive(types.float32(types.float32, types.float32))
def _pair(builder: ir.IRBuilder, first: ir.Value, second: ir.Value) -> ir.Value:
    """The two nearest int16. Adding 1.5 * 2**23 rounds a number into the sum's last bits."""
    sums = (builder.fadd(value, FLOAT(1.5 * 2**23)) for value in (first, second))
    low, high = (builder.bitcast(value, WORD) for value in sums)
    both = builder.or_(builder.and_(low, WORD(0xFFFF)), builder.shl(high, WORD(16)))
    return builder.bitcast(both, FLOAT)


@kernel(TOKEN_GRAIN)
def _round_to_int16(task: int, thread: int, result: View, x: View, groups: int, units: int) -> None:
    token, group = task // groups, task % groups
    source, target = at(x, token, group), at(result, token, group)
    peak, nan_unless_finite = _LEAST_PEAK, ZERO
    for i in range(2 * units):
        peak = larger(peak, abs(source[i]))
        nan_unless_finite += source[i] * ZERO
    factor = _INT16_MAX / peak
    for i in range(units):
        target[i] = _pair(source[2 * i] * factor, source[2 * i + 1] * factor)
    target[units] = peak / _INT16_MAX + nan_unless_finite


def _small_float(context: Any, builder: ir.IRBuilder, top: ir.Value, code: Code) -> ir.Value:
    """Widen the code in each unit's top bits as the fp16 with the same fields.

    That has a larger bias, so the result is `_shortfall` times too small.
    """
    shift, mask = (1, 0xBF80) if code == "e4m3" else (3, 0x8E00)
    half = builder.and_(builder.ashr(top, _UNITS(shift)), _UNITS(mask))
    return widen(context, builder, half, FP16)


def _shortfall(code: Code) -> float:
    return {"e4m3": 2.0**8, "e2m1": 1.0 if AVX512 else 2.0**14}.get(code, 1.0)


def _look_up(builder: ir.IRBuilder, indices: ir.Value, values: tuple[float, ...]) -> ir.Value:
    """AVX-512 picks one of 16 values by each index's low bits."""
    table = ir.VectorType(FLOAT, 16)(values)
    halves = (shuffle(builder, indices, indices, list(range(i, i + 16))) for i in (0, 16))
    name = "llvm.x86.avx512.permvar.sf.512"
    low, high = (call(builder, name, table.type, table, half) for half in halves)
    return shuffle(builder, low, high, list(range(PANEL)))


def _unpack(
    context: Any, builder: ir.IRBuilder, units: ir.Value, unit: ir.Value, code: Code
) -> Iterator[tuple[ir.Value, ir.Value]]:
    """For each input of a unit, its number and a panel's fp32 weights."""
    bits = 4 if code in NIBBLES else 8
    first = builder.mul(unit, WORD64(16 // bits))
    for low in range(0, 16, bits):
        if code in NIBBLES and AVX512:
            indices = builder.lshr(builder.zext(units, _WORDS), _WORDS(low))
            values = _look_up(builder, indices, NIBBLES[code])
        elif code in ("int4", "int8"):
            signed = builder.xor(units, _UNITS(0x8888)) if code == "int4" else units
            top = builder.shl(builder.zext(signed, _WORDS), _WORDS(32 - bits - low))
            values = builder.sitofp(builder.ashr(top, _WORDS(32 - bits)), _ROW)
        else:
            top = builder.shl(units, _UNITS(16 - bits - low))
            values = _small_float(context, builder, top, code)
        yield builder.add(first, WORD64(low // bits)), values


def _load_scales(
    context: Any, builder: ir.IRBuilder, scales: ir.Value, block: ir.Value, dtype: torch.dtype
) -> ir.Value:
    stored = {4: _ROW, 2: _UNITS, 1: _BYTES}[dtype.itemsize]
    pointer = builder.gep(builder.inttoptr(scales, stored.as_pointer()), [block])
    fetch(builder, pointer, WORD64(_SCALES_LEAD // (PANEL * dtype.itemsize)), level=1)
    value = builder.load(pointer, align=1)
    if dtype == _E8M0:  # Its least, 2**-127, becomes 0.
        return builder.bitcast(builder.shl(builder.zext(value, _WORDS), _WORDS(23)), _ROW)
    if dtype == _E4M3:
        top = builder.shl(builder.zext(value, _UNITS), _UNITS(8))
        return scale(builder, _small_float(context, builder, top, "e4m3"), _ROW(_shortfall("e4m3")))
    if dtype == torch.float32:
        return value
    return widen(context, builder, value, FP16 if dtype == torch.float16 else BF16)


def _fetch_ahead(builder: ir.IRBuilder, pointer: ir.Value, waits_for_memory: bool) -> None:
    if waits_for_memory and not PREFETCH_RUNS:
        return
    address = builder.ptrtoint(pointer, WORD64)
    if waits_for_memory:
        line = builder.udiv(builder.urem(address, WORD64(_WINDOW)), WORD64(_LINE))
        run = builder.mul(builder.urem(line, WORD64(_RUNS)), WORD64(_WINDOW // _RUNS))
        within = builder.mul(builder.udiv(line, WORD64(_RUNS)), WORD64(_LINE))
        address = builder.add(builder.and_(address, WORD64(-_WINDOW)), builder.add(run, within))
    target = builder.inttoptr(address, cgutils.voidptr_t)
    fetch(builder, target, WORD64(_WINDOW), level=1 if waits_for_memory else 2)


def _block_sums(
    context: Any,
    builder: ir.IRBuilder,
    code: Code,
    rows: list[ir.Value],
    data: ir.Value,
    span: _Span,
) -> list[ir.Value]:
    """For each row of activations, its unscaled products with a span of a panel's units."""
    sums = [
        cgutils.alloca_once_value(builder, (_WORDS if code == "int8" else _ROW)(None)) for _ in rows
    ]
    with cgutils.for_range_slice(builder, *span) as (unit, _):
        pointer = builder.gep(data, [unit])
        _fetch_ahead(builder, pointer, waits_for_memory=len(rows) < _HEIGHTS[0])
        units = builder.load(pointer, align=2)
        if code == "int8":
            for row, total in zip(rows, sums, strict=True):
                columns = builder.bitcast(units, ir.VectorType(_BYTE, 2 * PANEL))
                products = pair_products(builder, columns, builder.load(builder.gep(row, [unit])))
                builder.store(builder.add(builder.load(total), products), total)
        else:
            for place, right in _unpack(context, builder, units, unit, code):
                for row, total in zip(rows, sums, strict=True):
                    left = builder.load(builder.gep(row, [place]))
                    accumulate(builder, total, splat(builder, left, PANEL), right)
    values = [builder.load(total) for total in sums]
    return [builder.sitofp(value, _ROW) for value in values] if code == "int8" else values


class _Panel:
    """Emits the reading of a panel, which is counted through the whole stack."""

    def __init__(
        self, context: Any, builder: ir.IRBuilder, weights: ir.Value, index: ir.Value
    ) -> None:
        self._context, self._builder = context, builder
        fields = cgutils.unpack_tuple(builder, weights)
        _, data, scales, row_scales, self.units, self._block_units, self._kind, size = fields
        data = builder.inttoptr(data, _UNITS.as_pointer())
        self.data = builder.gep(data, [builder.mul(index, self.units)])
        self._scales = builder.add(scales, builder.mul(index, size))
        row_scales = builder.gep(builder.inttoptr(row_scales, _ROW.as_pointer()), [index])
        fetch(builder, row_scales, WORD64(2), level=1)
        self.row_scales = builder.load(row_scales, align=4)

    @contextlib.contextmanager
    def blocks(self) -> Iterator[tuple[ir.Value, _Span]]:
        """A loop over each block's number and units."""
        builder, step = self._builder, self._block_units
        with cgutils.for_range_slice(builder, WORD64(0), self.units, step) as (first, block):
            end = call(builder, "llvm.smin.i64", WORD64, builder.add(first, step), self.units)
            yield block, (first, end, WORD64(1))

    def scales(self, block: ir.Value) -> ir.Value:
        builder = self._builder
        result = cgutils.alloca_once_value(builder, _ROW(1.0))
        for index, dtype in enumerate(_SCALES):
            if dtype:
                with builder.if_then(builder.icmp_signed("==", self._kind, WORD64(index))):
                    scales = _load_scales(self._context, builder, self._scales, block, dtype)
                    builder.store(scales, result)
        return builder.load(result)


def _emit_tile(
    context: Any, builder: ir.IRBuilder, code: Code, rows: list[ir.Value], values: Any
) -> None:
    *pairs, weights, index = values
    (c, c_stride), (a, a_stride) = (cgutils.unpack_tuple(builder, pair) for pair in pairs)
    panel = _Panel(context, builder, weights, index)
    lefts = [builder.gep(a, [builder.mul(row, a_stride)]) for row in rows]
    totals = [cgutils.alloca_once_value(builder, _ROW(None)) for _ in rows]
    with panel.blocks() as (block, span):
        sums = _block_sums(context, builder, code, lefts, panel.data, span)
        scales = panel.scales(block)
        for total, value in zip(totals, sums, strict=True):
            accumulate(builder, total, value, scales)
    for row, left, total in zip(rows, lefts, totals, strict=True):
        factor = FLOAT(_shortfall(code))
        if code == "int8":
            factor = builder.load(builder.gep(left, [panel.units]))
        value = scale(builder, builder.load(total), splat(builder, factor, PANEL), panel.row_scales)
        builder.store(value, vector_at(builder, c, builder.mul(row, c_stride), PANEL), align=4)


@intrinsic
def multiply(typing: Any, c: Any, a: Any, weights: Any, panel: Any, rows: Any) -> Any:
    """c[rows, PANEL] = a[rows, inputs] times a panel."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        *operands, count = values
        done = WORD64(0)
        for height in _HEIGHTS:
            step = WORD64(height)
            end = builder.sub(count, builder.urem(builder.sub(count, done), step))
            with cgutils.for_range_slice(builder, done, end, step) as (first, _):
                tile = [builder.add(first, WORD64(row)) for row in range(height)]
                _emit_tile(context, builder, _CODES[weights[0]], tile, operands)
            done = end

    return types.void(c, a, weights, types.intp, types.intp), emit


@intrinsic
def widen_row(typing: Any, target: Any, weights: Any, row: Any) -> Any:
    """Store one row of a matrix in fp32, to the end of its last unit."""
    code = _CODES[weights[0]]

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        target, weights, row = values
        panel = _Panel(context, builder, weights, builder.udiv(row, WORD64(PANEL)))
        lanes = cgutils.alloca_once(builder, _ROW)  # `extract_element` here crashes LLVM 22.
        lane = builder.bitcast(lanes, FLOAT.as_pointer())
        lane = builder.gep(lane, [builder.urem(row, WORD64(PANEL))])
        with panel.blocks() as (block, span):
            scales = panel.scales(block)
            with cgutils.for_range_slice(builder, *span) as (unit, _):
                units = builder.load(builder.gep(panel.data, [unit]), align=2)
                for place, value in _unpack(context, builder, units, unit, code):
                    factors = _ROW(_shortfall(code)), scales, panel.row_scales
                    builder.store(scale(builder, value, *factors), lanes)
                    builder.store(builder.load(lane), builder.gep(target, [place]))

    return types.void(target, weights, types.intp), emit
