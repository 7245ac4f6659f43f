import traceback
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest

import evo
from evo.cameras.config import read_camera
from evo.config.schema import read_cameras, read_config

PASSWORD = "p@ss/w:rd#?%41 é"
URL = "rtsp://me:hunter2@door/live"
AREA = [[0, 0], [0.2, 0], [0.2, 0.3]]


def read(**keys):
    return read_camera({"source": "a.mp4"} | keys, Path("site"), ["main"])


def test_a_password_with_reserved_characters_survives_and_is_not_shown(monkeypatch):
    monkeypatch.setenv("PASSWORD", PASSWORD)
    monkeypatch.setenv("HOST", "door:554")
    camera = read(source="rtsp://me:${PASSWORD}@${HOST}/live?key=${PASSWORD}")
    url = urlsplit(camera.source)
    assert (unquote(url.password), url.hostname, url.port) == (PASSWORD, "door", 554)
    assert unquote(url.query) == f"key={PASSWORD}"
    assert "p%40" not in repr(camera)


def test_settings_as_people_type_them_equal_clean_ones():
    typed = read(max_fps=" 5", motion="True", engine="main ", lines={"a": [["0", "9"], [9, 9]]})
    assert typed == read(motion=True, max_fps=5, lines={"a": [[0, 9], [9, 9]]}) != read()
    assert (typed.file, read(source="0").source) == (Path("site/a.mp4"), 0)


def test_a_shape_is_a_list_or_a_table():
    points = [[0, 0.5], [1, 0.5]]
    assert read(lines={"a": {"points": points}}) == read(lines={"a": points})


def test_a_zone_may_have_a_dwell_and_one_ignored_area_needs_no_list():
    camera = read(zones={"a": {"points": AREA, "dwell": "20"}, "b": AREA}, ignore=AREA)
    assert [zone.dwell for zone in camera.create_regions()] == [20, None]
    assert camera.ignore == read(ignore=[AREA]).ignore == (((0, 0), (0.2, 0), (0.2, 0.3)),)


@pytest.mark.parametrize("keys", [{"source": [URL]}, {"source": {"url": URL}}, {"sorce": URL}])
def test_no_message_or_cause_quotes_a_password(keys):
    with pytest.raises(evo.ConfigError) as caught:
        read(**keys)
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"zone": {}}, "did you mean 'zones'"),
        ({"engine": "mian"}, "unknown engine 'mian'"),
        ({"max_fps": 0}, "max_fps must be above 0"),
        ({"motion": "often"}, "motion must be true or false"),
        ({"track": {"score": 60}}, "score must be a finite number from 0 to 1"),
        ({"verify": "ca.pem"}, "ca.pem is no file"),
        ({"source": "rtsp://${DOOR"}, "a variable is written as"),
        ({"zones": {"a": [1, 2, 3]}}, "The zone 'a': a point is x and y"),
        ({"zones": {"a": {"point": []}}}, "did you mean 'points'"),
        ({"lines": {"a": [[0, 0], [5, 5], [9, 9]]}}, "The line 'a' needs two points"),
        ({"lines": {"a": {"points": [], "dwell": 2}}}, "line 'a': unknown key 'dwell'"),
        ({"zones": {"a": {"points": AREA, "dwell": 0}}}, "zone 'a': dwell must be above 0"),
        ({"width": 1.5}, "width must be a whole number, not 1.5"),
        ({"max_fps": True}, "max_fps must be a number, not True"),
        ({"ignore": [AREA, AREA[:2]]}, "The ignored area 2 needs three or more points"),
        ({"ignore": "left"}, "ignore is a list of areas"),
        ({"track": {"appearance": "mian"}}, "track: appearance: unknown engine 'mian'"),
        ({"track": {"attributes": ["main"]}}, "track: attributes: expected a table"),
        ({"track": {"remember": 9}}, "remember needs appearance"),
    ],
)
def test_a_mistake_is_named(keys, message):
    with pytest.raises(evo.ConfigError, match=message):
        read(**keys)


def test_engines_need_none_of_the_cameras_variables(tmp_path):
    path = tmp_path / "evo.yaml"
    path.write_text("engines: {a: {model: m.onnx}}\ncameras: {door: {source: '${EVO_UNSET}'}}")
    assert list(read_config(path).engines) == ["a"]
    with pytest.raises(evo.ConfigError, match="EVO_UNSET is not set"):
        read_cameras(path)
