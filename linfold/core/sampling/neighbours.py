"""Exact nearest neighbours among any number of rows: a chunk of queries at a time is folded over every chunk.

A chunk is sorted into leaves of a k-d tree, and a row skips the leaves that are too far from it.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from linfold.core import engine
from linfold.core.block import Block
from linfold.core.data.rows import Rows
from linfold.core.data.sample import Sample
from linfold.core.engine import Partition
from linfold.core.jit import kernel
from linfold.core.sampling.comparison import MOST_COMPARED, Distance, Nearest, Points, Workspace, compare, features_of
from linfold.core.types import Array, Floats, Ints, Mask

CHUNK_SHARE = 1 / 64
"""Of the memory limit. A search holds about six copies of a chunk per thread, and the result k + 1."""
ROWS_PER_STRIPE = 2000


class Leaves(NamedTuple):
    """A block's rows, in the order of the leaves, and the box around each leaf."""

    points: Points
    order: Ints
    starts: Ints
    lower: Floats
    upper: Floats
    axes: Floats
    """(dimensions, rows)"""

    @staticmethod
    def of(block: Block, metric: Distance) -> Leaves:
        points = metric.embed(*features_of(block))
        leaves = _split(points, np.arange(len(points)), 128 if points.shape[1] < 10 else MOST_COMPARED)
        order, starts = np.concatenate(leaves), np.cumsum([0, *map(len, leaves)])
        points = points[order]
        lower, upper = np.minimum.reduceat(points, starts[:-1]), np.maximum.reduceat(points, starts[:-1])
        return Leaves(Points.of(block[order], metric), order, starts, lower, upper, points.T.copy())


