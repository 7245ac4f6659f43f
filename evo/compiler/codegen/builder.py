"""Emits one function: its loops, branches and integer arithmetic.

Control flow is written with `for`. The body runs once, now, and emits the code of every iteration:

    for row in builder.loop(height):
        for y in builder.within(row - 1, 0, height):
            ...

Vectors that a loop or branch updates go in a list, which is passed as `carried`.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence

from llvmlite import ir

from evo.compiler.codegen.indices import Affine, Index, Lanes, bounded, bounds
from evo.compiler.codegen.vectors import I8, I32, I64, POINTER, Vector, splat_float
from evo.compiler.runtime.program import Flag, Segment
from evo.compiler.target import Target


class Builder:
    def __init__(self, function: ir.Function, target: Target) -> None:
        """The function's first argument is the table of the segments' addresses."""
        self.target, self._segments = target, function.args[0]
        self.code = ir.IRBuilder(function.append_basic_block())
        self._scopes: list[dict[Hashable, ir.Value]] = [{}]  # values emitted in each open block

    def number(self, value: float, width: int = 1) -> Vector:
        return Vector(self, splat_float(value, width))

    def call(self, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
        """Call one of LLVM's intrinsics."""
        module = self.code.module
        if name not in module.globals:
            ir.Function(module, ir.FunctionType(result, [x.type for x in arguments]), name)
        return self.code.call(module.globals[name], arguments)

    def loop(self, count: int, carried: list[Vector] | None = None) -> Iterator[Index]:
        """Loop from 0 up to `count`."""
        if count == 1:
            yield 0
        elif count > 1:
            for counter in self.loop_between(I64(0), I64(count), carried):
                yield bounded(counter, 0, count - 1)

    def loop_at_most(
        self, count: Index, most: int, carried: list[Vector] | None = None
    ) -> Iterator[Index]:
        """Loop from 0 up to `count`, or up to `most` if that is less. It runs at least once."""
        low, high = bounds(count)
        if low >= most or low == high:
            yield from self.loop(min(low, most), carried)
            return
        end = self.call("llvm.smin.i64", I64, self.value(count), I64(most))
        for counter in self.loop_between(I64(0), end, carried):
            yield bounded(counter, 0, min(high, most) - 1)

    def loop_between(
        self, first: ir.Value, end: ir.Value, carried: list[Vector] | None = None
    ) -> Iterator[ir.Value]:
        """Loop over a range that is known only at run time, and is not empty."""
        code, carried = self.code, carried if carried is not None else []
        before, body = code.block, code.append_basic_block()
        code.branch(body)
        code.position_at_end(body)
        phis = [self._phi((value, before)) for value in (first, *(x.value for x in carried))]
        carried[:] = [Vector(self, phi) for phi in phis[1:]]
        self._scopes.append({})
        yield phis[0]
        self._scopes.pop()
        following = code.add(phis[0], I64(1), flags=("nsw",))
        for phi, value in zip(phis, (following, *(x.value for x in carried)), strict=True):
            phi.add_incoming(value, code.block)
        after = code.append_basic_block()
        code.cbranch(code.icmp_signed("<", following, end), body, after)
        code.position_at_end(after)

    def when(
        self, condition: ir.Value | None, carried: list[Vector] | None = None
    ) -> Iterator[None]:
        """Run the body only if a condition holds. None always does."""
        if condition is None:
            yield
            return
        code, carried = self.code, carried if carried is not None else []
        before, body, after = code.block, code.append_basic_block(), code.append_basic_block()
        unchanged = list(carried)
        code.cbranch(condition, body, after)
        code.position_at_end(body)
        self._scopes.append({})
        yield
        self._scopes.pop()
        last = code.block
        code.branch(after)
        code.position_at_end(after)
        carried[:] = [
            Vector(self, self._phi((old.value, before), (new.value, last)))
            for old, new in zip(unchanged, carried, strict=True)
        ]

    def give_up_if(self, condition: ir.Value) -> None:
        """Leave the frame to onnxruntime if a condition holds. The code runs on regardless."""
        code = self.code
        for _ in self.when(condition):
            entry = code.gep(self._segments, [I64(int(Segment.FLAGS))], source_etype=POINTER)
            flags = code.load(entry, typ=POINTER)
            code.store(I32(1), code.gep(flags, [I64(int(Flag.GAVE_UP))], source_etype=I32))

    def within(
        self, index: Index, start: int, stop: int, carried: list[Vector] | None = None
    ) -> Iterator[Index]:
        """Run the body only if `start <= index < stop`, and give it the index with that range."""
        low, high = bounds(index)
        if start <= low and high < stop:
            yield index
        elif start < stop and start <= high and low < stop:
            for _ in self.when(self._is_within(index, start, stop), carried):
                yield bounded(self.value(index), max(low, start), min(high, stop - 1))

    def clamp(self, index: Index, size: int) -> tuple[Index, ir.Value | None]:
        """Return an index below `size`, and whether it is the given one: None if it always is."""
        low, high = bounds(index)
        if low >= 0 and high < size:
            return index, None
        is_inside = self._is_within(index, 0, size)
        safe = self.code.select(is_inside, self.value(index), I64(0))
        return bounded(safe, 0, size - 1), is_inside

    def block(self, number: Index, size: int, length: int) -> Iterator[Lanes]:
        """Give the positions of one block of `length` out of `size`. The last may be shorter."""
        full, rest = divmod(size, length)
        for whole in self.within(number, 0, full):
            yield Lanes(whole * length, length)
        for _ in self.within(number, full, full + bool(rest)):
            yield Lanes(full * length, rest)

    def blocks(
        self, size: int, length: int, carried: list[Vector] | None = None
    ) -> Iterator[Lanes]:
        """Loop over `size` positions in blocks of `length`. The last may be shorter."""
        full, rest = divmod(size, length)
        for number in self.loop(full, carried):
            yield Lanes(number * length, length)
        if rest:
            yield Lanes(full * length, rest)

    def unravel(self, index: Index, shape: Sequence[int]) -> list[Index]:
        """Split a flat index into coordinates, as `np.unravel_index` does."""
        coordinates: list[Index] = []
        for size in reversed(shape):
            low, high = bounds(index)
            assert low >= 0
            if size == 1:
                coordinates.append(0)
            elif high < size:
                coordinates.append(index)
                index = 0
            else:
                value = self.value(index)
                coordinates.append(bounded(self.code.urem(value, I64(size)), 0, size - 1))
                index = bounded(self.code.udiv(value, I64(size)), low // size, high // size)
        assert index == 0
        return coordinates[::-1]

    def remainder(self, index: Index, divisor: int) -> Index:
        """Return `index % divisor`, for an index that is not negative."""
        if isinstance(index, int):
            return index % divisor
        value = self.value(index)
        rest = self._once((index, "%", divisor), lambda: self.code.urem(value, I64(divisor)))
        return bounded(rest, 0, min(bounds(index)[1], divisor - 1))

    def value(self, index: Index) -> ir.Value:
        """Emit the arithmetic of an index."""
        if isinstance(index, int):
            return I64(index)

        def emit() -> ir.Value:
            total = I64(index.constant)
            for variable, factor in index.terms:
                total = self.code.add(total, self.code.mul(variable.value, I64(factor)))
            return total

        return self._once(index, emit)

    def address(self, pointer: ir.Value, offset: Index) -> ir.Value:
        """Add bytes to a pointer. Addresses that differ by a constant share their arithmetic."""
        if not isinstance(offset, int):
            for term in offset.terms:
                pointer = self._add_once(pointer, Affine((term,)))
            offset = offset.constant
        return self.code.gep(pointer, [I64(offset)], source_etype=I8) if offset else pointer

    def _add_once(self, pointer: ir.Value, offset: Affine) -> ir.Value:
        key = id(pointer), offset
        return self._once(
            key, lambda: self.code.gep(pointer, [self.value(offset)], source_etype=I8)
        )

    def _is_within(self, index: Index, start: int, stop: int) -> ir.Value:
        return self.code.icmp_unsigned("<", self.value(index - start), I64(stop - start))

    def _once(self, key: Hashable, emit: Callable[[], ir.Value]) -> ir.Value:
        """Reuse a value that was emitted in this block or an enclosing one."""
        for scope in reversed(self._scopes):
            if key in scope:
                return scope[key]
        self._scopes[-1][key] = value = emit()
        return value

    def _phi(self, *incoming: tuple[ir.Value, ir.Block]) -> ir.PhiInstr:
        phi = self.code.phi(incoming[0][0].type)
        for value, block in incoming:
            phi.add_incoming(value, block)
        return phi
