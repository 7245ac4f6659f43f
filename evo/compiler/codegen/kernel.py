"""The function that computes one operation, and the arrays that it is given.

A kernel's work is a number of equal units, and each call does a range of them. Its code holds no
address, so layers with the same shapes share it.
"""

import math
from collections.abc import Callable, Iterator, Sequence

from llvmlite import ir

from evo._util.tensors import Array
from evo.compiler.codegen.arrays import LatestRows, StridedArray
from evo.compiler.codegen.builder import Builder
from evo.compiler.codegen.indices import Index, bounded
from evo.compiler.codegen.vectors import I64, POINTER
from evo.compiler.encodings import Encoding
from evo.compiler.errors import require
from evo.compiler.layout import Buffer, Layout, outermost_first
from evo.compiler.memory import aligned
from evo.compiler.runtime.program import Address, Segment
from evo.compiler.target import Target
from evo.compiler.views import FLOAT, View

# The segments' addresses, the step's arguments, the first unit and the end, and scratch memory.
_SIGNATURE = ir.FunctionType(ir.VoidType(), [POINTER, POINTER, I64, I64, POINTER])


class Kernel(Builder):
    def __init__(
        self,
        target: Target,
        layout: Layout,
        addresses: dict[Buffer, Address],
        add_constant: Callable[[Array, Segment], Address],
    ) -> None:
        self._layout, self._addresses, self._add_constant = layout, addresses, add_constant
        function = ir.Function(ir.Module(), _SIGNATURE, "kernel")
        function.attributes.add("nounwind")
        self._table, self._first, self._end, self._scratch = function.args[1:]
        self._prologue = ir.IRBuilder(function.append_basic_block())
        super().__init__(function, target)
        self._body = self.code.block
        self._kept_rows: dict[View, StridedArray] = {}
        self.arguments: list[Address] = []
        self.units = self.scratch_bytes = 0

    def finish(self) -> str:
        """End the function, and return its module as text."""
        self._prologue.branch(self._body)
        self.code.ret_void()
        return str(self.code.module)

    def parallel(self, *shape: int) -> Iterator[list[Index]]:
        """Loop over this call's share of a grid of units. Each kernel does so exactly once."""
        assert not self.units
        self.units = math.prod(shape)
        for unit in self.loop_between(self._first, self._end):
            self._unit = unit
            yield self.unravel(bounded(unit, 0, self.units - 1), shape)

    def is_first_of_run(self, coordinate: Index) -> ir.Value:
        """Whether a unit's last coordinate is 0, or the unit is the first of this call.

        That is when to prepare, in scratch memory, what the units along the last axis share.
        """
        code = self.code
        starts_run = code.icmp_signed("==", self.value(coordinate), I64(0))
        return code.or_(starts_run, code.icmp_signed("==", self._unit, self._first))

    def bind(self, view: View, like: StridedArray | None = None) -> StridedArray:
        """Make a view available as an array. A constant gets the order of axes of `like`."""
        if view in self._kept_rows:
            return self._kept_rows[view]
        if view.tensor.data is not None:
            return self._bind_constant(view, like)
        buffer, offset, shape, strides, encoding = self._layout.locate(view)
        dtype = encoding.dtype
        reaches = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]
        first = offset + sum(reach for reach in reaches if reach < 0)
        last = offset + sum(reach for reach in reaches if reach > 0)
        inside = first >= 0 and (last + 1) * dtype.itemsize <= buffer.size
        require(inside, "a view would leave its buffer")
        segment, start = self._addresses[buffer]
        pointer = self._argument(Address(segment, start + offset * dtype.itemsize))
        return StridedArray(self, pointer, shape, strides, encoding)

    def constant(self, values: Array, segment: Segment = Segment.WEIGHTS) -> StridedArray:
        """Store an array with the program, in row-major order. Indices belong in the code."""
        pointer = self._argument(self._add_constant(values, segment))
        shape = values.shape
        return StridedArray(self, pointer, shape, _row_major(shape), Encoding(values.dtype))

    def scratch(self, *shape: int) -> StridedArray:
        """Reserve an array that belongs to the running thread."""
        pointer = self._reserve(math.prod(shape) * FLOAT.itemsize)
        return StridedArray(self, pointer, shape, _row_major(shape), Encoding(FLOAT))

    def keep_rows(self, image: View, count: int) -> None:
        """From now on, bind an image to scratch memory that holds only its latest rows."""
        (_, channels, _, width), encoding = image.shape, self._layout[image.tensor].encoding
        pointer = self._reserve(count * width * channels * encoding.dtype.itemsize)
        self._kept_rows[image] = LatestRows(self, pointer, image.shape, count, encoding)

    def _reserve(self, size: int) -> ir.Value:
        start, self.scratch_bytes = self.scratch_bytes, self.scratch_bytes + aligned(size)
        return self._prologue.gep(self._scratch, [I64(start)], source_etype=ir.IntType(8))

    def _bind_constant(self, view: View, like: StridedArray | None) -> StridedArray:
        values = view.values()
        order = outermost_first(like.strides) if like else list(range(view.rank))
        array = self.constant(values.transpose(order))
        strides = dict(zip(order, array.strides, strict=True))
        array.shape = list(view.shape)
        array.strides = [strides[axis] * (size > 1) for axis, size in enumerate(values.shape)]
        return array

    def _argument(self, address: Address) -> ir.Value:
        """Add an address to the step's arguments, and load it at the start of the function."""
        code, place = self._prologue, 2 * len(self.arguments)
        self.arguments.append(address)
        segment, offset = (
            code.load(code.gep(self._table, [I64(place + field)], source_etype=I64), typ=I64)
            for field in range(2)
        )
        base = code.load(code.gep(self._segments, [segment], source_etype=POINTER), typ=POINTER)
        return code.gep(base, [offset], source_etype=ir.IntType(8))


def _row_major(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
