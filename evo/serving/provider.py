"""What the routes that run engines need of a service."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Protocol

from evo.engine.hosted import HostedEngine
from evo.serving.monitoring.activity import Activity


class EngineProvider(Protocol):
    """Named engines, which a reload may replace at any time."""

    @property
    def engines(self) -> Mapping[str, HostedEngine]:
        """The engines now in use, for their names, plans and statistics."""

    @property
    def ready(self) -> bool:
        """False once the server has begun to drain."""

    def use(self, name: str) -> AbstractContextManager[HostedEngine]:
        """Keep an engine open while the block lasts. It never blocks, and may raise KeyError."""

    def activity(self, name: str) -> Activity:
        """Return where to note an engine's failures and refusals."""
