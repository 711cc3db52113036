"""A table's profile, as a summary: counts of rows, labels and levels."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import astuple, dataclass, field, replace
from functools import reduce
from operator import add

import numpy as np

from linfold.core.design.frame import Coded
from linfold.core.design.terms import MISSING_LEVEL
from linfold.core.storage.records import Record
from linfold.core.summaries.distinct import Distinct
from linfold.core.summaries.histogram import Histogram
from linfold.core.summaries.level_counts import LevelCounts
from linfold.core.types import Floats, Ints, Label
from linfold.datasets.cells.identifiers import MOST_LEVELS
from linfold.datasets.schema.parser import ParsedRows
from linfold.errors import InputError

MOST_CLASSES = 1_000
Counts = Counter[Label] | None
"""The rows of each label; None where there are more labels than `MOST_CLASSES`."""


class LevelLimitError(InputError):
    column: str


@dataclass(frozen=True)
class PartitionCounts:
    """The rows of one partition."""

    scanned: int = 0
    kept: int = 0
    counted: int = 0
    """Those that are kept or dropped: all but blank ones."""
    labels: tuple[Counts, ...] = ()

    def __add__(self, other: PartitionCounts) -> PartitionCounts:
        labels = tuple(map(_add_labels, self.labels, other.labels)) or self.labels or other.labels
        return PartitionCounts(
            self.scanned + other.scanned, self.kept + other.kept, self.counted + other.counted, labels
        )


@dataclass(frozen=True)
class Profile:
    partition_counts: tuple[PartitionCounts, ...] = ()
    unlabelled: int = 0
    incomplete: int = 0
    levels: LevelCounts = field(default_factory=LevelCounts)
    with_missing: frozenset[str] = frozenset()
    sparse: tuple[int, int] = (1, 0)
    """The lowest and highest sparse index; the lowest is 0 or 1."""
    timeline: Histogram = field(default_factory=Histogram)
    nbytes: int = 0
    sparse_indices: Ints | None = field(default_factory=lambda: np.empty(0, np.int32))
    """Those in use; None where they are not known."""
    distinct: dict[str, Distinct] = field(default_factory=dict)
    markers: frozenset[tuple[str, str]] = frozenset()
    """Each column of levels with each spelling of a missing value in it."""
    headers: int = 0

    def __add__(self, other: Profile) -> Profile:
        levels = self.levels + other.levels
        if crowded := [name for name in levels if levels.exceeds(name, MOST_LEVELS)]:
            error = LevelLimitError(
                f"Column {crowded[0]!r} has over {MOST_LEVELS:,} levels, the limit. Pool them with --max-levels or "
                "--min-level-count, or use --hash or --drop."
            )
            error.column = crowded[0]
            raise error
        ours, theirs, none = self.sparse_indices, other.sparse_indices, Distinct()
        return Profile(
            self.partition_counts + other.partition_counts,
            self.unlabelled + other.unlabelled,
            self.incomplete + other.incomplete,
            levels,
            self.with_missing | other.with_missing,
            (min(self.sparse[0], other.sparse[0]), max(self.sparse[1], other.sparse[1])),
            self.timeline + other.timeline,
            self.nbytes + other.nbytes,
            None if ours is None or theirs is None else np.union1d(ours, theirs),
            {n: self.distinct.get(n, none) + other.distinct.get(n, none) for n in {**self.distinct, **other.distinct}},
            self.markers | other.markers,
            self.headers + other.headers,
        )

    @property
    def total(self) -> PartitionCounts:
        return reduce(add, self.partition_counts, PartitionCounts())

    def pack(self) -> Record:
        partition_counts = [
            (e.scanned, e.kept, e.counted, [c and list(c.items()) for c in e.labels]) for e in self.partition_counts
        ]
        names = ("unlabelled", "incomplete", "sparse", "nbytes", "sparse_indices", "headers")
        plain = {name: getattr(self, name) for name in names} | {
            "markers": sorted(self.markers),
            "levels": dict(self.levels),
        }
        plain |= {f"hashes {index}": sketch.hashes for index, sketch in enumerate(self.distinct.values())}
        plain["distinct"] = [(name, sketch.rows) for name, sketch in self.distinct.items()]
        timeline = dict(zip(("times", "rows", "step"), astuple(self.timeline), strict=False))
        return {**plain, **timeline, "extents": partition_counts, "holes": sorted(self.with_missing)}

    @staticmethod
    def unpack(record: Record) -> Profile:
        partition_counts = (
            PartitionCounts(
                scanned, kept, counted, tuple(None if pairs is None else Counter(dict(pairs)) for pairs in labels)
            )
            for scanned, kept, counted, labels in record["extents"]
        )
        return Profile(
            tuple(partition_counts),
            record["unlabelled"],
            record["incomplete"],
            LevelCounts.of_stored(record["levels"]),
            frozenset(record["holes"]),
            tuple(record["sparse"]),
            Histogram(record["times"], record["rows"], record["step"]),
            record["nbytes"],
            record["sparse_indices"],
            {n: Distinct(record[f"hashes {i}"], rows) for i, (n, rows) in enumerate(record["distinct"])},
            frozenset(map(tuple, record["markers"])),
            record["headers"],
        )


def profile_partition(batches: Iterable[ParsedRows]) -> Iterator[Profile]:
    profile = reduce(add, map(_profile, batches), Profile())
    yield replace(profile, partition_counts=(profile.total,))


def _profile(values: ParsedRows) -> Profile:
    indices = np.empty(0, np.int32) if values.sparse is None else np.unique(values.sparse.indices)
    counted = len(values) + values.unlabelled + values.incomplete
    return Profile(
        (PartitionCounts(values.scanned, len(values), counted, tuple(map(_count_labels, values.targets))),),
        values.unlabelled,
        values.incomplete,
        count_levels(values),
        values.with_missing,
        (int(indices.min(initial=1)), int(indices.max(initial=0))),
        Histogram() if values.time is None else Histogram.of(values.time),
        values.nbytes,
        indices,
        values.distinct,
        values.markers,
        values.headers,
    )


def count_levels(values: ParsedRows) -> LevelCounts:
    return LevelCounts.of({name: c for name, c in values.levels.items() if name not in values.uncounted}, MISSING_LEVEL)


def _count_labels(cells: Coded | Floats) -> Counts:
    if isinstance(cells, Coded):
        return _capped(Counter(dict(cells.counts(MISSING_LEVEL).items())))
    if len(np.unique(cells[: 2 * MOST_CLASSES])) > MOST_CLASSES:
        return None
    labels, counts = np.unique(cells, return_counts=True)
    return _capped(Counter(dict(zip(labels.tolist(), counts.tolist(), strict=True))))


def _add_labels(a: Counts, b: Counts) -> Counts:
    return None if a is None or b is None else _capped(a + b)


def _capped(counts: Counter[Label]) -> Counts:
    return counts if len(counts) <= MOST_CLASSES else None
