"""Matches a model's classes with those of the labels."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from evo._util.options import to_give
from evo._util.text import closest, counted
from evo.analysis.accuracy.truth import Truth, examples, normalised
from evo.errors import ConfigError
from evo.tasks.labels import label_of


@dataclass(frozen=True)
class Classes:
    """The classes that are scored.

    names: by the labels' class number.
    of_model: by the model's class number, the labels' one.
    """

    names: dict[int, str]
    of_model: dict[int, int]
    notes: list[str]


def match_classes(
    truth: Truth, labels: Sequence[str] | None, wanted: Collection[int] | None
) -> Classes:
    """Match by name where both sides have names, and otherwise by number, or raise ConfigError.

    `labels` are the model's, and `wanted` the only classes that it reports, if it has such a list.
    """
    used = sorted({each.class_id for objects in truth.objects.values() for each in objects})
    if not used:
        raise ConfigError(
            "The labels of these images have no objects, so there is nothing to find."
        )
    names = {id: truth.names[id] if truth.names else str(id) for id in used}
    by_name = _index_by_name(labels or ())
    found = {id: by_name.get(_plain(name), []) for id, name in names.items()}
    notes = []
    if not (truth.names and all(found.values())) and all(map(_is_number, names.values())):
        numbers = {id: int(name) for id, name in names.items()}
        found = {id: [n] if not labels or n < len(labels) else [] for id, n in numbers.items()}
        names = {id: label_of(n, tuple(labels or ())) for id, n in numbers.items()}
        notes.append("The labels have no names for their classes, so they are matched by number.")
    elif not labels:
        raise ConfigError(
            f"The labels name their classes, such as {examples(map(repr, names.values()))}, but "
            f"the model does not; give {to_give('labels')} with its names, in its order."
        )
    if wanted is not None:
        found = {id: [each for each in ids if each in wanted] for id, ids in found.items()}
    unmatched = [names[id] for id, ids in found.items() if not ids]
    if unmatched and (wanted is None or len(unmatched) == len(found)):
        raise ConfigError(_describe_unmatched(unmatched, labels or (), wanted is not None))
    if unmatched:
        notes.append(f"The task leaves out some labelled classes: {examples(unmatched)}.")
    of_model = {each: id for id, ids in found.items() for each in ids}
    if merged := [names[id] for id, ids in found.items() if ids and id not in of_model.values()]:
        raise ConfigError(f"The labels have two classes for the model's {examples(merged)}.")
    return Classes({id: names[id] for id, ids in found.items() if ids}, of_model, notes)


def _index_by_name(labels: Sequence[str]) -> dict[str, list[int]]:
    """Return the classes that each name stands for. ImageNet's have several, between commas."""
    whole, synonyms = defaultdict(list), defaultdict(list)
    for class_id, label in enumerate(labels):
        whole[_plain(label)].append(class_id)
        for synonym in dict.fromkeys(map(_plain, label.split(","))):
            synonyms[synonym].append(class_id)
    return {**synonyms, **whole}


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", normalised(name)).strip().casefold()


def _is_number(name: str) -> bool:
    return re.fullmatch(r"[0-9]{1,9}", name) is not None


def _describe_unmatched(names: Sequence[str], labels: Sequence[str], is_filtered: bool) -> str:
    listed = examples(map(repr, names))
    if is_filtered:
        return f"The task's classes are none of the labels', which are {listed}."
    near = closest(names[0], labels)
    hint = f" Is {names[0]!r} its {near!r}?" if near else ""
    return (
        f"The model has {counted(len(labels), 'label')}, but not {listed}.{hint} Give "
        f"{to_give('labels')} with the same names as the labels have or, for objects, "
        f"{to_give('classes')} with those to score."
    )
