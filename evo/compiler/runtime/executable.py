"""A program in memory. Any number of threads may run it at once, sharing its code and weights."""

import ctypes
import functools
import statistics
import struct
from collections.abc import Callable, Sequence
from pathlib import Path
from time import perf_counter

import numpy as np

from evo._util.tensors import Array, Tensors
from evo.compiler.errors import OutOfRangeError
from evo.compiler.runtime import pages
from evo.compiler.runtime.helpers import helped_by
from evo.compiler.runtime.pages import address_of
from evo.compiler.runtime.program import (
    CODE_FILE,
    WEIGHTS_FILE,
    Flag,
    Flags,
    Probe,
    Program,
    Segment,
    Step,
)
from evo.compiler.runtime.sharing import SharedMemory, Workspace

_POINTER, _INTEGER = ctypes.c_void_p, ctypes.c_int64
_Driver = ctypes.CFUNCTYPE(  # as codegen/driver.ll defines it; a call releases the GIL
    None, _POINTER, _POINTER, _INTEGER, _POINTER, _INTEGER, _INTEGER, _POINTER, _POINTER
)
_STEP_BYTES = 8 * len(Step._fields)


class Executable:
    def __init__(self, folder: Path, shared: SharedMemory | None = None) -> None:
        """The caller vouches for the folder, whose code is run as it is."""
        self.program, self._shared = Program.load(folder), shared or SharedMemory()
        code = bytearray((folder / CODE_FILE).read_bytes())
        weights, borrowed = pages.mapped_file(folder / WEIGHTS_FILE), []
        self._weights = address_of(weights)
        for checksum, offset, size, places in self.program.packed_weights:
            borrowed.append(self._shared.first_copy(checksum, weights[offset : offset + size]))
            for place in places:
                struct.pack_into("q", code, place, address_of(borrowed[-1]) - self._weights)
        self._memory = pages.executable_copy(bytes(code)), weights, borrowed
        self._code = address_of(self._memory[0])
        self._driver = _Driver(self._code + self.program.driver)
        self._inputs = [(x.name, x.shape, np.dtype(x.dtype)) for x in self.program.inputs]
        ports = *self.program.inputs, *self.program.outputs
        self._segments = _POINTER * (Segment.FIRST_PORT + len(ports))

    def accepts(self, feed: Tensors) -> bool:
        """Whether the tensors have the shapes and types that this was compiled for."""
        return all(
            feed[name].shape == shape and feed[name].dtype == dtype
            for name, shape, dtype in self._inputs
        )

    def run(
        self,
        feed: Tensors,
        threads: int,
        flags: Flags,
        allocate: Callable[[tuple[int, ...], str], Array] = np.empty,
        probes: Sequence[Probe] = (),
    ) -> Tensors:
        """Compute new output arrays. They mean nothing if the call was stopped.

        The tensors of `probes`, which are in the program's order, are returned as well.
        Raises OutOfRangeError if the code gives up on the frame.
        """
        outputs = {port.name: allocate(port.shape, port.dtype) for port in self.program.outputs}
        workspace = self._shared.take_workspace(self.program, threads)
        arrays = [*self._contiguous_inputs(feed), *outputs.values()]
        done = 0
        for probe in probes:
            if probe.step > done:
                self._run_steps(done, probe.step - done, workspace, threads, arrays, flags)
            outputs.setdefault(probe.name, workspace.read(probe, arrays))
            done = probe.step
        self._run_steps(done, len(self.program.layers) - done, workspace, threads, arrays, flags)
        self._shared.give_back(workspace)  # not after Ctrl-C, when helpers may still use it
        if flags[Flag.GAVE_UP]:
            flags[Flag.GAVE_UP] = 0
            raise OutOfRangeError("The compiled code does not handle a value in this frame.")
        return outputs

    def time_layers(self, feed: Tensors, threads: int, runs: int) -> list[float]:
        """Return the median seconds of each of the program's layers."""
        workspace, flags = self._shared.take_workspace(self.program, threads), Flags()
        outputs = (np.empty(port.shape, port.dtype) for port in self.program.outputs)
        arrays = [*self._contiguous_inputs(feed), *outputs]
        seconds: list[list[float]] = [[] for _ in self.program.layers]
        for _ in range(runs):
            for step, samples in enumerate(seconds):
                samples.append(self._run_steps(step, 1, workspace, threads, arrays, flags))
        return list(map(statistics.median, seconds))

    def _contiguous_inputs(self, feed: Tensors) -> list[Array]:
        if not self.accepts(feed):
            raise ValueError("The program was compiled for other shapes or types.")
        return [np.ascontiguousarray(feed[name]) for name, _, _ in self._inputs]

    def _run_steps(
        self,
        first: int,
        count: int,
        workspace: Workspace,
        threads: int,
        arrays: list[Array],
        flags: Flags,
    ) -> float:
        """Run some steps on some threads, and return the seconds that they took."""
        fixed = self._code, self._weights, workspace.arena, ctypes.addressof(flags)
        segments = self._segments(*fixed, *map(address_of, arrays))
        steps = self._code + self.program.steps + first * _STEP_BYTES
        if threads == 1:
            started = perf_counter()
            self._driver(segments, steps, count, workspace.scratch[0], 0, 1, None, None)
            return perf_counter() - started

        # Each call has counters of its own. So a helper that wakes after its call has ended finds
        # no piece left, and touches nothing that the next call uses.
        counters = (ctypes.c_int32 * ((threads + 1) * count))()

        def take_part(me: int, keep_alive: object = None) -> None:
            scratch = workspace.scratch[me]
            self._driver(segments, steps, count, scratch, me, threads, counters, pages.SCHED_YIELD)

        started = perf_counter()
        owners = arrays, flags
        with helped_by([functools.partial(take_part, me, owners) for me in range(1, threads)]):
            take_part(0)
        return perf_counter() - started
