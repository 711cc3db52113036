"""Exact nearest neighbours among any number of rows: a chunk of queries at a time is folded over every chunk.

A chunk is sorted into leaves of a k-d tree, and a row skips the leaves that are too far from it. The rest are
screened by one single-precision matrix product; every pair within its rounding bound of a row's k-th
distance is then measured in double precision. Ties go to the earlier row.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from linfold.core import engine
from linfold.core.block import Block
from linfold.core.data.rows import Rows
from linfold.core.data.sample import Sample
from linfold.core.engine import Partition
from linfold.core.jit import kernel, strict_kernel
from linfold.core.types import Array, Floats, Ints, Mask

LEVEL_BUCKETS = 16
NO_ROW = np.iinfo(np.int64).max
CHUNK_SHARE = 1 / 64
"""Of the memory limit. A search holds about six copies of a chunk per thread, and the result k + 1."""
ROWS_PER_STRIPE = 2000


@dataclass(frozen=True, eq=False)
class Nearest:
    """For each query, its k nearest rows so far, nearest first."""

    distances: Floats
    rows: Ints

    def __add__(self, other: Nearest) -> Nearest:
        merged = Nearest(self.distances.copy(), self.rows.copy())
        _merge(merged.distances, merged.rows, other.distances, other.rows)
        return merged


@dataclass(frozen=True, eq=False)
class Distance:
    """Squared distance: Σ ((a − b) / scale)² over the numbers, plus `mismatch` for each level that differs."""

    centre: Floats
    scale: Floats
    mismatch: float
    levels: tuple[int, ...]

    def embed(self, numbers: Floats, codes: Ints) -> Floats:
        """Points whose distances are at most the true ones: levels share a few one-hot columns."""
        sizes, height = [min(count, LEVEL_BUCKETS) for count in self.levels], np.sqrt(self.mismatch / 2)
        hot = [np.eye(size)[column % size] * height for size, column in zip(sizes, codes.T, strict=True)]
        return np.hstack([(numbers - self.centre) / self.scale, *hot])


@dataclass(frozen=True, eq=False)
class Leaves:
    """A block's rows, in the order of the leaves. `ids` come from the block's ordinals."""

    order: Ints
    starts: Ints
    lower: Floats
    upper: Floats
    axes: Floats
    """(dimensions, rows)"""
    screen: Array
    """float32 (rows, dimensions + 2): the point, its squared norm less the rounding bound, and 1."""
    exact: tuple[Floats, Ints, Ints]
    """Numbers, level codes and ids."""

    @staticmethod
    def of(block: Block, metric: Distance) -> Leaves:
        assert block.ordinal is not None
        numbers = np.hstack([block.dense, *([] if block.sparse is None else [block.sparse.toarray()])], dtype=float)
        codes = np.empty((len(block), 0), np.int32) if block.codes is None else block.codes
        points = metric.embed(numbers, codes)
        leaves = _split(points, np.arange(len(points)), 128 if points.shape[1] < 10 else 384)
        order, starts = np.concatenate(leaves), np.cumsum([0, *map(len, leaves)])
        points = points[order]
        rounding = 4 * (points.shape[1] + 8) * np.finfo(np.float32).eps
        norms = np.einsum("ij,ij->i", points, points) * (1 - float(rounding))
        screen = np.column_stack([points, norms, np.ones(len(points))]).astype(np.float32)
        lower, upper = np.minimum.reduceat(points, starts[:-1]), np.maximum.reduceat(points, starts[:-1])
        exact = (np.ascontiguousarray(numbers[order]), np.ascontiguousarray(codes[order]), block.ordinal[order])
        return Leaves(order, starts, lower, upper, points.T.copy(), screen, exact)


def _split(points: Floats, rows: Ints, leaf_rows: int) -> list[Ints]:
    if len(rows) <= leaf_rows:
        return [rows]
    widest = points[rows[:: len(rows) // 64]].var(axis=0).argmax()
    half = -(-len(rows) // leaf_rows) // 2 * leaf_rows
    rows = rows[np.argpartition(points[rows, widest], half)]
    return _split(points, rows[:half], leaf_rows) + _split(points, rows[half:], leaf_rows)


def search(queries: Leaves, references: Leaves, metric: Distance, k: int, stripe: int = 0, stripes: int = 1) -> Nearest:
    """The k nearest references of each query, in the queries' original order. No row is its own neighbour.

    Tasks can each take a stripe of the work and add up their answers. Where the references are the queries,
    each product serves both of its leaves, which halves the work.
    """
    distances, rows = np.full((len(queries.order), k), np.inf), np.full((len(queries.order), k), NO_ROW)
    flipped = np.hstack([-2 * queries.screen[:, :-2], queries.screen[:, :-3:-1]])
    _search(
        (flipped, queries.starts, queries.lower, queries.upper, queries.axes, *queries.exact),
        (references.screen, references.starts, references.lower, references.upper, *references.exact),
        (1 / metric.scale, metric.mismatch, distances, rows),
        queries is references,
        stripe,
        stripes,
    )
    original = np.argsort(queries.order)
    return Nearest(distances[original], rows[original])


Arrays = tuple[Array, ...]
State = tuple[Floats, float, Floats, Ints]
Workspace = tuple[Array, Array, Array, Array, Arrays, Arrays, State]


@kernel
def _search(queries: Arrays, references: Arrays, state: State, mutual: bool, stripe: int, stripes: int) -> None:
    flipped, query_starts, query_lower, query_upper, axes = queries[:5]
    screen, starts, lower, upper = references[:4]
    limits = np.full(len(flipped), np.inf, np.float32)  # each query's k-th distance, rounded up
    reach = np.full(len(query_lower), np.inf)  # the largest limit in each leaf
    buffer = np.empty(np.diff(query_starts).max() * np.diff(starts).max(), np.float32)
    workspace = flipped, screen, buffer, limits, queries[5:], references[4:], state
    # A first round within each leaf tightens every limit before the leaves are compared.
    for leaf in range(len(query_lower) if mutual else 0):
        _compare(np.arange(starts[leaf], starts[leaf + 1]), starts[leaf], starts[leaf + 1], False, workspace)
        reach[leaf] = limits[starts[leaf] : starts[leaf + 1]].max()
    for leaf in range(stripe, len(query_lower), stripes):
        top, end = query_starts[leaf], query_starts[leaf + 1]
        gaps = _gaps(query_lower[leaf], query_upper[leaf], lower, upper)
        for other in np.argsort(gaps):
            if (mutual and other <= leaf) or gaps[other] > max(reach[leaf], reach[other] if mutual else 0.0):
                continue
            left, right = starts[other], starts[other + 1]
            ours = _within_reach(axes, top, end, lower[other], upper[other], limits)
            theirs = _within_reach(axes, left, right if mutual else left, query_lower[leaf], query_upper[leaf], limits)
            if mutual and len(ours) + len(theirs) > end - top:
                _compare(np.arange(top, end), left, right, True, workspace)
            else:
                _compare(ours, left, right, False, workspace)
                _compare(theirs, top, end, False, workspace)
            if len(ours):
                reach[leaf] = limits[top:end].max()
            if len(theirs):
                reach[other] = limits[left:right].max()


@kernel
def _gaps(box_lower: Floats, box_upper: Floats, lower: Floats, upper: Floats) -> Floats:
    """The squared distances from one box to many, rounded down."""
    gaps = np.zeros(len(lower))
    for box in range(len(lower)):
        for j in range(lower.shape[1]):
            gaps[box] += max(lower[box, j] - box_upper[j], box_lower[j] - upper[box, j], 0.0) ** 2 * (1 - 1e-9)
    return gaps


@kernel
def _within_reach(axes: Floats, top: int, end: int, lower: Floats, upper: Floats, limits: Array) -> Ints:
    """The rows of a leaf that are no further from a box than from their k-th neighbour so far."""
    gaps = np.zeros(end - top)
    for j in range(len(axes)):
        values, low, high = axes[j, top:end], lower[j], upper[j]
        for i in range(len(gaps)):
            below, above = low - values[i], values[i] - high
            gap = (below if below > 0 else 0.0) + (above if above > 0 else 0.0)
            gaps[i] += gap * gap
    rows, count = np.empty(len(gaps), np.int64), 0
    for i in range(len(gaps)):
        rows[count] = top + i
        count += gaps[i] <= limits[top + i]
    return rows[:count]


@kernel
def _compare(chosen: Ints, left: int, right: int, both: bool, workspace: Workspace) -> None:
    """Bound the distances from the `chosen` queries to a leaf, and measure those that are within a limit."""
    if not len(chosen):
        return
    flipped, screen, buffer, limits, queries, references, state = workspace
    inverse_scale, mismatch, distances, rows = state
    numbers, codes, ids = queries
    other_numbers, other_codes, other_ids = references
    width, last = right - left, distances.shape[1] - 1
    bounds = buffer[: len(chosen) * width].reshape((len(chosen), width))
    is_run = chosen[-1] - chosen[0] == len(chosen) - 1
    np.dot(flipped[chosen[0] : chosen[-1] + 1] if is_run else flipped[chosen], screen[left:right].T, bounds)
    theirs = limits[left:right] if both else np.full(width, -np.inf, np.float32)
    for i, query in enumerate(chosen):
        query_bounds, limit, hits = bounds[i], limits[query], np.int32(0)
        for j in range(width):
            hits |= np.int32((query_bounds[j] <= limit) | (query_bounds[j] <= theirs[j]))
        if not hits:
            continue
        for j in range(width):
            if query_bounds[j] > limit and query_bounds[j] > theirs[j]:
                continue
            other = left + j
            if ids[query] == other_ids[other]:
                continue
            distance = _distance(numbers, query, other_numbers, other, inverse_scale)
            for column in range(codes.shape[1]):
                distance += mismatch if codes[query, column] != other_codes[other, column] else 0.0
            if _insert(distances, rows, query, distance, other_ids[other]):
                limit = limits[query] = np.float32(distances[query, last] * (1 + 1e-6) + 1e-30)
            if both and _insert(distances, rows, other, distance, ids[query]):
                limits[other] = np.float32(distances[other, last] * (1 + 1e-6) + 1e-30)


@strict_kernel
def _distance(numbers: Floats, row: int, other_numbers: Floats, other: int, inverse_scale: Floats) -> float:
    """Differences first, so that equal gaps give equal distances wherever the rows lie."""
    total = 0.0
    for j in range(len(inverse_scale)):
        total += ((numbers[row, j] - other_numbers[other, j]) * inverse_scale[j]) ** 2
    return total


@strict_kernel
def _insert(distances: Floats, rows: Ints, query: int, distance: float, row: int) -> bool:
    place = k = distances.shape[1]
    while place and (distance, row) <= (distances[query, place - 1], rows[query, place - 1]):
        place -= 1
    if place == k or rows[query, place] == row:
        return False
    for later in range(k - 1, place, -1):
        distances[query, later], rows[query, later] = distances[query, later - 1], rows[query, later - 1]
    distances[query, place], rows[query, place] = distance, row
    return True


@strict_kernel
def _merge(distances: Floats, rows: Ints, other_distances: Floats, other_rows: Ints) -> None:
    for query in range(len(rows)):
        for j in range(rows.shape[1]):
            _insert(distances, rows, query, other_distances[query, j], other_rows[query, j])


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

    def nearest(self, queries: Block, metric: Distance, k: int, query_chunk: int | None = None) -> Nearest:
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
        return engine.fold(tasks, partial(_search_stripe, leaves, metric, k), None)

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


def _search_stripe(queries: Leaves, metric: Distance, k: int, task: tuple[Block | None, int, int]) -> Nearest:
    references, *stripe = task
    return search(queries, queries if references is None else Leaves.of(references, metric), metric, k, *stripe)


def _pick(ids: Ints, block: Block) -> Sample:
    assert block.ordinal is not None
    return Sample((block[np.flatnonzero(np.isin(block.ordinal, ids))],))
