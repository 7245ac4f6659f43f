"""Names for the files that are written into an output folder."""

import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from evo._util.text import redacted
from evo.output.overwrite_guard import real_paths

_MAX_STEM_LENGTH = 60


class OutputNamer:
    """Names output files after their sources, never reusing a name or taking an input's."""

    def __init__(self, folder: Path, inputs: Iterable[Path] = ()) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._folder = folder
        self._taken = {path.casefold() for path in real_paths(inputs)}
        self._copies = Counter[tuple[str, str]]()  # the last number tried, by stem and suffix

    def new_path(self, source: str, suffix: str) -> Path:
        """Reserve the first free one of `stem.suffix`, `stem-2.suffix` and so on."""
        stem = _safe_stem(source)
        key = stem.casefold(), suffix
        while True:
            self._copies[key] += 1
            copy = self._copies[key]
            path = self._folder / (f"{stem}{suffix}" if copy == 1 else f"{stem}-{copy}{suffix}")
            real_path = str(path.resolve()).casefold()
            if real_path not in self._taken:
                self._taken.add(real_path)
                return path


def _safe_stem(source: str) -> str:
    """Make a file's stem from a path's stem, or from a URL's host, port and any number."""
    if "://" in source and not source.startswith("file:"):
        # Rows name a host's second stream `rtsp://door/*** (2)`, and its file is `door-2`.
        address = redacted(source).partition("://")[2]
        stem = re.sub(r" \((\d+)\)", r"-\1", re.sub(r"/?\*\*\*@?", "", address))
    else:
        stem = Path(source).stem
    return re.sub(r"[^\w.-]+", "_", stem)[:_MAX_STEM_LENGTH].lstrip(".") or "input"
