import os
from pathlib import Path

import pytest

import evo
from evo.frames.files import expand


def test_a_folder_is_listed_in_natural_order_without_hidden_files(tmp_path):
    wanted = ["2.png", "10.PNG", "a/9.jpg", "a.png", "B.png", "b.png", "d2/x.png", "d10.png/x.png"]
    for name in *wanted, ".x.png", ".git/x.png", "a/notes.txt", "a/clip.mp4":
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    if (tmp_path / "b.png").samefile(tmp_path / "B.png"):
        wanted.remove("b.png")
    with pytest.warns(evo.EvoWarning):
        assert expand(str(tmp_path)) == [tmp_path / name for name in wanted]


def test_an_unreadable_subfolder_is_named_in_a_warning(tmp_path, monkeypatch):
    (tmp_path / "locked").mkdir()
    (tmp_path / "a.png").touch()
    scandir = os.scandir

    def refuse_locked(path):  # permissions would not stop root
        if Path(path).name == "locked":
            raise PermissionError(13, "Permission denied", path)
        return scandir(path)

    monkeypatch.setattr(os, "scandir", refuse_locked)
    with pytest.warns(UserWarning, match="locked: Permission denied"):
        assert expand(str(tmp_path)) == [tmp_path / "a.png"]
