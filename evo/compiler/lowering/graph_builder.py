"""Collects operations, and copies a tensor wherever a view cannot express what is asked."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from evo._util import limits
from evo._util.tensors import Array
from evo.compiler.errors import require
from evo.compiler.expressions import Expression, Load
from evo.compiler.operations import Elementwise, Operation, Reduce, Resample, Source
from evo.compiler.views import FLOAT, Shape, Tensor, View, common_shape
from evo.graph.quantisation import Quantisation


def constant_view(array: Array) -> View:
    return View.of(Tensor(array.shape, array.dtype, array))


def new_view(shape: Sequence[int], dtype: np.dtype[Any] = FLOAT) -> View:
    """A view of the whole of a new tensor."""
    require(min(shape, default=1) > 0, "it makes an empty tensor")
    require(math.prod(shape) * dtype.itemsize <= limits.TENSOR_BYTES, "its output is too large")
    return View.of(Tensor(tuple(map(int, shape)), dtype))


class GraphBuilder:
    def __init__(self) -> None:
        self.operations: list[Operation] = []
        self.source = Source("", "")
        self._copies: dict[tuple[View, Shape], View] = {}  # that readers share, by their shapes

    def add(self, kind: type[Operation], output: View, *inputs: View, **fields: Any) -> View:
        """Append an operation, and return its output."""
        strided = tuple(map(self.strided, inputs))
        self.operations.append(kind(source=self.source, output=output, inputs=strided, **fields))
        return output

    def compute(self, formula: Expression, dtype: np.dtype[Any] = FLOAT) -> View:
        """Evaluate a formula over views that broadcast against each other."""
        match formula.views():
            case [view] if view.is_whole and view != (whole := View.of(view.tensor)):
                # In the tensor's own shape, it can be fused with the operation before.
                result = self.compute(formula.change_views(lambda _: whole), dtype)
                return replace(view, tensor=result.tensor)
        shape = np.broadcast_shapes(*(view.shape for view in formula.views()))
        formula, split_shape = self._align(formula, shape)
        output = self.add(Elementwise, new_view(split_shape, dtype), epilogue=formula)
        return self.reshape(output, shape)

    def assign(self, destination: View, formula: Expression) -> None:
        """Evaluate a formula into a strided part of a tensor."""
        formula, split_shape = self._align(formula, destination.shape)
        self.add(Elementwise, self.reshape(destination, split_shape), epilogue=formula)

    def copy(self, view: View) -> View:
        output = new_view(view.shape, view.tensor.dtype)
        output.tensor.quantisation = view.tensor.quantisation
        self.assign(output, Load(view))
        return output

    def saturate(self, view: View, quantisation: Quantisation) -> View:
        """Clamp to a quantisation's range, and allow rounding to it."""
        if view.tensor.quantisation == quantisation:
            return view
        output = new_view(view.shape)
        output.tensor.quantisation = quantisation
        formula, split_shape = self._align(Load(view), view.shape)
        self.add(Elementwise, self.reshape(output, split_shape), epilogue=formula, saturates=True)
        return output

    def strided(self, view: View) -> View:
        if view.is_strided:
            return view
        if (view, view.shape) not in self._copies:
            self._copies[view, view.shape] = self.copy(view)
        return self._copies[view, view.shape]

    def reshape(self, view: View, shape: Sequence[int]) -> View:
        if reshaped := view.reshape(shape):
            return reshaped
        key = view, (view.size,)
        if key not in self._copies:
            self._copies[key] = flat = new_view([view.size], view.tensor.dtype)
            self.assign(self.reshape(flat, view.shape), Load(view))
        return self.reshape(self._copies[key], shape)

    def slice(self, view: View, axis: int, positions: range) -> View:
        return view.slice(axis, positions) or self.slice(self.copy(view), axis, positions)

    def concatenate(self, views: Sequence[View], axis: int) -> View:
        """Copy each view to its place. The layout stage removes most of these copies."""
        shape = list(views[0].shape)
        shape[axis] = sum(view.shape[axis] for view in views)
        output, start = new_view(shape, views[0].tensor.dtype), 0
        for view in _rejoin(views, axis):
            place = self.slice(output, axis, range(start, start + view.shape[axis]))
            alike = (place.shape, place.tensor.dtype) == (view.shape, view.tensor.dtype)
            require(alike, "its inputs do not fit together")
            self.assign(place, Load(view))
            start += view.shape[axis]
        return output

    def reduce(
        self, function: str, view: View, axes: Sequence[int], dtype: np.dtype[Any] = FLOAT
    ) -> View:
        """Reduce some axes to size 1."""
        kept = [axis for axis in range(view.rank) if axis not in axes]
        outer = [factor.size for axis in kept for factor in view.axes[axis]]
        inner = [factor.size for axis in axes for factor in view.axes[axis]]
        split = self.reshape(view.transpose([*kept, *axes]), [*outer, *(inner or [1])])
        output = self.add(Reduce, new_view(outer, dtype), split, function=function)
        return self.reshape(output, [view.shape[a] if a in kept else 1 for a in range(view.rank)])

    def take(self, view: View, axis: int, positions: Array, weights: Array | None = None) -> View:
        """Sum the weighted elements at each row of `positions`, along an axis."""
        require(0 <= positions.min() <= positions.max() < view.shape[axis], "an index is too large")
        shape = (*view.shape[:axis], len(positions), *view.shape[axis + 1 :])
        output = new_view(shape, view.tensor.dtype)
        return self.add(Resample, output, view, axis=axis, positions=positions, weights=weights)

    def _align(self, formula: Expression, shape: Shape) -> tuple[Expression, Shape]:
        """Broadcast a formula's views to a shape, and split its axes until all are strided."""
        formula = formula.change_views(lambda view: view.broadcast(shape))
        split_shape = common_shape(formula.views()) if formula.views() else shape
        if split_shape is None:
            return formula.change_views(self.strided), shape
        return formula.change_views(lambda view: self.reshape(view, split_shape)), split_shape


def _rejoin(views: Sequence[View], axis: int) -> list[View]:
    """Merge neighbours that are adjacent slices of one tensor, as after a Split."""
    joined = [views[0]]
    for view in views[1:]:
        last = joined[-1]
        if last.tensor is view.tensor and len(last.axes[axis]) == 1:
            [factor] = last.axes[axis]
            longer = factor._replace(size=factor.size + view.shape[axis])
            axes = (*last.axes[:axis], (longer,), *last.axes[axis + 1 :])
            both = View(last.tensor, last.origin, axes)
            if both.slice(axis, range(factor.size, longer.size)) == view:
                joined[-1] = both
                continue
        joined.append(view)
    return joined
