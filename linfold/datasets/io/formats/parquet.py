"""Parquet, by row group. A huge row group is streamed a page at a time."""

from collections.abc import Iterator, Sequence
from functools import lru_cache, partial
from itertools import groupby, takewhile
from math import ceil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from linfold.core.types import Mask
from linfold.datasets.cells.text import is_text
from linfold.datasets.io.files import File
from linfold.datasets.io.source import (
    BOUNDED_BYTES,
    Batch,
    Bounds,
    FileSource,
    batch_rows,
    batches_of,
    grouped_spans,
    no_columns,
)

BUFFER_BYTES = 1 << 14
"""For each column. Without a buffer, Arrow reads a column's whole row group at once; a larger one is a copy."""
BATCHES_PER_BLOCK = 2
"""Decoding takes several times a batch's size, in every thread."""
FEWEST_ROWS = 2048
"""While they fit in two blocks. A shorter, wide batch costs more for its columns and its summary than for its rows."""

# In nanoseconds, Spark's and Hive's times would wrap around outside the years 1677 to 2262.
_reader = partial(pq.ParquetFile, coerce_int96_timestamp_unit="us")


@lru_cache(maxsize=4)
def _footer(file: File) -> pq.FileMetaData:
    """About a kilobyte for each column of each row group: too much to keep for every file, or to send."""
    with file.open() as raw:
        return pq.read_metadata(raw)


class Parquet(FileSource):
    def __init__(self, file: File) -> None:
        footer = _footer(file)
        schema = _reader(pa.BufferReader(b""), metadata=footer).schema_arrow
        super().__init__(file, schema, 8 * footer.num_rows * len(schema))
        groups = [footer.row_group(group) for group in range(footer.num_row_groups)]
        chunks = (group.column(index) for group in groups for index in range(group.num_columns))
        self.rows = [group.num_rows for group in groups]
        self.with_nulls = {c.path_in_schema for c in chunks if (found := c.statistics) is not None and found.null_count}
        self.skipped: frozenset[int] = frozenset()

    def incomplete(self) -> set[str]:
        return self.with_nulls

    def spans(self, size: int) -> list[tuple[range, float]]:
        runs = ([*run] for skips, run in groupby(range(len(self.rows)), self.skipped.__contains__) if not skips)
        return [
            (range(run[0] + span.start, run[0] + span.stop), nbytes)
            for run in runs
            for span, nbytes in grouped_spans([self.rows[group] * self.row_bytes for group in run], size)
        ]

    def skip(self, groups: Mask) -> None:
        self.skipped = frozenset(np.flatnonzero(groups).tolist())
        self.nbytes -= self.row_bytes * sum(self.rows[group] for group in self.skipped)

    def skipped_before(self, span: range) -> int:
        return sum(self.rows[group] for group in takewhile(self.skipped.__contains__, reversed(range(span.start))))

    def bounds(self, column: str) -> Bounds | None:
        """In each row group, from the footer's statistics."""
        footer = _footer(self.file)
        leaves = [index for index in range(footer.num_columns) if footer.schema.column(index).path == column]
        if len(leaves) != 1 or self.schema.get_field_index(column) < 0:
            return None
        kind = self.schema.field(column).type
        kind = kind.value_type if pa.types.is_dictionary(kind) else kind
        found = [footer.row_group(group).column(leaves[0]).statistics for group in range(len(self.rows))]
        nulls = np.array([s.null_count if s is not None and s.has_null_count else -1 for s in found])
        try:
            ends = [(s.min, s.max) if s is not None and s.has_min_max else (None, None) for s in found]
            low, high = (pa.array([pair[end] for pair in ends], kind) for end in (0, 1))
        except pa.ArrowException, ValueError, TypeError, OverflowError:
            return None
        is_complete = (nulls == 0) & (not pa.types.is_floating(kind))  # the statistics say nothing of NaN
        is_single = np.array([least is not None and least == most for least, most in ends], bool)
        return Bounds(low, high, is_complete, (is_complete & is_single) | (nulls == self.rows))

    def read(self, columns: Sequence[str], span: range) -> Iterator[Batch]:
        rows = sum(self.rows[span.start : span.stop])
        if not columns or not rows:
            yield from map(Batch, batches_of(no_columns(rows)))
            return
        is_bounded = 8 * rows * len(columns) <= BOUNDED_BYTES
        footer = _footer(self.file)
        with self.file.open() as raw:
            reader = _reader(
                raw,
                metadata=footer,
                read_dictionary=self._repetitive(footer, columns, span),
                pre_buffer=is_bounded and not self.file.is_local,  # few requests, where each is slow
                buffer_size=BUFFER_BYTES,
            )
            # A huge row group is one task, which Arrow's own threads then share.
            threads = not is_bounded and self.file.is_local
            fewest = min(FEWEST_ROWS, 2 * batch_rows(len(columns)))
            most = max(batch_rows(BATCHES_PER_BLOCK * len(columns)), fewest)
            for run, length in grouped_spans(self.rows[span.start : span.stop], most):
                groups, batches = span[run.start : run.stop], max(round(length / most), 1)
                step = max(ceil(length / batches), 1)
                if batches > BATCHES_PER_BLOCK:
                    yield from map(Batch, reader.iter_batches(step, groups, columns, threads))
                else:  # a stream would hold a page of every column as well
                    whole = reader.read_row_groups(groups, columns, threads).combine_chunks()
                    yield from map(Batch, whole.to_batches(step))
                    del whole

    def _repetitive(self, footer: pq.FileMetaData, columns: Sequence[str], span: range) -> list[str]:
        """The columns of text that are stored as codes of few values. Left so, they are neither spelled nor hashed."""
        if not (texts := {name for name in columns if is_text(self.schema.field(name).type)}):
            return []
        leaves = {path: at for at in range(footer.num_columns) if (path := footer.schema.column(at).path) in texts}
        groups = [footer.row_group(group) for group in span]
        return [name for name, leaf in leaves.items() if all(_is_coded(group.column(leaf)) for group in groups)]


def _is_coded(chunk: pq.ColumnChunkMetaData) -> bool:
    """Plain text takes four bytes for each cell's length alone. Arrow cannot read the delta encodings as codes."""
    is_small = chunk.total_uncompressed_size < 4 * chunk.num_values
    return is_small and chunk.physical_type == "BYTE_ARRAY" and not any("DELTA" in name for name in chunk.encodings)
