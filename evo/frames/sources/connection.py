"""The opening of video files, network streams and webcams with PyAV.

FFmpeg's errors quote the URL, password and all. So each is turned into a FrameError that holds
only its reason, and that is raised outside the handler, where it has no link to the original.
"""

import contextlib
import errno
import logging
import shutil
import subprocess
import sys
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import av
from av.container import InputContainer

from evo._util import limits
from evo._util.text import redacted
from evo.errors import ConfigError, EvoError, FrameError
from evo.frames.sources import av_frames, certificates, credentials
from evo.frames.sources.settings import DEFAULT_FPS, VideoSettings

_WEBCAM_DRIVERS = {"linux": "v4l2", "darwin": "avfoundation", "win32": "dshow"}
# PyAV 18 fails on tags that are not UTF-8 unless told. Later versions have no such argument.
_IGNORE_BAD_METADATA: dict[str, Any] = (
    {"metadata_errors": "ignore"} if av.__version__.startswith("18.") else {}
)
_MAX_DOWNLOAD_BYTES = 8 * limits.PIXELS  # the largest picture, as uncompressed 16-bit RGBA
_MAX_SEGMENT_S = 30.0  # live HLS is silent between its segments
_HLS_OPTIONS = {
    "seg_max_retry": "2",
    "m3u8_hold_counters": "8",  # reloads without a new segment, at two for each segment's length
}

log = logging.getLogger("evo")


class PhotoError(FrameError):
    """The address holds a photo, which only the image decoder can read whole."""


@dataclass(frozen=True)
class Connection:
    """An open container, and what must be closed with it."""

    container: InputContainer
    resources: contextlib.ExitStack
    timeout: float | None  # the seconds to wait for video; None for a local file


