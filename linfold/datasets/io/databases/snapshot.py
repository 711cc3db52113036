"""The rows of a table or query as one statement saw them, kept for every pass of a run."""

import csv
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import partial
from hashlib import sha256
from typing import Any

import pyarrow as pa

from linfold.core import engine
from linfold.core.engine import Partition
from linfold.datasets.io.databases.drivers import Driver, driver_for, quoted
from linfold.datasets.io.source import Batch, Piece, Source, batches_of, without_views
from linfold.errors import InputError

_opened = ContextVar[dict[object, "Snapshot"] | None]("snapshots", default=None)
_HASH = pa.field("linfold: hash of the row", pa.int64())


@contextmanager
def one_snapshot() -> Iterator[None]:
    """Within the block, opening the same rows again gives the same snapshot, so that two models meet the same rows."""
    opened = _opened.get()
    with _opened.set({} if opened is None else opened):
        yield


def open_database(url: str, table: str | None, query: str | None, where: str | None) -> Snapshot:
    opened = _opened.get()
    opened = {} if opened is None else opened
    if (key := (url, table, query, where)) not in opened:
        opened[key] = Snapshot(driver_for(url), table, query, where)
    return opened[key]


@dataclass
class _Kept:
    cluster: Any
    columns: frozenset[str]
    partitions: list[Partition[pa.RecordBatch]] = field(default_factory=list)
    rows: list[int] = field(default_factory=list)
    with_nulls: set[str] = field(default_factory=set)
    digest: str | None = None


class Snapshot(Source):
    def __init__(self, driver: Driver, table: str | None, query: str | None, where: str | None) -> None:
        if bool(table) == bool(query):
            raise InputError(f"Give either --table or --query, to say what to read from {driver.location}.")
        origin = _table_name(table) if table else f"(\n{str(query).strip().rstrip(';')}\n)"
        self.driver, self.query = driver, f"SELECT * FROM {origin} AS source"
        self.stored = driver.schema(self.query)
        super().__init__(table or "query", self.stored, nbytes=0)  # it has partitions of its own
        origin = f"table {table}" if table else "query"
        if where and driver.takes_conditions:
            from linfold.datasets.io.databases.pushdown import pushed_down

            self.query += (clause := pushed_down(where, self.stored))
            origin += ", as filtered" * bool(clause)  # messages can count only the rows that were sent
        self.location = f"{driver.location} ({origin})"
        self._expected: frozenset[str] | None = None
        self._needs_stamp = False
        self._kept: _Kept | None = None

    def expect(self, columns: Iterable[str], needs_stamp: bool) -> None:
        self._expected = frozenset(columns).intersection(self.schema.names).union(self._expected or ())
        self._needs_stamp |= needs_stamp

    @property
    def kept(self) -> _Kept:
        """In memory and then on scratch disk, or on the workers of the cluster that is now in use."""
        if self._expected is None:
            self.expect(self.schema.names, needs_stamp=True)
        # Rows without any column could not be counted.
        kept, columns = self._kept, self._expected or frozenset(self.schema.names[:1])
        is_enough = kept and columns <= kept.columns and (kept.digest or not self._needs_stamp)
        if not (kept and is_enough and kept.cluster is engine.cluster()):
            kept = _Kept(engine.cluster(), columns)
            kept.partitions = engine.keep(self._fetched(kept))
            self._kept = kept
        return kept

    def _fetched(self, kept: _Kept) -> Iterator[pa.RecordBatch]:
        """The digest is of every column, so that runs with different features can tell that they met the same rows."""
        query, content = self.query, sha256(str(self.schema.names).encode())
        fields = [field for field in self.stored if field.name in kept.columns]
        names, row_hash = [field.name for field in fields], self._needs_stamp and self.driver.row_hash
        if row_hash:
            query = f"SELECT *, {row_hash} AS {quoted(_HASH.name)} FROM ({query}) AS hashed"
        sent = [*fields, _HASH] if row_hash else self.stored if self._needs_stamp else fields
        for batch in filter(len, self.driver.batches(query, pa.schema(sent))):
            if self._needs_stamp:
                content.update(batch[_HASH.name].to_numpy() if row_hash else batch.serialize())
            batch = without_views(batch.select(names))
            kept.rows.append(batch.num_rows)
            kept.with_nulls.update(name for name in names if batch[name].null_count)
            yield batch
        kept.digest = content.hexdigest() if self._needs_stamp else None

    @property
    def stamp(self) -> str:
        self._needs_stamp = True
        return str(self.kept.digest)

    def incomplete(self) -> set[str]:
        return self.kept.with_nulls

    def pieces(self, columns: Sequence[str], size: int) -> list[Piece]:
        if self._expected is not None:
            self.expect(columns, needs_stamp=False)
        pieces, before, kept = [], 0, self.kept
        self.row_bytes = 8 * len(kept.columns)
        for partition, rows in zip(kept.partitions, kept.rows, strict=True):
            batches = partition.then(partial(_batches, list(columns), self.location, before))
            pieces.append(Piece(self, batches, rows * self.row_bytes))
            before += rows
        return pieces


def _batches(columns: list[str], location: str, start: int, stored: Iterable[pa.RecordBatch]) -> Iterator[Batch]:
    for batch in (Batch(part) for rows in stored for part in batches_of(rows.select(columns))):
        yield replace(batch, location=location, start=start)
        start += len(batch)


def _table_name(name: str) -> str:
    """Dots set a schema apart, unless they are within double quotes."""
    return ".".join(map(quoted, next(csv.reader([name.replace("\n", " ")], delimiter="."))))
