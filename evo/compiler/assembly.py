"""Takes a lowered graph through the remaining stages, and writes the program to a folder."""

import math
from collections.abc import Callable, Collection
from pathlib import Path
from typing import BinaryIO

import numpy as np

from evo.compiler import kernels
from evo.compiler.algorithms import choose_algorithms
from evo.compiler.codegen.driver import driver_module
from evo.compiler.codegen.kernel import Kernel
from evo.compiler.codegen.linker import Image
from evo.compiler.codegen.machine_code import assemble
from evo.compiler.fusion import fuse
from evo.compiler.layout import Buffer, Layout, choose_layout
from evo.compiler.memory import aligned, plan_arena
from evo.compiler.operations import Graph, Operation
from evo.compiler.runtime.program import (
    CODE_FILE,
    WEIGHTS_FILE,
    Address,
    Layer,
    Port,
    Program,
    Region,
    Step,
)
from evo.compiler.target import Target
from evo.compiler.views import Tensor
from evo.tensors import Array

_MACS_PER_ELEMENT = 8  # that take about as long as reading or writing one element
_MIN_PIECE_MACS = 200_000  # a few microseconds, below which sharing a step costs more than it saves


def build_program(
    graph: Graph,
    target: Target,
    folder: Path,
    winograd: bool = True,
    exact_outputs: Collection[str] = (),
    on_progress: Callable[[float], None] = lambda share: None,
) -> Program:
    """Compile a graph into `folder`. `choose_algorithms` explains `exact_outputs`."""
    graph = fuse(graph)
    if winograd:
        graph = choose_algorithms(graph, target, exact_outputs)
    graph, layout = choose_layout(graph)
    addresses, arena_bytes = _addresses(graph, layout)

    image, steps, scratch_bytes = Image(), list[Step](), 0
    driver = image.add(assemble(driver_module(target), target))
    assembled: dict[str, int] = {}  # each kernel's offset, by its text
    folder.mkdir(exist_ok=True)
    with (folder / WEIGHTS_FILE).open("wb") as weights:
        for operation in graph.operations:
            kernel = Kernel(target, layout, addresses, lambda array: _append(weights, array))
            kernels.emit(kernel, operation)
            text = kernel.finish()
            if text not in assembled:
                assembled[text] = image.add(assemble(text, target))
            arguments = _append(weights, np.array(kernel.arguments, np.int64)).offset
            pieces = min(kernel.units, math.ceil(_work(operation) / _MIN_PIECE_MACS))
            steps.append(Step(assembled[text], arguments, kernel.units, pieces))
            scratch_bytes = max(scratch_bytes, kernel.scratch_bytes)
            on_progress(len(steps) / len(graph.operations))
        table = _append(weights, np.array(steps, np.int64)).offset
    (folder / CODE_FILE).write_bytes(image.content)

    layers = tuple(Layer(*x.source, type(x).__name__, x.macs) for x in graph.operations)
    ports = _ports(graph.inputs), _ports(graph.outputs)
    program = Program(*ports, layers, driver, table, arena_bytes, scratch_bytes)
    program.save(folder)
    return program


def _addresses(graph: Graph, layout: Layout) -> tuple[dict[Buffer, Address], int]:
    offsets, arena_bytes = plan_arena(graph, layout)
    addresses = {buffer: Address(Region.ARENA, offset) for buffer, offset in offsets.items()}
    ports = *graph.inputs.values(), *graph.outputs.values()
    for region, tensor in enumerate(ports, start=Region.FIRST_PORT):
        addresses[layout[tensor].buffer] = Address(region, 0)
    return addresses, arena_bytes


def _append(file: BinaryIO, array: Array) -> Address:
    offset = file.tell()
    file.write(np.ascontiguousarray(array).data)
    file.write(bytes(aligned(array.nbytes) - array.nbytes))
    return Address(Region.WEIGHTS, offset)


def _work(operation: Operation) -> int:
    elements = sum(view.size for view in (*operation.reads(), operation.output))
    return operation.macs + elements * _MACS_PER_ELEMENT


def _ports(tensors: dict[str, Tensor]) -> tuple[Port, ...]:
    return tuple(Port(name, tensor.shape, tensor.dtype.name) for name, tensor in tensors.items())
