"""Compares some rows with some others, and keeps each one's nearest. Both neighbour searches are made of this step.

Pairs are screened by one single-precision matrix product. Every pair within its rounding bound of a row's k-th
distance is then measured in double precision. Ties go to the earlier row.

The kernels are plain loops that allocate nothing, since Numba compiles anything else slowly.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from linfold.core.block import Block
from linfold.core.jit import elementwise, strict_kernel
from linfold.core.types import Array, Floats, Ints

LEVEL_BUCKETS = 16
NO_ROW = np.iinfo(np.int64).max
MOST_COMPARED = 384
"""Rows on each side of one product, which then stays in the processor's cache."""
LARGEST_COORDINATE = 1e15
"""So that squared distances stay finite in single precision, even beside a fill value such as 1e30."""


@dataclass(frozen=True, eq=False)
class Distance:
    """Squared distance: Σ ((a − b) / scale)² over the numbers, plus `mismatch` for each level that differs."""

    centre: Floats
    scale: Floats
    mismatch: float
    levels: tuple[int, ...]

    @property
    def dimensions(self) -> int:
        return len(self.scale) + sum(min(count, LEVEL_BUCKETS) for count in self.levels)

    def embed(self, numbers: Floats, codes: Ints) -> Floats:
        """Points whose distances are at most the true ones: levels share a few one-hot columns."""
        sizes, height = [min(count, LEVEL_BUCKETS) for count in self.levels], np.sqrt(self.mismatch / 2)
        hot = [np.eye(size)[column % size] * height for size, column in zip(sizes, codes.T, strict=True)]
        points = numbers - self.centre
        points /= self.scale
        points.clip(-LARGEST_COORDINATE, LARGEST_COORDINATE, out=points)
        return np.hstack([points, *hot]) if hot else points


def features_of(block: Block) -> tuple[Floats, Ints]:
    """Its numbers and its level codes."""
    numbers = block.dense if block.sparse is None else np.hstack([block.dense, block.sparse.toarray()])
    codes = np.empty((len(block), 0), np.int32) if block.codes is None else block.codes
    return np.ascontiguousarray(numbers, np.float64), np.ascontiguousarray(codes)


class Points(NamedTuple):
    """Some rows, ready to be compared."""

    screen: Array
    """float32 (rows, dimensions + 2): the point, its squared norm less the rounding bound, and 1."""
    numbers: Floats
    codes: Ints
    ids: Ints
    """The block's ordinals."""

    @staticmethod
    def of(block: Block, metric: Distance) -> Points:
        assert block.ordinal is not None
        numbers, codes = features_of(block)
        points = metric.embed(numbers, codes)
        rounding = 4 * (points.shape[1] + 8) * np.finfo(np.float32).eps
        screen = np.ones((len(points), points.shape[1] + 2), np.float32)
        screen[:, :-2], screen[:, -2] = points, np.einsum("ij,ij->i", points, points) * (1 - float(rounding))
        return Points(screen, numbers, codes, block.ordinal)

    @property
    def coordinates(self) -> Array:
        return self.screen[:, :-2]

    def take(self, rows: Ints) -> Points:
        return Points._make(values.take(rows, axis=0) for values in self)


@dataclass(frozen=True, eq=False)
class Nearest:
    """For each query, its k nearest rows so far, nearest first."""

    distances: Floats
    rows: Ints

    @staticmethod
    def none(queries: int, k: int) -> Nearest:
        return Nearest(np.full((queries, k), np.inf), np.full((queries, k), NO_ROW))

    def copy(self) -> Nearest:
        return Nearest(self.distances.copy(), self.rows.copy())

    def __add__(self, other: Nearest) -> Nearest:
        merged = self.copy()
        _merge(merged.distances, merged.rows, other.distances, other.rows)
        return merged


