"""An engine with tiles: every way in gives one result, and each frame ends exactly once."""

import asyncio
import io
import threading

import cv2
import numpy as np
import pytest
from PIL import Image

import evo
from evo.engine.engine import engine_core
from evo.tasks.context import Context
from evo.tasks.detect import Detection
from tests import nets
from tests.fakes import HANG, Rig, until

RECIPE = evo.Preprocess(fit="stretch", color="rgb", scale=1 / 255)
SPOTS = [(10, 10, 16, 16), (60, 30, 68, 36), (150, 58, 156, 64)]  # the second is on a seam
PASSES = 1 + 3


def find_spots(outputs, context):
    """Find the white patches of the model's input that are at least four pixels wide."""
    stats = cv2.connectedComponentsWithStats((outputs["y"][0, 0] > 0.9).astype(np.uint8))[2]
    boxes = [(x, y, x + w, y + h) for x, y, w, h, _ in stats[1:] if min(w, h) >= 4]
    return [Detection(tuple(box), 0.9, 0, "spot") for box in context.map_boxes(boxes).tolist()]


def picture():
    pixels = np.zeros((64, 160, 3), np.uint8)
    for x1, y1, x2, y2 in SPOTS:
        pixels[y1:y2, x1:x2] = 255
    return evo.Frame(pixels, "rgb")


def boxes(result):
    return sorted(record.box for record in result.value)


@pytest.fixture
def model(tmp_path):
    return nets.identity(tmp_path / "m.onnx", (1, 3, 64, 64))


@pytest.fixture
def engine(model, no_compiling):
    settings = {"preprocess": RECIPE, "postprocess": find_spots, "tiles": 64}
    with evo.Engine(model, run_mode="throughput", **settings) as engine:
        yield engine


@pytest.fixture
def rig(model, four_cores):
    rig = Rig(model)
    yield rig
    rig.close()


def tiled(rig, *descriptors, postprocess=find_spots):
    return rig.engine(*descriptors, preprocess=RECIPE, postprocess=postprocess, tiles=64)


def test_every_way_in_finds_what_the_whole_picture_hides(engine):
    async def later():
        return await engine.infer_async(picture())

    file = io.BytesIO()
    Image.fromarray(picture().planes[0]).save(file, "png")
    overwritten = picture()
    future = engine.submit(overwritten)
    overwritten.planes[0][:] = 0
    mapped = [*engine.map([picture()] * 20), *engine.map(picture() for _ in range(20))]
    results = [engine.infer(picture()), engine.infer(file.getvalue()), asyncio.run(later())]
    assert [boxes(result) for result in (*results, future.result(), *mapped)] == [SPOTS] * 44
    assert [result.index for result in mapped] == [*range(20)] * 2
    assert (results[0].device, results[0].backend) == ("CPU", "onnxruntime")
    assert find_spots(results[0].outputs, Context()) == []
    stats = engine.stats()
    assert (stats.completed, stats.devices["CPU"].frames) == (44, 44 * PASSES)


def test_a_small_picture_and_tensors_take_one_pass(engine):
    assert boxes(engine.infer(picture().crop((0, 0, 40, 64)))) == [pytest.approx(SPOTS[0], abs=1)]
    assert engine.infer(np.zeros((1, 3, 64, 64), np.float32)).value == []
    assert engine.stats().devices["CPU"].frames == 2


def test_a_bad_frame_fails_alone(engine):
    bad, good = engine.map([b"no image", picture()], errors="yield")
    assert (type(bad.error), boxes(good)) == (evo.FrameError, SPOTS)
    with pytest.raises(evo.FrameError):
        engine.infer(None)
    assert (engine.stats().failed, engine.stats().completed) == (2, 1)


def test_passes_are_spread_over_the_devices_and_outlive_ones_failure(rig):
    engine = tiled(rig, "FP32:GPU,CPU", "throughput")
    future = engine.submit(picture())
    until(lambda: len(rig.gpu.running) + len(rig.cpu.running) == PASSES)
    rig.gpu.next().fail()
    rig.gpu.flow(), rig.cpu.flow()
    assert (boxes(future.result(HANG)), future.result().device) == (SPOTS, "CPU,GPU")


