"""Parquet, by row group. A huge row group is streamed a page at a time."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import pyarrow as pa
import pyarrow.parquet as pq

from linfold.datasets.files import File
from linfold.datasets.source import BOUNDED_BYTES, Batch, FileSource, batch_rows, batches_of, grouped_spans, no_columns

BUFFER_BYTES = 1 << 16
"""For each column. Without a buffer, Arrow reads a column's whole row group at once."""


class Parquet(FileSource):
    def __init__(self, file: File) -> None:
        with file.open() as raw:
            reader = pq.ParquetFile(raw)
        index = (reader.schema_arrow.pandas_metadata or {}).get("index_columns", ())
        unnamed = [name for name in index if isinstance(name, str) and name.startswith("__index_level_")]
        schema = pa.schema(field for field in reader.schema_arrow if field.name not in unnamed)
        super().__init__(file, schema, 8 * reader.metadata.num_rows * len(schema))
        self.metadata = reader.metadata
        self.rows = [self.metadata.row_group(group).num_rows for group in range(reader.num_row_groups)]

    def __getstate__(self) -> dict[str, object]:
        return {**self.__dict__, "metadata": None}  # it can be megabytes, so workers read their own

    def incomplete(self) -> set[str]:
        groups = map(self.metadata.row_group, range(len(self.rows)))
        chunks = (group.column(index) for group in groups for index in range(group.num_columns))
        return {c.path_in_schema for c in chunks if c.is_stats_set and c.statistics.null_count}

    def spans(self, size: int) -> list[tuple[range, bool]]:
        return grouped_spans([8 * rows * len(self.schema) for rows in self.rows], size)

    def read(self, columns: Sequence[str], span: range) -> Iterator[Batch]:
        rows = sum(self.rows[span.start : span.stop])
        if not columns or not rows:
            yield from map(Batch, batches_of(no_columns(rows)))
            return
        is_bounded = 8 * rows * len(columns) <= BOUNDED_BYTES
        with self.file.open() as raw:
            reader = pq.ParquetFile(
                raw,
                metadata=self.metadata,
                pre_buffer=is_bounded and not self.file.is_local,  # few requests, where each is slow
                buffer_size=BUFFER_BYTES,
            )
            # A huge row group is one task, which Arrow's own threads then share.
            threads = not is_bounded and self.file.is_local
            for batch in reader.iter_batches(batch_rows(len(columns)), span, columns, use_threads=threads):
                yield Batch(batch)
