"""Prints a hash of the code and the weights that each of many models compiles to.

    python -m tests.compiler.code_hashes [FILE.onnx ...] > before.txt

Run it before and after a change to the compiler. `diff` then lists the models that the change
reached, which for a refactoring should be none. A file's inputs must have fixed shapes.
"""

import dataclasses
import hashlib
import sys
import tempfile
from pathlib import Path

import evo  # noqa: F401  (first, to turn telemetry off)

# isort: split
import onnx

from evo.compiler import target as targets
from evo.compiler.algorithms import Options
from evo.compiler.assembly import build_program
from evo.compiler.dot_products import BFLOAT16_PAIRS, VNNI
from evo.compiler.regions import partition
from evo.compiler.runtime.program import CODE_FILE, WEIGHTS_FILE
from evo.graph.passes.relax_quantisation import relax
from tests.compiler.quantised import random_layer
from tests.compiler.random_graphs import RandomGraph

SEEDS = 8
# None of these depends on the CPU that runs this.
ZEN4 = dataclasses.replace(targets.AVX512, cpu="znver4", dot_products=(VNNI, BFLOAT16_PAIRS))
TARGETS = ZEN4, targets.AVX2, targets.NEON_DOT


def hashes(model, target, options):
    """Return a hash of all the regions' code, and one of their weights."""
    digests = {name: hashlib.sha256() for name in (CODE_FILE, WEIGHTS_FILE)}
    for region in partition(*relax(model), min_region_macs=0).regions:
        if region.graph:
            with tempfile.TemporaryDirectory() as folder:
                build_program(region.graph, target, Path(folder), options)
                for name, digest in digests.items():
                    digest.update(Path(folder, name).read_bytes())
    return [digest.hexdigest()[:12] for digest in digests.values()]


def cases(paths):
    """Give each model with its name, its target and its options."""
    for seed in range(SEEDS):
        for target in TARGETS:
            yield f"graph {seed}", RandomGraph([seed, target.lanes]).model, target, Options()
            yield f"I8 layer {seed}", random_layer([seed, target.lanes])[0], target, Options()
        layer, _ = random_layer(seed, is_integer=False)
        yield f"BF16 layer {seed}", layer, ZEN4, Options(bfloat16="all")
    for path in map(Path, paths):
        for target in TARGETS:
            yield path.stem, onnx.load(path), target, Options()


if __name__ == "__main__":
    for name, model, target, options in cases(sys.argv[1:]):
        print(*hashes(model, target, options), f"{name}, {target.name}", flush=True)