def test_a_frame_can_be_cancelled_until_one_of_its_passes_starts(rig):
    engine = tiled(rig)
    first, second, third = (engine.submit(picture()) for _ in range(3))
    rig.cpu.next()
    started, waiting, last = sorted((first, second, third), key=lambda each: not each.running())
    assert (started.cancel(), waiting.cancel()) == (False, True)
    rig.cpu.flow()
    assert boxes(started.result(HANG)) == boxes(last.result(HANG)) == SPOTS
    engine.close()
    assert (engine.stats().cancelled, len(rig.cpu.calls)) == (1, 2 * PASSES)


def test_closing_with_cancel_lets_a_frame_that_has_started_finish(rig):
    engine = tiled(rig)
    futures = [engine.submit(picture()) for _ in range(4)]
    rig.cpu.next()
    started, *waiting = sorted(futures, key=lambda each: not each.running())
    closer = threading.Thread(target=engine.close, kwargs={"cancel": True})
    closer.start()
    until(lambda: engine_core(engine).queue.cancelling)
    rig.cpu.flow()
    closer.join(HANG)
    assert boxes(started.result(0)) == SPOTS
    assert all(each.cancelled() for each in waiting) and len(rig.cpu.calls) == PASSES


def test_closing_ends_every_frame_once(rig):
    engine = tiled(rig)
    ended = []
    for _ in range(6):
        engine.submit(picture()).add_done_callback(ended.append)
    rig.cpu.next()
    engine.close(timeout=0)
    until(lambda: len(ended) == 6)
    stats = engine.stats()
    assert (len(set(ended)), stats.cancelled, stats.completed + stats.failed) == (6, 6, 0)


def test_a_tile_that_raises_fails_its_frame_and_no_other(rig):
    def fussy(outputs, context):
        if context.frame.index == 1 and context.frame.width == 64:
            raise ValueError("bad tile")
        return find_spots(outputs, context)

    rig.cpu.flow()
    frames = [evo.Frame(picture().planes[0], "rgb", index=index) for index in range(3)]
    results = tiled(rig, postprocess=fussy).map(frames, errors="yield")
    assert [str(result.error) for result in results] == ["None", "bad tile", "None"]


def test_callbacks_and_tasks_may_run_frames_on_their_own_engine(rig):
    def nested(outputs, context):
        if context.frame.index:
            found.append(boxes(engine.infer(picture())))
        return [] if context.frame.index else find_spots(outputs, context)

    rig.cpu.flow()
    found, engine, done = [], tiled(rig, postprocess=nested), threading.Semaphore(0)
    for _ in range(5):
        future = engine.submit(evo.Frame(picture().planes[0], "rgb", index=1))
        future.add_done_callback(lambda _: (engine.infer(picture()), done.release()))
    assert all(done.acquire(timeout=HANG) for _ in range(5))
    assert found == [SPOTS] * 5 * PASSES


def test_a_large_jpeg_is_decoded_at_full_size(engine, tmp_path):
    Image.new("RGB", (640, 640)).save(tmp_path / "a.jpg")
    assert type(engine_core(engine).processors.read_image(tmp_path / "a.jpg")) is evo.Frame


def test_what_cannot_be_tiled_is_refused(model, colours):
    with pytest.raises(evo.ConfigError, match="Tiles need boxes, but the engine has the task Cl"):
        evo.Engine(colours, preprocess=RECIPE, postprocess=evo.Classify(), tiles=64)
    with pytest.raises(evo.ConfigError, match="tiles must be a whole number of at least 32"):
        evo.Engine(model, tiles=2)
    with (
        evo.Engine(model, preprocess=RECIPE, postprocess=lambda *_: 7, tiles=64) as engine,
        pytest.raises(evo.FrameError, match="a task must return a list"),
    ):
        engine.infer(picture())
