import os
import sys
from pathlib import Path

import pytest
from PIL import Image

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


def create(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True, parents=True)
        (folder / name).touch()


def expand_with_one_warning(pattern):
    with pytest.warns(evo.EvoWarning) as caught:
        names = [path.name for path in expand(str(pattern))]
    [warning] = caught
    return names, str(warning.message)


def test_one_warning_counts_everything_that_a_folder_leaves_out(tmp_path):
    create(tmp_path, "a.jpg", "b.avif", "c.mp4", "d.NEF", "e.jxl", "f.jxl", ".g.jpg", ".h/i.jpg")
    (tmp_path / "loop").symlink_to(tmp_path)
    os.mkfifo(tmp_path / "pipe.jpg")
    names, message = expand_with_one_warning(tmp_path)
    assert names == ["a.jpg", "b.avif"]
    for part in (
        *("1 video (c.mp4)", "1 raw photo (d.NEF)", "2 .jxl files (such as e.jxl)"),
        *("1 hidden file (.g.jpg)", "1 hidden folder (.h)", "1 linked folder (loop)"),
        "1 special file (pipe.jpg)",
    ):
        assert part in message


def test_the_summary_stays_short(tmp_path):
    create(tmp_path, "a.jpg", *(f"log.x{number}" for number in range(300)))
    _, message = expand_with_one_warning(tmp_path)
    assert message.endswith("292 of other kinds.")


def test_a_broken_link_is_listed_so_that_reading_it_fails(tmp_path):
    (tmp_path / "a.jpg").symlink_to(tmp_path / "gone.jpg")
    assert expand(str(tmp_path)) == [tmp_path / "a.jpg"]


def test_a_folder_of_heic_says_what_to_install(tmp_path, monkeypatch):
    create(tmp_path, "a.HEIC")
    monkeypatch.setitem(sys.modules, "pi_heif", None)
    with pytest.raises(evo.FrameError, match=r"1 HEIC photo \(a.HEIC\).*pip install .*pi-heif"):
        expand(str(tmp_path))


@pytest.mark.parametrize(
    ("pattern", "missed"),
    [
        ("*", ["1 folder (sub)", "1 hidden file (.c.jpg)"]),
        ("*.jpg", ["1 differently cased file (b.JPG)", "1 hidden file (.c.jpg)"]),
    ],
)
def test_a_glob_reports_its_near_misses(tmp_path, pattern, missed):
    create(tmp_path, "a.jpg", "b.JPG", ".c.jpg", "sub/d.jpg")
    _, message = expand_with_one_warning(tmp_path / pattern)
    assert all(part in message for part in missed)


@pytest.mark.parametrize("pattern", ["**", "**/*", "**/*.jpg", "*/*/*.jpg"])
def test_a_glob_that_misses_nothing_is_quiet(tmp_path, pattern):
    create(tmp_path, "x/y/a.jpg")
    assert expand(str(tmp_path / pattern)) == [tmp_path / "x/y/a.jpg"]


def test_a_glob_reports_an_unreadable_folder(tmp_path, monkeypatch):
    create(tmp_path, "open/a.jpg", "locked/b.jpg")
    scandir = os.scandir

    def refuse_locked(path):
        if Path(path).name == "locked":
            raise PermissionError(13, "Permission denied", path)
        return scandir(path)

    monkeypatch.setattr(os, "scandir", refuse_locked)
    monkeypatch.setattr(os, "access", lambda path, mode: Path(path).name != "locked")
    names, message = expand_with_one_warning(tmp_path / "*/*.jpg")
    assert names == ["a.jpg"]
    assert "locked: Permission denied" in message


def test_a_folder_whose_first_file_is_a_broken_link_is_read(tmp_path):
    (tmp_path / "a.png").symlink_to("gone.png")
    Image.new("RGB", (9, 9)).save(tmp_path / "b.png")
    source = evo.open_source(tmp_path)
    with pytest.raises(evo.FrameError, match=r"a\.png"):
        next(source)
    assert [frame.index for frame in source] == [1]
