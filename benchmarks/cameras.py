"""The tracker's time, how many 1080p cameras two cores can follow, and the cost of tiles."""

import functools
import itertools
import os
import statistics
from concurrent.futures import ThreadPoolExecutor

import av
import cv2
import numpy as np
import onnxruntime

import evo
from benchmarks import by_hand
from benchmarks.pairs import main, pairs, report, seconds
from benchmarks.work import data, written
from evo.cameras.camera import Camera
from evo.cameras.cameras import Cameras
from evo.cameras.settings import CameraSettings
from evo.engine.tiles.cutting import cut_tiles
from evo.tasks.detect import Detection
from tests import mot
from tests.specs import hosted

CORES = 2
CAMERAS = 4
CLIP_SECONDS, CLIP_FPS, MAX_FPS = 6, 25, 5
PAIRS = 7
TILE = 640
TABLE = ((500, 375), (1500, 375), (1500, 1080), (500, 1080))


def tracker():
    sequences = [list(mot.detections_by_frame(data(), name).values()) for name in mot.SEQUENCES]
    _print_tracker_time("the MOT15 sequences", sequences)
    for count in 5, 50, 500:
        _print_tracker_time(f"{count} objects", [_crowd(count)])


def cameras():
    """Read files as fast as possible: each second of video done in a second is one camera."""
    model, clip = data() / "models/yolox_nano.onnx", _clip()
    options = (("max_fps", MAX_FPS),)
    settings = CameraSettings(str(clip), clip.name, "main", options, zones=(("table", TABLE),))
    session_options = onnxruntime.SessionOptions()
    session_options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model, session_options, ["CPUExecutionProvider"])
    expected_frames = CAMERAS * CLIP_SECONDS * MAX_FPS

    def ours():
        with Cameras(Camera(str(n), settings, hosted(engine)) for n in range(CAMERAS)) as updates:
            assert sum(update.result is not None for update in updates) == expected_frames

    def theirs():
        with ThreadPoolExecutor(CORES) as pool:
            answers = pool.map(functools.partial(_follow_by_hand, session), [clip] * CAMERAS)
            assert sum(map(len, answers)) == expected_frames

    run_mode = f"throughput:cpu_threads({CORES})"
    with evo.Engine(model, run_mode=run_mode, postprocess=evo.Detect("yolox")) as engine:
        times = list(pairs(ours, theirs, PAIRS))
    video_seconds = CAMERAS * CLIP_SECONDS
    title = f"1080p H.264 cameras at {MAX_FPS} of {CLIP_FPS} frames a second"
    report(f"{title}: Evo", (video_seconds / mine for mine, _ in times), "", 1)
    report(f"{title}: by hand", (video_seconds / other for _, other in times), "", 1)
    report("Evo, which also tracks, against by hand", (other / mine for mine, other in times), "x")


def tiles():
    """One 4K picture with tiles, against a loop that runs the same passes and merges nothing."""
    scene = cv2.imread(str(min((data() / "scenes").glob("*.jpg"))))
    frame = evo.Frame(np.ascontiguousarray(np.tile(scene, (9, 9, 1))[:2160, :3840]), "bgr")
    crops = [frame, *map(frame.crop, cut_tiles(frame.width, frame.height, TILE))]
    model, task = data() / "models/yolox_nano.onnx", evo.Detect("yolox")
    with (
        evo.Engine(model, run_mode="throughput", postprocess=task, tiles=TILE) as tiled,
        evo.Engine(model, run_mode="throughput", postprocess=task) as plain,
    ):
        times = list(pairs(lambda: tiled.infer(frame), lambda: [*map(plain.infer, crops)], PAIRS))
    report(f"A 4K picture in {len(crops)} passes", (1e3 * mine for mine, _ in times), "ms", 0)
    report("Tiles against a loop over them", (other / mine for mine, other in times), "x")


def _print_tracker_time(name, sequences):
    def track():
        for frames in sequences:
            tracker = evo.Tracker()
            for number, detections in enumerate(frames):
                tracker.update(detections, number / mot.FPS)

    per_frame = statistics.median(seconds(track) for _ in range(9)) / sum(map(len, sequences))
    print(f"{f'Tracker, a frame of {name}':<68} {per_frame * 1e6:.0f} us", flush=True)


def _crowd(count, frames=100):
    """Return the detections of people who walk straight on, as densely whatever their number."""
    random = np.random.default_rng(0)
    starts = random.uniform(0, 200 * count**0.5, (count, 2))
    steps = random.normal(0, 2, (count, 2))
    corners = (starts + steps * n + random.normal(0, 1, (count, 2)) for n in range(frames))
    return [
        [Detection((x, y, x + 40, y + 100), 0.9, 0, "person") for x, y in frame.tolist()]
        for frame in corners
    ]


def _clip():
    """Encode people.mp4's pictures as a camera does: 4 Mbit/s, with no B-frames."""
    path = written("camera.mp4", b"")
    options = {"preset": "veryfast", "bf": "0", "g": str(2 * CLIP_FPS)}
    with av.open(data() / "video/people.mp4") as source, av.open(path, "w") as target:
        stream = target.add_stream("libx264", CLIP_FPS, options, width=1920, height=1080)
        stream.bit_rate = 4_000_000
        for picture in itertools.islice(source.decode(video=0), 50, 50 + CLIP_SECONDS * CLIP_FPS):
            pixels = picture.to_ndarray(width=1920, height=1080)
            target.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "yuv420p")))
        target.mux(stream.encode(None))
    return path


def _follow_by_hand(session, clip):
    """Decode every frame, and convert and infer only those that are kept."""
    recipe, answers = by_hand.RECIPES["yolox_nano"], []
    name = session.get_inputs()[0].name
    with av.open(clip) as container:
        container.streams.video[0].thread_count = 1
        for picture in itertools.islice(container.decode(video=0), 0, None, CLIP_FPS // MAX_FPS):
            size = picture.width, picture.height
            width, height = recipe.scaled(*size)
            small = picture.to_ndarray(width=width, height=height, format="bgr24")
            outputs = session.run(None, {name: by_hand.tensor(recipe, small)})
            answers.append(recipe.answer(outputs, size))
    return answers


if __name__ == "__main__":
    cv2.setNumThreads(1)
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:CORES])
    main(tracker, cameras, tiles)
