"""Keeps OpenCV, BLAS and OpenMP to one thread while any engine in the process is open.

Frames are already spread over the cores, so a pool inside each would oversubscribe them. OpenCV's
and BLAS's settings belong to the process. OpenMP's belongs to a thread, so each sets its own.
"""

import contextlib
import os
import threading

import cv2
import threadpoolctl

from evo.scheduling.reentrancy import holds_lock

_lock = threading.Lock()
_holders: set[object] = set()
_undo = contextlib.ExitStack()
_blas: dict[str, tuple[threadpoolctl.LibController, int]] = {}  # the host's settings, by library
_openmp: list[threadpoolctl.ThreadpoolController] = []
_this_thread = threading.local()


@holds_lock
def hold(holder: object) -> None:
    """Limit the pools to one thread until every holder has called `release`."""
    with _lock:
        if not _holders:
            pools = threadpoolctl.ThreadpoolController()
            _openmp[:] = [pools.select(user_api="openmp")]
            _undo.callback(cv2.setNumThreads, cv2.getNumThreads())
            for library in pools.select(user_api="blas").lib_controllers:
                if library.num_threads > 1:
                    _blas[library.filepath] = library, library.num_threads
                    _set_blas(library, 1)
            cv2.setNumThreads(1)
        _holders.add(holder)
    limit_this_thread()


@holds_lock
def release(holder: object) -> None:
    """End one holder's limit. The last gives the host program its own settings back."""
    with _lock:
        _holders.discard(holder)
        if not _holders:
            _undo.close()
    restore_this_thread()


def limit_this_thread() -> None:
    """Limit OpenMP on this thread, if anything holds the pools."""
    if _holders and "limit" not in vars(_this_thread):
        _this_thread.limit = _openmp[0].limit(limits=1)


@holds_lock
def restore_this_thread() -> None:
    """Restore BLAS, and OpenMP on this thread, unless something still holds the pools."""
    with _lock:
        for path, (library, threads) in [] if _holders else list(_blas.items()):
            if _set_blas(library, threads):
                del _blas[path]
    if not _holders and "limit" in vars(_this_thread):
        vars(_this_thread).pop("limit").restore_original_limits()


def _set_blas(library: threadpoolctl.LibController, threads: int) -> bool:
    """Set a BLAS library's threads, and return whether that worked.

    threadpoolctl obeys only the thread that last set a limit, until that leaves a `with`. Engines
    open on one thread and close on another, so an empty `with` gives up the claim.
    """
    with _openmp[0].limit(limits=None):
        library.set_num_threads(threads)
    return bool(library.num_threads == threads)


def _restore_in_child() -> None:
    """Give a forked child, in which no engine is open, the host program's own settings."""
    global _lock
    _lock = threading.Lock()  # a thread that held it at the fork is not there to release it
    _holders.clear()
    release(None)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_restore_in_child)
