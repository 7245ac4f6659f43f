"""The memory that a model's programs share, whatever sizes they were compiled for.

Dicts and lists change atomically, so there is no lock. A race costs at most one more copy.
"""

import weakref

import numpy as np

from evo._util.tensors import Array
from evo.compiler.runtime import pages
from evo.compiler.runtime.pages import address_of
from evo.compiler.runtime.program import Probe, Program, Segment


class Workspace:
    """The memory that one call at a time may use: an arena, and scratch memory for each thread."""

    def __init__(self, arena_bytes: int, scratch_bytes: int, threads: int) -> None:
        self.sizes = arena_bytes, scratch_bytes, threads
        self._memory = list(map(pages.guarded_bytes, (arena_bytes, *[scratch_bytes] * threads)))
        self.arena, *self.scratch = map(address_of, self._memory)

    def read(self, probe: Probe, ports: list[Array]) -> Array:
        """Copy a tensor out of the arena, or out of the output that it is a part of."""
        is_inner = probe.segment == Segment.ARENA
        memory = self._memory[0] if is_inner else ports[probe.segment - Segment.FIRST_PORT]
        values: Array = np.ndarray(probe.sizes, probe.dtype, memory, probe.offset, probe.strides)
        return values.copy().reshape(probe.shape)


class SharedMemory:
    """Packed weights by their content, and the workspaces that no call is using."""

    def __init__(self) -> None:
        self._weights = weakref.WeakValueDictionary[tuple[str, int], Array]()
        self._idle: list[Workspace] = []

    def first_copy(self, checksum: str, weights: Array) -> Array:
        """Return these bytes where another program has them. The caller's are then never read."""
        return self._weights.setdefault((checksum, len(weights)), weights)

    def take_workspace(self, program: Program, threads: int) -> Workspace:
        """Return an idle workspace. One that is too small gives way to a larger one."""
        needed = program.arena_bytes, program.scratch_bytes, threads
        try:
            idle = self._idle.pop()
        except IndexError:
            return Workspace(*needed)
        if idle.sizes == needed:
            return idle
        sizes = tuple(map(max, idle.sizes, needed))
        return idle if sizes == idle.sizes else Workspace(*sizes)

    def give_back(self, workspace: Workspace) -> None:
        self._idle.append(workspace)
