"""A program that uses RapidOCR or NudeNet, and knows nothing of Evo.

    python onnxruntime_program.py rapidocr|nudenet < PATHS

For each line of picture paths, it prints a line of JSON: the answers, the seconds that they took,
and its bytes of memory: resident, resident but not from files, and resident at the most.
"""

import json
import resource
import sys
import time

import psutil


def rapidocr():
    from rapidocr import RapidOCR

    engine = RapidOCR(params={"Global.log_level": "error"})

    def read(path):
        result = engine(path)
        lines = zip(result.txts, result.scores, result.boxes.reshape(-1, 8).tolist(), strict=True)
        return [{"class": text, "score": score, "box": box} for text, score, box in lines]

    return read


def nudenet():
    from nudenet import NudeDetector

    return NudeDetector().detect


def main():
    answer = {"rapidocr": rapidocr, "nudenet": nudenet}[sys.argv[1]]()
    for line in sys.stdin:
        started = time.perf_counter()
        answers = [answer(path) for path in json.loads(line)]
        seconds = time.perf_counter() - started
        memory = psutil.Process().memory_info()
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024  # on Linux
        memories = memory.rss, memory.rss - memory.shared, peak
        print(json.dumps([answers, seconds, *memories]), flush=True)


if __name__ == "__main__":
    main()
