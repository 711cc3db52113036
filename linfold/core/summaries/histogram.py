"""The distribution of a numeric column, in bounded space, for its quantiles."""

from bisect import bisect_left
from dataclasses import dataclass, field

import numpy as np

from linfold.core.types import Floats

MOST_VALUES = 1 << 16
KNOT_VALUES = 1 << 12
"""Enough to place a spline's knots by."""
_EXPONENTS = range(-40, 1023)


@dataclass(frozen=True, eq=False)
class Histogram:
    """The weight of the rows at each distinct value, exactly, or past `limit` with values rounded up to a `step`.

    The step is the least power of two that fits, so the result does not depend on the order of merging.
    """

    values: Floats = field(default_factory=lambda: np.empty(0))
    rows: Floats = field(default_factory=lambda: np.empty(0))
    step: float = 0.0
    limit: int | None = None

    @staticmethod
    def of(values: Floats, weights: Floats | None = None, limit: int | None = None) -> Histogram:
        """Missing values, and rows without weight, are left out."""
        values = np.asarray(values, np.float64)
        if weights is None:
            distinct, counts = np.unique(values[~np.isnan(values)], return_counts=True)
            return Histogram(distinct, counts.astype(np.float64), limit=limit) + Histogram()
        kept = ~np.isnan(values) & (weights > 0)
        return Histogram(values[kept], weights[kept], limit=limit) + Histogram()

    def __add__(self, other: Histogram) -> Histogram:
        values, rows = np.append(self.values, other.values), np.append(self.rows, other.rows)
        order, step, limit = np.argsort(values, kind="stable"), max(self.step, other.step), self.limit or other.limit
        values = values[order]

        def rounded(step: float) -> Floats:
            with np.errstate(over="ignore"):
                return np.ceil(values / step) * step if step else values

        def fits(step: float) -> bool:
            return int(np.count_nonzero((cells := rounded(step))[1:] != cells[:-1])) < (limit or MOST_VALUES)

        if not fits(step):
            step = 2.0 ** _EXPONENTS[bisect_left(_EXPONENTS, True, key=lambda e: 2.0**e > step and fits(2.0**e))]
        firsts = np.flatnonzero(np.diff(values := rounded(step), prepend=-np.inf))
        return Histogram(values[firsts], np.add.reduceat(rows[order], firsts), step, limit)

    def cuts(self, shares: Floats) -> Floats:
        """The last value within each share of the rows. A share below 1 leaves the largest values after it."""
        before = np.cumsum(self.rows)
        at = np.searchsorted(before, np.round(shares * before[-1]))
        latest = np.where(shares < 1, max(len(before) - 2, 0), len(before) - 1)
        return np.asarray(self.values[np.minimum(at, latest)])
