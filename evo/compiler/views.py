"""Tensors, and views that rearrange them without copying.

A view maps its own coordinates to a tensor's. It says nothing about memory, whose layout is chosen
later. Reshape, Transpose, Slice and broadcasting only make new views, so they cost nothing.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from evo._util.tensors import Array
from evo.compiler.errors import require
from evo.graph.quantisation import Quantisation

Shape = tuple[int, ...]
FLOAT, INDEX, BOOL = np.dtype(np.float32), np.dtype(np.int64), np.dtype(np.bool_)


@dataclass(eq=False)
class Tensor:
    """An array that is written once. A constant has its `data`.

    With a `quantisation`, its values lie in that range, and the model allows rounding them to it.
    """

    shape: Shape
    dtype: np.dtype[Any] = FLOAT
    data: Array | None = field(default=None, repr=False)
    quantisation: Quantisation | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Factor(NamedTuple):
    """`size` positions, `step` apart along an axis of the tensor. A step of 0 repeats one value."""

    size: int
    axis: int
    step: int


Axis = tuple[Factor, ...]
"""One axis of a view, outermost factor first. Flattening H and W gives an axis of two factors."""


@dataclass(frozen=True)
class View:
    tensor: Tensor
    origin: Shape  # the tensor's coordinates of the view's first element
    axes: tuple[Axis, ...]

    @staticmethod
    def of(tensor: Tensor) -> "View":
        axes = (_simplify([Factor(size, axis, 1)]) for axis, size in enumerate(tensor.shape))
        return View(tensor, (0,) * len(tensor.shape), tuple(axes))

    @property
    def shape(self) -> Shape:
        return tuple(map(_length, self.axes))

    @property
    def rank(self) -> int:
        return len(self.axes)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def factors(self) -> list[Factor]:
        return [factor for axis in self.axes for factor in axis]

    @property
    def is_strided(self) -> bool:
        """Whether one stride describes each axis, as kernels need."""
        return all(len(axis) <= 1 for axis in self.axes)

    @property
    def is_whole(self) -> bool:
        """Whether it shows each element of its tensor exactly once, and none in reverse."""
        return self.size == self.tensor.size and all(factor.step > 0 for factor in self.factors)

    def values(self) -> Array:
        """The elements of a view of a constant. An axis that repeats one value has the size 1."""
        assert self.tensor.data is not None
        if self == View.of(self.tensor):
            return self.tensor.data
        coordinates: list[Any] = list(self.origin)
        for axis, factors in enumerate(self.axes):
            places = np.arange(_length(factors)).reshape(-1, *[1] * (self.rank - 1 - axis))
            for size, tensor_axis, step in reversed(factors):
                places, within = np.divmod(places, size)
                if step:
                    coordinates[tensor_axis] = coordinates[tensor_axis] + step * within
        return np.array(self.tensor.data[tuple(coordinates)], ndmin=self.rank)

    def transpose(self, order: Sequence[int]) -> "View":
        require(sorted(order) == list(range(self.rank)), "its axes are not a permutation")
        return replace(self, axes=tuple(self.axes[axis] for axis in order))

    def move_axis(self, source: int, destination: int) -> "View":
        axes = list(self.axes)
        axes.insert(destination % self.rank, axes.pop(source))
        return replace(self, axes=tuple(axes))

    def repeats(self, axis: int) -> bool:
        """Whether an axis has several positions, all with the same value."""
        return bool(self.axes[axis]) and not any(factor.step for factor in self.axes[axis])

    def with_axis(self, place: int, axis: Axis) -> "View":
        axes = list(self.axes)
        axes[place] = axis
        return replace(self, axes=tuple(axes))

    def through(self, written: "View", read: "View") -> "View | None":
        """Return this view as it would be of another tensor, from which its own was copied.

        `written` is a whole and strided view of its tensor, and got the elements of `read`.
        Returns None if the factors do not divide so.
        """
        place = [[(factor.axis, -factor.step) for factor in axis] for axis in written.axes]
        source = read.transpose(sorted(range(read.rank), key=place.__getitem__))
        whole = source.reshape(self.tensor.shape)
        if whole is None:
            return None
        origin = list(whole.origin)
        for start, axis in zip(self.origin, whole.axes, strict=True):
            if start and len(axis) > 1:
                return None
            if start and axis[0].step:
                origin[axis[0].axis] += start * axis[0].step
        axes = []
        for axis in self.axes:
            factors: list[Factor] = []
            for size, tensor_axis, step in axis:
                inner = whole.axes[tensor_axis] if step else (Factor(size, 0, 0),)
                if len(inner) == 1:
                    factors.append(Factor(size, inner[0].axis, inner[0].step * step))
                    continue
                outer, rest = divmod(_length(inner), size * step)
                line = replace(whole, axes=(inner,))
                parts = None if rest or step < 0 else line.reshape((outer, size, step))
                if parts is None:
                    return None
                factors += parts.axes[1]
            axes.append(_simplify(factors))
        return View(read.tensor, tuple(origin), tuple(axes))

    def broadcast(self, shape: Sequence[int]) -> "View":
        """Repeat axes of size 1, by numpy's rules."""
        require(len(shape) >= self.rank, "its shapes do not broadcast")
        padded = ((),) * (len(shape) - self.rank) + self.axes
        axes = tuple(
            axis or _simplify([Factor(size, 0, 0)])
            for axis, size in zip(padded, shape, strict=True)
        )
        view = replace(self, axes=axes)
        require(view.shape == tuple(shape), "its shapes do not broadcast")
        return view

    def reshape(self, shape: Sequence[int]) -> "View | None":
        """Regroup the factors. Returns None if they do not divide so, as from (4, 6) to (6, 4)."""
        require(math.prod(shape) == self.size and min(shape, default=1) > 0, "its shape is wrong")
        waiting, axes = list(_simplify(self.factors)), []
        for size in shape:
            taken: list[Factor] = []
            while (missing := size // _length(taken)) > 1:
                factor = waiting.pop(0)
                if missing % factor.size == 0:
                    taken.append(factor)
                elif factor.size % missing == 0:
                    inner = factor.size // missing
                    taken.append(Factor(missing, factor.axis, factor.step * inner))
                    waiting.insert(0, factor._replace(size=inner))
                else:
                    return None
            axes.append(tuple(taken))
        return replace(self, axes=tuple(axes))

    def slice(self, axis: int, positions: range) -> "View | None":
        """Keep some positions of an axis. Returns None if they cut unevenly across its factors."""
        inside = positions and all(0 <= positions[end] < self.shape[axis] for end in (0, -1))
        require(inside, "it makes an empty tensor")
        origin, factors = list(self.origin), list(self.axes[axis])
        start, count = positions[0], len(positions)
        step = positions.step if count > 1 else 1
        while factors:
            outer, inner = factors.pop(0), _length(factors)
            index, start = divmod(start, inner)
            if outer.step:
                origin[outer.axis] += index * outer.step
            if 0 <= start + (count - 1) * step < inner:
                continue  # all the positions share this index of the outer factor
            if inner == 1:
                factors = [Factor(count, outer.axis, outer.step * step)]
            elif step == 1 and start == 0 and count % inner == 0:
                factors.insert(0, outer._replace(size=count // inner))
            else:
                return None
            break
        axes = (*self.axes[:axis], _simplify(factors), *self.axes[axis + 1 :])
        return View(self.tensor, tuple(origin), axes)


def common_shape(views: Sequence[View]) -> Shape | None:
    """Split the axes of views of one shape until all are strided. Returns None if none does it."""
    shape = []
    for axes in zip(*(view.axes for view in views), strict=True):
        cuts = {_length(axis[:count]) for axis in axes for count in range(len(axis) + 1)}
        before = 1
        for cut in sorted(cuts)[1:] or [1]:
            if cut % before:
                return None
            shape.append(cut // before)
            before = cut
    return tuple(shape)


def _length(factors: Iterable[Factor]) -> int:
    return math.prod(factor.size for factor in factors)


def _simplify(factors: Iterable[Factor]) -> Axis:
    """Drop factors of size 1, and merge neighbours that continue each other."""
    merged: list[Factor] = []
    for factor in factors:
        if factor.size == 1:
            continue
        outer = merged[-1] if merged else None
        if outer and outer.axis == factor.axis and outer.step == factor.step * factor.size:
            merged[-1] = factor._replace(size=outer.size * factor.size)
        else:
            merged.append(factor)
    return tuple(merged)
