"""`RayEngine`, which runs one engine in each of Ray Data's actors."""

import itertools
import os
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from evo._util import checks
from evo._util.tensors import Array
from evo._util.text import redacted
from evo.backends.selection import hardware
from evo.config.schema import read_config
from evo.descriptors import RunMode
from evo.engine.hosted import HostedEngine
from evo.engine.runtime import Runtime, open_runtime, runtime_spec
from evo.engine.spec import EngineSpec, RuntimeSpec
from evo.errors import ConfigError, EvoError, FrameError
from evo.frames.frame import Frame
from evo.frames.images import has_pages, read_pages
from evo.frames.sources.opening import has_frames, is_camera, open_source
from evo.frames.sources.source import read_next
from evo.models.lookup import is_file_reference
from evo.models.spec import ModelReference
from evo.output.records import Record
from evo.tasks.registry import local_modules

Batch = Mapping[str, Array]

DEFAULTS: dict[str, Any] = {"run_mode": RunMode("throughput"), "simulate": "never"}

_INPUT_COLUMNS = ("image", "bytes", "path")  # where a row's input may be, in order
# A user's columns with these names and dtype kinds fill the nulls of Evo's own.
_MERGED_COLUMNS = {"frame": "iu", "time": "iuf"}
_GPU_BATCH_SIZE = 64  # rows; enough to keep an engine's streams busy
# The variables by which Ray hides other actors' GPUs, and the backends whose drivers obey each.
_GPU_MASKS = {"CUDA_VISIBLE_DEVICES": ("CUDA", "TensorRT"), "ZE_AFFINITY_MASK": ("OpenVINO",)}


class RayEngine:
    """A callable class for Ray Data's `map_batches`, which gives a row for each frame.

    It takes Engine's arguments, or a `config` file and the name of its `engine`, which they
    override. The run mode defaults to throughput, and `simulate` to "never". The thread budget and
    the GPUs are those that Ray gave the actor.
    """

    def __init__(
        self,
        model: ModelReference | EngineSpec | None = None,
        *,
        config: str | os.PathLike[str] | None = None,
        engine: str | None = None,
        **arguments: Any,
    ) -> None:
        spec, runtime = _read_arguments(model, config, engine, **arguments)
        threads = _actor_cpus()
        budget = min(filter(None, (runtime.cpu_threads, threads)), default=0)
        self._open_error: EvoError | None = None
        try:
            if threads:
                _show_only_gpus(_actor_gpus())
            self._engine = HostedEngine(spec, open_runtime(replace(runtime, cpu_threads=budget)))
        except EvoError as error:
            if not threads:
                raise
            # Ray takes an error here for a crash: it prints tracebacks, and restarts the actor.
            self._open_error = error

    def __call__(self, batch: Batch) -> Iterator[Any]:
        """Run the model on a batch, and yield Arrow tables of results.

        Rows have a `path`, and may have the picture itself as `bytes` or as an `image` array.
        """
        from evo.output.arrow import append_column, rows_per_table, to_row, to_table

        if self._open_error:
            raise self._open_error
        if "path" not in batch and "source" not in batch:
            raise ConfigError(
                "Each row needs a `path`, or a `source` that names its picture; give Ray's reader "
                "include_paths=True."
            )
        extra = {name: batch[name] for name in batch if name not in (*_INPUT_COLUMNS, "source")}
        for name, column in extra.items():
            if not isinstance(column, np.ndarray):
                raise ConfigError(f"The column {name!r} must be a numpy array, as Ray's are.")
        merged = {}
        for name, dtype_kinds in _MERGED_COLUMNS.items():
            if name in extra and extra[name].dtype.kind in dtype_kinds:
                merged[name] = extra.pop(name)

        records = self._infer(batch)
        while True:
            positions, rows = [], []
            for position, record in itertools.islice(records, rows_per_table(self._engine)):
                row = to_row(record, self._engine)
                row |= {name: merged[name][position] for name in merged if row[name] is None}
                positions.append(position)
                rows.append(row)
            if not rows:
                return
            table = to_table(rows, self._engine)
            for name, column in extra.items():
                table = append_column(table, name, column[positions])
            yield table

    @classmethod
    def apply(
        cls,
        dataset: Any,
        model: ModelReference | EngineSpec | None = None,
        *,
        actors: int | None = None,
        num_cpus: int = 1,
        num_gpus: float = 0,
        batch_size: int | None = None,
        retries: int = 3,
        config: str | os.PathLike[str] | None = None,
        engine: str | None = None,
        **arguments: Any,
    ) -> Any:
        """Call `dataset.map_batches` with this class, and limit `retries`, as Ray does not.

        There are `actors` of them, or else as many as the cluster has room and work for. Each takes
        `batch_size` rows at a time: by default a whole block, or 64 rows if it has GPUs.
        """
        from ray import cloudpickle
        from ray.data import ActorPoolStrategy

        spec, runtime = _read_arguments(model, config, engine, **arguments)
        for module in local_modules:  # the actors cannot import them, so their code is sent
            cloudpickle.register_pickle_by_value(module)  # type: ignore[no-untyped-call]
        size = None if actors is None else checks.whole_number("actors", actors, least=1)
        num_gpus = checks.number("num_gpus", num_gpus, least=0)
        if batch_size is not None:
            batch_size = checks.whole_number("batch_size", batch_size, least=1)
        elif num_gpus:  # Ray refuses GPUs without a batch size
            batch_size = _GPU_BATCH_SIZE
        return dataset.map_batches(
            cls,
            batch_size=batch_size,
            fn_constructor_kwargs={"model": spec, "runtime": open_runtime(runtime)},
            compute=ActorPoolStrategy(size=size),
            num_cpus=checks.whole_number("num_cpus", num_cpus, least=1),
            num_gpus=num_gpus,
            max_restarts=checks.whole_number("retries", retries),
            max_task_retries=retries,
        )

    def _infer(self, batch: Batch) -> Iterator[tuple[int, Record]]:
        """Yield a record for each frame, with the position in the batch of the row it came from."""
        sources = batch["source" if "source" in batch else "path"]
        submitted = deque[tuple[int, Any]]()

        def inputs() -> Iterator[Any]:
            for position in range(len(sources)):
                for item in _read_row(batch, position):
                    submitted.append((position, item))
                    yield item  # the engine rejects an exception, which so keeps its turn

        for result in self._engine.map(inputs(), errors="yield"):
            position, item = submitted.popleft()
            error = item if isinstance(item, Exception) else result.error
            frame = item if isinstance(item, Frame) else None
            source = str(sources[position])
            if "path" not in batch or not os.path.lexists(str(batch["path"][position])):
                source = redacted(source)
            yield position, Record(source, None if error else result, error, frame)


