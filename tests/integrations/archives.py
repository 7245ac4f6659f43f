"""A small archive of pictures and a video, and ways to compare the rows that runs give for it."""

import json
import shutil
from pathlib import Path

import numpy as np
from PIL import Image
from typer.testing import CliRunner

from evo.cli import app
from tests import clips


def write_archive(folder, model, monkeypatch):
    """Write 40 pictures, a bad one, a video, a model and its config, and work in their folder."""
    shutil.copy(model, folder / "m.onnx")
    (folder / "in").mkdir()
    for number, colour in enumerate(np.random.default_rng(0).integers(0, 256, (40, 3))):
        Image.fromarray(clips.flat(colour)).save(folder / f"in/{number}.png")
    (folder / "in/bad.png").write_text("not a picture")
    clips.write(folder / "a.mp4", [clips.flat((9 * n, 99, 0)) for n in range(25)])
    (folder / "evo.toml").write_text(
        '[engines.a]\nmodel = "m.onnx"\npreprocess.color = "rgb"\npostprocess = "classify"'
    )
    monkeypatch.chdir(folder)
    return folder


def run_command(*arguments):
    """Run `evo run` in this process. Evo's errors are raised."""
    CliRunner().invoke(app, ["run", *arguments], catch_exceptions=False)


def rows_of(*arguments):
    """Run `evo run` in this process, and return its rows, ready to compare."""
    run_command(*arguments, "-o", "rows.jsonl")
    return comparable(lines(Path("rows.jsonl").read_text("utf-8")))


def comparable(rows):
    kept = ({**row, "timing": None, "error": bool(row["error"])} for row in rows)
    return sorted(kept, key=lambda row: (row["source"], row["frame"] or 0))


def lines(text):
    return [json.loads(line) for line in text.splitlines()]
