"""Follows each page of docs/guides/ as a reader would, from top to bottom.

A TOML block that starts with a file's name is saved. A Python block is run, and must print what
its comments promise. In a console block each `$` line is run, and must show the lines below it,
except that `...` stands for anything, and percentages and decimals may differ. An `sh` block
installs something or uses another project's tool, and is not run.
"""

import ast
import contextlib
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from skimage import data as photos

from evo.models.lookup import find_model
from samples.photos import CAT, COFFEE
from tests import clips
from tests.programs import python

ROOT = Path(__file__).parents[1]
GUIDES = ROOT / "docs/guides"
OWN_MODEL, FASTER = "## Use your own model", "## Make it faster"


def pattern_of(shown):
    def line_pattern(line):
        pieces = re.split(r"(\.\.\.|\d+%|\d+\.\d+| +)", line)
        anything_like = [
            re.escape(piece) if index % 2 == 0 else {".": ".*", " ": " +"}.get(piece[0], r"[\d.%]+")
            for index, piece in enumerate(pieces)
        ]
        return "".join(anything_like)

    return re.compile(".*".join(line_pattern(line) for line in shown if line != "..."), re.DOTALL)


class Reader:
    def __init__(self, folder, stack):
        self.folder, self.stack = folder, stack
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]

    def follow(self, passage):
        blocks = re.findall(r"```(\w+)\n(.*?)```", passage, re.DOTALL)
        assert blocks
        for language, text in blocks:
            if language == "toml" and (name := re.match(r"# (\w+\.toml)\n", text)):
                (self.folder / name[1]).write_text(text, encoding="utf-8")
            elif language == "python":
                printed = python(text, cwd=self.folder)
                for promised in re.findall(r"print\(.*\)  # (.+)", text):
                    assert promised in printed
            elif language == "console":
                for step in re.split(r"(?m)^\$ ", text)[1:]:
                    command, *shown = step.splitlines()
                    self.type(command.replace(":8000", f":{self.port}"), shown)

    def type(self, command, shown):
        if command.startswith("evo serve"):
            server = self.start(f"{command} --port {self.port}")
            self.stack.callback(self.expect_clean_stop, server)
            self.read_until(server, [f"http://127.0.0.1:{self.port}"])
        elif shown[-1:] == ["^C"]:
            child = self.start(command)
            self.read_until(child, shown[:-1])
            child.send_signal(signal.SIGINT)
        else:
            child = self.start(command)
            printed = child.communicate()[0]
            assert child.returncode == 0, printed
            assert pattern_of(shown).search(printed), printed

    def start(self, command):
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        child = subprocess.Popen(
            ["sh", "-c", f"exec {command}"],
            cwd=self.folder,
            env=os.environ | {"PATH": path, "EVO_API_TOKEN": "", "no_proxy": "127.0.0.1"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
        )
        self.stack.enter_context(child)
        self.stack.callback(child.kill)
        return child

    def read_until(self, child, shown):
        printed = ""
        while not pattern_of(shown).search(printed):
            line = child.stdout.readline()
            assert line, printed
            printed += line

    def expect_clean_stop(self, server):
        server.send_signal(signal.SIGINT)
        printed = server.communicate()[0]
        assert server.returncode == 0, printed


@pytest.fixture
def folder(tmp_path):
    """A folder in a clone, with two photos."""
    (tmp_path / "samples").symlink_to(ROOT / "samples")
    folder = tmp_path / "tutorial"
    folder.mkdir()
    shutil.copy(CAT, folder / "cat.png"), shutil.copy(COFFEE, folder / "coffee.png")
    return folder


@pytest.fixture
def follow(folder):
    def follow(name, start="", end=None):
        text = (GUIDES / name).read_text(encoding="utf-8")
        with contextlib.ExitStack() as stack:
            Reader(folder, stack).follow(text[text.index(start) : end and text.index(end)])

    return follow


@pytest.fixture
def classifier(folder, built_in):
    """ResNet-18 as a bare export would have it: without metadata, and with a file of labels."""
    model = find_model(built_in("resnet18"))
    graph = model.load_graph()
    del graph.metadata_props[:]
    (folder / "model.onnx").write_bytes(graph.SerializeToString())
    (folder / "labels.txt").write_text(
        "\n".join(ast.literal_eval(model.metadata["names"]).values())
    )


def test_every_guide_is_followed():
    source = Path(__file__).read_text()
    assert [page.name for page in GUIDES.glob("*.md") if f'"{page.name}"' not in source] == []


def test_shown_output_is_matched_loosely_but_not_blindly():
    pattern = pattern_of(["a.png  cup 99%", "...", "4.2,in, ... 1 out"])
    assert pattern.search("a.png     cup 100%\nmore\n4.25,in, and 1 out")
    assert not pattern.search("a.png     cat 100%\nmore\n4.25,in, and 1 out")
    assert not pattern.search("a.png     cup 100%\nmore\n4.25,in, and 2 out")


@pytest.mark.slow
def test_tutorial(follow, folder, built_in):
    built_in("detr-resnet50")
    follow("tutorial.md", end=OWN_MODEL)
    assert (folder / "drawn/coffee.png").exists() and (folder / "drawn.mp4").exists()


@pytest.mark.slow
def test_guides_for_a_bare_export(follow, classifier):
    follow("tutorial.md", OWN_MODEL, FASTER)
    follow("from-onnxruntime.md")


@pytest.mark.slow
def test_coming_from_ultralytics(follow, folder, data):
    shutil.copy(data / "models/yolo11n_320.onnx", folder / "yolo11n.onnx")
    clips.write(folder / "clip.mp4", [photos.coffee()] * 3)
    follow("from-other-tools.md")


@pytest.mark.slow
def test_making_it_faster(follow, folder, data, built_in):
    built_in("resnet18")
    paths = sorted((data / "photos").iterdir())
    for name, chosen in ("photos", paths[:12]), ("other-photos", paths[12:16]):
        (folder / name).mkdir()
        for path in chosen:
            shutil.copy(path, folder / name)
    follow("tutorial.md", FASTER)
