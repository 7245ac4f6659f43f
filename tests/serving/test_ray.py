"""A real Ray, in a network namespace with nothing but loopback, and with its probes turned off."""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import evo
from samples.photos import CAT, COFFEE
from tests import clips
from tests.programs import evo_command
from tests.tasks import exports

parquet = pytest.importorskip("pyarrow.parquet")
ROOT = Path(__file__).parents[2]
PRELUDE = "import json, os, pathlib, subprocess, sys, ray, evo\n"


@pytest.fixture(scope="module")
def on_ray():
    """Runs a program in the process that has started Ray, and gives what it printed."""
    pytest.importorskip("ray")
    if not shutil.which("unshare") or subprocess.run(["unshare", "-rn", "true"]).returncode:
        pytest.skip("a network namespace cannot be had here")
    with tempfile.TemporaryDirectory() as home:  # short, since sockets' paths are limited
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        quiet = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
        inherited = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
        environment = inherited | quiet | {"HOME": home, "RAY_TMPDIR": home}
        command = ["unshare", "-rn", sys.executable, Path(__file__).with_name("isolated.py")]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, env=environment, **pipes) as host:

            def run(code, folder):
                print(
                    json.dumps([str(folder), PRELUDE + textwrap.dedent(code)]),
                    file=host.stdin,
                    flush=True,
                )
                printed, error = json.loads(host.stdout.readline())
                assert error is None, error
                return printed

            yield run


@pytest.fixture
def folder(tmp_path, colours):
    shutil.copy(colours, tmp_path / "m.onnx")
    (tmp_path / "in").mkdir()
    for number, colour in enumerate(np.random.default_rng(0).integers(0, 256, (40, 3))):
        Image.fromarray(clips.flat(colour)).save(tmp_path / f"in/{number}.png")
    (tmp_path / "in/bad.png").write_text("not a picture")
    clips.write(tmp_path / "a.mp4", [clips.flat((9 * n, 99, 0)) for n in range(25)])
    (tmp_path / "evo.toml").write_text(
        '[engines.a]\nmodel = "m.onnx"\npreprocess.color = "rgb"\npostprocess = "classify"'
    )
    return tmp_path


def comparable(rows):
    kept = ({**row, "timing": None, "error": bool(row["error"])} for row in rows)
    return sorted(kept, key=lambda row: (row["source"], row["frame"] or 0))


def lines(text):
    return [json.loads(line) for line in text.splitlines()]


def command(on_ray, folder, *arguments):
    return json.loads(
        on_ray(
            f"""
            words = [sys.executable, "-m", "evo", "run", *{arguments!r}, "--ray", ADDRESS]
            done = subprocess.run(words, capture_output=True, text=True)
            print(json.dumps([done.returncode, done.stdout, done.stderr]))
            """,
            folder,
        )
    )


@pytest.mark.ray
def test_a_task_from_the_configs_folder_reaches_the_actors(on_ray, folder):
    (folder / "site").mkdir()
    (folder / "site/brightest.py").write_text(
        "import evo\n"
        "class Channel(evo.Task):\n"
        "    def __call__(self, outputs, context):\n"
        "        return int(outputs['scores'].argmax())\n"
    )
    (folder / "site/evo.toml").write_text(
        '[engines.a]\nmodel = "../m.onnx"\npreprocess = {}\npostprocess = "brightest:Channel"'
    )
    Image.new("RGB", (9, 9), "blue").save(folder / "blue.png")
    _, printed, errors = command(on_ray, folder, "--config", "site/evo.toml", "blue.png", "--json")
    assert [row["value"] for row in lines(printed)] == [2], errors


