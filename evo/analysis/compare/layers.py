"""Comparing the tensors inside two engines' graphs."""

from collections.abc import Iterable, Sequence

import numpy as np

from evo._util.tensors import Tensors
from evo._util.text import unknown
from evo.analysis.compare.report import LayerComparison
from evo.backends.onnxruntime.graph_cache import prepare_graph
from evo.engine.engine import Engine, engine_core
from evo.errors import ConfigError
from evo.graph.passes import fp16_conversion
from evo.graph.passes.fp16_emulation import control_tensors
from evo.precision.exact_session import ExactSession
from evo.precision.metrics import Difference, comparable

_NOTICEABLE = 0.01  # relative distance


class Layers:
    def __init__(
        self, tested: Engine, reference: Engine, names: Iterable[str] | None, blank: Difference
    ) -> None:
        sides = _Side(tested), _Side(reference)
        self._ops = {name: op for name, op in sides[1].ops.items() if name in sides[0].ops}
        if names is not None:
            for name in (names := list(names)):
                if name not in self._ops:
                    raise ConfigError(f"layers has an {unknown('tensor', name, self._ops)}")
            self._ops = {name: op for name, op in self._ops.items() if name in names}
        self._sides = sides
        self._probes = [side.probe(self._ops) for side in sides]
        self._differences = {name: blank.empty_copy() for name in self._ops}

    def add(self, *feeds: Tensors) -> None:
        tested, reference = (probe(feed) for probe, feed in zip(self._probes, feeds, strict=True))
        for name, difference in self._differences.items():
            x, y = tested[self._sides[0].spelling[name]], reference[self._sides[1].spelling[name]]
            if isinstance(y, np.ndarray) and y.dtype.kind in "biuf" and comparable(x, y):
                difference.add(x, y)

    def results(self) -> tuple[LayerComparison, ...]:
        return tuple(
            LayerComparison(name, self._ops[name], each.metrics(), each.mismatched)
            for name, each in self._differences.items()
            if each.elements
        )


def first_suspect(layers: Sequence[LayerComparison]) -> str | None:
    """The first to overflow, or else the first with a noticeable error twice any before it.

    A sigmoid's input is judged by its output, since clipping where it is flat does no harm.
    """
    if overflowing := [layer.name for layer in layers if layer.mismatched]:
        return overflowing[0]
    worst = 0.0
    for layer, following in zip(layers, [*layers[1:], None], strict=False):
        lasting = following.distance if following and following.op == "Sigmoid" else layer.distance
        if lasting > max(2 * worst, _NOTICEABLE):
            return layer.name
        worst = max(worst, lasting)
    return None


class _Side:
    """An engine's graph, with the arithmetic of its least precise device."""

    def __init__(self, engine: Engine) -> None:
        plan = engine.plan
        device = engine_core(engine).least_precise_device
        arithmetic = engine_core(engine).runtime.catalogue.arithmetic(device.name, plan.format)
        self._graph, _ = prepare_graph(engine_core(engine).model, arithmetic)
        self._threads = plan.cpu_threads
        settings = control_tensors(self._graph.graph)
        made = {name: node.op_type for node in self._graph.graph.node for name in node.output}
        self.spelling = {name: name for name in made if name and name not in settings}
        # In a converted file, the FP16 version may be the only one.
        for name in list(self.spelling):
            self.spelling.setdefault(name.removesuffix(fp16_conversion.SUFFIX), name)
        self.ops = {name: made[spelt] for name, spelt in self.spelling.items()}

    def probe(self, names: Iterable[str]) -> ExactSession:
        return ExactSession(
            self._graph, self._threads, expose=[self.spelling[name] for name in names]
        )
