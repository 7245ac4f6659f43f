"""The shapes of the routes' replies, for OpenAPI and /docs. No reply is built through them."""

from typing import Any, NotRequired

from typing_extensions import TypedDict  # pydantic refuses the one in Python 3.11


def replying(shape: type) -> dict[int | str, dict[str, Any]]:
    """Return the `responses` of a route that gives JSON of this shape."""
    return {200: {"model": shape}}


class Timing(TypedDict):
    queued: float
    preprocess: float
    inference: float
    postprocess: float
    modelled: float | None


class Row(TypedDict):
    source: str
    frame: None
    time: None
    dropped: int
    device: str
    simulated: bool
    value: Any
    outputs: dict[str, Any]
    timing: Timing
    error: None


class Event(TypedDict):
    source: str
    time: float
    name: str
    kind: str
    id: int
    label: str
    seconds: float | None
    utc: str | None
    seq: int
    box: list[float] | None
    score: float | None
    attributes: dict[str, Any]


class History(TypedDict):
    events: list[Event]
    next: int | None


class Count(TypedDict):
    camera: str
    name: str
    kind: str
    start: str
    count: int


class Counts(TypedDict):
    counts: list[Count]


class Prediction(TypedDict):
    label: str
    confidence: float
    x_min: int
    y_min: int
    x_max: int
    y_max: int


class Predictions(TypedDict):
    success: bool
    predictions: list[Prediction]


class Detectors(TypedDict):
    success: bool
    models: list[str]


class TensorMetadata(TypedDict):
    name: str
    datatype: str
    shape: list[int]


class Tensor(TensorMetadata):
    data: list[Any]


class Outputs(TypedDict):
    model_name: str
    model_version: str
    id: NotRequired[str]
    outputs: list[Tensor]


class ModelMetadata(TypedDict):
    name: str
    versions: list[str]
    platform: str
    inputs: list[TensorMetadata]
    outputs: list[TensorMetadata]


class ServerMetadata(TypedDict):
    name: str
    version: str
    extensions: list[str]


class Liveness(TypedDict):
    live: bool


class Readiness(TypedDict):
    name: NotRequired[str]
    ready: bool
