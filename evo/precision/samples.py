"""Samples frames evenly from a whole source, and keeps their input tensors on disk."""

import contextlib
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TypeAlias, TypeVar, overload

import numpy as np

from evo import cache
from evo._util.tensors import Tensors
from evo.errors import ConfigError
from evo.frames.files import expand
from evo.frames.sources.opening import has_frames, is_camera, open_source
from evo.models.processors import Input, Processors
from evo.precision.progress import tracked

Frames: TypeAlias = str | os.PathLike[str] | Iterable[Input]
T = TypeVar("T")


def iterate_inputs(frames: Frames) -> Iterable[Input]:
    """Return the inputs in a folder, glob, video or iterable, and refuse a live source.

    Images are returned as paths, so that only those that are used get decoded.
    """
    is_path = isinstance(frames, str | os.PathLike)
    if getattr(frames, "live", False) or (is_path and is_camera(str(frames))):
        raise ConfigError("A live source never ends; record some of it, or use itertools.islice.")
    if isinstance(frames, str | os.PathLike):
        paths = expand(os.fspath(frames))
        if any(map(has_frames, paths)):
            return (frame for path in paths for frame in open_source(path))
        return paths
    if isinstance(frames, Mapping | bytes) or not isinstance(frames, Iterable):
        kind = type(frames).__name__
        raise ConfigError(f"Frames come from a folder, a video or an iterable, not one {kind}.")
    return frames


class Samples(Sequence[Tensors]):
    """A sequence of model inputs, each read from its file when it is needed."""

    def __init__(self, names: Sequence[str], files: Sequence[Path]) -> None:
        self._names = names
        self._files = files

    def __len__(self) -> int:
        return len(self._files)

    @overload
    def __getitem__(self, index: int) -> Tensors: ...
    @overload
    def __getitem__(self, index: slice) -> "Samples": ...
    def __getitem__(self, index: int | slice) -> "Tensors | Samples":
        if isinstance(index, slice):
            return Samples(self._names, self._files[index])
        with self._files[index].open("rb") as file:
            return {name: np.load(file) for name in self._names}

    def split(self) -> tuple["Samples", "Samples"]:
        """Return the calibration samples, and every fourth, held out to check the result."""
        held_out = self._files[1::4]
        calibration = [file for file in self._files if file not in held_out]
        return Samples(self._names, calibration), Samples(self._names, held_out)

    def checksums(self) -> list[str]:
        return [cache.checksum(file) for file in self._files]


@contextlib.contextmanager
def sample_frames(
    frames: Frames, processors: Processors, names: Sequence[str], limit: int
) -> Iterator[Samples]:
    """Preprocess at most `limit` evenly spaced frames into temporary files.

    From a source of unknown length, every n-th frame is kept, and n doubles when there are too
    many.
    """
    inputs = iterate_inputs(frames)
    if isinstance(inputs, Sequence):
        inputs = evenly_spaced(inputs, limit)
    with cache.scratch_folder() as folder:
        files: list[Path] = []
        stride = 1
        for index, frame in enumerate(tracked(inputs, "Reading frames")):
            if index % stride:
                continue
            feed = processors.prepare(frame).feed
            files.append(folder / str(index))
            with files[-1].open("wb") as file:
                for name in names:
                    np.save(file, feed[name], allow_pickle=False)
            if len(files) > 2 * limit:
                for dropped in files[1::2]:
                    dropped.unlink()
                files, stride = files[::2], 2 * stride
        if len(files) < 2:
            raise ConfigError(
                f"The calibration data has {len(files)} of the 2 frames that are the least: one "
                "to calibrate on, one to check. Around 100 typical frames work well."
            )
        yield Samples(names, evenly_spaced(files, limit))


def evenly_spaced(items: Sequence[T], limit: int) -> list[T]:
    """Return at most `limit` evenly spaced items, from the first to the last."""
    places = np.linspace(0, len(items) - 1, min(limit, len(items)))
    return [items[round(place)] for place in places]
