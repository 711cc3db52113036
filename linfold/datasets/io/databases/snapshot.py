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
    partitions: list[Partition[pa.RecordBatch]] = field(default_factory=list)
    rows: list[int] = field(default_factory=list)
    with_nulls: set[str] = field(default_factory=set)
    digest: str = ""


class Snapshot(Source):
    def __init__(self, driver: Driver, table: str | None, query: str | None, where: str | None) -> None:
        if bool(table) == bool(query):
            raise InputError(f"Give either --table or --query, to say what to read from {driver.location}.")
        origin = _table_name(table) if table else f"(\n{str(query).strip().rstrip(';')}\n)"
        self.driver, self.query = driver, f"SELECT * FROM {origin} AS source"
        self.stored = driver.schema(self.query)
        super().__init__(table or "query", self.stored, nbytes=0)  # it has partitions of its own
        self.location = f"{driver.location} ({f'table {table}' if table else 'query'})"
        if where and driver.takes_conditions:
            from linfold.datasets.io.databases.pushdown import pushed_down

            self.query += pushed_down(where, self.stored)
        self._kept: _Kept | None = None

    @property
    def kept(self) -> _Kept:
        """In memory and then on scratch disk, or on the workers of the cluster that is now in use."""
        if self._kept is None or self._kept.cluster is not engine.cluster():
            kept = _Kept(engine.cluster())
            kept.partitions = engine.keep(self._noted(kept))
            self._kept = kept
        return self._kept

    def _noted(self, kept: _Kept) -> Iterator[pa.RecordBatch]:
        content = sha256()
        for batch in map(without_views, filter(len, self.driver.batches(self.query, self.stored))):
            content.update(batch.serialize())
            kept.rows.append(batch.num_rows)
            kept.with_nulls.update(name for at, name in enumerate(batch.schema.names) if batch[at].null_count)
            yield batch
        kept.digest = content.hexdigest()

    @property
    def stamp(self) -> str:
        return self.kept.digest

    def incomplete(self) -> set[str]:
        return self.kept.with_nulls

    def pieces(self, columns: Sequence[str], size: int) -> list[Piece]:
        pieces, before = [], 0
        for partition, rows in zip(self.kept.partitions, self.kept.rows, strict=True):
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
