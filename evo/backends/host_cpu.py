"""Reads the host CPU's make and features."""

import contextlib
import functools
import platform
import sys
from pathlib import Path

_CPUINFO_KEYS = ("vendor_id", "cpu family", "model", "model name", "flags", "CPU part", "Features")


@functools.cache
def cpu_identity() -> list[str]:
    """Return the lines that identify this CPU, for cache keys.

    Code and the layout of weights depend on the instruction set, and speed on the make.
    """
    return [platform.machine(), *(_read_cpuinfo() if sys.platform == "linux" else _ask_llvm())]


def _read_cpuinfo() -> list[str]:
    """Return Linux's description of the first core, or failing that, the host's name."""
    facts = []
    with contextlib.suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        for line in lines:
            if not line.strip():  # the end of the first core's entry
                break
            if line.partition(":")[0].strip() in _CPUINFO_KEYS:
                facts.append(line)
    return facts or [platform.processor(), platform.node()]


def _ask_llvm() -> list[str]:
    """Return the CPU's model and features as LLVM sees them, which is what the compiler goes by."""
    import llvmlite.binding as llvm

    try:
        features = sorted(name for name, present in llvm.get_host_cpu_features().items() if present)
    except RuntimeError:  # LLVM cannot list them on every system; the model then decides
        features = []
    return [
        platform.system(),
        platform.processor(),
        f"model name: {llvm.get_host_cpu_name()}",
        f"flags: {' '.join(features)}",
    ]


def saturates_8_bit() -> bool:
    """Return whether this CPU adds 8-bit products in 16 bits, which full-range weights overflow."""
    machine, *facts = cpu_identity()
    return machine.lower() in ("x86_64", "amd64") and not any("vnni" in line for line in facts)


def has_bfloat16() -> bool:
    """Return whether this CPU has AVX-512's bfloat16 instructions."""
    spellings = "avx512_bf16", "avx512bf16"  # Linux's and LLVM's
    return any(spelling in line for line in cpu_identity() for spelling in spellings)
