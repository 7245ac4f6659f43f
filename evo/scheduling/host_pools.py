"""Keeps OpenCV, BLAS and OpenMP to one thread while any engine in the process is open.

Frames are already spread over the cores, so a pool inside each would oversubscribe them.
"""

import contextlib
import threading

import cv2
import threadpoolctl

_lock = threading.Lock()
_holders: set[object] = set()
_undo = contextlib.ExitStack()


def hold(holder: object) -> None:
    with _lock:
        if not _holders:
            _undo.callback(cv2.setNumThreads, cv2.getNumThreads())
            _undo.enter_context(threadpoolctl.threadpool_limits(1))
            cv2.setNumThreads(1)
        _holders.add(holder)


def release(holder: object) -> None:
    """The last holder gives the host program its own settings back."""
    with _lock:
        _holders.discard(holder)
        if not _holders:
            _undo.close()
