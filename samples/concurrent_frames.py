"""Three threads, each with its own instance and stream of frames, inside one thread budget."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from photos import CAT, COFFEE, ROCKET

import evo


def watch(frames):
    run_mode, task = "throughput:cpu_threads(2)", evo.Classify(top=1)
    with evo.Engine("resnet18", "FP32:CPU", run_mode, postprocess=task) as engine:
        return Counter(result.value[0].label for result in engine.map(frames))


with ThreadPoolExecutor() as pool:
    for seen in pool.map(watch, ([photo] * 10 for photo in (CAT, COFFEE, ROCKET))):
        print(dict(seen))
