"""Converts a float model to FP16, BF16 or I8, and checks the result on sample frames."""

import functools
import math
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path

import numpy as np
from onnx import ModelProto, TensorProto, helper

from evo._util.options import advice, as_given
from evo._util.text import unknown
from evo.backends.host_cpu import has_bfloat16
from evo.backends.onnxruntime.graph_cache import fold_constants
from evo.compiler.runtime import helpers
from evo.errors import ConfigError, ModelError
from evo.graph.by_row import BY_ROW_KEY, UNCHECKED_KEY
from evo.graph.layers import LayerCounter
from evo.graph.passes import bf16_conversion, fp16_conversion, fp16_emulation, row_quantisation
from evo.graph.passes.int8_conversion import Quantiser
from evo.graph.passes.node_names import name_nodes
from evo.models.model import Model
from evo.models.processors import Processors
from evo.precision.accuracy import BY_DISTANCE, AccuracyChecker, CheckResult, Runnable
from evo.precision.backend_model import BackendModel
from evo.precision.exact_session import ExactSession
from evo.precision.progress import announce, tracked
from evo.precision.ranges import Observer, observe
from evo.precision.report import Conversion
from evo.precision.samples import Samples
from evo.precision.search import Build, find_sensitive_layers
from evo.precision.settings import BY_ROW, Settings

_MIN_OPSET = {"I8": 13, "BF16": 13}  # for scales by channel, and for casting bfloat16
_SENSITIVE = "it is sensitive"
_ENOUGH_FRAMES = 20
_TRIAL_FRAMES = 8
_CLEARLY_SLOWER = 0.97  # a speed ratio below this is more than timing noise


@dataclass(frozen=True)
class _Converted:
    """A converted graph, and what is known about it so far."""

    graph: ModelProto
    layers: int  # how many could be converted
    float_layers: dict[str, str]  # those left in FP32, each with the reason
    check: CheckResult | None = None
    speedup: float | None = None


