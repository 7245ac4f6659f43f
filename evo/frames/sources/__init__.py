"""Streams of frames: image folders, video files, raw YUV, network cameras and webcams."""

from evo.frames.sources.opening import open_source
from evo.frames.sources.source import Source

__all__ = ["Source", "open_source"]
