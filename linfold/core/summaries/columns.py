"""Means and variances of the design's columns, and what they imply for its coefficients."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from linfold.core.design.design_info import DesignInfo
from linfold.core.summaries.moments import Moments
from linfold.core.types import Floats, Mask


@dataclass(frozen=True, eq=False)
class ColumnStats:
    """The design's columns over one problem's rows."""

    weight: float
    mean: Floats
    variance: Floats

    @staticmethod
    def of(moments: Moments, design: DesignInfo) -> ColumnStats:
        pooled = replace(moments, scatter=moments.squares).pooled()
        features = slice(len(pooled.scatter) - design.width, None)
        return ColumnStats(pooled.total, pooled.mean[0, features], pooled.variance[features])

    @staticmethod
    def mixture(parts: Sequence[ColumnStats]) -> ColumnStats:
        if len(parts) == 1:
            return parts[0]
        weights, means = np.array([part.weight for part in parts]), np.array([part.mean for part in parts])
        shares, gaps = weights / weights.sum(), means - means[0]
        variance = shares @ (np.array([part.variance for part in parts]) + (gaps - shares @ gaps) ** 2)
        return ColumnStats(float(weights.sum()), means[0] + shares @ gaps, variance)

    def centre(self, design: DesignInfo) -> Floats:
        """What to subtract so that products keep their digits: the means of dense and nearly full sparse columns."""
        is_shifted = design.is_numeric & (self.variance > 0) & (self.mean**2 > 100 * self.variance)
        is_shifted[: len(design.dense)] = True
        return self.mean * is_shifted

    def shares_a_huge_code(self) -> Mask:
        """Columns that seem to hold a value such as 999999999 or 1e20 in the same rows as another does.

        Such a value dwarfs the others, so the mean and variance give it, and the share of the rows that have it.
        """
        with np.errstate(all="ignore"):
            code = self.mean + self.variance / self.mean
            digits, share = np.log10(np.abs(code)), self.mean / code
            (coded,) = np.nonzero((digits > 7.9) & (np.abs(digits - digits.round()) < 1e-5) & (self.variance > 1e10))
        coded = coded[np.argsort(share[coded])]
        is_same = np.diff(share[coded]) < 1e-4 * share[coded[1:]]
        return np.isin(np.arange(len(code)), [coded[:-1][is_same], coded[1:][is_same]])

    def penalty_scale(self, design: DesignInfo, standardize: bool) -> Floats:
        """Coefficients are multiplied by this before they are penalised."""
        return np.where(design.is_numeric & standardize & (self.variance > 0), np.sqrt(self.variance), 1.0)

    def free(self, design: DesignInfo, intercept: bool, penalised: bool) -> Mask:
        """All but constant columns and, without a penalty, the first level of each categorical column."""
        free = (self.variance > 0) | (not intercept and self.mean != 0)
        # Without an intercept, the first categorical column's levels stand in for one.
        bases = zip(design.categorical, design.base_slots(self.mean), strict=True)
        free[[] if penalised else [slot for term, slot in bases if not term.is_shrunk][not intercept :]] = False
        return free

    def fill_unseen(self, design: DesignInfo, slopes: Floats, separated: Mask | None = None) -> None:
        """Give levels without training weight the weighted mean effect; `slopes` is (..., width).

        Levels that are `separated` have no finite effect to average.
        """
        design.fill_unseen(slopes, self.mean, separated)
