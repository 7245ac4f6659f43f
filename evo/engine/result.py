"""What an engine gives back for one frame."""

from dataclasses import dataclass
from typing import Any, TypeVar

from evo._util.tensors import Tensors

T = TypeVar("T")


@dataclass(frozen=True)
class Timing:
    """Where a frame's time went, in measured seconds.

    `queued` is all the waiting before postprocessing, for a thread or for a device. `modelled` is
    not measured: it is a simulated device's prediction, and None on hardware.
    """

    queued: float = 0.0
    preprocess: float = 0.0
    inference: float = 0.0
    postprocess: float = 0.0
    modelled: float | None = None


@dataclass(frozen=True, eq=False)
class Result:
    """One frame's answer. It shares no memory with the engine, so it stays valid while it is kept.

    outputs: the model's tensors by name.
    value: what postprocess made of them, else None.
    device: as spelt in the descriptor, or all of them for a split model; None for a failed frame.
    index: the position within its map call, else None.
    error: None, unless this is a failed frame from `map(..., errors="yield")`.
    backend: what really ran this frame, such as "native" or "onnxruntime", for each of `device`.
    """

    outputs: Tensors
    value: Any
    device: str | None
    simulated: bool
    index: int | None
    timing: Timing
    error: BaseException | None = None
    backend: str | None = None


def create_quickly(kind: type[T], **fields: object) -> T:
    """Create a frozen dataclass from all its fields, in half the time that its `__init__` takes."""
    instance = object.__new__(kind)
    object.__setattr__(instance, "__dict__", fields)
    return instance
