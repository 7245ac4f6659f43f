"""Evo against the fastest peer on each workload: `python -m benchmarks.peers [WORD...]`.

Words such as `rfb320`, `nv12`, `latency` or `1` keep only the cases that have them.
"""

import contextlib
import dataclasses
import itertools
import statistics
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil

from benchmarks.pairs import print_machine, seconds, settle
from benchmarks.rivals import Evo, peers_for
from benchmarks.work import FRAMES, KINDS, Case

PAIRS = {"rfb320": 11}  # its samples are short
CONTENDER_MARGIN = 1.15  # a peer this close to the best in two trials is measured in full
USUAL_BEST = "onnxruntime"  # and so is this one, lest a bad moment leave Evo a weaker rival
MODES, INSTANCES = ("latency", "throughput"), (1, 4)


def check(name, case, ours, theirs):
    """Assert that a peer gives Evo's outputs, or nine in ten of its confident answers."""
    if case.kind == "tensors":
        for a, b in zip(itertools.chain(*ours), itertools.chain(*theirs), strict=True):
            assert np.linalg.norm(a - b) <= 1e-4 * np.linalg.norm(b), f"{name} differs on {case}"
        return
    least = {"yolox_nano": 0.45, "yolov8n_320": 0.45, "rfb320": 0.85}.get(case.model, 0.2)
    found = []
    for pair in zip(ours, theirs, strict=True):
        for one, other in pair, pair[::-1]:
            for score, class_id, *_ in one:
                if score > least:
                    scores = (answer[0] for answer in other if answer[1] == class_id)
                    found.append(any(abs(score - rival) < 0.12 for rival in scores))
    assert sum(found) >= 0.9 * len(found), f"{name} differs on {case}: {sum(found)} of {len(found)}"


def measure(case, pool):
    """Return the fastest peer's name, its times divided by Evo's, and Evo's median time."""
    shares = case.shares()

    def run(side):
        return list(itertools.chain(*pool.map(side, shares, itertools.count())))

    def timed(side):
        settle()
        return seconds(lambda: run(side))

    with contextlib.ExitStack() as stack:
        ours = stack.enter_context(contextlib.closing(Evo(case)))
        peers = {name: kind(case) for name, kind in peers_for(case).items()}
        expected = run(ours)
        for name, peer in peers.items():
            stack.callback(peer.close)
            check(name, case, expected, run(peer))
        trial = {name: timed(peer) for name, peer in peers.items()}
        trial = {name: min(trial[name], timed(peer)) for name, peer in peers.items()}
        sides = {
            name: peers[name]
            for name, took in trial.items()
            if took <= min(trial.values()) * CONTENDER_MARGIN or name == USUAL_BEST
        }
        times = {name: [] for name in ("Evo", *sides)}
        for number in range(PAIRS.get(case.model, 7)):
            for name in reversed(times) if number % 2 else times:
                times[name].append(timed(sides.get(name, ours)))
    fastest = min(sides, key=lambda name: statistics.median(times[name]))
    return fastest, np.divide(times[fastest], times["Evo"]), statistics.median(times["Evo"])


def main():
    print_machine()
    cases = itertools.starmap(Case, itertools.product(FRAMES, KINDS, MODES, INSTANCES))
    medians, behind = [], 0
    with ThreadPoolExecutor(max(INSTANCES)) as pool:
        for case in cases:
            if {*sys.argv[1:]} <= {*map(str, dataclasses.astuple(case))}:
                psutil.cpu_times_percent()
                peer, ratios, took = measure(case, pool)
                stolen = getattr(psutil.cpu_times_percent(), "steal", 0)  # by a busy host, on Linux
                low, median, high = np.percentile(ratios, [25, 50, 75])
                medians.append(median)
                behind += high < 1
                print(
                    f"{case.model:12}{case.kind:8}{case.mode:11}{case.instances}  {median:.2f}x "
                    f"({low:.2f} to {high:.2f})  {FRAMES[case.model] / took:5.0f} fps  "
                    f"{stolen:2.0f}% stolen  {peer}",
                    flush=True,
                )
    mean = statistics.geometric_mean(medians)
    print(f"geometric mean {mean:.3f}x; behind beyond the quartiles in {behind} of {len(medians)}")


if __name__ == "__main__":
    main()
