"""What is in a model, and where each layer would run."""

from collections import Counter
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
class Placed:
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
class Row:
    name: str
    op: str
    tensor: str  # its first output, by which `split_at` knows it
    shape: Shape | None
    devices: tuple[str, ...]


@dataclass(frozen=True)
class Inspection:
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    quantised: bool
    operators: dict[str, int]
    devices: tuple[Placed, ...]
    layers: tuple[Row, ...]

    def text(self, layers: bool) -> str:
        counts = (f"{count} {op}" for op, count in self.operators.items())
        lines = [
            *(f"input   {spec}" for spec in self.inputs),
            *(f"output  {spec}" for spec in self.outputs),
            f"\n{counted(len(self.layers), 'layer')}: {listing(counts, 'and')}.\n",
        ]
        if layers:
            rows = [(x.tensor, x.op, dimensions(x.shape), ",".join(x.devices)) for x in self.layers]
            lines.append(table(("tensor", "operator", "shape", "runs on"), rows) + "\n")
        for each in self.devices:
            pieces = f" in {counted(each.pieces, 'piece')}" if each.pieces else ""
            name = labelled(each.name, each.simulated)
            backend = "" if each.simulated else f", on {each.backend}"
            lines.append(f"{name} gets {counted(each.layers, 'layer')}{pieces}{backend}.")
            lines += [f"  {note}" for note in each.notes]
            lines += [left_to_cpu(each.name, each.fallbacks)] * bool(each.fallbacks)
        return "\n".join(lines)


def inspect(
    reference: ModelReference,
    devices: str | DeviceDescriptor | None,
    runtime: Runtime,
    split_at: Sequence[str] | None,
) -> Inspection:
    """A real device is asked, by loading the model on it. The others need only the graph."""
    model, recipe = find_model(reference)
    if recipe:
        model = replace(model, image_input=Preprocessor(recipe, model.inputs).image_input)
    descriptor = runtime_core(runtime).parse_devices(devices or model.default_devices)
    model.check_allowed(str(reference), descriptor.format)
    cuts, graph = checks.cuts(split_at, descriptor.devices), model.load_graph()
    groups = store_pieces(model, split.at(graph.graph, cuts)) if cuts else []
    layers = LayerCounter(graph).count({}).layers
    places: dict[str, dict[str, None]] = {layer.name: {} for layer in layers}
    placed = []
    for number, name in enumerate(descriptor.devices):
        group, choice = (
            groups[number] if cuts else model,
            runtime_core(runtime).catalogue.choose(name),
        )
        own, each = _place(group, choice, descriptor.format, runtime)
        placed.append(each)
        left = {node.rpartition(" (")[0] for node in each.fallbacks}
        for layer in own:
            places.get(layer.name, {})["CPU" if layer.name in left else name] = None
    rows = (
        Row(
            x.name,
            x.op,
            next(filter(None, graph.graph.node[x.node].output)),
            x.shape,
            tuple(places[x.name]),
        )
        for x in layers
    )
    operators = dict(Counter(layer.op for layer in layers).most_common())
    return Inspection(
        model.inputs, model.outputs, model.quantised, operators, tuple(placed), tuple(rows)
    )


def _place(
    model: Model, choice: Choice, format: str, runtime: Runtime
) -> tuple[list[Layer], Placed]:
    catalogue = runtime_core(runtime).catalogue
    profile = catalogue.profile(choice.name if choice.simulated else "CPU")
    costs = CostModel(model.load_graph(), profile, catalogue.profile("CPU"), format)
    pieces = None if choice.hardware else len(costs.pieces)
    placed = Placed(
        choice.name, choice.simulated, len(costs.layers), pieces, costs.fallbacks, choice.backend
    )
    if choice.simulated:
        return costs.layers, placed
    blank = DevicePlan(choice.name, False, (), format, choice.backend)
    _, plan = runtime_core(runtime).load(model, format, choice, blank)
    return costs.layers, replace(
        placed,
        fallbacks=plan.fallbacks,
        backend=plan.backend,
        compiled_share=plan.compiled_share,
        notes=plan.notes,
    )
