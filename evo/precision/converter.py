"""From a float model and sample frames to a checked FP16 or I8 graph."""

import statistics
import time
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

from onnx import ModelProto, TensorProto

from evo.devices.arithmetic import Arithmetic
from evo.devices.optimised import folded
from evo.devices.ort_options import run_options
from evo.devices.sessions import sessions_for
from evo.errors import ConfigError, ModelError
from evo.models import fp16, graphs, half
from evo.models.model import Model
from evo.precision.int8 import Quantiser
from evo.precision.judge import BY_DISTANCE, Judge, Verdict
from evo.precision.probe import Probe
from evo.precision.ranges import Observer, observe
from evo.precision.report import Conversion
from evo.precision.samples import Samples
from evo.precision.search import fewest_floats
from evo.precision.settings import Settings
from evo.progress import tracked
from evo.stages import Stages
from evo.tensors import Tensors
from evo.text import unknown

_PER_CHANNEL_OPSET = 13
_ENOUGH_FRAMES = 20


@dataclass(frozen=True)
class _Outcome:
    graph: ModelProto
    layers: int
    floats: dict[str, str]
    verdict: Verdict | None = None
    speedup: float | None = None


class Converter:
    def __init__(
        self,
        model: Model,
        stages: Stages,
        samples: Samples | None,
        settings: Settings,
        threads: int,
    ) -> None:
        if model.quantised:
            raise ModelError(f"{model.path} is quantised already; run it as it is, under I8.")
        if half.computes_in_fp16(model.graph()):
            raise ModelError(f"{model.path} is in FP16 already; convert its FP32 original.")
        self._model = model
        self._settings = settings
        self._threads = threads
        self._samples = samples
        self._graph = folded(model, _PER_CHANNEL_OPSET if settings.format == "I8" else 0)
        graphs.name_nodes(self._graph.graph)
        original = Probe(self._graph, threads)
        self._judge = Judge(original, stages, samples, settings.tolerance) if samples else None

    def run(self, path: Path) -> tuple[ModelProto, Conversion]:
        """The graph, and a report that says whether it passed. Nothing is written."""
        outcome = self._to_i8() if self._settings.format == "I8" else self._to_fp16()
        samples, verdict = self._samples, outcome.verdict
        return outcome.graph, Conversion(
            path,
            self._settings.format,
            verdict is None or verdict.passed,
            verdict.failure if verdict else None,
            self._judge.measure if self._judge else None,
            verdict.agreement if verdict else None,
            self._settings.tolerance,
            len(samples or ()),
            len(samples.split()[1]) if samples else 0,
            outcome.layers,
            outcome.floats,
            outcome.speedup,
            tuple(self._warnings(outcome)),
        )

    def _to_i8(self) -> _Outcome:
        assert self._samples and self._judge
        quantiser, method = Quantiser(self._graph), self._settings.method
        floats = self._named(quantiser.layers)
        layers = list(quantiser.layers)
        used, _ = self._samples.split()
        quantiser.calibrate(self._observe(quantiser.activations, used, method != "minmax"), method)
        floats |= {
            name: "it met NaN or infinity" for name in layers if name not in quantiser.layers
        }
        free = [name for name in layers if name not in floats]
        if not free:
            raise ModelError("There is no convolution or matrix product left to quantise.")
        sensitive, verdict = fewest_floats(
            free, lambda chosen: Probe(quantiser.build(chosen), self._threads), self._judge
        )
        floats |= dict.fromkeys(sensitive, "it is sensitive")
        graph = quantiser.build({*free} - floats.keys())
        return _Outcome(graph, len(layers), floats, verdict, _speedup(graph, self._model, used[0]))

    def _to_fp16(self) -> _Outcome:
        layers = fp16.convertible_nodes(self._graph)
        tensors = half.tensors_of_type(self._graph, TensorProto.FLOAT)
        # All the frames are searched for overflow: a missed one is worse than a flattered check.
        observed = self._observe(tensors, self._samples, False) if self._samples else {}
        unsafe = fp16.unsafe_nodes(self._graph, {n: seen.peak for n, seen in observed.items()})
        floats = {name: why for name, why in unsafe.items() if name in layers} | self._named(layers)
        free, verdict = [name for name in layers if name not in floats], None

        def on_a_device(chosen: Collection[str]) -> Probe:
            half.make_rounding_explicit(graph := fp16.build(self._graph, chosen))
            return Probe(graph, self._threads)

        if self._judge:
            sensitive, verdict = fewest_floats(free, on_a_device, self._judge)
            floats |= dict.fromkeys(sensitive, "it is sensitive")
        return _Outcome(
            fp16.build(self._graph, {*free} - floats.keys()), len(layers), floats, verdict
        )

    def _observe(self, names: set[str], samples: Samples, histograms: bool) -> dict[str, Observer]:
        probe = Probe(self._graph, self._threads, expose=names)
        return observe(names, lambda: map(probe, tracked(samples, "Calibrating")), histograms)

    def _named(self, layers: Collection[str]) -> dict[str, str]:
        found: list[str] = []
        for pattern in self._settings.keep_float:
            names = [name for name in layers if name == pattern or fnmatchcase(name, pattern)]
            if not names:
                raise ConfigError(f"keep_float has an {unknown('layer', pattern, layers)}")
            found += names
        return dict.fromkeys(found, "it was named")

    def _warnings(self, outcome: _Outcome) -> Iterable[str]:
        if self._samples is None:
            yield "Without sample frames, the FP16 model was not checked for overflow or accuracy."
        elif len(self._samples) < _ENOUGH_FRAMES:
            yield f"{len(self._samples)} frames make a weak check; around 100 work well."
        if self._judge and self._judge.one_class:
            yield "Only raw outputs were checked, as all the frames show one class. Vary them."
        elif self._judge and self._judge.measure == BY_DISTANCE and self._settings.format == "I8":
            yield "Only raw outputs were checked. With Classify or Detect, the answers would be."
        if outcome.speedup and outcome.speedup < 1:
            yield f"I8 is slower than FP32 for this model on this CPU: {outcome.speedup:.2f}x."


def _speedup(converted: ModelProto, original: Model, feed: Tensors) -> float:
    """The median ratio of interleaved pairs, for about two seconds.

    The original runs on onnxruntime, as the converted graph does.
    """

    def seconds(run: Callable[[Tensors], Tensors]) -> float:
        started = time.perf_counter()
        run(feed)
        return time.perf_counter() - started

    new = Probe(converted, threads=1)
    old = partial(sessions_for(original, Arithmetic()).run, threads=1, options=run_options())
    old(feed)  # its session is made on first use
    pairs = min(max(round(2 / (seconds(new) + seconds(old))), 5), 50)
    return statistics.median(seconds(old) / seconds(new) for _ in range(pairs))
