"""Keeps OpenCV, BLAS and OpenMP to one thread while any engine in the process is open.

Frames are already spread over the cores, so a pool inside each would oversubscribe them. OpenCV's
and BLAS's settings belong to the process. OpenMP's belongs to a thread, so each sets its own.
"""

import contextlib
import threading

import cv2
import threadpoolctl

_lock = threading.Lock()
_holders: set[object] = set()
_undo = contextlib.ExitStack()
_openmp: list[threadpoolctl.ThreadpoolController] = []
_this_thread = threading.local()


def hold(holder: object) -> None:
    with _lock:
        if not _holders:
            pools = threadpoolctl.ThreadpoolController()
            _openmp[:] = [pools.select(user_api="openmp")]
            _undo.callback(cv2.setNumThreads, cv2.getNumThreads())
            _undo.enter_context(pools.select(user_api="blas").limit(limits=1))
            cv2.setNumThreads(1)
        _holders.add(holder)
    limit_this_thread()


def release(holder: object) -> None:
    """The last holder gives the host program its own settings back."""
    with _lock:
        _holders.discard(holder)
        if not _holders:
            _undo.close()
    restore_this_thread()


def limit_this_thread() -> None:
    if _holders and "limit" not in vars(_this_thread):
        _this_thread.limit = _openmp[0].limit(limits=1)


def restore_this_thread() -> None:
    if not _holders and "limit" in vars(_this_thread):
        vars(_this_thread).pop("limit").restore_original_limits()