@pytest.mark.ray
def test_two_actors_give_what_one_local_engine_does(on_ray, folder):
    arguments = "--config", "evo.toml", "in", "a.mp4", "none*.jpg"
    expected = comparable(lines(evo_command("run", *arguments, "--json", cwd=folder).stdout))
    assert (len(expected), sum(row["error"] for row in expected)) == (67, 2)
    status, printed, _ = command(on_ray, folder, *arguments, "--actors", "2", "--json")
    assert (status, comparable(lines(printed))) == (1, expected)
    command(on_ray, folder, *arguments, "--actors", "2", "-o", "out.parquet")
    assert comparable(parquet.read_table(folder / "out.parquet").to_pylist()) == expected


@pytest.mark.ray
def test_csv_from_ray_has_the_rows_of_a_local_run(on_ray, folder):
    arguments = "--config", "evo.toml", "in", "a.mp4"
    evo_command("run", *arguments, "-o", "local.csv", cwd=folder)
    command(on_ray, folder, *arguments, "-o", "ray.csv")
    local, remote = (
        # An error quotes its path, which Ray is given in full.
        sorted((folder / name).read_text("utf-8").replace(f"{folder}/", "").splitlines())
        for name in ("local.csv", "ray.csv")
    )
    assert len(local) > 60
    assert remote == local


@pytest.mark.ray
def test_simulation_is_off_unless_asked_for(on_ray, folder):
    arguments = "--config", "evo.toml", "in/1.png", "--devices", "FP16:MYRIAD"
    status, _, complaint = command(on_ray, folder, *arguments)
    assert (status, "Traceback" in complaint) == (2, False), complaint
    assert "error: An actor failed: MYRIAD is missing" in complaint


@pytest.mark.ray
def test_killing_an_actor_loses_and_duplicates_no_row(on_ray, folder):
    printed = on_ray(
        """
        marker = pathlib.Path("killed").absolute()
        def fatal_once(outputs, context):
            if context.frame.index == 12 and not marker.exists():
                marker.touch()
                os.kill(os.getpid(), 9)
            return os.getpid()
        rows = [{"path": os.path.abspath(x)} for x in ("a.mp4", *pathlib.Path("in").iterdir())]
        dataset = ray.data.from_items(rows, override_num_blocks=14)
        settings = {"preprocess": evo.Preprocess(), "postprocess": fatal_once}
        for row in evo.RayEngine.apply(dataset, "m.onnx", actors=2, **settings).take_all():
            print(json.dumps([os.path.basename(row["source"]), row["frame"], row["value"]]))
        """,
        folder,
    )
    expected = [(path.name, -1) for path in (folder / "in").iterdir()] + [
        ("a.mp4", n) for n in range(25)
    ]
    assert sorted((name, -1 if n is None else n) for name, n, _ in lines(printed)) == sorted(
        expected
    )
    assert (folder / "killed").exists()
    assert len({pid for *_, pid in lines(printed) if pid}) >= 2


@pytest.mark.ray
def test_retries_end(on_ray, folder):
    printed = on_ray(
        """
        log = pathlib.Path("deaths").absolute()
        def fatal(outputs, context):
            log.open("ab", buffering=0).write(b"died ")
            os.kill(os.getpid(), 9)
        dataset = ray.data.from_items([{"path": os.path.abspath("in/1.png")}])
        settings = {"preprocess": evo.Preprocess(), "postprocess": fatal}
        try:
            evo.RayEngine.apply(dataset, "m.onnx", actors=1, retries=1, **settings).take_all()
        except ray.exceptions.RayError:
            print("gave up")
        """,
        folder,
    )
    assert printed == "gave up\n"
    assert 1 <= len((folder / "deaths").read_text().split()) <= 2


@pytest.mark.ray
def test_an_actor_keeps_to_its_cpus_and_gpus(on_ray, folder):
    printed = on_ray(
        """
        @ray.remote
        class Reporter(evo.RayEngine):
            def report(self):
                return self._engine.plan.cpu_threads, os.environ["EVO_VISIBLE_GPUS"]
        for gpus in 0, 1:
            actor = Reporter.options(num_cpus=1, num_gpus=gpus).remote(os.path.abspath("m.onnx"))
            print(ray.get(actor.report.remote()))
            ray.kill(actor)
        """,
        folder,
    )
    assert printed == "(1, '')\n(1, '0')\n"


