"""The few operations to which ONNX's operators are lowered. Each has a file in kernels/.

Every view here is strided, and those in an epilogue have the output's shape.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from evo._util.tensors import Array
from evo.compiler.dot_products import FMA, DotProduct
from evo.compiler.encodings import Encoding
from evo.compiler.expressions import RESULT, Expression, Load
from evo.compiler.views import Tensor, View

CHANNELS = 1
"""The axis of the channels in a view of an image, whose axes are N, C, H and W."""


ROW_RANGE_BYTES = 8
"""What follows each row that `QuantiseRows` writes: its scale and its offset."""

Zeroed = Literal["none", "masked", "nan"]
"""The queries for which attention gives zeros, not NaN: none, the fully masked, or all of those."""


class Source(NamedTuple):
    """The ONNX node that an operation came from. It is for reports, and never enters the code."""

    name: str
    op_type: str


class Sweep(NamedTuple):
    """How a window moves along one axis. Taps that fall outside the input are left out."""

    taps: int = 1
    stride: int = 1
    dilation: int = 1
    pad: int = 0  # before the first element; the output's size implies the padding after the last


@dataclass(eq=False, kw_only=True)
class Operation:
    """Computes a result for each element of `output`, and stores the `epilogue` of that."""

    source: Source
    output: View
    inputs: tuple[View, ...] = ()
    epilogue: Expression = RESULT
    dot: DotProduct = FMA  # that its products use, if it has any

    def reads(self) -> list[View]:
        return [*self.inputs, *self.epilogue.views()]

    @property
    def macs(self) -> int:
        """Its multiply-accumulates by the textbook method."""
        return 0


@dataclass(eq=False, kw_only=True)
class Elementwise(Operation):
    """Consists of its epilogue alone."""

    saturates: bool = False  # to the range of its output's quantisation

    @property
    def is_copy(self) -> bool:
        return isinstance(self.epilogue, Load)


@dataclass(eq=False, kw_only=True)
class Windowed(Operation):
    """Slides a window over an image."""

    rows: Sweep = Sweep()  # noqa: RUF009  (it is immutable)
    columns: Sweep = Sweep()  # noqa: RUF009


@dataclass(eq=False, kw_only=True)
class Convolution(Windowed):
    """A dense or grouped convolution, or a matrix product against weights."""

    weights: Array  # (output channels, input channels of a group, rows, columns)
    bias: Array
    groups: int = 1
    may_quantise_rows: bool = False  # to 8 bits, each in its own range

    @property
    def is_pointwise(self) -> bool:
        """Whether each pixel of its output comes from all channels of the same pixel alone."""
        keeps_size = self.inputs[0].shape[2:] == self.output.shape[2:]
        return self.rows == self.columns == Sweep() and self.groups == 1 and keeps_size

    @property
    def macs(self) -> int:
        return int(self.output.size * self.weights[0].size)


@dataclass(eq=False, kw_only=True)
class WinogradConvolution(Convolution):
    """A dense 3x3 convolution of stride 1, computed a tile of outputs at a time."""

    tile: tuple[int, int]  # its height and width


@dataclass(eq=False, kw_only=True)
class WinogradProduct(Convolution):
    """A dense convolution in which additions stand in for a third of the multiplications."""


@dataclass(eq=False, kw_only=True)
class NarrowConvolution(Convolution):
    """A convolution by dot products of 8-bit or 16-bit values."""

    encoding: Encoding  # of its input
    narrow_weights: Array
    weight_scales: Array  # of each filter


@dataclass(eq=False, kw_only=True)
class RowQuantisedConvolution(NarrowConvolution):
    """A pointwise convolution of what `QuantiseRows` writes."""


@dataclass(eq=False, kw_only=True)
class QuantiseRows(Windowed):
    """Rounds each pixel's channels to 8 bits in their own range, which it stores after them."""


@dataclass(eq=False, kw_only=True)
class Interleave(Windowed):
    """Copies an image into one with more channels, which are zero."""


@dataclass(eq=False, kw_only=True)
class Depthwise(Windowed):
    weights: Array  # (channels, rows, columns)
    bias: Array

    @property
    def macs(self) -> int:
        return int(self.output.size * self.weights[0].size)


