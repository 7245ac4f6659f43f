"""Decides which of an engine's devices take batches, and tells the user of those that do not."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from evo._util.options import to_give
from evo.backends import registry
from evo.descriptors import split_unit
from evo.engine.plan import DevicePlan, Plan
from evo.engine.spec import EngineSpec
from evo.errors import warn

_NOT_BATCHED = "Frames are not batched, because "
_MAX_IN_FLIGHT = 1024  # that a Pipeline accepts


def plan_batches(device: DevicePlan, spec: EngineSpec) -> DevicePlan:
    """Give a device the run mode's batch, unless no model could be batched there."""
    if spec.run_mode.batch <= 1:
        return device
    if spec.split_at:
        return without_batches(device, "a split model passes on one frame at a time")
    return check_backend(replace(device, batch=spec.run_mode.batch))


def check_backend(device: DevicePlan) -> DevicePlan:
    """Take batches out of a device's plan if its backend cannot run them."""
    if device.batch == 1:
        return device
    if device.backend == registry.REMOTE:
        reason = "a remote device gets one frame in each request, and its server may batch them"
    elif device.backend == "native":
        other = to_give("backend", "onnxruntime")
        reason = f"Evo's own kernels are compiled for one frame; {other} batches"
    elif split_unit(device.name)[0] == "NPU":
        reason = "an NPU needs a fixed shape, and a frame never waits for a batch to fill"
    else:
        return device
    return without_batches(device, reason)


def without_batches(device: DevicePlan, reason: str) -> DevicePlan:
    """Return the plan of a device that takes one frame at a time, with a note that says why."""
    return replace(device, batch=1, notes=(*device.notes, f"{_NOT_BATCHED}{reason.rstrip('.')}."))


def warn_if_unused(spec: EngineSpec, plan: Plan) -> None:
    """Warn if the run mode asks for batches that no device takes, or that cannot fill."""
    asked = spec.run_mode.batch
    if asked <= 1:
        return
    if all(device.batch == 1 for device in plan.devices):
        notes = dict.fromkeys(note for device in plan.devices for note in device.notes)
        reasons = " ".join(note for note in notes if note.startswith(_NOT_BATCHED))
        warn(f"batch({asked}) has no effect. {reasons}")
    elif plan.max_pending < frames_to_fill(plan.devices):
        warn(
            f"With {to_give('max_pending', plan.max_pending)}, one caller cannot keep "
            f"batch({asked}) full. Leave it out, or raise it to {frames_to_fill(plan.devices)}."
        )


def frames_to_fill(devices: Iterable[DevicePlan]) -> int:
    """Return how many frames must be under way for every call to be full.

    A batch is made of frames that are already waiting, so there must be one to spare.
    """
    return sum(
        (device.streams + 1) * device.batch if device.batch > 1 else device.streams
        for device in devices
    )


def frames_to_read_ahead(devices: Sequence[DevicePlan]) -> int:
    """Return a pipeline's `in_flight` for a file: enough to have each stream's next call ready."""
    streams = sum(device.streams for device in devices)
    return min(frames_to_fill(devices) + streams, _MAX_IN_FLIGHT)
