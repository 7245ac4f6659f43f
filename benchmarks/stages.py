"""Single stages of a frame's way, each against a plainer form: `python -m benchmarks.stages`."""

import functools
import io
import itertools
import time

import av
import numpy as np
from PIL import Image

import evo
from benchmarks.pairs import main, pairs, report, speed_ratio
from benchmarks.work import data, written
from evo.frames.geometry import Placement
from evo.frames.images import decode_image
from evo.tasks.context import Context
from evo.tasks.nms import non_max_suppression

PAIRS = 7
CLIP_SECONDS, CLIP_FPS = 3, 30
CODECS = {
    "H.264": ("mp4", "libx264", "yuv420p", {"preset": "veryfast", "bf": "0", "g": "30"}),
    "H.264 with B-frames": ("mp4", "libx264", "yuv420p", {"preset": "veryfast", "g": "30"}),
    "Motion JPEG": ("avi", "mjpeg", "yuvj420p", {}),
}


def large_jpegs():
    """Time a JPEG's decoding and preprocessing, reduced and in full. The model is left out."""
    with evo.Engine("resnet18") as engine:

        def reduced(jpegs):
            return sum(engine.infer(jpeg).timing.preprocess for jpeg in jpegs)

        def in_full(jpegs):
            started = time.perf_counter()
            frames = [decode_image(jpeg) for jpeg in jpegs]
            decoding = time.perf_counter() - started
            return decoding + sum(engine.infer(frame).timing.preprocess for frame in frames)

        for size in (1920, 1080), (3840, 2160):
            jpegs = [_grainy_jpeg(path, size) for path in sorted((data() / "photos").iterdir())[:4]]
            sides = functools.partial(reduced, jpegs), functools.partial(in_full, jpegs)
            times = pairs(*sides, PAIRS, measure=lambda side: side())
            report(f"A JPEG of {size}, reduced / in full", (b / a for a, b in times), "x")


def dropped_frames():
    for name, codec in CODECS.items():
        clip = _clip(*codec)
        for max_fps in 5, 1:
            sides = functools.partial(_read, clip, max_fps), functools.partial(_read, clip, None)
            times = list(pairs(*sides, 5, _cpu_seconds))
            report(f"1080p {name}, max_fps={max_fps} / every frame", (b / a for a, b in times), "x")
        report("  every frame, of a core", (100 * b / CLIP_SECONDS for _, b in times), "%", 0)


def suppression():
    """Four times the candidates would take 16 times as long if every pair were compared."""
    random = np.random.default_rng(0)

    def suppress(count):
        corners = random.uniform(0, 2000, (count, 2))
        sides = np.exp(random.uniform(np.log(2), np.log(1000), (count, 2)))
        boxes = np.hstack([corners, corners + sides]).tolist()
        return lambda: non_max_suppression(boxes, 0.45)

    times = list(pairs(suppress(5000), suppress(20_000), PAIRS))
    report("NMS of 5,000 boxes with sides from 2 to 1,000", (a * 1e3 for a, _ in times), " ms", 0)
    report("  the time for 20,000 over that", (b / a for a, b in times), "x", 1)


def pixel_maps():
    frame = evo.Frame(np.zeros((1080, 1920, 3), np.uint8), "rgb")
    context = Context(frame, (128, 128), Placement(0, 0, 128, 128))

    def decode(classes):
        coarse = np.random.default_rng(0).random((1, classes, 8, 8), np.float32)
        logits = coarse.repeat(16, axis=2).repeat(16, axis=3)
        return lambda: evo.PixelMap()({"logits": logits}, context)

    times = list(pairs(decode(2), decode(12), PAIRS))
    report("PixelMap of 2 classes at 1080p", (a * 1e3 for a, _ in times), " ms", 0)
    report("  the time for 12 classes over that", (b / a for a, b in times), "x", 1)


def detr():
    photo = _grainy_jpeg(min((data() / "scenes").iterdir()), (600, 400))
    with (
        evo.Engine("detr-resnet50", preprocess=evo.Preprocess(short_side=400)) as small,
        evo.Engine("detr-resnet50") as usual,
    ):
        sides = (lambda: small.infer(photo)), (lambda: usual.infer(photo))
        speed_ratio("detr-resnet50 on 600x400, short side 400 / 800", *sides, 5)
        print(f"  at 800, a frame takes {usual.stats().devices['CPU'].work.p50:.1f} s")


def _grainy_jpeg(path, size):
    """Enlarge a photo, and add a sensor's noise, without which it would decode too easily."""
    pixels = np.asarray(Image.open(path).convert("RGB").resize(size), np.float32)
    pixels = pixels + np.random.default_rng(0).normal(0, 3, (*pixels.shape[:2], 1))
    encoded = io.BytesIO()
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(encoded, "JPEG", quality=90)
    return encoded.getvalue()


def _clip(suffix, codec, pixel_format, options):
    path = written(f"clip.{suffix}", b"")
    with av.open(data() / "video/people.mp4") as source, av.open(path, "w") as target:
        stream = target.add_stream(codec, CLIP_FPS, options, width=1920, height=1080)
        stream.pix_fmt, stream.bit_rate = pixel_format, 4_000_000
        for picture in itertools.islice(source.decode(video=0), 50, 50 + CLIP_SECONDS * CLIP_FPS):
            pixels = picture.to_ndarray(width=1920, height=1080)
            target.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "yuv420p")))
        target.mux(stream.encode(None))
    return path


def _read(clip, max_fps):
    with evo.open_source(clip, max_fps=max_fps) as frames:
        assert sum(1 for _ in frames) == CLIP_SECONDS * (max_fps or CLIP_FPS)


def _cpu_seconds(work):
    started = time.process_time()
    work()
    return time.process_time() - started


if __name__ == "__main__":
    main(large_jpegs, dropped_frames, suppression, pixel_maps, detr)
