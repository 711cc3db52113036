"""Weights, means and centred scatter: all that least squares and LDA need from the rows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import log

import numpy as np
from scipy.sparse import block_diag, eye_array, sparray

from linfold.core.block import Block
from linfold.core.data.checks import check_features, likely_missing_codes
from linfold.core.design.design_info import DesignInfo
from linfold.core.jit import kernel, strict_kernel
from linfold.core.linalg.tile import MOST_TILE_ROWS, Grams, symmetric, tiles
from linfold.core.types import Array, Floats, Ints, Mask

ORIGIN_ROWS = 32
ROUNDING = 1e-13
LEAST_SPARSE_SPREAD = 1e-3
"""A sparse column whose variance is a smaller share of its squared mean is shifted, as dense ones are."""


@dataclass(frozen=True, eq=False)
class Moments:
    """The mean of each group of rows, and the scatter within the groups, over the columns [targets | design].

    A mean is kept as an origin near it plus a small offset. So a column near 4e9 loses no digits in a
    merge, and a constant column has a scatter of exactly zero.
    """

    weight: Floats
    """(groups,)"""
    origin: Floats
    """(groups, columns)"""
    offset: Floats
    """(groups, columns)"""
    scatter: Floats
    """(columns, columns), or only its diagonal."""
    count: float = np.nan
    """Of the rows that have weight. NaN where unknown."""
    log_weight: float = np.nan
    """Σ log w over those rows, a term of the Gaussian log-likelihood. Kept only beside a whole scatter."""
    missing_codes: frozenset[tuple[str, float]] = frozenset()
    """Values that seem to stand for missing ones, by column. They are not stored."""

    @staticmethod
    def of(
        block: Block,
        design: DesignInfo,
        rows: Ints,
        weights: Floats | None = None,
        groups: Ints | None = None,
        group_count: int = 1,
        diagonal: bool = False,
    ) -> Moments:
        """Summarise the chosen `rows`. `weights` and `groups` are per row of the block; weights are positive."""
        lead = 0 if block.target is None else block.target.shape[1]
        size, width = lead + len(design.dense), lead + design.width
        groups = np.zeros(len(block), np.int32) if groups is None else groups
        origin = np.zeros((group_count, width))
        origin[:, lead:size] = _origins(block.dense, rows, groups, group_count)
        if block.target is not None:
            origin[:, :lead] = _origins(block.target, rows, groups, group_count)

        def about(origin: Floats) -> Moments:
            weight, sums = np.zeros(group_count), np.zeros(origin.shape)
            grams = Grams.zeros(1, width, 0 if diagonal else width)
            ones = np.ones(min(len(rows), MOST_TILE_ROWS))
            with np.errstate(over="ignore", invalid="ignore"):  # reported below, by column and row
                for tile in tiles(block, design, rows, lead, origin[:, lead:], groups):
                    group = tile.pick(groups)
                    if block.target is not None:
                        tile.dense[:, :lead] = tile.pick(block.target) - origin[:, :lead].take(group, axis=0)
                    row_weights = ones[: len(group)] if weights is None else tile.pick(weights)
                    _add_dense_sums(tile.dense, row_weights, group, weight, sums)
                    if tile.compressed is not None:
                        _add_compressed_sums(*tile.compressed, row_weights, group, sums)
                    tile.add_grams(None if weights is None else row_weights[:, None], grams)
            raw = grams.tail[0] if diagonal else symmetric(grams.columns[0])
            squares = raw if diagonal else raw.diagonal()
            check_features(block, design, squares)
            offset = sums / np.where(weight > 0, weight, 1)[:, None]
            log_weight = np.nan if diagonal else 0.0 if weights is None else float(np.log(weights[rows]).sum())
            sizes = np.sqrt(squares / weight.sum()) if len(rows) else np.zeros(width)
            codes = likely_missing_codes(block, design, rows, sizes[lead:size])
            scatter = raw - _scatter_of(offset, weight, diagonal)
            return Moments(weight, origin, offset, scatter, len(rows), log_weight, codes)

        moments = about(origin)
        if block.sparse is None:
            return moments
        start = width - design.sparse
        squared_means = moments.weight @ moments.offset[:, start:] ** 2
        full = np.flatnonzero(moments.squares[start:] < LEAST_SPARSE_SPREAD * squared_means)
        if not len(full):
            return moments
        present, firsts = np.unique(groups[rows], return_index=True)
        origin[np.ix_(present, start + full)] = block.sparse[rows[firsts]][:, full].toarray()
        return about(origin)

    @staticmethod
    def combine(parts: Sequence[Moments], factors: Sequence[float], groups: Ints, group_count: int) -> Moments:
        """Merge `parts`, each weighted by its factor; `groups` says where each of their groups, in turn, goes."""
        weight = np.concatenate([part.weight * factor for part, factor in zip(parts, factors, strict=True)])
        origins = np.concatenate([part.origin for part in parts])
        deviations = np.concatenate([part.offset for part in parts])
        shape = group_count, origins.shape[1]
        total, origin, offset = np.zeros(group_count), np.zeros(shape), np.zeros(shape)
        _merge_means(weight, origins, deviations, groups.astype(np.int64), total, origin, offset)
        scatter = _scatter_of(deviations, weight, parts[0].scatter.ndim == 1)
        count = log_weight = 0.0
        for part, factor in zip(parts, factors, strict=True):
            scatter += part.scatter if factor == 1 else factor * part.scatter
            if factor > 0 and part.weight.any():
                count, log_weight = count + part.count, log_weight + part.log_weight + part.count * log(factor)
        codes = frozenset().union(*(part.missing_codes for part in parts))
        return Moments(total, origin, offset, scatter, count, log_weight, codes)

    def __add__(self, other: Moments) -> Moments:
        count = len(self.weight)
        return Moments.combine([self, other], [1, 1], np.arange(2 * count) % count, count)

    def pooled(self) -> Moments:
        """All groups as one, whose scatter is the total scatter."""
        count = len(self.weight)
        return self if count == 1 else Moments.combine([self], [1], np.zeros(count, np.int64), 1)

    def with_target(self, values: Floats) -> Moments:
        """With a leading column that has the value `values[g]` throughout group `g`."""
        return replace(
            self,
            origin=np.column_stack([values, self.origin]),
            offset=np.pad(self.offset, ((0, 0), (1, 0))),
            scatter=np.pad(self.scatter, (1, 0)),
        )

    def mapped(self, matrix: sparray) -> Moments:
        """Of the same rows, with the design multiplied by `matrix`."""
        forward = block_diag([eye_array(len(self.scatter) - matrix.shape[0]), matrix], "csr").T

        def moved(values: Floats) -> Floats:
            return np.ascontiguousarray((forward @ values.T).T)

        return replace(self, origin=moved(self.origin), offset=moved(self.offset), scatter=moved(moved(self.scatter).T))

    def is_nonzero(self, slots: Mask) -> bool:
        """Whether any row has a value in these slots of the design."""
        features = slice(len(self.scatter) - len(slots), None)
        return bool(self.mean[:, features][:, slots].any() or self.squares[features][slots].any())

    @property
    def total(self) -> float:
        return float(self.weight.sum())

    @property
    def mean(self) -> Floats:
        return self.origin + self.offset

    @property
    def squares(self) -> Floats:
        return self.scatter if self.scatter.ndim == 1 else self.scatter.diagonal()

    @property
    def variance(self) -> Floats:
        """Within the groups. Levels and most sparse columns are centred after the fact, which leaves rounding."""
        squares = self.squares
        return np.where(squares > ROUNDING * (self.weight @ self.offset**2), squares, 0) / self.total

    @property
    def varies(self) -> Mask:
        return self.variance > 0


def _scatter_of(deviations: Floats, weight: Floats, diagonal: bool) -> Floats:
    return weight @ deviations**2 if diagonal else (deviations.T * weight) @ deviations


def _origins(values: Array, rows: Ints, groups: Ints, count: int) -> Floats:
    """The mean of each group's first few rows: near the true mean, and exact for a constant column."""
    origin = np.zeros((count, values.shape[1]))
    _set_origins(values, rows, groups, np.empty(count, np.int64), np.zeros(count, np.int64), origin)
    return origin