@pytest.mark.ray
def test_the_manuals_example_and_the_serve_sample(on_ray, tmp_path, built_in):
    built_in("resnet18")
    (tmp_path / "photos").mkdir()
    (
        shutil.copy(CAT, tmp_path / "photos/cat.png"),
        shutil.copy(COFFEE, tmp_path / "photos/coffee.png"),
    )
    [code] = re.findall(r"```python\n(.*?)```", (ROOT / "docs/ray.md").read_text(), re.DOTALL)
    assert "coffee.png espresso" in on_ray(code, tmp_path)
    pytest.importorskip("starlette")
    printed = on_ray(
        f"""
        import runpy, urllib.request
        from ray import serve
        serve.run(runpy.run_path({str(ROOT / "samples/ray_serve.py")!r})["app"])
        picture = pathlib.Path("photos/coffee.png").read_bytes()
        print(json.load(urllib.request.urlopen("http://127.0.0.1:8000", picture))[0]["label"])
        serve.shutdown()
        """,
        tmp_path,
    )
    assert printed.endswith("espresso\n")


def test_a_batch_of_pictures_keeps_its_own_columns_and_its_bad_rows(folder):
    engine = evo.RayEngine(folder / "m.onnx", preprocess=evo.Preprocess(), pixel_format="rgb")
    images = np.array([clips.flat((255, 0, 0)), None], object)
    columns = {"source": ["a", "b"], "frame": [7, 8], "camera": ["north", "south"]}
    columns["mask"] = [[[1, 2]], [[3, 4]]]
    batch = {name: np.array(each) for name, each in columns.items()}
    [table] = engine(batch | {"image": images, "time": np.array(["noon", "dusk"])})
    assert table["input_time"].to_pylist() == ["noon", "dusk"]
    [folders] = engine({"path": np.array(["", str(folder / "in")])})
    assert folders["error"].is_valid().to_pylist() == [True, True]
    with pytest.raises(evo.ConfigError, match="'camera' must be a numpy array"):
        engine({"path": ["a"], "camera": ["north"]}).send(None)
    engine._engine.close()
    assert table.select(list(columns)).to_pydict() == columns
    assert table["value"].to_pylist() == [{"scores": [5, 0, 0]}, None]
    assert table["error"].is_null().to_pylist() == [True, False]


def test_a_local_run_writes_the_same_parquet(folder):
    arguments = "run", "--config", "evo.toml", "in", "a.mp4"
    evo_command(*arguments, "-o", "out.parquet", cwd=folder)
    expected = comparable(lines(evo_command(*arguments, "--json", cwd=folder).stdout))
    assert comparable(parquet.read_table(folder / "out.parquet").to_pylist()) == expected


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--ray", "local"), "a running cluster's HOST:PORT"),
        (("--ray", "auto", "--annotate", "x"), "writes only rows"),
        (("--actors", "2"), "--actors needs --ray"),
    ],
)
def test_mistakes_are_caught_before_ray_is_asked(folder, flags, message):
    pytest.importorskip("ray")
    assert message in evo_command("run", "--config", "evo.toml", "in", *flags, cwd=folder).stderr


@pytest.mark.ray
@pytest.mark.parametrize("export", [exports.segmenter, exports.poser])
def test_masks_and_poses_from_a_models_own_task_are_those_of_a_local_run(on_ray, folder, export):
    export(folder / "yolo.onnx")
    arguments = "yolo.onnx", "in/1.png", "--backend", "onnxruntime", "--json"
    expected = comparable(lines(evo_command("run", *arguments, cwd=folder).stdout))
    assert expected[0]["value"][0]["label"] == "cat"
    _, printed, errors = command(on_ray, folder, *arguments)
    assert comparable(lines(printed)) == expected, errors
