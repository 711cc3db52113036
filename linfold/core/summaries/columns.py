"""Means and variances of the design's columns, and what they imply for its coefficients."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from linfold.core.design.design_info import DesignInfo
from linfold.core.summaries.moments import Moments
from linfold.core.types import Floats, Mask


@dataclass(frozen=True, eq=False)
class Columns:
    """The design's columns over one problem's rows."""

    weight: float
    mean: Floats
    variance: Floats

    @staticmethod
    def of(moments: Moments, layout: DesignInfo) -> Columns:
        pooled = replace(moments, scatter=moments.squares).pooled()
        design = slice(len(pooled.scatter) - layout.width, None)
        return Columns(pooled.total, pooled.mean[0, design], pooled.variance[design])

    @staticmethod
    def mixture(parts: Sequence[Columns]) -> Columns:
        if len(parts) == 1:
            return parts[0]
        weights, means = np.array([part.weight for part in parts]), np.array([part.mean for part in parts])
        shares, gaps = weights / weights.sum(), means - means[0]
        variance = shares @ (np.array([part.variance for part in parts]) + (gaps - shares @ gaps) ** 2)
        return Columns(float(weights.sum()), means[0] + shares @ gaps, variance)

    def centre(self, layout: DesignInfo) -> Floats:
        """What to subtract so that products keep their digits: the means of dense and nearly full sparse columns."""
        is_shifted = layout.is_numeric & (self.variance > 0) & (self.mean**2 > 100 * self.variance)
        is_shifted[: len(layout.dense)] = True
        return self.mean * is_shifted

    def penalty_scale(self, layout: DesignInfo, standardize: bool) -> Floats:
        """Coefficients are multiplied by this before they are penalised."""
        return np.where(layout.is_numeric & standardize & (self.variance > 0), np.sqrt(self.variance), 1.0)

    def free(self, layout: DesignInfo, intercept: bool, penalised: bool) -> Mask:
        """All but constant columns and, without a penalty, the first level of each categorical column."""
        free = (self.variance > 0) | (not intercept and self.mean != 0)
        # Without an intercept, the first categorical column's levels stand in for one.
        free[[] if penalised else layout.base_slots(self.mean)[not intercept :]] = False
        return free

    def fill_unseen(self, layout: DesignInfo, slopes: Floats, separated: Mask | None = None) -> None:
        """Give levels without training weight the weighted mean effect; `slopes` is (..., width).

        Levels that are `separated` have no finite effect to average.
        """
        for slots in layout.level_slots:
            shares, effects = self.mean[slots], slopes[..., slots]
            counted = shares
            if separated is not None and (finite := shares * ~separated[slots]).sum() > 0.5:
                counted = finite / finite.sum()
            effects[..., shares <= 0] = (effects @ counted)[..., None]
