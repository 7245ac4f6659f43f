"""Loads models on devices, and shares them among a runtime's engines."""

import weakref
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace

from evo.backends import registry
from evo.backends.batching.batch_check import CannotBatchError, batchable_form, check_device
from evo.backends.batching.stacking import StackingRunner
from evo.backends.native.runner import NativeRunner
from evo.backends.onnxruntime.cpu import CpuRunner
from evo.backends.partition_runner import relays
from evo.backends.protocols import Backend, BatchRunner, Runner
from evo.backends.selection import auto
from evo.backends.selection.auto_timing import Selection
from evo.backends.selection.catalogue import Catalogue, Choice
from evo.backends.sizes.background import Lend
from evo.backends.sizes.runner import SizedRunner, has_free_size
from evo.engine import batches
from evo.engine.plan import DeviceKey, DevicePlan, Plan, device_key
from evo.errors import DeviceError, ModelError
from evo.graph.by_row import BY_ROW_KEY, UNCHECKED_KEY
from evo.models.model import Model
from evo.scheduling.reentrancy import holds_lock


class ModelLoader:
    """It takes no lock of its own. If two threads load one model, the first runner is kept."""

    def __init__(self, catalogue: Catalogue) -> None:
        self._catalogue = catalogue
        self.backends: dict[tuple[DeviceKey, str], Backend] = {}
        self._runners = weakref.WeakValueDictionary[tuple[object, ...], Runner]()
        self._batch_runners = weakref.WeakValueDictionary[tuple[object, ...], StackingRunner]()

    @holds_lock  # the cache's and the backends'
    def load_all(
        self, model: Model, plan: Plan, choices: Sequence[Choice], lend: Lend
    ) -> tuple[Sequence[Runner], Plan]:
        """Load a model, or its groups of layers, on each device. Return the completed plan too."""
        groups = [model] * len(plan.devices)
        if plan.split_at:
            from evo.graph import split
            from evo.models.pieces import store_pieces

            groups = store_pieces(model, split.at(model.load_graph().graph, plan.split_at))
        loaded = [
            self.load(group, plan.format, choice, device, lend)
            for group, choice, device in zip(groups, choices, plan.devices, strict=True)
        ]
        runners, devices = zip(*loaded, strict=True)
        plan = replace(plan, devices=devices)
        return relays(model, groups, runners) if plan.split_at else runners, plan

    def load(
        self,
        model: Model,
        format: str,
        choice: Choice,
        device: DevicePlan,
        lend: Lend = nullcontext,
    ) -> tuple[Runner, DevicePlan]:
        """Load a model on one device, and complete the device's plan with what came of that."""

        def load_on(backend: str) -> Runner:
            place = device_key(device), backend
            key = *place, model.fingerprint, format, model.image_input
            runner = self._runners.get(key)
            if runner is None:
                if place not in self.backends:
                    opened = self._catalogue.backend(replace(choice, backend=backend))
                    self.backends.setdefault(place, opened)
                runner = self._runners.setdefault(key, self.backends[place].load(model, format))
            _prepare(runner, device)
            return runner

        if choice.backend not in (registry.AUTO, "native"):
            selection, runner = Selection(choice.backend), load_on(choice.backend)
        else:
            selection, runner = auto.load_on_cpu(model, format, choice.backend, load_on)
            if has_free_size(model) and isinstance(runner, NativeRunner | CpuRunner):
                key = "sized", choice.backend, id(runner)
                runner = self._runners.get(key) or self._runners.setdefault(
                    key, SizedRunner(model, format, choice.backend, runner, lend)
                )
        precision, row_notes = _describe_rows(model, runner)
        return runner, replace(
            device,
            backend=selection.backend,
            precision=precision or runner.precision or device.precision,
            fallbacks=runner.fallbacks,
            notes=(*runner.notes, *row_notes, *selection.notes, *device.notes),
            compiled_share=runner.compiled_share,
        )

    @holds_lock
    def load_for_batches(
        self, model: Model, format: str, runner: Runner, device: DevicePlan
    ) -> tuple[BatchRunner | None, DevicePlan]:
        """Make a loaded model take the plan's batches, or correct the plan if it cannot.

        Single frames stay with `runner`, and so with the model as the user gave it.
        """
        device = batches.check_backend(device)
        if device.batch == 1:
            return None, device
        key = device_key(device), device.backend, model.fingerprint, format
        try:
            form = batchable_form(model)
            stacking = self._batch_runners.get(key) or self._batch_runners.setdefault(
                key, self._load_stacking(model, form, format, runner, device)
            )
            _prepare(stacking.runner, device)
        except (CannotBatchError, DeviceError, ModelError) as error:
            return None, batches.without_batches(device, str(error))
        return stacking, device

    def _load_stacking(
        self, model: Model, form: Model, format: str, runner: Runner, device: DevicePlan
    ) -> StackingRunner:
        """Load the form of a model that takes batches, and try it if the device is a real one."""
        from evo.backends.simulated.backend import SimulatedRunner

        if isinstance(runner, SimulatedRunner):
            return StackingRunner(runner.for_batches(form))
        backend = self.backends[device_key(device), device.backend]
        stacking = StackingRunner(runner if form is model else backend.load(form, format))
        if not device.simulated and device.backend != registry.DEFAULT:  # which has run it already
            _prepare(stacking.runner, device)
            check_device(model, format, runner, stacking, device.units[0])
        return stacking


def _describe_rows(model: Model, runner: Runner) -> tuple[str | None, list[str]]:
    """Say what comes of the layers that find their ranges as they run: a precision, and notes."""
    layers = model.metadata.get(BY_ROW_KEY)
    if not layers:
        return None, []
    subject = "Matrix products" if layers == "all" else "Some layers"
    if runner.compiled_share or (isinstance(runner, SizedRunner) and not model.expected_shapes()):
        precision, notes = None, [f"{subject} may use 8 bits, with a range for each row of inputs."]
    else:
        precision = "8-bit weights, computed in float" if layers == "all" else None
        notes = [f"{subject} compute in float, as only compiled code finds each row's range."]
    if UNCHECKED_KEY in model.metadata:
        notes.append(
            "No accuracy check was run. `evo compare` runs one, as does `evo convert` with frames."
        )
    return precision, notes


def _prepare(runner: Runner, device: DevicePlan) -> None:
    for width in set(device.units):
        runner.prepare(width, device.units.count(width))
