"""Each decoder on each family's outputs: its own give the right box, and the others an error."""

import pickle

import numpy as np
import pyarrow as pa
import pytest

import evo
from evo._util.tensors import TensorSpec
from evo.tasks.context import Context
from evo.tasks.task import ModelInfo

SIZE = 320, 256
BOX = 96, 48, 160, 144
CENTRE_AND_SIZE = np.array([128, 96, 64, 96])
USUAL = 8, 16, 32


def cells(strides=USUAL):
    width, height = SIZE
    return np.array(
        [(x, y, s) for s in strides for y in range(height // s) for x in range(width // s)]
    )


def random(low, high, *shape):
    return np.random.default_rng(0).uniform(low, high, shape)


def class_scores(rows, classes, score):
    """Faint scores, but for the last class of the second row."""
    scores = random(0, 0.01, rows, classes)
    scores[1, -1] = score
    return scores


def pixel_boxes(rows):
    boxes = np.hstack([random(0, 256, rows, 2), random(8, 90, rows, 2)])
    boxes[1] = CENTRE_AND_SIZE
    return boxes


def corner_boxes(rows):
    centres, sizes = np.hsplit(pixel_boxes(rows), 2)
    return np.hstack([centres - sizes / 2, centres + sizes / 2])


def fraction_boxes(rows):
    return pixel_boxes(rows) / (SIZE * 2)


def best_classes(classes):
    ids = np.arange(300)[:, None] % classes
    ids[1] = classes - 1
    return ids


def offsets(grid):
    table = random(-1, 3, len(grid), 4)
    x, y, stride = grid[1]
    table[1] = 128 / stride - x, 96 / stride - y, np.log(64 / stride), np.log(96 / stride)
    return table


def with_objectness(boxes, classes, score):
    scores = random(0.1, 0.9, len(boxes), classes)
    scores[1, -1] = 1
    return np.hstack([boxes, class_scores(len(boxes), 1, score), scores])


def yolox(classes, score, strides=USUAL):
    return {"output": with_objectness(offsets(cells(strides)), classes, score)}


def yolov5(classes, score, strides=USUAL):
    return {"output0": with_objectness(pixel_boxes(3 * len(cells(strides))), classes, score)}


def decoded_yolox(classes, score):
    return {"output": with_objectness(pixel_boxes(len(cells())), classes, score)}


def yolov8(classes, score, strides=USUAL):
    rows = len(cells(strides))
    return {"output0": np.hstack([pixel_boxes(rows), class_scores(rows, classes, score)]).T}


def end_to_end(classes, score):
    columns = corner_boxes(300), class_scores(300, 1, score), best_classes(classes)
    return {"output0": np.hstack(columns)}


def softmax_detr(classes, score):
    scores = class_scores(100, classes, score) / np.where(np.arange(100) == 1, 1, classes)[:, None]
    scores[1, :-1] = 1e-9
    scores = np.hstack([scores, 1 - scores.sum(axis=1, keepdims=True)])
    return {"logits": np.log(scores) + 5, "pred_boxes": fraction_boxes(100)}


def sigmoid_detr(classes, score):
    scores = class_scores(300, classes, score)
    return {"logits": np.log(scores / (1 - scores)), "pred_boxes": fraction_boxes(300)}


def rf_detr(classes, score):
    logits, boxes = sigmoid_detr(classes, score).values()
    return {"dets": boxes, "labels": logits}


def detr_table(classes, score):
    return {"output0": np.hstack([fraction_boxes(300), class_scores(300, classes, score)])}


def detr_best_classes(classes, score):
    columns = fraction_boxes(300), class_scores(300, 1, score), best_classes(classes)
    return {"output0": np.hstack(columns)}


def detr_final(classes, score):
    scores = class_scores(300, 1, score)[:, 0]
    return {"labels": best_classes(classes)[:, 0], "boxes": corner_boxes(300), "scores": scores}


def ultraface(classes, score):
    faces = class_scores(4420, 1, score)
    return {"scores": np.hstack([1 - faces, faces]), "boxes": corner_boxes(4420) / (SIZE * 2)}


def yunet(classes, score):
    outputs = {}
    for stride in USUAL:
        grid = cells([stride])
        scores = class_scores(len(grid), 1, score if stride == 8 else 0)
        outputs |= {f"cls_{stride}": scores, f"obj_{stride}": scores}
        outputs |= {f"bbox_{stride}": offsets(grid), f"kps_{stride}": random(0, 1, len(grid), 10)}
    return outputs


def scrfd(classes, score, strides=USUAL, anchors=2):
    """The outputs come a stride at a time, the coarsest first."""
    outputs = {}
    for stride in reversed(strides):
        rows = anchors * len(cells([stride]))
        scores, distances = random(0, 0.01, rows, 1), random(0, 3, rows, 4)
        if stride == 16:  # the last anchor of the cell at (128, 96)
            row = anchors * (6 * 20 + 8 + 1) - 1
            scores[row], distances[row] = score, (2, 3, 2, 3)
        outputs |= {f"s{stride}": scores, f"b{stride}": distances}
        outputs[f"k{stride}"] = np.tile(np.arange(10) / 16, (rows, 1))
    return outputs


FAMILIES = {
    "yolox": [yolox],
    "yolov5": [yolov5, decoded_yolox],
    "yolov8": [yolov8, end_to_end],
    "detr": [softmax_detr, sigmoid_detr, rf_detr, detr_table, detr_best_classes, detr_final],
}
MODELS = [
    (decoder, family, classes)
    for decoder, families in FAMILIES.items()
    for family in families
    for classes in (1, 2, 80)
] + [("ultraface", ultraface, 2), ("yunet", yunet, 1), ("scrfd", scrfd, 1)]


def bind(decoder, outputs, input_shape=(1, 3, 256, 320), **settings):
    specs = [TensorSpec(name, (1, *array.shape), array.dtype) for name, array in outputs.items()]
    image = TensorSpec("images", input_shape, np.dtype("f"))
    return evo.Detect(decoder, **settings).bind(ModelInfo(specs, [image]))


def detect(decoder, outputs, *input_shape, **settings):
    task = pickle.loads(pickle.dumps(bind(decoder, outputs, *input_shape, **settings)))
    tensors = {name: array[None].astype(np.float32) for name, array in outputs.items()}
    return task(tensors, Context(input_size=SIZE))


def names(count):
    return [f"class {number}" for number in range(count)]


def assert_finds_the_box(found, class_id):
    [(box, score, found_class, _)] = found
    assert (*box, score, found_class) == pytest.approx((*BOX, 0.9, class_id), abs=1e-3)


@pytest.mark.parametrize(("decoder", "family", "classes"), MODELS)
def test_a_decoder_reads_its_own_families(decoder, family, classes):
    assert_finds_the_box(detect(decoder, family(classes, 0.9), labels=names(classes)), classes - 1)
    assert detect(decoder, family(classes, 0.001), labels=names(classes)) == []


@pytest.mark.parametrize(("decoder", "family", "classes"), MODELS)
def test_every_other_decoder_names_the_right_one(decoder, family, classes):
    others = {*FAMILIES, "ultraface", "yunet", "scrfd"} - {decoder}
    for outputs in family(classes, 0.9), family(classes, 0.001):
        for other in sorted(others):
            for labels in None, names(classes):
                for input_shape in (1, 3, 256, 320), ("n", 3, "h", "w"):
                    with pytest.raises(evo.EvoError, match=f"Try the decoder .*'{decoder}'"):
                        detect(other, outputs, input_shape, labels=labels)


@pytest.mark.parametrize("family", [yolox, yolov5, yolov8])
@pytest.mark.parametrize("strides", [(4, 8, 16, 32), (8, 16, 32, 64), (16, 32)])
def test_other_heads(family, strides):
    assert_finds_the_box(detect(family.__name__, family(3, 0.9, strides)), 2)


@pytest.mark.parametrize(
    ("decoder", "family"), [("yolov5", yolov5), ("yolov8", yolov8), ("yolov8", end_to_end)]
)
def test_boxes_in_fractions_as_tensorflow_lite_gives_them(decoder, family):
    outputs = family(3, 0.9)
    rows = outputs["output0"].T if family is yolov8 else outputs["output0"]
    rows[:, :4] /= SIZE * 2
    assert_finds_the_box(detect(decoder, outputs), 2)


def test_a_face_has_landmarks_and_is_still_four_fields():
    [face] = pickle.loads(pickle.dumps(detect("scrfd", scrfd(1, 0.9))))
    expected = [[128 + 2 * index, 97 + 2 * index, 1] for index in range(5)]
    assert face == (BOX, pytest.approx(0.9), 0, "face")
    assert face._replace(score=1).keypoints.tolist() == expected
    task = evo.Detect("scrfd")
    assert (
        pa.array([task.to_json([face])], task.arrow_type())[0][0]["keypoints"].as_py() == expected
    )
    drawn = evo.draw(evo.Frame(np.zeros((256, 320), np.uint8), "gray"), [face])
    assert drawn.to_array("rgb")[101, 132].any()


def test_scrfd_without_a_batch_axis_or_landmarks_and_with_five_strides():
    outputs = scrfd(1, 0.9, (8, 16, 32, 64, 128), anchors=1)
    outputs = {name: array for name, array in outputs.items() if name[0] != "k"}
    assert_finds_the_box(evo.Detect("scrfd")(outputs, Context(input_size=SIZE)), 0)


@pytest.mark.parametrize("name", ["yolo11", "yolo26"])
def test_other_names_for_yolov8(name):
    assert_finds_the_box(detect(name, yolov8(3, 0.9)), 2)


def test_a_transposed_yolov8_is_not_taken_for_yolov5():
    outputs = {"output0": yolov8(80, 0.9)["output0"].T}
    assert_finds_the_box(detect("yolov8", outputs), 79)
    with pytest.raises(evo.ConfigError, match="'yolov8'"):
        detect("yolov5", outputs)


@pytest.mark.parametrize(
    ("decoder", "family", "extra"),
    [
        ("yolov5", yolov5, (3, 32, 40, 85)),
        ("yolov8", yolov8, (100, 256)),
        ("detr", sigmoid_detr, (300, 256)),
        ("detr", detr_final, (300, 256)),
    ],
)
def test_extra_outputs_are_ignored(decoder, family, extra):
    assert_finds_the_box(detect(decoder, {"extra": np.ones(extra)} | family(80, 0.9)), 79)


def test_mask_prototypes_are_not_ignored():
    with pytest.raises(evo.ConfigError, match="Segment"):
        detect("yolov8", yolov8(112, 0.9) | {"output1": np.ones((32, 64, 80))})


@pytest.mark.parametrize(
    ("family", "classes"), [(softmax_detr, 91), (sigmoid_detr, 91), (sigmoid_detr, 80)]
)
def test_detr_knows_cocos_two_numberings(family, classes):
    found = detect("detr", family(classes, 0.9))
    assert_finds_the_box(found, classes - 1)
    assert found[0].label == "toothbrush"


@pytest.mark.parametrize(
    ("family", "labels", "message"),
    [
        (softmax_detr, None, "5 if the last of its 6 logits"),
        (softmax_detr, names(3), "5 if the last of its 6 logits"),
        (softmax_detr, names(6), "needs 5 labels"),
        (sigmoid_detr, names(4), "needs 5 labels"),
    ],
)
def test_detr_does_not_guess_between_softmax_and_sigmoid(family, labels, message):
    with pytest.raises(evo.EvoError, match=message):
        detect("detr", family(5, 0.9), labels=labels)


def test_detr_suppresses_only_when_asked():
    outputs = detr_table(3, 0.9)
    outputs["output0"][2] = outputs["output0"][1]
    assert len(detect("detr", outputs)) == 2
    assert len(detect("detr", outputs, iou=0.5)) == 1


def test_the_recipe_follows_the_family_and_the_input():
    assert bind("detr", softmax_detr(91, 0.9), (1, 3, "h", "w")).recipe.short_side == 800
    assert bind("detr", softmax_detr(91, 0.9)).recipe.fit == "stretch"
    assert bind("detr", sigmoid_detr(80, 0.9)).recipe is None
    assert bind("yolov8", yolov8(1, 0.9), (1, 1, 256, 320)).recipe.color == "gray"
    assert bind("yolov8", yolov8(1, 0.9), (1, 256, 320, 1)).recipe.color == "gray"


@pytest.mark.parametrize(
    ("shape", "class_id", "label"),
    [
        ((3549, 85), 2, "car"),
        ((84, 2100), 2, "car"),
        ((100, 92), 3, "car"),
        ((255, 13, 13), 2, "car"),
        ((3549, 8), 2, "2"),
        ((80, 6), 2, "2"),
        ((32, 80, 80), 2, "2"),
        ((3549, 85), 80, "80"),
    ],
)
def test_a_custom_decoder_gets_cocos_names_if_the_shapes_fit(shape, class_id, label):
    task = bind(lambda *_: ([BOX], [0.9], [class_id]), {"y": np.empty(shape)})
    assert task({}, Context())[0].label == label
