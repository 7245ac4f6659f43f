"""Compares speeds. Machines are noisy, so the things compared take turns, round after round."""

import itertools
import math
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import TypeVar

Key = TypeVar("Key")

_MIN_ROUNDS, _MAX_ROUNDS = 3, 41
_LONG_CALL_S = 0.1  # beside which a first call's set-up, and the noise, are small


def measure_interleaved(
    measures: Mapping[Key, Callable[[], float]], rounds: int
) -> dict[Key, float]:
    """Take each measurement once per round, and return the median of each."""
    samples = list(itertools.islice(_rounds(measures), rounds))
    return {key: statistics.median(sample[key] for sample in samples) for key in measures}


def relative_times(
    calls: Mapping[Key, Callable[[], object]], seconds: float, decisive: float = math.inf
) -> dict[Key, float]:
    """Time calls for about `seconds`, and return each as a multiple of the first's time.

    It ends early if the others take `decisive` times as long in every round. It counts the whole
    process's CPU time, so other programs do not matter, and each call should use one thread.
    """
    first, *rest = calls
    rounds = _rounds({key: partial(_cpu_seconds, call) for key, call in calls.items()})
    deadline, warm_up = time.process_time() + seconds, next(rounds)
    is_long = min(warm_up.values()) > _LONG_CALL_S
    ratios: list[dict[Key, float]] = []
    for sample in itertools.chain([warm_up] * is_long, rounds):
        ratios.append({key: taken / sample[first] for key, taken in sample.items()})
        is_decided = all(ratio[key] > decisive for ratio in ratios for key in rest)
        is_over = len(ratios) >= _MIN_ROUNDS and (is_decided or time.process_time() > deadline)
        if is_over or (is_long and is_decided) or len(ratios) == _MAX_ROUNDS:
            break
    return {key: statistics.median(ratio[key] for ratio in ratios) for key in calls}


def _rounds(measures: Mapping[Key, Callable[[], float]]) -> Iterator[dict[Key, float]]:
    """Measure for ever. Alternate rounds run in reverse, so that nothing is always first."""
    for order in itertools.cycle([list(measures), list(measures)[::-1]]):
        yield {key: measures[key]() for key in order}


def _cpu_seconds(call: Callable[[], object]) -> float:
    """Return a call's CPU time, or its time by the clock if that is less or the other is 0."""
    started, cpu_started = time.perf_counter(), time.process_time()
    call()
    cpu, elapsed = time.process_time() - cpu_started, time.perf_counter() - started
    return min(cpu or elapsed, elapsed)
