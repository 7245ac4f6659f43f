"""Output of each frame's raw tensors as an .npz file."""

import zipfile
from pathlib import Path

import numpy as np

from evo._util.atomic import replacing
from evo.errors import ConfigError
from evo.output.names import OutputNamer
from evo.output.records import Record
from evo.output.writer import Writer


class TensorWriter(Writer):
    """Writes an .npz file for each image, and a folder of numbered ones for each video."""

    def __init__(self, folder: Path) -> None:
        self._namer = OutputNamer(folder)
        self._video_folders: dict[str, Path] = {}

    def write(self, record: Record) -> None:
        if record.result is None:
            return
        # np.savez takes names as keywords, and so fails on an output called "file".
        with replacing(self._path_for(record)) as path, zipfile.ZipFile(path, "w") as archive:
            for name, output in record.result.outputs.items():
                if not isinstance(output, np.ndarray):
                    raise ConfigError(f"--tensors cannot save {name!r}, which is not one tensor.")
                with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                    np.save(entry, output)

    def end_source(self, source: str) -> None:
        self._video_folders.pop(source, None)

    def _path_for(self, record: Record) -> Path:
        if record.index is None:
            return self._namer.new_path(record.source, ".npz")
        if record.source not in self._video_folders:
            folder = self._namer.new_path(record.source, "")
            folder.mkdir(exist_ok=True)
            self._video_folders[record.source] = folder
        return self._video_folders[record.source] / f"{record.index:06}.npz"
