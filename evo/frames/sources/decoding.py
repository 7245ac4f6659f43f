"""The decoding of packets, with as little work as possible for frames that `max_fps` leaves out.

A packet is unwanted once an earlier frame of its period has been seen. It is held back, and
decoded only if a wanted frame follows before the next IDR frame, since nothing after one refers
to anything before it. Even then, H.264 skips it if no frame refers to it. So the frames that are
delivered are exactly those of a full decoding.
"""

import heapq
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, TypeAlias

import av

VideoPacket: TypeAlias = "av.Packet[av.VideoStream]"

_MAX_REORDERED = 32  # packets, which is more than either codec allows
_MAX_HELD_BYTES = 16 << 20
_PROGRESSIVE_OR_UNKNOWN = (0, 1)  # FFmpeg's field orders; otherwise a packet may be half a frame


class LeftOut(NamedTuple):
    """A frame that is counted, but whose picture is not needed."""

    pts: int


class DamagedReference:
    """Damage in a frame that is left out, which may show in the frames that refer to it."""


# None is a packet that cannot be decoded.
Decoded: TypeAlias = av.VideoFrame | LeftOut | DamagedReference | None


def decode_all(codec: av.VideoCodecContext, packets: Iterable[VideoPacket]) -> Iterator[Decoded]:
    """Yield every picture, and None for each packet that cannot be decoded."""
    for packet in packets:
        try:
            yield from codec.decode(packet)
        except av.FFmpegError:
            yield None


def can_skip(codec: av.VideoCodecContext) -> bool:
    """Return whether a SkippingDecoder can read this codec's packets."""
    return codec.name in ("h264", "hevc") and codec.field_order in _PROGRESSIVE_OR_UNKNOWN


class SkippingDecoder:
    """Decodes H.264 or HEVC, and yields LeftOut for the frames that are not first in a period."""

    def __init__(self, codec: av.VideoCodecContext, period_of: Callable[[int], int | None]) -> None:
        """`period_of` maps a packet's pts to its period, or to None if that is not yet known."""
        self._codec = codec
        self._period_of = period_of
        self._recent = deque[int](maxlen=_MAX_REORDERED)  # the pts of packets that were wanted
        self._awaited: list[int] = []  # of those, the ones that are still inside the decoder
        self._left_out: list[int] = []  # a heap of the pts that are yet to be yielded
        self._held: list[VideoPacket] = []
        self._held_bytes = 0
        self._last_dts: int | None = None
        self._last_yielded: int | None = None

    def decode(self, packets: Iterable[VideoPacket]) -> Iterator[Decoded]:
        """Yield a picture or LeftOut for each frame, in the order of display."""
        for packet in packets:
            if not packet.size:  # the end of the stream
                break
            if self._starts_again(packet):
                yield from self._drain()
            if packet.is_keyframe and _is_idr(packet, self._codec):
                self._held, self._held_bytes = [], 0
            if self._is_unwanted(packet):
                yield from self._leave_out(packet)
            else:
                yield from self._decode_held()
                if packet.pts is not None and not packet.is_discard:
                    self._recent.append(packet.pts)
                    self._awaited.append(packet.pts)
                yield from self._decode([packet], "DEFAULT")
            if not self._awaited and packet.dts is not None:
                yield from self._yield_left_out(packet.dts)  # no later packet is shown earlier
        yield from self._drain()

    def _starts_again(self, packet: VideoPacket) -> bool:
        """Return whether the timestamps jump back here, as where two recordings were joined."""
        previous, self._last_dts = self._last_dts, packet.dts
        if previous is None or packet.dts is None:
            return False
        return packet.dts < previous and packet.is_keyframe and _is_idr(packet, self._codec)

    def _is_unwanted(self, packet: VideoPacket) -> bool:
        if packet.pts is None or packet.is_discard or self._last_yielded is None:
            return False
        period = self._period_of(packet.pts)
        if period is None or packet.pts <= self._last_yielded:
            return False
        earlier = [pts for pts in self._recent if pts < packet.pts]
        return bool(earlier) and self._period_of(max(earlier)) == period

    def _leave_out(self, packet: VideoPacket) -> Iterator[Decoded]:
        assert packet.pts is not None
        heapq.heappush(self._left_out, packet.pts)
        self._held.append(packet)
        self._held_bytes += packet.size
        # A decoder that reorders frames gives up a wanted one only when it is fed the next ones.
        if self._awaited or self._held_bytes > _MAX_HELD_BYTES:
            yield from self._decode_held()

    def _decode_held(self) -> Iterator[Decoded]:
        held, self._held, self._held_bytes = self._held, [], 0
        # HEVC's "non-reference" frames may be referred to by a higher temporal layer.
        skip = "NONREF" if self._codec.name == "h264" else "DEFAULT"
        for picture in self._decode(held, skip):
            yield DamagedReference() if picture is None else picture

    def _decode(self, packets: Iterable[VideoPacket], skip: str) -> Iterator[Decoded]:
        self._codec.skip_frame = skip  # type: ignore[assignment]
        for picture in decode_all(self._codec, packets):
            if not isinstance(picture, av.VideoFrame) or picture.pts is None:
                yield picture
                continue
            pts = picture.pts
            is_wanted = pts in self._awaited or pts in self._recent
            self._awaited = [other for other in self._awaited[-_MAX_REORDERED:] if other > pts]
            if is_wanted:
                yield from self._yield_left_out(pts)
                self._last_yielded = pts
                yield picture
            elif picture.is_corrupt:
                yield DamagedReference()

    def _yield_left_out(self, until: float) -> Iterator[LeftOut]:
        while self._left_out and self._left_out[0] <= until:
            self._last_yielded = heapq.heappop(self._left_out)
            yield LeftOut(self._last_yielded)

    def _drain(self) -> Iterator[Decoded]:
        """Yield all that is outstanding, and make the decoder ready for another stream."""
        yield from self._decode([av.Packet()], "DEFAULT")  # type: ignore[list-item]
        yield from self._yield_left_out(float("inf"))
        self._codec.flush_buffers()
        self._recent.clear()
        self._awaited, self._held, self._held_bytes, self._last_yielded = [], [], 0, None


def _is_idr(packet: VideoPacket, codec: av.VideoCodecContext) -> bool:
    """Return whether a key frame is an IDR frame. Other kinds, as in open GOPs, keep references."""
    for header in _nal_headers(bytes(packet), codec):
        if codec.name == "h264" and 1 <= header & 0x1F <= 5:
            return header & 0x1F == 5
        if codec.name == "hevc" and header >> 1 < 32:
            return header >> 1 in (19, 20)
    return False


def _nal_headers(data: bytes, codec: av.VideoCodecContext) -> Iterator[int]:
    """Yield the first byte of each NAL unit, whether start codes or lengths divide them."""
    extradata = codec.extradata or b""
    length_size_at = 4 if codec.name == "h264" else 21
    if extradata[:1] != b"\x01" or len(extradata) <= length_size_at:
        yield from (unit[0] for unit in data.split(b"\x00\x00\x01")[1:] if unit)
        return
    length_size, position = (extradata[length_size_at] & 3) + 1, 0
    while position + length_size < len(data):
        yield data[position + length_size]
        position += length_size + int.from_bytes(data[position : position + length_size])
