import csv
import json
import re

import numpy as np
import pytest
from PIL import Image

import evo
from evo.engine.result import Timing
from evo.output.records import Record
from evo.output.spreadsheet import open_csv_file
from evo.tasks.detect import Detection
from tests.programs import evo_command

CAT = Detection((-1.5, 2, 3, 4), 0.5, 7, "кошка")


def record(value, source="a.png"):
    outputs = {"scores": np.zeros((1, 3))}
    return Record(source, evo.Result(outputs, value, "CPU", False, None, Timing()))


def read(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "rows.csv"


@pytest.fixture
def rows_of(path):
    def write_and_read(*records, postprocess=lambda outputs, context: None):
        with open_csv_file(path, postprocess) as writer:
            for item in records:
                writer.write(item)
        return read(path)

    return write_and_read


def test_each_object_has_a_row_and_so_has_each_frame_without_one(rows_of, path):
    failed = Record("b.png", error=evo.FrameError("It is empty."))
    rows_of(record([], "first.png"), failed, record([CAT, CAT]), record([], "last.png"))
    assert path.read_bytes().decode().split("\r\n") == [
        "\ufeffsource,frame,time,object,x1,y1,x2,y2,score,class_id,label,"
        "other,dropped,device,simulated,error",
        "first.png,,,,,,,,,,,,0,CPU,false,",
        "b.png,,,,,,,,,,,,0,,,It is empty.",
        "a.png,,,0,-1.5,2,3,4,0.5,7,кошка,,0,CPU,false,",
        "a.png,,,1,-1.5,2,3,4,0.5,7,кошка,,0,CPU,false,",
        "last.png,,,,,,,,,,,,0,CPU,false,",
        "",
    ]


def test_a_run_that_finds_nothing_has_a_detectors_columns(rows_of):
    assert list(rows_of(record([]))[0]) == list(rows_of(record([CAT]))[0])


@pytest.mark.parametrize(
    "text",
    ["=1+1", "+1", "-2+3", "@SUM(A1)", "\t=1", "\r=1", " =1", "\uff1d1", "a;=1", 'a;"=1', "a\n=1"],
)
def test_text_never_starts_a_formula(rows_of, path, text):
    found = record([{"label": text, text: -1, "list": [text]}], source=text)
    rows = rows_of(found, Record(text, error=evo.FrameError(text)))
    assert rows[0]["label"].replace("'", "") == text
    assert json.loads(rows[0]["list"]) == [text]
    assert rows[0][rows[0]["label"]] == "-1"
    pieces = re.split(r"[,;\t\r\n]", path.read_text("utf-8-sig"))
    risky = [piece for piece in pieces if re.match('[ "]*[-=+@\uff1d]', piece)]
    assert risky == ["-1"]


def test_corners_get_columns(rows_of):
    [row] = rows_of(record([{"corners": np.arange(8.0).reshape(4, 2), "angle": 0.5}]))
    names = [f"corner_{index}_{axis}" for index in range(4) for axis in "xy"]
    assert [float(row[name]) for name in names] == list(range(8))
    assert "corners" not in row


def test_keypoints_get_columns_and_a_mask_stays_json(rows_of):
    mask = {"size": [2, 2], "counts": "0;=@"}
    [row] = rows_of(record([{"keypoints": np.array([[1, 2, 0.5], [3, 4, np.nan]]), "mask": mask}]))
    assert (row["keypoint_1_y"], row["keypoint_1_confidence"]) == ("4.0", "")
    assert json.loads(row["mask"]) == mask


@pytest.mark.parametrize(
    ("value", "cells"),
    [
        (np.array([0.5, -0.25]), {"value_0": "0.5", "value_1": "-0.25"}),
        (0, {"value": "0", "object": "0"}),
        (['a,"b"\nc'], {"value": 'a,"b"\nc'}),
        ([[1, 2], [3, 4]], {"value": "[[1,2],[3,4]]"}),
        ({"time": 5, "error": True}, {"value_time": "5", "value_error": "true", "error": ""}),
    ],
)
def test_a_users_own_values(rows_of, value, cells):
    [row] = rows_of(record(value))
    assert {name: row[name] for name in cells} == cells


def test_a_pixel_map_has_a_row_for_each_class(rows_of):
    task = evo.PixelMap(labels=["sky", "road"])
    rows = rows_of(record(np.array([[0, 1], [1, 1]])), postprocess=task)
    assert [(row["label"], row["share"]) for row in rows] == [("road", "0.75"), ("sky", "0.25")]
    [matte] = rows_of(record(np.eye(2, dtype=np.float32)), postprocess=task)
    assert (matte["mean"], "png" in matte) == ("0.5", False)


def test_fields_that_come_later_are_kept(rows_of):
    _, row = rows_of(record({"a": 1}), record({"b": 2}))
    assert (row["a"], json.loads(row["other"])) == ("", {"b": 2})


@pytest.mark.parametrize("value", ["=a" * 20_000, "😀" * 20_000, [[0.5, 1]] * 9000], ids=range(3))
def test_a_value_too_long_for_a_cell_is_kept_in_a_file(rows_of, path, value):
    [row] = rows_of(record({"long": value, "count": 1}))
    assert (row["long"].startswith("rows.values/"), row["count"]) == (True, "1")
    text = (path.parent / row["long"]).read_text(encoding="utf-8")
    assert (text if isinstance(value, str) else json.loads(text)) == value


def test_without_a_task_the_outputs_are_named(rows_of):
    with pytest.warns(evo.EvoWarning, match="--tensors"):
        [row] = rows_of(record(None), postprocess=None)
    assert row["outputs"] == "scores (1, 3)"


@pytest.mark.parametrize("value", [[], [CAT]])
def test_an_interrupt_keeps_the_rows(path, value):
    def write_one_and_stop():
        with open_csv_file(path, evo.Detect("yolox")) as writer:
            writer.write(record(value))
            raise KeyboardInterrupt

    path.write_text("old")
    with pytest.raises(KeyboardInterrupt):
        write_one_and_stop()
    assert [row["source"] for row in read(path)] == ["a.png"]


def test_the_command_picks_csv_by_the_extension(colours, tmp_path):
    Image.new("RGB", (8, 8), "blue").save(tmp_path / "=é.png")
    flags = "--color", "rgb", "--top", "2", "-o", "rows.CSV"
    done = evo_command("run", colours, "=é.png", "gone.png", *flags, cwd=tmp_path)
    assert (done.returncode, done.stdout) == (1, "")
    best, second, failed = sorted(read(tmp_path / "rows.CSV"), key=lambda row: row["source"])
    assert (best["source"], best["class_id"], second["object"]) == ("'=é.png", "2", "1")
    assert "gone.png" in failed["error"]
