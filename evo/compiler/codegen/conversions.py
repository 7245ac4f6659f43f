"""Converts vectors between float32 and the type in which they are stored."""

import numpy as np
from llvmlite import ir

from evo.compiler.codegen.vectors import BFLOAT, F32, I16, I32, Vector, splat_integer, vector_type
from evo.compiler.dot_products import BFLOAT16_PAIRS
from evo.compiler.encodings import BFLOAT16, Encoding
from evo.compiler.views import FLOAT

_HALF = ir.HalfType()

ROUNDER = 1.5 * 2**23
"""Adding it to a float leaves the nearest integer in the low bits."""


def storage_type(encoding: Encoding) -> ir.Type:
    """LLVM's type for one stored element. A 16-bit float is handled as its bits."""
    return F32 if encoding.dtype == FLOAT else ir.IntType(8 * encoding.dtype.itemsize)


def decode(stored: Vector, encoding: Encoding) -> Vector:
    builder, width = stored.builder, stored.width
    if encoding.dtype == FLOAT:
        return stored
    floats = vector_type(F32, width)
    if encoding.dtype == np.float16:
        halves = builder.code.bitcast(stored.value, vector_type(_HALF, width))
        return Vector(builder, builder.code.fpext(halves, floats))
    if encoding.dtype == np.int64:
        return Vector(builder, builder.code.sitofp(stored.value, floats))
    extend = builder.code.sext if encoding.dtype.kind == "i" else builder.code.zext
    wide = extend(stored.value, vector_type(I32, width))
    if encoding.dtype == BFLOAT16:
        bits = builder.code.shl(wide, splat_integer(16, width))
        return Vector(builder, builder.code.bitcast(bits, floats))
    whole = Vector(builder, builder.code.sitofp(wide, floats))
    if encoding.quantisation is None:
        return whole
    # Subtracting first keeps zero exact.
    return (whole - encoding.zero if encoding.zero else whole) * encoding.quantisation.scale


def encode(real: Vector, encoding: Encoding) -> Vector:
    """Round to the nearest stored value. Plain integers must be whole numbers that fit."""
    if encoding.dtype == FLOAT:
        return real
    if encoding.dtype == BFLOAT16:
        return _to_bfloat16(real)
    code, kind = real.builder.code, vector_type(storage_type(encoding), real.width)
    if encoding.dtype == np.float16:
        halves = code.fptrunc(real.value, vector_type(_HALF, real.width))
        return Vector(real.builder, code.bitcast(halves, kind))
    if encoding.limits and encoding.dtype.itemsize >= FLOAT.itemsize:
        low, high = encoding.limits
        defined = real.where(">", low, real, low).at_most(high)  # LLVM may do anything with others
        return Vector(real.builder, code.sext(code.fptosi(defined.value, real.bits().type), kind))
    if encoding.quantisation is None:
        rounded = real + ROUNDER
    else:
        lowest = ROUNDER + encoding.lowest
        scaled = real.fma(1 / encoding.quantisation.scale, ROUNDER + encoding.zero)
        rounded = scaled.where(">", lowest, scaled, lowest).at_most(lowest + 255)  # NaN is lowest
    return Vector(real.builder, code.trunc(rounded.bits(), kind))


def _to_bfloat16(real: Vector) -> Vector:
    builder, code, width = real.builder, real.builder.code, real.width
    target = builder.target
    if BFLOAT16_PAIRS in target.dot_products and not target.emulates_dot_products:
        # Not `fptrunc`: LLVM folds that of a constant into single bfloats, and aborts on those.
        lanes = 8 if width <= 8 else 16
        name = f"llvm.x86.avx512bf16.cvtneps2bf16.{32 * lanes}"
        narrow = builder.call(name, vector_type(BFLOAT, lanes), real.resized(lanes).value)
        bits = code.bitcast(narrow, vector_type(I16, lanes))
        return Vector(builder, bits).pick(range(width))
    sixteen, bits = splat_integer(16, width), real.bits()
    odd = code.and_(code.lshr(bits, sixteen), splat_integer(1, width))  # a tie goes to even
    rounded = real.with_bits(code.add(code.add(bits, splat_integer(0x7FFF, width)), odd))
    kept = real.where("uno", real, float("nan"), rounded)
    return Vector(builder, code.trunc(code.lshr(kept.bits(), sixteen), vector_type(I16, width)))
