"""Lists what is in a model, and where each layer would run."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from evo._util import checks
from evo._util.tensors import TensorSpec
from evo._util.text import counted, dimensions, labelled, listing, table
from evo.analysis.predict.deployment import Shapes, input_shapes
from evo.backends.catalogue import SIMULATE, Choice
from evo.backends.registry import BACKEND_CHOICES
from evo.backends.simulated.cost import CostModel
from evo.descriptors import DeviceDescriptor
from evo.engine.plan import DevicePlan, left_to_cpu
from evo.engine.processors import Processors
from evo.engine.runtime import Runtime, runtime_core
from evo.errors import ConfigError, EvoError
from evo.frames.preprocessor import Preprocessor
from evo.frames.recipe import Preprocess, given_fields
from evo.graph import split
from evo.graph.layers import Layer, LayerCounter, Shape
from evo.models.auto_task import AutoTask, describe_model, resolve_auto
from evo.models.lookup import ModelReference, find_model
from evo.models.model import Model
from evo.models.pieces import store_pieces
from evo.tasks.registry import task_name
from evo.tasks.task import Task

_LABELS_SHOWN = 3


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
class Usage:
    """What postprocess="auto" would take from the model's own files."""

    source: str | None = None
    postprocess: dict[str, Any] | None = None  # as a config's table, without the labels
    labels: tuple[str, ...] | None = None
    preprocess: dict[str, Any] | None = None  # as a config's table
    reason: str | None = None  # why there is no task

    def lines(self) -> list[str]:
        """Return a line for each of the task, its source, the labels and the recipe."""
        if self.postprocess:
            settings = {key: value for key, value in self.postprocess.items() if key != "task"}
            lines = [f"task    {self.postprocess['task']}  {_pairs(settings)}".rstrip()]
            lines.append(f"from    {self.source}")
        else:
            lines = [f"task    none. {self.reason}"]
        if self.labels:
            shown = ", ".join(map(repr, self.labels[:_LABELS_SHOWN]))
            more = ", ..." if len(self.labels) > _LABELS_SHOWN else ""
            lines.append(f"labels  {len(self.labels):,}: {shown}{more}")
        if self.preprocess is not None:
            lines.append(f"recipe  {_pairs(self.preprocess) or 'the defaults'}")
        return lines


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


def inspect(
    reference: ModelReference,
    devices: str | DeviceDescriptor,
    runtime: Runtime,
    split_at: Sequence[str] | None,
    shapes: Shapes | None = None,
    simulate: str = "missing",
    backend: str | None = None,
) -> Inspection:
    """Describe a model, and place its layers on the devices.

    The model is loaded on each real device to find out. Simulated devices need only the graph.
    `shapes` sizes free inputs, from which the layers' shapes follow.
    """
    checks.choice("simulate", simulate, SIMULATE)
    if backend is not None:
        checks.choice("backend", backend, BACKEND_CHOICES)
    model, recipe = find_model(reference)
    usage, recipe = _find_usage(reference, model, recipe)
    sizes = input_shapes(model.inputs, shapes) if shapes else {}
    if recipe:
        model = replace(model, image_input=Preprocessor(recipe, model.inputs).image_input)
    if sizes:  # the backends compile for the shapes that the inputs have
        inputs = tuple(replace(spec, shape=sizes[spec.name]) for spec in model.inputs)
        is_same_size = model.image_input and model.image_input.shape in sizes.values()
        model = replace(
            model, inputs=inputs, image_input=model.image_input if is_same_size else None
        )
    core = runtime_core(runtime)
    descriptor = core.parse_devices(devices)
    model.check_allowed(str(reference), descriptor.format)
    cuts = checks.split_tensors(split_at, descriptor.devices)
    if cuts:
        core.catalogue.check_splittable(descriptor.devices)
    graph = model.load_graph()
    groups = store_pieces(model, split.at(graph.graph, cuts)) if cuts else []
    count = LayerCounter(graph).count(sizes)
    if sizes and count.shape_errors:
        raise ConfigError(f"The model cannot run at this input size. {count.shape_errors[0]}")
    layers = count.layers
    outputs = model.outputs
    if sizes:
        outputs = tuple(
            replace(spec, shape=count.shapes.get(spec.name) or spec.shape) for spec in outputs
        )
    devices_of = defaultdict[str, list[str]](list)
    placements = []
    for number, name in enumerate(descriptor.devices):
        part = groups[number] if cuts else model
        choice = core.catalogue.choose(name, simulate, backend)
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
        model.inputs, outputs, model.quantised, operators, tuple(placements), tuple(rows), usage
    )


def _find_usage(
    reference: ModelReference, model: Model, recipe: Preprocess | None
) -> tuple[Usage, Preprocess | None]:
    """Return what the model's files say, and the recipe that an engine would then use."""
    source, fields = None, given_fields(recipe) if recipe else None
    try:
        found = describe_model(reference, model)
        if found is None:
            reason = "The model's files do not state one; give --task or --detect."
            return Usage(preprocess=fields, reason=reason), recipe
        source = found.source
        own_recipe, task = resolve_auto(reference, model, recipe, None, AutoTask())
        processors = Processors(model, own_recipe, None, task, None)
    except EvoError as error:
        return Usage(source, preprocess=fields, reason=str(error)), recipe
    assert isinstance(processors.postprocess, Task)
    table = {"task": task_name(processors.postprocess), **processors.postprocess.settings()}
    labels = table.pop("labels", None)
    fields = given_fields(processors.recipe) if processors.recipe else None
    return Usage(source, table, labels, fields), processors.recipe


def _pairs(fields: dict[str, Any]) -> str:
    """Format settings as name=value pairs, with lists and numbers as flags take them."""

    def text(value: Any) -> str:
        if isinstance(value, list | tuple):
            return ",".join(map(text, value))
        return f"{value:.6g}" if isinstance(value, float) else str(value)

    return " ".join(f"{name}={text(value)}" for name, value in fields.items())


def _place(
    model: Model, choice: Choice, format: str, runtime: Runtime
) -> tuple[list[Layer], DevicePlacement]:
    """Return the layers of `model`, and how one device would run them."""
    core = runtime_core(runtime)
    catalogue = core.catalogue
    profile = catalogue.profile(choice.name if choice.simulated else "CPU")
    costs = CostModel(model.load_graph(), profile, catalogue.profile("CPU"), format)
    pieces = None if choice.hardware or choice.remote else len(costs.pieces)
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