class Connector:
    """Opens one address, as often as asked, and remembers what it learns about the server."""

    def __init__(self, address: str, settings: VideoSettings, webcam: bool = False) -> None:
        self.name = redacted(address)
        self.settings = settings
        self.is_webcam = webcam
        self._scheme = address.partition("://")[0].lower() if "://" in address else None
        self._advice = credentials.password_advice(address)
        self._address = credentials.escape_password(address)
        if self._scheme:  # FFmpeg knows protocols in lower case only
            self._address = self._scheme + self._address[len(self._scheme) :]
        self._is_hls = ".m3u8" in address.lower()
        self._uses_tls = self._scheme in ("https", "rtsps")
        self._verify = settings.verify
        self._has_connected = False

    def connect(self) -> Connection:
        """Open the address, or raise a FrameError that says why it cannot be."""
        with contextlib.ExitStack() as resources:
            container = self._open_or_explain(resources)
            if container.format.name == "hls" and self._scheme and not self._is_hls:
                self._is_hls = True  # which needs a longer timeout than it was opened with
                resources.close()
                container = self._open_or_explain(resources)
            if container.format.name == "hls" and self._verify and not self._has_connected:
                log.warning(
                    "verify covers only the first playlist of %s: FFmpeg checks no certificate "
                    "for HLS segments.",
                    self.name,
                )
            self._has_connected = True
            if refusal := av_frames.refusal_reason(container):
                raise FrameError(f"Cannot open {self.name}: {refusal}.")
            if av_frames.is_photo(container):
                raise PhotoError(
                    f"Cannot open {self.name}: it is a photo that may be stored as tiles or "
                    "behind a preview; give it as an image."
                )
            return Connection(container, resources.pop_all(), self._read_timeout())

    def download(self) -> bytes:
        """Return the bytes at the address, with the same password, certificates and timeout."""
        data = bytearray()
        with contextlib.ExitStack() as resources:
            container = self._open_or_explain(resources, as_bytes=True)
            try:
                for packet in container.demux():
                    data += bytes(packet)
                    if max(len(data), container.size or 0) > _MAX_DOWNLOAD_BYTES:
                        problem = f"it is over the limit of {_MAX_DOWNLOAD_BYTES:,} bytes"
                        break
                else:
                    return bytes(data)
            except (av.FFmpegError, OSError) as error:
                if self.is_end_of_response(container, error):
                    return bytes(data)
                problem = describe_error(error, self.settings.timeout)
        raise FrameError(f"Cannot read {self.name}: {problem}.")

    def is_end_of_response(self, container: InputContainer, error: Exception) -> bool:
        """Return whether an error is how FFmpeg reports the end of a response without a length."""
        is_http = self._scheme in ("http", "https") and not self._is_hls
        return is_http and (container.size or 0) <= 0 and _is_io_error(error)

    def _open_or_explain(
        self, resources: contextlib.ExitStack, as_bytes: bool = False
    ) -> InputContainer:
        timeout, started = self.settings.timeout, perf_counter()
        try:
            return resources.enter_context(self._open_trusted_or_not(resources, as_bytes))
        except EvoError:
            raise
        except (av.FFmpegError, OSError, ValueError) as error:
            problem = describe_error(error, timeout)
            may_be_tls = self._verify and _is_io_error(error)
        if self._read_timeout() and perf_counter() - started >= timeout:
            problem = f"no answer for {timeout:g} s"  # RTSP reports a timeout as bad data
        elif may_be_tls:
            reason = certificates.certificate_problem(self._address, self._verify, timeout)
            if reason:
                problem = (
                    f"its certificate is not trusted ({reason}); set verify to a file of its "
                    "certificate or its authority's, or to False"
                )
        raise FrameError(f"Cannot open {self.name}: {problem}.{self._advice}")

    def _open_trusted_or_not(
        self, resources: contextlib.ExitStack, as_bytes: bool
    ) -> InputContainer:
        """Open the address. By default, a failed TLS check is dropped, with one warning."""
        try:
            return self._open(resources, self._verify, as_bytes)
        except av.FFmpegError as error:
            if self._verify is not None or not self._uses_tls or not _is_io_error(error):
                raise
        container = self._open(resources, verify=False, as_bytes=as_bytes)
        self._verify = False
        log.warning(
            "The certificate of %s is not trusted, and is used unchecked. Set verify to a "
            "file of it or its authority's to check it, or to False to hide this warning.",
            self.name,
        )
        return container

    def _open(
        self, resources: contextlib.ExitStack, verify: bool | str | None, as_bytes: bool
    ) -> InputContainer:
        if self.is_webcam:
            driver = _WEBCAM_DRIVERS.get(sys.platform)
            return self._open_url(self._address, _webcam_options(self.settings), driver)
        options = {"framerate": f"{DEFAULT_FPS:g}"}  # for raw H.264 or HEVC that states none
        if self._scheme is None:
            # Without its prefix, a file with a colon in its name would be taken for a protocol.
            return self._open_url(f"file:{self._address}", options)
        # An http URL may redirect to https, which is then checked only if the user asked.
        if self._uses_tls or verify:
            options |= certificates.tls_options(verify)
        if self._scheme.startswith("rtsp"):
            options["rtsp_transport"] = "tcp"
        if self._is_hls:
            options |= _HLS_OPTIONS | {"rw_timeout": _microseconds(self.settings.timeout)}
        if as_bytes:
            return self._open_url(self._address, options | {"raw_packet_size": "65536"}, "data")
        try:
            return self._open_url(self._address, options)
        except av.ProtocolNotFoundError:
            if self._scheme != "srt":
                raise
        pipe = self._relay_srt(resources)
        with contextlib.suppress(av.InvalidDataError, av.EOFError):
            return self._open_url(pipe, {})
        raise FrameError(
            f"Cannot open {self.name}: it sent no video, it refused the passphrase or stream id, "
            "or the ffmpeg program has no SRT."
        )

    def _open_url(
        self, url: str, options: dict[str, str], driver: str | None = None
    ) -> InputContainer:
        read_timeout = self._read_timeout()
        container: InputContainer = av.open(
            url,
            "r",
            format=driver,
            container_options=options,
            timeout=read_timeout and (self.settings.timeout, read_timeout),
            **_IGNORE_BAD_METADATA,
        )
        return container

    def _read_timeout(self) -> float | None:
        if self._scheme is None and not self.is_webcam:
            return None
        return self.settings.timeout + (_MAX_SEGMENT_S if self._is_hls else 0)

    def _relay_srt(self, resources: contextlib.ExitStack) -> str:
        """Have the ffmpeg program copy an SRT stream's bytes to a pipe, and return its address."""
        program = shutil.which("ffmpeg")
        if program is None:
            raise ConfigError(
                f"Cannot open {self.name}: this build of PyAV has no SRT. Install the ffmpeg "
                "program, through which it is then read."
            )
        timeout = _microseconds(self.settings.timeout)
        command = [program, "-v", "quiet", "-timeout", timeout, "-listen_timeout", timeout]
        command += ["-f", "data", "-raw_packet_size", "1456", "-i", self._address]
        command += ["-map", "0", "-c", "copy", "-flush_packets", "1", "-f", "data", "pipe:1"]
        relay = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE)
        resources.enter_context(relay)
        resources.callback(relay.kill)
        assert relay.stdout
        return f"pipe:{relay.stdout.fileno()}"


def describe_error(error: Exception, timeout: float) -> str:
    """Return the reason for an FFmpeg error, without the URL that its message quotes."""
    if isinstance(error, av.ExitError):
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


def _is_io_error(error: Exception) -> bool:
    return getattr(error, "errno", None) == errno.EIO


def _microseconds(seconds: float) -> str:
    return str(round(seconds * 1e6))
