"""Conversions to and from a cache's e4m3, for which CPUs have no instruction."""

from llvmlite import ir

from baton.kernels.interface import E4M3_MAX

FP16_SHORTFALL = 256.0
"""What the result of `as_fp16` is to be multiplied by: fp16's exponent has a bias of 8 more."""
_FLOAT, _WORD, _HALF_WORD, _BYTE = ir.FloatType(), ir.IntType(32), ir.IntType(16), ir.IntType(8)


def as_fp16(builder: ir.IRBuilder, codes: ir.Value) -> ir.Value:
    """Emit the move of a scalar's or a vector's bits to where fp16 has them."""
    lanes = getattr(codes.type, "count", None)
    half = ir.VectorType(_HALF_WORD, lanes) if lanes else _HALF_WORD
    bits = builder.and_(builder.shl(builder.sext(codes, half), half(7)), half(0xBF80))
    # Only NaN's code is all ones, and so carries into the exponent's top bit, which makes it NaN.
    return builder.or_(bits, builder.and_(builder.add(bits, half(0x80)), half(0x4000)))


def narrow(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    """Emit the code nearest to an fp32 scalar, ties to even. It saturates."""
    bits = builder.bitcast(value, _WORD)
    size = builder.bitcast(builder.and_(bits, _WORD(0x7FFFFFFF)), _FLOAT)
    size = builder.select(builder.fcmp_ordered("<", size, _FLOAT(E4M3_MAX)), size, _FLOAT(E4M3_MAX))
    rebiased = builder.sub(builder.bitcast(size, _WORD), _WORD(127 - 7 << 23))
    odd = builder.and_(builder.lshr(rebiased, _WORD(20)), _WORD(1))
    normal = builder.lshr(builder.add(rebiased, builder.add(odd, _WORD(2**19 - 1))), _WORD(20))
    # The last place of 2^14 in fp32 is the smallest e4m3, so this sum rounds to a subnormal.
    subnormal = builder.bitcast(builder.fadd(size, _FLOAT(2.0**14)), _WORD)
    code = builder.select(builder.fcmp_ordered("<", size, _FLOAT(2.0**-6)), subnormal, normal)
    code = builder.select(builder.fcmp_unordered("uno", value, value), _WORD(0x7F), code)
    sign = builder.and_(builder.lshr(bits, _WORD(24)), _WORD(0x80))
    return builder.trunc(builder.or_(code, sign), _BYTE)
