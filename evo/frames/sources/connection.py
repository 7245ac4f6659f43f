"""The opening of video files, network streams and webcams with PyAV.

FFmpeg's errors quote the URL, password and all. So each is turned into a FrameError that holds
only its reason, and that is raised outside the handler, where it has no link to the original.
"""

import contextlib
import errno
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter
from typing import Any

import av
from av.container import InputContainer

from evo._util import limits
from evo._util.text import redacted, redacted_url
from evo.errors import EvoError, FrameError
from evo.frames.images import read_file
from evo.frames.sources import av_frames, credentials, srt
from evo.frames.sources.certificates import (
    Trust,
    UntrustedError,
    check_server,
    find_trust,
    no_verify_advice,
)
from evo.frames.sources.hls_fetching import PlaylistFetcher
from evo.frames.sources.http_body import HttpBody
from evo.frames.sources.http_client import FetchError, HttpClient
from evo.frames.sources.settings import DEFAULT_FPS, VideoSettings

_WEBCAM_DRIVERS = {"linux": "v4l2", "darwin": "avfoundation", "win32": "dshow"}
# PyAV 18 fails on tags that are not UTF-8 unless told. Later versions have no such argument.
_IGNORE_BAD_METADATA: dict[str, Any] = (
    {"metadata_errors": "ignore"} if av.__version__.startswith("18.") else {}
)
_MAX_DOWNLOAD_BYTES = 8 * limits.PIXELS  # the largest picture, as uncompressed 16-bit RGBA
_MAX_SEGMENT_S = 30.0  # live HLS is silent between its segments
_HLS_OPTIONS = {
    "http_persistent": "0",  # which works with FFmpeg's own connections only
    "http_multiple": "0",
    "m3u8_hold_counters": "8",  # reloads without a new segment, at two for each segment's length
}
# By default, FFmpeg reads 5 s of video, or 20 frames without timestamps, before it opens a stream.
_SHORT_PROBE = {"analyzeduration": "1000000", "fpsprobesize": "3"}
_MAX_PROBED_FRAMES = 12
# The protocols that pass FFmpeg's TLS options on, and the formats that open no other address.
_CHECKED_SCHEMES = ("rtsp", "rtsps", "rtmps", "tls")
_SELF_CONTAINED_FORMATS = ",".join(sorted(av.formats_available - {"hls", "dash", "imf", "concat"}))
_NETWORK_PROBE = _SHORT_PROBE | {"format_whitelist": _SELF_CONTAINED_FORMATS}
_DEFAULT_RATE = {"framerate": f"{DEFAULT_FPS:g}"}  # for raw H.264 or HEVC that states none


class PhotoError(FrameError):
    """The address holds a photo, which only the image decoder can read whole."""


@dataclass(frozen=True)
class Connection:
    """An open container, and what must be closed with it."""

    container: InputContainer
    resources: contextlib.ExitStack
    timeout: float | None  # the seconds to wait for video; None for a local file
    playlist: PlaylistFetcher | None = None
    body: HttpBody | None = None


