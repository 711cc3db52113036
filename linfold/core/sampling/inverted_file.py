"""Approximate nearest neighbours, by an inverted file of two levels: k-means finds cells, and leaves within each.

A query is first compared with the nearest few leaves of its nearest cell. Its k-th distance there, times a `slack`,
is how much further than the nearest centroid it then looks. The slack is the least that finds enough of the true
neighbours of a sample.

Distances to centroids are summed in one order, and every random choice goes by a row's id. So the neighbours are the
same for any partitioning, memory limit or cluster.
"""

from collections.abc import Callable, Iterable, Iterator
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, pairwise
from math import isqrt
from operator import attrgetter

import numpy as np
from scipy.sparse import csc_array

from linfold.core import engine
from linfold.core.block import Block
from linfold.core.engine import Partition
from linfold.core.jit import strict_kernel
from linfold.core.random import Keys, key_of, uniform
from linfold.core.sampling.comparison import (
    MOST_COMPARED,
    Distance,
    Nearest,
    Points,
    Workspace,
    as_limits,
    compare,
    features_of,
)
from linfold.core.sampling.neighbours import Chunks
from linfold.core.types import Array, Ints, Mask

SAMPLED_QUERIES = 1000
WANTED_RECALL = 0.96
"""On the sample. Its standard error is about 0.004, so that all the rows reach 0.95."""
CELL_SLACK = 1.5
"""Over that for leaves: a cell's rows lie further from its centroid."""
LEAF_ROWS = 64
SAMPLED_PER_CELL = 100
ITERATIONS = 4
MOST_LIST_VALUES = 1 << 20
"""A cell with more is dealt out among several lists, so that each fits in memory."""
TILE_ROWS = 4096


@dataclass(frozen=True, eq=False)
class _List:
    """Rows of one cell, in the order of their leaves."""

    cell: int
    is_first: bool
    points: Points
    starts: Ints
    centroids: Array

    @property
    def nbytes(self) -> int:
        return sum(values.nbytes for values in (*self.points, self.starts, self.centroids))


class _Shard(list[_List]):
    @property
    def nbytes(self) -> int:
        return sum(one.nbytes for one in self)


@dataclass(frozen=True, eq=False)
class _Found:
    nearest: Nearest
    to_centroid: Array
    """Each query's distance to the nearest centroid of a leaf."""
    pairs: int
    """How many were compared."""

    def __add__(self, other: _Found) -> _Found:
        to_centroid = np.minimum(self.to_centroid, other.to_centroid)
        return _Found(self.nearest + other.nearest, to_centroid, self.pairs + other.pairs)


