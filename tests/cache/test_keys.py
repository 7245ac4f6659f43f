import compileall
import shutil
import sys
from pathlib import Path

import pytest

import evo
from evo import cache
from evo.cache import keys


def version_of(package, monkeypatch):
    monkeypatch.setattr(keys.resources, "files", lambda name: package)
    return keys.evo_version.__wrapped__()


@pytest.fixture
def package(tmp_path):
    (folder := tmp_path / "evo" / "precision").mkdir(parents=True)
    (folder.parent / "__init__.py").touch()
    (folder / "quantiser.py").write_text("steps = 1")
    return folder.parent


@pytest.mark.parametrize("maker", ["evo_version", "library_versions"])
def test_a_key_changes_with_its_maker_and_a_digest_never_does(monkeypatch, maker):
    before = cache.key_of("a")
    assert cache.key_of("a") == before != cache.key_of("b")
    monkeypatch.setattr(keys, maker, lambda: "another")
    assert cache.key_of("a") != before
    assert cache.digest("a") == "96490348c0c123ca5faedcbb36dd498a"


def test_the_version_follows_the_source_and_not_its_place(package, tmp_path, monkeypatch):
    before = version_of(package, monkeypatch)
    compileall.compile_dir(package, quiet=1)
    assert version_of(shutil.copytree(package, tmp_path / "copy"), monkeypatch) == before
    (package / "precision/quantiser.py").write_text("steps = 2")
    assert version_of(package, monkeypatch) != before


def test_without_source_the_version_follows_the_bytecode(package, monkeypatch):
    (package / "__init__.py").rename(package / "__init__.pyc")
    code = (package / "precision/quantiser.py").rename(package / "precision/quantiser.pyc")
    before = version_of(package, monkeypatch)
    code.write_text("other")
    assert version_of(package, monkeypatch) != before


def test_a_frozen_programs_version_follows_its_executable(tmp_path, monkeypatch):
    (data := tmp_path / "evo").mkdir()
    (data / "driver.ll").write_text("unchanged")
    monkeypatch.setattr(sys, "executable", str(program := tmp_path / "app"))
    program.write_text("one build")
    before = version_of(data, monkeypatch)
    program.write_text("the next")
    assert version_of(data, monkeypatch) != before


@pytest.mark.parametrize("name", ["llvmlite", "numpy", "onnx", "onnxruntime"])
def test_the_libraries_versions_are_the_ones_that_they_report(name):
    assert f"{name}-{__import__(name).__version__}.dist-info" in keys.library_versions()


def test_every_kind_of_code_in_the_package_counts():
    counted = {Path(str(file)).suffix for file in keys._code_files(Path(evo.__file__).parent)}
    assert counted == {".py", ".ll"}
