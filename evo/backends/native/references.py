"""Runs graphs on onnxruntime, to check compiled code against."""

import contextlib
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from onnx import ModelProto, helper

from evo._util.tensors import Tensors
from evo.backends.failures import is_resource_failure
from evo.backends.onnxruntime.options import Level, cpu_session, session_options
from evo.compiler.errors import UnsupportedError
from evo.compiler.runtime.program import Probe
from evo.compiler.verification import Reference
from evo.graph import onnx_files


def open_reference(
    model: ModelProto,
    folder: Path,
    level: Level,
    inner: Sequence[str] = (),
    cuts: Sequence[Probe] = (),
) -> Reference:
    """Return a function that gives a graph's outputs and `inner` tensors. This empties `model`.

    It gives the tensors of `cuts` too, but their readers get the values that the feed has for them.
    """
    names = [value.name for value in model.graph.output]
    for name in dict.fromkeys((*inner, *(cut.name for cut in cuts))):
        if name not in names:
            names.append(name)
            model.graph.output.add(name=name)
    given = {cut.name: f"{cut.name}#given" for cut in cuts}
    for cut in cuts:
        kind = helper.np_dtype_to_tensor_dtype(np.dtype(cut.dtype))
        model.graph.input.append(helper.make_tensor_value_info(given[cut.name], kind, cut.shape))
    for node in model.graph.node if cuts else ():
        node.input[:] = [given.get(name, name) for name in node.input]
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        path = Path(scratch, "reference.onnx")
        onnx_files.save(model, path)
        options = session_options(1, level)
        options.enable_mem_reuse = False  # it goes by inferred shapes, and fails on a wrong one
        with as_unsupported():
            session = cpu_session(path, options)

    def run(feed: Tensors) -> Tensors:
        feed = {given.get(name, name): values for name, values in feed.items()}
        with as_unsupported():
            return dict(zip(names, session.run(names, feed), strict=True))

    return run


@contextlib.contextmanager
def as_unsupported() -> Iterator[None]:
    """Turn onnxruntime's errors into UnsupportedError, except for a lack of resources."""
    try:
        yield
    except (OSError, MemoryError):
        raise
    except Exception as error:  # onnxruntime's errors derive from Exception alone
        if is_resource_failure(error):  # it may not happen again, so it must not be cached
            raise
        raise UnsupportedError(f"onnxruntime fails on a region of it: {error}") from None
