"""Runs the process's background compiles one at a time, each in a child of low priority."""

import atexit
import contextlib
import logging
import os
import signal
import threading
from collections.abc import Callable
from typing import NamedTuple

from evo.backends.isolation import LOW_PRIORITY, LOWER_PRIORITY, Child

Lend = Callable[[Child], contextlib.AbstractContextManager[object]]
"""Gives a child a share of a thread budget, for as long as a block lasts."""

_EXIT_TIMEOUT_S = 0.5

log = logging.getLogger("evo")


class Job(NamedTuple):
    """A compile under way."""

    owner: object
    child: Child
    thread: threading.Thread


_is_busy = threading.Lock()  # held from a job's start until its end, and never waited for
_job: Job | None = None
_is_exiting = False


def try_to_start(owner: object, work: Callable[[], object], lend: Lend | None = None) -> bool:
    """Start some work unless other work is under way. A size that keeps coming asks again.

    Without a lent thread, the work competes with the frames, and so has a lower priority.
    """
    global _job
    if _is_exiting or not _is_busy.acquire(blocking=False):
        return False
    child = Child(LOW_PRIORITY if lend else LOWER_PRIORITY)

    def run() -> None:
        global _job
        try:
            # A program may have this signal end it, and the child may die while it is written to.
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGPIPE])
            with (lend or contextlib.nullcontext)(child), child:
                work()
        except Exception as error:  # the frames go on without it
            log.info("A background compile failed: %s", error)
        finally:
            _job = None
            _is_busy.release()

    thread = threading.Thread(target=run, name="evo-compiler", daemon=True)
    _job = Job(owner, child, thread)
    try:
        thread.start()
    except RuntimeError:  # no more threads
        _job = None
        _is_busy.release()
        return False
    return True


def is_working() -> bool:
    return _job is not None


def is_working_for(owner: object) -> bool:
    return (job := _job) is not None and job.owner is owner


def cancel(owner: object) -> None:
    """End the work under way, if it is this owner's, without waiting."""
    if (job := _job) and job.owner is owner:
        job.child.cancel()


@atexit.register
def _stop() -> None:
    global _is_exiting
    _is_exiting = True
    if job := _job:
        job.child.cancel()
        job.thread.join(_EXIT_TIMEOUT_S)  # in which it removes its unfinished files


def _forget_parents_job() -> None:
    global _is_busy, _job
    _is_busy, _job = threading.Lock(), None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_parents_job)
