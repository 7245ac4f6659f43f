"""Takes a lowered graph through the remaining stages, and writes the program to a folder."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

import numpy as np
import xxhash

from evo._util.tensors import Array
from evo._util.text import dimensions
from evo.compiler import kernels, workers
from evo.compiler.algorithms import Options, choose_algorithms
from evo.compiler.bands import join_bands
from evo.compiler.codegen.driver import driver_module
from evo.compiler.codegen.kernel import Kernel
from evo.compiler.codegen.linker import Image
from evo.compiler.codegen.machine_code import assemble
from evo.compiler.fusion import fuse, remove_unused
from evo.compiler.layout import Buffer, Layout, choose_layout
from evo.compiler.memory import aligned, plan_arena, require_room
from evo.compiler.operations import Convolution, Depthwise, Graph, Operation
from evo.compiler.patterns import find_patterns
from evo.compiler.probes import find_probes
from evo.compiler.runtime.program import (
    CODE_FILE,
    WEIGHTS_FILE,
    Address,
    Layer,
    PackedWeights,
    Port,
    Program,
    Segment,
    Step,
)
from evo.compiler.storage import choose_storage, coarsen
from evo.compiler.target import Target
from evo.compiler.views import Tensor

_MIN_SHARED_BYTES = 4096
_MACS_PER_ELEMENT = 8  # that take about as long as reading or writing one element
_MIN_PIECE_MACS = 200_000  # a few microseconds, below which sharing a step costs more than it saves


def build_program(
    graph: Graph,
    target: Target,
    folder: Path,
    options: Options = Options(),  # noqa: B008  (it is immutable)
    on_progress: Callable[[float], None] = lambda share: None,
) -> Program:
    """Compile a graph into `folder`."""
    graph = choose_algorithms(find_patterns(remove_unused(graph)), target, options)
    graph, layout = choose_layout(coarsen(fuse(choose_storage(graph))))
    graph = join_bands(graph, layout)
    addresses, arena_bytes = _addresses(graph, layout)
    require_room(arena_bytes)

    image, steps, scratch_bytes = Image(), list[Step](), 0
    objects = [workers.start(assemble, driver_module(target), target)]
    numbers: dict[str, int] = {}  # of each kernel's object, by its text
    packed: dict[int, PackedWeights] = {}  # by their offsets
    folder.mkdir(exist_ok=True)
    with (folder / WEIGHTS_FILE).open("wb") as weights:
        weights.write(bytes(aligned(1)))  # an empty file cannot be mapped

        def store(array: Array, segment: Segment) -> Address:
            if segment is Segment.CODE:
                return Address(segment, image.add_data(array.tobytes()))
            entry = _append(weights, array)
            packed[entry.offset] = entry
            return Address(Segment.WEIGHTS, entry.offset)

        for operation in graph.operations:
            kernel = Kernel(target, layout, addresses, store)
            kernels.emit(kernel, operation)
            text = kernel.finish()
            if text not in numbers:
                numbers[text] = len(objects)
                objects.append(workers.start(assemble, text, target))
            arguments = image.add_data(np.array(kernel.arguments, np.int64).tobytes())
            for number, (segment, offset) in enumerate(kernel.arguments):
                if segment == Segment.WEIGHTS:
                    packed[offset].places.append(arguments + 8 * (2 * number + 1))
            pieces = min(kernel.units, math.ceil(_work(operation) / _MIN_PIECE_MACS))
            steps.append(Step(numbers[text], arguments, kernel.units, pieces))
            scratch_bytes = max(scratch_bytes, kernel.scratch_bytes)
            on_progress(len(steps) / len(graph.operations))
    driver, *_ = offsets = [image.add(each.result()) for each in objects]
    steps = [step._replace(kernel=offsets[step.kernel]) for step in steps]
    table = image.add_data(np.array(steps, np.int64).tobytes())
    (folder / CODE_FILE).write_bytes(image.content)

    layers = tuple(map(_describe, graph.operations))
    ports = _ports(graph.inputs), _ports(graph.outputs)
    probes = find_probes(graph, layout, addresses)
    shared = tuple(entry for entry in packed.values() if entry.size >= _MIN_SHARED_BYTES)
    program = Program(*ports, layers, driver, table, arena_bytes, scratch_bytes, probes, shared)
    program.save(folder)
    return program


def _addresses(graph: Graph, layout: Layout) -> tuple[dict[Buffer, Address], int]:
    offsets, arena_bytes = plan_arena(graph, layout)
    addresses = {buffer: Address(Segment.ARENA, offset) for buffer, offset in offsets.items()}
    ports = *graph.inputs.values(), *graph.outputs.values()
    for segment, tensor in enumerate(ports, start=Segment.FIRST_PORT):
        addresses[layout[tensor].buffer] = Address(segment, 0)
    return addresses, arena_bytes


def _append(file: BinaryIO, array: Array) -> PackedWeights:
    offset, content = file.tell(), array.tobytes()
    file.write(content)
    file.write(bytes(aligned(len(content)) - len(content)))
    return PackedWeights(xxhash.xxh3_128_hexdigest(content), offset, len(content), [])


def _describe(operation: Operation) -> Layer:
    arithmetic, shapes = operation.dot.arithmetic, dimensions(operation.output.shape)
    if isinstance(operation, Convolution | Depthwise):
        shapes += f" by {dimensions(operation.weights.shape[1:])}"
    return Layer(*operation.source, type(operation).__name__, operation.macs, arithmetic, shapes)


def _work(operation: Operation) -> int:
    elements = sum(view.size for view in (*operation.reads(), operation.output))
    return int(operation.macs / operation.dot.speed) + elements * _MACS_PER_ELEMENT


def _ports(tensors: dict[str, Tensor]) -> tuple[Port, ...]:
    return tuple(Port(name, tensor.shape, tensor.dtype.name) for name, tensor in tensors.items())
