"""Lists what is in a model, and where each layer would run."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from evo._util import checks
from evo._util.tensors import TensorSpec
from evo._util.text import counted, dimensions, labelled, listing, table
from evo.backends.catalogue import Choice
from evo.backends.simulated.cost import CostModel
from evo.descriptors import DeviceDescriptor
from evo.engine.plan import DevicePlan, left_to_cpu
from evo.engine.runtime import Runtime, runtime_core
from evo.frames.preprocessor import Preprocessor
from evo.graph import split
from evo.graph.layers import Layer, LayerCounter, Shape
from evo.models.lookup import ModelReference, find_model
from evo.models.model import Model
from evo.models.pieces import store_pieces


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

    def text(self, layers: bool) -> str:
        """Format the report, with a table of the layers if `layers` is true."""
        counts = (f"{count} {op}" for op, count in self.operators.items())
        lines = [
            *(f"input   {spec}" for spec in self.inputs),
            *(f"output  {spec}" for spec in self.outputs),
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


def inspect(
    reference: ModelReference,
    devices: str | DeviceDescriptor | None,
    runtime: Runtime,
    split_at: Sequence[str] | None,
) -> Inspection:
    """Describe a model, and place its layers on the devices.

    The model is loaded on each real device to find out. Simulated devices need only the graph.
    """
    model, recipe = find_model(reference)
    if recipe:
        model = replace(model, image_input=Preprocessor(recipe, model.inputs).image_input)
    core = runtime_core(runtime)
    descriptor = core.parse_devices(devices or model.default_devices)
    model.check_allowed(str(reference), descriptor.format)
    cuts = checks.cuts(split_at, descriptor.devices)
    graph = model.load_graph()
    groups = store_pieces(model, split.at(graph.graph, cuts)) if cuts else []
    layers = LayerCounter(graph).count({}).layers
    devices_of = defaultdict[str, list[str]](list)
    placements = []
    for number, name in enumerate(descriptor.devices):
        part = groups[number] if cuts else model
        choice = core.catalogue.choose(name)
        own_layers, placement = _place(part, choice, descriptor.format, runtime)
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
    return Inspection(
        model.inputs, model.outputs, model.quantised, operators, tuple(placements), tuple(rows)
    )


def _place(
    model: Model, choice: Choice, format: str, runtime: Runtime
) -> tuple[list[Layer], DevicePlacement]:
    """Return the layers of `model`, and how one device would run them."""
    core = runtime_core(runtime)
    catalogue = core.catalogue
    profile = catalogue.profile(choice.name if choice.simulated else "CPU")
    costs = CostModel(model.load_graph(), profile, catalogue.profile("CPU"), format)
    pieces = None if choice.hardware else len(costs.pieces)
    placement = DevicePlacement(
        choice.name, choice.simulated, len(costs.layers), pieces, costs.fallbacks, choice.backend
    )
    if choice.simulated:
        return costs.layers, placement
    blank = DevicePlan(choice.name, False, (), format, choice.backend)
    _, plan = core.loader.load(model, format, choice, blank)
    return costs.layers, replace(
        placement,
        fallbacks=plan.fallbacks,
        backend=plan.backend,
        compiled_share=plan.compiled_share,
        notes=plan.notes,
    )
