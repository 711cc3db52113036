"""What every format offers: named columns, read span by span in batches."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar

import numpy as np
import pyarrow as pa
from scipy.sparse import csr_array

from linfold.core import engine
from linfold.core.block import BLOCK_BYTES
from linfold.core.data.rows import PARTITIONS_PER_THREAD, SMALLEST_PARTITION_BYTES
from linfold.core.engine import Partition
from linfold.core.types import Array, Ints, Mask
from linfold.datasets.cells.notation import Notation
from linfold.datasets.io.files import File

PARTITION_BYTES = 4 * BLOCK_BYTES
BOUNDED_BYTES = 2 * PARTITION_BYTES
LIGHT_SHARE = 1 / 4
MOST_BATCH_ROWS = 1 << 17
"""Labels, parts and record numbers would outweigh the columns of a longer, narrow batch."""


@dataclass(frozen=True, eq=False)
class Batch:
    """Some rows as their source holds them; those of a text file are still text."""

    columns: pa.RecordBatch
    matrix: Array | None = None
    """The columns x0, x1, ... of an array, which Arrow would have to transpose."""
    sparse: csr_array | None = None
    notation: Notation | None = None
    """That of a delimited file."""
    has_blank_rows: bool = False
    """It may hold rows of delimiters alone, as spreadsheets save them."""
    headers: int = 0
    """How many repeats of the header were skipped in it."""
    keys: frozenset[str] = frozenset()
    """The columns that stand for folders."""
    location: str = ""
    start: int = 0
    """How many rows of its partition come before this batch."""
    rows_before: Callable[[], int] = int
    """Counts the file's rows before its partition. It may read them, so only messages call it."""
    positions: Ints | None = None
    """Of its rows among those that were read, where a condition has left some out."""
    left_out: int = 0
    """How many that is."""
    skipped: int = 0
    """How many rows just before it were never read, since a condition rules them out."""

    def __len__(self) -> int:
        return int(self.columns.num_rows)

    def __getitem__(self, name: str) -> pa.Array:
        if self.matrix is None or self.columns.schema.get_field_index(name) >= 0:
            return self.columns.column(name)
        return pa.array(self.matrix[:, int(name[1:])])

    @property
    def rows(self) -> Ints:
        """Of each of its rows, counted from `start`."""
        return np.arange(len(self)) if self.positions is None else self.positions

    def place(self, row: int) -> str:
        return f"{self.location}, row {self.rows_before() + self.start + int(self.rows[row]) + 1}"

    def take(self, rows: Ints) -> Batch:
        columns = self.columns.take(rows) if self.columns.num_columns else no_columns(len(rows))
        matrix, sparse = (None if values is None else values[rows] for values in (self.matrix, self.sparse))
        return replace(
            self, columns=columns, matrix=matrix, sparse=sparse, positions=rows, left_out=len(self) - len(rows)
        )


@dataclass(frozen=True)
class Bounds:
    """What is known of a column, without reading it, in each of some files or row groups."""

    low: pa.Array
    high: pa.Array
    """Both are null where they are unknown."""
    is_complete: Mask
    """No value is missing."""
    is_constant: Mask
    """Every value is `low`, which may then be null."""
    is_spelled: bool = False
    """They are text that may stand for any type, as folders' names are."""

    @staticmethod
    def of(values: pa.Array, is_spelled: bool = False) -> Bounds:
        return Bounds(values, values, np.ones(len(values), bool), np.ones(len(values), bool), is_spelled)

    @staticmethod
    def unknown(count: int) -> Bounds:
        return Bounds(pa.nulls(count), pa.nulls(count), np.zeros(count, bool), np.zeros(count, bool))


@dataclass(frozen=True, eq=False)
class Piece:
    """One partition of a source."""

    source: Source
    batches: Partition[Batch]
    nbytes: float
    """Its share of the source's; infinite where that says nothing of the rows, as for a compressed file."""

    @property
    def is_bounded(self) -> bool:
        """It holds a few blocks at most. Others must be streamed."""
        return self.nbytes <= BOUNDED_BYTES

    def read_here(self) -> Iterable[Batch]:
        """In the calling thread, a batch at a time."""
        return self.batches.read(*(value.compute() for value in self.batches.inputs))


class Source(ABC):
    """One file or frame."""

    is_costly: ClassVar[bool] = False
    """Reading means parsing or computing, so a run reads it once and keeps the result."""
    is_text: ClassVar[bool] = False
    """Its cells are spelled out, so numbers and missing values may look like any other text."""
    is_sparse: ClassVar[bool] = False

    def __init__(self, name: str, schema: pa.Schema, nbytes: int) -> None:
        self.name = self.location = name
        self.schema, self.nbytes = plain_schema(schema), nbytes
        self.has_views = self.schema != schema
        self.row_bytes = 8 * max(len(schema), 1)
        """About how many of `nbytes` a row takes."""
        self.keys: dict[str, str] = {}
        """Columns that its folders' names stand for."""
        self.label: tuple[str, ...] = ()
        """The target, in formats that set it apart."""
        self.notes: list[str] = []
        self.index = stored_index(schema)
        self.notation: Notation | None = None
        self.delimiter: str | None = None
        self.legacy_encoding: str | None = None

    @abstractmethod
    def pieces(self, columns: Sequence[str], size: int) -> list[Piece]:
        """Pieces of about `size` of its `nbytes`, where it can be cut."""

    def expect(self, columns: Iterable[str], needs_stamp: bool) -> None:  # noqa: B027
        """Names all that will be read, for a source that must fetch it in one go."""

    @property
    def stamp(self) -> str:
        """Tells versions apart, for a source that has no file."""
        return ""

    def incomplete(self) -> set[str]:
        """The columns that are known, without reading them, to have missing values."""
        return set()


