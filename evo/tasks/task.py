"""The base class of tasks, which turn a model's output tensors into a value such as boxes."""

import abc
import dataclasses
import functools
import inspect
import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TypeVar, cast

import numpy as np

from evo._util.options import advice
from evo._util.tensors import OutputFacts, Tensors, TensorSpec
from evo.frames.recipe import Preprocess
from evo.tasks import drawing
from evo.tasks.context import Context

if TYPE_CHECKING:
    import pyarrow as pa

Postprocess = Callable[[Tensors, Context], Any]

Constructor = TypeVar("Constructor", bound=Callable[..., None])

_MAX_DESCRIPTION_LENGTH = 80


@dataclasses.dataclass(frozen=True)
class ModelInfo:
    """What a task is told about the model that it is bound to."""

    outputs: Sequence[TensorSpec]
    inputs: Sequence[TensorSpec] = ()
    metadata: Mapping[str, str] = dataclasses.field(default_factory=dict)
    # By output: the activation that the graph ends in, and how to read quantised values.
    output_facts: Mapping[str, OutputFacts] = dataclasses.field(default_factory=dict)


class Matches(NamedTuple):
    """How well one frame's value agrees with the reference model's value for that frame."""

    matched: int  # answers that both models gave
    found: int  # answers of the tested model
    expected: int  # answers of the reference model
    # A smooth error, by which conversion ranks layers. None means that an answer is only right or
    # wrong, and the raw outputs are used for ranking.
    error: float | None = None


class Task(abc.ABC):
    """A postprocess that also says how its values are stored, shown and compared.

    A subclass must define `__call__`. Every other method has a default. One that redefines
    `__call__` does not inherit `reads_pixels` or `arrow_type`. From a config, a quoted number
    arrives as a number unless its annotation includes `str`, and a `labels` file as a path.

    recipe: the preprocessing that this family of models was trained with, if there is one.
    reads_pixels: whether `__call__` may read the pixels of `context.frame`. If it never does, an
        engine need not keep a copy of them.
    agreement_measure: the name, in reports, of what `match` counts. If it is None, `convert` and
        `compare` judge the raw outputs.
    """

    recipe: Preprocess | None = None
    reads_pixels: bool = True
    agreement_measure: str | None = None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        # These two describe one `__call__`, so a class that replaces it does not inherit them.
        for name in "reads_pixels", "arrow_type":
            owner = next(base for base in cls.__mro__ if {name, "__call__"} & vars(base).keys())
            if name not in vars(owner):
                setattr(cls, name, vars(Task)[name])

    @abc.abstractmethod
    def __call__(self, outputs: Tensors, context: Context) -> Any:
        """Return one frame's value. Several threads may call this at once."""

    def bind(self, model: ModelInfo) -> Self:
        """Return the task to use for one model, or raise ConfigError if the model does not fit.

        An engine calls this once, as it opens. To store something about the model, such as its
        labels, return a copy, because other engines may share this instance.
        """
        return self

    def settings(self) -> dict[str, Any]:
        """Return the constructor's arguments, read from the attributes of the same names."""
        names = inspect.signature(type(self)).parameters
        return {name: vars(self)[name] for name in names if vars(self).get(name) is not None}

    def to_json(self, value: Any) -> Any:
        """Return a value as dicts, lists, strings and numbers, for JSON Lines and Parquet."""
        return to_builtins(value)

    def arrow_type(self) -> "pa.DataType | None":
        """Return the Arrow type of what `to_json` gives, or None to let Arrow infer it."""
        return None

    def describe(self, data: Any) -> str:
        """Return one line of text for what `to_json` gave."""
        if isinstance(data, list) and all(map(_has_label_and_score, data)):
            captions = (drawing.caption(record["label"], record["score"]) for record in data)
            return ", ".join(captions) or "nothing"
        text = data if isinstance(data, str) else json.dumps(data, ensure_ascii=False, default=str)
        if len(text) > _MAX_DESCRIPTION_LENGTH:
            return text[: _MAX_DESCRIPTION_LENGTH - 3] + "..."
        return text

    def draw(self, canvas: drawing.Canvas, value: Any) -> None:
        """Draw a value on a canvas that holds its frame.

        Records with a `draw(canvas)` method draw themselves, and others with a `box` are outlined.
        Any other value is written in the corner as text.
        """
        if drawing.is_record(value):
            drawing.draw_record(canvas, value)
        elif isinstance(value, list | tuple) and all(map(drawing.is_record, value)):
            for record in value:
                drawing.draw_record(canvas, record)
        elif value is not None:
            canvas.draw_text(self.describe(self.to_json(value)))

    def match(self, value: Any, reference: Any) -> Matches | None:
        """Count the answers that two values of one frame share, or return None if it cannot."""
        return None

    def cache_key(self) -> Any:
        """Return JSON data that differs between tasks which may judge a conversion differently.

        It is part of the key under which a quantised model is cached.
        """
        state = {name: _stable_text(value) for name, value in vars(self).items()}
        return [f"{type(self).__module__}:{type(self).__qualname__}", state]


class _FunctionTask(Task):
    """Gives a plain postprocess function the default methods of a task."""

    def __init__(self, function: Postprocess | None) -> None:
        self.function = function

    def __call__(self, outputs: Tensors, context: Context) -> Any:
        return self.function(outputs, context) if self.function else None

    def to_json(self, value: Any) -> Any:
        # Arrays stay as they are, so that Arrow keeps their element types.
        if isinstance(value, list):
            return [item._asdict() if hasattr(item, "_asdict") else item for item in value]
        return value

    def cache_key(self) -> None:
        return None


def records_arguments(constructor: Constructor) -> Constructor:
    """Make a task's constructor note which arguments it is given. A model's files fill the rest."""
    signature = inspect.signature(constructor)

    @functools.wraps(constructor)
    def construct(self: Task, *args: Any, **kwargs: Any) -> None:
        constructor(self, *args, **kwargs)
        _, *given = signature.bind(self, *args, **kwargs).arguments.items()
        vars(self)["_given"] = [name for name, value in given if value is not None]

    return cast(Constructor, construct)


def given_arguments(task: Task) -> list[str]:
    """Return the names of the arguments that one of Evo's own tasks was constructed with."""
    return list(vars(task).get("_given", ()))


def as_task(postprocess: Postprocess | None) -> Task:
    """Return any postprocess, or none, as a Task, so that callers need not tell them apart."""
    return postprocess if isinstance(postprocess, Task) else _FunctionTask(postprocess)


def use_own_task() -> str:
    """Return how the user asks for the model's own task, for advice in a message."""
    return advice("postprocess='auto'", "--task auto", 'postprocess = "auto"')


def is_list_of(value: Any, record_type: type) -> bool:
    """Return whether `value` is a list, perhaps empty, of records of this type."""
    return isinstance(value, list) and all(isinstance(record, record_type) for record in value)


def to_builtins(value: Any) -> Any:
    """Convert named tuples and dataclasses to dicts, and tuples and arrays to lists, throughout."""
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, str | int | float):
        return value
    if hasattr(value, "_asdict"):
        value = value._asdict()
    elif dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {str(key): to_builtins(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_builtins(item) for item in value]
    return value


def _has_label_and_score(record: Any) -> bool:
    return (
        isinstance(record, dict)
        and isinstance(record.get("label"), str)
        and isinstance(record.get("score"), float)
    )


def _stable_text(value: Any) -> str:
    """Return a value's repr without memory addresses, which differ from run to run."""
    return re.sub(r" at 0x[0-9a-fA-F]+", "", repr(to_builtins(value)))
