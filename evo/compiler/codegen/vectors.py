"""Vectors of floats in generated code. Python's operators on them emit instructions."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Protocol

from llvmlite import ir

from evo.compiler.target import Target

F32, I1, I8, I16, I32, I64 = ir.FloatType(), *map(ir.IntType, (1, 8, 16, 32, 64))
POINTER = ir.PointerType()


class _BFloatType(ir.Type):  # type: ignore[misc]  # llvmlite has no annotations
    def _to_string(self) -> str:
        return "bfloat"


BFLOAT = _BFloatType()


@functools.cache
def vector_type(element: ir.Type, width: int) -> ir.VectorType:
    return ir.VectorType(element, width)


@functools.cache
def integers(values: tuple[int, ...], element: ir.IntType = I32) -> ir.Constant:
    return ir.Constant(vector_type(element, len(values)), list(values))


@functools.cache
def zeros(kind: ir.Type) -> ir.Constant:
    return ir.Constant(kind, None)


def splat_integer(value: int, width: int) -> ir.Constant:
    return integers((value,) * width)


def splat_float(value: float, width: int) -> ir.Constant:
    return _floats(float(value).hex(), width)  # as text, or the cache would take -0.0 for 0.0


@functools.lru_cache(maxsize=1024)
def _floats(value: str, width: int) -> ir.Constant:
    return ir.Constant(vector_type(F32, width), [float.fromhex(value)] * width)


def shuffle(code: ir.IRBuilder, value: ir.Value, lanes: Iterable[int]) -> ir.Value:
    """Pick lanes by number. A number past the end picks a zero."""
    width = value.type.count
    picks = tuple([min(lane, width) for lane in lanes])
    return code.shuffle_vector(value, zeros(value.type), integers(picks))


class Emitter(Protocol):
    """What vectors need of the `Builder` whose function they are in."""

    code: ir.IRBuilder
    target: Target

    def number(self, value: float, width: int = 1) -> "Vector": ...

    def call(self, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value: ...

    def give_up_if(self, condition: ir.Value) -> None: ...


class Vector:
    """One or more lanes. A number or a single lane is broadcast to the other operand.

    Arithmetic is for float32. Vectors of other types are only rearranged and carried through loops.
    """

    __slots__ = ("builder", "value")

    def __init__(self, builder: Emitter, value: ir.Value) -> None:
        self.builder, self.value = builder, value

    @property
    def width(self) -> int:
        return int(self.value.type.count)

    def resized(self, width: int) -> "Vector":
        """Broadcast a single lane, or else keep the first lanes and pad with zeros."""
        if width == self.width:
            return self
        return self.pick([0] * width if self.width == 1 else range(width))

    def pick(self, lanes: Iterable[int]) -> "Vector":
        return Vector(self.builder, shuffle(self.builder.code, self.value, lanes))

    def padded(self, count: int, width: int, value: float) -> "Vector":
        """Keep the first `count` lanes, and fill the rest of `width` with a value."""
        if count == width:
            return self.resized(width)
        both = concatenate([self.resized(width), self.builder.number(value, width)])
        return both.pick(lane if lane < count else width + lane for lane in range(width))

    def split(self, width: int) -> list["Vector"]:
        """Cut it into vectors of this width."""
        return [self.pick(range(start, start + width)) for start in range(0, self.width, width)]

    def __add__(self, other: "Operand") -> "Vector":
        return self._arithmetic(self.builder.code.fadd, other)

    def __sub__(self, other: "Operand") -> "Vector":
        return self._arithmetic(self.builder.code.fsub, other)

    def __mul__(self, other: "Operand") -> "Vector":
        return self._arithmetic(self.builder.code.fmul, other)

    def __truediv__(self, other: "Operand") -> "Vector":
        return self._arithmetic(self.builder.code.fdiv, other)

    def __rtruediv__(self, other: float) -> "Vector":
        return self.builder.number(other, self.width) / self

    def fma(self, factor: "Operand", addend: "Operand") -> "Vector":
        """Return `self * factor + addend`, rounded once."""
        return self.intrinsic("fma", factor, addend)

    def intrinsic(self, name: str, *others: "Operand") -> "Vector":
        """Call one of LLVM's portable functions of floats, such as `sqrt`."""
        values = self._values(*others)
        full_name = f"llvm.{name}.v{values[0].type.count}f32"
        return Vector(self.builder, self.builder.call(full_name, values[0].type, *values))

    def where(self, test: str, other: "Operand", yes: "Operand", no: "Operand") -> "Vector":
        """Choose lane by lane. `test` is a comparison such as "<", or "uno" for either NaN."""
        left, right, *choices = self._values(other, yes, no)
        code = self.builder.code
        return Vector(self.builder, code.select(code.fcmp_ordered(test, left, right), *choices))

    def at_least(self, low: "Operand") -> "Vector":
        """Raise the lanes that are below a bound. A NaN stays."""
        return self.where("<", low, low, self)

    def at_most(self, high: "Operand") -> "Vector":
        return self.where(">", high, high, self)

    def is_nan(self) -> ir.Value:
        """Whether any lane is."""
        return self._any(self.builder.code.fcmp_ordered("uno", self.value, self.value))

    def is_outside(self, low: float, high: float) -> ir.Value:
        """Whether any lane is below `low`, above `high`, or NaN."""
        code, (value, least, most) = self.builder.code, self._values(low, high)
        below, above = code.fcmp_unordered("<", value, least), code.fcmp_unordered(">", value, most)
        return self._any(code.or_(below, above))

    def bits(self) -> ir.Value:
        return self.builder.code.bitcast(self.value, vector_type(I32, self.width))

    def with_bits(self, bits: ir.Value) -> "Vector":
        return Vector(self.builder, self.builder.code.bitcast(bits, self.value.type))

    def zero_unless(self, condition: ir.Value | None) -> "Vector":
        """Clear all lanes, NaN included, if a scalar condition is false. None counts as true."""
        if condition is None:
            return self
        code = self.builder.code
        mask = code.bitcast(code.sext(condition, I32), vector_type(I32, 1))
        return self.with_bits(code.and_(self.bits(), shuffle(code, mask, [0] * self.width)))

    def _any(self, tests: ir.Value) -> ir.Value:
        return self.builder.call(f"llvm.vector.reduce.or.v{self.width}i1", I1, tests)

    def _arithmetic(self, emit: Callable[..., ir.Value], other: "Operand") -> "Vector":
        # "contract" lets LLVM fuse a multiplication with an addition.
        return Vector(self.builder, emit(*self._values(other), flags=("contract",)))

    def _values(self, *others: "Operand") -> list[ir.Value]:
        operands = (self, *others)
        width = max(x.width for x in operands if isinstance(x, Vector))
        return [
            x.resized(width).value if isinstance(x, Vector) else splat_float(x, width)
            for x in operands
        ]


