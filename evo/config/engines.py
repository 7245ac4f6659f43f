"""`load_config`, and the open engines that it returns."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Self

from evo._util.signals import is_interrupt
from evo._util.text import unknown
from evo.config.schema import read_config
from evo.engine.engine import Engine
from evo.engine.engine_set import EngineSet
from evo.engine.runtime import Runtime, runtime_spec
from evo.engine.spec import EngineSetSpec


class Engines(Mapping[str, Engine]):
    """A mapping from the names in a config to its open engines. Closing it closes them all."""

    def __init__(self, engine_set: EngineSet) -> None:
        self._engine_set = engine_set

    @property
    def _engines(self) -> Mapping[str, Engine]:
        return self._engine_set.engines

    def __getitem__(self, name: str) -> Engine:
        if name not in self._engines:
            raise KeyError(unknown("engine", name, self._engines))
        return self._engines[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._engines)

    def __len__(self) -> int:
        return len(self._engines)

    def __repr__(self) -> str:
        return repr(self._engines)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._engine_set.close(timeout=0 if is_interrupt(kind) else None)

    def reload(self) -> None:
        """Read the config again, and replace the engines whose keys or files have changed.

        The new engines open first, in the same thread budget. A replaced engine works until nobody
        holds it, and then closes. A bad config raises ConfigError, and changes nothing.
        """
        self._engine_set.update()

    def close(self) -> None:
        """Close every engine, once it has finished the frames that it accepted."""
        self._engine_set.close()


def load_config(path: str | os.PathLike[str], runtime: Runtime | None = None) -> Engines:
    """Open every engine in the file. If one cannot be opened, none stays open.

    They run on `runtime`, or else on the file's own [runtime], or else on the default one.
    """
    path = Path(path)
    absolute, settings = path.absolute(), runtime_spec(runtime) if runtime else None

    def read_spec() -> EngineSetSpec:
        # The working folder may have changed before a reload.
        return read_config(path if path.absolute() == absolute else absolute, settings)

    engines = EngineSet(read_spec, runtime)
    engines.update()
    return Engines(engines)
