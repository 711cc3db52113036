"""How probabilities order the rows: what ROC curves, average precision and tuned thresholds need."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from linfold.core.jit import inlined, kernel
from linfold.core.types import Array, Floats, Ints, Mask

EXACT_VALUES = 1_000_000
"""Up to this many probabilities (rows × classes) are kept as they are."""
CURVE_STEPS = 101
CALIBRATION_BINS = 10
_HALF = int(np.float64(0.5).view(np.int64))
_FLOOR = 2.0**-53


class Curve(NamedTuple):
    """At each threshold, falling: the weight of positive and of negative rows whose probability reaches it."""

    thresholds: Floats
    true: Floats
    false: Floats
    values: Floats
    """The probability of the rows that each threshold adds."""

    @property
    def is_defined(self) -> bool:
        return bool(len(self.true) and self.true[-1] > 0 and self.false[-1] > 0)

    @property
    def roc_auc(self) -> float:
        return float(np.trapezoid(np.r_[0, self.true], np.r_[0, self.false]) / self.true[-1] / self.false[-1])

    @property
    def gini(self) -> float:
        """Twice the area between the curve and the diagonal."""
        return 2 * self.roc_auc - 1

    @property
    def average_precision(self) -> float:
        return float(np.diff(self.true, prepend=0) @ (self.true / (self.true + self.false)) / self.true[-1])

    def points(self) -> tuple[Floats, Floats, Floats]:
        """Recall, false positive rate and precision at a few hundred thresholds, evenly spaced along each rate."""
        recall, fallout, steps = self.true / self.true[-1], self.false / self.false[-1], np.linspace(0, 1, CURVE_STEPS)
        shown = np.union1d(np.searchsorted(recall, steps), np.searchsorted(fallout, steps))
        shown = np.union1d(shown, np.maximum(shown - 1, 0))  # both ends of a step, or its corner would be cut
        return recall[shown], fallout[shown], self.true[shown] / (self.true + self.false)[shown]

    def calibration(self, least: float) -> tuple[Floats, Floats]:
        """The mean probability and the share of positives in each tenth of the scale, from the top.

        Tenths are joined until they hold a weight of `least`, for a share of a few rows is only noise.
        """
        weight, hits = np.diff(self.true + self.false, prepend=0), np.diff(self.true, prepend=0)
        tenths = np.searchsorted(np.arange(1, CALIBRATION_BINS) / CALIBRATION_BINS, self.values)
        sums = [np.bincount(tenths, values, CALIBRATION_BINS) for values in (weight, weight * self.values, hits)]
        bins = [np.zeros(3)]
        for tenth in np.transpose(sums)[::-1]:
            bins += [tenth] if bins[-1][0] >= least else [bins.pop() + tenth]
        total, stated, observed = np.transpose([sums for sums in bins if sums[0] > 0])
        return stated / total, observed / total


@dataclass(frozen=True, eq=False)
class ExactRanking:
    pieces: tuple[tuple[Floats, Mask, Floats], ...]

    @staticmethod
    def of(probabilities: Floats, truth: Mask, weights: Floats) -> ExactRanking:
        """`probabilities` and `truth` are (rows, columns)."""
        kept = weights > 0
        return ExactRanking(((probabilities[kept], truth[kept], weights[kept]),))

    def __add__(self, other: ExactRanking) -> ExactRanking:
        return ExactRanking(self.pieces + other.pieces)

    def curve(self, column: int) -> Curve:
        values = np.concatenate([piece[0][:, column] for piece in self.pieces])
        order = np.argsort(values)[::-1]
        values, truth = values[order], np.concatenate([piece[1][:, column] for piece in self.pieces])[order]
        weights = np.concatenate([piece[2] for piece in self.pieces])[order]
        last = np.flatnonzero(np.diff(values, append=-1))
        # Midway to the next lower value, so that rounding in a later prediction cannot cross it.
        thresholds = (values[last] + np.append(values[last[1:]], 0)[: len(last)]) / 2
        return Curve(thresholds, np.cumsum(weights * truth)[last], np.cumsum(weights * ~truth)[last], values[last])


@dataclass(frozen=True, eq=False)
class BinnedRanking:
    """A histogram on a scale close to the log-odds, whose bins are as fine as the range seen so far allows.

    Bins are cells of one dyadic grid, so merging is exact and the result is the same for any partitioning.
    """

    ranges: Ints
    """(columns, 2): the lowest and highest key."""
    weights: Floats
    """(columns, bins, 2): of negative and of positive rows."""

    @staticmethod
    def of(probabilities: Floats, truth: Mask, weights: Floats) -> BinnedRanking:
        columns = probabilities.shape[1]
        ranges = _key_ranges(np.column_stack([probabilities.min(axis=0), probabilities.max(axis=0)]))
        counts = np.zeros((columns, 1 << (16 if columns == 1 else 13 if columns <= 32 else 11), 2))
        _count(probabilities, truth, weights, ranges, counts)
        return BinnedRanking(ranges, counts)

    def __add__(self, other: BinnedRanking) -> BinnedRanking:
        lowest, highest = np.minimum(self.ranges, other.ranges)[:, 0], np.maximum(self.ranges, other.ranges)[:, 1]
        merged = BinnedRanking(np.column_stack([lowest, highest]), np.zeros(self.weights.shape))
        for ranking in (self, other):
            _rebin(ranking.ranges, ranking.weights, merged.ranges, merged.weights)
        return merged

    def curve(self, column: int) -> Curve:
        weights, (lowest, highest) = self.weights[column], self.ranges[column]
        bins, shift = np.flatnonzero(weights.any(axis=1))[::-1], _shift(lowest, highest, len(weights))
        keys = (bins + (lowest >> shift)) << shift
        nearer = (_HALF - np.abs(keys)).view(np.float64)
        thresholds = np.where(keys < 0, np.where(nearer > _FLOOR, nearer, 0), 1 - nearer)
        return Curve(thresholds, np.cumsum(weights[bins, 1]), np.cumsum(weights[bins, 0]), thresholds)


Ranking = ExactRanking | BinnedRanking


def ranking_for(values: int) -> type[Ranking]:
    return ExactRanking if values <= EXACT_VALUES else BinnedRanking


@inlined
def _key(probability: float) -> int:
    """A float's bits rise like its logarithm, so this rises like the log-odds."""
    distance = _HALF - np.float64(max(min(probability, 1 - probability), _FLOOR)).view(np.int64)
    return distance if probability > 0.5 else -distance  # type: ignore[return-value]


