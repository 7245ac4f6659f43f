"""The real rapidocr and nudenet, unchanged, give the same answers under `evo accelerate`."""

import os
import re

import pytest

from benchmarks.dropin import PEOPLE_AND_OTHERS, Program, compile_ahead, page

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]


@pytest.fixture
def python():
    if "EVO_TEST_PACKAGES" not in os.environ:
        pytest.skip("EVO_TEST_PACKAGES does not name a Python with Evo, rapidocr and nudenet")
    return os.environ["EVO_TEST_PACKAGES"]


def compare(package, cache, paths, python):
    """Check the answers. Return them, and each model's compiled calls and all its calls."""
    with Program(package, cache, python=python) as ours, Program(package, python=python) as plain:
        found, expected = ours.answer(paths), plain.answer(paths)
    for mine, theirs in zip(found, expected, strict=True):
        assert [x["class"] for x in mine] == [x["class"] for x in theirs]
        for one, other in zip(mine, theirs, strict=True):
            assert one["score"] == pytest.approx(other["score"], abs=1e-3)
            assert one["box"] == pytest.approx(other["box"], abs=1)
    counts = re.findall(r"(?m)^evo: \S+: (\d+) of (\d+) calls? ran compiled", ours.summary)
    return found, [(int(compiled), int(calls)) for compiled, calls in counts]


def test_nudenet(python, tmp_path):
    assert compare("nudenet", tmp_path, PEOPLE_AND_OTHERS, python)[1] == [(0, 4)]
    compile_ahead("nudenet", tmp_path, "FP32", PEOPLE_AND_OTHERS[:1], python)
    found, counts = compare("nudenet", tmp_path, PEOPLE_AND_OTHERS, python)
    assert counts == [(4, 4)]
    assert found[0][0]["class"] == "FACE_FEMALE"


def test_rapidocr(python, tmp_path):
    known, new = (page(tmp_path, number, (480, 320), lines=6) for number in range(2))
    compile_ahead("rapidocr", tmp_path / "cache", "FP32", [known], python)
    found, counts = compare("rapidocr", tmp_path / "cache", [known, new], python)
    assert all(len(lines) >= 6 for lines in found)
    detector, classifier, recogniser = counts
    assert detector == (2, 2) and classifier[0] == classifier[1] >= 2
    assert recogniser[0] >= 1  # the second page's widths are new
