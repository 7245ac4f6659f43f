"""The samples run, and so does each Python block in the README and the docs."""

import re
import shutil
from pathlib import Path

import pytest
from skimage import data as photos

import evo
from samples.photos import CAT, COFFEE
from tests import clips
from tests.marks import slow
from tests.programs import output_of, python, run_forked

ROOT = Path(__file__).parents[1]
SAMPLES = {
    "demo.py": r"(?s)coffee.png +CPU +\d+% +espresso\nrocket.jpg +MYRIAD \(simulated.*Drew .*cup",
    "instances.py": r"cat, on CPU .*\nespresso, on GPU \(simulated: True\)",
    "from_config.py": r"quick \['espresso'\]\ncareful \['espresso', ",
    "with_asyncio.py": r"coffee.png espresso",
    "split_model.py": r"ACME leaves 1 node to the CPU(.|\n)*espresso on ACME,EVE \(simulated",
    "concurrent_frames.py": r"\{'espresso': 10\}",
}
SLOW = {"demo.py", "from_config.py", "split_model.py"}  # which compile or quantise a large model
PAGES = [
    page
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md"))
    if "```python" in page.read_text() and page.name != "ray.md"  # see tests/serving/
]


def run_sample(name, *arguments, cwd):
    return output_of(ROOT / "samples" / name, *arguments, cwd=cwd, run=run_forked)


def test_every_sample_is_listed():
    assert {path.name for path in ROOT.glob("samples/*.py")} == {
        *SAMPLES,
        "count_visitors.py",
        "photos.py",
        "ray_serve.py",
        "tutorial_files.py",
        "two_cameras.py",
    }


@pytest.mark.parametrize("sample", [slow(name) if name in SLOW else name for name in SAMPLES])
@pytest.mark.usefixtures("no_compiling")
def test_sample(sample, built_in, tmp_path):
    built_in("resnet18"), built_in("resnet50"), built_in("detr-resnet50")
    assert re.search(SAMPLES[sample], run_sample(sample, cwd=tmp_path))


@pytest.mark.slow
@pytest.mark.usefixtures("no_compiling")
def test_two_cameras(data, built_in, tmp_path):
    built_in("resnet18")
    shutil.copy(ROOT / "samples/cameras.toml", tmp_path)
    shutil.copy(data / "models/yolox_nano.onnx", tmp_path)
    with evo.open_source(data / "video/cars.mp4") as frames:
        clips.write(tmp_path / "a.mp4", [f.to_array("rgb") for f in frames if 219 <= f.index < 223])
    printed = run_sample("two_cameras.py", "cameras.toml", "a.mp4", "a.mp4", cwd=tmp_path)
    assert len(re.findall(r"(?:north|south) \d: bus at \(\d+, \d+\) looks like \w", printed)) == 8


@pytest.mark.slow
@pytest.mark.usefixtures("no_compiling")
def test_count_visitors(data, tmp_path):
    with evo.open_source(data / "video/people.mp4") as frames:
        clips.write(tmp_path / "a.mp4", [f.to_array("rgb") for f in frames if 90 <= f.index < 101])
    model = data / "models/yolox_nano.onnx"
    printed = run_sample("count_visitors.py", "a.mp4", model, cwd=tmp_path)
    assert printed == "#1 left at 0.4 s, after 0.4 s\nVisits: 1\n"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page, built_in, tmp_path, request):
    """A page's blocks make one program. A TOML block that starts with its name is its file."""
    built_in("resnet18")
    shutil.copy(CAT, tmp_path / "cat.png"), shutil.copy(COFFEE, tmp_path / "coffee.png")
    clips.write(tmp_path / "clip.mp4", [photos.coffee()] * 3)
    text = page.read_text(encoding="utf-8")
    if '"detr-resnet50"' in text:
        built_in("detr-resnet50")
    for content, name in re.findall(r"```toml\n(# (\w+\.toml)\n.*?)```", text, re.DOTALL):
        (tmp_path / name).write_text(content, encoding="utf-8")
    code = "".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL))
    if page.name == "README.md":  # exactly as a new user runs it
        printed = python(code, cwd=tmp_path)
    else:
        request.getfixturevalue("no_compiling")
        printed = python(code, cwd=tmp_path, run=run_forked)
    assert printed
    for promised in re.findall(r"print\(.*\)  # (.+)", code):
        assert promised in printed
