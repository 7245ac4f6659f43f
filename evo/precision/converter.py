"""From a float model and sample frames to a checked FP16, BF16 or I8 graph."""

import functools
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path

from onnx import ModelProto, TensorProto, helper

from evo._util.progress import tracked
from evo._util.text import unknown
from evo.backends.host_cpu import has_bfloat16
from evo.backends.onnxruntime.graph_cache import fold_constants
from evo.compiler.runtime import helpers
from evo.engine.processors import Processors
from evo.errors import ConfigError, ModelError
from evo.graph.layers import LayerCounter
from evo.graph.passes import bf16_conversion, fp16_conversion, fp16_emulation
from evo.graph.passes.int8_conversion import Quantiser
from evo.graph.passes.node_names import name_nodes
from evo.models.model import Model
from evo.precision.deployment import Deployed
from evo.precision.judge import BY_DISTANCE, Judge, Verdict
from evo.precision.probe import Probe
from evo.precision.ranges import Observer, observe
from evo.precision.report import Conversion
from evo.precision.samples import Samples
from evo.precision.search import Build, fewest_floats
from evo.precision.settings import Settings

_LEAST_OPSET = {"I8": 13, "BF16": 13}  # for scales by channel, and for casting bfloat16
_SENSITIVE = "it is sensitive"
_ENOUGH_FRAMES = 20
_CLEARLY_SLOWER = 0.97  # than timing the same code twice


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
        stages: Processors,
        samples: Samples | None,
        settings: Settings,
        threads: int,
        metadata: Mapping[str, str],
        backend: str,
    ) -> None:
        """`metadata` is that of the converted model, and `backend` is what will run it."""
        if model.quantised:
            raise ModelError(f"{model.path} is quantised already; run it as it is, under I8.")
        if fp16_emulation.computes_in_fp16(model.load_graph()):
            raise ModelError(f"{model.path} is in FP16 already; convert its FP32 original.")
        image = stages.preprocessor.image_input if stages.preprocessor else None
        self._model = replace(model, image_input=image)
        self._metadata, self._backend = dict(metadata), backend
        self._settings = settings
        self._threads = threads
        self._samples = samples
        self._graph = fold_constants(model, _LEAST_OPSET.get(settings.format, 0))
        name_nodes(self._graph.graph)
        original = Probe(self._graph, threads)
        self._judge = Judge(original, stages, samples, settings.tolerance) if samples else None

    def run(self, path: Path) -> tuple[ModelProto, Conversion]:
        """The graph, and a report that says whether it passed. Nothing is written."""
        ways = {"FP16": self._to_fp16, "BF16": self._to_bf16, "I8": self._to_i8}
        try:
            outcome = ways[self._settings.format]()
        finally:
            helpers.dismiss_idle()  # no engine's closing will
        samples, verdict = self._samples, outcome.verdict
        return self._with_metadata(outcome.graph), Conversion(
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
        names, correlated = quantiser.activations, quantiser.dense_inputs
        quantiser.calibrate(self._observe(names, used, method != "minmax", correlated), method)
        floats |= {
            name: "it met NaN or infinity" for name in layers if name not in quantiser.layers
        }
        free = [name for name in layers if name not in floats]
        if not free:
            raise ModelError("There is no convolution or matrix product left to quantise.")
        as_compiled = self._original.is_compiled

        def probe(chosen: Collection[str]) -> Probe:
            return Probe(quantiser.build(chosen, as_compiled), self._threads)

        outcome, deployed = self._search(len(layers), floats, free, probe, quantiser.build)
        if deployed.is_compiled and has_bfloat16():
            outcome, deployed = self._offer_16_bits(outcome, deployed)
        return self._with_speedup(outcome, deployed)

    def _offer_16_bits(self, outcome: _Outcome, deployed: Deployed) -> tuple[_Outcome, Deployed]:
        """Let the sensitive layers use BF16, if the model then still passes and is faster."""
        assert self._samples and self._judge
        dense = bf16_conversion.convertible_nodes(outcome.graph)
        offered = [name for name in dense if outcome.floats.get(name) == _SENSITIVE]
        if not offered:
            return outcome, deployed
        graph = bf16_conversion.round_weights(outcome.graph, offered, kept={*dense} - {*offered})
        narrower = self._deploy(graph)
        is_faster = (
            "BF16" in narrower.precision and narrower.speed_against(deployed, self._samples[0]) > 1
        )
        if not is_faster or not (verdict := self._judge.verdict(narrower)).passed:
            return outcome, deployed
        floats = outcome.floats | dict.fromkeys(offered, f"{_SENSITIVE}; it may use BF16")
        return replace(outcome, graph=graph, floats=floats, verdict=verdict), narrower

    def _to_bf16(self) -> _Outcome:
        layers = bf16_conversion.convertible_nodes(self._graph)
        floats = self._named(layers)
        free = [name for name in layers if name not in floats]

        def build(chosen: Collection[str]) -> ModelProto:
            return bf16_conversion.round_weights(
                self._graph, chosen, kept={*layers}.difference(chosen)
            )

        def probe(chosen: Collection[str]) -> Probe:
            return Probe(bf16_conversion.emulate(self._graph, chosen), self._threads)

        if self._judge is None:
            return _Outcome(build(free), len(layers), floats)
        return self._with_speedup(*self._search(len(layers), floats, free, probe, build))

    def _search(
        self,
        layers: int,
        floats: dict[str, str],
        free: list[str],
        probe: Build,
        build: Callable[[Collection[str]], ModelProto],
    ) -> tuple[_Outcome, Deployed]:
        """Find the sensitive layers on onnxruntime, and check the result on the real backend."""
        assert self._judge
        latest: list[tuple[ModelProto, Deployed]] = []

        def deploy(chosen: Collection[str]) -> Deployed:
            graph = build(chosen)
            latest[:] = [(graph, self._deploy(graph))]
            return latest[0][1]

        counted = LayerCounter(self._graph).count(self._model.expected_shapes() or {}).layers
        costs = {x.name: 0 if x.variant == "ConvDepthwise" else x.macs for x in counted}
        costs = {name: costs.get(name, 0) for name in free}
        sensitive, verdict = fewest_floats(free, probe, self._judge, deploy, costs)
        [(graph, deployed)] = latest
        floats = floats | dict.fromkeys(sensitive, _SENSITIVE)
        return _Outcome(graph, layers, floats, verdict), deployed

    def _deploy(self, graph: ModelProto) -> Deployed:
        """The graph gets its metadata first, so that the file finds its code in the cache."""
        graph, format = self._with_metadata(graph), self._settings.format
        return Deployed.of_graph(graph, self._model, format, self._backend, self._threads)

    def _with_speedup(self, outcome: _Outcome, deployed: Deployed) -> _Outcome:
        assert self._samples
        return replace(outcome, speedup=deployed.speed_against(self._original, self._samples[0]))

    @functools.cached_property
    def _original(self) -> Deployed:
        return Deployed(self._model, "FP32", self._backend, 1)

    def _with_metadata(self, graph: ModelProto) -> ModelProto:
        helper.set_model_props(graph, self._metadata)
        return graph

    def _to_fp16(self) -> _Outcome:
        layers = fp16_conversion.convertible_nodes(self._graph)
        tensors = fp16_emulation.tensors_of_type(self._graph, TensorProto.FLOAT)
        # All the frames are searched for overflow: a missed one is worse than a flattered check.
        observed = self._observe(tensors, self._samples, False) if self._samples else {}
        unsafe = fp16_conversion.unsafe_nodes(
            self._graph, {n: seen.peak for n, seen in observed.items()}
        )
        floats = {name: why for name, why in unsafe.items() if name in layers} | self._named(layers)
        free, verdict = [name for name in layers if name not in floats], None

        def on_a_device(chosen: Collection[str]) -> Probe:
            fp16_emulation.make_rounding_explicit(
                graph := fp16_conversion.convert(self._graph, chosen)
            )
            return Probe(graph, self._threads)

        if self._judge:
            sensitive, verdict = fewest_floats(free, on_a_device, self._judge)
            floats |= dict.fromkeys(sensitive, _SENSITIVE)
        return _Outcome(
            fp16_conversion.convert(self._graph, {*free} - floats.keys()),
            len(layers),
            floats,
            verdict,
        )

    def _observe(
        self, names: set[str], samples: Samples, histograms: bool, correlated: Collection[str] = ()
    ) -> dict[str, Observer]:
        probe = Probe(self._graph, self._threads, expose=names)
        return observe(
            names, lambda: map(probe, tracked(samples, "Calibrating")), histograms, correlated
        )

    def _named(self, layers: Collection[str]) -> dict[str, str]:
        found: list[str] = []
        for pattern in self._settings.keep_float:
            names = [name for name in layers if name == pattern or fnmatchcase(name, pattern)]
            if not names:
                raise ConfigError(f"keep_float has an {unknown('layer', pattern, layers)}")
            found += names
        return dict.fromkeys(found, "it was named")

    def _warnings(self, outcome: _Outcome) -> Iterable[str]:
        format = self._settings.format
        if self._samples is None:
            risks = "overflow or accuracy" if format == "FP16" else "accuracy"
            yield f"Without sample frames, the {format} model was not checked for {risks}."
        elif len(self._samples) < _ENOUGH_FRAMES:
            yield f"{len(self._samples)} frames make a weak check; around 100 work well."
        if self._judge and self._judge.one_class:
            yield "Only raw outputs were checked, as all the frames show one class. Vary them."
        elif self._judge and self._judge.measure == BY_DISTANCE and self._settings.format == "I8":
            yield "Only raw outputs were checked. With Classify or Detect, the answers would be."
        if outcome.speedup and outcome.speedup < _CLEARLY_SLOWER:
            speedup = f"{outcome.speedup:.2f}x"
            yield f"{format} is slower than FP32 for this model on this CPU: {speedup}."
