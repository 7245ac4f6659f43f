"""Scores against labels: known answers, every form of label, and what is refused."""

import json
import re
import shutil

import numpy as np
import pytest
from PIL import Image

import evo
from tests.programs import evo_command
from tests.tasks.test_detect import NAMES, fixed

pytest.importorskip("pycocotools")
pytestmark = pytest.mark.usefixtures("no_compiling")

# In every 640x640 image, the model finds a cat that it is sure of, and a dog that it hardly is.
CAT, DOG = (0.25, 0.25, 0.2, 0.1), (0.75, 0.5, 0.1, 0.4)
TABLE = np.array([[*np.multiply(CAT, 640), 0.9, 0], [*np.multiply(DOG, 640), 0, 0.01]], np.float32)
LINES = "0 0.25 0.25 0.2 0.1\n1 0.75 0.5 0.1 0.4\n"
RECIPE = evo.Preprocess(fit="stretch", color="rgb", scale=1 / 25)


@pytest.fixture
def folder(tmp_path):
    metadata = {"names": "{0: 'cat', 1: 'big dog'}", "imgsz": "[640, 640]"}
    fixed(tmp_path, np.pad(TABLE, ((0, 8), (0, 0))).T, NAMES | metadata)
    for name in "images", "labels":
        (tmp_path / name).mkdir()
    for name in "ab":
        Image.new("RGB", (640, 640)).save(tmp_path / f"images/{name}.png")
        (tmp_path / f"labels/{name}.txt").write_text(LINES)
    return tmp_path


def scored(folder, truth="labels", **settings):
    with evo.Engine(folder / "m.onnx", postprocess=evo.Detect("yolov8", **settings)) as engine:
        report = evo.evaluate(engine, folder / "images", folder / truth)
        assert len(engine.infer(folder / "images/a.png").value) <= 1  # its own score still holds
    return report


def write_coco(folder, names=("Big_Dog", "cat"), edit=lambda document: None):
    def box(x, y, width, height):
        return [640 * each for each in (x - width / 2, y - height / 2, width, height)]

    document = {
        "images": [
            {"id": id, "file_name": f"C:\\set\\{name}.png", "width": 640, "height": 640}
            for id, name in enumerate("ab")
        ],
        "categories": [{"id": 7 + id, "name": name} for id, name in enumerate(names)],
        "annotations": [
            {"id": 0, "image_id": id, "category_id": category, "bbox": box(*place)}
            for id in range(2)
            for category, place in ((7, DOG), (8, CAT))
        ],
    }
    edit(document)
    (folder / "truth.json").write_text(json.dumps(document), "utf-8-sig")
    return "truth.json"


def test_a_weak_object_counts_and_an_image_without_a_file_is_empty(folder):
    assert scored(folder).metrics["AP"] == pytest.approx(1)
    (folder / "labels/a.txt").rename(folder / "labels/gone.txt")
    report = scored(folder)
    assert (report.metrics["AP50"], report.images) == (pytest.approx(0.5), 2)
    assert report.notes[:2] == [
        "No labels for 1 image, which count as empty: a.png.",
        "Labels for 1 image not given, which are left out: gone.txt.",
    ]


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff# class x y w h\r\n0\t0.25\t0.25\t0.2\t0.1 \r\n\r\n1.0  .75 5e-1 0.1 0.4",
        "0,0.25,0.25,0.2,0.1\n1, 0.75, 0.5, 0.1, 0.4\n",
        "0 0,25 0,25 0,2 0,1\n1;0,75;0,5;0,1;0,4\n",
        "0 0.15 0.2 0.35 0.2 0.35 0.3 0.15 0.3\n1 0.7 0.3 0.8 0.3 0.8 0.7\n",
        "0 0.25 0.25 0.2 0.1 0.2 0.2 2 0 0 0\n1 0.75 0.5 0.1 0.4 0.7 0.5 1 0.7 0.6 2\n",
        "0 0.15 0.2 0.35 0.2 0.35 0.3 0.15 0.3\n1 0.7 0.3 0.8 0.3 0.8 0.7 0.7 0.7\n",
        LINES * 2,
    ],
    ids=["typed", "commas", "decimal commas", "polygons", "poses", "oriented", "repeats"],
)
def test_yolos_lines_in_every_form_give_the_same(folder, text):
    for name in "ab":
        (folder / f"labels/{name}.txt").write_text(text, "utf-8")
    assert scored(folder).metrics["AP"] == pytest.approx(1)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("0 160 160 128 64", "a.txt, line 1: coordinates must be fractions"),
        ("0 0.25 0.25 0.2 0.1 0.9", "line 1 has 5 numbers after the class"),
        ("cat 0.25 0.25 0.2 0.1", "expected a class number and coordinates"),
        ("0 nan 0.25 0.2 0.1", "finite coordinates"),
        ("2 0.25 0.25 0.2 0.1", "The model has 2 labels, but not '2'"),
    ],
)
def test_a_bad_line_is_named(folder, line, message):
    (folder / "labels/a.txt").write_text(line)
    with pytest.raises(evo.ConfigError, match=message):
        scored(folder)