@dataclass(frozen=True, eq=False)
class InvertedFile:
    metric: Distance
    centroids: Array
    """Of the cells."""
    shards: list[Partition[_Shard]]
    slack: float = np.inf

    @staticmethod
    def of(chunks: Chunks, metric: Distance, seed: int) -> InvertedFile:
        cells = isqrt(chunks.rows) // 4 + 1
        sample = _sample(chunks, cells * SAMPLED_PER_CELL, key_of("cells", seed))
        # The mean would depend on the order of summing.
        metric = replace(metric, centre=np.median(features_of(sample)[0], axis=0))
        centroids, _ = _k_means(Points.of(sample, metric).coordinates, cells, seed)
        labelled = replace(chunks, partitions=[p.map(partial(_in_cells, metric, centroids)) for p in chunks.partitions])
        labelled = labelled.cached()
        sizes = engine.fold(labelled.partitions, partial(_cell_sizes, len(centroids)), None)
        lists = -(-sizes * centroids.shape[1] // MOST_LIST_VALUES)
        shards = engine.keep(_shards(labelled, sizes, lists, metric, seed))
        if engine.cluster() is None:  # each task has an answer for every query, so the fewer the better
            count = min(engine.parallelism(), len(shards))
            shards = [Partition.joined(shards[task::count]) for task in range(count)]
        return InvertedFile(metric, centroids, shards)

    def tuned(self, queries: Chunks, k: int, seed: int) -> tuple[InvertedFile, float, float]:
        """With the slack that these queries need. Also its recall on a sample, and the rows that a query reads."""
        sample = Points.of(_sample(queries, SAMPLED_QUERIES, key_of("recall", seed)), self.metric)
        start = self._start(sample, k)
        best = self._widen(sample, *start)  # without a bound on the slack, the search is exact
        index, recall, kth = self, 1.0, best.nearest.distances[:, -1:]
        low, high = -6.0, 6.0
        while high - low > 0.05:
            middle = (low + high) / 2
            trial = replace(self, slack=2**middle)
            found = trial._widen(sample, *start)
            if (reached := float(np.mean(found.nearest.distances <= kth))) < WANTED_RECALL:
                low = middle
            else:
                high, index, recall, best = middle, trial, reached, found
        return index, recall, best.pairs / len(kth)

    def nearest(self, queries: Block, k: int) -> Nearest:
        points = Points.of(queries, self.metric)
        return self._widen(points, *self._start(points, k)).nearest

    def _start(self, queries: Points, k: int) -> tuple[Array, _Found]:
        """Each query's distance to its nearest cell, and its neighbours in that cell's nearest leaves."""
        found = _by_slices(partial(_nearest_centroids, self.centroids), queries.coordinates)
        cells, to_cell = map(np.concatenate, zip(*found, strict=True))
        return to_cell, self._over_lists(partial(_search_nearest_leaves, queries, cells, self.metric, k))

    def _widen(self, queries: Points, to_cell: Array, start: _Found) -> _Found:
        kth = start.nearest.distances[:, -1]
        # Nothing is nearer than a duplicate, and there may be very many.
        margin = np.multiply(self.slack, kth, where=kth > 0, out=np.full_like(kth, -np.inf))
        reach = as_limits(to_cell + CELL_SLACK * margin)
        visits = np.hstack(_by_slices(partial(_visits, self.centroids), queries.coordinates, reach))
        reach = as_limits(start.to_centroid + margin)
        return self._over_lists(partial(_search_within_reach, queries, visits, reach, self.metric, start))

    def _over_lists(self, search: Callable[[Iterable[_List]], list[_Found]]) -> _Found:
        tasks = [shard.then(chain.from_iterable).then(search) for shard in self.shards]
        return engine.fold(tasks, copy, None)


def _by_slices[R](function: Callable[..., R], *arrays: Array) -> list[R]:
    """A task for each thread, with whole tiles of the arrays' rows."""
    step = -(-len(arrays[0]) // (engine.local_threads() * TILE_ROWS)) * TILE_ROWS
    tasks = [Partition.of([values[at : at + step] for values in arrays]) for at in range(0, len(arrays[0]), step)]
    return engine.fold(tasks, lambda slices: [function(*slices)], None, local=True)


def _visits(centroids: Array, points: Array, reach: Array) -> Array:
    """A bit for each cell and point: whether the cell's centroid is within the point's reach."""
    tiles = _distances(centroids, points, np.arange(len(points)))
    return np.hstack([np.packbits(distances <= reach[tile], axis=1) for tile, distances in tiles])


def _search_nearest_leaves(
    queries: Points, cells: Ints, metric: Distance, k: int, lists: Iterable[_List]
) -> list[_Found]:
    found = _Found(Nearest.none(len(cells), k), np.full(len(cells), np.inf, np.float32), 0)
    work = Workspace.of(found.nearest, queries, metric)
    for one in filter(attrgetter("is_first"), lists):
        for tile, distances in _distances(one.centroids, queries.coordinates, np.flatnonzero(cells == one.cell)):
            found.to_centroid[tile] = distances.min(axis=0)
            for _ in range(2 + k // 8):  # marks the nearest leaves, which should hold well over k rows
                distances[distances.argmin(axis=0), np.arange(len(tile))] = np.inf
            _compare_leaves(queries, tile, np.isinf(distances), one.points, one.starts, np.empty_like(tile), work)
    return [found]


def _search_within_reach(
    queries: Points, visits: Array, reach: Array, metric: Distance, start: _Found, lists: Iterable[_List]
) -> list[_Found]:
    nearest, pairs = start.nearest.copy(), 0
    work = Workspace.of(nearest, queries, metric)
    for one in lists:
        visitors = np.flatnonzero(np.unpackbits(visits[one.cell]).view(bool))
        for tile, distances in _distances(one.centroids, queries.coordinates, visitors):
            is_near = distances <= reach[tile]
            pairs += _compare_leaves(queries, tile, is_near, one.points, one.starts, np.empty_like(tile), work)
    return [_Found(nearest, start.to_centroid, pairs)]


@strict_kernel
def _compare_leaves(
    queries: Points, tile: Ints, is_near: Mask, references: Points, starts: Ints, chosen: Ints, work: Workspace
) -> int:
    """`is_near` is (leaves, queries of the tile). Gives the number of pairs."""
    pairs, both = 0, bool(0)  # Numba would compile `compare` again for a literal
    for leaf in range(len(is_near)):
        count, near = 0, is_near[leaf]
        for i in range(len(tile)):
            chosen[count] = tile[i]
            count += near[i]
        pairs += count * (starts[leaf + 1] - starts[leaf])
        for first in range(0, count, MOST_COMPARED):
            some = chosen[first : min(first + MOST_COMPARED, count)]
            compare(queries, some, references, starts[leaf], starts[leaf + 1], both, work)
    return pairs


def _sample(chunks: Chunks, size: int, key: Keys) -> Block:
    return chunks.where(partial(_is_drawn, key, size / chunks.rows))


def _is_drawn(key: Keys, rate: float, block: Block) -> Mask:
    return uniform(key, block.ordinal) < rate


def _in_cells(metric: Distance, centroids: Array, block: Block) -> Block:
    """With each row's cell as its part."""
    return replace(block, part=_nearest_centroids(centroids, Points.of(block, metric).coordinates)[0])


def _cell_sizes(cells: int, block: Block) -> Ints:
    assert block.part is not None
    return np.bincount(block.part, minlength=cells)


def _shards(labelled: Chunks, sizes: Ints, lists: Ints, metric: Distance, seed: int) -> Iterator[_Shard]:
    """Each pass collects about a chunk's worth of whole lists, which the threads then share."""
    cells, tasks = np.repeat(np.arange(len(lists)), lists), engine.parallelism()
    rows = sizes[cells] / lists[cells]
    shard_of = (np.cumsum(rows) - rows / 2) * len(labelled.partitions) * tasks // labelled.rows
    list_of = partial(_list_of, lists, key_of("lists", seed))
    for wave in np.unique(shard_of // tasks):
        block = labelled.where(partial(_in_lists, shard_of // tasks == wave, list_of))
        numbers = list_of(block)
        pieces = [
            Partition.of(*((n, block[np.flatnonzero(numbers == n)]) for n in np.flatnonzero(shard_of == shard)))
            for shard in np.unique(shard_of[shard_of // tasks == wave])
        ]
        del block
        yield from engine.each(pieces, partial(_shard, cells, metric, seed), None)


def _list_of(lists: Ints, key: Keys, block: Block) -> Ints:
    """`lists` is how many each cell has."""
    firsts: Ints = (np.cumsum(lists) - lists)[block.part]
    return firsts + (uniform(key, block.ordinal) * lists[block.part]).astype(np.int64)


def _in_lists(wanted: Mask, list_of: Callable[[Block], Ints], block: Block) -> Mask:
    return wanted[list_of(block)]


def _shard(cells: Ints, metric: Distance, seed: int, pieces: Iterable[tuple[int, Block]]) -> _Shard:
    shard = _Shard()
    for number, block in pieces:
        points = Points.of(block, metric)
        centroids, leaves = _k_means(points.coordinates, -(-len(block) // LEAF_ROWS), seed)
        order, ends = np.argsort(leaves, kind="stable"), np.cumsum(np.bincount(leaves))
        starts = np.concatenate([np.arange(start, end, MOST_COMPARED) for start, end in pairwise([0, *ends])])
        cell, is_first = int(cells[number]), number == 0 or cells[number - 1] < cells[number]
        centroids = centroids[leaves[order[starts]]]
        shard.append(_List(cell, is_first, points.take(order), np.r_[starts, len(block)], centroids))
    return shard


def _k_means(points: Array, count: int, seed: int) -> tuple[Array, Ints]:
    """Lloyd's algorithm: at most `count` centroids, and each point's nearest."""
    centroids = points[np.argsort(uniform(key_of("k-means", seed), np.arange(len(points))))[:count]]
    for _ in range(ITERATIONS):
        _, labels, sizes = np.unique(_nearest_centroids(centroids, points)[0], return_inverse=True, return_counts=True)
        members = csc_array((1 / sizes[labels], labels, np.arange(len(points) + 1)))
        centroids = (members @ points).astype(np.float32)
    return centroids, _nearest_centroids(centroids, points)[0]


def _nearest_centroids(centroids: Array, points: Array) -> tuple[Ints, Array]:
    """The index of each point's, and the squared distance to it."""
    labels, least = np.empty(len(points), np.int32), np.empty(len(points), np.float32)
    for tile, distances in _distances(centroids, points, np.arange(len(points))):
        labels[tile], least[tile] = distances.argmin(axis=0), distances.min(axis=0)
    return labels, least


def _distances(centroids: Array, points: Array, rows: Ints) -> Iterator[tuple[Ints, Array]]:
    """A tile of the `rows` at a time, with its (centroids, tile) squared distances."""
    axes = np.empty((points.shape[1], 224), np.float32)  # a power of two would put every axis in the same cache sets
    for start in range(0, len(rows), TILE_ROWS):
        tile = rows[start : start + TILE_ROWS]
        distances = np.zeros((len(centroids), len(tile)), np.float32)
        _add_squares(points, tile, centroids, axes, distances)
        yield tile, distances


@strict_kernel
def _add_squares(points: Array, tile: Ints, centroids: Array, axes: Array, distances: Array) -> None:
    """BLAS would round a row differently according to its place in the tile."""
    for start in range(0, len(tile), axes.shape[1]):
        rows = tile[start : start + axes.shape[1]]
        for i in range(len(rows)):
            for j in range(len(axes)):
                axes[j, i] = points[rows[i], j]
        for c in range(len(centroids)):
            totals = distances[c, start : start + len(rows)]
            for j in range(len(axes)):
                centre = centroids[c, j]
                for i in range(len(totals)):
                    gap = axes[j, i] - centre
                    totals[i] += gap * gap
