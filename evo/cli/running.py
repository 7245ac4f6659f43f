"""The work of `evo run`: inputs through an engine to the writers."""

import contextlib
import itertools
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from evo.cli import writers
from evo.cli.console import complain, console, progress
from evo.cli.records import Record
from evo.engine import Engine
from evo.errors import ConfigError, FrameError
from evo.frames.files import expand
from evo.text import counted


@dataclass(frozen=True)
class Outputs:
    as_json: bool
    file: Path | None
    tensors: Path | None


def run(arguments: dict[str, Any], inputs: Sequence[str], outputs: Outputs) -> bool:
    """Returns whether every input gave a result."""
    paths, unmatched = _expand(inputs)
    if outputs.file and outputs.file.resolve() in map(Path.resolve, paths):
        raise ConfigError(f"--output {outputs.file} would overwrite an input.")
    with Engine(**arguments) as engine, contextlib.ExitStack() as stack:
        if engine._stages.preprocessor is None:
            raise ConfigError(
                "This model has no known recipe, and a guessed one would give wrong answers "
                "silently. Say how it was trained, with --color, --scale, --mean and --std."
            )
        sinks = _writers(outputs, engine, [*map(str, paths), *inputs], stack)
        started, done, failed = time.perf_counter(), 0, 0
        with progress() as bar:
            task = bar.add_task("Running", total=len(paths) + len(unmatched))
            for record in itertools.chain(unmatched, _records(engine, paths)):
                for sink in sinks:
                    sink.write(record)
                if record.error:
                    complain("error", _named(record))
                done, failed = done + (not record.error), failed + bool(record.error)
                bar.advance(task)
        seconds = time.perf_counter() - started
        stats = engine.stats()
    simulated = any(device.simulated for device in stats.devices.values())
    console.print(f"\n{stats}")
    console.print(
        f"{counted(done, 'frame')} in {seconds:.1f} s, {done / seconds:.1f} a second"
        f"{' on this host, with simulated devices' * simulated}."
    )
    return not failed


def _expand(inputs: Sequence[str]) -> tuple[list[Path], list[Record]]:
    paths, unmatched = [], []
    for pattern in inputs:
        try:
            paths += expand(pattern)
        except FrameError as error:
            unmatched.append(Record(pattern, error=error))
    return paths, unmatched


def _records(engine: Engine, paths: Sequence[Path]) -> Iterator[Record]:
    for path, result in zip(paths, engine.map(paths, errors="yield"), strict=True):
        yield Record(str(path), None if result.error else result, result.error)


def _writers(
    outputs: Outputs, engine: Engine, sources: Sequence[str], stack: contextlib.ExitStack
) -> list[Any]:
    sinks: list[Any] = [writers.Tensors(outputs.tensors)] if outputs.tensors else []
    if outputs.file:
        file = stack.enter_context(outputs.file.open("w", encoding="utf-8"))
        return [*sinks, writers.JsonLines(file)]
    if outputs.as_json:
        return [*sinks, writers.JsonLines(None)]
    devices = [each.name + " (simulated)" * each.simulated for each in engine.plan.devices]
    return [*sinks, writers.Table(sources, devices)]


def _named(record: Record) -> str:
    message = str(record.error)
    return message if record.source in message else f"{record.source}: {message}"
