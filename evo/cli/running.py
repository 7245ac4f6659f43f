"""The work of `evo run`: records to their writers, with progress and a summary."""

import contextlib
import sys
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from evo._util.progress import tracked
from evo._util.text import counted, labelled, redacted, with_simulation
from evo.analysis.measure.trace import tracing
from evo.cli.arguments import require_recipe
from evo.cli.console import complain, remark
from evo.cli.inputs import Inputs
from evo.engine.engine import Engine, engine_core
from evo.errors import ConfigError
from evo.output import writers
from evo.output.annotate import Annotator
from evo.output.overwrite_guard import spare
from evo.output.records import Record


@dataclass(frozen=True)
class Outputs:
    as_json: bool
    file: Path | None
    tensors: Path | None
    annotate: Path | None
    trace: Path | None
    spared: Sequence[Path]  # files other than the inputs that must not be overwritten

    @property
    def parquet(self) -> Path | None:
        return self.file if self.file and self.file.suffix.lower() == ".parquet" else None


@dataclass
class _Tally:
    done: int = 0
    failed: int = 0


def run(engine: Engine, inputs: Inputs, outputs: Outputs, limit: int | None) -> bool:
    """Returns whether every input gave a result."""
    with engine, contextlib.ExitStack() as stack:
        require_recipe(engine)
        spare_inputs(outputs, engine_core(engine).model.path, inputs)
        trace = stack.enter_context(tracing(outputs.trace, engine)) if outputs.trace else None
        sinks = _writers(outputs, engine, inputs, stack)
        endless = inputs.videos or inputs.cameras
        total = limit or (None if endless else len(inputs.images) + len(inputs.unmatched))
        tally, started = _Tally(), time.perf_counter()
        try:
            with contextlib.closing(inputs.records(engine, trace)) as records:
                _write_all(tracked(records, "Running", total), sinks, tally, limit)
        finally:  # Ctrl-C is the usual end of a camera's run
            _summarise(engine, inputs, tally, time.perf_counter() - started)
    return not tally.failed


def spare_inputs(outputs: Outputs, model: Path, inputs: Inputs) -> None:
    files = *inputs.images, *inputs.videos.values(), model, *outputs.spared
    spare({"--output": outputs.file, "--trace": outputs.trace}, files)


def _write_all(
    records: Iterable[Record],
    sinks: Sequence[writers.Writer],
    tally: _Tally,
    limit: int | None,
) -> None:
    for record in records:
        for sink in sinks:
            sink.write(record)
        if record.error:
            report_failure(record.source, str(record.error))
        tally.done += not record.error
        tally.failed += bool(record.error)
        if tally.done + tally.failed == limit:
            return


def report_failure(source: str, message: str) -> None:
    complain("error", message if redacted(source) in message else f"{source}: {message}")


def _writers(
    outputs: Outputs, engine: Engine, inputs: Inputs, stack: contextlib.ExitStack
) -> list[writers.Writer]:
    files = [*inputs.images, *inputs.videos.values(), *outputs.spared]
    moving = [*inputs.videos, *inputs.cameras]
    sinks: list[writers.Writer] = [writers.Tensors(outputs.tensors)] if outputs.tensors else []
    if outputs.annotate:
        if engine_core(engine).processors.postprocess is None:
            raise ConfigError("--annotate has nothing to draw; add --detect or --classify.")
        annotator = Annotator(outputs.annotate, files, len(inputs.images), len(moving))
        sinks.append(stack.enter_context(annotator))
    if outputs.parquet:
        from evo.output.parquet import RecordBatches, parquet_file

        batches = RecordBatches(stack.enter_context(parquet_file(outputs.parquet)), engine)
        return [*sinks, stack.enter_context(contextlib.closing(batches))]
    if outputs.file:
        file = stack.enter_context(writers.lines_file(outputs.file))
        return [*sinks, writers.JsonLines(file)]
    if outputs.as_json:
        return [*sinks, writers.JsonLines(sys.stdout)]
    sources = [*map(str, inputs.images), *(f"{name} #0000" for name in moving)]
    devices = [labelled(each.name, each.simulated) for each in engine.plan.devices]
    return [*sinks, writers.Table(sources, devices)]


def _summarise(engine: Engine, inputs: Inputs, tally: _Tally, seconds: float) -> None:
    remark(f"\n{engine.stats()}")
    if inputs.stats:
        remark(f"\n{inputs.stats}")
    simulated = any(device.simulated for device in engine.plan.devices)
    remark(
        f"\n{counted(tally.done, 'frame')} and {counted(tally.failed, 'error')} in {seconds:.1f} s:"
        f" {tally.done / seconds:.1f} frames a second{with_simulation(simulated)}."
    )
