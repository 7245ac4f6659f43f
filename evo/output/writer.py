"""The interface that every output of `evo run` implements."""

from typing import Protocol

from evo.output.records import Record


class Writer(Protocol):
    """Writes records, which come in order within each source."""

    def write(self, record: Record) -> None:
        """Write one frame's result or error."""

    def end_source(self, source: str) -> None:
        """Release what is held for a video or camera that has given its last record."""
        return
