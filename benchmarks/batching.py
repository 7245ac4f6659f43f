"""batch(N) against single frames on the CPU: `python -m benchmarks.batching`. Needs EVO_TEST_DATA.

Each pair maps the same tensors through two engines of one model, which differ only in the run mode.
The last line for a model sets onnxruntime's batches against what `auto` chooses, without batches.
"""

import evo  # first, to turn onnxruntime's telemetry off

# isort: split
from benchmarks.pairs import main, speed_ratio
from benchmarks.work import data
from evo._util.tensors import random_tensor
from evo.backends.registry import is_installed
from evo.engine.engine import engine_core
from evo.scheduling.bindings import Observer

BACKENDS = list(filter(is_installed, ["onnxruntime", "openvino"]))
PAIRS = 9


class BatchSizes(Observer):
    """Counts an engine's frames and calls, to show that its batches did fill."""

    frames = calls = 0

    def call_ended(self, attempt, now):
        self.frames += 1
        self.calls += bool(attempt.units)


def compare(name, frames, batch, backend, single_backend):
    """Print how many times faster `frames` frames are in batches than one at a time."""
    model, sizes = data() / f"models/{name}.onnx", BatchSizes()
    with (
        evo.Engine(model, run_mode=f"throughput:batch({batch})", backend=backend) as batched,
        evo.Engine(model, run_mode="throughput", backend=single_backend) as single,
        engine_core(batched).observed_by(sizes),
    ):
        [spec] = single.inputs
        tensors = [random_tensor(spec, (1, *spec.shape[1:]))] * frames
        against = single.plan.devices[0].backend
        speed_ratio(
            f"{name}: batch({batch}) on {backend}, against single on {against}",
            lambda: list(batched.map(tensors)),
            lambda: list(single.map(tensors)),
            PAIRS,
        )
    print(f"    {sizes.frames / sizes.calls:.1f} frames in an average call")


def compare_backends(name, frames, batch):
    for backend in BACKENDS:
        compare(name, frames, batch, backend, backend)
    compare(name, frames, batch, "onnxruntime", "auto")


def mnist():
    for backend in BACKENDS:
        for batch in 8, 32:
            compare("mnist", 2000, batch, backend, backend)


def rfb320():
    compare_backends("rfb320", 96, 8)


def mobilenetv2():
    compare_backends("mobilenetv2", 48, 8)


if __name__ == "__main__":
    main(mnist, rfb320, mobilenetv2)
