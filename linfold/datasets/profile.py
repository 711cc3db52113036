"""The pass that counts labels and levels. For text it is also the one parse."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import astuple, dataclass, field, replace
from functools import reduce
from operator import add
from typing import TypeVar

import numpy as np
import pyarrow as pa

from linfold.core import engine
from linfold.core.engine import Partition
from linfold.core.journal import digest
from linfold.core.model.encoder import MISSING_LEVEL, Encoder, NumberColumn, TargetColumn
from linfold.core.records import Record
from linfold.core.types import Floats, Label
from linfold.datasets.cells import ANY_NUMBER, Coded, matches
from linfold.datasets.ledger import Ledger, Step
from linfold.datasets.roles import Roles, draft
from linfold.datasets.source import Source
from linfold.datasets.table import Table
from linfold.datasets.timeline import Timeline
from linfold.datasets.values import CellError, Extractor, HiddenMissing, Values
from linfold.errors import InputError

T = TypeVar("T")

MOST_CLASSES = 1_000
MOST_LEVELS = 1_000_000
FEW_LEVELS = 20

Counts = Counter[Label] | None
"""The rows of each label; None where there are more labels than `MOST_CLASSES`."""


@dataclass(frozen=True)
class Extent:
    """The rows of one partition."""

    scanned: int = 0
    kept: int = 0
    counted: int = 0
    """Those that are kept or dropped: all but blank ones."""
    labels: tuple[Counts, ...] = ()

    def __add__(self, other: Extent) -> Extent:
        labels = tuple(map(_add_labels, self.labels, other.labels)) or self.labels or other.labels
        return Extent(self.scanned + other.scanned, self.kept + other.kept, self.counted + other.counted, labels)


@dataclass(frozen=True)
class Tally:
    extents: tuple[Extent, ...] = ()
    unlabelled: int = 0
    incomplete: int = 0
    levels: dict[str, Counter[str]] = field(default_factory=dict)
    holes: frozenset[str] = frozenset()
    sparse: tuple[int, int] = (1, 0)
    """The lowest and highest sparse index; the lowest is 0 or 1."""
    timeline: Timeline = field(default_factory=Timeline)
    nbytes: int = 0

    def __add__(self, other: Tally) -> Tally:
        levels = add_levels(self.levels, other.levels)
        if crowded := [name for name, counts in levels.items() if len(counts) > MOST_LEVELS]:
            raise InputError(f"Column {crowded[0]!r} has over {MOST_LEVELS:,} levels, the limit. Use --drop.")
        return Tally(
            self.extents + other.extents,
            self.unlabelled + other.unlabelled,
            self.incomplete + other.incomplete,
            levels,
            self.holes | other.holes,
            (min(self.sparse[0], other.sparse[0]), max(self.sparse[1], other.sparse[1])),
            self.timeline + other.timeline,
            self.nbytes + other.nbytes,
        )

    @property
    def total(self) -> Extent:
        return reduce(add, self.extents, Extent())

    def pack(self) -> Record:
        extents = [(e.scanned, e.kept, e.counted, [c and list(c.items()) for c in e.labels]) for e in self.extents]
        plain = {name: getattr(self, name) for name in ("unlabelled", "incomplete", "levels", "sparse", "nbytes")}
        timeline = dict(zip(("times", "rows", "step"), astuple(self.timeline), strict=True))
        return {**plain, **timeline, "extents": extents, "holes": sorted(self.holes)}

    @staticmethod
    def unpack(record: Record) -> Tally:
        extents = (
            Extent(scanned, kept, counted, tuple(None if pairs is None else Counter(dict(pairs)) for pairs in labels))
            for scanned, kept, counted, labels in record["extents"]
        )
        return Tally(
            tuple(extents),
            record["unlabelled"],
            record["incomplete"],
            {name: Counter(counts) for name, counts in record["levels"].items()},
            frozenset(record["holes"]),
            tuple(record["sparse"]),
            Timeline(record["times"], record["rows"], record["step"]),
            record["nbytes"],
        )


@dataclass(frozen=True, eq=False)
class Survey:
    """A table's values, ready to read again, and their tally."""

    table: Table
    extractor: Extractor
    tally: Tally
    sources: tuple[Source, ...]
    """Of each partition."""
    kept: tuple[Partition[Values], ...] | None
    ledger: Ledger

    def values(self, numbers: frozenset[str] | None = None) -> tuple[Extractor, Sequence[Partition[Values]]]:
        """Partitions with at least these `numbers` (by default all), and the extractor that reads them."""
        if self.kept is not None:
            return self.extractor, self.kept
        extractor = self.extractor if numbers is None else self.extractor.only(numbers)
        return extractor, [piece.batches.map(extractor) for piece in self.table.scan(extractor.columns)]


