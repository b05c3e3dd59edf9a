"""How kernels see tensors: as raw addresses, read and written in fp32 whatever they store.

numba compiles a function again for each layout of an array, and a view that is contiguous with
one row is strided with two. A `View` has one type for each dtype, so warm-up compiles everything.
Nothing checks bounds, and a view doesn't keep its tensor alive.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import lower_builtin, models, register_model, type_callable
from torch import Tensor

from baton.kernels.cpu import fp8_cache
from baton.kernels.cpu.jit import inline, intrinsic

View = tuple[Any, ...]
"""A scalar whose type stands for the dtype, the address, and the first three strides."""
Pointer = Any
"""Inside a kernel: indexes and adds as in C."""

# numba has no 16-bit floats, so the two 16-bit integers stand for them.
FP16, BF16 = types.int16, types.uint16
FP8 = types.boolean  # A cache's e4m3. It too takes a byte, and no kernel reads booleans.
_TAGS = {
    torch.float8_e4m3fn: np.bool_(0),
    torch.float16: np.int16(0),
    torch.bfloat16: np.uint16(0),
    torch.float32: np.float32(0),
    torch.int32: np.int32(0),
    torch.int64: np.int64(0),
}
_FP16_OVERFLOW = 65520.0  # The least that rounds past the largest fp16.
FLOAT, WORD = ir.FloatType(), ir.IntType(32)


def view(tensor: Tensor | None, dtype: torch.dtype = torch.float32) -> View:
    """The last axis must be contiguous. `dtype` is what a tensor that is None would have had."""
    if tensor is None:
        return _TAGS[dtype], 0, 0, 0, 0
    return (_TAGS[tensor.dtype], tensor.data_ptr(), *tensor.stride(), 0, 0)[:5]


class _PointerType(types.Type):
    def __init__(self, stored: types.Type) -> None:
        super().__init__(f"Pointer({stored})")
        self.stored = stored
        self.loaded = types.float32 if stored in (FP16, BF16, FP8) else stored


@register_model(_PointerType)
class _PointerModel(models.PrimitiveModel):
    def __init__(self, manager: Any, pointer: _PointerType) -> None:
        stored = manager.lookup(pointer.stored).get_data_type()
        super().__init__(manager, pointer, stored.as_pointer())


@intrinsic
def at(typing: Any, tensor: Any, *indices: Any) -> Any:
    """`at(tensor, i, j)` points at the start of `tensor[i, j]`."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        fields, places = (cgutils.unpack_tuple(builder, one) for one in values)
        _tag, address, *strides = fields
        pointer = builder.inttoptr(address, context.get_value_type(signature.return_type))
        for place, kind, stride in zip(places, indices, strides, strict=False):
            place = context.cast(builder, place, kind, types.intp)
            pointer = builder.gep(pointer, [builder.mul(place, stride)])
        return pointer

    tag, *_ = tensor
    return _PointerType(tag)(tensor, types.StarArgTuple.from_types(indices)), emit


def on_stack(count: int) -> Callable[[], Pointer]:
    """A function that gives its caller this many fp32 numbers, which start as anything."""

    @intrinsic
    def allocate(typing: Any) -> Any:
        def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
            memory = cgutils.alloca_once(builder, FLOAT, count)
            memory.align = 64
            return memory

        return _PointerType(types.float32)(), emit

    return allocate


@inline
def present(tensor: View) -> bool:
    """Whether the view is of a tensor, not of None."""
    _tag, address, _, _, _ = tensor
    return address != 0


@inline
def stride(tensor: View) -> int:
    _tag, _address, first_axis, _, _ = tensor
    return first_axis


@type_callable(operator.add)
def _type_add(context: Any) -> Any:
    return lambda p, offset: p(p, types.intp) if isinstance(p, _PointerType) else None


@type_callable(operator.getitem)
def _type_load(context: Any) -> Any:
    return lambda p, index: p.loaded(p, types.intp) if isinstance(p, _PointerType) else None


@type_callable(operator.setitem)
def _type_store(context: Any) -> Any:
    return lambda p, index, value: (
        types.void(p, types.intp, p.loaded) if isinstance(p, _PointerType) else None
    )


