"""Decides whether an exception from an inference library is the frame's fault or the device's.

The libraries use one exception type for both, so the message has to be read.
"""

import errno
import re

import numpy as np

from evo._util import limits
from evo._util.tensors import Tensors
from evo.errors import DeviceError, EvoError, FrameError
from evo.models.model import Model

_OUT_OF_MEMORY = re.compile(
    r"bad[_ ]alloc|(failed to|cannot|could not) allocate|out of memory|not enough memory",
    re.IGNORECASE,
)
_OUT_OF_THREADS = re.compile(r"pthread_create|resource temporarily unavailable", re.IGNORECASE)
# The size of a failed allocation, as onnxruntime and OpenVINO word it.
_REQUESTED_BYTES = re.compile(r"(?:requested buffer of size|Failed to allocate) (\d+)")
# onnxruntime's status codes for its own faults, and each library's words for a stopped call.
_INTERNAL = re.compile(
    r" : (?:ENGINE_ERROR|EP_FAIL|NOT_IMPLEMENTED) : |terminate flag being set|Request was cancel"
)


def is_out_of_memory(error: Exception) -> bool:
    """Return whether an exception reports a failed allocation or memory mapping."""
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM
    return isinstance(error, MemoryError) or bool(_OUT_OF_MEMORY.search(str(error)))


def is_resource_failure(error: Exception) -> bool:
    """Return whether an exception reports that memory or threads ran out."""
    return is_out_of_memory(error) or bool(_OUT_OF_THREADS.search(str(error)))


def device_error(library: str, error: Exception) -> DeviceError:
    """Describe a library's exception as a failure of the device."""
    cause = str(error).strip().rstrip(".") or type(error).__name__
    if is_out_of_memory(error):
        return DeviceError(
            f"{library} ran out of memory: {cause}. "
            "Free some memory, or use fewer streams or a smaller input."
        )
    return DeviceError(f"{library} failed: {cause}")


def classify_cpu_error(library: str, model: Model, feed: Tensors, error: Exception) -> EvoError:
    """Turn an exception from running a model on the CPU into a FrameError or a DeviceError.

    Running out of a resource, or an internal fault, counts against the device. Anything else is
    the frame's fault: the CPU is deterministic, so the frame would fail again, on any device.
    """
    shapes = ", ".join(f"{name} {np.shape(array)}" for name, array in feed.items())
    requested = _requested_bytes(error)
    has_free_dimension = not all(spec.static for spec in model.inputs)
    if has_free_dimension and requested > limits.TENSOR_BYTES:
        # As a device failure, one huge frame would take each device in turn out of service.
        return FrameError(
            f"The model cannot run on {shapes}: {library} could not allocate {requested:,} bytes "
            f"for one tensor, which is past the limit of {limits.TENSOR_BYTES:,}. "
            "Use a smaller input."
        )
    is_internal = isinstance(error, OSError | SystemError) or _INTERNAL.search(str(error))
    if is_internal or is_resource_failure(error):
        return device_error(library, error)
    return FrameError(f"The model cannot run on {shapes}: {error}")


def _requested_bytes(error: Exception) -> int:
    """Return the size of the allocation that failed, or 0 if the message gives none."""
    match = _REQUESTED_BYTES.search(str(error))
    return int(match[1]) if match else 0
