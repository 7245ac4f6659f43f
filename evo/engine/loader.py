"""Loads models on devices, and shares them among a runtime's engines."""

import weakref
from collections.abc import Sequence
from dataclasses import replace

from evo.backends import auto, registry
from evo.backends.catalogue import Catalogue, Choice
from evo.backends.partition_runner import relays
from evo.backends.protocols import Backend, Runner
from evo.engine.plan import DeviceKey, DevicePlan, Plan, device_key
from evo.errors import DeviceError
from evo.models.model import Model
from evo.scheduling.reentrancy import holds_lock


class ModelLoader:
    """It takes no lock of its own. If two threads load one model, the first runner is kept."""

    def __init__(self, catalogue: Catalogue) -> None:
        self._catalogue = catalogue
        self.backends: dict[tuple[DeviceKey, str], Backend] = {}
        self._runners = weakref.WeakValueDictionary[tuple[object, ...], Runner]()

    @holds_lock  # the cache's and the backends'
    def load_all(
        self, model: Model, plan: Plan, choices: Sequence[Choice]
    ) -> tuple[Sequence[Runner], Plan]:
        """Load a model, or its groups of layers, on each device. Return the completed plan too."""
        groups = [model] * len(plan.devices)
        if plan.split_at:
            from evo.graph import split
            from evo.models.pieces import store_pieces

            groups = store_pieces(model, split.at(model.load_graph().graph, plan.split_at))
        loaded = [
            self.load(group, plan.format, choice, device)
            for group, choice, device in zip(groups, choices, plan.devices, strict=True)
        ]
        runners, devices = zip(*loaded, strict=True)
        plan = replace(plan, devices=devices)
        return relays(model, groups, runners) if plan.split_at else runners, plan

    def load(
        self, model: Model, format: str, choice: Choice, device: DevicePlan
    ) -> tuple[Runner, DevicePlan]:
        """Load a model on one device, and complete the device's plan with what came of that."""
        if choice.backend == registry.AUTO:
            return self._load_fastest(model, format, choice, device)
        place = device_key(device), choice.backend
        key = *place, model.fingerprint, format, model.image_input
        runner = self._runners.get(key)
        if runner is None:
            if place not in self.backends:
                self.backends.setdefault(place, self._catalogue.backend(choice))
            runner = self._runners.setdefault(key, self.backends[place].load(model, format))
        for width in set(device.units):
            runner.prepare(width, device.units.count(width))
        return runner, replace(
            device,
            backend=choice.backend,
            precision=runner.precision or device.precision,
            fallbacks=runner.fallbacks,
            notes=(*runner.notes, *device.notes),
            compiled_share=runner.compiled_share,
        )

    def _load_fastest(
        self, model: Model, format: str, choice: Choice, device: DevicePlan
    ) -> tuple[Runner, DevicePlan]:
        def load(selection: auto.Selection) -> tuple[Runner, DevicePlan]:
            chosen = replace(choice, backend=selection.backend)
            return self.load(model, format, chosen, replace(device, notes=selection.notes))

        try:
            return load(auto.select_backend(model, format))
        except DeviceError as error:  # such as OpenVINO's, in a forked child
            return load(auto.Selection(auto.DEFAULT, (str(error),)))
