import itertools
import pickle
import tracemalloc

import cv2
import numpy as np
import pytest
from scipy.optimize import linear_sum_assignment

import evo
from evo.cameras.tracking import assignment
from evo.tasks.detect import Detection, Face
from evo.tasks.oriented import OrientedDetection
from tests import mot


def seen(x, y=0, score=0.9, label="car"):
    return Detection((x, y, x + 40, y + 40), score, len(label), label)


def ids(tracker, detections, time):
    return [track.id for track in tracker.update(detections, time)]


@pytest.mark.parametrize(("step", "published"), [(1, (68.7, 76.0)), (3, (68.0, 75.2))])
def test_it_scores_no_worse_than_the_manual_says(data, step, published):
    mota, idf1 = mot.scores(data, lambda frames: frames[::step])
    assert mota >= published[0] and idf1 >= published[1]


def test_two_objects_keep_their_ids_as_they_pass_at_uneven_times():
    tracker, random = evo.Tracker(), np.random.default_rng(0)
    for time in np.cumsum([0, *random.uniform(0.02, 0.2, 40)]):
        assert ids(tracker, [seen(100 * time), seen(400 - 100 * time, 8)], time) == [1, 2]


def test_a_quick_object_is_followed_though_its_boxes_never_overlap():
    tracker = evo.Tracker()
    assert [ids(tracker, [seen(42 * n)], n / 3) for n in range(6)] == [[1]] * 6


@pytest.mark.parametrize("fps", [1, 5, 25])
@pytest.mark.parametrize("lengths", [0.6, 1.1, 1.6, 3, 8])
@pytest.mark.parametrize(
    ("count", "score", "start", "speed_up"),
    [(1, 0.9, 0, 1), (1, 0.9, 3, 1.1), (1, 0.35, 3, 1), (3, 0.9, 3, 1)],
)
def test_quick_objects_get_one_id_each_and_cross_before_it(
    fps, lengths, count, score, start, speed_up
):
    tracker, random, found = evo.Tracker(), np.random.default_rng(0), set()
    step = 40 * lengths
    gate = evo.Line("gate", (120 + step / 2, 0), (120 + step / 2, 999))  # within the first step
    places = 100 + np.cumsum([0, *step * speed_up ** np.arange(10)])
    for n, x in enumerate([None] * start + places.tolist()):
        lanes = range(0 if x is None else count)
        detections = [seen(x + random.normal(), 100 + 70 * lane, score) for lane in lanes]
        tracks = tracker.update(detections, n / fps)
        found |= {track.id for track in tracks}
        gate.update(tracks, n / fps)
    gate.finish()
    assert (len(found), gate.counts) == (count, {"in": 0, "out": count})


def test_false_detections_here_and_there_are_no_quick_object():
    tracker = evo.Tracker()
    tracker.update([], 0)
    for n, x in enumerate([0, 200, 100, 500, 620, 300], 1):
        assert ids(tracker, [seen(x)], n / 10) == []


def test_one_object_in_two_classes_has_one_id_and_the_better_class():
    tracker = evo.Tracker()
    for n in range(8):
        detections = [seen(5 * n + 3, score=0.7, label="bus"), seen(5 * n, label="truck")]
        assert [(t.id, t.label) for t in tracker.update(detections, n / 10)] == [(1, "truck")]


def test_a_rider_and_a_bicycle_are_two_and_so_are_objects_that_meet():
    assert ids(evo.Tracker(), [seen(0, label="person"), seen(0, 12, label="bicycle")], 0) == [1, 2]
    tracker = evo.Tracker()
    for n in range(30):
        assert ids(tracker, [seen(0), seen(max(60 - 4 * n, 2), label="truck")], n / 10) == [1, 2]


@pytest.mark.parametrize("score", [0.05, 0.3, 0.55])
@pytest.mark.parametrize("pattern", ["xxxx", "x.x.xx"])
def test_a_weak_detection_is_tracked_once_it_is_steady(score, pattern):
    tracker = evo.Tracker()
    frames = [[seen(0, score=score)] if mark == "x" else [] for mark in pattern]
    *before, last = (ids(tracker, frame, n / 10) for n, frame in enumerate(frames))
    assert (any(before), last) == (False, [1])


def test_tracks_follow_the_pictures_size():
    tracker = evo.Tracker()
    for n, (width, height) in enumerate([(200, 100), (200, 100), (600, 400), (100, 50)]):
        box = 0.5 * width, 0.5 * height, 0.6 * width, 0.9 * height
        frame = evo.Frame(np.zeros((height, width), np.uint8), "gray")
        [track] = tracker.update([Detection(box, 0.9, 0, "")], n / 10, frame)
        assert (track.id, track.box) == (1, box)
    with pytest.raises(evo.FrameError, match=r"frame is an evo\.Frame, not a ndarray"):
        tracker.update([], 1, np.zeros((9, 9)))


