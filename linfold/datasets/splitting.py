"""Gives each row its class and its part of the split, and counts the cells without reading where it can."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from linfold.core.block import Block
from linfold.core.data.split import Split, count_off
from linfold.core.design.design_info import DesignInfo
from linfold.core.design.encoder import TargetColumn
from linfold.core.engine import Partition
from linfold.core.storage.cache import FileSpan
from linfold.core.types import Floats, Ints
from linfold.datasets.encode import label_indices, to_block
from linfold.datasets.io.source import batch_rows
from linfold.datasets.schema.parser import ParsedRows
from linfold.datasets.schema.profiling import ProfiledTable


@dataclass(frozen=True)
class SplitRule:
    """All that a worker needs in order to assign rows to the parts of the split."""

    split: Split
    classes: TargetColumn | None
    cuts: Floats | None = None
    is_test: bool = False

    def assign(self, source: str, before: Ints, batches: Iterable[ParsedRows]) -> Iterator[ParsedRows]:
        """`before` counts each class's rows in the file's earlier partitions."""
        split, seen = self.split, before.copy()
        for values in batches:
            labels = None if self.classes is None else label_indices(self.classes, values.targets[0])
            part: Ints
            if self.is_test or (split.folds == 1 and not split.test_size):
                part = np.full(len(values), split.test if self.is_test else 0, np.int32)
            elif values.time is not None and self.cuts is not None:
                part = split.by_cuts(self.cuts, values.time)
            elif values.group is not None:
                part = split.by_group(values.group)
            else:
                strata = np.zeros(len(values), np.int32) if labels is None else labels
                part = split.by_position(source, strata, count_off(strata, seen))
            yield replace(values, labels=labels, part=part)


@dataclass(frozen=True, eq=False)
class SplitAssignment:
    profiled: ProfiledTable
    rule: SplitRule

    @cached_property
    def counts(self) -> Ints:
        """(partitions, classes)"""
        partition_counts, classes = self.profiled.profile.partition_counts, self.rule.classes
        if classes is None:
            return np.array([[counted.kept] for counted in partition_counts])
        found = ((counted.labels[0] if counted.labels else None) or Counter() for counted in partition_counts)
        return np.array([[counts[label] for label in classes.labels] for counts in found])

    @property
    def is_by_position(self) -> bool:
        parser, split = self.profiled.parser, self.rule.split
        return (parser.group is None and parser.time is None) or (split.folds == 1 and not split.test_size)

    def cell_counts(self) -> Ints:
        """(partitions, parts, classes), for test data and for splits by position."""
        split = self.rule.split
        if self.rule.is_test:
            return np.einsum("pc,k->pkc", self.counts, np.arange(split.parts) == split.test)  # type: ignore[no-any-return]
        starts = zip(self.profiled.sources, self._earlier(self.counts), self.counts, strict=True)
        return np.array([split.counts_by_position(source.name, before, counts) for source, before, counts in starts])

    @cached_property
    def files(self) -> list[FileSpan]:
        """Keyed by anything that would move one of their rows, which a new class does not."""
        split, files = self.rule.split, []
        for file in self.profiled.files:
            unsplit = [split.labels[index] for index in split.unsplit if self.counts[file.partitions, index].any()]
            settings = split.test_size, split.folds, split.seed, unsplit, self.rule.cuts
            files.append(file.keyed(self.rule.classes is None, settings))
        return files

    def assigned(self, partitions: Sequence[Partition[ParsedRows]]) -> list[Partition[ParsedRows]]:
        starts = zip(partitions, self.profiled.sources, self._earlier(self.counts), strict=True)
        return [p.then(partial(self.rule.assign, source.name, before)) for p, source, before in starts]

    def blocks(self, design: DesignInfo, targets: Sequence[TargetColumn]) -> list[Partition[Block]]:
        firsts = self._earlier(np.array([counted.scanned for counted in self.profiled.profile.partition_counts]))
        starts = zip(self.assigned(self.profiled.values()), self.profiled.sources, firsts, strict=True)
        return [p.then(partial(_encoded, design, targets, source.location, first)) for p, source, first in starts]

    def _earlier(self, counts: Ints) -> Ints:
        """For each partition, the sum of the `counts` of those before it in its file."""
        earlier, sources = np.zeros_like(counts, np.int64), self.profiled.sources
        for index in range(1, len(counts)):
            if sources[index] is sources[index - 1]:
                earlier[index] = earlier[index - 1] + counts[index - 1]
        return earlier


def _encoded(
    design: DesignInfo, targets: Sequence[TargetColumn], source: str, first_record: int, batches: Iterable[ParsedRows]
) -> Iterator[Block]:
    for values in batches:
        step = batch_rows(len(design.dense) - len(values.positions))  # terms can make a batch far wider than it was
        for start in range(0, max(len(values), 1), step):
            rows = values if len(values) <= step else values[start : start + step]
            yield to_block(design, targets, rows, source, first_record)
        first_record += values.scanned
