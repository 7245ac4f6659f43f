"""A live source's lag, and a long video's memory: `python -m benchmarks.pipeline`."""

import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import av
import numpy as np
from skimage import data as photos

import evo
from benchmarks.pairs import pairs, print_machine, report, seconds

PICTURE = photos.coffee()
PEAK_MEMORY = """
import sys, evo
with evo.Engine("resnet18", run_mode="throughput") as engine:
    for _ in evo.Pipeline({"video": sys.argv[1]}, engine.infer):
        pass
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""


def panning_video(path, frames, fps):
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", rate=fps, options={"preset": "veryfast"})
        stream.height, stream.width = PICTURE.shape[:2]
        for shift in range(frames):
            picture = av.VideoFrame.from_ndarray(np.roll(PICTURE, shift, axis=1), format="rgb24")
            container.mux(stream.encode(picture))
        container.mux(stream.encode(None))
    return path


def live_lag(folder):
    with evo.Engine("resnet18") as engine:
        frame = next(evo.open_source(panning_video(folder / "one.mp4", 1, 25)))
        for in_flight in 1, 2:
            alone = statistics.median(seconds(lambda: engine.infer(frame)) for _ in range(50))
            fps = round(3 / alone)
            source = evo.open_source(panning_video(folder / "live.mp4", 10 * fps, fps), live=True)
            with evo.Pipeline({"camera": source}, engine.infer, in_flight) as pipeline:
                items = list(pipeline)
            timings = [item.value.timing for item in items]
            per_frame = statistics.median(
                timing.preprocess + timing.inference for timing in timings
            )
            stats = pipeline.stats()["camera"]
            lags = "/".join(f"{lag / per_frame:.1f}" for lag in vars(stats.lag).values())
            print(
                f"in_flight={in_flight}, {fps} frames a second, {per_frame * 1e3:.0f} ms a frame "
                f"({alone * 1e3:.0f} alone): lag p50/p95/p99 is {lags} frame times; {len(items)} "
                f"delivered + {sum(item.dropped for item in items)} dropped of {stats.produced}"
            )


def long_video_memory(folder):
    def peak(frames):
        video = panning_video(folder / f"{frames}.mp4", frames, 25)
        command = [sys.executable, "-c", PEAK_MEMORY, video]
        return lambda: int(subprocess.check_output(command))

    peaks = pairs(peak(600), peak(60), 3, measure=lambda run: run())
    report("peak memory, 600 frames / 60 frames", (long / short for long, short in peaks), "x", 3)


if __name__ == "__main__":
    print_machine()
    with tempfile.TemporaryDirectory() as scratch:
        long_video_memory(Path(scratch))
        live_lag(Path(scratch))
