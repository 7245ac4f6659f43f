"""AArch64 code, linked by Evo and run under qemu-user."""

import math
import shutil
import struct
import subprocess

import numpy as np
import pytest

from evo.compiler.assembly import build_program
from evo.compiler.codegen.linker import Image
from evo.compiler.codegen.machine_code import assemble
from evo.compiler.runtime.program import CODE_FILE, WEIGHTS_FILE
from evo.compiler.target import NEON, NEON_DOT
from evo.graph.passes.relax_quantisation import relax
from tests import nets
from tests.compiler.harness import assert_close, lowered, reference
from tests.compiler.quantised import random_layer, row_layer
from tests.compiler.random_graphs import RandomGraph
from tests.compiler.test_attention import FORMS, block
from tests.marks import seeds

pytestmark = pytest.mark.skipif(not shutil.which("qemu-aarch64"), reason="needs Debian's qemu-user")

BASE, PAGE = 0x400000, 0x10000
# Calls the driver as thread 0 of 2, so that it takes the absent thread's pieces too, and then
# writes the outputs to standard output.
START = """define void @start() nounwind {{
  call void inttoptr (i64 {driver} to ptr)(i64 {regions}, i64 {steps}, i64 {count}, i64 {scratch},
                                           i64 0, i64 2, i64 {counters}, i64 0)
  call void inttoptr (i64 {system_call} to ptr)(i64 1, i64 {outputs}, i64 {size}, i64 64)
  call void inttoptr (i64 {system_call} to ptr)(i64 0, i64 0, i64 0, i64 93)
  unreachable
}}"""
SYSTEM_CALL = struct.pack("<3I", 0xAA0303E8, 0xD4000001, 0xD65F03C0)  # mov x8, x3; svc 0; ret


def run_on_arm(model, feed, folder, target=NEON):
    """Lay the program and its data out as a static executable, and return its outputs."""
    program, memory = build_program(lowered(*relax(model)), target, folder), bytearray(PAGE)

    def place(content):
        memory.extend(bytes(-len(memory) % PAGE))
        memory.extend(content)
        return BASE + len(memory) - len(content)

    code, weights = (place((folder / name).read_bytes()) for name in (CODE_FILE, WEIGHTS_FILE))
    regions = [code, weights, place(bytes(program.arena_bytes)), place(bytes(8))]
    regions += [place(feed[port.name].tobytes()) for port in program.inputs]
    sizes = [math.prod(port.shape) * np.dtype(port.dtype).itemsize for port in program.outputs]
    starts, outputs = np.cumsum([0, *sizes[:-1]]).tolist(), place(bytes(sum(sizes)))
    regions += [outputs + start for start in starts]
    text = START.format(
        driver=code + program.driver,
        regions=place(np.array(regions, np.int64).tobytes()),
        steps=code + program.steps,
        count=len(program.layers),
        scratch=place(bytes(program.scratch_bytes + 1)),
        counters=place(bytes(12 * len(program.layers))),
        system_call=place(SYSTEM_CALL),
        outputs=outputs,
        size=sum(sizes),
    )
    image = Image()
    entry = image.add(assemble(text, NEON)) + place(image.content)
    header = struct.pack(
        "<4s3B9xHHIQQQI6H", b"\x7fELF", 2, 1, 1, 2, 183, 1, entry, 64, 0, 0, 64, 56, 1, 0, 0, 0
    )
    segment = struct.pack("<II6Q", 1, 7, 0, BASE, BASE, len(memory), len(memory), PAGE)
    memory[: len(header + segment)] = header + segment
    (path := folder / "program").write_bytes(memory)
    path.chmod(0o700)
    # The cores of a Raspberry Pi 5, and of a Pi 3, which has only the architecture's first version.
    command = ["qemu-aarch64", "-cpu", "cortex-a76" if target.dot_products else "cortex-a53", path]
    written = subprocess.run(command, capture_output=True, check=True, timeout=200).stdout
    return {
        port.name: np.frombuffer(written[start : start + size], port.dtype).reshape(port.shape)
        for port, start, size in zip(program.outputs, starts, sizes, strict=True)
    }


@pytest.mark.parametrize("seed", seeds(12, quick=1))
def test_random_graphs_match_onnxruntime(tmp_path, seed):
    graph = RandomGraph([seed, 64], length=8)
    assert_close(run_on_arm(graph.model, graph.feed, tmp_path), reference(graph.model, graph.feed))


def test_attention_matches_onnxruntime(tmp_path):
    model, feed = block(FORMS["torch with a mask"], keys=150)
    assert_close(run_on_arm(model, feed, tmp_path), reference(model, feed))
    assert '"Attention"' in (tmp_path / "program.json").read_text()


@pytest.mark.usefixtures("always_narrow")
@pytest.mark.parametrize("seed", seeds(6, quick=1))
def test_rows_with_their_own_ranges_are_exact(tmp_path, seed):
    model, feed = row_layer([seed, 64])
    assert_close(run_on_arm(model, feed, tmp_path, NEON_DOT), reference(model, feed), 2e-5)
    assert "RowQuantisedConvolution" in (tmp_path / "program.json").read_text()


def test_winograd_matches_onnxruntime(tmp_path):
    text = """g (float[1,24,18,21] x) => (float[1,40,18,21] y) {
        c = Conv<pads=[1,1,1,1]>(x, w) s = Sigmoid(c) y = Mul(c, s) }"""
    model = nets.parse(text, w=nets.noise(40, 24, 3, 3, scale=0.1))
    feed = {"x": nets.noise(1, 24, 18, 21)}
    assert_close(run_on_arm(model, feed, tmp_path), reference(model, feed))
    assert "WinogradConvolution" in (tmp_path / "program.json").read_text()


@pytest.mark.usefixtures("always_narrow")
@pytest.mark.parametrize("seed", seeds(6, quick=1))
def test_the_dot_product_is_exact(tmp_path, seed):
    model, feed = random_layer([seed, 64])
    assert_close(run_on_arm(model, feed, tmp_path, NEON_DOT), reference(model, feed), 1e-6)
    assert "NarrowConvolution" in (tmp_path / "program.json").read_text()
