"""What `evo run` writes, for odd file names and for runs that end early."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

import evo
from tests import clips
from tests.fakes import until
from tests.programs import evo_command

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's names and pipes")

FLAGS = "--color", "rgb", "--top", "1"


def start(*arguments, cwd, stderr=subprocess.DEVNULL):
    command = [sys.executable, "-m", "evo", "run", *map(str, arguments), *FLAGS]
    return subprocess.Popen(command, cwd=cwd, stdout=subprocess.PIPE, stderr=stderr)


def frame_count(path):
    return len(list(evo.open_source(path)))


@pytest.mark.parametrize(
    ("flags", "stderr"), [(["--json"], subprocess.DEVNULL), ([], subprocess.STDOUT)]
)
def test_outputs_are_kept_when_the_reader_of_the_rows_leaves(colours, tmp_path, flags, stderr):
    clips.write(tmp_path / "in.mp4", [clips.flat(0)] * 1000)
    outputs = "--annotate", "out.mp4", "--trace", "trace.json", "--tensors", "raw", *flags
    with start(colours, "in.mp4", "--live", *outputs, cwd=tmp_path, stderr=stderr) as run:
        for _ in range(4):
            run.stdout.readline()
        run.stdout.close()
    assert run.returncode == 141
    assert sorted(path.name for path in tmp_path.iterdir()) == [
        "in.mp4",
        "out.mp4",
        "raw",
        "trace.json",
    ]
    assert 3 <= frame_count(tmp_path / "out.mp4") == len([*tmp_path.glob("raw/in/*")]) < 1000
    events = json.loads((tmp_path / "trace.json").read_text())
    assert sum(event["name"] == "inference" for event in events) >= 3


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.parquet"])
def test_a_rows_file_is_kept_when_the_reader_of_the_errors_leaves(colours, tmp_path, name):
    parquet = pytest.importorskip("pyarrow.parquet")
    (tmp_path / name).write_text("old")
    with start(colours, "gone.png", "-o", name, cwd=tmp_path, stderr=subprocess.STDOUT) as run:
        run.stdout.close()
    if name.endswith("parquet"):
        [row] = parquet.read_table(tmp_path / name).to_pylist()
    else:
        row = json.loads((tmp_path / name).read_text())
    assert (row["source"], run.returncode) == ("gone.png", 141)


def test_a_clips_copy_is_finished_while_another_source_goes_on(colours, tmp_path):
    clips.write(tmp_path / "short.mp4", [clips.flat(0)])
    clips.write(tmp_path / "long.mp4", [clips.flat(0)] * 2, times=[0, 600])
    with start(colours, "short.mp4", "long.mp4", "--live", "--annotate", "o", cwd=tmp_path) as run:
        try:
            run.stdout.readline()
            until((tmp_path / "o/short.mp4").exists)
            assert (frame_count(tmp_path / "o/short.mp4"), run.poll()) == (1, None)
        finally:
            run.terminate()


def test_file_names_are_shown_whole_and_passwords_are_not(colours, tmp_path):
    image, empty, clip = "12:30:01@door.png", "my cam 12:45@door.png", "12:50@door.mp4"
    Image.new("RGB", (8, 8)).save(tmp_path / image)
    (tmp_path / empty).touch()
    clips.write(tmp_path / clip, [clips.flat(0)])
    mistyped = "me:hunter2@cam/1", "rtsp:/me:hunter2@cam/a.jpg", "me:hunter2@cam/live?x"
    inputs = image, empty, clip, clip, *mistyped
    done = evo_command("run", colours, *inputs, *FLAGS, "--json", cwd=tmp_path)
    sources = [json.loads(line)["source"] for line in done.stdout.splitlines()]
    masked = ["***@cam/***", "rtsp:/***@cam/***", "***@cam/***"]
    assert sorted(sources) == sorted([image, empty, clip, f"{clip} (2)", *masked])
    assert f"error: {empty} is empty." in done.stderr
    assert f"{clip} (2)" in done.stderr
    assert "hunter2" not in done.stdout + done.stderr


@pytest.mark.parametrize("rows", ["table", ".jsonl", ".parquet"])
def test_paths_need_not_be_utf8(colours, tmp_path, rows):
    parquet = pytest.importorskip("pyarrow.parquet")
    cafe = os.fsdecode(b"caf\xe9")
    folder = tmp_path / cafe
    folder.mkdir()
    Image.new("RGB", (8, 8), "blue").save(folder / f"{cafe}.png")
    clips.write(tmp_path / "clip.mp4", [clips.flat(0)] * 2).rename(folder / f"{cafe}.mp4")
    inputs = [f"{cafe}/{cafe}{suffix}" for suffix in (".png", ".mp4", ".mp4", "-gone.png")]
    flags = ["--annotate", folder / "drawn", "--tensors", folder / "raw"]
    flags += ["--trace", folder / f"{cafe}.json"]
    if rows != "table":
        flags += ["-o", folder / f"{cafe}{rows}"]
    done = evo_command("run", colours, *dict.fromkeys(inputs), *FLAGS, *flags, cwd=tmp_path)
    assert done.returncode == 1, done.stderr

    expected = [source.replace(cafe, r"caf\udce9") for source in inputs]
    if rows == "table":
        sources = [line.split()[0] for line in done.stdout.splitlines()[1:]]
    elif rows == ".parquet":
        with (folder / f"{cafe}.parquet").open("rb") as file:
            sources = parquet.read_table(file)["source"].to_pylist()
    else:
        lines = (folder / f"{cafe}.jsonl").read_text().splitlines()
        sources, expected = [json.loads(line)["source"] for line in lines], inputs
    assert sorted(sources) == sorted(expected)
    assert frame_count(folder / "drawn/caf_.mp4") == 2
    assert frame_count(folder / "drawn/caf_.png") == 1
    with np.load(folder / "raw/caf_.npz") as saved:
        assert saved["scores"].argmax() == 2
    events = json.loads((folder / f"{cafe}.json").read_text())
    assert f"{cafe}.png" in [event["name"] for event in events]
