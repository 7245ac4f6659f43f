"""Frames sampled evenly from a whole source, as the model's tensors, kept on disk."""

import contextlib
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TypeAlias, TypeVar, overload

import numpy as np

from evo._util.progress import tracked
from evo._util.tensors import Tensors
from evo.engine.processors import Input, Processors
from evo.errors import ConfigError
from evo.frames.files import expand
from evo.frames.sources.opening import is_camera, is_video, open_source
from evo.models import cache

Frames: TypeAlias = str | os.PathLike[str] | Iterable[Input]
T = TypeVar("T")


def inputs_of(frames: Frames) -> Iterable[Input]:
    """A folder's or glob's images stay paths, so that only those that are used get decoded."""
    is_path = isinstance(frames, str | os.PathLike)
    if getattr(frames, "live", False) or (is_path and is_camera(str(frames))):
        raise ConfigError("A live source never ends; record some of it, or use itertools.islice.")
    if isinstance(frames, str | os.PathLike):
        paths = expand(os.fspath(frames))
        if any(map(is_video, paths)):
            return (frame for path in paths for frame in open_source(path))
        return paths
    if isinstance(frames, Mapping | bytes) or not isinstance(frames, Iterable):
        kind = type(frames).__name__
        raise ConfigError(f"Frames come from a folder, a video or an iterable, not one {kind}.")
    return frames


class Samples(Sequence[Tensors]):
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
        """Those to calibrate on, and every fourth, which is held out to check the result."""
        held = self._files[1::4]
        rest = [file for file in self._files if file not in held]
        return Samples(self._names, rest), Samples(self._names, held)

    def checksums(self) -> list[str]:
        return [cache.checksum(file) for file in self._files]


@contextlib.contextmanager
def sampled(
    frames: Frames, stages: Processors, names: Sequence[str], most: int
) -> Iterator[Samples]:
    """At most `most` frames. Of a source of unknown length, keep every n-th and double n."""
    inputs = inputs_of(frames)
    if isinstance(inputs, Sequence):
        inputs = spread(inputs, most)
    with tempfile.TemporaryDirectory(dir=cache.writable_root()) as folder:
        files: list[Path] = []
        stride = 1
        for index, x in enumerate(tracked(inputs, "Reading frames")):
            if index % stride:
                continue
            feed = stages.prepare(x).feed
            files.append(Path(folder, str(index)))
            with files[-1].open("wb") as file:
                for name in names:
                    np.save(file, feed[name], allow_pickle=False)
            if len(files) > 2 * most:
                for dropped in files[1::2]:
                    dropped.unlink()
                files, stride = files[::2], 2 * stride
        if len(files) < 2:
            raise ConfigError(
                f"The calibration data has {len(files)} of the 2 frames that are the least: one "
                "to calibrate on, one to check. Around 100 typical frames work well."
            )
        yield Samples(names, spread(files, most))


def spread(items: Sequence[T], most: int) -> list[T]:
    """Evenly spaced items, from the first to the last."""
    places = np.linspace(0, len(items) - 1, min(most, len(items)))
    return [items[round(place)] for place in places]