@kernel
def _key_ranges(extremes: Floats) -> Ints:
    ranges = np.empty(extremes.shape, np.int64)
    for column in range(len(extremes)):
        ranges[column, 0], ranges[column, 1] = _key(extremes[column, 0]), _key(extremes[column, 1])
    return ranges


@kernel
def _shift(lowest: int, highest: int, bins: int) -> int:
    shift = 0
    while (highest >> shift) - (lowest >> shift) >= bins:
        shift += 1
    return shift


@kernel
def _count(probabilities: Floats, truth: Array, weights: Floats, ranges: Ints, counts: Floats) -> None:
    for column in range(len(ranges)):
        shift = _shift(ranges[column, 0], ranges[column, 1], counts.shape[1])
        first = ranges[column, 0] >> shift
        for row in range(len(weights)):
            counts[column, (_key(probabilities[row, column]) >> shift) - first, int(truth[row, column])] += weights[row]


@kernel
def _rebin(ranges: Ints, counts: Floats, wider: Ints, into: Floats) -> None:
    bins = counts.shape[1]
    for column in range(len(ranges)):
        fine = _shift(ranges[column, 0], ranges[column, 1], bins)
        coarse = _shift(wider[column, 0], wider[column, 1], bins)
        first = ranges[column, 0] >> fine
        for cell in range((ranges[column, 1] >> fine) - first + 1):
            merged = ((first + cell) >> (coarse - fine)) - (wider[column, 0] >> coarse)
            into[column, merged, 0] += counts[column, cell, 0]
            into[column, merged, 1] += counts[column, cell, 1]
