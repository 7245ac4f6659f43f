"""Arrays in generated code. Indexing one emits a load or a store, after checking its bounds."""

from collections.abc import Sequence

from llvmlite import ir

from evo.compiler.codegen.builder import Builder
from evo.compiler.codegen.conversions import decode, encode, storage_type
from evo.compiler.codegen.indices import Index, Lanes, bounds
from evo.compiler.codegen.vectors import (
    I1,
    I32,
    Vector,
    integers,
    shuffle,
    vector_type,
    zeros,
)
from evo.compiler.encodings import Encoding
from evo.compiler.errors import require
from evo.compiler.views import FLOAT

Position = Sequence[Index | Lanes]
"""One coordinate for each axis. With `Lanes` on one axis it means a vector, and else one value."""


def width_at(position: Position) -> int:
    """The lanes of the vector that holds a position's values."""
    return max((index.width for index in position if isinstance(index, Lanes)), default=1)


_MAX_SHUFFLED_STRIDE = 4  # up to here, loading the gaps too is faster than loading one at a time
_ALL_CACHES_BUT_L1 = 2


class StridedArray:
    """Loads give float32 and stores take it, whatever type the memory holds.

    The code gives up on a plain integer that is too large for float32, or for its own type.

    No access touches a byte before the array's first element or after its last, and no store
    touches the gaps, which may belong to another thread.
    """

    def __init__(
        self,
        builder: Builder,
        pointer: ir.Value,
        shape: Sequence[int],
        strides: Sequence[int],
        encoding: Encoding,
    ) -> None:
        self._builder, self._pointer = builder, pointer
        self.encoding, self.dtype = encoding, encoding.dtype
        self.shape, self.strides = list(shape), list(strides)  # strides count elements
        self._element = storage_type(encoding)

    def __getitem__(self, position: Position) -> Vector:
        vector = decode(Vector(self._builder, self.load_raw(position)), self.encoding)
        if self.encoding.limits and self.dtype.itemsize >= FLOAT.itemsize:
            self._builder.give_up_if(vector.is_outside(*self.encoding.limits))
        return vector

    def __setitem__(self, position: Position, vector: Vector) -> None:
        vector = vector.resized(width_at(position))
        if self.encoding.limits:
            last = self._locate(position)[1].count - 1  # the lanes after it hold anything
            stored = vector.pick(min(lane, last) for lane in range(vector.width))
            self._builder.give_up_if(stored.is_outside(*self.encoding.limits))
        self.store_raw(position, self.encode(vector).value)

    def encode(self, vector: Vector) -> Vector:
        return encode(vector, self.encoding)

    def store_raw(self, position: Position, value: ir.Value) -> None:
        """Store a vector that has the stored type."""
        offset, lanes, stride = self._locate(position)
        if stride == 1:
            self._store_run(offset, value, lanes.count)
        else:
            for lane in range(lanes.count):
                single = shuffle(self._builder.code, value, [lane])
                self._store_run(offset + lane * stride, single, 1)

    def load_raw(self, position: Position) -> ir.Value:
        """Load a vector of the stored type. An axis that repeats one value gives one lane."""
        code, (offset, lanes, stride) = self._builder.code, self._locate(position)
        if stride == 0 or lanes.count == 1:
            return self._load_run(offset, 1)
        if stride == 1:
            return self._load_run(offset, lanes.count)
        if 0 < stride <= _MAX_SHUFFLED_STRIDE:
            run = self._load_run(offset, (lanes.count - 1) * stride + 1)
            return shuffle(code, run, range(0, lanes.width * stride, stride))
        value = zeros(vector_type(self._element, lanes.width))
        for lane in range(lanes.count):
            element = code.load(self._address(offset + lane * stride), typ=self._element, align=1)
            value = code.insert_element(value, element, I32(lane))
        return value

    def prefetch(self, offset: Index) -> None:
        """Ask for the line at an offset in bytes. That never faults, so it needs no bounds."""
        pointer = self._builder.address(self._pointer, offset)
        hints = I32(0), I32(_ALL_CACHES_BUT_L1), I32(1)  # for reading, and as data
        self._builder.call("llvm.prefetch.p0", ir.VoidType(), pointer, *hints)

    def prefetch_beyond(self, position: Position, axis: int, distance: int) -> None:
        """Ask for the line that lies some way along an axis from a position."""
        offset, _, _ = self._locate(position)
        self.prefetch((offset + distance * self.strides[axis]) * self.dtype.itemsize)

    def _locate(self, position: Position) -> tuple[Index, Lanes, int]:
        """Return the offset of a position's first element, its lanes, and their stride."""
        offset: Index = 0
        lanes, lane_stride = Lanes(0, 1), 1
        for index, size, stride in zip(position, self.shape, self.strides, strict=True):
            count = 1
            if isinstance(index, Lanes):
                lanes, lane_stride = index, stride
                index, count = index
            low, high = bounds(index)
            require(low >= 0 and high + count <= size, "a kernel would leave its array")
            if stride and high:
                offset += index * stride
        return offset, lanes, lane_stride

    def _address(self, offset: Index) -> ir.Value:
        return self._builder.address(self._pointer, offset * self.dtype.itemsize)

    def _load_run(self, offset: Index, count: int) -> ir.Value:
        """Load consecutive elements, padded with zeros to a whole vector."""
        builder, pointer, width = self._builder, self._address(offset), Lanes(0, count).width
        kind = vector_type(self._element, width)
        if count < width and builder.target.masked_memory:
            arguments = pointer, I32(1), _mask(count, width), zeros(kind)
            return builder.call(f"llvm.masked.load.{self._suffix(width)}", kind, *arguments)
        value = builder.code.load(pointer, typ=vector_type(self._element, count), align=1)
        return value if count == width else shuffle(builder.code, value, range(width))

    def _store_run(self, offset: Index, value: ir.Value, count: int) -> None:
        builder, pointer, width = self._builder, self._address(offset), value.type.count
        if count < width and builder.target.masked_memory:
            arguments = value, pointer, I32(1), _mask(count, width)
            builder.call(f"llvm.masked.store.{self._suffix(width)}", ir.VoidType(), *arguments)
        else:
            kept = value if count == width else shuffle(builder.code, value, range(count))
            builder.code.store(kept, pointer, align=1)

    def _suffix(self, width: int) -> str:
        return f"v{width}{self._element.intrinsic_name}.p0"


