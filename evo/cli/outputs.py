"""The outputs that `evo run` was asked for, and the opening of their writers."""

import contextlib
import itertools
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from evo._util.text import labelled
from evo.cameras.camera import Camera
from evo.cli.inputs import Inputs
from evo.engine.hosted import HostedEngine
from evo.errors import ConfigError
from evo.output.annotate import AnnotationWriter
from evo.output.lines import JsonLinesWriter, TableWriter, open_lines_file
from evo.output.overwrite_guard import check_no_overwrite
from evo.output.spreadsheet import CsvWriter, open_csv_file
from evo.output.tensors import TensorWriter
from evo.output.writer import Writer
from evo.tasks.task import Postprocess, as_task


@dataclass(frozen=True)
class Outputs:
    """The values of --json, --output, --tensors, --annotate, --trace and --events."""

    as_json: bool
    file: Path | None
    tensors: Path | None
    annotate: Path | None
    trace: Path | None
    protected: Sequence[Path]  # files other than the inputs that must not be overwritten
    events: Path | None = None

    @property
    def parquet(self) -> Path | None:
        """The --output file, if it is a Parquet file."""
        return self.file if self.file and self.file.suffix.lower() == ".parquet" else None

    def check_no_overwrite(self, model: Path, inputs: Inputs) -> None:
        """Raise ConfigError if --output, --trace or --events names a file that the run reads."""
        files = itertools.chain(inputs.images, inputs.videos.values(), [model], self.protected)
        check_no_overwrite(
            {"--output": self.file, "--trace": self.trace, "--events": self.events}, files
        )

    def open_writers(
        self,
        engine: HostedEngine,
        inputs: Inputs,
        stack: contextlib.ExitStack,
        cameras: Sequence[Camera] = (),
    ) -> list[Writer]:
        """Open a writer for each output, to be closed by `stack`.

        Cameras may have other engines than `engine`, and their records bring their own tasks.
        """
        marks_skipped = any(camera.settings.motion for camera in cameras)
        postprocess = engine.processors.postprocess
        task = as_task(postprocess)
        writers: list[Writer] = []
        if self.tensors:
            writers.append(TensorWriter(self.tensors))
        if self.annotate:
            if postprocess is None:
                raise ConfigError(
                    "--annotate has nothing to draw; add --task NAME or --detect DECODER."
                )
            files = [*inputs.images, *inputs.videos.values(), *self.protected]
            videos = len(inputs.videos) + len(inputs.cameras)
            annotations = AnnotationWriter(self.annotate, files, len(inputs.images), videos, task)
            writers.append(stack.enter_context(annotations))
        # Rows come last, so that a frame's files are written by the time that its row appears.
        if self.parquet:
            from evo.output.arrow import merged_column_types
            from evo.output.parquet import ParquetRecordWriter, open_parquet_file

            producers = [(camera.engine, camera.task) for camera in cameras] or [(engine, task)]
            types = merged_column_types(producers, marks_skipped)
            write_table = stack.enter_context(open_parquet_file(self.parquet))
            rows = ParquetRecordWriter(write_table, engine, types)
            stack.callback(rows.flush)
            writers.append(rows)
        else:
            engines = [camera.engine for camera in cameras] or [engine]
            devices = [
                labelled(device.name, device.simulated)
                for used in engines
                for device in used.plan.devices
            ]
            writers.append(
                self.open_line_writer(inputs, devices, postprocess, stack, marks_skipped)
            )
        return writers

    def open_line_writer(
        self,
        inputs: Inputs,
        devices: Sequence[str],
        postprocess: Postprocess | None,
        stack: contextlib.ExitStack,
        marks_skipped: bool = False,
    ) -> CsvWriter | JsonLinesWriter | TableWriter:
        """Open the writer of CSV, of JSON Lines or, by default, of the table."""
        if self.file and self.file.suffix.lower() == ".csv":
            return stack.enter_context(open_csv_file(self.file, postprocess, marks_skipped))
        task = as_task(postprocess)
        if self.file:
            return JsonLinesWriter(stack.enter_context(open_lines_file(self.file)), task)
        if self.as_json:
            return JsonLinesWriter(sys.stdout, task)
        videos = [f"{name} #0000" for name in (*inputs.videos, *inputs.cameras)]
        return TableWriter([*map(str, inputs.images), *videos], devices, task)
