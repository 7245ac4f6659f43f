"""Output of records as a Parquet file."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from evo._util.atomic import check_writable, replacing
from evo.engine.hosted import HostedEngine
from evo.errors import ConfigError
from evo.output.arrow import ColumnTypes, Row, rows_per_table, to_row, to_table
from evo.output.records import Record
from evo.output.writer import Writer


@contextlib.contextmanager
def open_parquet_file(path: Path) -> Iterator[Callable[[Any], None]]:
    """Yield a function that appends an Arrow table to the file. The first table sets the schema."""
    from pyarrow.parquet import ParquetWriter

    check_writable(path)
    with replacing(path, even_if_interrupted=True) as partial, contextlib.ExitStack() as stack:
        writer: ParquetWriter | None = None

        def write(table: Any) -> None:
            nonlocal writer
            if writer is None:
                file = stack.enter_context(partial.open("wb"))  # Arrow opens only UTF-8 paths
                writer = stack.enter_context(ParquetWriter(file, table.schema))
            if table.schema != writer.schema:  # a task without `arrow_type` leaves it to Arrow
                table = _cast(table, writer.schema)
            writer.write_table(table)

        yield write


def _cast(table: Any, schema: Any) -> Any:
    """Convert a table to the file's schema, or raise ConfigError if that would lose data."""
    import pyarrow as pa

    with contextlib.suppress(pa.ArrowException):
        if pa.unify_schemas([schema, table.schema], promote_options="permissive") == schema:
            return table.cast(schema)
    raise ConfigError(
        f"The values changed type from {schema.field('value').type} to "
        f"{table.schema.field('value').type}, which one Parquet file cannot hold; "
        "define arrow_type() on the task, or write JSON Lines."
    )


class ParquetRecordWriter(Writer):
    """Buffers records, and passes them to `write` as Arrow tables."""

    def __init__(
        self, write: Callable[[Any], None], engine: HostedEngine, types: ColumnTypes | None = None
    ) -> None:
        self._write, self._engine, self._types = write, engine, types
        self._rows: list[Row] = []

    def write(self, record: Record) -> None:
        self._rows.append(to_row(record, self._engine))
        if len(self._rows) == rows_per_table(self._engine):
            self.flush()

    def flush(self) -> None:
        """Write the buffered rows. Call it after the last record too."""
        rows, self._rows = self._rows, []
        self._write(to_table(rows, self._engine, self._types))
