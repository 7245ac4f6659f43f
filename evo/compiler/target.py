"""The facts about each instruction set that kernels are tuned by."""

from dataclasses import dataclass, replace

from evo.compiler.dot_products import BFLOAT16_PAIRS, BYTE_PAIRS, SDOT, VNNI, WORD_PAIRS, DotProduct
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
    dot_products: tuple[DotProduct, ...] = ()  # the fastest first
    has_spare_adders: bool = False  # that work beside its multiply-add units, at the same rate
    emulates_dot_products: bool = False  # in plain IR, to test an instruction that the CPU lacks


# Every platform gets ELF objects, since Evo links them itself.
_X86, _ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"

_X86_PAIRS = BYTE_PAIRS, WORD_PAIRS

AVX512 = Target("AVX-512", 16, 32, True, _X86, "x86-64-v4", dot_products=_X86_PAIRS)
AVX2 = Target("AVX2", 8, 16, False, _X86, "x86-64-v3", dot_products=_X86_PAIRS)
NEON = Target("NEON", 4, 32, False, _ARM, "generic", "+neon,+reserve-x18")  # macOS owns x18
NEON_DOT = replace(NEON, features=f"{NEON.features},+dotprod", dot_products=(SDOT,))

_WITH_SPARE_ADDERS = ("znver5",)  # Zen 3 and 4 have them too, but have not been measured

# Conservative sizes that hold for current laptops, servers and single-board computers.
L1_BYTES = 32 * 1024
L2_BYTES = 512 * 1024
CACHE_LINE_BYTES = 64


def host_target() -> Target:
    """Return the best target that this CPU runs, or raise UnsupportedError."""
    import llvmlite.binding as llvm

    triple = llvm.get_process_triple()
    if triple.startswith(("aarch64", "arm64")):
        return (
            NEON_DOT if "apple" in triple or llvm.get_host_cpu_features().get("dotprod") else NEON
        )
    features = llvm.get_host_cpu_features() if triple.startswith("x86_64") else {}
    if all(features.get(f"avx512{part}") for part in ("f", "vl", "bw", "dq")):
        target, optional = AVX512, {"avx512vnni": VNNI, "avx512bf16": BFLOAT16_PAIRS}
    elif features.get("avx2") and features.get("fma"):
        target, optional = AVX2, {"avxvnni": VNNI}
    else:
        raise UnsupportedError("this CPU has neither AVX2 with FMA, nor 64-bit NEON")
    present = (kind for feature, kind in optional.items() if features.get(feature))
    return replace(
        target,
        cpu=llvm.get_host_cpu_name(),
        features=llvm.get_host_cpu_features().flatten(),
        dot_products=(*present, *target.dot_products),
        has_spare_adders=target is AVX512 and llvm.get_host_cpu_name() in _WITH_SPARE_ADDERS,
    )