@pytest.mark.parametrize(("gap", "expected"), [(0.9, [1]), (1.3, [])])
def test_a_hidden_object_is_found_where_it_should_be_within_the_patience(gap, expected):
    tracker = evo.Tracker()
    for time in np.arange(10) / 10:
        tracker.update([seen(100 * time)], time)
    tracker.update([], 1)
    assert ids(tracker, [seen(100 * (0.9 + gap))], 0.9 + gap) == expected


def test_a_slow_source_keeps_its_ids():
    tracker = evo.Tracker()
    assert [ids(tracker, [seen(n)], 60 * n) for n in range(3)] == [[1]] * 3


def test_detections_under_a_given_score_continue_a_track_but_start_none_and_a_blip_has_no_id():
    tracker = evo.Tracker(score=0.6)
    assert ids(tracker, [seen(0), seen(100, score=0.4)], 0) == [1]
    assert ids(tracker, [seen(0, score=0.2), seen(100, score=0.4), seen(200)], 0.1) == [1]
    assert ids(tracker, [seen(0), seen(300)], 0.2) == [1]
    assert ids(tracker, [seen(0), seen(300)], 0.3) == [1, 2]


def test_a_class_that_flickers_changes_neither_id_nor_label_until_it_lasts():
    tracker, labels = evo.Tracker(), ["car"] * 5 + ["truck", "car"] + ["truck"] * 20
    tracks = [tracker.update([seen(0, label=x)], n / 10)[0] for n, x in enumerate(labels)]
    assert {track.id for track in tracks} == {1}
    assert [track.label for track in (*tracks[:8], tracks[-1])] == ["car"] * 8 + ["truck"]
    assert (tracks[5].detection.label, tracks[5].class_id) == ("truck", len("car"))


def test_memory_stays_flat():
    tracker, sizes = evo.Tracker(), []
    for n in range(3000):
        passing = [seen(100 * (n // 3 % 50), 100), seen(n * 100, 300)]
        tracker.update([seen(0, label=str(n)), *passing], n / 10)
        if n in (999, 2999):
            sizes.append(len(pickle.dumps(tracker)))
    assert sizes[1] < 1.05 * sizes[0]


def test_a_crowd_is_paired_as_the_plain_solver_pairs_it():
    random = np.random.default_rng(0)
    for count, spread in itertools.product([60, 400], [300, 3000, 1e7]):
        corners = random.uniform(0, spread, (2, count, 2))
        first, second = np.concatenate([corners, corners + random.uniform(0, 90, corners.shape)], 2)
        overlaps = assignment._iou(first[:, None], second[None])
        overlaps[overlaps <= 0.2] = 0
        best = overlaps[linear_sum_assignment(overlaps, maximize=True)].sum()
        pairs = assignment.pair_boxes(first, second, 0.2)
        assert sum(overlaps[pair] for pair in pairs) == pytest.approx(best, abs=0.01)
        assert len({row for row, _ in pairs}) == len({column for _, column in pairs}) == len(pairs)


def test_a_dense_crowds_memory_grows_in_step_with_it():
    def peak(side):
        corners = np.indices((side, side)).reshape(2, -1).T * 8.0
        boxes = np.hstack([corners, corners + 30])
        tracemalloc.start()
        pairs = assignment.pair_boxes(boxes, boxes + 1, 0.2)
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert pairs == [(n, n) for n in range(side**2)]
        return most

    assert peak(75) < 12 * peak(25)


@pytest.mark.parametrize(
    ("detections", "time", "message"),
    [
        ([], None, "needs each frame's time in seconds, not None"),
        ([], float("nan"), "needs each frame's time"),
        ([], 4, "Time went back from 5 s to 4 s"),
        (None, 6, "takes a list of records"),
        ([(0, 0, 1, 1)], 6, "takes a list of records"),
        ([seen(float("inf"))], 6, "finite boxes"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(detections, time, message):
    tracker = evo.Tracker()
    tracker.update([seen(0)], 5)
    with pytest.raises(evo.FrameError, match=message):
        tracker.update(detections, time)
    assert ids(tracker, [seen(0)], 5.5) == [1]


def test_oriented_boxes_side_by_side_are_two_objects_and_a_repeat_is_not():
    def ship(x, y, class_id=0):
        corners = cv2.boxPoints(((x, y), (200, 12), 45)).astype(float)
        box = *corners.min(axis=0), *corners.max(axis=0)
        return OrientedDetection(box, 0.9 - class_id / 10, class_id, "ship", corners, np.pi / 4)

    tracker = evo.Tracker()
    for step in range(10):
        found = [ship(200 + step, 200), ship(210 + step, 190), ship(200 + step, 201, 1)]
        tracks = tracker.update(found, step / 10)
        assert [(track.id, track.detection) for track in tracks] == [(1, found[0]), (2, found[1])]


def test_a_tracked_faces_landmarks_are_drawn():
    face = Face.of(Detection((20, 40, 120, 140), 0.9, 0, "face"), np.array([[70.0, 90, 1]] * 5))
    frame = evo.Frame(np.zeros((200, 200), np.uint8), "gray")
    assert evo.draw(frame, evo.Tracker().update([face], 0)).to_array("rgb")[90, 70].any()