class Workspace(NamedTuple):
    """What `compare` reads and writes besides the points."""

    distances: Floats
    rows: Ints
    limits: Array
    """float32: each query's k-th distance, rounded up."""
    inverse_scale: Floats
    mismatch: float
    gathered: Array
    bounds: Array

    @staticmethod
    def of(nearest: Nearest, queries: Points, metric: Distance) -> Workspace:
        """`nearest` is updated in place."""
        limits = as_limits(_rounded_up(nearest.distances[:, -1]))
        gathered = np.empty((MOST_COMPARED, queries.screen.shape[1]), np.float32)
        buffers = gathered, np.empty(MOST_COMPARED**2, np.float32)
        return Workspace(nearest.distances, nearest.rows, limits, 1 / metric.scale, float(metric.mismatch), *buffers)


def as_limits(distances: Floats) -> Array:
    """In single precision, where one that is too large becomes infinite, and so rules nothing out."""
    with np.errstate(over="ignore"):
        return distances.astype(np.float32)


@elementwise
def _rounded_up(distance: Floats) -> Floats:
    return distance * (1 + 1e-6) + 1e-30


@strict_kernel
def compare(
    queries: Points, chosen: Ints, references: Points, left: int, right: int, both: bool, work: Workspace
) -> None:
    """Offer the references from `left` to `right` to the `chosen` queries. No row is its own neighbour.

    With `both`, the references are among the queries, and each pair is offered to both of its rows.
    """
    distances, rows, limits, inverse_scale, mismatch, gathered, buffer = work
    screen, numbers, codes, ids = queries
    other_screen, other_numbers, other_codes, other_ids = references
    count, width, dimensions, last = len(chosen), right - left, screen.shape[1] - 2, distances.shape[1] - 1
    for i in range(count):
        point, flipped = screen[chosen[i]], gathered[i]
        for j in range(dimensions):
            flipped[j] = np.float32(-2) * point[j]
        flipped[dimensions], flipped[dimensions + 1] = point[dimensions + 1], point[dimensions]
    bounds = buffer[: count * width].reshape((count, width))
    np.dot(gathered[:count], other_screen[left:right].T, bounds)
    theirs = limits[left:right]
    for i in range(count):
        query = chosen[i]
        query_bounds, limit, hits = bounds[i], limits[query], np.int32(0)
        for j in range(width):
            hits |= np.int32((query_bounds[j] <= limit) | (both and query_bounds[j] <= theirs[j]))
        if not hits:
            continue
        for j in range(width):
            if query_bounds[j] > limit and not (both and query_bounds[j] <= theirs[j]):
                continue
            other, distance = left + j, 0.0
            if ids[query] == other_ids[other]:
                continue
            # Differences first, so that equal gaps give equal distances wherever the rows lie.
            for column in range(len(inverse_scale)):
                gap = (numbers[query, column] - other_numbers[other, column]) * inverse_scale[column]
                distance += gap * gap
            for column in range(codes.shape[1]):
                distance += mismatch if codes[query, column] != other_codes[other, column] else 0.0
            _insert(distances, rows, query, distance, other_ids[other])
            limit = limits[query] = np.float32(_rounded_up(distances[query, last]))
            if both:
                _insert(distances, rows, other, distance, ids[query])
                limits[other] = _rounded_up(distances[other, last])


@strict_kernel
def _insert(distances: Floats, rows: Ints, query: int, distance: float, row: int) -> None:
    place = k = distances.shape[1]
    while place and (distance, row) <= (distances[query, place - 1], rows[query, place - 1]):
        place -= 1
    if place < k and rows[query, place] != row:
        for later in range(k - 1, place, -1):
            distances[query, later], rows[query, later] = distances[query, later - 1], rows[query, later - 1]
        distances[query, place], rows[query, place] = distance, row


@strict_kernel
def _merge(distances: Floats, rows: Ints, other_distances: Floats, other_rows: Ints) -> None:
    for query in range(len(rows)):
        for j in range(rows.shape[1]):
            _insert(distances, rows, query, other_distances[query, j], other_rows[query, j])
