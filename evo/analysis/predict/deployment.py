"""Lays a model out on modelled devices, from its shapes alone. Nothing is loaded or run."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from onnx import GraphProto

from evo._util import checks
from evo._util.options import advice, as_given
from evo._util.tensors import TensorSpec
from evo._util.text import counted, listing, unknown
from evo.backends.selection.catalogue import Catalogue
from evo.backends.simulated.cost import CostModel, FrameCost
from evo.backends.simulated.profile import Profile
from evo.descriptors import DeviceDescriptor, split_unit
from evo.engine.runtime import Runtime, runtime_spec
from evo.engine.spec import EngineSpec
from evo.errors import ConfigError
from evo.graph import split
from evo.graph.layers import LayerCounter, Shape
from evo.models.resolve import resolve
from evo.models.spec import ModelReference

Shapes = Mapping[str, Sequence[int]] | Sequence[int]

_OPS_WITH_WEIGHTS = ("BatchNormalization", "Conv", "ConvTranspose", "Gemm", "MatMul", "PRelu")
_BUILT_IN_PROFILE_ORIGINS = {
    "CPU": "CPU is modelled on Evo's kernels on two cores of an AMD Zen 3",
    "GPU": "GPU is modelled on an Intel Iris Xe",
}


@dataclass(frozen=True)
class DeployedDevice:
    """One device, and the layers that it gets."""

    name: str
    profile: Profile
    costs: CostModel
    shapes: Mapping[str, Shape]
    error_margin: float | None  # the profile's, for the format in use

    def frame(self, units: int, batch: int = 1) -> FrameCost:
        """Return the modelled cost of one call on `units` of the device's compute units."""
        return self.costs.frame(self.shapes, units, batch)

    def fps_range(self, fps: float) -> tuple[float, float] | None:
        """Return the likely range around a modelled speed, or None if the error is not known."""
        if self.error_margin is None:
            return None
        return fps / (1 + self.error_margin), fps * (1 + self.error_margin)


class Deployment:
    """A model on a list of devices. Each has all of it or, if `chained`, one group of layers."""

    def __init__(
        self, spec: EngineSpec, catalogue: Catalogue, shapes: Shapes | None = None
    ) -> None:
        """Without `shapes`, a free input has the size that the model's recipe gives it."""
        if spec.tiles:
            raise ConfigError(
                f"An engine with {as_given('tiles')} cannot be predicted, because a frame takes "
                "more passes the larger it is. Measure it with `evo bench` on a real picture."
            )
        self.model = resolve(spec).model
        spec = spec.for_model(self.model)
        descriptor, cuts = spec.descriptor, spec.split_at
        if cuts:
            catalogue.check_splittable(descriptor.devices)
        self.descriptor, self.catalogue, self.chained = descriptor, catalogue, bool(cuts)
        if not shapes and self.model.image_input:
            shapes = self.model.expected_shapes()
        graph = self.model.load_graph()
        _adopt_untrained_weights(graph.graph)
        names = {value.name for value in graph.graph.input}
        self.inputs = [spec for spec in self.model.inputs if spec.name in names]
        self.count = LayerCounter(graph).count(input_shapes(self.inputs, shapes))
        if shapes and self.count.shape_errors:
            raise ConfigError(
                f"The model cannot run at this input size. {self.count.shape_errors[0]}"
            )
        known = {name: shape for name, shape in self.count.shapes.items() if shape is not None}
        groups = split.extract(graph, split.at(graph.graph, cuts)) if cuts else []

        self.devices: list[DeployedDevice] = []
        cost_models: dict[object, CostModel] = {}
        for number, name in enumerate(descriptor.devices):
            profile, host = catalogue.profile(name), catalogue.profile("CPU")
            key = number if cuts else profile.name  # unsplit, units of one kind share a cost model
            if key not in cost_models:
                part = groups[number] if cuts else graph
                cost_models[key] = CostModel(part, profile, host, descriptor.format)
            margin = profile.error_margin.get(descriptor.format)
            self.devices.append(DeployedDevice(name, profile, cost_models[key], known, margin))

    def total_fps(self, rates: Iterable[float]) -> float:
        """Return the frames a second of all the devices together, given those of each."""
        return min(rates) if self.chained else sum(rates)

    def total_fps_range(self, rates: Iterable[float]) -> tuple[float, float] | None:
        """Return the likely range of `total_fps`, or None if any device's error is not known."""
        ranges = [device.fps_range(fps) for device, fps in zip(self.devices, rates, strict=True)]
        if None in ranges:
            return None
        lows, highs = zip(*filter(None, ranges), strict=True)
        return self.total_fps(lows), self.total_fps(highs)

    def notes(self) -> tuple[str, ...]:
        """Return the caveats that a reader needs before trusting the figures."""
        kinds = {split_unit(device.name)[0] for device in self.devices}
        kinds |= {"CPU" for device in self.devices if device.costs.fallbacks}
        notes = [
            f"{origin}; `evo calibrate` writes a profile of yours."
            for kind, origin in _BUILT_IN_PROFILE_ORIGINS.items()
            if kind in kinds and not self.catalogue.has_own_profile(kind)
        ]
        if unsized := [layer.name for layer in self.count.layers if not layer.counted]:
            notes.append(
                f"The work of {counted(len(unsized), 'layer')}, from {unsized[0]!r} on, is not "
                "counted: it depends on the data, lies in a body, or follows a custom operator."
            )
        if unstated := {x.profile.name: None for x in self.devices if x.error_margin is None}:
            notes.append(
                f"No range is given, because the error of {listing(list(unstated), 'and')} in "
                f"{self.descriptor.format} is not known: there is no error_margin for it in "
                f"{'the profile' if len(unstated) == 1 else 'their profiles'}."
            )
        return tuple(notes)


