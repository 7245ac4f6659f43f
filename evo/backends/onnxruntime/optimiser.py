"""Has onnxruntime optimise a graph and save it, and checks that the result loads."""

import tempfile
from pathlib import Path

from onnx import ModelProto

from evo.backends.onnxruntime.options import Level, cpu_session, session_options
from evo.errors import ModelError
from evo.graph import graphs, onnx_files

_PROBE_BYTES = 2**16


def optimise(graph: ModelProto, path: Path, level: Level) -> None:
    """Write the optimised graph to `path`, in an empty folder. This empties `graph`.

    Raises OSError if the disk is at fault, and any other exception if the graph is.
    """
    options = session_options(1, level)
    options.optimized_model_filepath = str(path)
    prefix = "session.optimized_model_external_initializers"
    options.add_session_config_entry(f"{prefix}_file_name", "weights")
    options.add_session_config_entry(
        f"{prefix}_min_size_in_bytes", str(onnx_files.EXTERNAL_MIN_BYTES)
    )
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        source = Path(scratch, "source.onnx")
        onnx_files.save(graph, source)
        try:
            cpu_session(source, options)
            _repair(path)
            check_loads(path)
        except Exception:
            _check_disk_space(path.parent)
            raise


def check_loads(path: Path) -> None:
    """Raise onnxruntime's error unless it can load the model as it is."""
    options = session_options(1, Level.ORT_DISABLE_ALL)
    options.add_session_config_entry("session.disable_prepacking", "1")  # the slow part
    cpu_session(path, options)


def _repair(path: Path) -> None:
    """Mend a model that onnxruntime has saved, or raise ModelError if it cannot be trusted."""
    saved = onnx_files.read(path)
    # It may write an inner body's nodes as they were before optimisation, and its constants as
    # they are afterwards. Such a file need not even fail to load.
    if graphs.has_nested_bodies(saved.graph):
        raise ModelError("onnxruntime cannot save an If, Loop or Scan inside another")
    if onnx_files.load_shapes(saved, path.parent):  # it cannot read them from where it put them
        path.write_bytes(saved.SerializeToString())


def _check_disk_space(folder: Path) -> None:
    """Raise OSError if a file here cannot grow. onnxruntime does not say why a write failed."""
    for path in filter(Path.is_file, folder.iterdir()):
        with path.open("ab") as file:
            file.write(bytes(_PROBE_BYTES))
