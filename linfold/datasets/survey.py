"""The pass that tallies a table's values. For text it is also the one parse."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from linfold.core import engine
from linfold.core.engine import Partition
from linfold.core.journal import digest
from linfold.datasets.ledger import Ledger, Step
from linfold.datasets.source import Source
from linfold.datasets.table import Table
from linfold.datasets.tally import Tally, tally_partition
from linfold.datasets.values import Extractor, Values
from linfold.errors import InputError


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
        if numbers is not None and self.extractor.encoder.missing == "drop":  # their gaps decide which rows there are
            numbers |= {column.name for column in self.extractor.encoder.numbers} - self.extractor.unprofiled
        extractor = self.extractor if numbers is None else self.extractor.only(numbers)
        return extractor, [piece.batches.map(extractor) for piece in self.table.scan(extractor.columns)]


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
        pieces = table.scan(reader.scanned)
        partitions, sources = tuple(piece.batches.map(reader) for piece in pieces), [p.source for p in pieces]
        extractor = replace(extractor, unprofiled=numbers - wanted)
    tallies = [partition.then(tally_partition) for partition in partitions]
    tally = ledger.fold(_step(extractor), table, sources, tallies) if tallies else Tally()
    if not tally.total.kept:
        raise InputError(_why_no_rows(table, tally))
    return Survey(table, replace(extractor, identifiers=()), tally, tuple(sources), kept, ledger)


def _step(extractor: Extractor) -> Step[Tally]:
    key = reading_key(extractor)
    return Step("profile", lambda _: key, Tally.pack, Tally.unpack)


def reading_key(extractor: Extractor) -> str:
    """Changes with anything that changes which values are read."""
    columns = (extractor.encoder, extractor.group, extractor.time)
    described = [c and c.model_dump(mode="json", exclude_defaults=True, exclude={"dialect"}) for c in columns]
    return digest([described, extractor.na_values, sorted(extractor.unprofiled), *extractor.identifiers])


def _kept(table: Table, extractor: Extractor, ledger: Ledger) -> tuple[tuple[Partition[Values], ...], list[Source]]:
    pieces = table.scan(extractor.scanned)
    is_shared = len(pieces) >= engine.parallelism() or all(piece.is_bounded for piece in pieces)
    if is_shared or ledger.by_file or engine.cluster() is not None:
        sources, values = [p.source for p in pieces], [p.batches.map(extractor) for p in pieces]
        settled = ledger.settled(_step(extractor), table, sources)  # a cluster would read them at once
        fresh = iter(engine.cache([p for p, source in zip(values, sources, strict=True) if source not in settled]))
        return tuple(p if s in settled else next(fresh) for p, s in zip(values, sources, strict=True)), sources
    # A compressed file is read in one go, but later passes can share its batches among the threads.
    held = [(p, piece.source) for piece in pieces for p in engine.keep(map(extractor, piece.read_here()))]
    return tuple(partition for partition, _ in held), [source for _, source in held]


def _why_no_rows(table: Table, tally: Tally) -> str:
    location = table.sources[0].location if len(table.sources) == 1 else "the data"
    if tally.incomplete:
        return f"Every row of {location} has a missing value. Drop the emptiest columns, or use --missing impute."
    if tally.unlabelled:
        return f"No row of {location} has a target. Check --target and --na-values."
    return f"There are no rows in {location}. Give data with rows."