class Connector:
    """Opens one address, as often as asked, and remembers what it learns about the server."""

    def __init__(self, address: str, settings: VideoSettings, webcam: bool = False) -> None:
        self._scheme = address.partition("://")[0].lower() if "://" in address else None
        self.name = redacted_url(address) if self._scheme else redacted(address)
        self.settings = settings
        self.is_webcam = webcam
        self._advice = credentials.password_advice(address)
        self._address = credentials.escape_password(address)
        if self._scheme:  # FFmpeg knows protocols in lower case only
            self._address = self._scheme + self._address[len(self._scheme) :]
        self._is_http = self._scheme in ("http", "https")
        self._is_hls = self._is_http and address.partition("?")[0].lower().endswith(".m3u8")

    @property
    def is_repeatable(self) -> bool:
        """Whether a recording at this address can be read twice, as one in a pipe cannot."""
        return self._scheme is not None or Path(self._address).is_file()

    def connect(self) -> Connection:
        """Open the address, or raise a FrameError that says why it cannot be."""
        with contextlib.ExitStack() as resources:
            playlist = body = None
            if self._is_http and not self._is_hls:
                body = resources.enter_context(contextlib.closing(self._get()))
                self._is_hls = body.starts_with(b"#EXTM3U")
            if self._is_hls:
                playlist, body = PlaylistFetcher(self._client()), None
                container = self._open_playlist(playlist, resources)
            elif body:
                container = resources.enter_context(self._open_body(body))
            else:
                container = self._open_or_explain(resources)
            if refusal := av_frames.refusal_reason(container):
                raise FrameError(f"Cannot open {self.name}: {refusal}.")
            if av_frames.is_photo(container):
                raise PhotoError(
                    f"Cannot open {self.name}: it is a photo that may be stored as tiles or "
                    "behind a preview; give it as an image."
                )
            return Connection(container, resources.pop_all(), self._read_timeout(), playlist, body)

    def download(self) -> bytes:
        """Return the bytes of the photo at the address."""
        if self._scheme == "file":
            return read_file(self._address.removeprefix("file://"))
        if not self._is_http:
            raise FrameError(f"Cannot read {self.name}: give a photo as a file, or over HTTP.")
        data = bytearray()
        with contextlib.closing(self._get()) as body:
            while block := body.read(_MAX_DOWNLOAD_BYTES):
                data += block
                if max(len(data), body.size or 0) > _MAX_DOWNLOAD_BYTES:
                    raise FrameError(
                        f"Cannot read {self.name}: it is over the limit of "
                        f"{_MAX_DOWNLOAD_BYTES:,} bytes."
                    )
        if body.problem:
            raise FrameError(f"Cannot read {self.name}: {body.problem}.")
        return bytes(data)

    def _trust(self) -> Trust:
        return find_trust(self._address, self.settings.verify, self.settings.timeout)

    def _client(self) -> HttpClient:
        return HttpClient(self._trust(), self.settings.timeout)

    def _cannot_open(self, problem: str) -> FrameError:
        return FrameError(f"Cannot open {self.name}: {problem}.{self._advice}")

    def _get(self) -> HttpBody:
        try:
            return HttpBody(self._client(), self._address)
        except (FetchError, UntrustedError) as error:
            problem = str(error)
        raise self._cannot_open(problem)

    def _open_body(self, body: HttpBody) -> InputContainer:
        timeout = self.settings.timeout
        body.deadline = perf_counter() + _MAX_PROBED_FRAMES * timeout
        # Only a description of RTP streams (SDP) may lead FFmpeg to another address.
        options = _DEFAULT_RATE | _NETWORK_PROBE | {"protocol_whitelist": "rtp,udp"}
        format = "mpjpeg" if body.content_type == "multipart/x-mixed-replace" else None
        try:
            return self._open_url(body, options, format)
        except (av.FFmpegError, OSError, ValueError) as error:
            problem = body.problem or describe_error(error, timeout)
        finally:
            body.deadline = math.inf
        raise self._cannot_open(problem)

    def _open_playlist(
        self, playlist: PlaylistFetcher, resources: contextlib.ExitStack
    ) -> InputContainer:
        try:
            container = self._open_url(self._address, _HLS_OPTIONS, "hls", playlist.open)
        except (av.FFmpegError, OSError, ValueError) as error:
            problem = playlist.problem or describe_error(error, self.settings.timeout)
        else:
            resources.enter_context(container)
            if playlist.refusal is None:
                return container
        raise self._cannot_open(playlist.refusal or problem)

    def _open_or_explain(self, resources: contextlib.ExitStack) -> InputContainer:
        timeout, trust, started = self.settings.timeout, self._trust(), perf_counter()
        try:
            return resources.enter_context(self._open(resources, trust))
        except EvoError:
            raise
        except (av.FFmpegError, OSError, ValueError) as error:
            problem, code = describe_error(error, timeout), getattr(error, "errno", None)
        if self._read_timeout() and perf_counter() - started >= timeout:
            problem = f"no answer for {timeout:g} s"  # RTSP reports a timeout as bad data
        elif code == errno.EINVAL and self._must_avoid_tls():
            problem += f". If it uses TLS, which cannot be checked over {self._scheme}, "
            problem += no_verify_advice()
        elif code == errno.EIO and self.settings.verify:  # which is all that FFmpeg says of TLS
            problem = self._certificate_problem(trust) or problem
        raise self._cannot_open(problem)

    def _certificate_problem(self, trust: Trust) -> str | None:
        """Connect again, and return why the server is not trusted."""
        try:
            check_server(self._address, trust, self.settings.timeout)
        except UntrustedError as error:
            return str(error)
        return trust.unnamed_problem(self._address)

    def _must_avoid_tls(self) -> bool:
        """Return whether FFmpeg would check no certificate if this protocol were to use TLS."""
        return bool(self._scheme and self.settings.verify) and self._scheme not in _CHECKED_SCHEMES

    def _open(self, resources: contextlib.ExitStack, trust: Trust) -> InputContainer:
        if self.is_webcam:
            driver = _WEBCAM_DRIVERS.get(sys.platform)
            return self._open_url(self._address, _webcam_options(self.settings), driver)
        if self._scheme in (None, "file"):
            # Without its prefix, a file with a colon in its name would be taken for a protocol.
            return self._open_url(("" if self._scheme else "file:") + self._address, _DEFAULT_RATE)
        options = _DEFAULT_RATE | self._network_options() | trust.ffmpeg_options()
        try:
            return self._open_url(self._address, options)
        except av.ProtocolNotFoundError:
            if self._scheme != "srt":
                raise
        pipe = resources.enter_context(srt.relay(self._address, self._network_options(), self.name))
        with contextlib.suppress(av.InvalidDataError, av.EOFError):
            return self._open_url(pipe, _SHORT_PROBE)
        raise FrameError(
            f"Cannot open {self.name}: it sent no video, it refused the passphrase or stream id, "
            "or the ffmpeg program has no SRT or is older than version 5."
        )

    def _network_options(self) -> dict[str, str]:
        """Return FFmpeg's options for reading from any server."""
        assert self._scheme
        timeout = str(min(round(self.settings.timeout * 1e6), 2**31 - 1))
        options = dict(_NETWORK_PROBE)
        # Each of these bounds one silence. To RTMP, `timeout` would mean to listen for a caller.
        options["rw_timeout" if self._scheme.startswith("rtmp") else "timeout"] = timeout
        if self._scheme == "srt":
            options["listen_timeout"] = timeout
        if self._scheme == "rtsp":
            options["rtsp_flags"] = "prefer_tcp"
        if self._scheme == "rtsps":  # UDP would leave the video unencrypted
            options["rtsp_transport"] = "tcp"
        if self._must_avoid_tls():
            options["protocol_blacklist"] = "tls,dtls"
        return options

    def _open_url(
        self,
        url: str | HttpBody,
        options: dict[str, str],
        format: str | None = None,
        io_open: Callable[..., Any] | None = None,
    ) -> InputContainer:
        timeouts = None
        if read_timeout := self._read_timeout():
            # PyAV's first limit covers the whole probe, which takes several of a camera's frames.
            waits = 1 if self._is_hls or self.is_webcam else _MAX_PROBED_FRAMES
            timeouts = waits * read_timeout, read_timeout
        container: InputContainer = av.open(
            url,
            "r",
            format=format,
            container_options=options,
            timeout=timeouts,
            io_open=io_open,
            **_IGNORE_BAD_METADATA,
        )
        return container

    def _read_timeout(self) -> float | None:
        if self._scheme is None and not self.is_webcam:
            return None
        return self.settings.timeout + (_MAX_SEGMENT_S if self._is_hls else 0)


def describe_error(error: Exception, timeout: float) -> str:
    """Return the reason for an FFmpeg error, without the URL that its message quotes."""
    if isinstance(error, av.ExitError | TimeoutError):
        return f"no answer for {timeout:g} s"
    if isinstance(error, av.InvalidDataError):
        return "it is truncated, damaged or not a video"
    return getattr(error, "strerror", None) or type(error).__name__


def _webcam_options(settings: VideoSettings) -> dict[str, str]:
    """Return FFmpeg's options for the size and rate that the user asked of a webcam."""
    options = {}
    if settings.width and settings.height:
        options["video_size"] = f"{settings.width}x{settings.height}"
    # Unless told, avfoundation asks for 29.97 frames a second, which most cameras refuse.
    if settings.fps or sys.platform == "darwin":
        options["framerate"] = f"{settings.fps or DEFAULT_FPS:g}"
    return options
