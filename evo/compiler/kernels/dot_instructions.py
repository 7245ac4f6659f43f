"""Emits each kind of dot product, with its instruction or with a twin in plain IR.

Inputs and weights are vectors of 32-bit words. The twin lets any CPU test any kind.
"""

from collections.abc import Callable

import numpy as np
from llvmlite import ir

from evo.compiler.codegen.vectors import (
    BFLOAT,
    F32,
    I8,
    I16,
    I32,
    Vector,
    integers,
    shuffle,
    splat_integer,
    vector_type,
)
from evo.compiler.dot_products import FMA, DotProduct
from evo.compiler.encodings import BFLOAT16

_BYTE_PAIRS = {4: "ssse3.pmadd.ub.sw.128", 8: "avx2.pmadd.ub.sw", 16: "avx512.pmaddubs.w.512"}
_WORD_PAIRS = {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}


def add_dot_product(kind: DotProduct, sums: Vector, inputs: Vector, weights: Vector) -> Vector:
    """Add to each lane the dot product of the values in that lane."""
    if kind == FMA:
        return inputs.fma(weights, sums)
    if sums.builder.target.emulates_dot_products:
        return Vector(sums.builder, _plain(kind, sums, inputs, weights))
    return Vector(sums.builder, INSTRUCTIONS[kind.name](sums, inputs, weights))


def _split(words: Vector, element: ir.Type, per_lane: int) -> ir.Value:
    return words.builder.code.bitcast(words.value, vector_type(element, words.width * per_lane))


def _vnni(sums: Vector, inputs: Vector, weights: Vector) -> ir.Value:
    name, factors = f"llvm.x86.avx512.vpdpbusd.{32 * sums.width}", (inputs, weights)
    return sums.builder.call(
        name, sums.value.type, sums.value, *(_split(x, I8, 4) for x in factors)
    )


def _sdot(sums: Vector, inputs: Vector, weights: Vector) -> ir.Value:
    name, factors = "llvm.aarch64.neon.sdot.v4i32.v16i8", (weights, inputs)
    return sums.builder.call(
        name, sums.value.type, sums.value, *(_split(x, I8, 4) for x in factors)
    )


def _bfloat16_pairs(sums: Vector, inputs: Vector, weights: Vector) -> ir.Value:
    name = f"llvm.x86.avx512bf16.dpbf16ps.{32 * sums.width}"
    factors = (_split(x, BFLOAT, 2) for x in (weights, inputs))
    return sums.builder.call(name, sums.value.type, sums.value, *factors)


def _byte_pairs(sums: Vector, inputs: Vector, weights: Vector) -> ir.Value:
    name, words = f"llvm.x86.{_BYTE_PAIRS[sums.width]}", vector_type(I16, 2 * sums.width)
    pairs = sums.builder.call(name, words, _split(inputs, I8, 4), _split(weights, I8, 4))
    return _add_word_products(sums, pairs, integers((1,) * words.count, I16))


def _word_pairs(sums: Vector, inputs: Vector, weights: Vector) -> ir.Value:
    return _add_word_products(sums, _split(inputs, I16, 2), _split(weights, I16, 2))


def _add_word_products(sums: Vector, left: ir.Value, right: ir.Value) -> ir.Value:
    builder, name = sums.builder, f"llvm.x86.{_WORD_PAIRS[sums.width]}"
    return builder.code.add(sums.value, builder.call(name, sums.value.type, left, right))


INSTRUCTIONS: dict[str, Callable[[Vector, Vector, Vector], ir.Value]] = {
    "bfloat16_pairs": _bfloat16_pairs,
    "byte_pairs": _byte_pairs,
    "sdot": _sdot,
    "vnni": _vnni,
    "word_pairs": _word_pairs,
}


def _plain(kind: DotProduct, sums: Vector, inputs: Vector, weights: Vector) -> ir.Value:
    code, count, is_float = sums.builder.code, sums.width * kind.per_lane, kind.inputs == BFLOAT16

    def widen(words: Vector, dtype: np.dtype[np.generic]) -> ir.Value:
        parts = _split(words, ir.IntType(32 // kind.per_lane), kind.per_lane)
        wide = (code.sext if dtype.kind == "i" else code.zext)(parts, vector_type(I32, count))
        if is_float:
            return code.bitcast(code.shl(wide, splat_integer(16, count)), vector_type(F32, count))
        return wide

    multiply, add = (code.fmul, code.fadd) if is_float else (code.mul, code.add)
    products = multiply(widen(inputs, kind.inputs), widen(weights, kind.weights))
    total = sums.value
    for part in range(kind.per_lane):
        total = add(total, shuffle(code, products, range(part, count, kind.per_lane)))
    return total
