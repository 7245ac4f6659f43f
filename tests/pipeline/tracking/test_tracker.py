import itertools
import pickle

import numpy as np
import pytest
from scipy.optimize import linear_sum_assignment

import evo
from evo.pipeline.tracking import assignment
from evo.tasks.detect import Detection
from tests import mot


def seen(x, y=0, score=0.9, label="car"):
    return Detection((x, y, x + 40, y + 40), score, len(label), label)


def ids(tracker, detections, time):
    return [track.id for track in tracker.update(detections, time)]


@pytest.mark.parametrize(("step", "peer"), [(1, (67.6, 72.3)), (3, (63.3, 72.2))])
def test_it_scores_no_worse_than_the_published_bytetrack(data, step, peer):
    mota, idf1 = mot.scores(data, lambda frames: frames[::step])
    assert mota >= peer[0] and idf1 >= peer[1]


def test_two_objects_keep_their_ids_as_they_pass_at_uneven_times():
    tracker, random = evo.Tracker(), np.random.default_rng(0)
    for time in np.cumsum([0, *random.uniform(0.02, 0.2, 40)]):
        assert ids(tracker, [seen(100 * time), seen(400 - 100 * time, 8)], time) == [1, 2]


def test_a_quick_object_is_followed_though_its_boxes_never_overlap():
    tracker = evo.Tracker()
    assert [ids(tracker, [seen(42 * n)], n / 3) for n in range(6)] == [[1]] * 6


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


def test_doubtful_detections_continue_a_track_but_start_none_and_a_blip_takes_no_id():
    tracker = evo.Tracker()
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
    for count, spread in itertools.product([60, 300], [300, 3000, 1e7]):
        corners = random.uniform(0, spread, (2, count, 2))
        first, second = np.concatenate([corners, corners + random.uniform(0, 90, corners.shape)], 2)
        overlaps = assignment._iou(first[:, None], second[None])
        overlaps[overlaps <= 0.2] = 0
        best = overlaps[linear_sum_assignment(overlaps, maximize=True)].sum()
        pairs = assignment.pair_boxes(first, second, 0.2)
        assert sum(overlaps[pair] for pair in pairs) == pytest.approx(best)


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
