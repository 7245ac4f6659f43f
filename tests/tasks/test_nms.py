import numpy as np
import pytest

import evo
from evo.tasks import box_tree, nms
from evo.tasks.context import Context
from evo.tasks.nms import non_max_suppression


def greedy(boxes, iou, class_ids):
    """The textbook algorithm, on boxes that are best first."""
    with np.errstate(all="ignore"):
        sides = boxes[:, 2:] - boxes[:, :2]
        areas = sides.prod(axis=1)
        proper = (sides > 0).all(axis=1) & np.isfinite(areas)
        kept, alive = [], np.ones(len(boxes), bool)
        for index, box in enumerate(boxes):
            if not alive[index]:
                continue
            kept.append(index)
            if proper[index]:
                common = np.minimum(box[2:], boxes[:, 2:]) - np.maximum(box[:2], boxes[:, :2])
                shared = common.clip(0).prod(axis=1)
                above = shared / (areas[index] + areas - shared) > iou
                alive &= ~(above & proper & (class_ids == class_ids[index]))
    return kept


def scatter(random, count, span, smallest, largest):
    corners = random.uniform(-span / 2, span / 2, (count, 2))
    sides = np.exp(random.uniform(np.log(smallest), np.log(largest), (count, 2)))
    return np.hstack([corners, corners + sides])


def spoilt(random, count, values):
    boxes = scatter(random, count, 200, 10, 100)
    chosen = random.random(boxes.shape) < 0.1
    boxes[chosen] = random.choice(values, chosen.sum())
    return boxes


SCENES = {
    "scattered": lambda random, count: scatter(random, count, 10 * count**0.5, 4, 20),
    "heavy overlap": lambda random, count: scatter(random, count, 40, 100, 140),
    "mixed sizes": lambda random, count: scatter(random, count, 500, 0.5, 2000),
    "identical": lambda random, count: np.tile([1.0, 2, 3, 4], (count, 1)),
    "ties": lambda random, count: scatter(random, count, 30, 1, 10).round(),
    "degenerate": lambda random, count: random.integers(0, 12, (count, 4)).astype(float),
    "not finite": lambda random, count: spoilt(random, count, [np.nan, np.inf, -np.inf]),
    "outliers": lambda random, count: spoilt(random, count, [1e9, -1e9]),
}


@pytest.mark.parametrize("classes", [1, 2])
@pytest.mark.parametrize("count", [0, 1, 60, 1800])
@pytest.mark.parametrize("scene", SCENES)
@pytest.mark.parametrize("force_tree", [False, True])
def test_the_result_is_that_of_greedy_nms(monkeypatch, force_tree, scene, count, classes):
    if force_tree:
        monkeypatch.setattr(nms, "_MAX_BOXES_WITHOUT_TREE", 0)
        monkeypatch.setattr(nms, "_BATCH_SIZE", 7)
        count //= 5
    for seed, iou in enumerate([0, 0.1, 0.45, 0.7, 1]):
        if scene == "outliers" and iou == 0:
            continue  # their IoUs with ordinary boxes are below single precision
        random = np.random.default_rng([seed, count])
        boxes, ids = SCENES[scene](random, count), random.integers(classes, size=count)
        found = non_max_suppression(boxes.tolist(), iou, ids.tolist() if classes > 1 else None)
        assert found == greedy(boxes, iou, ids)


@pytest.mark.parametrize("scene", ["scattered", "heavy overlap", "mixed sizes"])
def test_the_comparisons_do_not_grow_with_the_square(monkeypatch, scene):
    compare, counts = box_tree._iou_upper_bound, []

    def counting(boxes, nodes):
        counts.append(boxes.shape[1])
        return compare(boxes, nodes)

    monkeypatch.setattr(box_tree, "_iou_upper_bound", counting)
    non_max_suppression(SCENES[scene](np.random.default_rng(0), 20_000).tolist(), 0.45)
    assert 0 < sum(counts) < 20_000 * 400


def test_detect_ranks_by_score_and_then_by_position():
    random = np.random.default_rng(0)
    boxes, scores = scatter(random, 2000, 300, 5, 50), random.integers(3, 10, 2000) / 10
    ids = random.integers(2, size=2000)
    order = np.argsort(-scores, kind="stable")
    expected = order[greedy(boxes[order], 0.45, ids[order])]
    found = evo.Detect(lambda *_: (boxes, scores, ids))({}, Context())
    assert [list(each.box) for each in found] == boxes[expected].tolist()


def test_an_inverted_box_suppresses_nothing():
    assert non_max_suppression([(100, 0, 0, 100), (200, 200, 210, 210)], 0.45) == [0, 1]
