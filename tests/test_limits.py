"""Past a limit the refusal is clear, and needs little memory or time."""

import json
import os
import struct
import sys
import zipfile
import zlib

import numpy as np
import onnx
import pytest
from PIL import Image

import evo
from tests import nets
from tests.programs import evo_command, run_forked

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs rlimits and sparse files")

CAPPED = """
import resource, sys
resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))
resource.setrlimit(resource.RLIMIT_CPU, (20, 20))
from evo.cli import main
main()
"""
CASES = {
    "run m.onnx huge.png --color rgb": "the limit is 134,217,728",
    "run m.onnx huge.y4m --color rgb": "16000x16000 pixels; the limit is 134,217,728",
    "run m.onnx a_16000x16000.nv12 --color rgb": "16000x16000 pixels; the limit",
    "run free.onnx a.png --width 16000 --height 16000": "the limit for a tensor",
    "inspect huge.onnx": "the limit is 2,147,483,647",
    "inspect wide.onnx": "'x' takes 40,000,000,000 bytes; the limit for a tensor",
    "inspect heavy.onnx": "'w' takes 4,000,000,000,000 bytes; the limit for a tensor",
    "inspect external.onnx": "the limit is 68,719,476,736",
    "compare huge.npy huge.npy": "the limit for a tensor",
    "compare boast.npy boast.npy": "truncated",
    "compare bomb.npy bomb.npy": "not an array of numbers",
    "check FP16:" + ",".join(f"GPU.{n}" for n in range(257)): "at most 256 devices",
    "devices --profile streams.toml": "streams must be at most 1,024",
    "run --config huge.toml a.png": "larger than the limit of 1,048,576 bytes",
    "run --config laughs.yaml a.png": "more than the limit of 200,000 values",
    "run --config deep.yaml a.png": "deeper than the limit of 32 levels",
    "run --config deep.json a.png": "deeper than the limit of 32 levels",
    "plan m.onnx --devices FP16:GPU --cameras 1000000 --seconds 1e9": "limit of 100,000,000",
}


def sparse(path, size, head=b""):
    path.write_bytes(head)
    os.truncate(path, size)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("limits")
    nets.colours(folder / "m.onnx")
    nets.identity(folder / "free.onnx", [1, 3, "h", "w"])
    nets.identity(folder / "wide.onnx", [100_000, 100_000])
    Image.new("RGB", (1, 1)).save(folder / "a.png")
    png, header = (
        (folder / "a.png").read_bytes(),
        b"IHDR" + struct.pack(">IIBBBBB", 10**5, 10**5, 8, 2, 0, 0, 0),
    )
    (folder / "huge.png").write_bytes(
        png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]
    )
    (folder / "huge.y4m").write_text("YUV4MPEG2 W16000 H16000 F25:1 C420\nFRAME\n")
    for name in "a_16000x16000.nv12", "huge.onnx", "huge.toml", "external.data":
        sparse(folder / name, 2**37)
    model = nets.parse("g (float[1] x) => (float[999] y) { y = Mul(x, w) }", w=nets.noise(999))
    weights = model.graph.initializer[0]
    onnx.external_data_helper.set_external_data(weights, "external.data")
    weights.ClearField("raw_data")
    (folder / "external.onnx").write_bytes(model.SerializeToString())
    weights.dims[:] = 10**6, 10**6
    (folder / "heavy.onnx").write_bytes(model.SerializeToString())
    np.lib.format.open_memmap(folder / "huge.npy", "w+", np.float32, (10**9,))
    (folder / "boast.npy").write_bytes(np.fromfile(folder / "huge.npy", np.uint8, 256).tobytes())
    with zipfile.ZipFile(folder / "bomb.npy", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a.npy", bytes(10**6))
    (folder / "streams.toml").write_text(
        'name = "A"\nformats = ["I8"]\nclock_mhz = 1\nmacs_per_cycle.default = 1\nstreams = 1025'
    )
    aliases = {"laughs": "[" + "*a{0}," * 9 + "]", "deep": "[*a{0}]"}
    for (name, value), levels in zip(aliases.items(), (20, 40), strict=True):
        lines = (f"a{n + 1}: &a{n + 1} {value.format(n)}\n" for n in range(levels))
        (folder / f"{name}.yaml").write_text("a0: &a0 x\n" + "".join(lines))
    (folder / "deep.json").write_text("[" * 200_000)
    yield folder
    for file in folder.iterdir():
        file.unlink()


@pytest.mark.parametrize("command", CASES, ids=lambda command: command[:40])
def test_a_refusal_under_a_cap_on_memory_and_time(folder, command, monkeypatch):
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")  # each has a buffer of its own
    done = run_forked("-c", CAPPED, *command.split(), cwd=folder)
    assert CASES[command] in done.stderr
    assert (done.returncode in (1, 2), "Traceback" in done.stderr) == (True, False)


def test_a_huge_tensor_is_refused_before_it_is_copied(double):
    with evo.Engine(double) as engine:
        error = engine.submit(np.broadcast_to(np.float32(1), 10**12)).exception()
    assert "4,000,000,000,000 bytes; the limit" in str(error)


def test_external_data_may_be_linked_only_beside_the_model(tmp_path):
    model = nets.parse("g (float[1] x) => (float[999] y) { y = Mul(x, w) }", w=nets.noise(999))
    for name in "blobs", "snapshot", "stranger":
        (tmp_path / name).mkdir()
    onnx.save(model, tmp_path / "blobs/m.onnx", save_as_external_data=True, location="m.data")
    for name in "snapshot/m.onnx", "snapshot/m.data", "stranger/m.data":
        (tmp_path / name).symlink_to(tmp_path / "blobs" / name.partition("/")[2])
    evo.Engine(tmp_path / "snapshot/m.onnx").close()
    (tmp_path / "stranger/m.onnx").write_bytes((tmp_path / "blobs/m.onnx").read_bytes())
    with pytest.raises(evo.ModelError, match="outside its own folder, by the link"):
        evo.Engine(tmp_path / "stranger/m.onnx")


def test_names_and_labels_stay_text(colours, tmp_path):
    name, label = '[red]..\\"é\x1b[2J\n\udcff.png', '[bold]../"x"\x1b[2J'
    (tmp_path / "in").mkdir()
    Image.new("RGB", (8, 8), "red").save(tmp_path / "in" / name)
    (tmp_path / "labels.txt").write_text(f"{label}\ngreen\nblue")
    command = "run", colours, "in", "--color", "rgb", "--labels", "labels.txt", "--top", 1
    table = evo_command(*command, "--tensors", "out", "--annotate", "out", cwd=tmp_path).stdout
    assert '[red]..\\"é\\x1b[2J\\n\\udcff.png  ' in table
    assert table.endswith('[bold]../"x"\\x1b[2J 99%\n')
    assert sorted(each.name for each in (tmp_path / "out").iterdir()) == [
        "_red_.._é_2J_.npz",
        "_red_.._é_2J_.png",
    ]
    record = json.loads(evo_command(*command, "--json", cwd=tmp_path).stdout)
    assert (record["source"], record["value"][0]["label"]) == (f"in/{name}", label)