class LatestRows(StridedArray):
    """An image, (N, C, H, W), of which memory holds only `count` rows. Each replaces the oldest."""

    def __init__(
        self,
        builder: Builder,
        pointer: ir.Value,
        shape: Sequence[int],
        count: int,
        encoding: Encoding,
    ) -> None:
        _, channels, _, width = shape
        super().__init__(builder, pointer, shape, (0, 1, width * channels, channels), encoding)
        self._count = count

    def _locate(self, position: Position) -> tuple[Index, Lanes, int]:
        image, channels, y, x = position
        assert not isinstance(y, Lanes)
        return super()._locate((image, channels, self._builder.remainder(y, self._count), x))


def merge_axes(arrays: Sequence[StridedArray], outer: int, inner: int) -> bool:
    """Fold one axis into another in all the arrays, if in each it just continues the other."""
    for array in arrays:
        continues = array.strides[outer] == array.strides[inner] * array.shape[inner]
        if not (continues or array.shape[outer] == 1 or array.shape[inner] == 1):
            return False
    for array in arrays:
        if array.shape[inner] == 1:
            array.strides[inner] = array.strides[outer]
        array.shape[inner] *= array.shape[outer]
        array.shape[outer], array.strides[outer] = 1, 0
    return True


def _mask(count: int, width: int) -> ir.Constant:
    return integers(tuple(int(lane < count) for lane in range(width)), I1)
