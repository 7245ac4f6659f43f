"""Passwords and webcams' options."""

import base64
import sys
import types

import av
import pytest

import evo
from evo.frames.sources.credentials import escape_password
from tests import clips


@pytest.fixture
def clip(tmp_path):
    return clips.write(tmp_path / "a.mp4", [clips.flat(9)] * 3)


@pytest.mark.parametrize(
    "password", ["p#ss", "12#34", "a/b?c", "p@ss", "p@s#s", "a b+c:d&e", "é#%41"]
)
def test_a_password_works_as_it_is_typed(clip, serve, password):
    expected = "Basic " + base64.b64encode(f"me:{password}".encode()).decode()

    def demand_password(request):
        if request.headers["Authorization"] == expected:
            return False
        request.send_response(401)
        request.send_header("WWW-Authenticate", 'Basic realm="door"')
        request.end_headers()
        return True

    host = serve(demand_password).removeprefix("http://")
    source = evo.open_source(f"http://me:{password}@{host}/a.mp4")
    assert len(list(source)) == 3
    assert source.name in (f"http://***@{host}/***", "http://***")


@pytest.mark.parametrize(
    "url", ["http://cam:80/a@b", "rtsp://a:b@cam/x@y", "http://[::1]:80/a@b", "rtsp://a:p%23@cam/1"]
)
def test_a_valid_url_is_left_alone(url):
    assert escape_password(url) == url


def test_an_unclear_password_gets_advice(serve):
    with pytest.raises(evo.ConfigError, match="# as %23") as caught:
        escape_password("rtsp://me:hun#ter@x/two@cam/1")
    assert "ter" not in str(caught.value)
    with pytest.raises(evo.FrameError, match=r"404.*/ as %2F"):
        evo.open_source(f"{serve()}/rest@cam/1", live=False)  # as if the port began a password


@pytest.fixture
def webcam(clip, monkeypatch):
    """Stands a clip in for a webcam that is not ready at first, and records how it is opened."""
    opened, real_open = types.SimpleNamespace(), av.open

    class Webcam:
        def __init__(self, url, mode, format, container_options, **_):
            opened.driver, opened.options = format, container_options
            self.container, self.is_ready = real_open(clip), False

        def __getattr__(self, name):
            return getattr(self.container, name)

        def __enter__(self):
            return self

        def __exit__(self, *_):
            self.container.close()

        def demux(self):
            if not self.is_ready:
                self.is_ready = True
                raise av.BlockingIOError(11, "Resource temporarily unavailable")
            return self.container.demux()

    monkeypatch.setattr(av, "open", Webcam)
    return opened


@pytest.mark.parametrize(
    ("platform", "given", "driver", "options"),
    [
        ("linux", {}, "v4l2", {}),
        ("linux", {"fps": 30.0}, "v4l2", {"framerate": "30"}),
        ("linux", {"width": 64, "height": 48}, "v4l2", {"video_size": "64x48"}),
        ("darwin", {}, "avfoundation", {"framerate": "30"}),
        ("darwin", {"fps": 7.5}, "avfoundation", {"framerate": "7.5"}),
    ],
)
def test_a_webcam_is_asked_for_what_was_given(
    webcam, monkeypatch, caplog, platform, given, driver, options
):
    monkeypatch.setattr(sys, "platform", platform)
    assert len(list(evo.open_source(0, live=False, **given))) == 3
    assert (webcam.driver, webcam.options, caplog.text) == (driver, options, "")


def test_a_webcam_that_gives_another_size_gets_a_warning(webcam, caplog):
    list(evo.open_source(0, live=False, width=640, height=480))
    assert caplog.text.count("gives 64x48, not 640x480") == 1
    with pytest.raises(evo.ConfigError, match="both its width and its height"):
        evo.open_source(0, width=640)
