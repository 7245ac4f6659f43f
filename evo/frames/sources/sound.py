"""The sound that goes with a video's frames, for the writing of annotated copies."""

import contextlib
import weakref
from collections import deque
from collections.abc import Generator, Iterator
from typing import Any, NamedTuple

import av
from av.container import InputContainer

from evo.errors import FrameError, warn
from evo.frames.frame import Frame
from evo.frames.sources.connection import Connector

_MAX_RECENT_PACKETS = 1024  # about 20 s, which is more than a frame takes to be drawn


class Samples(NamedTuple):
    """Decoded sound, and its timestamp in seconds on the clock of the video's stream."""

    audio: av.AudioFrame
    timestamp: float | None


class Sound:
    """The best audio stream of one connection, which is decoded only if it is asked for.

    A recording is opened again for it, since its sound may be stored far from its frames. Of a
    stream that cannot be, the recent packets are kept.
    """

    def __init__(self, stream: av.AudioStream, reopen: Connector | None) -> None:
        self.stream = stream
        self._index, self._codec, self._reopen = stream.index, stream.codec_context, reopen
        self.channels, self.rate = self._codec.channels, self._codec.sample_rate
        self._recent = deque[tuple[bytes, float | None]](maxlen=_MAX_RECENT_PACKETS)

    def remember(self, packet: Any) -> None:
        """Take note of a packet that came with the video."""
        if self._reopen is None and packet.size:
            self._recent.append((bytes(packet), _timestamp(packet)))

    def read(self) -> Generator[Samples | None, None, None]:
        """Yield the sound in order, and None whenever a stream has no more for now."""
        if self._reopen:
            yield from self._read_again(self._reopen)
            return
        while True:
            if self._recent:
                data, timestamp = self._recent.popleft()
                yield from _decode(self._codec, av.Packet(data), timestamp)
            else:
                yield None

    def _read_again(self, connector: Connector) -> Iterator[Samples]:
        try:
            connection = connector.connect()
            with connection.resources:
                stream = connection.container.streams[self._index]
                for packet in connection.container.demux(stream):
                    yield from _decode(stream.codec_context, packet, _timestamp(packet))
                if connection.body and connection.body.problem:
                    raise FrameError(connection.body.problem)
        except (FrameError, av.FFmpegError, OSError, IndexError):
            warn(f"The sound of {connector.name} cannot all be read, so its copy lacks some.")


class Cue(NamedTuple):
    """A frame's sound, and the frame's timestamp and duration on that sound's clock."""

    sound: Sound
    timestamp: float
    duration: float


# Kept apart from the frames, which users copy and pickle.
_cues = weakref.WeakKeyDictionary[Frame, Cue]()


def find_sound(container: InputContainer, connector: Connector, is_finite: bool) -> Sound | None:
    """Return a container's sound, if it has any that can be decoded."""
    stream = container.streams.best("audio") or next(iter(container.streams.audio), None)
    if not isinstance(stream, av.AudioStream) or stream.codec_context is None:
        return None
    return Sound(stream, connector if is_finite and connector.is_repeatable else None)


def attach(frame: Frame, cue: Cue) -> None:
    """Note which sound goes with a frame."""
    _cues[frame] = cue


def cue_of(frame: Frame) -> Cue | None:
    """Return the sound that goes with a source's frame, if any."""
    return _cues.get(frame)


def _timestamp(packet: Any) -> float | None:
    return None if packet.pts is None else float(packet.pts * packet.time_base)


def _decode(codec: Any, packet: Any, timestamp: float | None) -> Iterator[Samples]:
    """Yield a packet's sound, or nothing if it is damaged."""
    with contextlib.suppress(av.FFmpegError):
        for audio in codec.decode(packet):
            # A decoder knows better, since it trims the samples that an encoder put in front.
            yield Samples(audio, timestamp if audio.pts is None else audio.time)
            timestamp = None
