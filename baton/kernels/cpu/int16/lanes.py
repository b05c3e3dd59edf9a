"""`Lanes`: a row of a panel in registers. It takes +, -, * and /, with another or with a number."""

import functools
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import types
from numba.extending import lower_builtin, models, register_model, type_callable

from baton.kernels.cpu.instructions import call, splat, vector_at
from baton.kernels.cpu.jit import WORD64, intrinsic
from baton.kernels.cpu.memory import FLOAT, WORD, widen
from baton.kernels.cpu.vectors import PANEL

Lanes = Any
ROW, WORDS = ir.VectorType(FLOAT, PANEL), ir.VectorType(WORD, PANEL)


class _LanesType(types.Type):
    pass


_LANES = _LanesType("Lanes")


@register_model(_LanesType)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: _LanesType) -> None:
        super().__init__(manager, kind, ROW)


def _spread(builder: ir.IRBuilder, values: Any) -> list[ir.Value]:
    return [value if value.type == ROW else splat(builder, value, PANEL) for value in values]


def _define(operation: Any, instruction: str) -> None:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        return getattr(builder, instruction)(*_spread(builder, values), flags=["contract"])

    operands = (_LANES, _LANES), (_LANES, types.float32), (types.float32, _LANES)
    type_callable(operation)(lambda _: lambda a, b: _LANES if (a, b) in operands else None)
    for kinds in operands:
        lower_builtin(operation, *kinds)(emit)


_define(operator.add, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")
_define(operator.truediv, "fdiv")


def _giving(result: types.Type) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """For `emit(builder, *rows)`. A caller may pass an fp32 number for a row."""

    def decorate(emit: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(emit)  # numba reads the parameters' names.
        def typed(_typing: Any, *kinds: Any) -> Any:
            return result(*kinds), lambda _c, builder, _s, rows: emit(
                builder, *_spread(builder, rows)
            )

        return intrinsic(typed)

    return decorate


@_giving(_LANES)
def full(builder: ir.IRBuilder, x: Any) -> ir.Value:
    return x


@_giving(_LANES)
def at_least(builder: ir.IRBuilder, x: Any, floor: Any) -> ir.Value:
    """NaN in x stays."""
    return builder.select(builder.fcmp_ordered(">", floor, x), floor, x)


@_giving(_LANES)
def where_less(builder: ir.IRBuilder, x: Any, bound: Any, then: Any, otherwise: Any) -> ir.Value:
    return builder.select(builder.fcmp_ordered("<", x, bound), then, otherwise)


@_giving(_LANES)
def magnitude(builder: ir.IRBuilder, x: Any) -> ir.Value:
    return call(builder, f"llvm.fabs.v{PANEL}f32", ROW, x)


@_giving(_LANES)
def root(builder: ir.IRBuilder, x: Any) -> ir.Value:
    return call(builder, f"llvm.sqrt.v{PANEL}f32", ROW, x)


@_giving(_LANES)
def shifted(builder: ir.IRBuilder, x: Any) -> ir.Value:
    """The last bits, moved to the exponent's place."""
    return builder.bitcast(builder.shl(builder.bitcast(x, WORDS), WORDS(23)), ROW)


def _rounded(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    """Adding 1.5 * 2**23 leaves the nearest int16 in the sum's last bits."""
    return builder.bitcast(builder.fadd(x, ROW(1.5 * 2**23), flags=["contract"]), WORDS)


@_giving(_LANES)
def paired(builder: ir.IRBuilder, first: Any, second: Any) -> ir.Value:
    """Words of two nearest int16."""
    low = builder.and_(_rounded(builder, first), WORDS(0xFFFF))
    return builder.bitcast(builder.or_(low, builder.shl(_rounded(builder, second), WORDS(16))), ROW)


@_giving(types.float32)
def total(builder: ir.IRBuilder, x: Any) -> ir.Value:
    result = call(builder, f"llvm.vector.reduce.fadd.v{PANEL}f32", FLOAT, FLOAT(-0.0), x)
    result.fastmath.add("reassoc")
    return result


@_giving(types.float32)
def highest(builder: ir.IRBuilder, x: Any) -> ir.Value:
    """If there is a NaN, the result is any number."""
    result = call(builder, f"llvm.vector.reduce.fmax.v{PANEL}f32", FLOAT, x)
    result.fastmath.add("nnan")
    return result


@intrinsic
def load(typing: Any, source: Any) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        row = builder.load(vector_at(builder, values[0], WORD64(0), PANEL), align=1)
        return widen(context, builder, row, source.stored)

    return _LANES(source), emit


@intrinsic
def store(typing: Any, target: Any, x: Any) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        pointer, row = values
        builder.store(row, builder.bitcast(pointer, ROW.as_pointer()), align=4)

    return types.void(target, _LANES), emit


@intrinsic
def store_int16(typing: Any, target: Any, x: Any) -> Any:
    """The nearest, in PANEL / 2 words."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        pointer, row = values
        shorts = builder.trunc(_rounded(builder, row), ir.VectorType(ir.IntType(16), PANEL))
        builder.store(shorts, builder.bitcast(pointer, shorts.type.as_pointer()), align=4)

    return types.void(target, _LANES), emit
