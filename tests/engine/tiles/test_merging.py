"""Where tiles lie, and that an object is found once wherever the seams fall."""

import itertools
import math
import pickle

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import evo
from evo.engine.tiles.cutting import cut_tiles
from evo.engine.tiles.merging import merge_passes
from evo.tasks.detect import Detection, Face
from evo.tasks.oriented import OrientedDetection

SIZE = 1500, 900
AREAS = [(0, 0, *SIZE), *cut_tiles(*SIZE, 400)]
seeded = settings(max_examples=150, deadline=None, derandomize=True)


@seeded
@given(st.integers(1, 5000), st.integers(1, 5000), st.integers(100, 2000))
def test_tiles_cover_the_picture_and_overlap_by_a_fifth(width, height, size):
    tiles = cut_tiles(width, height, size)
    assert bool(tiles) == (max(width, height) > size)
    for axis, length in enumerate((width, height) if tiles else ()):
        spans = sorted({(tile[axis], tile[axis + 2]) for tile in tiles})
        assert (spans[0][0], spans[-1][1]) == (0, length)
        assert all(0 <= end - start - min(size, length) <= 1 for start, end in spans)
        assert all(a[1] - b[0] >= size / 5 - 2 for a, b in itertools.pairwise(spans))


def test_too_many_tiles_are_refused():
    assert len(cut_tiles(3840, 2160, 640)) == 32
    with pytest.raises(evo.FrameError, match="limit is 4,096; raise tiles"):
        cut_tiles(8000, 8000, 32)


def seen(boxes, area):
    """Return what a perfect detector finds of some boxes in an area, in that area's pixels."""
    parts = (np.clip(box, area[:2] * 2, area[2:] * 2) - area[:2] * 2 for box in boxes)
    return [Detection(tuple(p.tolist()), 0.9, 0, "a") for p in parts if min(p[2:] - p[:2]) > 0]


@seeded
@given(st.tuples(*[st.integers(0, 800)] * 2, *[st.integers(8, 700)] * 2), st.booleans())
def test_an_object_of_any_size_and_place_is_found_once_and_whole(place, by_whole_picture):
    x, y, width, height = place
    box = x, y, x + width, min(y + height, SIZE[1])
    values = [seen([box], area) for area in AREAS]
    values[0] *= by_whole_picture
    assert [record.box for record in merge_passes(values, AREAS)] == [box]


def test_a_crowd_keeps_all_its_members():
    boxes = [(x, y, x + 40, y + 100) for x in range(5, 1450, 25) for y in range(5, 790, 90)]
    merged = merge_passes([[], *(seen(boxes, area) for area in AREAS[1:])], AREAS)
    assert sorted(record.box for record in merged) == boxes


def test_tiles_that_disagree_on_a_class_give_one_object_but_one_passs_two_stay():
    car, truck = (Detection((330, 10, 380, 60), 0.9 - n / 10, n, "") for n in range(2))
    moved = truck._replace(box=(30, 10, 80, 60))
    areas = [(0, 0, 700, 400), (0, 0, 400, 400), (300, 0, 700, 400)]
    assert merge_passes([[], [car], [moved]], areas) == [car]
    assert merge_passes([[], [car, truck], [moved]], areas) == [car, truck]


def turned(centre, length, area):
    corners = cv2.boxPoints((np.subtract(centre, area[:2]).tolist(), (length, 8), 45))
    box = np.clip([*corners.min(axis=0), *corners.max(axis=0)], 0, 400)
    return OrientedDetection(tuple(box), 0.9, 0, "ship", corners, math.pi / 4)


def test_oriented_boxes_are_compared_and_joined_as_they_lie():
    areas = [(0, 0, 700, 400), (0, 0, 400, 400), (300, 0, 700, 400)]
    neighbours = [[], [turned((345, 200), 90, areas[1])], [turned((353, 192), 90, areas[2])]]
    assert len(merge_passes(neighbours, areas)) == 2
    halves = [[], [turned((300, 150), 283, areas[1])], [turned((400, 250), 283, areas[2])]]
    [ship] = merge_passes(halves, areas)
    assert ship.corners.mean(axis=0) == pytest.approx((350, 200), abs=0.1)
    assert ship.corners[1] - ship.corners[0] == pytest.approx((300, 300), abs=0.5)
    assert ship.angle == pytest.approx(math.pi / 4, abs=0.01)


def test_a_faces_landmarks_move_with_it():
    face = Face.of(Detection((50, 10, 90, 60), 0.9, 0, "face"), np.array([[70.0, 30, 1]] * 5))
    areas = [(0, 0, 700, 400), (0, 0, 400, 400), (300, 0, 700, 400)]
    [moved] = merge_passes([[], [], [face]], areas)
    assert (moved.box, moved.keypoints.tolist()) == ((350, 10, 390, 60), [[370, 30, 1]] * 5)


@pytest.mark.parametrize(("name", "size"), [("yolov8n-seg_320", 320), ("yolo11n-pose", 640)])
def test_masks_and_keypoints_are_in_the_whole_pictures_pixels(data, no_compiling, name, size):
    with evo.open_source(data / "video/people.mp4") as frames:
        room = next(frame for frame in frames if frame.index == 100).to_array("rgb")
    room = cv2.resize(room, (size, size * 9 // 16), interpolation=cv2.INTER_AREA)
    height, left = len(room), size * 3 // 4  # which puts the person on a seam
    wide = np.zeros((height, size * 5 // 2, 3), np.uint8)
    wide[:, left : left + size] = room
    with evo.Engine(data / f"models/{name}.onnx", postprocess="auto", tiles=size) as engine:
        values = (engine.infer(evo.Frame(pixels, "rgb")).value for pixels in (room, wide))
        [alone], [tiled] = ([each for each in value if each.label == "person"] for value in values)
    assert tiled.box == pytest.approx(np.add(alone.box, (left, 0) * 2), abs=size / 25)
    if "seg" in name:
        mask = pickle.loads(pickle.dumps(tiled)).mask
        own = mask[:, left : left + size]
        assert (mask.shape, mask.sum()) == (wide.shape[:2], own.sum())
        assert (own & alone.mask).sum() / (own | alone.mask).sum() > 0.85
    else:
        errors = tiled.keypoints[:, :2] - (left, 0) - alone.keypoints[:, :2]
        assert np.median(np.abs(errors)) < size / 100
