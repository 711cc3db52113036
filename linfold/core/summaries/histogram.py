"""The distribution of a numeric column, in bounded space, for its quantiles."""

from dataclasses import dataclass, field

import numpy as np

from linfold.core.types import Floats

MOST_VALUES = 1 << 16
_FINEST_STEP = 2.0**-40


@dataclass(frozen=True, eq=False)
class Histogram:
    """The rows at each distinct value, exactly, or past `MOST_VALUES` with values rounded up to a `step`.

    The step is the least power of two that fits, so the result does not depend on the order of merging.
    """

    values: Floats = field(default_factory=lambda: np.empty(0))
    rows: Floats = field(default_factory=lambda: np.empty(0))
    step: float = 0.0

    @staticmethod
    def of(values: Floats) -> Histogram:
        return Histogram(values, np.ones(len(values))) + Histogram()

    def __add__(self, other: Histogram) -> Histogram:
        values, rows = np.append(self.values, other.values), np.append(self.rows, other.rows)
        order, step = np.argsort(values, kind="stable"), max(self.step, other.step)
        values = values[order]
        while True:
            values = np.ceil(values / step) * step if step else values
            firsts = np.flatnonzero(np.diff(values, prepend=-np.inf))
            if len(firsts) <= MOST_VALUES:
                return Histogram(values[firsts], np.add.reduceat(rows[order], firsts), step)
            step = 2 * step or _FINEST_STEP

    def cuts(self, shares: Floats) -> Floats:
        """The last value within each share of the rows. A share below 1 leaves the largest values after it."""
        before = np.cumsum(self.rows)
        at = np.searchsorted(before, np.round(shares * before[-1]))
        latest = np.where(shares < 1, max(len(before) - 2, 0), len(before) - 1)
        return np.asarray(self.values[np.minimum(at, latest)])
