"""Each folder's files were written by the commit that it is named after.

`evo tune` wrote tuned.toml for net.onnx, and `evo run` the rows for a red picture with that config.
`evo calibrate` wrote profile.toml, on a busy machine, so its figures mean nothing.
"""

import csv
import json
import shutil
from pathlib import Path

import pytest
from PIL import Image

import evo
from evo.cameras.tracking.events import Event
from evo.output.events import open_events_file
from tests.programs import evo_command

HERE = Path(__file__).parent


@pytest.fixture(params=["08c10a6", "792c915"])
def folder(request, tmp_path):
    shutil.copytree(HERE / request.param, tmp_path, dirs_exist_ok=True)
    shutil.copy(HERE / "net.onnx", tmp_path)
    Image.new("RGB", (24, 24), "red").save(tmp_path / "red.png")
    return tmp_path


def save_as(path, encoding):
    path.write_text(path.read_text(), encoding, newline="\r\n")
    return path


def read_rows(path):
    if path.suffix == ".parquet":
        return pytest.importorskip("pyarrow.parquet").read_table(path).to_pylist()
    lines = path.read_text("utf-8-sig").splitlines()
    return list(csv.DictReader(lines) if path.suffix == ".csv" else map(json.loads, lines))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_tuned_config_gives_the_same_answers(folder, encoding):
    [row] = read_rows(folder / "rows.jsonl")
    with evo.load_config(save_as(folder / "tuned.toml", encoding)) as engines:
        found = engines["main"].infer(folder / "red.png").value
    assert [(each.label, each.score) for each in found] == [
        (each["label"], pytest.approx(each["score"], abs=1e-4)) for each in row["value"]
    ]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_calibrated_profile_gives_an_estimate(folder, encoding):
    profile = save_as(folder / "profile.toml", encoding)
    arguments = "estimate", folder / "net.onnx", "--devices", "FP32:CPU", "--json"
    done = evo_command(*arguments, "--profile", profile)
    assert done.returncode == 0, done.stderr
    assert done.stdout != evo_command(*arguments).stdout


@pytest.mark.parametrize("suffix", [".jsonl", ".csv", ".parquet"])
def test_new_rows_have_every_column_of_the_old_so_both_read_as_one_table(folder, suffix):
    if not (folder / f"rows{suffix}").exists():
        pytest.skip("this commit did not write that format")
    old = read_rows(folder / f"rows{suffix}")
    flags = "--config", "tuned.toml", "--backend", "onnxruntime", "--output", f"new{suffix}"
    assert evo_command("run", "red.png", *flags, cwd=folder).returncode == 0
    for before, now in zip(old, read_rows(folder / f"new{suffix}"), strict=True):
        types = {name: type(value) for name, value in before.items()}
        assert {name: type(now[name]) for name in before} == types


@pytest.mark.parametrize("name", ["events.csv", "events.jsonl"])
def test_a_live_run_adds_to_an_events_file(tmp_path, name):
    path = Path(shutil.copy(HERE / "792c915" / name, tmp_path))
    [old] = read_rows(path)
    with open_events_file(path, append=True) as write:
        write(Event("door", 1.5, "table", "leave", 7, "person", 2.25, "2026-01-01T00:00:01.500Z"))
    kept, added = read_rows(path)
    assert kept == old == {name: added[name] for name in old}
    assert None not in added  # which would hold the cells that have no heading
