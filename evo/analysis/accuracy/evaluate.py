"""Runs an engine on labelled images, and scores its answers."""

import copy
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from evo._util.options import advice
from evo._util.progress import tracked
from evo._util.text import counted
from evo.analysis.accuracy import objects
from evo.analysis.accuracy.class_folders import read_class_folders
from evo.analysis.accuracy.classes import Classes, match_classes
from evo.analysis.accuracy.coco_json import read_coco
from evo.analysis.accuracy.report import Evaluation, Scores
from evo.analysis.accuracy.truth import Truth, examples
from evo.analysis.accuracy.yolo_text import read_yolo
from evo.engine.batches import frames_to_fill
from evo.engine.engine import Engine, engine_core, resolved_model
from evo.errors import ConfigError, FrameError
from evo.frames.files import list_files
from evo.frames.geometry import Size
from evo.tasks.classify import Classify
from evo.tasks.detect import Detect
from evo.tasks.labels import find_class_ids

PathLike = str | os.PathLike[str]

_TOP = 5


class _Answer(NamedTuple):
    size: Size | None  # None if the image cannot be read
    value: list[Any]
    error: str | None = None


def evaluate(engine: Engine, images: PathLike | Iterable[PathLike], truth: PathLike) -> Evaluation:
    """Score an engine's answers against labels, and return a report with `metrics`.

    images: a folder, a glob, a file, or a list of these.
    truth: for objects, a JSON file in COCO's form or a folder of YOLO's text files; for a
        classifier, a folder that has a subfolder of images for each class.

    Whatever the task's `score` or `top`, objects count from a score of 0.001, and the best five
    classes.
    """
    if not isinstance(engine, Engine):
        raise ConfigError(f"evaluate takes an evo.Engine, not {engine!r:.60}.")
    task = scored_task(resolved_model(engine).postprocess)
    return score(engine, read_truth(truth, list_images(images), task))


def scored_task(task: object) -> Classify | Detect:
    """Return a task that can be scored, or raise ConfigError."""
    if not isinstance(task, Classify | Detect):
        found = "no task" if task is None else f"the task {type(task).__name__}"
        example = advice(
            'postprocess="auto" for its own, or evo.Classify() or evo.Detect(decoder)',
            "--classify or --detect DECODER",
            'postprocess = "classify"',
        )
        raise ConfigError(
            f"Only classes, boxes, masks and poses can be scored, and the model has {found}; "
            f"give {example}."
        )
    if isinstance(task, Detect):
        objects.require_pycocotools()
    return task


def list_images(images: PathLike | Iterable[PathLike]) -> list[Path]:
    patterns = [images] if isinstance(images, str | os.PathLike) else list(images)
    if not patterns or not all(isinstance(pattern, str | os.PathLike) for pattern in patterns):
        raise ConfigError(
            "Labels go by file name, so give the images as a folder, a glob or paths."
        )
    paths = [path for pattern in patterns for path in list_files(os.fspath(pattern))[0]]
    if missing := [path for path in paths if not path.exists()]:
        raise FrameError(f"There is no {examples(missing)}.")
    return list(dict.fromkeys(paths))


def read_truth(truth: PathLike, images: Sequence[Path], task: Classify | Detect) -> Truth:
    """Read the labels of some images, in the form that suits a task."""
    path = Path(truth)
    if not path.exists():
        raise ConfigError(f"There are no labels at {path}.")
    if isinstance(task, Classify):
        if not path.is_dir():
            raise ConfigError(
                f"A classifier's labels are a folder for each class; {path} is a file."
            )
        return read_class_folders(path, images)
    if path.is_dir():
        return read_yolo(path, images)
    if path.suffix.lower() != ".json":
        raise ConfigError(
            f"Objects' labels are COCO's .json file or a folder of YOLO's text files, not {path}."
        )
    return read_coco(path, images)


