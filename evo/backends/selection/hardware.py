"""Finds and numbers the real accelerators that the installed backends list."""

import functools
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from evo._util.stdout import diverting_stdout
from evo.backends import registry
from evo.backends.protocols import Backend
from evo.backends.selection import cards
from evo.errors import ConfigError, DeviceError

VISIBLE = "EVO_VISIBLE_GPUS"
NVIDIA, INTEL, APPLE = cards.NVIDIA, cards.INTEL, cards.APPLE
UNKNOWN_VENDOR = 0
_ONLY_VENDOR = {"tensorrt": NVIDIA, "cuda": NVIDIA, "openvino": INTEL}
_NVIDIA_DRIVER = "NVIDIA's driver, until `nvidia-smi` lists the card"
_DRIVERS = {
    "tensorrt": _NVIDIA_DRIVER,
    "cuda": _NVIDIA_DRIVER,
    "openvino": "Intel's driver (for a GPU on Linux, intel-opencl-icd and the group `render`)",
    "webgpu": "the card's driver (on Linux, libvulkan1 and mesa-vulkan-drivers or NVIDIA's own)",
}
T = TypeVar("T")


@dataclass(frozen=True)
class Hardware:
    """One real GPU or NPU, and how to open its backend."""

    name: str
    backend: str  # its name as users see it
    vendor: int  # PCI vendor number
    streams: int  # the frames that it can run at once
    open: Callable[[], Backend]  # called when the device is first used

    def __str__(self) -> str:
        return f"{self.name}, through {self.backend}"

    def start(self) -> Backend:
        """Open the backend. Raises DeviceError if its library fails."""
        try:
            with diverting_stdout():
                return self.open()
        except Exception as error:  # a native library that does not load raises anything
            raise DeviceError(f"{self}, cannot start: {_describe(error)}.") from error


class _Listing(NamedTuple):
    devices: list[Hardware]
    failures: dict[str, str]
    faults: tuple[tuple[str, str], ...] = ()  # a backend, and why it cannot run a present card


def list_hardware(kind: str) -> list[Hardware]:
    """List the visible devices of a kind, such as "GPU". Entry N is the device `GPU.N`."""
    numbers = _visible_numbers(kind)
    if numbers is None:
        return _discover(kind).devices
    found = _discover(kind).devices if numbers else []
    return [found[number] for number in numbers if number < len(found)]


def broken_backends(kind: str) -> dict[str, str]:
    """Return the installed backends that could not list a kind of device, each with the reason."""
    return {} if _visible_numbers(kind) == [] else _discover(kind).failures


def unusable_cards(kind: str, number: int = 0) -> dict[str, str]:
    """Return the installed backends that cannot run a card that is present, each with the reason.

    There are none if the environment would hide the device with this number anyway.
    """
    numbers = _visible_numbers(kind)
    return {} if numbers is not None and number >= len(numbers) else dict(_discover(kind).faults)


def driver_advice(backend: str) -> str:
    """Say which driver a backend needs."""
    return f"Install or update {_DRIVERS.get(backend.lower(), 'its driver')}"


def ask_in_child(question: Callable[[], T]) -> T:
    """Call a module's function in a child process, and return its result.

    Asking a driver for its cards initialises it, and CUDA then fails in every process that is
    forked from this one. A driver that crashes takes only the child with it.
    """
    from evo.backends.isolation import ChildNotStartedError, run_isolated

    try:
        answer: T | DeviceError = run_isolated("Listing devices", _answer, question)
    except ChildNotStartedError:
        return question()
    if isinstance(answer, DeviceError):
        raise answer
    return answer


def _answer(question: Callable[[], T], progress: object) -> T | DeviceError:
    try:
        return question()
    except Exception as error:  # a library's own exception may not survive pickling
        return DeviceError(_describe(error))


def _visible_numbers(kind: str) -> list[int] | None:
    """Return the numbers of the devices that the environment shows, or None for all."""
    visible = os.environ.get(VISIBLE) if kind == "GPU" else None
    if visible is None:
        return None
    if not re.fullmatch(r"([0-9]{1,4}(,[0-9]{1,4})*)?", visible):
        raise ConfigError(f"{VISIBLE} must be empty or numbers, as in 0,2, not {visible!r:.60}.")
    return list(dict.fromkeys(int(number) for number in visible.split(",") if number))


@functools.cache
def _discover(kind: str) -> _Listing:
    """Ask each installed backend for its devices of a kind.

    Several backends may reach one card, so a vendor's cards go to the first that lists any.
    """
    found: list[Hardware] = []
    failures, driver_failures = {}, set()
    backends = registry.installed_for(kind)
    for backend in backends:
        claimed_vendors = {device.vendor for device in found}
        try:
            with diverting_stdout():
                listed = registry.module_of(backend).find(kind)
        except Exception as error:  # a native library that does not load raises anything
            advice = "Repair or uninstall it"
            if isinstance(error, DeviceError):  # it got as far as a driver, so there is a card
                driver_failures.add(backend)
                advice = f"{driver_advice(backend)}, or uninstall the backend"
            failures[backend] = (
                f"The {backend} backend is installed, but cannot look for a {kind}: "
                f"{_describe(error)}. {advice}."
            )
        else:
            found += [device for device in listed if device.vendor not in claimed_vendors]
    served = {device.vendor for device in found}
    if kind != "GPU" or UNKNOWN_VENDOR in served:
        return _Listing(found, failures)
    unserved, faults = cards.present_vendors() - served, {}
    for backend in backends:
        vendor = _ONLY_VENDOR.get(backend)
        has_card = vendor in unserved if vendor else bool(unserved)
        if backend in failures:
            if has_card or (backend in driver_failures and vendor not in served):
                faults[backend] = failures[backend]
        elif vendor and has_card and _is_in_build(backend):
            faults[backend] = (
                f"This machine has an {cards.MAKERS[vendor]} GPU, but the {backend} backend "
                f"cannot reach it. {driver_advice(backend)}."
            )
    return _Listing(found, failures, tuple(faults.items()))


def _is_in_build(backend: str) -> bool:
    """Return False for CUDA if onnxruntime lacks it. The registry cannot tell the builds apart."""
    import onnxruntime as ort

    return backend != "cuda" or "CUDAExecutionProvider" in ort.get_available_providers()


def _describe(error: Exception) -> str:
    return " ".join(str(error).split()).rstrip(".") or type(error).__name__
