"""The encoding of an annotated video: H.264, with the source's sound as AAC."""

import math
from collections.abc import Generator
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from av.container import OutputContainer

from evo._util.tensors import Array
from evo.frames.frame import Frame
from evo.frames.sources.settings import DEFAULT_FPS
from evo.frames.sources.sound import Cue, Samples, Sound, cue_of

_TIME_BASE = Fraction(1, 90_000)
_LAYOUTS = {1: "mono", 6: "5.1"}  # by channels; any other number is mixed to stereo
_MAX_DRIFT_S = 0.02  # between the sound's timestamps and the count of its samples
_MAX_OVERLAP_S = 0.5  # a longer step back is where two recordings were joined
_MAX_SILENCE_S = 60.0  # a longer gap is left as a gap


class VideoEncoder:
    """Encodes at the first picture's size, with the source's timestamps so that drops keep time."""

    def __init__(self, path: Path, picture: Array, frame: Frame) -> None:
        """Open the file for a first picture, and the frame that it was drawn on."""
        self.is_whole = False  # whether the source ended; if not, the sound ends with the pictures
        self._container = av.open(f"file:{path}", "w")
        self._stream = self._container.add_stream("h264", options={"preset": "veryfast"})
        codec = self._stream.codec_context
        codec.height, codec.width = (side + side % 2 for side in picture.shape[:2])
        codec.pix_fmt, codec.time_base = "yuv420p", _TIME_BASE
        codec.colorspace = 6  # BT.601, which the conversion uses
        self._last_pts = -1
        cue = cue_of(frame)
        self._sound = cue and _SoundEncoder(self._container, cue.sound, frame.time or 0)

    def write(self, pixels: Array, frame: Frame) -> None:
        """Add a picture, and the sound up to the end of the frame that it was drawn on."""
        time = (frame.index or 0) / DEFAULT_FPS if frame.time is None else frame.time
        picture = av.VideoFrame.from_ndarray(pixels, format="bgr24")
        self._last_pts = max(self._last_pts + 1, round(time / _TIME_BASE))
        picture.pts, picture.time_base = self._last_pts, _TIME_BASE
        self._container.mux(self._stream.encode(picture))
        if self._sound and (cue := cue_of(frame)):
            self._sound.follow(cue, time)

    def close(self) -> None:
        with self._container:
            self._container.mux(self._stream.encode(None))
            if self._sound:
                self._sound.close(self.is_whole)


class _SoundEncoder:
    """Lays a source's sound out on the frames' clock: gaps become silence, and overlaps are cut."""

    def __init__(self, container: OutputContainer, first: Sound, start: float) -> None:
        self._container = container
        self._rate = 44_100 if first.rate == 44_100 else 48_000
        self._layout = _LAYOUTS.get(first.channels, "stereo")
        self._stream = container.add_stream("aac", self._rate, layout=self._layout)
        self._position = round(start * self._rate)  # in samples
        self._sound: Sound | None = None
        self._samples: Generator[Samples | None, None, None] | None = None
        self._offset = self._end = 0.0
        self._expected: float | None = None  # the timestamp at which the sound read so far ends
        self._pending: Array = self._silence(0)  # which follows `_position`, after `_gap` samples
        self._gap = 0
        self._resampler = av.AudioResampler()
        self._input_format: object = None

    def follow(self, cue: Cue, time: float) -> None:
        """Write the sound up to the end of the frame at `time`."""
        if cue.sound is not self._sound:  # the first frame of a connection
            self._stop_reading()
            self._sound, self._samples = cue.sound, cue.sound.read()
            self._offset, self._expected = time - cue.timestamp, None
            self._pending, self._gap = self._silence(0), 0
        self._end = time + cue.duration
        self._write_until(self._end)

    def close(self, is_whole: bool) -> None:
        self._write_until(math.inf if is_whole else self._end)
        self._stop_reading()
        self._container.mux(self._stream.encode(None))

    def _stop_reading(self) -> None:
        if self._samples:
            self._samples.close()

    def _write_until(self, time: float) -> None:
        while (room := time * self._rate - self._position) >= 1:
            if self._gap:
                count = int(min(self._gap, room, self._rate))
                self._gap -= count
                self._encode(self._silence(count))
            elif self._pending.size:
                count = int(min(self._pending.shape[1], room))
                self._encode(self._pending[:, :count])
                self._pending = self._pending[:, count:]
            elif self._samples and (samples := next(self._samples, None)):
                self._place(samples)
            else:
                return

    def _place(self, samples: Samples) -> None:
        """Make some sound the next to be written, at the place that its timestamp gives."""
        audio, timestamp = samples
        if timestamp is None:
            timestamp = self._position / self._rate - self._offset
        elif self._expected is not None and timestamp < self._expected - _MAX_OVERLAP_S:
            self._offset += self._expected - timestamp
        self._expected = timestamp + audio.samples / audio.sample_rate
        self._pending = self._resample(audio)
        gap = round((timestamp + self._offset) * self._rate) - self._position
        if gap > _MAX_SILENCE_S * self._rate:
            self._position += gap
        elif gap > _MAX_DRIFT_S * self._rate:
            self._gap = gap
        elif gap < -_MAX_DRIFT_S * self._rate:
            self._pending = self._pending[:, -gap:]

    def _resample(self, audio: av.AudioFrame) -> Array:
        """Return the samples in the output's format, as an array with a row for each channel."""
        input_format = audio.format.name, audio.layout.name, audio.sample_rate
        if input_format != self._input_format:  # a broadcast changes it between programmes
            self._resampler = av.AudioResampler("fltp", self._layout, self._rate)
            self._input_format = input_format
        audio.pts = None
        parts = [part.to_ndarray() for part in self._resampler.resample(audio)]
        return np.concatenate([self._silence(0), *parts], axis=1)

    def _silence(self, count: int) -> Array:
        return np.zeros((self._stream.channels, count), np.float32)

    def _encode(self, samples: Array) -> None:
        audio = av.AudioFrame.from_ndarray(np.ascontiguousarray(samples), "fltp", self._layout)
        audio.sample_rate, audio.time_base = self._rate, Fraction(1, self._rate)
        audio.pts = self._position
        self._position += audio.samples
        self._container.mux(self._stream.encode(audio))