def score(engine: Engine, truth: Truth) -> Evaluation:
    """Do what `evaluate` does, with labels that have been read."""
    task = copy.copy(scored_task(resolved_model(engine).postprocess))
    if isinstance(task, Classify):
        classes, task.top = match_classes(truth, task.labels, None), _TOP
        answers = _run(engine, task, truth, lambda value: [each.class_id for each in value])
        scores = _score_classes(answers, truth, classes)
    else:
        wanted = None if task.classes is None else find_class_ids(task.classes, task.labels, None)
        classes, task.score = match_classes(truth, task.labels, wanted), objects.MIN_SCORE
        most = objects.most_objects(iter(truth.objects.values()))
        has_masks = any(each.mask for labelled in truth.objects.values() for each in labelled)
        answers = _run(
            engine, task, truth, lambda value: objects.found_rows(value, classes, most, has_masks)
        )
        rows = [_image_rows(path, answer, truth) for path, answer in answers.items()]
        scores = objects.score_objects(rows, classes, most)
    notes = [*truth.notes, *classes.notes, *scores.notes]
    failed = {str(path): answer.error for path, answer in answers.items() if answer.error}
    if failed:
        amount, first = counted(len(failed), "image"), next(iter(failed.values()))
        if len(failed) == len(answers):
            raise FrameError(f"No image gave an answer. {first}")
        notes.append(f"No answer for {amount}, which count as missed: {examples(failed)}. {first}")
    return Evaluation(scores.metrics, scores.classes, len(answers), failed, notes)


def _run(
    engine: Engine, task: Classify | Detect, truth: Truth, keep: Callable[[Any], list[Any]]
) -> dict[Path, _Answer]:
    """Run each labelled image with another task than the engine's, and `keep` part of its value."""
    core = engine_core(engine)
    core.check_caller()
    core.resolved.require_recipe()
    executor = core.executor_for(task)

    def answer(path: Path) -> _Answer:
        size = None
        try:
            frame = executor.processors.read_image(path)
            size = frame.width, frame.height
            _check_size(path, size, truth)
            return _Answer(size, keep(executor.run(frame).value))
        except FrameError as error:
            return _Answer(size, [], str(error))

    pool, paths = ThreadPoolExecutor(frames_to_fill(engine.plan.devices) + 1), list(truth.objects)
    try:
        answers = list(tracked(pool.map(answer, paths), "Scoring", len(paths)))
    finally:
        pool.shutdown(cancel_futures=True)
    return dict(zip(paths, answers, strict=True))


def _check_size(path: Path, size: Size, truth: Truth) -> None:
    masks = (each.mask for each in truth.objects[path] if isinstance(each.mask, dict))
    for stated in truth.sizes.get(path, size), *(tuple(mask["size"][::-1]) for mask in masks):
        if stated != size:
            cause = "turned by its EXIF orientation" if stated == size[::-1] else "resized"
            raise ConfigError(
                f"{path} is {size[0]}x{size[1]}, but it was labelled at {stated[0]}x{stated[1]}. "
                f"Has it been {cause}? Give the images as they were labelled."
            )


def _image_rows(path: Path, answer: _Answer, truth: Truth) -> objects.ImageRows:
    size = answer.size or truth.sizes.get(path, (640, 640))  # its objects are missed at any size
    labelled = truth.objects[path]
    pixels = [objects.in_pixels(each, size) if truth.in_fractions else each for each in labelled]
    return objects.ImageRows(size, pixels, answer.value)


def _score_classes(answers: dict[Path, _Answer], truth: Truth, classes: Classes) -> Scores:
    def shares(ranks: Sequence[int]) -> dict[str, float]:
        return {f"top{n}": sum(rank < n for rank in ranks) / len(ranks) for n in (1, _TOP)}

    ranks = defaultdict[str, list[int]](list)  # of each image's true class, among the answers
    for path, answer in answers.items():
        [labelled] = truth.objects[path]
        best = [classes.of_model.get(class_id) for class_id in answer.value]
        rank = best.index(labelled.class_id) if labelled.class_id in best else _TOP
        ranks[classes.names[labelled.class_id]].append(rank)
    overall = shares([rank for each in ranks.values() for rank in each])
    return Scores(overall, {name: shares(each) for name, each in ranks.items()}, [])
