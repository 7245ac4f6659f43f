"""The InferenceSessions of one graph, shared by every engine and device that runs it.

A session's thread count is fixed, so there is a set for each count. All callers share the one
with a single thread. One with more has a pool of its own, and serves one frame at a time.
"""

import ctypes
import os
import threading
import weakref
from collections import defaultdict

import onnxruntime as ort

from evo._util.tensors import Tensors
from evo.backends.arithmetic import Arithmetic
from evo.backends.failures import classify_cpu_error
from evo.backends.onnxruntime.graph_cache import open_session, optimise_model
from evo.backends.preparation import preparing
from evo.models.model import Model


class Sessions:
    """A pool of InferenceSessions for one graph, by thread count."""

    def __init__(self, model: Model, arithmetic: Arithmetic, has_arena: bool = True) -> None:
        """Without an arena, a session keeps no memory between frames, and is a little slower."""
        self.model = model
        self._arithmetic, self._has_arena = arithmetic, has_arena
        self._output_names = [spec.name for spec in model.outputs]
        with preparing():
            self._graph = optimise_model(model, arithmetic)
        self.too_large, self.notes = self._graph.too_large, self._graph.notes
        self._creation_lock = threading.Lock()
        self._single_threaded: ort.InferenceSession | None = None
        self._idle: defaultdict[int, list[ort.InferenceSession]] = defaultdict(list)
        self._prepared_counts: set[int] = set()
        self._created: list[ort.InferenceSession] = []
        _every.add(self)

    def prepare(self, threads: int) -> None:
        """Create the first session with this many threads, unless it exists."""
        with preparing(), self._creation_lock:
            if threads not in self._prepared_counts:
                if threads == 1:
                    self._single_threaded = self._create(1)
                else:
                    self._idle[threads].append(self._create(threads))
                self._prepared_counts.add(threads)

    def run(self, feed: Tensors, threads: int, options: ort.RunOptions) -> Tensors:
        """Run a frame on an idle session, creating one if all are busy.

        Raises FrameError if the input is at fault, and DeviceError if onnxruntime is.
        """
        if threads not in self._prepared_counts:
            self.prepare(threads)
        try:
            session = self._single_threaded if threads == 1 else self._idle[threads].pop()
        except IndexError:
            with preparing():
                session = self._create(threads)
        assert session is not None
        try:
            values = session.run(self._output_names, feed, options)
        except Exception as error:
            raise classify_cpu_error("onnxruntime", self.model, feed, error) from None
        finally:
            if threads > 1:
                self._idle[threads].append(session)
        return dict(zip(self._output_names, values, strict=True))

    def start_again(self) -> None:
        """In a forked child, set the sessions aside for ever, and make new ones as they are needed.

        They lack their threads there, and destroying one would wait for those.
        """
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._created))
        self._creation_lock = threading.Lock()
        self._idle, self._created = defaultdict(list), []
        self._prepared_counts &= {1}

    def _create(self, threads: int) -> ort.InferenceSession:
        if not self._graph.path.exists():  # the cache was cleared under a running program
            self._graph = optimise_model(self.model, self._arithmetic)
        options = self._graph.options(threads)
        options.enable_cpu_mem_arena = self._has_arena
        # onnxruntime would keep a memory plan for every input shape that it ever sees.
        options.enable_mem_pattern = all(spec.static for spec in self.model.inputs)
        self._created.append(session := open_session(self._graph.path, options, self.model))
        return session


_every = weakref.WeakSet[Sessions]()
_shared = weakref.WeakValueDictionary[tuple[str, Arithmetic], Sessions]()


def sessions_for(model: Model, arithmetic: Arithmetic) -> Sessions:
    """Return the process's shared sessions for a model, creating them if there are none."""
    key = model.fingerprint, arithmetic
    return _shared.get(key) or _shared.setdefault(key, Sessions(model, arithmetic))


def forget_all() -> list[Sessions]:
    """Stop sharing the sessions that exist now, and return them."""
    existing = list(_shared.values())
    _shared.clear()
    return existing


def _start_again() -> None:
    for sessions in _every:
        sessions.start_again()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_again)
