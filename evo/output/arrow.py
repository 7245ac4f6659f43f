"""Conversion of records to Arrow tables, for Parquet and Ray."""

import contextlib
import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from evo._util.requirements import pip_command
from evo._util.tensors import Array
from evo.engine.hosted import HostedEngine
from evo.engine.result import Timing
from evo.errors import ConfigError
from evo.output.records import Record
from evo.tasks.task import Task, as_task

try:
    import pyarrow as pa
except ImportError:
    raise ConfigError(
        f"Parquet and Ray need pyarrow: run `{pip_command('install', 'pyarrow')}`."
    ) from None

Row = dict[str, Any]
ColumnTypes = dict[str, Any]  # None leaves a column's type to Arrow

_SHAPE_AND_DTYPE = pa.struct([("shape", pa.list_(pa.int64())), ("dtype", pa.string())])


def column_types(engine: HostedEngine, task: Task | None = None) -> ColumnTypes:
    """Return the type of each column of an engine's rows. `task` stands in for the engine's own."""
    return {
        "source": pa.string(),
        "frame": pa.int64(),
        "time": pa.float64(),
        "dropped": pa.int64(),
        "device": pa.string(),
        "simulated": pa.bool_(),
        "value": _value_type(engine, task),
        "outputs": pa.struct([(spec.name, _SHAPE_AND_DTYPE) for spec in engine.outputs]),
        "timing": pa.struct([(field.name, pa.float64()) for field in dataclasses.fields(Timing)]),
        "error": pa.string(),
    }


def merged_column_types(
    producers: Iterable[tuple[HostedEngine, Task]], marks_skipped: bool
) -> ColumnTypes:
    """Return column types that hold the rows of several engines, each with its task."""
    tables = [column_types(engine, task) for engine, task in producers]
    merged = tables[0] | ({"skipped": pa.bool_()} if marks_skipped else {})
    for name in "value", "outputs":
        kinds = list(dict.fromkeys(table[name] for table in tables))
        if len(kinds) > 1:
            merged[name] = _unify(kinds)
    return merged


def to_table(
    rows: Sequence[Row], engine: HostedEngine, types: ColumnTypes | None = None
) -> pa.Table:
    """Build a table whose columns keep their types even where every value is null."""
    types = types or column_types(engine)
    try:
        columns = {}
        for name, arrow_type in types.items():
            values = [row[name] for row in rows]
            columns[name] = pa.array(values, arrow_type, from_pandas=name in ("frame", "time"))
        return pa.table(columns)
    except pa.ArrowException as error:
        raise ConfigError(
            f"A table cannot hold this value ({error}); have postprocess return numbers, strings, "
            "lists or dicts, of the same kind for every frame."
        ) from None


def append_column(table: pa.Table, name: str, values: Array) -> pa.Table:
    """Append a user's column. Arrays become nested lists, and a taken name gets a prefix."""
    while name in table.column_names:
        name = f"input_{name}"
    if values.ndim == 1 and values.dtype != object:
        return table.append_column(name, pa.array(values))
    nested = [cell.tolist() if isinstance(cell, np.ndarray) else cell for cell in values]
    try:
        return table.append_column(name, pa.array(nested))
    except pa.ArrowException as error:
        raise ConfigError(f"A table cannot hold the column {name!r} ({error}); drop it.") from None


def to_row(record: Record, engine: HostedEngine) -> Row:
    """Convert a record to a row. Without a postprocess, `value` holds the flattened outputs."""
    postprocess = engine.processors.postprocess
    row = record.fields(as_task(postprocess))
    if postprocess is None and record.result:
        row["value"] = {name: np.ravel(output) for name, output in record.result.outputs.items()}
    for name in "source", "error":  # a file's name need not be valid Unicode
        row[name] = row[name] and row[name].encode(errors="backslashreplace").decode()
    return row


def rows_per_table(engine: HostedEngine) -> int:
    """Return how many rows to buffer: fewer if they hold raw tensors."""
    return 32 if engine.processors.postprocess is None else 2048


def _unify(kinds: Sequence[pa.DataType | None]) -> pa.DataType:
    """Return a type that has the fields of all these, or raise ConfigError."""
    with contextlib.suppress(pa.ArrowException):
        if None not in kinds:
            schemas = [pa.schema([("column", kind)]) for kind in kinds]
            return pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    raise ConfigError(
        "The cameras' tasks give values that one Parquet file cannot hold together; write JSON "
        "Lines, or run one engine's cameras with --engine."
    )


def _value_type(engine: HostedEngine, task: Task | None) -> pa.DataType | None:
    """Return the Arrow type of the `value` column, or None to let Arrow infer it."""
    postprocess = engine.processors.postprocess
    if postprocess is None and all(spec.dtype.kind in "biuf" for spec in engine.outputs):
        return pa.struct(
            [(spec.name, pa.list_(pa.from_numpy_dtype(spec.dtype))) for spec in engine.outputs]
        )
    return (task or as_task(postprocess)).arrow_type()
