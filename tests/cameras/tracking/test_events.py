import warnings

import numpy as np
import pytest

import evo
from evo.cameras.tracking.track import Track

SQUARE = [[0, 0], [200, 0], [200, 200], [0, 200]]


def walk(watcher, points, fps=10, finish=True):
    """Move the foot of a 40x100 box through the points. None is a frame without it."""
    events = []
    for number, point in enumerate(points):
        x, y = point or (0, 0)
        tracks = [Track(7, (x - 20, y - 100, x + 20, y), 0.9, 0, "person", None)] if point else []
        events += watcher.update(tracks, number / fps)
    events += watcher.finish() if finish else []
    return [(e.kind, round(e.time, 2), e.seconds and round(e.seconds, 2)) for e in events]


def wobble(x, y, frames=2000):
    return list(map(tuple, np.random.default_rng(0).normal((x, y), 3, (frames, 2))))


def test_a_visit_has_its_times_and_its_length():
    zone = evo.Zone("table", SQUARE)
    path = [(x, 100) for x in range(-50, 400, 10)]
    assert walk(zone, path) == [("enter", 0.5, None), ("leave", 2.6, 2.1)]
    assert zone.counts == {"enter": 1, "leave": 1}


def test_standing_on_a_zones_edge_is_one_visit():
    events = walk(evo.Zone("z", SQUARE), [(100, 100), *wobble(200, 100), (400, 100)])
    assert [kind for kind, *_ in events] == ["enter", "leave"]


def test_one_wild_box_does_not_end_a_visit():
    path = [(100, 100)] * 5 + [(400, 100)] + [(100, 100)] * 5
    assert walk(evo.Zone("z", SQUARE), path) == [("enter", 0, None), ("leave", 1, 1)]


def test_feet_cut_off_by_the_pictures_edge_are_inside():
    assert walk(evo.Zone("z", SQUARE), [(100, 200)] * 11) == [("enter", 0, None), ("leave", 1, 1)]


def test_an_object_that_vanishes_leaves_when_it_was_last_seen():
    inside, zone = [(100, 100)] * 10, evo.Zone("z", SQUARE)
    events = walk(zone, inside + [None] * 10 + inside + [None] * 30, finish=False)
    assert (events, zone.finish()) == ([("enter", 0, None), ("leave", 2.9, 2.9)], [])


def test_the_anchor_decides_where_an_object_is():
    path = [(100, 240)] * 5
    assert walk(evo.Zone("z", SQUARE), path) == []
    assert len(walk(evo.Zone("z", SQUARE, anchor="center"), path)) == 2


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ([(100, 50), (100, 150), (100, 50)], [("in", 0.05, None), ("out", 0.15, None)]),
        ([(300, 50), (300, 150), (100, 150), (100, 50)], [("out", 0.25, None)]),  # round its end
        ([(100, 50), (100, 102), (100, 50)], []),  # a toe over it
        ([(100, 55), (100, 105)], [("in", 0.09, None)]),  # and then out of the picture
        ([(100, 50), None, None, (100, 150)], [("in", 0.15, None)]),
        (wobble(100, 100), []),
    ],
)
def test_crossings(path, expected):
    assert walk(evo.Line("gate", (0, 100), (200, 100)), path) == expected


def test_lingering_on_a_line_is_one_crossing_and_its_direction_follows_the_drawing():
    line = evo.Line("gate", (200, 100), (0, 100))
    walk(line, [(100, 0), *wobble(100, 100), (100, 200)])
    assert line.counts == {"in": 0, "out": 1}


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: evo.Zone(SQUARE, "z"), "starts with its name"),
        (lambda: evo.Zone("z", SQUARE[:2]), "three or more points"),
        (lambda: evo.Zone("z", [[0, 0], [1, 1], [2, 2]]), "not all in a line"),
        (lambda: evo.Zone("z", [0, 0, 9, 9]), "a point is x and y in pixels"),
        (lambda: evo.Zone("z", [*SQUARE, [0, float("nan")]]), "a point is x and y"),
        (lambda: evo.Zone("z", SQUARE, anchor="centre"), "did you mean 'center'"),
        (lambda: evo.Line("g", (0, 0.5), (1.05, 0.5)), "1.05 is no fraction of the picture"),
        (lambda: evo.Line("g", (1, 1), (1, 1)), "starts where it ends"),
    ],
)
def test_bad_shapes(make, message):
    with pytest.raises(evo.ConfigError, match=message):
        make()


def test_detections_in_place_of_tracks_are_refused():
    with pytest.raises(evo.FrameError, match=r"takes what Tracker\.update returns"):
        evo.Zone("z", SQUARE).update([(0, 0, 1, 1)], 0)


def test_a_long_visit_gives_one_dwell_event_and_a_short_one_none():
    zone, inside, outside = evo.Zone("z", SQUARE, dwell=2), [(100, 100)], [(400, 100)] * 10
    assert walk(zone, inside * 50 + outside + inside * 19 + outside + inside * 20 + outside) == [
        *[("enter", 0, None), ("dwell", 2, 2), ("leave", 5, 5)],
        *[("enter", 6, None), ("leave", 7.9, 1.9)],
        *[("enter", 8.9, None), ("dwell", 10.9, 2), ("leave", 10.9, 2)],
    ]
    assert zone.counts == {"enter": 3, "dwell": 2, "leave": 3}


def test_an_event_has_the_box_and_the_score_of_the_last_sighting():
    zone = evo.Zone("z", SQUARE)
    for number, score in enumerate([0.9, 0.5]):
        zone.update([Track(7, (number, 0, 99, 100), score, 0, "person", None)], number)
    [leave] = zone.finish()
    assert (leave.box, leave.score, leave.attributes, leave.seq) == ((1, 0, 99, 100), 0.5, {}, None)


def test_only_an_outline_that_crosses_itself_is_warned_of():
    with pytest.warns(evo.errors.EvoWarning, match="'a' crosses itself.* points 2 and 4"):
        evo.Zone("a", [(0, 0), (9, 0), (0, 9), (9, 9)])
    with warnings.catch_warnings(action="error"):
        evo.Zone("closed", [(0.1, 0.1), (0.7, 0.3), (0.3, 0.9), (0.1, 0.1)])
        evo.Zone("dented", [(0, 0), (9, 0), (9, 9), (5, 1), (0, 9)])
        evo.Zone("ring", [(0, 0), (9, 0), (9, 9), (0, 9), (0, 0), (3, 3), (3, 6), (6, 6), (3, 3)])
