"""Confidence and prediction intervals, by the delta method on the scale of the link."""

from dataclasses import dataclass
from numbers import Real
from typing import Literal

import numpy as np
from scipy.special import ndtri, stdtrit

from linfold.core.block import Block
from linfold.core.linalg.tile import tiles
from linfold.core.losses.glm import GLMLoss
from linfold.core.prediction.predictor import Predictor
from linfold.core.prediction.rules import Classification, Regression
from linfold.core.types import Floats
from linfold.errors import InputError

WIDEST_STORED = 1000
"""The coefficients whose covariance a model file carries, which then takes 8 MB."""
ESTIMABLE_WITHIN = 1e-6

IntervalFor = Literal["mean", "observation"]


@dataclass(frozen=True, eq=False)
class Uncertainty:
    """Of the coefficients. Its matrices apply to a row as x = [1 | row − centre], which keeps their digits."""

    root: Floats
    """(1 + width, rank): the linear predictor has the variance ‖x · root‖²."""
    aliases: Floats
    """(1 + width, aliased): the training rows determine a prediction only where x · aliases = 0."""
    centre: Floats
    degrees: int | None
    """Of Student's t; None for the normal distribution."""
    noise: float | None
    """Least squares: the variance of an observation of weight 1."""


@dataclass(frozen=True)
class Interval:
    uncertainty: Uncertainty
    level: float
    around: IntervalFor

    def __post_init__(self) -> None:
        if not (isinstance(self.level, Real) and 0 < self.level < 1):
            raise InputError(f"--interval cannot be {self.level!r}. Give a level between 0 and 1, such as 0.95.")
        if self.around not in ("mean", "observation"):
            raise InputError(f"--interval-for cannot be {self.around!r}. Give mean or observation.")
        if self.around == "observation" and self.uncertainty.noise is None:
            raise InputError("An interval for an observation needs least squares. Leave out --interval-for.")

    def bounds(self, predictor: Predictor, block: Block) -> Floats:
        """(rows, 2), for two classes of the positive one's probability. NaN where a row is not estimable."""
        rule, uncertainty = predictor.rule, self.uncertainty
        variance = _variance(predictor, uncertainty, block)
        exposure = block.exposure if predictor.is_rate and block.exposure is not None else np.ones(len(block))
        if self.around == "observation" and uncertainty.noise is not None:
            variance += uncertainty.noise / exposure
        margin = critical_value(self.level, uncertainty.degrees) * np.sqrt(variance)
        linear = np.concatenate(list(predictor.linear(block)))
        ends = linear + margin[:, None] * [-1, 1]
        assert isinstance(rule, Regression | Classification) and rule.link is not None
        loss = rule.loss if isinstance(rule, Regression) else GLMLoss("binomial", rule.link)
        if rule.link == "inverse":  # its mean is unbounded where the predictor reaches 0
            ends = np.where(ends * linear < 0, 0 * linear, ends)
        means = np.sort(loss.mean(np.clip(ends, *loss.bounds)).value, axis=1)
        if isinstance(rule, Regression) and rule.smearing is not None and self.around == "mean":
            means *= rule.smearing
        return np.asarray(means * exposure[:, None])


def critical_value(level: float, degrees: int | None) -> float:
    return float(ndtri((1 + level) / 2) if degrees is None else stdtrit(degrees, (1 + level) / 2))


def _variance(predictor: Predictor, uncertainty: Uncertainty, block: Block) -> Floats:
    root, aliases = map(np.ascontiguousarray, (uncertainty.root, uncertainty.aliases))
    variance, outputs = np.empty(len(block)), max(root.shape[1], aliases.shape[1])
    for tile in tiles(block, predictor.design, np.arange(len(block)), 1, uncertainty.centre[None], outputs=outputs):
        tile.dense[:, 0] = 1
        spread = tile.times(root)
        is_estimable = (np.abs(tile.times(aliases)) <= ESTIMABLE_WITHIN).all(axis=1)
        variance[tile.rows] = np.where(is_estimable, np.einsum("ij,ij->i", spread, spread), np.nan)
    return variance
