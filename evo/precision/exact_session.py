"""Runs an in-memory graph on onnxruntime, for calibration and accuracy checks."""

import tempfile
from collections.abc import Iterable
from pathlib import Path

import onnxruntime as ort
from onnx import ModelProto, helper

from evo._util.tensors import Tensors
from evo.backends.onnxruntime.options import Level, cpu_session, run_options, session_options
from evo.errors import FrameError, ModelError
from evo.graph import graphs, onnx_files

_LARGEST_MESSAGE = 2**30  # protobuf's limit is twice this


class ExactSession:
    """A session with exact 8-bit arithmetic, which also returns the inner tensors in `expose`."""

    def __init__(self, model: ModelProto, threads: int, expose: Iterable[str] = ()) -> None:
        outputs = model.graph.output
        count = len(outputs)
        declared = {value.name for value in outputs}
        outputs.extend(map(helper.make_empty_tensor_value_info, sorted({*expose} - declared)))
        self._names = [value.name for value in outputs]
        try:
            self._session = _open_exact(model, threads)
        except Exception as error:  # onnxruntime's errors derive from Exception alone
            raise ModelError(f"onnxruntime cannot load the rewritten model: {error}") from None
        finally:
            del outputs[count:]

    def __call__(self, feed: Tensors) -> Tensors:
        try:
            values = self._session.run(self._names, feed, run_options())
        except Exception as error:
            raise FrameError(f"The model cannot run on one of the frames: {error}") from None
        return dict(zip(self._names, values, strict=True))


def _open_exact(model: ModelProto, threads: int) -> ort.InferenceSession:
    """Open a session whose 8-bit layers cannot saturate."""
    try:
        return _open(model, session_options(threads, Level.ORT_ENABLE_ALL))
    except Exception:  # the exact 8-bit kernels refuse some graphs; without fusion, none is needed
        return _open(model, session_options(threads, Level.ORT_ENABLE_BASIC, exact_8_bit=False))


def _open(model: ModelProto, options: ort.SessionOptions) -> ort.InferenceSession:
    """Open a session from memory, or through a file if the model is too large for protobuf."""
    if graphs.weight_bytes(model) < _LARGEST_MESSAGE:
        return cpu_session(model.SerializeToString(), options)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        path = Path(scratch, "model.onnx")
        onnx_files.save(graphs.copy(model), path)
        return cpu_session(path, options)
