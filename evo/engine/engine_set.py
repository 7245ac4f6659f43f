"""Named engines that can be replaced while they are in use.

One lock lets only one `update` run at a time, and makes `close` wait for it. Reading takes none.
"""

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from evo._util.documents import error_context
from evo.engine.core import EngineCore
from evo.engine.engine import Engine, engine_core
from evo.engine.identity import engine_identity
from evo.engine.runtime import Runtime, chosen_runtime, runtime_core, successor_runtime
from evo.errors import ConfigError, EngineClosedError, ModelError

EngineArguments = Mapping[str, Mapping[str, Any]]  # by engine; all name the same runtime


class EngineSet:
    """The engines that `read_arguments` describes. The first `update` opens them.

    Errors name `origin`, which is the config's file, if there is one. An update replaces the
    mapping `engines`, and never changes it.
    """

    def __init__(self, read_arguments: Callable[[], EngineArguments], origin: object) -> None:
        self._read_arguments = read_arguments
        self._origin = origin
        self.engines: dict[str, Engine] = {}
        self._identities: dict[str, object] = {}
        self._runtime: Runtime | None = None
        self._replaced = weakref.WeakSet[EngineCore]()  # which outlive their dropped engines
        self._lock = threading.RLock()
        self._is_updating = self._is_closed = False

    def close(self, timeout: float | None = None) -> None:
        """Close every engine, including replaced ones that somebody still holds."""
        with self._lock:  # not while draining, since a frame's callback may close these too
            self._is_closed = True
        with contextlib.ExitStack() as closing:
            for core in (*self._replaced, *map(engine_core, self.engines.values())):
                closing.callback(core.close, cancel=False, timeout=timeout)

    def update(self, check: Callable[[Mapping[str, Engine]], object] | None = None) -> None:
        """Open the engines that are new or changed, and then put them all in place at once.

        If reading, opening or `check` raises, nothing has changed. A replaced engine closes when
        nobody holds it any more, so a thread that has just looked it up can still use it.
        """
        with self._lock:
            if self._is_closed:
                raise EngineClosedError("These engines are closed; load the config again.")
            if self._is_updating:  # a signal handler has interrupted this very thread
                raise ConfigError("A reload is already under way; try again when it has ended.")
            self._is_updating = True
            try:
                self._update(self._read_arguments(), check)
            finally:
                self._is_updating = False

    def _update(
        self, arguments: EngineArguments, check: Callable[[Mapping[str, Engine]], object] | None
    ) -> None:
        identities: dict[str, object] = {}
        for name in arguments:
            with self._errors_of(name):
                identities[name] = engine_identity(arguments[name])
        kept = {
            name: engine
            for name, engine in self.engines.items()
            if identities.get(name) == self._identities[name]
            and not engine_core(engine).admission.closed
        }
        runtime = chosen_runtime(next(iter(arguments.values())).get("runtime"))
        if self._runtime:
            runtime = self._continue_runtime(runtime, kept)

        with contextlib.ExitStack() as on_error:
            engines = {}
            for name in arguments:
                with self._errors_of(name):
                    own_arguments = {**arguments[name], "runtime": runtime}
                    engines[name] = kept.get(name) or on_error.enter_context(
                        Engine(**own_arguments)
                    )
            if check:
                check(engines)
            on_error.pop_all()

        for name in self.engines.keys() - kept.keys():
            self._replaced.add(engine_core(self.engines[name]))
        runtime_core(runtime).take_over([engine_core(engine).options for engine in kept.values()])
        self.engines, self._identities, self._runtime = engines, identities, runtime

    def _continue_runtime(self, wanted: Runtime, kept: dict[str, Engine]) -> Runtime:
        """Return a runtime with new settings and the present threads.

        An engine whose queue would be too short to use a larger budget is taken out of `kept`.
        """
        assert self._runtime
        options = {name: engine_core(engine).options for name, engine in self.engines.items()}
        replaced = {options[name] for name in options.keys() - kept.keys()}
        runtime = successor_runtime(wanted, self._runtime, replaced)
        for name, engine in list(kept.items()):
            if runtime_core(runtime).plan(options[name]).max_pending > engine.plan.max_pending:
                del kept[name]
                replaced.add(options[name])
        return runtime

    @contextlib.contextmanager
    def _errors_of(self, name: str) -> Iterator[None]:
        if self._origin is None:
            yield
            return
        with error_context(f"{self._origin}: engine {name!r}"):
            try:
                yield
            except ModelError as error:
                raise ConfigError(f"model: {error}") from error
