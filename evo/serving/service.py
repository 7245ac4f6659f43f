"""What the server's routes need from the running engines."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Protocol

from evo.engine.engine import Engine


class EngineProvider(Protocol):
    """Named engines, which a reload may replace at any time."""

    @property
    def engines(self) -> Mapping[str, Engine]:
        """The engines now in use, for their names, plans and statistics."""

    @property
    def ready(self) -> bool:
        """False once the server has begun to drain."""

    def use(self, name: str) -> AbstractContextManager[Engine]:
        """Keep an engine open while the block lasts. It never blocks, and may raise KeyError."""
