"""Shares a number of threads between the calls that are under way."""

import functools
import os
import weakref

from evo.scheduling.machine import read_machine


class Budget:
    """As in onnxruntime, no call waits: one that finds no thread free runs on its caller's alone.

    List operations are atomic, so there is no lock. A race gives one call a few threads too many.
    """

    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._taken: list[int] = []
        _budgets.add(self)

    def take(self) -> int:
        """Return the number of threads for a call, which must give them back."""
        threads = max(1, self._threads - sum(self._taken))
        self._taken.append(threads)
        return threads

    def give_back(self, threads: int) -> None:
        self._taken.remove(threads)

    def forget_calls(self) -> None:
        self._taken = []


def budget_for(stated_threads: int) -> Budget:
    """Return a session's own budget, or the process's if its options state no number."""
    return Budget(stated_threads) if stated_threads > 0 else _shared_budget()


@functools.cache
def _shared_budget() -> Budget:
    return Budget(read_machine().cores)


_budgets = weakref.WeakSet[Budget]()


def _forget_parents_calls() -> None:
    for budget in _budgets:
        budget.forget_calls()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_parents_calls)
