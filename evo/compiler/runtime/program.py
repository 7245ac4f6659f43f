"""What the compiler stores for one region of a graph, and how its code finds its data."""

import ctypes
import enum
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

CODE_FILE, WEIGHTS_FILE, _DESCRIPTION_FILE = "code.bin", "weights.bin", "program.json"


class Segment(enum.IntEnum):
    """The blocks of memory whose addresses each call is given, in order."""

    CODE = 0  # and every table of offsets or indices, since each process has its own copy
    WEIGHTS = 1  # a shared mapping of a file, so nothing in it may decide an address
    ARENA = 2
    FLAGS = 3
    FIRST_PORT = 4  # then each input, and then each output


class Flag(enum.IntEnum):
    """The 32-bit integers in `Segment.FLAGS`."""

    STOP = 0  # set by any thread, to end the call early
    GAVE_UP = 1  # set by the code, on meeting a value that it does not handle


class Flags(ctypes.Array[ctypes.c_int32]):
    """The flags of one call."""

    _type_, _length_ = ctypes.c_int32, len(Flag)


class Address(NamedTuple):
    segment: int
    offset: int  # in bytes


class Step(NamedTuple):
    """One run of a kernel. The steps are a table of 64-bit integers in the code."""

    kernel: int  # its offset in the code
    arguments: int  # the offset in the code of its table of Addresses
    units: int
    most_pieces: int  # that are worth handing to different threads


class Port(NamedTuple):
    """An input or an output."""

    name: str
    shape: tuple[int, ...]
    dtype: str


class Layer(NamedTuple):
    """Describes a step. The name and operator are those of the first node fused into it."""

    name: str
    op_type: str
    kernel: str
    macs: int
    arithmetic: str  # FP32, BF16 or I8
    shapes: str  # of its output and its weights


class Probe(NamedTuple):
    """Where a tensor of the ONNX graph lies just before a step, so that a check can read it."""

    name: str
    shape: Sequence[int]
    dtype: str
    step: int
    segment: int
    offset: int  # in bytes, as are the strides
    sizes: Sequence[int]  # of its axes in memory, of which several may make up one of `shape`
    strides: Sequence[int]
    is_deciding: bool  # whether a decision, such as a TopK, is made from it


class PackedWeights(NamedTuple):
    """One array in the weights' file, which other programs may have too."""

    checksum: str
    offset: int  # in bytes, as is the size
    size: int
    places: list[int]  # where its offset stands in the code


@dataclass(frozen=True)
class Program:
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    layers: tuple[Layer, ...]
    driver: int  # its offset in the code
    steps: int  # the table's offset in the code
    arena_bytes: int
    scratch_bytes: int  # for each thread
    probes: tuple[Probe, ...]  # in the order of their steps
    packed_weights: tuple[PackedWeights, ...]

    def save(self, folder: Path) -> None:
        (folder / _DESCRIPTION_FILE).write_text(json.dumps(vars(self)))

    @staticmethod
    def load(folder: Path) -> "Program":
        fields = json.loads((folder / _DESCRIPTION_FILE).read_bytes())
        for key in "inputs", "outputs":
            fields[key] = tuple(Port(name, tuple(shape), kind) for name, shape, kind in fields[key])
        fields["layers"] = tuple(Layer(*layer) for layer in fields["layers"])
        fields["probes"] = tuple(Probe(*probe) for probe in fields["probes"])
        fields["packed_weights"] = tuple(PackedWeights(*x) for x in fields["packed_weights"])
        return Program(**fields)