@dataclass(frozen=True, eq=False)
class Profile:
    survey: Survey
    roles: Roles
    targets: tuple[TargetColumn, ...]
    """Each with its distinct values as labels, or none if there are more than `MOST_CLASSES`."""
    notes: tuple[str, ...]


def retrying(work: Callable[[bool], T]) -> T:
    """`work(thorough=False)`, and again with a thorough profile if it meets a NaN that no metadata showed."""
    try:
        return work(False)
    except HiddenMissing:
        return work(True)


def profile(table: Table, roles: Roles, thorough: bool = False, ledger: Ledger | None = None) -> Profile:
    """One pass. Of typed sources it skips, unless `thorough`, the numeric columns with no known nulls."""
    roles = replace(roles, target=roles.target or [name for name in table.target if name not in roles.drop])
    table = table.by_name()
    plan = draft(table, roles)
    try:
        found = survey(table, plan.extractor, thorough, ledger)
    except CellError as error:
        if error.column not in plan.unsure or any(map(str.isdigit, error.cell)):
            raise
        return profile(table, replace(roles, categorical=[*roles.categorical, error.column]), thorough, ledger)
    _refuse_numbers_among_words(found, roles)
    counted = zip(plan.extractor.encoder.targets, found.tally.total.labels, strict=True)
    notes = (*(note for source in table.sources[:1] for note in source.notes), *plan.notes)
    targets = tuple(_described(target, counts) for target, counts in counted)
    spellings = {**found.tally.levels, **{target.name: target.labels for target in targets if target.kind == "text"}}
    return Profile(found, roles, targets, (*notes, *_case_notes(spellings)))


def _refuse_numbers_among_words(found: Survey, roles: Roles) -> None:
    """The first rows of a column of numbers may be mostly a word, such as "pending". Its levels give it away."""
    for name, counts in found.tally.levels.items():
        if len(counts) > FEW_LEVELS and name not in roles.categorical and not found.table.is_categorical(name):
            is_number = matches(pa.array(counts.keys() - {MISSING_LEVEL}), ANY_NUMBER)
            if 0.9 < is_number.mean() < 1:
                as_numbers = Extractor(Encoder(numbers=(NumberColumn(name=name),)), found.extractor.na_values)
                engine.fold([piece.batches.map(as_numbers) for piece in found.table.scan([name])], len, None)


def _case_notes(spellings: Mapping[str, Iterable[Label]]) -> Iterator[str]:
    for name, values in spellings.items():
        first: dict[str, Label] = {}
        for value in sorted(values):
            if (other := first.setdefault(str(value).casefold(), value)) != value:
                yield f"Column {name!r} has both {other!r} and {value!r}, which count as different."
                break


def survey(table: Table, extractor: Extractor, thorough: bool, ledger: Ledger | None = None) -> Survey:
    table.require(extractor.columns)
    ledger = ledger or Ledger()
    numbers = frozenset(column.name for column in extractor.encoder.numbers)
    if any(source.is_costly for source in table.sources):
        partitions, sources = _kept(table, extractor, ledger)
        kept: tuple[Partition[Values], ...] | None = partitions
    else:
        kept, wanted = None, numbers
        if not (thorough or extractor.na_values):
            # Only a plain column of numbers is left unread, since a NaN is all that it can hide.
            plain = {c.name for c in extractor.encoder.numbers if not c.order and table.is_numeric(c.name)}
            wanted = numbers - plain.difference(*(source.incomplete() for source in table.sources))
        reader = extractor.only(wanted)
        pieces = table.scan(reader.columns)
        partitions, sources = tuple(piece.batches.map(reader) for piece in pieces), [p.source for p in pieces]
        extractor = replace(extractor, unprofiled=numbers - wanted)
    tallies = [partition.then(_tally_partition) for partition in partitions]
    tally = ledger.fold(_step(extractor), table, sources, tallies) if tallies else Tally()
    if not tally.total.kept:
        raise InputError(_why_no_rows(table, tally))
    return Survey(table, extractor, tally, tuple(sources), kept, ledger)