@lower_builtin(operator.add, _PointerType, types.intp)
def _add(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
    pointer, offset = values
    return builder.gep(pointer, [offset])


@lower_builtin(operator.getitem, _PointerType, types.intp)
def _load(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
    pointer_type, _ = signature.args
    pointer, index = values
    value = builder.load(builder.gep(pointer, [index]))
    return widen(context, builder, value, pointer_type.stored)


@lower_builtin(operator.setitem, _PointerType, types.intp, types.Any)
def _store(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
    pointer, index, value = values
    pointer_type, _, _ = signature.args
    stored = pointer_type.stored
    if stored in (FP16, BF16):
        bits = _round_fp16(builder, value) if stored == FP16 else _round_bf16(builder, value)
        bits = builder.select(builder.fcmp_unordered("uno", value, value), WORD(0x7FFF), bits)
        value = builder.trunc(bits, ir.IntType(16))
    elif stored == FP8:
        value = fp8_cache.narrow(builder, value)
    builder.store(value, builder.gep(pointer, [index]))


def widen(context: Any, builder: ir.IRBuilder, value: ir.Value, stored: types.Type) -> ir.Value:
    """Emit the exact conversion of a stored scalar or vector to fp32."""
    if stored == FP8:
        value = widen(context, builder, fp8_cache.as_fp16(builder, value), FP16)
        return builder.fmul(value, value.type(fp8_cache.FP16_SHORTFALL))
    if stored not in (FP16, BF16):
        return value
    lanes = getattr(value.type, "count", None)
    half, word, single = (
        ir.VectorType(kind, lanes) if lanes else kind for kind in (ir.HalfType(), WORD, FLOAT)
    )
    if stored == BF16:
        return builder.bitcast(builder.shl(builder.zext(value, word), word(16)), single)
    triple, _, features = context.codegen().magic_tuple()
    if not triple.startswith("x86") or "+f16c" in features:
        return builder.fpext(builder.bitcast(value, half), single)
    # Without F16C, LLVM would call a runtime library that the JIT doesn't have.
    bits = builder.and_(builder.shl(builder.sext(value, word), word(13)), word(0x8FFFE000))
    finite = builder.fmul(builder.bitcast(bits, single), single(2.0**112))
    special = builder.icmp_unsigned("==", builder.and_(bits, word(31 << 23)), word(31 << 23))
    return builder.select(
        special, builder.bitcast(builder.or_(bits, word(255 << 23)), single), finite
    )


def _shift_to_nearest_even(builder: ir.IRBuilder, bits: ir.Value, places: int) -> ir.Value:
    odd = builder.and_(builder.lshr(bits, WORD(places)), WORD(1))
    bias = builder.add(odd, WORD((1 << places - 1) - 1))
    return builder.lshr(builder.add(bits, bias), WORD(places))


def _round_bf16(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    return _shift_to_nearest_even(builder, builder.bitcast(value, WORD), 16)


def _round_fp16(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    """What doesn't fit becomes NaN, which fails its request. A softmax could swallow infinity."""
    bits = builder.bitcast(value, WORD)
    size = builder.bitcast(builder.and_(bits, WORD(0x7FFFFFFF)), FLOAT)
    rebiased = builder.sub(builder.bitcast(size, WORD), WORD(127 - 15 << 23))
    normal = _shift_to_nearest_even(builder, rebiased, 13)
    # The last place of 0.5 in fp32 is the smallest fp16, so this sum rounds to a subnormal.
    subnormal = builder.and_(builder.bitcast(builder.fadd(size, FLOAT(0.5)), WORD), WORD(0x7FF))
    rounded = builder.select(builder.fcmp_ordered("<", size, FLOAT(2.0**-14)), subnormal, normal)
    signed = builder.or_(rounded, builder.and_(builder.lshr(bits, WORD(16)), WORD(0x8000)))
    fits = builder.fcmp_ordered("<", size, FLOAT(_FP16_OVERFLOW))
    return builder.select(fits, signed, WORD(0x7FFF))
