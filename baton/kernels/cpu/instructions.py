"""The LLVM instructions that tiles are emitted from."""

from collections.abc import Iterator

from llvmlite import ir
from numba.core import cgutils

from baton.kernels.cpu.memory import WORD


def call(builder: ir.IRBuilder, name: str, result: ir.Type, *values: ir.Value) -> ir.Value:
    kind = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), values)


def each_height(builder: ir.IRBuilder, rows: ir.Value, most: int) -> Iterator[int]:
    """What the loop's body emits for a height runs only if `rows` is that height."""
    for height in range(1, most + 1):
        with builder.if_then(builder.icmp_signed("==", rows, rows.type(height))):
            yield height


def vector_at(builder: ir.IRBuilder, pointer: ir.Value, offset: ir.Value, lanes: int) -> ir.Value:
    start = builder.gep(pointer, [offset])
    return builder.bitcast(start, ir.VectorType(pointer.type.pointee, lanes).as_pointer())


def shuffle(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, lanes: list[int]) -> ir.Value:
    return builder.shuffle_vector(a, b, ir.VectorType(WORD, len(lanes))(lanes))


def splat(builder: ir.IRBuilder, value: ir.Value, lanes: int) -> ir.Value:
    first = builder.insert_element(ir.VectorType(value.type, lanes)(None), value, WORD(0))
    return shuffle(builder, first, first, [0] * lanes)


def accumulate(builder: ir.IRBuilder, total: ir.Value, left: ir.Value, right: ir.Value) -> None:
    """Add left * right to the vector that `total` points at."""
    name = f"llvm.fmuladd.v{left.type.count}f32"
    builder.store(call(builder, name, left.type, left, right, builder.load(total)), total)


def scale(builder: ir.IRBuilder, value: ir.Value, *factors: ir.Value) -> ir.Value:
    """Multiply in this order. numba lets LLVM reorder an instruction that has no flags."""
    for factor in factors:
        value = builder.fmul(value, factor, flags=["contract"])
    return value


def fetch(builder: ir.IRBuilder, pointer: ir.Value, offset: ir.Value, level: int = 2) -> None:
    address = builder.bitcast(builder.gep(pointer, [offset]), cgutils.voidptr_t)
    call(builder, "llvm.prefetch.p0", ir.VoidType(), address, WORD(0), WORD(4 - level), WORD(1))
