"""Lets a compile hand work to the other cores. LLVM's bindings run one call at a time."""

import contextlib
import multiprocessing
import os
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future, ProcessPoolExecutor
from contextvars import ContextVar
from typing import Any, TypeVar

T = TypeVar("T")

_MAX_WORKERS = 4  # which keep up with the one process that writes the IR
_pool = ContextVar[Executor | None]("pool", default=None)


@contextlib.contextmanager
def on_every_core() -> Iterator[None]:
    """Have `start` use forked processes. Only a process of Evo's own is safe to fork."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else 1
    if cores == 1:
        yield
        return
    context = multiprocessing.get_context("fork")
    with ProcessPoolExecutor(min(cores, _MAX_WORKERS), context, _end_with_parent) as pool:
        pool.submit(int)  # which forks them, while this process is still small
        token = _pool.set(pool)
        try:
            yield
        finally:
            _pool.reset(token)


def start(function: Callable[..., T], *arguments: Any) -> Future[T]:
    """Start a call on another core, or without one, make it now."""
    if pool := _pool.get():
        return pool.submit(function, *arguments)
    future = Future[T]()
    future.set_result(function(*arguments))
    return future


def _end_with_parent() -> None:
    def wait() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
        os._exit(1)

    threading.Thread(target=wait, daemon=True).start()
