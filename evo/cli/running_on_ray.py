"""The work of `evo run --ray`: files to a cluster in shards, and its rows to one output."""

import contextlib
import logging
import math
import re
import socket
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from evo._util.progress import tracked
from evo._util.text import counted, with_simulation
from evo.cli.arguments import NO_RECIPE, engine_arguments, source_arguments
from evo.cli.console import remark
from evo.cli.inputs import Inputs
from evo.cli.running import Outputs, report_failure, spare_inputs
from evo.engine.processors import Processors
from evo.errors import ConfigError, DeviceError
from evo.models.lookup import find_model
from evo.output import writers
from evo.output.parquet import parquet_file
from evo.serving.ray_engine import RayEngine

try:
    import pyarrow as pa
    import ray
except ImportError:
    raise ConfigError("--ray needs Ray: install Evo's `ray` extra.") from None

_SHARDS, _LARGEST_SHARD = 64, 512  # of images; a video is one shard


def run_on_ray(
    address: str,
    model: str | None,
    flags: Mapping[str, Any],
    sizes: Mapping[str, Any],
    inputs: Inputs,
    outputs: Outputs,
    limit: int | None,
) -> bool:
    """Returns whether every input gave a result."""
    if (
        inputs.cameras
        or source_arguments(flags)
        or outputs.tensors
        or outputs.annotate
        or outputs.trace
    ):
        raise ConfigError(
            "--ray takes image and video files, and writes only rows: no cameras, source flags, "
            "--tensors, --annotate or --trace."
        )
    arguments = engine_arguments(model, flags)
    found, recipe = find_model(arguments["model"])
    if not Processors(
        found, recipe, arguments["preprocess"], arguments["postprocess"], None
    ).recipe:
        raise ConfigError(NO_RECIPE)
    spare_inputs(outputs, found.path, inputs)
    done, failed, simulated, started = 0, 0, False, time.perf_counter()
    _check_address(address)
    with contextlib.ExitStack() as stack:
        write = _writer(outputs, inputs, stack)
        stack.enter_context(_connected(address))
        _check_room(**sizes)
        dataset = RayEngine.apply(ray.data.from_arrow(_shards(inputs)), **sizes, **arguments)
        tables = (dataset.limit(limit) if limit else dataset).iter_batches(
            batch_size=None, batch_format="pyarrow"
        )
        for table in tracked(tables, "Running"):
            write(table)
            for row in table.select(["source", "simulated", "error"]).to_pylist():
                if row["error"] is not None:
                    report_failure(row["source"], row["error"])
                failed += row["error"] is not None
                done, simulated = done + (row["error"] is None), simulated or bool(row["simulated"])
    seconds = time.perf_counter() - started
    remark(
        f"\n{counted(done, 'frame')} and {counted(failed, 'error')} in {seconds:.1f} s on Ray"
        f"{with_simulation(simulated)}."
    )
    return not failed


def _check_address(address: str) -> None:
    """Ray itself would wait minutes for a cluster that is not running."""
    if address != "auto":
        if not (parts := re.fullmatch(r"\[?([^/]+?)\]?:([0-9]{1,5})", address)):
            raise ConfigError(
                f"--ray takes a running cluster's HOST:PORT, or auto, not {address!r}."
            )
        try:
            socket.create_connection((parts[1], int(parts[2])), timeout=5).close()
        except (OSError, OverflowError) as error:
            raise ConfigError(f"No Ray cluster answers at {address}: {error}.") from None


@contextlib.contextmanager
def _connected(address: str) -> Iterator[None]:
    """Ray prints news of dead workers to standard output, which is for rows alone."""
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
            ours = re.findall(r"^evo\.errors\.\w+: (.*)", str(error), re.MULTILINE)
            raise DeviceError(f"An actor failed: {ours[-1] if ours else error}") from None
        finally:
            ray.shutdown()


def _check_room(actors: int = 1, num_cpus: int = 1, num_gpus: float = 0) -> None:
    """Ray would wait in silence, since the cluster may be about to grow."""
    for kind, each in ("CPU", num_cpus), ("GPU", num_gpus):
        if (has := ray.cluster_resources().get(kind, 0)) < actors * each:
            remark(f"Waiting for the cluster to grow from {has:g} {kind}s to {actors * each:g}.")


def _shards(inputs: Inputs) -> list[pa.Table]:
    """A pattern that matched nothing goes too, and comes back as an error's row."""
    stills = [(str(path), path) for path in inputs.images]
    stills += [(record.source, Path(record.source)) for record in inputs.unmatched]
    size = min(math.ceil(len(stills) / _SHARDS) or 1, _LARGEST_SHARD)
    shards = [[video] for video in inputs.videos.items()]
    shards += [stills[start : start + size] for start in range(0, len(stills), size)]
    try:
        return [
            pa.Table.from_pylist([{"source": name, "path": str(x.absolute())} for name, x in shard])
            for shard in shards
        ]
    except UnicodeError as error:
        raise ConfigError(f"Ray needs file names in UTF-8; rename {error.args[1]!r}.") from None


def _writer(outputs: Outputs, inputs: Inputs, stack: contextlib.ExitStack) -> Callable[[Any], None]:
    if outputs.parquet:
        return stack.enter_context(parquet_file(outputs.parquet))
    sink: writers.JsonLines | writers.Table
    if outputs.file or outputs.as_json:
        file = stack.enter_context(writers.lines_file(outputs.file)) if outputs.file else sys.stdout
        sink = writers.JsonLines(file)
    else:
        sink = writers.Table([*map(str, inputs.images), *(f"{x} #0000" for x in inputs.videos)], [])

    def write(table: pa.Table) -> None:
        for row in table.to_pylist():
            sink.write_fields(row)

    return write