@strict_kernel
def _set_origins(values: Array, rows: Ints, groups: Ints, first: Ints, seen: Ints, origin: Floats) -> None:
    wanted = ORIGIN_ROWS * len(origin)
    for row in rows:
        group = groups[row]
        if seen[group] < ORIGIN_ROWS:
            if not seen[group]:
                first[group] = row
            seen[group] += 1
            for j in range(values.shape[1]):
                origin[group, j] += np.float64(values[row, j]) - np.float64(values[first[group], j])
            wanted -= 1
            if not wanted:
                break
    for group in range(len(origin)):
        for j in range(values.shape[1] if seen[group] else 0):
            origin[group, j] = values[first[group], j] + origin[group, j] / seen[group]


@kernel
def _add_dense_sums(dense: Floats, weights: Floats, groups: Ints, total: Floats, sums: Floats) -> None:
    for i in range(len(dense)):
        weight, into = weights[i], sums[groups[i]]
        total[groups[i]] += weight
        for j in range(dense.shape[1]):
            into[j] += weight * dense[i, j]


@kernel
def _add_compressed_sums(
    starts: Ints, slots: Ints, values: Floats, weights: Floats, groups: Ints, sums: Floats
) -> None:
    for i in range(len(weights)):
        weight, into = weights[i], sums[groups[i]]
        for k in range(starts[i], starts[i + 1]):
            into[slots[k]] += weight * values[k]


@strict_kernel
def _merge_means(
    weight: Floats, origins: Floats, offsets: Floats, groups: Ints, total: Floats, origin: Floats, offset: Floats
) -> None:
    """Fill in the merged groups' weights, origins and offsets, and leave in `offsets` each part's deviation."""
    width = origins.shape[1]
    for part in range(len(weight)):
        group = groups[part]
        if weight[part] > 0:
            is_first = total[group] == 0
            total[group] += weight[part]
            share = weight[part] / total[group]
            for j in range(width):
                if is_first:
                    origin[group, j] = origins[part, j]
                offsets[part, j] += origins[part, j] - origin[group, j]
                offset[group, j] += share * (offsets[part, j] - offset[group, j])
    for part in range(len(weight)):
        for j in range(width):
            offsets[part, j] -= offset[groups[part], j]
