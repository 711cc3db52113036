"""Which rows of the data to read, and the opening of only those files and row groups that may hold some."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING

import pyarrow as pa

from linfold.datasets.io.files import File
from linfold.datasets.io.formats.parquet import Parquet
from linfold.datasets.io.source import Bounds, Source
from linfold.wording import counted

if TYPE_CHECKING:  # sqlglot and DuckDB are loaded only for a condition
    from linfold.datasets.io.where.filters import Filter

type KeyBounds = Callable[[Sequence[File], str], Bounds | None]
"""A column's value in each of some files, where it is known without opening them."""


@dataclass(frozen=True)
class Selection:
    where: str | None = None
    table: str | None = None
    query: str | None = None


@dataclass(frozen=True, eq=False)
class Filtered:
    """What a condition has left of a table."""

    condition: str
    filters: dict[Source, Filter] = field(default_factory=dict)
    """For each source with rows in doubt, the clauses that its bounds do not settle."""
    skipped_files: int = 0
    skipped_groups: int = 0

    @property
    def note(self) -> str:
        counts = {"file": self.skipped_files, "row group": self.skipped_groups}
        skipped = " and ".join(counted(count, unit) for unit, count in counts.items() if count)
        return f"Kept the rows where {self.condition}{f', which skips {skipped}' * bool(skipped)}."

    def key(self, source: Source) -> list[object]:
        """All that decides which of its rows are read; nothing if all are, so that a window may slide over it."""
        skipped = sorted(source.skipped) if isinstance(source, Parquet) else []
        return [*([self.filters[source].key] if source in self.filters else []), *skipped]


def folder_bounds(files: Sequence[File], column: str) -> Bounds | None:
    values = [file.keys.get(column) for file in files]
    return None if None in values else Bounds.of(pa.array(values, pa.string()), is_spelled=True)


def candidates(condition: Filter, files: Sequence[File], bounds: KeyBounds) -> dict[File, Filter]:
    """The files whose partitions may match, each with the clauses that remain. One is always left, for its columns."""
    may_match, settled = condition.judge(len(files), partial(bounds, files))
    found = {
        file: condition.without(clauses) for file, may, clauses in zip(files, may_match, settled, strict=True) if may
    }
    return found or dict.fromkeys(files[-1:], condition)


def narrowed(condition: str, remaining: dict[Source, Filter], skipped_files: int) -> tuple[list[Source], Filtered]:
    """The sources that may match, without the row groups that cannot."""
    filters: dict[Source, Filter] = {}
    sources, skipped_groups = [], 0
    for source, clauses in remaining.items():
        if isinstance(source, Parquet) and clauses.clauses:
            may_match, settled = clauses.judge(len(source.rows), source.bounds)
            if not may_match.any():
                continue
            source.skip(~may_match)
            skipped_groups += len(source.skipped)
            clauses = clauses.without(settled[may_match].all(axis=0))
        sources.append(source)
        filters |= {source: clauses} if clauses.clauses else {}
    skipped_files += len(remaining) - len(sources)
    if not sources:
        filters = dict([remaining.popitem()])
    return sources or list(filters), Filtered(condition, filters, skipped_files, skipped_groups)