def describe_range(fps_range: tuple[float, float]) -> str:
    """Return a sentence that gives a range of speeds, and says where it comes from."""
    low, high = fps_range
    return (
        f"Expect {low:,.1f} to {high:,.1f} frames a second at full load, going by each profile's "
        "error on networks that were left out of its fit."
    )


def _adopt_untrained_weights(graph: GraphProto) -> None:
    """Turn weights that are listed as inputs into initializers, so that they cost no transfer.

    A model that was exported without its parameters lists them that way.
    """
    listed = {value.name for value in graph.input}
    if not any(node.op_type in ("Conv", "Gemm") and node.input[1] in listed for node in graph.node):
        return  # a MatMul alone may well multiply two real inputs
    as_data = {
        name
        for node in graph.node
        for name in (node.input[:1] if node.op_type in _OPS_WITH_WEIGHTS else node.input)
    }
    for value in list(graph.input[1:]):
        tensor = value.type.tensor_type
        sizes = [dimension.dim_value for dimension in tensor.shape.dim]
        if value.name not in as_data and sizes and all(sizes):
            graph.initializer.add(name=value.name, data_type=tensor.elem_type, dims=sizes)
            graph.input.remove(value)


def deploy(
    model: ModelReference,
    devices: str | DeviceDescriptor,
    runtime: Runtime | None = None,
    split_at: Sequence[str] | None = None,
    shapes: Shapes | None = None,
) -> Deployment:
    """Return a deployment from arguments as Engine takes them."""
    settings = runtime_spec(runtime)
    descriptor = settings.catalogue.parse_devices(devices)
    spec = EngineSpec(model, devices=descriptor).overridden(settings, split_at=split_at)
    return Deployment(spec, settings.catalogue, shapes)


def input_shapes(specs: Sequence[TensorSpec], given: Shapes | None) -> dict[str, Shape]:
    """Return each input's shape. A free first dimension defaults to 1; others must be given."""
    if not isinstance(given, Mapping):
        given = {} if given is None or not specs else {specs[0].name: given}
    names = [spec.name for spec in specs]
    if unknown_names := [name for name in given if name not in names]:
        problem = unknown("input", unknown_names[0], names)
        raise ConfigError(f"{as_given('shapes')} has an {problem}")
    return {spec.name: _resolve_shape(spec, given.get(spec.name)) for spec in specs}


def _resolve_shape(spec: TensorSpec, given: object) -> Shape:
    if given is None:
        sizes = [
            1 if axis == 0 and not isinstance(size, int) else size
            for axis, size in enumerate(spec.shape or ())
        ]
        if spec.shape is None or not all(isinstance(size, int) for size in sizes):
            example = advice("shapes=(1, 3, 480, 640)", "--shape 1x3x480x640")
            raise ConfigError(f"The input {spec} has no fixed size; give one, as in {example}.")
        given = sizes
    if not isinstance(given, list | tuple):
        raise ConfigError(f"A shape is a tuple of whole numbers, not {given!r:.60}")
    shape = tuple(checks.whole_number("a dimension", size, 1, 2**31) for size in given)
    if not spec.fits(shape):
        raise ConfigError(f"The shape {shape} does not fit the model's input {spec}.")
    return shape
