"""Interleaved pairs: both sides of a comparison meet the same noise."""

import platform
import statistics
import sys
import time
from importlib.metadata import version

import psutil

from evo.backends.host_cpu import cpu_identity


def seconds(work):
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def settle():
    """Wait out the threads that the last side left spinning."""
    while True:
        used = time.process_time()
        time.sleep(0.01)
        if time.process_time() - used < 0.002:
            return


def pairs(ours, theirs, count, measure=seconds):
    """Measure both `count` times, after a warm-up, swapping which goes first."""
    ours(), theirs()
    for n in range(count):
        if n % 2:
            mine, other = measure(ours), measure(theirs)
        else:
            other, mine = measure(theirs), measure(ours)
        yield mine, other


def report(name, values, unit, digits=2):
    """Print the median of `values`, and the quartiles around it."""
    values = list(values)
    low, median, high = (f"{q:.{digits}f}" for q in statistics.quantiles(values, n=4))
    print(f"{name:<68} {median}{unit}  ({low} to {high}, {len(values)} pairs)", flush=True)


def speed_ratio(name, ours, theirs, count, digits=2):
    """Print how many times faster `ours` is than `theirs`, over `count` pairs."""
    report(name, (other / mine for mine, other in pairs(ours, theirs, count)), "x", digits)


def print_machine():
    facts = (" ".join(line.split()) for line in cpu_identity() if line.startswith(("model", "cpu")))
    print(
        f"{psutil.cpu_count(logical=False)} cores, {platform.machine()}, {', '.join(facts)}, "
        f"Python {platform.python_version()}, onnxruntime {version('onnxruntime')}"
    )


def main(*benchmarks):
    """Run the benchmarks that the command line names, or else all."""
    print_machine()
    for benchmark in benchmarks:
        if benchmark.__name__ in sys.argv or len(sys.argv) == 1:
            benchmark()
