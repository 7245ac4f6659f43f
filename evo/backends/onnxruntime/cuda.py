"""The backend for NVIDIA's cards, through onnxruntime-gpu."""

import ctypes
import functools
import sys
from typing import Any

import onnxruntime as ort

from evo.backends.onnxruntime.provider import Provider
from evo.backends.selection.hardware import NVIDIA, Hardware, ask_in_child
from evo.errors import DeviceError

_PROVIDER = "CUDAExecutionProvider"
_STREAMS = 2  # one frame is copied while another computes
_ADVICE = "Install CUDA and cuDNN with `pip install 'onnxruntime-gpu[cuda,cudnn]'`."
_STUB_LIBRARY, _NO_DEVICE = 34, 100  # the driver's error codes that mean that there is no card


def find(kind: str) -> list[Hardware]:
    """List the CUDA cards, if onnxruntime has the CUDA provider."""
    if _PROVIDER not in ort.get_available_providers():
        return []
    return [
        Hardware(name, "CUDA", NVIDIA, _STREAMS, functools.partial(open_provider, number))
        for number, name in enumerate(ask_in_child(card_names))
    ]


def open_provider(number: int) -> Provider:
    """Return the backend for the card with this CUDA device number."""

    def configure(options: ort.SessionOptions, format: str) -> list[Any]:
        settings = {
            "device_id": number,
            # TF32 keeps only 10 bits of each factor. But forbidding it also keeps FP16
            # convolutions off the tensor cores, so FP16, which is no more precise, allows it.
            "use_tf32": int(format == "FP16"),
            # The choice is made again whenever a convolution's input changes shape.
            "cudnn_conv_algo_search": "HEURISTIC",
        }
        return [(_PROVIDER, settings)]

    if _PROVIDER in ort.get_available_providers():
        ort.preload_dlls()  # finds the CUDA and cuDNN that pip installed
    return Provider(_PROVIDER, configure, has_8_bit=False, if_not_loaded=_ADVICE)


def card_names() -> list[str]:
    """Ask the driver for its cards, which it numbers as the provider does.

    Both obey CUDA_VISIBLE_DEVICES. This initialises CUDA, so call it through `ask_in_child`.
    """
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return []
    count, card, name = ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(256)
    status = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    if status in (_STUB_LIBRARY, _NO_DEVICE):
        return []
    if status:
        raise DeviceError(f"NVIDIA's driver gave CUDA error {status}; see what `nvidia-smi` says")
    names = []
    for number in range(count.value):
        driver.cuDeviceGet(ctypes.byref(card), number)
        driver.cuDeviceGetName(name, len(name), card)
        names.append(name.value.decode(errors="replace"))
    return names
