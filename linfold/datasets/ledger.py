"""Folds that keep their result for each file, so that a later run reads only the files that are new."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial, reduce
from itertools import groupby
from operator import add
from typing import Generic, TypeVar

from linfold.core import engine
from linfold.core.engine import Partition
from linfold.core.journal import Journal, digest
from linfold.core.records import Record
from linfold.core.summaries.keyed import Keyed
from linfold.datasets.formats.ndarray import Matrix
from linfold.datasets.source import FileSource, Source
from linfold.datasets.table import Table

S = TypeVar("S")

STEADY_PARTITION_BYTES = 16 << 20
"""Kept summaries count rows by partition, so a file must be cut alike however many others join it."""


@dataclass(frozen=True)
class Step(Generic[S]):
    """A pass, and how its summaries are kept."""

    purpose: str
    key: Callable[[slice], object]
    """All but the file that the summary of these partitions depends on."""
    pack: Callable[[S], Record]
    unpack: Callable[[Record], S | None]
    """None where the record no longer serves."""
    files_at_once: int = 1000


@dataclass(frozen=True, eq=False)
class Ledger:
    """Keeps a summary for each file, or unless `by_file` one for the whole table."""

    journal: Journal = field(default_factory=Journal)
    by_file: bool = False
    read: set[Source] = field(default_factory=set)
    """The sources that some fold had to read."""

    def summaries(
        self, step: Step[S], table: Table, sources: Sequence[Source], partitions: Sequence[Partition[S]]
    ) -> Iterator[tuple[int, S]]:
        """The sum over each file's `partitions`, with the index of its first: recalled ones, then the rest."""
        unread = []
        for span, key in self._entries(step, table, sources):
            record = self.journal.recall(step.purpose, key)
            if record is None or (summary := step.unpack(record)) is None:
                unread.append((span, key))
            else:
                yield span.start, summary
        for first in range(0, len(unread), step.files_at_once):
            batch = unread[first : first + step.files_at_once]
            tagged = [p.map(partial(_tagged, span.start)) for span, _ in batch for p in partitions[span]]
            found: Keyed[int, S] = engine.fold(tagged, Keyed, step.purpose)
            for span, key in batch:
                self.read.update(sources[span])
                if self.journal.folder:
                    self.journal.keep(step.purpose, key, step.pack(found[span.start]))
                yield span.start, found[span.start]

    def fold(self, step: Step[S], table: Table, sources: Sequence[Source], partitions: Sequence[Partition[S]]) -> S:
        """The sum over all the partitions, in their order."""
        return reduce(add, (summary for _, summary in sorted(self.summaries(step, table, sources, partitions))))

    def settled(self, step: Step[S], table: Table, sources: Sequence[Source]) -> set[Source]:
        """The files that this run may never need to read."""
        entries = self._entries(step, table, sources) if self.by_file else ()
        return {sources[span.start] for span, key in entries if self.journal.has(step.purpose, key)}

    def version(self, table: Table, source: Source) -> str:
        # An array's labels come from other files, by position, so it depends on them all.
        if self.by_file and isinstance(source, FileSource) and not isinstance(source, Matrix):
            file = source.file
            return digest([file.path if file.is_local else file.location, file.name, file.size, file.stamp])
        return digest([source.location, table.fingerprint, table.partition_bytes])

    def _entries(self, step: Step[S], table: Table, sources: Sequence[Source]) -> Iterator[tuple[slice, object]]:
        for span in _runs(sources) if self.by_file else [slice(0, len(sources))]:
            yield span, (self.version(table, sources[span.start]), span.stop - span.start, step.key(span))


def _runs(sources: Sequence[Source]) -> list[slice]:
    runs = (list(indices) for _, indices in groupby(range(len(sources)), sources.__getitem__))
    return [slice(run[0], run[-1] + 1) for run in runs]


def _tagged(number: int, summary: S) -> Keyed[int, S]:
    return Keyed({number: summary})