Operand = Vector | float


def transpose(rows: Sequence[Vector]) -> list[Vector]:
    """Return the columns of a square matrix, whose size is a multiple of 4.

    Blocks of 4 by 4 are transposed within 128 bits, where shuffles are cheapest, and then moved.
    """
    builder, size, fours = rows[0].builder, len(rows), range(0, len(rows), 4)

    def mix(one: Vector, other: Vector, lanes: Iterable[int]) -> Vector:
        return Vector(
            builder, builder.code.shuffle_vector(one.value, other.value, integers(tuple(lanes)))
        )

    def unpack(one: Vector, other: Vector, picks: Sequence[int]) -> list[Vector]:
        return [mix(one, other, (n + half + x for n in fours for x in picks)) for half in (0, 2)]

    columns = []
    for top in fours:
        pairs = (unpack(rows[n], rows[n + 1], (0, size, 1, size + 1)) for n in (top, top + 2))
        for one, other in zip(*pairs, strict=True):
            columns += unpack(one, other, (0, 1, size, size + 1))
    for _ in range((size // 4).bit_length() - 1):
        columns = [
            mix(
                columns[top + n],
                columns[top + 4 + n],
                (2 * x + odd + k for x in fours for k in range(4)),
            )
            for odd in (0, 4)
            for top in range(0, size, 8)
            for n in range(4)
        ]
    return columns


def concatenate(vectors: Sequence[Vector]) -> Vector:
    """Join vectors of one width, and pad with zeros to a power of two.

    LLVM keeps the parts in their own registers, and drops the padding. Without it, LLVM 22 has been
    seen to mix up the lanes of a join of six.
    """
    builder, padding = vectors[0].builder, zeros(vectors[0].value.type)
    values = [vector.value for vector in vectors]
    values += [padding] * ((1 << (len(values) - 1).bit_length()) - len(values))
    while len(values) > 1:
        lanes = integers(tuple(range(2 * values[0].type.count)))
        pairs = zip(values[::2], values[1::2], strict=True)
        values = [builder.code.shuffle_vector(left, right, lanes) for left, right in pairs]
    return Vector(builder, values[0])
