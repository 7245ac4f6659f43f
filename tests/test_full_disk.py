"""A write that fails or is killed half-way leaves nothing that passes for whole."""

import json
import sys

import numpy as np
import pytest

import evo
from tests import clips, nets
from tests.programs import run_forked

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs a limit on files' size")


def cut_short(size, code, *arguments, killed=False):
    """No file may pass `size` bytes. Trying gives an error as on a full disk, or kills."""
    limit = f"import resource, signal; resource.setrlimit(resource.RLIMIT_FSIZE, ({size}, {size}))"
    limit += "; signal.signal(signal.SIGXFSZ, signal.SIG_DFL)" * killed
    limit += "; import sys; sys.dont_write_bytecode = True"
    return run_forked("-c", f"{limit}\n{code}", *arguments)


def command(size, *arguments, killed=False):
    return cut_short(size, "from evo.cli import main; main()", *arguments, killed=killed)


@pytest.mark.parametrize("killed", [False, True])
@pytest.mark.parametrize("size", [50, 10_000, 19_990])
def test_the_cache_is_rebuilt(tmp_path, monkeypatch, size, killed):
    """Only the optimised graph has the weights, so the largest size stops onnxruntime's write."""
    monkeypatch.setenv("EVO_CACHE_DIR", str(tmp_path / "cache"))
    text = """g (float[1] x) => (float[5000] y) {
        w = ConstantOfShape<value = float[1] {3}>(size)  y = Mul(x, w) }"""
    model = nets.save(tmp_path / "m.onnx", text, size=np.array([5000]))
    done = cut_short(size, f"import evo; evo.Engine({str(model)!r})", killed=killed)
    assert done.returncode
    assert killed or "Make room there, or set EVO_CACHE_DIR" in done.stderr
    with evo.Engine(model) as engine:
        assert (engine.infer(nets.floats(2)).outputs["y"] == 6).all()


@pytest.mark.parametrize(
    "changed",
    ["evo.backends.onnxruntime.graph_cache.cpu_identity", "evo.cache.keys.library_versions"],
)
def test_another_cpu_or_onnxruntime_gets_its_own_entry(tmp_path, monkeypatch, double, changed):
    from evo.backends.arithmetic import Arithmetic
    from evo.backends.onnxruntime.graph_cache import optimise_model
    from evo.models.model import open_model

    before = optimise_model(open_model(double), Arithmetic()).path
    monkeypatch.setattr(changed, lambda: ["other", ""])
    assert optimise_model(open_model(double), Arithmetic()).path != before
    assert before.parents[2].name == "v1"


@pytest.mark.parametrize("killed", [False, True])
@pytest.mark.parametrize(
    ("flag", "name"), [("--output", "a.jsonl"), ("--trace", "a.json"), ("--annotate", "a.mp4")]
)
def test_a_good_output_is_not_replaced_by_half_of_one(colours, tmp_path, flag, name, killed):
    evo.Engine(colours).close()  # fills the cache
    clip = clips.write(tmp_path / "in.mp4", [clips.flat(n) for n in range(200)])
    (tmp_path / name).write_text("good")
    done = command(
        2000,
        "run",
        colours,
        clip,
        "--color",
        "rgb",
        "--top",
        1,
        flag,
        tmp_path / name,
        killed=killed,
    )
    assert (tmp_path / name).read_text() == "good"
    if not killed:
        assert (done.returncode, name in done.stderr.splitlines()[-1]) == (2, True), done.stderr
        assert sorted(each.name for each in tmp_path.iterdir()) == [name, "in.mp4"]


def test_a_full_disk_leaves_whole_lines_in_a_new_output(colours, tmp_path):
    evo.Engine(colours).close()
    clip, output = clips.write(tmp_path / "in.mp4", [clips.flat(9)] * 50), tmp_path / "a.jsonl"
    assert command(2000, "run", colours, clip, "--color", "rgb", "-o", output).returncode == 2
    frames = [json.loads(line)["frame"] for line in output.read_text().splitlines()]
    assert frames == list(range(len(frames))) != []
