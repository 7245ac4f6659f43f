"""`evo run`'s records as a Parquet file."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from evo._util.atomic import check_writable, replacing
from evo.engine.engine import Engine
from evo.output.records import Record
from evo.output.tables import Row, row_of, rows_to_a_table, table_of


@contextlib.contextmanager
def parquet_file(path: Path) -> Iterator[Callable[[Any], None]]:
    """Gives a function that writes an Arrow table. The first sets the schema."""
    from pyarrow.parquet import ParquetWriter

    check_writable(path)
    with replacing(path, even_if_interrupted=True) as partial, contextlib.ExitStack() as stack:
        writers: list[ParquetWriter] = []

        def write(table: Any) -> None:
            if not writers:
                writers.append(stack.enter_context(ParquetWriter(partial, table.schema)))
            writers[0].write_table(table)

        yield write


class RecordBatches:
    def __init__(self, write: Callable[[Any], None], engine: Engine) -> None:
        self._write, self._engine = write, engine
        self._rows: list[Row] = []

    def write(self, record: Record) -> None:
        self._rows.append(row_of(record, self._engine))
        if len(self._rows) == rows_to_a_table(self._engine):
            self.close()

    def close(self) -> None:
        rows, self._rows = self._rows, []
        self._write(table_of(rows, self._engine))
