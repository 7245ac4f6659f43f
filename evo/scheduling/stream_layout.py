"""The thread budget, and how a device's units are split into streams. Pure functions."""

from collections.abc import Iterable

from evo.scheduling.machine import Machine


def budget(machine: Machine, stated: Iterable[int]) -> int:
    """The smallest number stated, within the logical cores. If all say 0, the physical cores."""
    return min(min(filter(None, stated), default=machine.cores), machine.threads)


def stream_widths(mode: str, units: int, streams: int = 0) -> tuple[int, ...]:
    """The units in each stream, widest first.

    Left to choose, throughput gives each stream one unit: no thread then waits for another at
    the end of a layer.
    """
    count = 1 if mode == "latency" else min(streams or units, units)
    width, wider = divmod(units, count)
    return (width + 1,) * wider + (width,) * (count - wider)


def default_max_pending(streams: Iterable[int], batch: int = 1) -> int:
    """From each device's number of streams, and the most frames that one call takes.

    With several devices, ordered results need room for the fast ones to run ahead of the slow.
    """
    counts = list(streams)
    return max(max(4, 2 * batch) * sum(counts), 16 if len(counts) == 1 else 64)
