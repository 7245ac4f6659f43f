"""A tracker with its zones and lines, through outages, changes of size and the picture's edges."""

import numpy as np
import pytest

import evo
from evo.tasks.detect import Detection

TABLE = [(100, 100), (300, 100), (300, 300), (100, 300)]
STANDING = 180, 150, 220, 250


def picture(width=400, height=400):
    return evo.Frame(np.zeros((height, width), np.uint8), "gray")


def count(region, steps):
    """Take each frame's time, its box or None, and any picture. Return the events."""
    tracker, events = evo.Tracker(), []
    for time, box, *frame in steps:
        detections = [Detection(tuple(box), 0.9, 0, "person")] if box is not None else []
        events += region.update(tracker.update(detections, time, *frame), time)
    return events + region.finish()


def frames(start, boxes, fps=5):
    return [(start + number / fps, box) for number, box in enumerate(boxes)]


def visits(steps):
    events = count(evo.Zone("table", TABLE), steps)
    return [round(event.seconds, 1) for event in events if event.kind == "leave"]


@pytest.mark.parametrize("outage", [1.5, 5, 30])
@pytest.mark.parametrize("misses", [0, 1])
def test_who_is_still_there_after_a_short_outage_is_on_the_same_visit(outage, misses):
    before = frames(0, [STANDING] * (6 - misses) + [None] * misses)
    after = frames(1 + outage, [None] * misses + [STANDING] * (6 - misses))
    assert visits(before + after) == [2 + outage]


def test_who_stopped_walking_as_the_outage_began_is_on_the_same_visit():
    walk = [np.add(STANDING, (20 * n, 0, 20 * n, 0)) for n in range(-3, 1)]
    assert visits(frames(0, walk) + frames(10, [STANDING] * 6)) == [11]


def test_a_long_outage_another_place_or_an_absence_starts_another_visit():
    before, elsewhere = frames(0, [STANDING] * 6), (250, 150, 290, 250)
    assert visits(before + frames(60, [STANDING] * 6)) == [1, 1]
    assert visits(before + frames(6, [elsewhere] * 6)) == [1, 1]
    assert visits(before + frames(1.2, [None] * 25 + [STANDING] * 6)) == [1, 1]


def test_one_miss_ends_no_visit_at_a_low_frame_rate():
    assert visits(frames(0, [STANDING, STANDING, None, STANDING], fps=0.5)) == [6]


@pytest.mark.parametrize("ends", [((0, 200), (400, 200)), ((0, 0.5), (1, 0.5))])
def test_a_line_follows_the_pictures_size_and_is_drawn_there(ends):
    scales, gate = [1] * 3 + [3] * 4 + [0.5] * 4 + [2] * 4, evo.Line("gate", *ends)
    steps = [
        (n / 10, np.multiply((50, 45 + 10 * n, 90, 145 + 10 * n), s), picture(*[int(400 * s)] * 2))
        for n, s in enumerate(scales)
    ]
    assert [(e.kind, e.time) for e in count(gate, steps)] == [("in", pytest.approx(0.55))]
    drawn = evo.draw(picture(800, 600), [gate]).to_array("gray")
    assert (drawn[300, 700] > 0, drawn[200, 700]) == (True, 0)


def test_fractions_need_the_pictures_size_unless_the_boxes_are_fractions_too():
    whole = [(0, 0), (1, 0), (1, 1), (0, 1)]
    with pytest.raises(evo.FrameError, match="is in fractions, so it needs the picture's size"):
        count(evo.Zone("all", whole), [(0, STANDING)])
    assert len(count(evo.Zone("all", whole), [(0, (0.4, 0.4, 0.6, 0.6))])) == 2


@pytest.mark.parametrize("offset", [0, 10, 40, 200, 360, 390, 400])
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("direction", [1, -1])
def test_a_line_near_an_edge_counts_what_is_detected_only_well_inside(offset, axis, direction):
    steps = []
    for number, middle in enumerate(range(-300, 700, 30)[::direction]):
        low, high = np.clip([middle - 75, middle + 75], 0, 400)
        box = (low, 150, high, 250) if axis == 0 else (150, low, 250, high)
        steps.append((number / 5, box if high - low > 90 else None, picture()))
    ends = ((offset, 400), (offset, 0)) if axis == 0 else ((0, offset), (400, offset))
    kinds = [event.kind for event in count(evo.Line("gate", *ends), steps)]
    assert kinds == ["in" if direction > 0 else "out"]


@pytest.mark.parametrize(
    ("feet", "tops", "empty_frames"),
    [
        ([80] * 10, [0] * 10, 20),  # lost while standing at the edge
        (range(380, 200, -15), [0] * 12, 20),  # lost far from it, with the head cut off
        (range(300, 90, -20), range(250, 40, -20), 20),  # hidden before it got there
        (range(300, 50, -30), [0] * 9, 0),  # the source ended first
    ],
)
def test_no_crossing_is_made_up_for_an_object_that_is_lost(feet, tops, empty_frames):
    boxes = [(150, top, 250, foot) for top, foot in zip(tops, feet, strict=True)]
    steps = [(*step, picture()) for step in frames(0, boxes + [None] * empty_frames)]
    assert count(evo.Line("gate", (0, 30), (400, 30)), steps) == []


def test_a_box_that_shrinks_as_it_leaves_by_the_side_crosses_no_line_below_it():
    boxes = [(200 + 30 * n, 20 + 8 * n**2, min(320 + 30 * n, 400), 340) for n in range(6)]
    steps = [(*step, picture()) for step in frames(0, boxes + [None] * 20)]
    assert count(evo.Line("gate", (0, 360), (800, 360)), steps) == []
