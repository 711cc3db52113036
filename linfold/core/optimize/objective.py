"""One problem at one penalty: which coefficients are free, and what they cost."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from linfold.core.design.design_info import DesignInfo
from linfold.core.recipe import Recipe
from linfold.core.summaries.columns import ColumnStats
from linfold.core.types import Floats, Mask


@dataclass(frozen=True, eq=False)
class Objective:
    """Summed loss + Σ l1 |θ| + Σ l2 θ²/2, over θ = (intercept, slopes) for each output in turn."""

    columns: ColumnStats
    free: Mask
    l1: Floats
    l2: Floats
    spread: Floats
    """How far each column moves the predictor, typically."""
    outputs: int = 1

    @staticmethod
    def of(
        columns: ColumnStats, scale: Floats, design: DesignInfo, recipe: Recipe, alpha: float, outputs: int = 1
    ) -> Objective:
        penalty = recipe.penalty
        strength = alpha if penalty.per_weight else alpha * columns.weight
        spread = np.sqrt(columns.variance + (0 if recipe.intercept else columns.mean**2))

        def per_coefficient(intercept: float, slopes: Floats | Mask) -> Floats:
            return np.concatenate([np.array([intercept], slopes.dtype), slopes] * outputs)

        return Objective(
            columns,
            per_coefficient(recipe.intercept, columns.free(design, recipe.intercept, alpha > 0)).astype(bool),
            per_coefficient(0, strength * penalty.l1_ratio * scale),
            per_coefficient(0, strength * (1 - penalty.l1_ratio) * scale**2),
            per_coefficient(1, np.where(spread > 0, spread, 1)),
            outputs,
        )

    @cached_property
    def has_l1(self) -> bool:
        return bool(self.l1.any())

    @property
    def is_penalised(self) -> bool:
        return self.has_l1 or bool(self.l2.any())

    def penalty(self, theta: Floats) -> float:
        return float((self.l1 @ np.abs(theta) if self.has_l1 else 0) + self.l2 @ theta**2 / 2)

    def slope(self, theta: Floats, gradient: Floats, target: Floats) -> float:
        """The change on the way to `target`, were the smooth part as straight as its `gradient` at θ."""
        l1_change = self.l1 @ (np.abs(target) - np.abs(theta)) if self.has_l1 else 0
        return float(gradient @ (target - theta) + l1_change)

    def steepest(self, theta: Floats, gradient: Floats) -> Floats:
        """The smallest subgradient."""
        if not self.has_l1:
            return gradient
        return np.where(
            theta != 0, gradient + self.l1 * np.sign(theta), gradient - np.clip(gradient, -self.l1, self.l1)
        )

    def balanced(self, theta: Floats) -> Floats:
        """Adding a constant to a softmax's coefficients of one column changes no probability: add the cheapest."""
        if self.outputs == 1:
            return theta
        by_class = theta.reshape(self.outputs, -1)
        l1, l2 = self.l1[: by_class.shape[1]], self.l2[: by_class.shape[1]]
        # The best lies at a coefficient or at the stationary point of a piece between two, and is the median of all.
        tilt = np.linspace(-1, 1, self.outputs + 1)[:, None].round(12)
        ratio = np.divide(l1, l2, out=np.where(l1 > 0, 1e300, 0), where=l2 > 0)
        stationary = by_class.mean(axis=0) * ((l2 > 0) | (l1 == 0)) + tilt * ratio
        return (by_class - np.median(np.vstack([by_class, stationary]), axis=0)).ravel()  # type: ignore[no-any-return]

    def error_scale(self, theta: Floats) -> Floats:
        """What each coefficient's error is measured against: the largest coefficient, raw and standardised."""
        size = np.abs(theta)
        return np.minimum(size.max(), (size * self.spread).max() / self.spread) + 1e-300  # type: ignore[no-any-return]