def test_keypoints_without_visibility_are_not_taken_for_polygons(folder):
    for name in "ab":
        text = "0 .25 .25 .2 .1 .2 .22 0 0 .3 .22\n1 .75 .5 .1 .4 .72 .5 .72 .6 .72 .4"
        (folder / f"labels/{name}.txt").write_text(text)
    with pytest.raises(evo.ConfigError, match=r"could be polygons.*kpt_shape: \[3, 2\]"):
        scored(folder)
    (folder / "data.yaml").write_text("kpt_shape: [3, 2]\nnames: [cat, big dog]")
    assert scored(folder).metrics["AP"] == pytest.approx(1)


def test_classes_are_matched_by_name_where_both_sides_have_names(folder):
    assert scored(folder, write_coco(folder)).classes == {
        name: pytest.approx({"AP": 1, "AP50": 1, "AP75": 1}) for name in ("Big_Dog", "cat")
    }
    (folder / "data.yaml").write_text("nc: 2\nnames: [big dog, cat]")
    assert scored(folder).metrics["AP"] == 0


@pytest.mark.parametrize(
    "name",
    ["shop.yaml", "pets.names", "labels/Classes.txt", "labels.txt", "_darknet.labels"],
)
def test_yolos_names_are_found_under_any_usual_name(folder, name):
    (folder / "compose.yaml").write_text("services: {}")
    (folder / name).write_text("names: [big dog, cat]" if "yaml" in name else "big dog\ncat\n")
    report = scored(folder)
    assert (report.metrics["AP"], len(report.notes)) == (0, 1)


def test_files_that_name_different_classes_are_refused(folder):
    (folder / "pets.yaml").write_text("names: [cat, big dog]")
    (folder / "shop.yaml").write_text("names: [big dog, cat]")
    with pytest.raises(evo.ConfigError, match=r"shop\.yaml name different classes"):
        scored(folder)
    shutil.copy(folder / "pets.yaml", folder / "labels")
    assert scored(folder).metrics["AP"] == pytest.approx(1)


def test_an_image_takes_no_labels_from_another_split(folder):
    for path in "images/val/a.png", "images/val/b.png", "labels/val/a.txt", "labels/train/b.txt":
        (folder / path).parent.mkdir(exist_ok=True)
        (folder / re.sub("/.*/", "/", path)).rename(folder / path)
    with evo.Engine(folder / "m.onnx", postprocess=evo.Detect("yolov8")) as engine:
        report = evo.evaluate(engine, folder / "images/val", folder / "labels")
    assert report.notes[0] == "No labels for 1 image, which count as empty: b.png."


def test_a_class_that_the_model_lacks_is_refused_unless_the_task_leaves_it_out(folder):
    truth = write_coco(folder, ("big dogs", "cat"))
    with pytest.raises(evo.ConfigError, match=r"but not 'big dogs'\. Is 'big dogs' its 'big dog'"):
        scored(folder, truth)
    report = scored(folder, truth, classes=["cat"])
    assert (list(report.classes), report.metrics["AP"]) == (["cat"], pytest.approx(1))
    assert report.notes == ["The task leaves out some labelled classes: big dogs."]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda d: d["images"][0].update(width=320), "640x640, but it was labelled at 320x640"),
        (lambda d: d["images"][0].update(id=1), "the image id 1 more than once"),
        (lambda d: d["annotations"][1].update(bbox=[1, 2]), r"annotations\[1\]\.bbox"),
        (lambda d: d["annotations"][1].update(category_id=0), "the unknown category_id 0"),
        (lambda d: [a.update(bbox=CAT) for a in d["annotations"]], "to be in fractions"),
        (lambda d: [a.update(bbox=[400, 9, 500, 90]) for a in d["annotations"]], "two corners"),
        (lambda d: d.pop("categories"), "not in COCO's form"),
        (lambda d: [i.update(file_name=i["id"]) for i in d["images"]], "No image has labels"),
    ],
)
def test_a_mistake_in_cocos_json_is_named(folder, edit, message):
    with pytest.raises(evo.ConfigError, match=message):
        scored(folder, write_coco(folder, edit=edit))


def test_ids_with_a_point_and_accents_stored_apart_make_no_difference(folder):
    def edit(document):
        document["images"][1] |= {"id": 1.0, "file_name": "caf\xe9\xa0b.png"}

    (folder / "images/b.png").rename(folder / "images/cafe\u0301 b.png")
    report = scored(folder, write_coco(folder, edit=edit))
    assert (report.images, report.metrics["AP"], report.notes) == (2, pytest.approx(1), [])


