"""`evo run` in this process: the loop that writes each record, with progress and a summary."""

import contextlib
import time
from collections.abc import Collection
from dataclasses import dataclass

from evo._util.progress import tracked
from evo._util.text import counted, with_simulation
from evo.analysis.measure.trace import tracing
from evo.cli.console import print_input_error, print_status
from evo.cli.inputs import Inputs
from evo.cli.outputs import Outputs
from evo.engine.hosted import HostedEngine
from evo.errors import EvoError

_PREPARED_FILES = 4


@dataclass
class RowCounts:
    """How many rows of a run had a result, and how many an error."""

    succeeded: int = 0
    failed: int = 0

    def __str__(self) -> str:
        return f"{counted(self.succeeded, 'frame')} and {counted(self.failed, 'error')}"

    def add(self, source: str, error: object | None) -> None:
        """Count a row, and print its error if it has one."""
        if error is None:
            self.succeeded += 1
        else:
            self.failed += 1
            print_input_error(source, str(error))


def run_locally(engine: HostedEngine, inputs: Inputs, outputs: Outputs, limit: int | None) -> bool:
    """Run the engine on the inputs, and return whether every input gave a result."""
    with contextlib.ExitStack() as stack:
        outputs.check_no_overwrite(engine.model.path, inputs)
        trace = stack.enter_context(tracing(outputs.trace, engine)) if outputs.trace else None
        writers = outputs.open_writers(engine, inputs, stack)

        def end_source(source: str) -> None:
            for writer in writers:
                writer.end_source(source)

        if engine.spec.backend == "native" and not engine.model.expected_shapes():
            _prepare_first_frames(engine, inputs)
        length_unknown = inputs.videos or inputs.cameras
        total = limit or (None if length_unknown else len(inputs.images) + len(inputs.unmatched))
        counts, started = RowCounts(), time.perf_counter()
        try:
            with contextlib.closing(inputs.run(engine, trace, end_source)) as records:
                for record in tracked(records, "Running", total):
                    for writer in writers:
                        writer.write(record)
                    counts.add(record.source, record.error)
                    if counts.succeeded + counts.failed == limit:
                        break
        finally:  # Ctrl-C is the usual end of a camera's run
            _print_summary(engine, inputs, counts, time.perf_counter() - started)
    return not counts.failed


def _prepare_first_frames(engine: HostedEngine, inputs: Inputs) -> None:
    """Compile for the first few files, which would otherwise run on onnxruntime."""
    for path in [*inputs.images, *inputs.videos.values()][:_PREPARED_FILES]:
        with contextlib.suppress(EvoError):  # which is reported when the file's turn comes
            for frame in Inputs([str(path)], {}).sample(1)[0]:
                engine.prepare(frame)


def _print_summary(engine: HostedEngine, inputs: Inputs, counts: RowCounts, seconds: float) -> None:
    print_status(f"\n{engine.stats()}")
    if inputs.stats:
        print_status(f"\n{inputs.stats}")
    print_totals([engine], counts, seconds)


def print_totals(engines: Collection[HostedEngine], counts: RowCounts, seconds: float) -> None:
    """End a summary with why any frames missed the compiled kernels, and the frames' totals."""
    for engine in engines:
        _explain_uncompiled_frames(engine)
    simulated = any(device.simulated for engine in engines for device in engine.plan.devices)
    rate = f"{counts.succeeded / seconds:.1f} frames a second{with_simulation(simulated)}"
    print_status(f"\n{counts} in {seconds:.1f} s: {rate}.")


def _explain_uncompiled_frames(engine: HostedEngine) -> None:
    cpu = next((device for device in engine.plan.devices if device.name == "CPU"), None)
    if cpu and cpu.notes and engine.stats().devices["CPU"].backends.keys() - {"native"}:
        print_status(f"\n{engine.spec.model}: {' '.join(cpu.notes)}")
