"""NVIDIA's cards, through onnxruntime-gpu."""

import ctypes
import functools
import sys
from typing import Any

import onnxruntime as ort

from evo.backends.hardware import NVIDIA, Hardware
from evo.backends.onnxruntime.provider import Provider

_NAME = "CUDAExecutionProvider"
_STREAMS = 2  # one frame is copied while another computes


def find(kind: str) -> list[Hardware]:
    if _NAME not in ort.get_available_providers():
        return []
    return [
        Hardware(name, "CUDA", NVIDIA, _STREAMS, functools.partial(provider, number))
        for number, name in enumerate(_cards())
    ]


def provider(number: int) -> Provider:
    def select(options: ort.SessionOptions) -> list[Any]:
        # By default, FP32 products would keep only 10 bits of each factor.
        return [(_NAME, {"device_id": number, "use_tf32": 0})]

    if _NAME in ort.get_available_providers():
        ort.preload_dlls()  # finds the CUDA and cuDNN that pip installed
    return Provider(_NAME, select)


def _cards() -> list[str]:
    """From the driver, which numbers them as the provider does, and obeys CUDA_VISIBLE_DEVICES."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return []
    count, card, name = ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(256)
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return []
    names = []
    for number in range(count.value):
        driver.cuDeviceGet(ctypes.byref(card), number)
        driver.cuDeviceGetName(name, len(name), card)
        names.append(name.value.decode(errors="replace"))
    return names
