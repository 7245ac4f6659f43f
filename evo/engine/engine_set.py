"""Named engines that can be replaced while they are in use.

One lock lets only one `update` run at a time, and makes `close` wait for it. Reading takes none.
"""

import contextlib
import threading
import weakref
from collections.abc import Callable, Mapping

from evo.engine.core import EngineCore
from evo.engine.engine import engine_core
from evo.engine.hosted import HostedEngine
from evo.engine.identity import engine_identity
from evo.engine.runtime import Runtime, open_runtime, plan_on, runtime_core, successor_runtime
from evo.engine.spec import EngineSetSpec
from evo.errors import ConfigError, EngineClosedError
from evo.models.resolve import resolve

Check = Callable[[Mapping[str, HostedEngine]], object]


class EngineSet:
    """The engines that `read_spec` describes. The first `update` opens them.

    They run on `runtime` if it is given, and else on the spec's. An update replaces the mapping
    `engines`, and never changes it.
    """

    def __init__(
        self, read_spec: Callable[[], EngineSetSpec], runtime: Runtime | None = None
    ) -> None:
        self._read_spec = read_spec
        self._given_runtime = runtime
        self.engines: dict[str, HostedEngine] = {}
        self._identities: dict[str, object] = {}
        self._runtime: Runtime | None = None
        self._cores = weakref.WeakSet[EngineCore]()  # which outlive their dropped engines
        self._lock = threading.RLock()
        self._is_updating = self._is_closed = False

    def close(self, timeout: float | None = None) -> None:
        """Close every engine, including replaced ones that somebody still holds."""
        with self._lock:  # not while draining, since a frame's callback may close these too
            self._is_closed = True
        with contextlib.ExitStack() as closing:
            for core in list(self._cores):
                closing.callback(core.close, cancel=False, timeout=timeout)

    def update(self, check: Check | None = None) -> None:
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
                self._update(self._read_spec(), check)
            finally:
                self._is_updating = False

    def _update(self, spec: EngineSetSpec, check: Check | None) -> None:
        models = {}
        identities: dict[str, object] = {}
        for name, stated in spec.engines.items():
            with spec.errors_of(name):
                models[name] = resolve(stated)
                identities[name] = engine_identity(stated, models[name], spec.runtime.catalogue)
        kept = {
            name: engine
            for name, engine in self.engines.items()
            if identities.get(name) == self._identities[name] and not engine.is_closed
        }
        runtime = self._given_runtime or open_runtime(spec.runtime)
        if self._runtime:
            runtime = self._continue_runtime(runtime, kept)

        with contextlib.ExitStack() as on_error:
            engines = {}
            for name, stated in spec.engines.items():
                with spec.errors_of(name):
                    engines[name] = kept.get(name) or on_error.enter_context(
                        HostedEngine(stated, runtime, models[name])
                    )
            if check:
                check(engines)
            on_error.pop_all()

        self._cores.update(map(engine_core, engines.values()))
        runtime_core(runtime).take_over([engine.spec for engine in kept.values()])
        self.engines, self._identities, self._runtime = engines, identities, runtime

    def _continue_runtime(self, wanted: Runtime, kept: dict[str, HostedEngine]) -> Runtime:
        """Return a runtime with new settings and the present threads.

        An engine whose queue would be too short to use a larger budget is taken out of `kept`.
        """
        assert self._runtime
        replaced = {engine.spec for name, engine in self.engines.items() if name not in kept}
        runtime = successor_runtime(wanted, self._runtime, replaced)
        for name, engine in list(kept.items()):
            if plan_on(runtime, engine.spec).max_pending > engine.max_pending:
                del kept[name]
                replaced.add(engine.spec)
        return runtime
