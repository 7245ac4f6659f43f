"""Chooses the CPU's backend for `backend="auto"`, and falls back if the chosen one cannot work.

The choice comes from a short paired timing, and is cached, so outputs repeat from run to run.
"""

import contextlib
import json
import math
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from pathlib import Path

from evo import cache
from evo.backends import isolation, registry
from evo.backends.native import store
from evo.backends.protocols import Runner
from evo.backends.registry import DEFAULT
from evo.backends.selection.auto_timing import Selection, time_backends
from evo.errors import DeviceError
from evo.models.model import Model

COMPILE_FAILED = "Nothing is compiled. "
"""Starts the note of a failure, as against a model or a size that gains nothing."""

_MIN_MACS = 5_000_000  # a smaller model takes under a tenth of a millisecond on any backend
_MAX_MACS = 300_000_000_000
_MACS_PER_WEIGHT = 100  # a guess, for layers that cannot be counted
_may_fall_back = ContextVar("may_fall_back", default=True)


def load_on_cpu(
    model: Model, format: str, backend: str, load: Callable[[str], Runner] | None = None
) -> tuple[Selection, Runner]:
    """Load a model on a backend, or for "auto" on the fastest. `load` loads it on a named one.

    This is the one policy for falling back. If the compiler or auto's choice fails, onnxruntime
    runs the model and a note says why. That is not cached, so the next opening tries again.
    """
    load = load or (lambda name: registry.open_cpu_backend(name).load(model, format))
    try:
        with isolation.one_child():
            selection = (
                select_backend(model, format) if backend == registry.AUTO else Selection(backend)
            )
            return selection, load(selection.backend)
    except DeviceError as error:
        if backend not in (registry.AUTO, "native") or not _may_fall_back.get():
            raise
        return Selection(DEFAULT, (nothing_compiled(error),)), load(DEFAULT)


@contextlib.contextmanager
def without_falling_back() -> Iterator[None]:
    """Have `load_on_cpu` raise instead, for work whose result is cached by its backend."""
    token = _may_fall_back.set(False)
    try:
        yield
    finally:
        _may_fall_back.reset(token)


def nothing_compiled(error: BaseException) -> str:
    """Return the note for a failure after which onnxruntime runs a model."""
    return f"{COMPILE_FAILED}{str(error).rstrip('.') or type(error).__name__}."


def select_backend(model: Model, format: str) -> Selection:
    """Return the fastest CPU backend for a model, timing them unless the choice is cached.

    Raises DeviceError, and caches nothing, if the child that compiles or times them fails.
    """
    if model.expected_shapes() is None:
        return Selection(DEFAULT, (store.UNKNOWN_SIZE,))

    def select() -> Selection:
        return _without_timing(model) or _time(model, format, tries_others=True)

    return _cached(model, format, select)


def select_for_size(model: Model, format: str, is_timed: bool) -> Selection:
    """Do as `select_backend` does for a size that came later, with all the work in a child."""

    def select() -> Selection:
        if untimed := isolation.run_isolated("Counting the model's work", _without_timing, model):
            return untimed
        if not is_timed and store.compile_cached(model, format).share > 0.5:
            return Selection("native")
        return _time(model, format, tries_others=False)

    return _cached(model, format, select)


def is_cached(model: Model, format: str, backend: str) -> bool:
    """Whether a model of a known size would open on "auto" or "native" without compiling."""
    if backend == registry.AUTO:
        if not cache.has("selection", _key_for(model, format)):
            return False
        backend = select_backend(model, format).backend
    return backend != "native" or cache.has("native", store.key_for(model, format))


def _key_for(model: Model, format: str) -> str:
    return cache.key_of(store.key_for(model, format), registry.installed_for("CPU"))


def _cached(model: Model, format: str, select: Callable[[], Selection]) -> Selection:
    def write_selection(folder: Path) -> None:
        (folder / "selection.json").write_text(json.dumps(select()))

    folder = cache.entry("selection", _key_for(model, format), write_selection, model.lease)
    backend, notes, speedup = json.loads((folder / "selection.json").read_bytes())
    return Selection(backend, tuple(notes), speedup)


def _time(model: Model, format: str, tries_others: bool) -> Selection:
    """Compile the model, and time the backends in a child process."""
    compiled, title = store.compile_cached(model, format), f"Timing backends for {model.path.name}"
    return isolation.run_isolated(title, time_backends, model, format, compiled, tries_others)


def _without_timing(model: Model, progress: isolation.Progress | None = None) -> Selection | None:
    reason = _reason_to_skip_timing(model)
    return Selection(DEFAULT, (f"Nothing is compiled, because {reason}.",)) if reason else None


def _reason_to_skip_timing(model: Model) -> str | None:
    """Say why the backends should not be timed on this model, or return None if they should."""
    from evo.graph import graphs, onnx_files
    from evo.graph.layers import LayerCounter

    graph = onnx_files.read(model.path)
    layers = LayerCounter(graph).count(model.expected_shapes() or {}).layers
    macs = sum(layer.macs for layer in layers)
    if not all(layer.counted for layer in layers):  # some exports hide their shapes until folded
        weights = sum(math.prod(tensor.dims) for tensor in graph.graph.initializer)
        macs += _MACS_PER_WEIGHT * weights
    if macs < _MIN_MACS:
        return "the model is too small to gain"
    if macs > _MAX_MACS:
        return "timing so large a model would take minutes; the native backend compiles it"
    if any(node.op_type == "Loop" for node in graphs.nodes(graph.graph)):
        return "its Loop might never end in a trial; the native backend compiles the rest"
    return None
