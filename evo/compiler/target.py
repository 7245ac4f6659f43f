"""The facts about each instruction set that kernels are tuned by."""

from dataclasses import dataclass, replace

from evo.compiler.errors import UnsupportedError


@dataclass(frozen=True)
class Target:
    """An instruction set, and how LLVM is asked for it."""

    name: str
    lanes: int  # floats in a vector register
    registers: int  # vector registers
    masked_memory: bool  # whether loads and stores of part of a vector are fast
    triple: str
    cpu: str
    features: str = ""


# Every platform gets ELF objects, since Evo links them itself.
_X86, _ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"

AVX512 = Target("AVX-512", 16, 32, True, _X86, "x86-64-v4")
AVX2 = Target("AVX2", 8, 16, False, _X86, "x86-64-v3")
NEON = Target("NEON", 4, 32, False, _ARM, "generic", "+neon,+reserve-x18")  # macOS owns x18

# Conservative sizes that hold for current laptops, servers and single-board computers.
L1_BYTES = 32 * 1024
L2_BYTES = 512 * 1024
CACHE_LINE_BYTES = 64


def host_target() -> Target:
    """Return the best target that this CPU runs, or raise UnsupportedError."""
    import llvmlite.binding as llvm

    if llvm.get_process_triple().startswith(("aarch64", "arm64")):
        return NEON
    if llvm.get_process_triple().startswith("x86_64"):
        features = llvm.get_host_cpu_features()
        this_cpu = {"cpu": llvm.get_host_cpu_name(), "features": features.flatten()}
        if all(features.get(f"avx512{part}") for part in ("f", "vl", "bw", "dq")):
            return replace(AVX512, **this_cpu)
        if features.get("avx2") and features.get("fma"):
            return replace(AVX2, **this_cpu)
    raise UnsupportedError("this CPU has neither AVX2 with FMA, nor 64-bit NEON")
