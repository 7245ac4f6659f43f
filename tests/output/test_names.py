from pathlib import Path

import pytest

from evo.errors import ConfigError
from evo.output.names import OutputNamer
from evo.output.overwrite_guard import check_no_overwrite


def test_equal_names_are_numbered_with_one_lookup_each(tmp_path, monkeypatch):
    namer, lookups = OutputNamer(tmp_path), []
    monkeypatch.setattr(Path, "resolve", lambda path: lookups.append(path) or path)
    names = [namer.new_path(f"day{day}/snap.png", ".png").name for day in range(200)]
    assert names == ["snap.png", *(f"snap-{copy}.png" for copy in range(2, 201))]
    assert len(lookups) == 200


def test_a_name_is_never_an_inputs_or_an_earlier_ones_in_any_case(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path)
    namer = OutputNamer(tmp_path, [tmp_path / "link/a.png"])
    names = [namer.new_path(source, ".png").name for source in ("a-3.png", "a.png", "A.png")]
    assert names == ["a-3.png", "a-2.png", "A-4.png"]


def test_a_url_gives_its_host_and_the_number_of_its_rows(tmp_path):
    sources = "rtsp://***@door:554/*** (2)", "rtsp://***@door:554/***", "rtsp://me:pw@yard/pw?p=pw"
    namer = OutputNamer(tmp_path)
    names = [namer.new_path(source, ".mp4").name for source in sources]
    assert names == ["door_554-2.mp4", "door_554.mp4", "yard.mp4"]


@pytest.mark.parametrize("name", ["a.png", "link.png", "folder/a.png", "sub/../a.png"])
def test_an_input_is_protected_under_any_of_its_names(tmp_path, name):
    (tmp_path / "a.png").touch()
    (tmp_path / "sub").mkdir()
    (tmp_path / "link.png").symlink_to("a.png")
    (tmp_path / "folder").symlink_to(tmp_path)
    check_no_overwrite({"--output": tmp_path / "b.png"}, [tmp_path / name])
    for output, source in ("a.png", name), (name, "a.png"):
        with pytest.raises(ConfigError, match="would overwrite an input"):
            check_no_overwrite({"--output": tmp_path / output}, [tmp_path / source])
