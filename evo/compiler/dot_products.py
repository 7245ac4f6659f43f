"""The instructions that multiply the values in each 32-bit lane, and add them to its sum."""

from typing import Any, NamedTuple

import numpy as np

from evo.compiler.encodings import BFLOAT16

_U8, _I8, _I16, _F32 = map(np.dtype, (np.uint8, np.int8, np.int16, np.float32))


class DotProduct(NamedTuple):
    """`name` is a key of `kernels.dot_instructions.INSTRUCTIONS`."""

    name: str
    inputs: np.dtype[Any]
    weights: np.dtype[Any]
    speed: float  # against float multiply-adds, in a whole layer
    temporaries: int = 0  # vector registers
    max_weight: int = 128  # in magnitude
    min_lanes: int = 4  # since no narrow instruction has fewer than 128 bits

    @property
    def arithmetic(self) -> str:
        """The name of its format: FP32, BF16 or I8."""
        return {_F32: "FP32", BFLOAT16: "BF16"}.get(self.weights, "I8")

    @property
    def per_lane(self) -> int:
        return 4 // self.inputs.itemsize


FMA = DotProduct("fma", _F32, _F32, 1, min_lanes=1)
VNNI = DotProduct("vnni", _U8, _I8, 3.6)
SDOT = DotProduct("sdot", _I8, _I8, 3.6)
# Without VNNI, x86 adds pairs of 8-bit products in 16 bits, which holds 2 * 255 * 64 and no more.
BYTE_PAIRS = DotProduct("byte_pairs", _U8, _I8, 1.7, temporaries=2, max_weight=64)
WORD_PAIRS = DotProduct("word_pairs", _I16, _I16, 1.5, temporaries=1)
BFLOAT16_PAIRS = DotProduct("bfloat16_pairs", BFLOAT16, BFLOAT16, 1.8)
