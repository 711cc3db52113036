"""Neighbours across all of a class, however large: a chunk of queries at a time is folded over every chunk."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from linfold.core import engine
from linfold.core.block import Block
from linfold.core.data.rows import Rows
from linfold.core.data.sample import Sample
from linfold.core.engine import Partition
from linfold.core.sampling.neighbours import Leaves, Metric, Nearest, search
from linfold.core.types import Ints, Mask

CHUNK_SHARE = 1 / 64
"""Of the memory limit. A search holds about six copies of a chunk per thread, and the result k + 1."""
ROWS_PER_STRIPE = 2000


def with_positions(rows: Rows) -> Rows:
    """Number all the rows in order, as their `ordinal`. It is the id by which neighbours are known."""
    sizes = rows.cell_counts.sum(axis=(1, 2))
    steps = (partial(_positioned, int(start)) for start in np.cumsum(sizes) - sizes)
    return replace(rows, partitions=tuple(map(Partition.then, rows.partitions, steps)))


def _positioned(start: int, blocks: Iterable[Block]) -> Iterator[Block]:
    for block in blocks:
        yield replace(block, ordinal=np.arange(start, start + len(block)))
        start += len(block)


@dataclass(frozen=True, eq=False)
class Chunks:
    """The rows of some cells, in order, as partitions of one block each."""

    partitions: list[Partition[Block]]

    @staticmethod
    def of(rows: Rows, cells: Mask) -> Chunks:
        design, rows = rows.design, rows.only(cells)
        row_bytes = 8 * (len(design.dense) + design.sparse + 16 * len(design.categorical) + 16)
        size = max(int(CHUNK_SHARE * engine.memory_limit() / row_bytes), 64)
        ends = np.cumsum(rows.cell_counts.sum(axis=(1, 2)))
        partitions = []
        for start in range(0, ends[-1], size):
            first, last = np.searchsorted(ends, [start + 1, min(start + size, ends[-1])])
            skip = start - (ends[first - 1] if first else 0)
            partitions.append(Partition.joined(rows.partitions[first : last + 1]).then(partial(_cut, skip, size)))
        return Chunks([replace(partition, in_memory=False) for partition in partitions])

    def __iter__(self) -> Iterator[Block]:
        for partition in self.partitions:
            yield from engine.stream([partition], None)

    def nearest(self, queries: Block, metric: Metric, k: int, query_chunk: int | None = None) -> Nearest:
        """(queries, k) distances and ids. `query_chunk` is the queries' index among the chunks, if they are one."""
        if not k:
            return Nearest(np.empty((len(queries), 0)), np.empty((len(queries), 0), np.int64))
        leaves = Leaves.of(queries, metric)
        others = [partition for index, partition in enumerate(self.partitions) if index != query_chunk]
        tasks: list[Partition[tuple[Block | None, int, int]]] = []
        most = min(max(engine.parallelism() // len(self.partitions), 1), 1 + len(queries) // ROWS_PER_STRIPE)
        for stripe in range(most):
            tasks += [partition.map(partial(_task, stripe, most)) for partition in others]
            tasks += [] if query_chunk is None else [Partition.of(_task(stripe, most, None))]
        return engine.fold(tasks, partial(_search, leaves, metric, k), None)

    def fetch(self, ids: Ints, at_hand: Block) -> Block:
        """The rows with these sorted, distinct ids."""
        assert at_hand.ordinal is not None
        if np.isin(ids, at_hand.ordinal).all():
            return at_hand[np.searchsorted(at_hand.ordinal, ids)]
        return engine.fold(self.partitions, partial(_pick, ids), None).as_block()

    def cached(self) -> Chunks:
        return self if len(self.partitions) == 1 else Chunks(engine.cache(self.partitions))


def _cut(skip: int, size: int, blocks: Iterable[Block]) -> list[Block]:
    pieces = []
    for block in blocks:
        if len(block) > skip and size > 0:
            pieces.append(block[skip : skip + size])
            size -= len(pieces[-1])
        skip = max(skip - len(block), 0)
        if size <= 0:
            break
    return [Block.stack(pieces)]


def _task(stripe: int, stripes: int, references: Block | None) -> tuple[Block | None, int, int]:
    return references, stripe, stripes


def _search(queries: Leaves, metric: Metric, k: int, task: tuple[Block | None, int, int]) -> Nearest:
    references, *stripe = task
    return search(queries, queries if references is None else Leaves.of(references, metric), metric, k, *stripe)


def _pick(ids: Ints, block: Block) -> Sample:
    assert block.ordinal is not None
    return Sample((block[np.flatnonzero(np.isin(block.ordinal, ids))],))
