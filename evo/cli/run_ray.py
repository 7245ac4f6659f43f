"""`evo run --ray`: sends files to a cluster in shards, and gathers its rows in one output."""

import contextlib
import itertools
import logging
import re
import socket
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from evo._util.progress import tracked
from evo._util.requirements import extra_advice
from evo._util.text import redacted, with_simulation
from evo.cli.arguments import source_arguments
from evo.cli.console import print_status
from evo.cli.inputs import Inputs
from evo.cli.options import Flags
from evo.cli.outputs import Outputs
from evo.cli.run_local import RowCounts
from evo.engine.runtime import open_runtime
from evo.engine.spec import EngineSetSpec
from evo.errors import ConfigError, DeviceError
from evo.integrations.ray_engine import RayEngine
from evo.models.resolve import resolve
from evo.output.parquet import open_parquet_file
from evo.tasks.task import Postprocess

try:
    import pyarrow as pa
    import ray
except ImportError:
    raise ConfigError(f"--ray needs Ray: {extra_advice('ray')}.") from None

_IMAGE_SHARDS, _MAX_IMAGES_PER_SHARD = 64, 512  # each video is a shard of its own


def run_on_ray(
    address: str,
    spec: EngineSetSpec,
    flags: Flags,
    resources: Mapping[str, Any],
    inputs: Inputs,
    outputs: Outputs,
    limit: int | None,
) -> bool:
    """Run the model on a Ray cluster. Return whether every input gave a result."""
    writes_files = outputs.tensors or outputs.annotate or outputs.trace
    if inputs.cameras or source_arguments(flags) or writes_files:
        raise ConfigError(
            "--ray takes image and video files, and writes only rows: no cameras, source flags, "
            "--tensors, --annotate or --trace."
        )
    with spec.errors_of(spec.only_name):
        resolved = resolve(spec.only)
        resolved.require_recipe()
    outputs.check_no_overwrite(resolved.model.path, inputs)
    counts, simulated, started = RowCounts(), False, time.perf_counter()
    _check_address(address)
    with contextlib.ExitStack() as stack:
        write = _open_table_writer(outputs, inputs, resolved.postprocess, stack)
        stack.enter_context(_connect(address))
        _warn_if_cluster_too_small(**resources)
        shards = _make_shards(inputs)
        # GPUs need a batch size, up to which Ray joins shards. Without one, a batch is a shard.
        batch_size = max(map(len, shards), default=1) if resources.get("num_gpus") else None
        dataset = RayEngine.apply(
            ray.data.from_arrow(shards),
            spec.only,
            batch_size=batch_size,
            runtime=open_runtime(spec.runtime),
            **resources,
        )
        tables = (dataset.limit(limit) if limit else dataset).iter_batches(
            batch_size=None, batch_format="pyarrow"
        )
        for table in tracked(tables, "Running"):
            write(table)
            for row in table.select(["source", "simulated", "error"]).to_pylist():
                counts.add(row["source"], row["error"])
                simulated = simulated or bool(row["simulated"])
    seconds = time.perf_counter() - started
    print_status(f"\n{counts} in {seconds:.1f} s on Ray{with_simulation(simulated)}.")
    return not counts.failed


def _check_address(address: str) -> None:
    """Raise ConfigError if no cluster answers. Ray itself would wait for minutes."""
    if address != "auto":
        parts = re.fullmatch(r"\[?([^/]+?)\]?:([0-9]{1,5})", address)
        if not parts:
            raise ConfigError(
                f"--ray takes a running cluster's HOST:PORT, or auto, not {address!r}."
            )
        try:
            socket.create_connection((parts[1], int(parts[2])), timeout=5).close()
        except (OSError, OverflowError) as error:
            raise ConfigError(f"No Ray cluster answers at {address}: {error}.") from None


@contextlib.contextmanager
def _connect(address: str) -> Iterator[None]:
    """Connect to the cluster with Ray's logging off, and turn its errors into DeviceError."""
    # Ray prints news of dead workers to standard output, which is for rows alone.
    with contextlib.redirect_stdout(sys.stderr), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "`ray_remote_args` is deprecated")
        ray.init(address=address, logging_level=logging.CRITICAL, log_to_driver=False)
        ray.data.DataContext.get_current().enable_progress_bars = False
        logging.getLogger("ray.data").disabled = True
        logging.getLogger("ray.data").setLevel(logging.CRITICAL)
        try:
            yield
        except ray.exceptions.RayError as error:
            # An actor's own error arrives as the last line of a traceback.
            evo_errors = re.findall(r"^evo\.errors\.\w+: (.*)", str(error), re.MULTILINE)
            raise DeviceError(
                f"An actor failed: {evo_errors[-1] if evo_errors else error}"
            ) from None
        finally:
            ray.shutdown()


def _warn_if_cluster_too_small(actors: int = 1, num_cpus: int = 1, num_gpus: float = 0) -> None:
    """Say if the cluster lacks CPUs or GPUs. Ray would wait in silence for it to grow."""
    for kind, per_actor in ("CPU", num_cpus), ("GPU", num_gpus):
        available, needed = ray.cluster_resources().get(kind, 0), actors * per_actor
        if available < needed:
            print_status(
                f"Waiting for the cluster to grow from {available:g} {kind}s to {needed:g}."
            )


def _make_shards(inputs: Inputs) -> list[pa.Table]:
    """Divide the inputs into tables of `source` and `path`.

    A pattern that matched nothing is included, and comes back as a row with an error. Each video is
    followed by a full shard of images, or else every shard has one row. So when Ray joins shards up
    to the size of the largest, no two videos go to the same task.
    """
    images = [(redacted(str(path)), path) for path in inputs.images]
    images += [(record.source, Path(record.source)) for record in inputs.unmatched]
    size = min(len(images) // max(_IMAGE_SHARDS, len(inputs.videos)) or 1, _MAX_IMAGES_PER_SHARD)
    video_shards = [[video] for video in inputs.videos.items()]
    image_shards = [images[start : start + size] for start in range(0, len(images), size)]
    pairs = itertools.zip_longest(video_shards, image_shards)
    shards = [shard for pair in pairs for shard in pair if shard]
    try:
        return [
            pa.Table.from_pylist(
                [{"source": name, "path": str(path.absolute())} for name, path in shard]
            )
            for shard in shards
        ]
    except UnicodeError as error:
        raise ConfigError(f"Ray needs file names in UTF-8; rename {error.args[1]!r}.") from None


def _open_table_writer(
    outputs: Outputs, inputs: Inputs, postprocess: Postprocess | None, stack: contextlib.ExitStack
) -> Callable[[Any], None]:
    """Open the output, and return a function that writes an Arrow table of rows to it."""
    if outputs.parquet:
        return stack.enter_context(open_parquet_file(outputs.parquet))
    writer = outputs.open_line_writer(inputs, [], postprocess, stack)

    def write(table: pa.Table) -> None:
        for row in table.to_pylist():
            writer.write_fields(row)

    return write
