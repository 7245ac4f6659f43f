"""Each kind of layer's share of the time and of the CPU's peak, worst first.

python -m benchmarks.layers [NETWORK or FILE.onnx ...] [FP32 | BF16 | I8]

With EVO_BENCH_MODELS set, a NETWORK can also be one of benchmarks/attention.py.
A Winograd or narrow layer is counted by its textbook multiply-adds, so it can pass 100%.
"""

import ctypes
import sys
from collections import defaultdict

import numpy as np

from benchmarks.networks import chosen_networks
from benchmarks.pairs import print_machine, seconds
from evo.backends.sizes.runner import SizedRunner
from evo.compiler.codegen.linker import Image
from evo.compiler.codegen.machine_code import assemble
from evo.compiler.runtime import pages
from evo.compiler.runtime.executable import Executable
from evo.compiler.target import host_target
from evo.engine.engine import engine_core

CHAINS, ITERATIONS, SHOWN = 12, 2_000_000, 16


def peak_macs_per_second():
    """Measure one thread's peak, with independent float multiply-adds that touch no memory."""
    target = host_target()
    vector, chains = f"<{target.lanes} x float>", range(CHAINS)
    lines = [
        "define void @peak(ptr %out) nounwind { start:",
        f"%x = load {vector}, ptr %out br label %loop",
        "loop: %i = phi i64 [0, %start], [%next, %loop]",
        *(f"%a{n} = phi {vector} [splat (float {n}.0), %start], [%b{n}, %loop]" for n in chains),
        *(
            f"%b{n} = call {vector} @llvm.fma({vector} %x, {vector} %x, {vector} %a{n})"
            for n in chains
        ),
        f"%next = add i64 %i, 1 %more = icmp ult i64 %next, {ITERATIONS}",
        "br i1 %more, label %loop, label %end end:",
        *(f"store volatile {vector} %b{n}, ptr %out" for n in chains),
        "ret void }",
    ]
    image = Image()
    entry = image.add(assemble("\n".join(lines), target))
    code = pages.executable_copy(bytes(image.content))
    run = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(pages.address_of(code) + entry)
    memory = pages.guarded_bytes(64)
    best = min(seconds(lambda: run(pages.address_of(memory))) for _ in range(15))
    return CHAINS * target.lanes * ITERATIONS / best


def print_layers(network, format, peak):
    with network.engine(format, "latency:cpu_threads(1)", backend="native") as engine:
        device = engine.plan.devices[0]
        print(f"\n{network.name}: {device.precision}", *device.notes)
        runner = engine_core(engine).bindings[0].runner
        stages = (runner.usual if isinstance(runner, SizedRunner) else runner).stages
        groups = defaultdict(list)
        for stage in filter(lambda stage: isinstance(stage, Executable), stages):
            random, program = np.random.default_rng(0), stage.program
            feed = {x.name: random.random(x.shape).astype(x.dtype) for x in program.inputs}
            for layer, taken in zip(program.layers, stage.time_layers(feed, 1, 21), strict=True):
                kind = layer.op_type, layer.kernel, layer.arithmetic, layer.shapes, layer.macs
                groups[kind].append(taken)
    total = sum(map(sum, groups.values()))
    print(f"  {total * 1e3:.2f} ms in {sum(map(len, groups.values()))} steps")
    for kind, times in sorted(groups.items(), key=lambda item: -sum(item[1]))[:SHOWN]:
        op, kernel, arithmetic, shapes, macs = kind
        of_peak = f"{macs / np.mean(times) / peak:5.0%} of peak" if macs else ""
        print(
            f"  {op:10.10}{kernel:20}{arithmetic:5}{shapes:32}{len(times):3} x "
            f"{np.mean(times) * 1e6:6.0f} us {sum(times) / total:6.1%} {of_peak}"
        )


if __name__ == "__main__":
    print_machine()
    peak = peak_macs_per_second()
    print(f"FP32 peak on one thread: {peak / 1e9:.0f} GMAC/s")
    for network in chosen_networks(sys.argv[1:]):
        print_layers(network, next((x for x in sys.argv if x in ("BF16", "I8")), "FP32"), peak)