@dataclass(eq=False, kw_only=True)
class Band(Operation):
    """A depthwise layer with a dense one before it, a pointwise one after it, or both.

    Its inputs are all that they read, except from each other and in the last one's epilogue.
    """

    members: tuple[Operation, ...]

    @property
    def macs(self) -> int:
        return sum(member.macs for member in self.members if member.dot == self.dot)


@dataclass(eq=False, kw_only=True)
class Pool(Windowed):
    function: str  # "add" or "maximum"


@dataclass(eq=False, kw_only=True)
class Reduce(Operation):
    """The input has the output's axes, followed by those to be reduced."""

    function: str  # "add", "maximum" or "minimum"


@dataclass(eq=False, kw_only=True)
class Normalise(Operation):
    """Scales each row, along the last axis, by what it measures of that row."""

    function: str  # "softmax", "standardise" or "root_mean_square"
    epsilon: float = 0  # is added to the mean square


@dataclass(eq=False, kw_only=True)
class Resample(Operation):
    """Along one axis, each output is a weighted sum of the inputs at given positions."""

    axis: int
    positions: Array  # (outputs, taps)
    weights: Array | None  # likewise; None to copy a single tap


@dataclass(eq=False, kw_only=True)
class Lookup(Operation):
    """Along one axis, reads the first input at the indices that the second holds.

    The indices have the output's shape, and a negative one counts from the end.
    """

    axis: int


@dataclass(eq=False, kw_only=True)
class GridSample(Operation):
    """Interpolates an image at the points of a grid, (N, H, W, 2), whose x and y span -1 to 1."""

    aligns_corners: bool  # whether -1 and 1 are the centres of the outer pixels, or their edges
    is_nearest: bool  # or else bilinear
    repeats_border: bool  # or else there are zeros around the image


@dataclass(eq=False, kw_only=True)
class Ranking(Operation):
    """The places of the largest values along the last axis, in order. The earlier wins a tie."""


@dataclass(eq=False, kw_only=True)
class RunningSum(Operation):
    """Cumulative sums along the last axis."""

    is_exclusive: bool  # whether each sum leaves out the value at its own place


@dataclass(eq=False, kw_only=True)
class MatrixProduct(Operation):
    """Multiplies two variable tensors, (..., M, K) by (..., K, N)."""

    @property
    def macs(self) -> int:
        return self.output.size * self.inputs[0].shape[-1]


@dataclass(eq=False, kw_only=True)
class Attention(Operation):
    """Computes `softmax(scores) @ values` from queries, keys and values, a row for each token.

    `scores` is a formula of `queries @ keys.T`, and its views have that product's shape.
    """

    scores: Expression = RESULT
    zeroed: Zeroed = "none"

    def reads(self) -> list[View]:
        return [*super().reads(), *self.scores.views()]

    @property
    def macs(self) -> int:
        queries, keys, _ = self.inputs
        return (queries.size + self.output.size) * keys.shape[-2]


@dataclass
class Graph:
    """Operations in the order in which they run. Its inputs and outputs are row-major arrays.

    values: what each ONNX node gives, by name. The check can read those that end up in memory.
    deciding: the names of the floats that a decision, such as a TopK, is made from.
    watched: more names whose values the check must be able to read.
    """

    inputs: dict[str, Tensor]
    outputs: dict[str, Tensor]
    operations: list[Operation]
    encodings: dict[Tensor, Encoding] = field(default_factory=dict)  # of the narrow tensors
    values: dict[str, View] = field(default_factory=dict)
    deciding: frozenset[str] = frozenset()
    watched: frozenset[str] = frozenset()

    @property
    def kept_tensors(self) -> set[Tensor]:
        """Those that must be stored, and not in a narrow type, for the check to read."""
        return {self.values[name].tensor for name in self.deciding | self.watched}

    def encoding_of(self, tensor: Tensor) -> Encoding:
        return self.encodings.get(tensor) or Encoding(tensor.dtype)


def readers_of(operations: Iterable[Operation]) -> defaultdict[Tensor, set[Operation]]:
    readers = defaultdict[Tensor, set[Operation]](set)
    for operation in operations:
        for view in operation.reads():
            readers[view.tensor].add(operation)
    return readers


def writers_of(operations: Iterable[Operation]) -> defaultdict[Tensor, list[Operation]]:
    """A tensor has several writers if each fills a part of it, as for a Concat."""
    writers = defaultdict[Tensor, list[Operation]](list)
    for operation in operations:
        writers[operation.output.tensor].append(operation)
    return writers
