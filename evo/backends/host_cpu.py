"""Reads the host CPU's make and features."""

import contextlib
import functools
import platform
from pathlib import Path

_CPUINFO_KEYS = ("vendor_id", "cpu family", "model", "model name", "flags", "CPU part", "Features")


@functools.cache
def cpu_identity() -> list[str]:
    """Return the lines that identify this CPU, for cache keys.

    Code and the layout of weights depend on the instruction set, and speed on the make.
    """
    facts = []
    with contextlib.suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        for line in lines:
            if not line.strip():  # the end of the first core's entry
                break
            if line.partition(":")[0].strip() in _CPUINFO_KEYS:
                facts.append(line)
    return [platform.machine(), *(facts or [platform.processor(), platform.node()])]


def saturates_8_bit() -> bool:
    """Return whether this CPU adds 8-bit products in 16 bits, which full-range weights overflow."""
    machine, *facts = cpu_identity()
    return machine.lower() in ("x86_64", "amd64") and not any("vnni" in line for line in facts)


def has_bfloat16() -> bool:
    """Return whether this CPU has AVX-512's bfloat16 instructions."""
    return any("avx512_bf16" in line for line in cpu_identity())