class FileSource(Source):
    """A span is a range of whatever the file can be cut at: bytes, row groups or rows."""

    def __init__(self, file: File, schema: pa.Schema, nbytes: int) -> None:
        super().__init__(file.name, schema, nbytes)
        self.file, self.location, self.keys = file, file.location, file.keys

    @abstractmethod
    def spans(self, size: int) -> list[tuple[range, float]]:
        """The spans, and the bytes of each."""

    @abstractmethod
    def read(self, columns: Sequence[str], span: range) -> Iterable[Batch]: ...

    def pieces(self, columns: Sequence[str], size: int) -> list[Piece]:
        is_light = not self.is_costly and len(columns) < LIGHT_SHARE * len(self.schema)
        return [
            Piece(self, Partition(partial(self._batches, columns, span), is_light=is_light), nbytes)
            for span, nbytes in self.spans(size)
        ]

    def _batches(self, columns: Sequence[str], span: range) -> Iterator[Batch]:
        start, rows_before = 0, partial(self._count, range(span.start))
        stored = [name for name in columns if name not in self.keys or name in self.schema.names]
        keys = {name: self.keys[name] for name in self.keys.keys() & set(columns).difference(stored)}
        for batch in self.read(stored, span):
            table = without_views(batch.columns) if self.has_views else batch.columns
            for name, value in keys.items():
                table = table.append_column(name, pa.repeat(value, len(batch)))
            batch = replace(
                batch, columns=table, keys=frozenset(keys), skipped=0 if start else self.skipped_before(span)
            )
            yield replace(batch, location=self.location, start=start, rows_before=rows_before)
            start += len(batch)

    def skipped_before(self, span: range) -> int:
        """The rows between this span and the one before it."""
        return 0

    def _count(self, span: range) -> int:
        return sum(map(len, self.read([], span))) if span else 0


def stored_index(schema: pa.Schema) -> frozenset[str]:
    """The columns that pandas or Dask wrote for a frame's index."""
    return frozenset(name for name in (schema.pandas_metadata or {}).get("index_columns", ()) if isinstance(name, str))


def plain_schema(schema: pa.Schema) -> pa.Schema:
    """Few of Arrow's functions take the string views that Polars writes."""
    return pa.schema((field.with_type(_plain_type(field.type)) for field in schema), schema.metadata)


def _plain_type(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_dictionary(kind):
        return pa.dictionary(kind.index_type, _plain_type(kind.value_type), kind.ordered)
    return pa.large_string() if pa.types.is_string_view(kind) else kind


def without_views[T: (pa.Table, pa.RecordBatch)](rows: T) -> T:
    plain = plain_schema(rows.schema)
    return rows if plain == rows.schema else rows.cast(plain)


def partition_bytes(total: int) -> int:
    """Small enough to share `total` bytes among the threads, and to stay bounded when it is large."""
    share = total // (PARTITIONS_PER_THREAD * engine.parallelism())
    return min(max(share, SMALLEST_PARTITION_BYTES), PARTITION_BYTES)


def batch_rows(columns: int) -> int:
    return min(max(BLOCK_BYTES // (8 * max(columns, 1)), 1), MOST_BATCH_ROWS)


def even_spans(length: int, step: int, unit_bytes: int = 1) -> list[tuple[range, float]]:
    units, step = range(length), max(step, 1)
    spans = (units[at : at + step] for at in units[::step])
    return [(span, len(span) * unit_bytes) for span in spans]


def grouped_spans(sizes: Sequence[int], size: int) -> list[tuple[range, float]]:
    """Runs of consecutive units, such as row groups, of about `size` bytes."""
    spans: list[tuple[range, float]] = []
    start = held = 0
    for index, unit in enumerate(sizes):
        held += unit
        if index + 1 == len(sizes) or held + sizes[index + 1] > size:
            spans.append((range(start, index + 1), held))
            start, held = index + 1, 0
    return spans


def batches_of(table: pa.Table | pa.RecordBatch) -> Iterator[pa.RecordBatch]:
    """Views of block size. Chunks far smaller than that are joined, since each batch has a fixed cost."""
    step = batch_rows(table.num_columns)
    for start in range(0, table.num_rows, step):
        rows = min(step, table.num_rows - start)
        if not table.num_columns:
            yield no_columns(rows)
        elif isinstance(table, pa.RecordBatch):
            yield table.slice(start, rows)
        else:
            yield from table.slice(start, rows).combine_chunks().to_batches()


def no_columns(rows: int) -> pa.RecordBatch:
    return pa.record_batch([pa.nulls(rows)], ["rows"]).select([])


def matrix_names(columns: int) -> list[str]:
    return [f"x{index}" for index in range(columns)]
