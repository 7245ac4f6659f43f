"""A program in memory. Any number of threads may run it at once, sharing its code and weights."""

import ctypes
import functools
import statistics
from collections import defaultdict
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

_POINTER, _INTEGER = ctypes.c_void_p, ctypes.c_int64
_Driver = ctypes.CFUNCTYPE(  # as codegen/driver.ll defines it; a call releases the GIL
    None, _POINTER, _POINTER, _INTEGER, _POINTER, _INTEGER, _INTEGER, _POINTER, _POINTER
)
_STEP_BYTES = 8 * len(Step._fields)


class _Workspace:
    """The memory that one call at a time may use."""

    def __init__(self, program: Program, threads: int) -> None:
        sizes = program.arena_bytes, *[program.scratch_bytes] * threads
        self._memory = list(map(pages.guarded_bytes, sizes))
        self.arena, *self.scratch = map(address_of, self._memory)

    def read(self, probe: Probe, ports: list[Array]) -> Array:
        """Copy a tensor out of the arena, or out of the output that it is a part of."""
        is_inner = probe.segment == Segment.ARENA
        memory = self._memory[0] if is_inner else ports[probe.segment - Segment.FIRST_PORT]
        values: Array = np.ndarray(probe.sizes, probe.dtype, memory, probe.offset, probe.strides)
        return values.copy().reshape(probe.shape)


class Executable:
    def __init__(self, folder: Path) -> None:
        """The caller vouches for the folder, whose code is run as it is."""
        self.program = Program.load(folder)
        self._memory = (
            pages.executable_copy((folder / CODE_FILE).read_bytes()),
            pages.mapped_file(folder / WEIGHTS_FILE),
        )
        self._code, self._weights = map(address_of, self._memory)
        self._driver = _Driver(self._code + self.program.driver)
        self._inputs = [(x.name, x.shape, np.dtype(x.dtype)) for x in self.program.inputs]
        ports = *self.program.inputs, *self.program.outputs
        self._segments = _POINTER * (Segment.FIRST_PORT + len(ports))
        self._idle = defaultdict[int, list[_Workspace]](list)  # by their number of threads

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
        workspace = self._take_workspace(threads)
        arrays = [*self._contiguous_inputs(feed), *outputs.values()]
        done = 0
        for probe in probes:
            if probe.step > done:
                self._run_steps(done, probe.step - done, workspace, arrays, flags)
            outputs.setdefault(probe.name, workspace.read(probe, arrays))
            done = probe.step
        self._run_steps(done, len(self.program.layers) - done, workspace, arrays, flags)
        self._idle[threads].append(workspace)  # not after Ctrl-C, when helpers may still use it
        if flags[Flag.GAVE_UP]:
            flags[Flag.GAVE_UP] = 0
            raise OutOfRangeError("The compiled code does not handle a value in this frame.")
        return outputs

    def time_layers(self, feed: Tensors, threads: int, runs: int) -> list[float]:
        """Return the median seconds of each of the program's layers."""
        workspace, flags = self._take_workspace(threads), Flags()
        outputs = (np.empty(port.shape, port.dtype) for port in self.program.outputs)
        arrays = [*self._contiguous_inputs(feed), *outputs]
        seconds: list[list[float]] = [[] for _ in self.program.layers]
        for _ in range(runs):
            for step, samples in enumerate(seconds):
                samples.append(self._run_steps(step, 1, workspace, arrays, flags))
        return list(map(statistics.median, seconds))

    def _take_workspace(self, threads: int) -> _Workspace:
        try:
            return self._idle[threads].pop()
        except IndexError:
            return _Workspace(self.program, threads)

    def _contiguous_inputs(self, feed: Tensors) -> list[Array]:
        if not self.accepts(feed):
            raise ValueError("The program was compiled for other shapes or types.")
        return [np.ascontiguousarray(feed[name]) for name, _, _ in self._inputs]

    def _run_steps(
        self,
        first: int,
        count: int,
        workspace: _Workspace,
        arrays: list[Array],
        flags: Flags,
    ) -> float:
        """Run some steps on the workspace's threads, and return the seconds that they took."""
        fixed = self._code, self._weights, workspace.arena, ctypes.addressof(flags)
        segments = self._segments(*fixed, *map(address_of, arrays))
        steps = self._code + self.program.steps + first * _STEP_BYTES
        threads = len(workspace.scratch)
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