def _step(extractor: Extractor) -> Step[Tally]:
    key = reading_key(extractor)
    return Step("profile", lambda _: key, Tally.pack, Tally.unpack)


def reading_key(extractor: Extractor) -> str:
    """Changes with anything that changes which values are read."""
    columns = (extractor.encoder, extractor.group, extractor.time)
    described = [column and column.model_dump(mode="json", exclude_defaults=True) for column in columns]
    return digest([described, extractor.na_values, sorted(extractor.unprofiled)])


def _kept(table: Table, extractor: Extractor, ledger: Ledger) -> tuple[tuple[Partition[Values], ...], list[Source]]:
    pieces = table.scan(extractor.columns)
    is_shared = len(pieces) >= engine.parallelism() or all(piece.is_bounded for piece in pieces)
    if is_shared or ledger.by_file or engine.cluster() is not None:
        sources, values = [p.source for p in pieces], [p.batches.map(extractor) for p in pieces]
        settled = ledger.settled(_step(extractor), table, sources)  # a cluster would read them at once
        fresh = iter(engine.cache([p for p, source in zip(values, sources, strict=True) if source not in settled]))
        return tuple(p if s in settled else next(fresh) for p, s in zip(values, sources, strict=True)), sources
    # A compressed file is read in one go, but later passes can share its batches among the threads.
    held = [(p, piece.source) for piece in pieces for p in engine.keep(map(extractor, piece.read_here()))]
    return tuple(partition for partition, _ in held), [source for _, source in held]


def _tally_partition(batches: Iterable[Values]) -> Iterator[Tally]:
    tally = reduce(add, map(_tally, batches), Tally())
    yield replace(tally, extents=(tally.total,))


def _tally(values: Values) -> Tally:
    indices = np.empty(0, int) if values.sparse is None else values.sparse.indices
    counted = len(values) + values.unlabelled + values.incomplete
    return Tally(
        (Extent(values.scanned, len(values), counted, tuple(map(_count_labels, values.targets))),),
        values.unlabelled,
        values.incomplete,
        count_levels(values),
        values.holes,
        (int(indices.min(initial=1)), int(indices.max(initial=0))),
        Timeline() if values.time is None else Timeline.of(values.time),
        values.nbytes,
    )


def count_levels(values: Values) -> dict[str, Counter[str]]:
    return {name: cells.counts(MISSING_LEVEL) for name, cells in values.levels.items()}


def add_levels(a: dict[str, Counter[str]], b: dict[str, Counter[str]]) -> dict[str, Counter[str]]:
    total = {name: counts.copy() for name, counts in a.items()}
    for name, counts in b.items():
        total.setdefault(name, Counter()).update(counts)
    return total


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


def _described(target: TargetColumn, counts: Counts) -> TargetColumn:
    labels = sorted(counts or ())
    if target.kind == "text":
        return target.changed(labels=labels)
    numbers = list(map(float, labels))
    if target.kind == "boolean" and counts is not None and set(numbers) <= {0, 1}:
        return target.changed(labels=list(map(bool, numbers)))
    if target.kind != "float" and numbers and all(n.is_integer() and abs(n) < 2**53 for n in numbers):
        return target.changed(kind="integer", labels=list(map(int, numbers)))
    return target.changed(kind="float", labels=numbers)


def _why_no_rows(table: Table, tally: Tally) -> str:
    location = table.sources[0].location if len(table.sources) == 1 else "the data"
    if tally.incomplete:
        return f"Every row of {location} has a missing value. Drop the emptiest columns, or use --missing impute."
    if tally.unlabelled:
        return f"No row of {location} has a target. Check --target and --na-values."
    return f"There are no rows in {location}. Give data with rows."