def test_images_of_one_name_find_their_labels_by_folder(folder):
    for split, text in ("train", LINES), ("val", LINES.replace("0.25 0.25", "0.5 0.9")):
        for kind in "images", "labels":
            (folder / kind / split).mkdir()
        shutil.copy(folder / "images/a.png", folder / "images" / split / "c.png")
        (folder / "labels" / split / "c.txt").write_text(text)
    with evo.Engine(folder / "m.onnx", postprocess=evo.Detect("yolov8")) as engine:
        reports = (
            evo.evaluate(engine, folder / "images" / split, folder / "labels")
            for split in ("train", "val")
        )
        assert [round(report.classes["cat"]["AP"], 6) for report in reports] == [1, 0]


@pytest.mark.slow
def test_the_command_shows_models_and_formats_and_a_broken_image_counts_as_missed(folder):
    (folder / "images/b.png").write_bytes(b"broken")
    command = "eval m.onnx images --truth labels --detect yolov8 --formats fp32,FP16 --per-class"
    done = evo_command(*command.split(), cwd=folder)
    lines = [line.split()[:5] for line in done.stdout.splitlines()]
    assert (done.returncode, lines[0]) == (1, ["model", "AP", "AP50", "devices", "frames"]), done
    assert lines[1:3] == [["m.onnx", f, "50.5", "50.5", f"{f}:CPU"] for f in ("FP32", "FP16")]
    assert ["big", "dog", "50.5", "50.5"] in lines
    assert "No answer for 1 image" in done.stdout


def test_a_classifier_is_scored_on_a_folder_for_each_class(colours, tmp_path):
    for name, colour in ("Red/1", "red"), ("Red/2", "blue"), ("green/1", "lime"), ("3", "red"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        Image.new("RGB", (8, 8), colour).save(tmp_path / f"{name}.png")
    with evo.Engine(colours, preprocess=RECIPE, postprocess=evo.Classify(top=1)) as engine:
        report = evo.evaluate(engine, tmp_path, tmp_path)
        assert report.metrics == {"top1": 2 / 3, "top5": 1}
        assert report.classes["Red"]["top1"] == 0.5
        assert report.notes == ["No labels for 1 image, which are left out: 3.png."]
        (tmp_path / "green").rename(tmp_path / "n0123")
        with pytest.raises(evo.ConfigError, match="but not 'n0123'"):
            evo.evaluate(engine, tmp_path, tmp_path)


def test_an_oriented_box_is_scored_as_it_lies(folder):
    table = np.pad(np.float32([[320, 320, 283, 28.3, 0.9, 0, np.pi / 4]]), ((0, 9), (0, 0)))
    fixed(folder, table.T, {"names": "{0: 'ship', 1: 'b'}", "imgsz": "[640, 640]", "task": "obb"})
    corners = np.array([(230, 210), (430, 410), (410, 430), (210, 230)]) / 640
    with evo.Engine(folder / "m.onnx", postprocess="auto") as engine:
        for points, expected in (corners, 1), (abs((1, 0) - corners), 0):
            for name in "ab":
                (folder / f"labels/{name}.txt").write_text(" ".join(map(str, [0, *points.flat])))
            metrics = evo.evaluate(engine, folder / "images", folder / "labels").metrics
            assert (metrics["AP"], metrics["oriented_AP"]) == pytest.approx((1, expected))


@pytest.mark.slow
def test_box_ap_is_what_pycocotools_gives_on_its_own(data):
    with evo.Engine(data / "models/yolo11n_320.onnx", postprocess="auto") as engine:
        metrics = evo.evaluate(engine, data / "scenes", data / "people_labels").metrics
    assert (metrics["AP"], metrics["AP50"]) == pytest.approx((0.4797, 0.7881), abs=0.0005)


@pytest.mark.parametrize(
    ("name", "metric"), [("yolov8n-seg_320", "mask"), ("yolo11n-pose", "pose")]
)
def test_a_model_is_right_by_its_own_masks_or_poses_and_not_by_moved_ones(
    data, tmp_path, name, metric
):
    image = data / "scenes/000000000785.jpg"
    with evo.Engine(data / f"models/{name}.onnx", postprocess="auto") as engine:
        person = engine.infer(image).value[0]
        x1, y1, x2, y2 = person.box
        row = {"image_id": 1, "category_id": 1, "bbox": [x1, y1, x2 - x1, y2 - y1]}
        for shift, expected in (0, 1), (120, 0):
            if metric == "mask":
                from pycocotools.mask import encode

                runs = encode(np.asfortranarray(np.roll(person.mask, shift, axis=1)))
                row["segmentation"] = runs | {"counts": runs["counts"].decode()}
            else:
                row["keypoints"] = (person.keypoints * (1, 1, 0) + (shift, 0, 2)).ravel().tolist()
            images, classes = [{"id": 1, "file_name": image.name}], [{"id": 1, "name": "person"}]
            document = {"images": images, "categories": classes, "annotations": [row]}
            (tmp_path / "a.json").write_text(json.dumps(document))
            metrics = evo.evaluate(engine, image, tmp_path / "a.json").metrics
            assert (metrics["AP"], metrics[f"{metric}_AP"]) == pytest.approx((1, expected))
