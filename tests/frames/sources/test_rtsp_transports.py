"""RTSP over UDP and over TLS, against the mediamtx program."""

import contextlib
import os
import shutil
import socket
import subprocess
from pathlib import Path

import pytest

import evo
from evo.frames.sources.source import read_next
from tests.fakes import until

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not (shutil.which("mediamtx") and shutil.which("ffmpeg")),
        reason="needs mediamtx and ffmpeg",
    ),
]
CONFIG = Path(__file__).parents[3] / ".ci/mediamtx.yml"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def is_listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture
def camera(tmp_path):
    """Starts a server with these settings, publishes to it, and returns the stream's URL."""
    with contextlib.ExitStack() as stack:

        def run(command, **environment):
            process = subprocess.Popen(command.split(), cwd=tmp_path, env=os.environ | environment)
            stack.enter_context(process)
            stack.callback(process.kill)

        def start(scheme, transport, rate, **settings):
            port, rtp = free_port(), free_port() & ~1
            ports = {f"{scheme.upper()}ADDRESS": port, "RTPADDRESS": rtp, "RTCPADDRESS": rtp + 1}
            settings |= {name: f"127.0.0.1:{number}" for name, number in ports.items()}
            settings["RTSPTRANSPORTS"] = transport
            run(f"mediamtx {CONFIG}", **{f"MTX_{name}": settings[name] for name in settings})
            until(lambda: is_listening(port))
            url = f"{scheme}://tester:hunter2@127.0.0.1:{port}/door"
            run(f"""ffmpeg -v error -nostdin -re -f lavfi -i testsrc=160x120:{rate}:d=90
                -c:v libx264 -tune zerolatency -g {rate} -pix_fmt yuv420p
                -f rtsp -rtsp_transport {transport} {url}""")
            return url

        yield start


def errors_after_first_frame(source, frames):
    """Read until a frame's index reaches `frames`, and return the errors since the first one."""
    errors = []
    for _ in range(8):  # the stream may not be published yet
        if isinstance(read_next(source).content, evo.Frame):
            break
    else:
        pytest.fail("no frame came")
    while source.produced < frames:
        content = read_next(source).content
        errors += [content] if isinstance(content, Exception) else []
    return errors


@pytest.mark.parametrize(("transport", "rate"), [("udp", 10), ("tcp", 1)])
def test_a_server_with_only_udp_or_a_slow_camera_is_read(camera, transport, rate):
    with evo.open_source(camera("rtsp", transport, rate), timeout=2.5) as source:
        assert errors_after_first_frame(source, 8 * rate) == []
        assert source.live


def test_a_self_signed_camera_is_refused_until_it_is_trusted(tmp_path, camera):
    command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=door"
    command += " -keyout server.key -out server.crt"
    subprocess.run(command.split(), cwd=tmp_path, check=True, capture_output=True)
    url = camera("rtsps", "tcp", 10, RTSPENCRYPTION="strict")
    with evo.open_source(url) as source, pytest.raises(evo.FrameError, match="not trusted"):
        next(source)
    for verify in tmp_path / "server.crt", False:
        with evo.open_source(url, verify=verify) as source:
            assert errors_after_first_frame(source, 20) == []