class Converter:
    """Converts one model to the format that its settings name."""

    def __init__(
        self,
        model: Model,
        processors: Processors,
        samples: Samples | None,
        settings: Settings,
        threads: int,
        metadata: Mapping[str, str],
        backend: str,
    ) -> None:
        """Prepare a conversion. `metadata` goes into the result, and `backend` will run it."""
        if model.quantised:
            raise ModelError(f"{model.path} is quantised already; run it as it is, under I8.")
        if fp16_emulation.computes_in_fp16(model.load_graph()):
            raise ModelError(f"{model.path} is in FP16 already; convert its FP32 original.")
        self._model = model
        self._metadata = dict(metadata)
        self._backend = backend
        self._settings = settings
        self._threads = threads
        self._samples = samples
        self._graph = fold_constants(model, _MIN_OPSET.get(settings.format, 0))
        name_nodes(self._graph.graph)
        original = ExactSession(self._graph, threads)
        self._checker = None
        if samples:
            self._checker = AccuracyChecker(original, processors, samples, settings.tolerance)

    def run(self, path: Path) -> tuple[ModelProto, Conversion]:
        """Return the converted graph and its report, which names `path`. No file is written."""
        conversions = {"FP16": self._to_fp16, "BF16": self._to_bf16, "I8": self._to_i8}
        try:
            converted = conversions[self._settings.format]()
        finally:
            helpers.dismiss_idle()  # normally done when an engine closes, and there is none here
        samples, check = self._samples, converted.check
        report = Conversion(
            path=path,
            format=self._settings.format,
            passed=check is None or check.passed,
            failure=check.failure if check else None,
            measure=self._checker.measure if self._checker else None,
            agreement=check.agreement if check else None,
            tolerance=self._settings.tolerance,
            frames=len(samples or ()),
            held_out=len(samples.split()[1]) if samples else 0,
            layers=converted.layers,
            float_layers=converted.float_layers,
            speedup=converted.speedup,
            warnings=tuple(self._warnings(converted)),
        )
        return self._with_metadata(converted.graph), report

    def _to_i8(self) -> _Converted:
        """Calibrate each activation's range, then quantise all but the sensitive layers."""
        if not self._samples or self._settings.method == BY_ROW or self._needs_rows():
            return self._to_i8_by_row()
        quantiser = Quantiser(self._graph)
        float_layers = self._kept_by_user(quantiser.layers)
        layers = list(quantiser.layers)
        self._calibrate(quantiser, self._samples.split()[0])
        for name in layers:
            if name not in quantiser.layers:
                float_layers[name] = "it met NaN or infinity"
        candidates = [name for name in layers if name not in float_layers]
        if not candidates:
            raise ModelError("There is no convolution or matrix product left to quantise.")
        as_compiled = self._original.is_compiled

        def emulate(chosen: Collection[str]) -> ExactSession:
            return ExactSession(quantiser.build(chosen, as_compiled), self._threads)

        converted, loaded = self._search(
            len(layers), float_layers, candidates, emulate, quantiser.build
        )
        if loaded.is_compiled:
            converted, loaded = self._try_rows_for_sensitive_layers(converted, loaded)
        if loaded.is_compiled and has_bfloat16():
            converted, loaded = self._try_bf16_for_sensitive_layers(converted, loaded)
        return self._with_speedup(converted, loaded)

    def _calibrate(self, quantiser: Quantiser, samples: Samples) -> None:
        method, names = self._settings.method, quantiser.activations
        observers = self._observe(names, samples, method != "minmax", quantiser.dense_inputs)
        quantiser.calibrate(observers, method)

    def _needs_rows(self) -> bool:
        """Whether this is a compiled transformer that a quick trial of fixed ranges fails.

        Its outliers then spoil the ranges of many layers. Finding which takes minutes, and would
        gain only a few percent over a range for each row in all of them.
        """
        assert self._samples and self._checker
        shapes = self._model.expected_shapes()
        if not (
            row_quantisation.is_mostly_products(self._graph, shapes) and self._original.is_compiled
        ):
            return False
        quantiser, (calibration, _) = Quantiser(self._graph), self._samples.split()
        kept = self._kept_by_user(quantiser.layers)
        self._calibrate(quantiser, calibration[:: math.ceil(len(calibration) / _TRIAL_FRAMES)])
        graph = quantiser.build(quantiser.layers.keys() - kept, as_compiled=True)
        return not self._checker.check(ExactSession(graph, self._threads)).passed

    def _to_i8_by_row(self) -> _Converted:
        """Give each row its range as the model runs, in all the layers that are not sensitive."""
        layers = row_quantisation.convertible_nodes(self._graph)
        named = (
            self._kept_by_user({*layers, *Quantiser(self._graph).layers})
            if self._settings.keep_float
            else {}
        )
        float_layers = {name: reason for name, reason in named.items() if name in layers}
        candidates = [name for name in layers if name not in float_layers]
        if not candidates:
            raise ModelError("There is no matrix product with constant weights left to quantise.")
        build = functools.partial(row_quantisation.round_weights, self._graph)
        if self._checker is None:
            return _Converted(build(candidates), len(layers), float_layers)
        # One session serves the whole search, as opening one takes longer than trying it.
        graph = row_quantisation.emulate_on_demand(self._graph, candidates)
        session = ExactSession(graph, self._threads)

        def emulate(chosen: Collection[str]) -> Runnable:
            switches = {row_quantisation.switch_of(x): np.array(x in chosen) for x in candidates}
            return lambda feed: session({**feed, **switches})

        return self._with_speedup(
            *self._search(len(layers), float_layers, candidates, emulate, build)
        )

    def _try_rows_for_sensitive_layers(
        self, converted: _Converted, loaded: BackendModel
    ) -> tuple[_Converted, BackendModel]:
        """Give the sensitive layers a range for each row, if the model passes and is faster."""
        assert self._checker
        possible = row_quantisation.convertible_nodes(converted.graph)
        offered = {name for name in possible if converted.float_layers.get(name) == _SENSITIVE}
        if not offered:
            return converted, loaded
        graph = row_quantisation.round_weights(converted.graph, offered)
        left = {name: why for name, why in converted.float_layers.items() if name not in offered}
        return self._better((converted, loaded), replace(converted, graph=graph, float_layers=left))

    def _try_bf16_for_sensitive_layers(
        self, converted: _Converted, loaded: BackendModel
    ) -> tuple[_Converted, BackendModel]:
        """Let the sensitive layers use BF16, if the model then still passes and is faster."""
        dense = bf16_conversion.convertible_nodes(converted.graph)
        offered = [name for name in dense if converted.float_layers.get(name) == _SENSITIVE]
        if not offered:
            return converted, loaded
        graph = bf16_conversion.round_weights(converted.graph, offered, kept={*dense} - {*offered})
        reasons = converted.float_layers | dict.fromkeys(offered, f"{_SENSITIVE}; it may use BF16")
        other = replace(converted, graph=graph, float_layers=reasons)
        return self._better((converted, loaded), other, needs="BF16")

    def _better(
        self, current: tuple[_Converted, BackendModel], other: _Converted, needs: str = "I8"
    ) -> tuple[_Converted, BackendModel]:
        """Return the other conversion if it computes in a format, is faster, and passes."""
        assert self._samples and self._checker
        loaded = self._load(other.graph)
        if needs in loaded.precision and loaded.measure_speedup(current[1], self._samples[0]) > 1:
            check = self._checker.check(loaded)
            if check.passed:
                return replace(other, check=check), loaded
        return current

    def _to_bf16(self) -> _Converted:
        """Round the weights to BF16, except in the sensitive layers."""
        layers = bf16_conversion.convertible_nodes(self._graph)
        float_layers = self._kept_by_user(layers)
        candidates = [name for name in layers if name not in float_layers]

        def build(chosen: Collection[str]) -> ModelProto:
            kept = set(layers) - set(chosen)
            return bf16_conversion.round_weights(self._graph, chosen, kept=kept)

        def emulate(chosen: Collection[str]) -> ExactSession:
            return ExactSession(bf16_conversion.emulate(self._graph, chosen), self._threads)

        if self._checker is None:
            return _Converted(build(candidates), len(layers), float_layers)
        return self._with_speedup(
            *self._search(len(layers), float_layers, candidates, emulate, build)
        )

    def _search(
        self,
        layers: int,
        float_layers: dict[str, str],
        candidates: list[str],
        emulate: Build,
        build: Callable[[Collection[str]], ModelProto],
    ) -> tuple[_Converted, BackendModel]:
        """Find the sensitive layers on onnxruntime, and check the result on the real backend."""
        assert self._checker
        latest: tuple[ModelProto, BackendModel] | None = None

        def load(chosen: Collection[str]) -> BackendModel:
            nonlocal latest
            graph = build(chosen)
            latest = graph, self._load(graph)
            return latest[1]

        costs = self._float_costs(candidates)
        sensitive, check = find_sensitive_layers(candidates, emulate, self._checker, load, costs)
        assert latest
        graph, loaded = latest
        float_layers = float_layers | dict.fromkeys(sensitive, _SENSITIVE)
        return _Converted(graph, layers, float_layers, check), loaded

    def _float_costs(self, names: list[str]) -> dict[str, int]:
        """Return the MACs of each layer, as the cost of keeping it in float. Depthwise is free."""
        layers = LayerCounter(self._graph).count(self._model.expected_shapes() or {}).layers
        macs = {layer.name: layer.macs for layer in layers if layer.variant != "ConvDepthwise"}
        return {name: macs.get(name, 0) for name in names}

    def _load(self, graph: ModelProto) -> BackendModel:
        """Load a converted graph on the backend that will run it."""
        # The metadata goes in first, so that the written file finds its compiled code in the cache.
        graph = self._with_metadata(graph)
        announce("Compiling")
        format = self._settings.format
        return BackendModel.from_graph(graph, self._model, format, self._backend, self._threads)

    def _with_speedup(self, converted: _Converted, loaded: BackendModel) -> _Converted:
        assert self._samples
        speedup = loaded.measure_speedup(self._original, self._samples[0])
        return replace(converted, speedup=speedup)

    @functools.cached_property
    def _original(self) -> BackendModel:
        """The FP32 model on its backend, as the baseline for speed."""
        announce("Compiling the original")
        return BackendModel(self._model, "FP32", self._backend, 1)

    def _with_metadata(self, graph: ModelProto) -> ModelProto:
        metadata = dict(self._metadata)
        if any(map(row_quantisation.is_marked, graph.graph.node)):
            has_fixed = any(node.op_type == "QuantizeLinear" for node in graph.graph.node)
            metadata[BY_ROW_KEY] = "some" if has_fixed else "all"
            metadata |= {} if self._checker else {UNCHECKED_KEY: "true"}
        helper.set_model_props(graph, metadata)
        return graph

    def _to_fp16(self) -> _Converted:
        """Convert to FP16 all the layers that neither overflow nor are sensitive."""
        layers = fp16_conversion.convertible_nodes(self._graph)
        tensors = fp16_emulation.tensors_of_type(self._graph, TensorProto.FLOAT)
        # All the frames are searched for overflow: a missed one is worse than a flattered check.
        observers = self._observe(tensors, self._samples, histograms=False) if self._samples else {}
        peaks = {name: observer.peak for name, observer in observers.items()}
        unsafe = fp16_conversion.unsafe_nodes(self._graph, peaks)
        float_layers = {name: reason for name, reason in unsafe.items() if name in layers}
        float_layers |= self._kept_by_user(layers)
        candidates = [name for name in layers if name not in float_layers]

        def emulate(chosen: Collection[str]) -> ExactSession:
            graph = fp16_conversion.convert(self._graph, chosen)
            fp16_emulation.make_rounding_explicit(graph)
            return ExactSession(graph, self._threads)

        check = None
        if self._checker:
            sensitive, check = find_sensitive_layers(candidates, emulate, self._checker)
            float_layers |= dict.fromkeys(sensitive, _SENSITIVE)
        graph = fp16_conversion.convert(self._graph, set(candidates) - float_layers.keys())
        return _Converted(graph, len(layers), float_layers, check)

    def _observe(
        self, names: set[str], samples: Samples, histograms: bool, correlated: Collection[str] = ()
    ) -> dict[str, Observer]:
        """Run the original on `samples`, and gather statistics of the named tensors."""
        session = ExactSession(self._graph, self._threads, expose=names)
        return observe(
            names, lambda: map(session, tracked(samples, "Calibrating")), histograms, correlated
        )

    def _kept_by_user(self, layers: Collection[str]) -> dict[str, str]:
        """Return the layers that `keep_float` matches, each with its reason for the report."""
        found: list[str] = []
        for pattern in self._settings.keep_float:
            names = [name for name in layers if name == pattern or fnmatchcase(name, pattern)]
            if not names:
                raise ConfigError(
                    f"{as_given('keep_float')} has an {unknown('layer', pattern, layers)}"
                )
            found += names
        return dict.fromkeys(found, "it was named")

    def _warnings(self, converted: _Converted) -> Iterable[str]:
        format = self._settings.format
        if self._samples is None:
            risks = "overflow or accuracy" if format == "FP16" else "accuracy"
            yield f"Without sample frames, the {format} model was not checked for {risks}."
        elif len(self._samples) < _ENOUGH_FRAMES:
            yield f"{len(self._samples)} frames make a weak check; around 100 work well."
        if self._checker and self._checker.has_one_class:
            yield "Only raw outputs were checked, as all the frames show one class. Vary them."
        elif (
            self._checker and self._checker.measure == BY_DISTANCE and self._settings.format == "I8"
        ):
            task = advice("postprocess=", "--task", "postprocess")
            yield f"Only raw outputs were checked. With a task ({task}), the answers would be."
        if converted.speedup and converted.speedup < _CLEARLY_SLOWER:
            speedup = f"{converted.speedup:.2f}x"
            yield f"{format} is slower than FP32 for this model on this CPU: {speedup}."
