"""Lists what is in a model, and where each layer would run."""

from collections import Counter, defaultdict
from dataclasses import dataclass, replace

from evo._util.tensors import TensorSpec
from evo._util.text import counted, dimensions, labelled, listing, table
from evo.analysis.predict.deployment import Shapes, input_shapes
from evo.analysis.usage import Usage, describe_usage
from evo.backends.selection.catalogue import Catalogue, Choice
from evo.backends.simulated.cost import CostModel
from evo.engine.loader import ModelLoader
from evo.engine.plan import DevicePlan, left_to_cpu
from evo.engine.spec import EngineSpec
from evo.errors import ConfigError
from evo.graph import split
from evo.graph.layers import Layer, LayerCounter, Shape
from evo.models.model import Model
from evo.models.pieces import store_pieces
from evo.models.resolve import resolve


@dataclass(frozen=True)
class DevicePlacement:
    """One device's share of the model."""

    name: str
    simulated: bool
    layers: int
    pieces: int | None  # None where a real device's provider decides
    fallbacks: tuple[str, ...]
    backend: str
    compiled_share: float = 0.0
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class LayerPlacement:
    """One layer, and the devices that would run it."""

    name: str
    op: str
    tensor: str  # its first output, by which `split_at` knows it
    shape: Shape | None
    devices: tuple[str, ...]


@dataclass(frozen=True)
class Inspection:
    """The report that `evo inspect` prints."""

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    quantised: bool
    operators: dict[str, int]
    devices: tuple[DevicePlacement, ...]
    layers: tuple[LayerPlacement, ...]
    auto: Usage

    def text(self, layers: bool) -> str:
        """Format the report, with a table of the layers if `layers` is true."""
        counts = (f"{count} {op}" for op, count in self.operators.items())
        lines = [
            *(f"input   {spec}" for spec in self.inputs),
            *(f"output  {spec}" for spec in self.outputs),
            *self.auto.lines(),
            f"\n{counted(len(self.layers), 'layer')}: {listing(counts, 'and')}.\n",
        ]
        if layers:
            rows = [
                (layer.tensor, layer.op, dimensions(layer.shape), ",".join(layer.devices))
                for layer in self.layers
            ]
            lines.append(table(("tensor", "operator", "shape", "runs on"), rows) + "\n")
        for placement in self.devices:
            pieces = f" in {counted(placement.pieces, 'piece')}" if placement.pieces else ""
            name = labelled(placement.name, placement.simulated)
            backend = "" if placement.simulated else f", on {placement.backend}"
            lines.append(f"{name} gets {counted(placement.layers, 'layer')}{pieces}{backend}.")
            lines += [f"  {note}" for note in placement.notes]
            if placement.fallbacks:
                lines.append(left_to_cpu(placement.name, placement.fallbacks))
        return "\n".join(lines)


def inspect(spec: EngineSpec, catalogue: Catalogue, shapes: Shapes | None = None) -> Inspection:
    """Describe a model, and place its layers on the devices.

    The model is loaded on each real device to find out. Simulated devices need only the graph.
    `shapes` sizes free inputs, from which the layers' shapes follow.
    """
    resolved = resolve(spec)
    model, spec = resolved.model, spec.for_model(resolved.model)
    sizes = input_shapes(model.inputs, shapes) if shapes else {}
    if not shapes and model.image_input:
        sizes = model.expected_shapes() or {}
    if shapes:  # the backends compile for the shapes that the inputs have
        inputs = tuple(replace(each, shape=sizes[each.name]) for each in model.inputs)
        is_same_size = model.image_input and model.image_input.shape in sizes.values()
        model = replace(
            model, inputs=inputs, image_input=model.image_input if is_same_size else None
        )
    descriptor, cuts = spec.descriptor, spec.split_at
    if cuts:
        catalogue.check_splittable(descriptor.devices)
    graph = model.load_graph()
    groups = store_pieces(model, split.at(graph.graph, cuts)) if cuts else []
    count = LayerCounter(graph).count(sizes)
    if sizes and count.shape_errors:
        raise ConfigError(f"The model cannot run at this input size. {count.shape_errors[0]}")
    layers = count.layers
    outputs = model.outputs
    if sizes:
        outputs = tuple(
            replace(each, shape=count.shapes.get(each.name) or each.shape) for each in outputs
        )
    devices_of = defaultdict[str, list[str]](list)
    placements = []
    for number, name in enumerate(descriptor.devices):
        part = groups[number] if cuts else model
        choice = catalogue.choose(name, spec.simulate, spec.backend)
        own_layers, placement = _place(part, choice, descriptor.format, catalogue)
        placements.append(placement)
        on_cpu = {fallback.rpartition(" (")[0] for fallback in placement.fallbacks}  # "name (Op)"
        for layer in own_layers:
            devices_of[layer.name].append("CPU" if layer.name in on_cpu else name)
    rows = []
    for layer in layers:
        first_output = next(filter(None, graph.graph.node[layer.node].output))
        runs_on = tuple(dict.fromkeys(devices_of[layer.name]))
        rows.append(LayerPlacement(layer.name, layer.op, first_output, layer.shape, runs_on))
    operators = dict(Counter(layer.op for layer in layers).most_common())
    usage = describe_usage(resolved)
    return Inspection(
        model.inputs, outputs, model.quantised, operators, tuple(placements), tuple(rows), usage
    )


def _place(
    model: Model, choice: Choice, format: str, catalogue: Catalogue
) -> tuple[list[Layer], DevicePlacement]:
    """Return the layers of `model`, and how one device would run them."""
    profile = catalogue.profile(choice.name if choice.simulated else "CPU")
    costs = CostModel(model.load_graph(), profile, catalogue.profile("CPU"), format)
    pieces = None if choice.hardware or choice.remote else len(costs.pieces)
    placement = DevicePlacement(
        choice.name, choice.simulated, len(costs.layers), pieces, costs.fallbacks, choice.backend
    )
    if choice.simulated:
        return costs.layers, placement
    blank = DevicePlan(choice.name, False, (), format, choice.backend)
    _, plan = ModelLoader(catalogue).load(model, format, choice, blank)
    return costs.layers, replace(
        placement,
        fallbacks=plan.fallbacks,
        backend=plan.backend,
        compiled_share=plan.compiled_share,
        notes=plan.notes,
    )
