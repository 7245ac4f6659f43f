"""Comparing the tensors inside two engines' graphs."""

from collections.abc import Iterable, Sequence

import numpy as np

from evo._util.options import advice
from evo._util.tensors import Tensors
from evo._util.text import unknown
from evo.analysis.compare.report import LayerComparison
from evo.backends.onnxruntime.graph_cache import prepare_graph
from evo.engine.core import EngineCore
from evo.errors import ConfigError
from evo.graph.passes import fp16_conversion
from evo.graph.passes.fp16_emulation import control_tensors
from evo.precision.exact_session import ExactSession
from evo.precision.metrics import Difference, comparable

_NOTICEABLE = 0.01  # relative distance


class LayerComparer:
    """Accumulates the error of each inner tensor that two engines share, or of the named ones."""

    def __init__(
        self,
        tested: EngineCore,
        reference: EngineCore,
        names: Sequence[str] | None,
        template: Difference,
    ) -> None:
        self._tested = _EngineGraph(tested)
        self._reference = _EngineGraph(reference)
        self._ops = {
            name: op for name, op in self._reference.ops.items() if name in self._tested.ops
        }
        if names is not None:
            for name in names:
                if name not in self._ops:
                    problem = unknown("tensor", name, self._ops)
                    raise ConfigError(f"{advice('layers', '--layer')} has an {problem}")
            self._ops = {name: op for name, op in self._ops.items() if name in names}
        self._tested_session = self._tested.open_session(self._ops)
        self._reference_session = self._reference.open_session(self._ops)
        self._differences = {name: template.empty_copy() for name in self._ops}

    def add(self, tested_feed: Tensors, reference_feed: Tensors) -> None:
        """Run one frame through both graphs, and add each tensor's error."""
        tested = self._tested_session(tested_feed)
        reference = self._reference_session(reference_feed)
        for name, difference in self._differences.items():
            x = tested[self._tested.tensor_names[name]]
            y = reference[self._reference.tensor_names[name]]
            if isinstance(y, np.ndarray) and y.dtype.kind in "biuf" and comparable(x, y):
                difference.add(x, y)

    def results(self) -> tuple[LayerComparison, ...]:
        return tuple(
            LayerComparison(name, self._ops[name], difference.metrics(), difference.mismatched)
            for name, difference in self._differences.items()
            if difference.elements
        )


def find_first_divergence(layers: Sequence[LayerComparison]) -> str | None:
    """Return the first layer that overflows or, failing that, where the error first jumps.

    A jump is a noticeable error that is twice any before it. A sigmoid's input is measured by its
    output, since clipping where it is flat does no harm.
    """
    if overflowing := [layer.name for layer in layers if layer.mismatched]:
        return overflowing[0]
    worst = 0.0
    for layer, following in zip(layers, [*layers[1:], None], strict=False):
        distance = layer.distance
        if following and following.op == "Sigmoid":
            distance = following.distance
        if distance > max(2 * worst, _NOTICEABLE):
            return layer.name
        worst = max(worst, distance)
    return None


class _EngineGraph:
    """An engine's graph, with the arithmetic of its least precise device."""

    def __init__(self, core: EngineCore) -> None:
        plan = core.current_plan()
        device = core.least_precise_device
        arithmetic = core.runtime.catalogue.arithmetic(device.name, plan.format)
        self._graph, _ = prepare_graph(core.model, arithmetic)
        self._threads = plan.cpu_threads
        settings = control_tensors(self._graph.graph)
        producers = {name: node.op_type for node in self._graph.graph.node for name in node.output}
        self.tensor_names = {name: name for name in producers if name and name not in settings}
        # In a converted file, the FP16 version may be the only one.
        for name in list(self.tensor_names):
            self.tensor_names.setdefault(name.removesuffix(fp16_conversion.SUFFIX), name)
        self.ops = {name: producers[actual] for name, actual in self.tensor_names.items()}

    def open_session(self, names: Iterable[str]) -> ExactSession:
        """Open a session that also returns the named tensors."""
        return ExactSession(
            self._graph, self._threads, expose=[self.tensor_names[name] for name in names]
        )
