import io
from typing import NamedTuple

import numpy as np
import pytest
from PIL import Image

import evo
from evo.tasks.detect import Detection
from evo.tasks.drawing import to_rgb
from evo.tasks.task import Task

CAT = Detection((40, 50, 150, 110), 0.9, 3, "cat")


def black(width=200, height=120):
    return evo.Frame(np.zeros((height, width, 3), np.uint8), "rgb", index=7, time=0.5)


def drawn(value, **options):
    return evo.draw(black(), value, **options).to_array("rgb")


def test_the_frame_is_new_and_keeps_its_place_in_the_source():
    frame = black()
    result = evo.draw(frame, [CAT])
    assert (result.index, result.time, result.width, result.height) == (7, 0.5, 200, 120)
    assert tuple(result.to_array("rgb")[80, 40]) == to_rgb(3)
    assert not frame.planes[0].any()


def test_every_kind_of_picture_gives_the_same_pixels(tmp_path):
    image, encoded = Image.new("RGB", (200, 120)), io.BytesIO()
    image.save(encoded, "png"), image.save(tmp_path / "a.png")
    gray = evo.Frame(np.zeros((200, 120), np.uint8).T, "gray")
    nv12 = evo.Frame(black().to_array("nv12"), "nv12")
    for picture in image, encoded.getvalue(), tmp_path / "a.png", gray, nv12:
        assert np.array_equal(evo.draw(picture, [CAT]).to_array("rgb"), drawn([CAT]))


def test_bad_arguments_name_their_fix():
    with pytest.raises(evo.FrameError, match=r'evo\.Frame\(array, "bgr"\)'):
        evo.draw(np.zeros((8, 8, 3), np.uint8), [])
    with pytest.raises(evo.FrameError, match="not list"):
        evo.draw([CAT], black())
    with pytest.raises(evo.ConfigError, match="instance of"):
        evo.draw(black(), [], task="detect")


def test_any_record_with_a_box_is_drawn_like_a_detection():
    for value in CAT, (CAT,), [CAT._asdict()]:
        assert np.array_equal(drawn(value), drawn([CAT]))

    class Tracked(NamedTuple):
        id: int
        box: tuple

    assert tuple(drawn([Tracked(11, CAT.box)])[80, 40]) == to_rgb(11)


@pytest.mark.parametrize("value", [None, []])
def test_nothing_found_draws_nothing(value):
    assert not drawn(value).any()


@pytest.mark.parametrize(
    "value", [3, "day", {"count": 2}, np.ones(384, np.float32), np.eye(9)], ids=type
)
def test_other_values_are_written_in_the_corner(value):
    pixels = drawn(value)
    assert pixels[:10, :10].any()
    assert not pixels[30:].any()


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int64, np.float32])
def test_a_bare_map_is_drawn_as_pixel_map_draws_it(dtype):
    values = np.zeros((120, 200), dtype)
    values[60:90, 100:150] = 1
    pixels = drawn(values)
    assert pixels[70, 120].tolist() != pixels[110, 190].tolist()
    same = values.astype(np.float32) if dtype is bool else values
    assert np.array_equal(pixels, drawn(same, task=evo.PixelMap()))


def test_depth_brightens_as_it_grows_and_leaves_holes_clear():
    depth = np.tile(np.linspace(2, 9, 200), (120, 1))
    depth[0, 100:102] = np.nan, np.inf
    row = drawn(depth)[0].sum(axis=1)
    assert 0 == row[100] == row[101] < row[20] < row[-20]


def test_a_task_can_draw_for_itself():
    class Level(Task):
        def __call__(self, outputs, context):
            return 60

        def draw(self, canvas, value):
            canvas.draw_line([(0, value), (canvas.width, value)], color=(255, 0, 0))

    assert drawn(60, task=Level())[60, 100].tolist() == [255, 0, 0]