def _read_row(batch: Batch, position: int) -> Iterator[Any]:
    """Yield a row's inputs for the engine: one image, or a video's frames. Errors are yielded."""
    cells = (batch[name][position] for name in (*_INPUT_COLUMNS, "source") if name in batch)
    cell = next((cell for cell in cells if cell is not None), None)
    if cell is None:
        yield FrameError("The row has no picture and no path.")
    elif isinstance(cell, bytes) and has_pages(cell):
        yield from read_pages(cell, "The encoded image")
    elif not isinstance(cell, str):
        yield cell
    elif is_camera(cell):
        yield FrameError("A URL needs its content in a `bytes` column, as read_binary_files gives.")
    elif not os.path.isfile(cell) or not has_frames(Path(cell)):  # noqa: PTH113  (Path's may raise)
        yield cell
    else:
        try:
            with open_source(cell) as source:
                while read := read_next(source):
                    yield read.content
        except EvoError as error:
            yield error


def _read_arguments(
    model: ModelReference | EngineSpec | None,
    config: str | os.PathLike[str] | None,
    engine: str | None,
    runtime: Runtime | None = None,
    **arguments: Any,
) -> tuple[EngineSpec, RuntimeSpec]:
    """Return the engine and its runtime, with paths made absolute for an actor's working folder."""
    if (model is None) == (config is None):
        raise ConfigError("Give a model or config=, and not both.")
    settings = runtime_spec(runtime)
    if config is not None:
        stated = read_config(Path(config), settings if runtime else None, DEFAULTS).select(engine)
        spec, settings = stated.only, stated.runtime
    else:
        spec = model if isinstance(model, EngineSpec) else EngineSpec(model or "", **DEFAULTS)
    spec = spec.overridden(settings, **arguments)
    if is_file_reference(spec.model):
        spec = replace(spec, model=Path(spec.model).absolute())
    if isinstance(spec.calibration, str | os.PathLike):
        spec = replace(spec, calibration=Path(spec.calibration).absolute())
    return spec, settings


def _actor_cpus() -> int:
    """Return how many CPUs Ray gave this actor, which is at least 1, or 0 outside an actor."""
    ray = sys.modules.get("ray")
    if not (ray and ray.is_initialized() and ray.get_runtime_context().get_actor_id()):
        return 0
    return max(1, int(ray.get_runtime_context().get_assigned_resources().get("CPU", 0)))


def _actor_gpus() -> list[str]:
    """Return Ray's ids for this actor's GPUs. They are numbers, or the UUIDs of NVIDIA's cards."""
    import ray

    return list(map(str, ray.get_runtime_context().get_accelerator_ids().get("GPU", [])))


def _show_only_gpus(ids: list[str]) -> None:
    """Hide from Evo every GPU but those with these ids of Ray's."""
    os.environ.pop(hardware.VISIBLE, None)
    numbers: list[int] = []
    try:
        if ids:
            numbers = _gpu_numbers(ids, hardware.list_hardware("GPU"))
    finally:
        os.environ[hardware.VISIBLE] = ",".join(map(str, numbers))


def _gpu_numbers(ids: list[str], gpus: list[hardware.Hardware]) -> list[int]:
    """Translate Ray's ids into positions in the list of GPUs that this process can see."""
    for variable, backends in _GPU_MASKS.items():
        masked = [number for number, gpu in enumerate(gpus) if gpu.backend.startswith(backends)]
        names = os.environ[variable].split(",") if variable in os.environ else []
        # A driver that obeys lists only the cards that the variable names, and counts them from 0.
        if 0 < len(masked) <= len(names):
            return [number for number, name in zip(masked, names, strict=False) if name in ids]
    return sorted(int(name) for name in ids if name.isdecimal())
