"""One engine in each of Ray Data's actors."""

import itertools
import os
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort

from evo._util import checks
from evo._util.tensors import Array
from evo.backends.hardware import VISIBLE
from evo.config import engine_in
from evo.engine.engine import Engine
from evo.engine.runtime import Runtime, chosen_runtime, runtime_core
from evo.errors import ConfigError, EvoError, FrameError
from evo.frames.frame import Frame
from evo.frames.sources.opening import is_camera, is_video, open_source
from evo.models.lookup import ModelReference, is_file_reference
from evo.output.records import Record

Batch = Mapping[str, Array]

_PICTURES = ("image", "bytes", "path")  # the columns that may hold a row's input, in order
_MERGED = {"frame": "iu", "time": "iuf"}  # these kinds of number fill in Evo's own columns


class RayEngine:
    """A callable class for Ray Data's `map_batches`, which gives a row for each frame.

    It takes Engine's arguments, or a `config` file and the name of its `engine`, which they
    override. The run mode defaults to throughput, and `simulate` to "never". The thread budget and
    the GPUs are those that Ray gave the actor.
    """

    def __init__(
        self,
        model: ModelReference | None = None,
        *,
        config: str | os.PathLike[str] | None = None,
        engine: str | None = None,
        **arguments: Any,
    ) -> None:
        arguments = _arguments(model, config, engine, arguments)
        runtime, threads = chosen_runtime(arguments.get("runtime")), _follow_ray()
        self._failure: EvoError | None = None
        budget = min(filter(None, (runtime_core(runtime).stated_threads, threads)), default=0)
        arguments["runtime"] = Runtime(budget, runtime_core(runtime).profiles)
        try:
            self._engine = Engine(**arguments)
        except EvoError as error:
            if not threads:
                raise
            # Ray takes an error here for a crash: it prints tracebacks, and restarts the actor.
            self._failure = error

    def __call__(self, batch: Batch) -> Iterator[Any]:
        """Rows have a `path`, and may have the picture itself as `bytes` or as an `image` array."""
        from evo.output.tables import row_of, rows_to_a_table, table_of, with_column

        if self._failure:
            raise self._failure
        if "path" not in batch and "source" not in batch:
            raise ConfigError(
                "Each row needs a `path`, or a `source` that names its picture; give Ray's reader "
                "include_paths=True."
            )
        own = {name: x for name, x in batch.items() if name not in (*_PICTURES, "source")}
        if odd := [name for name, x in own.items() if not isinstance(x, np.ndarray)]:
            raise ConfigError(f"The column {odd[0]!r} must be a numpy array, as Ray's are.")
        numbers = [n for n, kinds in _MERGED.items() if n in own and own[n].dtype.kind in kinds]

        def rows() -> Iterator[tuple[int, dict[str, Any]]]:
            for place, record in self._records(batch):
                row = row_of(record, self._engine)
                yield place, row | {n: own[n][place] for n in numbers if row[n] is None}

        made = rows()
        while some := list(itertools.islice(made, rows_to_a_table(self._engine))):
            table = table_of([row for _, row in some], self._engine)
            for name in (name for name in own if name not in numbers):
                table = with_column(table, name, own[name][[place for place, _ in some]])
            yield table

    @classmethod
    def apply(
        cls,
        dataset: Any,
        model: ModelReference | None = None,
        *,
        actors: int | None = None,
        num_cpus: int = 1,
        num_gpus: float = 0,
        retries: int = 3,
        config: str | os.PathLike[str] | None = None,
        engine: str | None = None,
        **arguments: Any,
    ) -> Any:
        """`dataset.map_batches` with this class, and with finite `retries`, which Ray's are not.

        There are `actors` of them, or else as many as the cluster has room and work for.
        """
        from ray.data import ActorPoolStrategy

        size = None if actors is None else checks.whole("actors", actors, least=1)
        return dataset.map_batches(
            cls,
            fn_constructor_kwargs=_arguments(model, config, engine, arguments),
            compute=ActorPoolStrategy(size=size),
            num_cpus=checks.whole("num_cpus", num_cpus, least=1),
            num_gpus=checks.number("num_gpus", num_gpus, least=0),
            max_restarts=checks.whole("retries", retries),
            max_task_retries=retries,
        )

    def _records(self, batch: Batch) -> Iterator[tuple[int, Record]]:
        sources = batch["source" if "source" in batch else "path"]
        sent = deque[tuple[int, Any]]()

        def inputs() -> Iterator[Any]:
            for row in range(len(sources)):
                for x in _inputs(batch, row):
                    sent.append((row, x))
                    yield x  # an error is no input either, so it keeps its place and fails

        for result in self._engine.map(inputs(), errors="yield"):
            row, x = sent.popleft()
            error = x if isinstance(x, Exception) else result.error
            frame = x if isinstance(x, Frame) else None
            yield row, Record(str(sources[row]), None if error else result, error, frame)


def _inputs(batch: Batch, row: int) -> Iterator[Any]:
    given = (batch[name][row] for name in (*_PICTURES, "source") if name in batch)
    if (x := next((each for each in given if each is not None), None)) is None:
        yield FrameError("The row has no picture and no path.")
    elif not isinstance(x, str):
        yield x
    elif is_camera(x):
        yield FrameError("A URL needs its content in a `bytes` column, as read_binary_files gives.")
    elif not os.path.isfile(x) or not is_video(Path(x)):  # noqa: PTH113  (Path's may raise)
        yield x
    else:
        try:
            with open_source(x) as source:
                yield from (arrival.content for arrival in iter(source._take, None))
        except EvoError as error:
            yield error


def _arguments(
    model: ModelReference | None,
    config: str | os.PathLike[str] | None,
    engine: str | None,
    given: Mapping[str, Any],
) -> dict[str, Any]:
    """Engine's, with paths that hold in an actor's working folder too."""
    if (model is None) == (config is None):
        raise ConfigError("Give a model or config=, and not both.")
    stated = {"model": model} if config is None else engine_in(Path(config), engine)
    arguments: dict[str, Any] = {"run_mode": "throughput", "simulate": "never", **stated, **given}
    if is_file_reference(arguments["model"]):
        arguments["model"] = Path(arguments["model"]).absolute()
    if isinstance(arguments.get("calibration"), str | os.PathLike):
        arguments["calibration"] = Path(arguments["calibration"]).absolute()
    return arguments


def _follow_ray() -> int:
    """In an actor, hide the GPUs that are not its own, and return its CPUs. Elsewhere, 0."""
    ray = sys.modules.get("ray")
    if not (ray and ray.is_initialized() and ray.get_runtime_context().get_actor_id()):
        return 0
    context = ray.get_runtime_context()
    cards = context.get_accelerator_ids().get("GPU", [])
    if "CUDAExecutionProvider" in ort.get_available_providers():
        cards = range(len(cards))  # Ray has hidden the others from CUDA, which counts from 0
    os.environ[VISIBLE] = ",".join(map(str, cards))
    return max(1, int(context.get_assigned_resources().get("CPU", 0)))
