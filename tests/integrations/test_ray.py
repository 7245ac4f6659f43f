"""A real Ray, in a network namespace with nothing but loopback, and with its probes turned off.

Each actor and each driver takes seconds to start, so a test here checks several facts in one run.
What needs no cluster is in test_ray_rows.py.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import pytest

from samples.photos import CAT, COFFEE
from tests.integrations.archives import comparable, lines, rows_of, write_archive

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
        inherited.pop("CUDA_VISIBLE_DEVICES", None)  # it would limit the GPUs that are declared
        folders = {"HOME": home, "RAY_TMPDIR": home}
        environment = inherited | quiet | folders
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
def folder(tmp_path, colours, monkeypatch):
    return write_archive(tmp_path, colours, monkeypatch)


# A task that notes the GPUs of each actor, and holds the first until the second has work too.
WITNESS = """
import os, pathlib, time, evo

class Channel(evo.Task):
    def __call__(self, outputs, context):
        notes = pathlib.Path(NOTES)
        if notes.exists():
            gpus = os.environ["CUDA_VISIBLE_DEVICES"], os.environ["EVO_VISIBLE_GPUS"]
            (notes / " as ".join(gpus)).touch()
            deadline = time.monotonic() + 200  # only ever catches a hang
            while len(os.listdir(notes)) < 2 and time.monotonic() < deadline:
                time.sleep(0.05)
        return int(outputs["scores"].argmax())
"""


@pytest.mark.ray
def test_two_actors_with_a_gpu_each_give_what_one_local_engine_does(on_ray, folder):
    (folder / "site").mkdir()
    (folder / "site/witness.py").write_text(f"NOTES = {str(folder / 'notes')!r}\n{WITNESS}")
    (folder / "site/evo.toml").write_text(
        '[engines.a]\nmodel = "../m.onnx"\npreprocess = {}\npostprocess = "witness:Channel"'
    )
    arguments = "--config", "site/evo.toml", "in", "a.mp4", "none*.jpg"
    expected = rows_of(*arguments)
    assert (len(expected), sum(row["error"] for row in expected)) == (67, 2)
    assert {row["value"] for row in expected} == {0, 1, 2, None}
    (folder / "notes").mkdir()
    printed = on_ray(
        f"""
        words = [sys.executable, "-m", "evo", "run", *{arguments!r}, "--ray", ADDRESS]
        words += "--json", "--actors", "2", "--num-gpus", "1"
        done = subprocess.run(words, capture_output=True, text=True)
        print(json.dumps([done.returncode, done.stdout, done.stderr]))
        """,
        folder,
    )
    status, rows, complaint = json.loads(printed)
    assert (status, comparable(lines(rows))) == (1, expected), complaint
    assert sorted(note.name for note in (folder / "notes").iterdir()) == ["0 as 0", "1 as 1"]


@pytest.mark.ray
def test_simulation_is_off_unless_asked_for(on_ray, folder):
    printed = on_ray(
        """
        import logging, tempfile
        from unittest.mock import patch
        from evo.cli import app

        words = "run --config evo.toml in/1.png --devices FP16:MYRIAD --ray".split()
        # The command shares this process's connection, and its standard error goes to a file.
        with patch("ray.init"), patch("ray.shutdown"), tempfile.TemporaryFile("w+") as errors:
            original = os.dup(2)
            os.dup2(errors.fileno(), 2)
            try:
                app([*words, ADDRESS])
            except evo.DeviceError as error:
                errors.seek(0)
                print(errors.read(), error)
            finally:
                os.dup2(original, 2)
        """,
        folder,
    )
    assert "An actor failed: MYRIAD is missing" in printed
    assert "Traceback" not in printed


@pytest.mark.ray
def test_a_killed_actor_keeps_its_resources_and_loses_and_repeats_no_row(on_ray, folder):
    printed = on_ray(
        """
        marker = pathlib.Path("killed").absolute()
        def fatal_once(outputs, context):
            if context.frame.index == 12 and not marker.exists():
                marker.write_text(str(os.getpid()))
                os.kill(os.getpid(), 9)
            return f"{os.getpid()} {os.environ['THREADS']} [{os.environ['EVO_VISIBLE_GPUS']}]"
        class Reporter(evo.RayEngine):
            def __init__(self, **arguments):
                os.environ["EVO_VISIBLE_GPUS"] = "0"
                super().__init__(**arguments)
                os.environ["THREADS"] = str(self._engine.plan.cpu_threads)
        paths = sorted(pathlib.Path("in").iterdir())
        paths.insert(20, "a.mp4")
        rows = [{"path": os.path.abspath(path)} for path in paths]
        dataset = ray.data.from_items(rows, override_num_blocks=14)
        settings = {"preprocess": evo.Preprocess(), "postprocess": fatal_once}
        for row in Reporter.apply(dataset, "m.onnx", actors=1, **settings).take_all():
            print(json.dumps([os.path.basename(row["source"]), row["frame"] or 0, row["value"]]))
        """,
        folder,
    )
    expected = [[path.name, 0] for path in (folder / "in").iterdir()]
    expected += [["a.mp4", frame] for frame in range(25)]
    assert sorted(row[:2] for row in lines(printed)) == sorted(expected)
    reports = dict(value.split(" ", 1) for *_, value in lines(printed) if value)
    assert (folder / "killed").read_text() in reports
    assert list(reports.values()) == ["1 []", "1 []"]  # one thread and no GPU, in two processes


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
            evo.RayEngine.apply(dataset, "m.onnx", actors=1, retries=0, **settings).take_all()
        except ray.exceptions.RayError:
            print("gave up")
        """,
        folder,
    )
    assert (printed, (folder / "deaths").read_text()) == ("gave up\n", "died ")


@pytest.mark.ray
def test_the_manuals_example_and_the_serve_sample(on_ray, tmp_path, built_in):
    built_in("resnet18")
    (tmp_path / "photos").mkdir()
    shutil.copy(CAT, tmp_path / "photos/cat.png")
    shutil.copy(COFFEE, tmp_path / "photos/coffee.png")
    [code] = re.findall(r"```python\n(.*?)```", (ROOT / "docs/ray.md").read_text(), re.DOTALL)
    assert "coffee.png espresso" in on_ray(code.replace("actors=2", "actors=1"), tmp_path)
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
