"""Lazy, re-readable blocks, with what is known about them without reading."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby, pairwise

import numpy as np

from linfold.core import engine
from linfold.core.block import BLOCK_BYTES, Block
from linfold.core.data.split import Split, count_off
from linfold.core.design.design_info import DesignInfo
from linfold.core.engine import Partition
from linfold.core.recipe import TermChoice
from linfold.core.storage.cache import FileSpan, SummaryCache
from linfold.core.types import Ints, Mask

SMALLEST_PARTITION_BYTES = 1 << 20
PARTITIONS_PER_THREAD = 4
ROWS_PER_COLUMN = 32
"""In a block of fewer, making and merging its scatter matrix costs a good share of filling it."""


@dataclass(frozen=True, eq=False)
class Rows:
    partitions: tuple[Partition[Block], ...]
    design: DesignInfo
    cell_counts: Ints
    """(partitions, parts, classes): exactly how many rows each partition has in each cell."""
    split: Split = field(default_factory=Split)
    is_sample: bool = False
    """These rows are a small copy, so reading them is no pass over the data. It is read where it lies."""
    cache: SummaryCache = field(default_factory=SummaryCache)
    files: tuple[FileSpan, ...] = ()
    """The partitions of each file, where the cache keeps summaries file by file."""
    lineage: tuple[str, ...] = ()
    """What has been done to the rows since they were encoded. It is part of the key of their summaries."""
    is_weighted: bool = False
    has_exposure: bool = False
    clusters: tuple[str, ...] = ()
    """The columns by which standard errors are clustered."""
    terms: TermChoice = "linear"
    """The automatic terms that a fit adds, unless its recipe says otherwise."""

    @staticmethod
    def of(block: Block, design: DesignInfo, split: Split | None = None, partition_rows: int | None = None) -> Rows:
        """Rows in memory, cut into views for the threads. Their parts, if any, are already assigned."""
        split = split or Split()
        parts = split.parts if block.part is None else max(split.parts, int(block.part.max(initial=0)) + 1)
        worthwhile = ROWS_PER_COLUMN * max(len(design.dense), 1)
        if partition_rows is None:
            threads = engine.parallelism()
            each = min(max(len(block) // (threads * worthwhile), 1), PARTITIONS_PER_THREAD)
            # With one output, a megabyte is summarised in less time than it takes to hand it to a thread.
            smallest = SMALLEST_PARTITION_BYTES * (1 if design.strata > 2 else 4)
            pieces = min(block.nbytes // smallest, each * threads)
            partition_rows = max(-(-len(block) // max(pieces, 1)), 1)
        # A view costs no memory, so blocks can be larger than those that a source decodes.
        block_rows = max(4 * BLOCK_BYTES * len(block) // max(block.nbytes, 1), worthwhile)
        partitions, cell_counts = [], []
        for start in range(0, max(len(block), 1), partition_rows):
            piece = block[start : start + partition_rows]
            views = (piece[at : at + block_rows] for at in range(0, len(piece), block_rows))
            partitions.append(Partition.of(*(views if len(piece) > block_rows else [piece])))
            cell_counts.append(np.bincount(piece.cells(design.strata), minlength=parts * design.strata))
        rows = Rows(tuple(partitions), design, np.reshape(cell_counts, (-1, parts, design.strata)), split)
        return replace(rows, is_weighted=block.weight is not None, has_exposure=block.exposure is not None)

    @property
    def counts(self) -> Ints:
        """(parts, classes) rows in each cell."""
        return self.cell_counts.sum(axis=0)

    def fold[S](self, summarize: Callable[[Block], S], purpose: str) -> S:
        """One pass: the sum of the summaries of all blocks that have rows."""
        partitions = self._for_pass(purpose)
        local = self.is_sample and not any(partition.inputs for partition in partitions)
        return engine.fold(partitions, summarize, None if self.is_sample else purpose, local)

    def fold_in_waves[S](
        self, summarize: Callable[[Block], S], purpose: str, size_of: Callable[[S], int], most_bytes: int
    ) -> Iterator[S]:
        return engine.fold_in_waves(self._for_pass(purpose), summarize, purpose, size_of, most_bytes)

    def _for_pass(self, purpose: str) -> list[Partition[Block]]:
        """Records the pass, and leaves out empty blocks."""
        self.cache.full_passes.append(purpose)
        return [partition.then(partial(filter, len)) for partition in self.partitions]

    def map(self, function: Callable[[Block], Block], *change: str) -> Rows:
        """Change each block's columns, keeping its rows. `change` joins the lineage."""
        partitions = tuple(partition.map(function) for partition in self.partitions)
        return replace(self, partitions=partitions, lineage=(*self.lineage, *change))

    def holding(self, cells: Mask) -> Rows:
        """Only the partitions with rows in any of the (parts, classes) `cells`."""
        keep = (self.cell_counts * cells).any(axis=(1, 2))
        return self if keep.all() and not self.files else self.picking(keep)

    def picking(self, keep: Mask) -> Rows:
        """Only the partitions to `keep`."""
        partitions = tuple(partition for partition, kept in zip(self.partitions, keep, strict=True) if kept)
        return replace(self, partitions=partitions, cell_counts=self.cell_counts[keep], files=())

    def only(self, cells: Mask) -> Rows:
        """A copy of just the rows in the (parts, classes) `cells`."""
        rows = self.holding(cells)
        partitions = (replace(p.map(partial(_in_cells, cells)), in_memory=False) for p in rows.partitions)
        return replace(rows, partitions=tuple(partitions), cell_counts=rows.cell_counts * cells)

    def in_few_tasks(self) -> Rows:
        """For large summaries, of which few then await their merge. A cluster's partitions stay where they are."""
        count = 2 * engine.local_threads()
        if engine.cluster() is not None or len(self.partitions) <= count or any(p.inputs for p in self.partitions):
            return self
        ends = np.linspace(0, len(self.partitions), count + 1).astype(int)
        partitions = tuple(Partition.joined(self.partitions[start:end]) for start, end in pairwise(ends))
        return replace(self, partitions=partitions, cell_counts=np.add.reduceat(self.cell_counts, ends[:-1]), files=())

    def coarsened(self, rows: int) -> Rows:
        """With small neighbouring partitions as one block of about so many rows, while every thread still has one."""
        sizes = self.cell_counts.sum(axis=(1, 2))
        count = max(int(sizes.sum()) // max(rows, 1), engine.parallelism())
        groups = (np.cumsum(sizes) - sizes / 2) * count // max(int(sizes.sum()), 1)
        starts = np.flatnonzero(np.diff(groups, prepend=-1))
        joined = (self.partitions[start:end] for start, end in pairwise([*starts, len(sizes)]))
        partitions = tuple(some[0] if len(some) == 1 else Partition.joined(some).then(stacked) for some in joined)
        return replace(self, partitions=partitions, cell_counts=np.add.reduceat(self.cell_counts, starts), files=())

    def cached(self) -> Rows:
        """For fits that make many passes."""
        return self if self.is_sample else replace(self, partitions=tuple(engine.cache(self.partitions)))

    def numbered(self) -> Rows:
        """With every row's `ordinal`, on which samplers base their choices."""
        before = np.cumsum(self.cell_counts, axis=0) - self.cell_counts
        steps = (partial(_number, seen) for seen in before)
        return replace(self, partitions=tuple(map(Partition.then, self.partitions, steps)))


def _in_cells(cells: Mask, block: Block) -> Block:
    return block[np.flatnonzero(cells.ravel().take(block.cells(cells.shape[1])))]


def stacked(blocks: Iterable[Block]) -> Iterator[Block]:
    return (Block.stack(list(alike)) for _, alike in groupby(blocks, lambda block: block.fields))


def _number(before: Ints, blocks: Iterable[Block]) -> Iterator[Block]:
    seen = before.flatten()
    for block in blocks:
        yield replace(block, ordinal=count_off(block.cells(before.shape[1]), seen))