def _split(points: Floats, rows: Ints, leaf_rows: int) -> list[Ints]:
    if len(rows) <= leaf_rows:
        return [rows]
    widest = points[rows[:: len(rows) // 64]].var(axis=0).argmax()
    half = -(-len(rows) // leaf_rows) // 2 * leaf_rows
    rows = rows[np.argpartition(points[rows, widest], half)]
    return _split(points, rows[:half], leaf_rows) + _split(points, rows[half:], leaf_rows)


def search(queries: Leaves, references: Leaves, metric: Distance, k: int, stripe: int = 0, stripes: int = 1) -> Nearest:
    """The k nearest references of each query, in the queries' original order.

    Tasks can each take a stripe of the work and add up their answers. Where the references are the queries,
    each product serves both of its leaves, which halves the work.
    """
    nearest, mutual = Nearest.none(len(queries.order), k), queries is references
    work, leaves = Workspace.of(nearest, queries.points, metric), range(len(queries.lower))
    reach = np.full(len(leaves), np.inf, np.float32)  # the largest limit in each leaf
    buffers = np.empty(MOST_COMPARED), np.empty((2, MOST_COMPARED), np.int64)
    # A first round within each leaf tightens every limit before the leaves are compared.
    for leaf in leaves if mutual else ():
        _visit(queries, leaf, references, np.array([leaf]), np.zeros(1), False, reach, *buffers, work)
    for leaf in leaves[stripe::stripes]:
        first = leaf + 1 if mutual else 0
        below, above = references.lower[first:] - queries.upper[leaf], queries.lower[leaf] - references.upper[first:]
        apart = np.maximum(below, above).clip(0)
        gaps = np.einsum("ij,ij->i", apart, apart) * (1 - 1e-9)
        order = np.argsort(gaps)
        _visit(queries, leaf, references, first + order, gaps[order], mutual, reach, *buffers, work)
    original = np.argsort(queries.order)
    return Nearest(nearest.distances[original], nearest.rows[original])


@kernel
def _visit(
    queries: Leaves,
    leaf: int,
    references: Leaves,
    others: Ints,
    gaps: Floats,
    mutual: bool,
    reach: Array,
    buffer: Floats,
    chosen: Ints,
    work: Workspace,
) -> None:
    """Compare a leaf with the `others`, whose boxes are at the squared distances `gaps` from its own."""
    top, end = queries.starts[leaf], queries.starts[leaf + 1]
    for i in range(len(others)):
        other = others[i]
        if gaps[i] > reach[leaf] and not (mutual and gaps[i] <= reach[other]):
            continue
        left, right = references.starts[other], references.starts[other + 1]
        ours = _within_reach(queries, leaf, references, other, work.limits, buffer, chosen[0])
        theirs = _within_reach(references, other, queries, leaf, work.limits, buffer, chosen[1]) if mutual else 0
        both = ours + theirs > end - top
        if both:
            ours = end - top
            for j in range(ours):
                chosen[0, j] = top + j
        if ours:
            compare(queries.points, chosen[0, :ours], references.points, left, right, both, work)
            reach[leaf] = _largest(work.limits[top:end])
        if theirs:
            if not both:
                compare(references.points, chosen[1, :theirs], queries.points, top, end, both, work)
            reach[other] = _largest(work.limits[left:right])


@kernel
def _within_reach(leaves: Leaves, leaf: int, boxes: Leaves, box: int, limits: Array, gaps: Floats, rows: Ints) -> int:
    """List and count the `rows` of a leaf that are no further from a box than from their k-th neighbour so far."""
    top, end, count = leaves.starts[leaf], leaves.starts[leaf + 1], 0
    for i in range(end - top):
        gaps[i] = 0.0
    for j in range(len(leaves.axes)):
        values, low, high = leaves.axes[j, top:end], boxes.lower[box, j], boxes.upper[box, j]
        for i in range(len(values)):
            below, above = low - values[i], values[i] - high
            gap = (below if below > 0 else 0.0) + (above if above > 0 else 0.0)
            gaps[i] += gap * gap
    for i in range(end - top):
        rows[count] = top + i
        count += gaps[i] <= limits[top + i]
    return count


@kernel
def _largest(values: Array) -> float:
    largest = values[0]
    for value in values:
        largest = value if value > largest else largest
    return float(largest)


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
    rows: int

    @staticmethod
    def of(rows: Rows, cells: Mask, share: float = CHUNK_SHARE) -> Chunks:
        design, rows = rows.design, rows.only(cells)
        row_bytes = 8 * (len(design.dense) + design.sparse + 16 * len(design.categorical) + 16)
        size = max(int(share * engine.memory_limit() / row_bytes), 64)
        ends = np.cumsum(rows.cell_counts.sum(axis=(1, 2)))
        partitions = []
        for start in range(0, ends[-1], size):
            first, last = np.searchsorted(ends, [start + 1, min(start + size, ends[-1])])
            skip = start - (ends[first - 1] if first else 0)
            partitions.append(Partition.joined(rows.partitions[first : last + 1]).then(partial(_cut, skip, size)))
        return Chunks(partitions, int(ends[-1]))

    def __iter__(self) -> Iterator[Block]:
        for partition in self.partitions:
            yield from engine.stream([partition], None)

    def nearest(self, queries: Block, metric: Distance, k: int, query_chunk: int | None = None) -> Nearest:
        """(queries, k) distances and ids. `query_chunk` is the queries' index among the chunks, if they are one."""
        if not k:
            return Nearest.none(len(queries), 0)
        leaves = Leaves.of(queries, metric)
        others = [partition for index, partition in enumerate(self.partitions) if index != query_chunk]
        tasks: list[Partition[tuple[Block | None, int, int]]] = []
        most = min(max(engine.parallelism() // len(self.partitions), 1), 1 + len(queries) // ROWS_PER_STRIPE)
        for stripe in range(most):
            tasks += [partition.map(partial(_task, stripe, most)) for partition in others]
            tasks += [] if query_chunk is None else [Partition.of(_task(stripe, most, None))]
        return engine.fold(tasks, partial(_search_stripe, leaves, metric, k), None)

    def fetch(self, ids: Ints, at_hand: Block) -> Block:
        """The rows with these sorted, distinct ids."""
        assert at_hand.ordinal is not None
        if np.isin(ids, at_hand.ordinal).all():
            return at_hand[np.searchsorted(at_hand.ordinal, ids)]
        return self.where(partial(_has_id, ids))

    def where(self, test: Callable[[Block], Mask]) -> Block:
        """The rows that pass a test, in one pass."""
        return engine.fold(self.partitions, partial(_pick, test), None).as_block()

    def cached(self) -> Chunks:
        return replace(self, partitions=engine.cache([replace(p, in_memory=False) for p in self.partitions]))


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


def _search_stripe(queries: Leaves, metric: Distance, k: int, task: tuple[Block | None, int, int]) -> Nearest:
    references, *stripe = task
    return search(queries, queries if references is None else Leaves.of(references, metric), metric, k, *stripe)


def _pick(test: Callable[[Block], Mask], block: Block) -> Sample:
    return Sample((block[np.flatnonzero(test(block))],))


def _has_id(ids: Ints, block: Block) -> Mask:
    assert block.ordinal is not None
    first, end = np.searchsorted(ids, block.ordinal[[0, -1]] + [0, 1])
    return np.isin(block.ordinal, ids[first:end])
