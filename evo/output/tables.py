"""Records as Arrow tables, whose columns keep their types even where every value is null."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from evo._util.tensors import Array
from evo.engine.engine import Engine, engine_core
from evo.engine.result import Timing
from evo.errors import ConfigError
from evo.output.records import Record
from evo.tasks.classify import Classify
from evo.tasks.detect import Detect

try:
    import pyarrow as pa
except ImportError:
    raise ConfigError("Parquet and Ray need pyarrow: install Evo's `ray` extra.") from None

Row = dict[str, Any]

_CLASS, _LABEL, _SCORE = ("class_id", pa.int64()), ("label", pa.string()), ("score", pa.float64())
_OUTLINE = pa.struct([("shape", pa.list_(pa.int64())), ("dtype", pa.string())])


def table_of(rows: Sequence[Row], engine: Engine) -> pa.Table:
    types = {
        "source": pa.string(),
        "frame": pa.int64(),
        "time": pa.float64(),
        "dropped": pa.int64(),
        "device": pa.string(),
        "simulated": pa.bool_(),
        "value": _value_type(engine),
        "outputs": pa.struct([(spec.name, _OUTLINE) for spec in engine.outputs]),
        "timing": pa.struct([(field.name, pa.float64()) for field in dataclasses.fields(Timing)]),
        "error": pa.string(),
    }
    try:
        return pa.table(
            {
                name: pa.array([x[name] for x in rows], kind, from_pandas=name in ("frame", "time"))
                for name, kind in types.items()
            }
        )
    except pa.ArrowException as error:
        raise ConfigError(
            f"A table cannot hold this value ({error}); have postprocess return numbers, strings, "
            "lists or dicts, of the same kind for every frame."
        ) from None


def with_column(table: pa.Table, name: str, values: Array) -> pa.Table:
    """Add one of the user's own. Arrays become nested lists, and a name that is taken a prefix."""
    while name in table.column_names:
        name = f"input_{name}"
    if values.ndim == 1 and values.dtype != object:
        return table.append_column(name, pa.array(values))
    nested = [each.tolist() if isinstance(each, np.ndarray) else each for each in values]
    try:
        return table.append_column(name, pa.array(nested))
    except pa.ArrowException as error:
        raise ConfigError(f"A table cannot hold the column {name!r} ({error}); drop it.") from None


def row_of(record: Record, engine: Engine) -> Row:
    """Without a postprocess, `value` has each output's elements, flattened."""
    row = record.fields()
    if engine_core(engine).processors.postprocess is None and record.result:
        row["value"] = {name: np.ravel(each) for name, each in record.result.outputs.items()}
    for name in "source", "error":  # a file's name need not be valid Unicode
        row[name] = row[name] and row[name].encode(errors="backslashreplace").decode()
    return row


def rows_to_a_table(engine: Engine) -> int:
    """Few enough that a long video is never held whole, even as raw tensors."""
    return 32 if engine_core(engine).processors.postprocess is None else 2048


def _value_type(engine: Engine) -> pa.DataType | None:
    task = engine_core(engine).processors.postprocess
    if isinstance(task, Classify):
        return pa.list_(pa.struct([_CLASS, _LABEL, _SCORE]))
    if isinstance(task, Detect):
        return pa.list_(pa.struct([("box", pa.list_(pa.float64())), _SCORE, _CLASS, _LABEL]))
    if task is None and all(spec.dtype.kind in "biuf" for spec in engine.outputs):
        return pa.struct([(x.name, pa.list_(pa.from_numpy_dtype(x.dtype))) for x in engine.outputs])
    return None  # Arrow infers it
