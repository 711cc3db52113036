"""The loss of a generalised linear model: any family through any link."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
from scipy.special import xlogy

from linfold.core.block import Block
from linfold.core.data.checks import check_targets
from linfold.core.design.design_info import DesignInfo
from linfold.core.jit import kernel
from linfold.core.losses.elementary import exp_of_negative, log1p_of_positive
from linfold.core.losses.families import TINY, Binomial, Family, Tweedie, family_named
from linfold.core.losses.links import BINOMIAL_LOSSES, LINKS, Mean
from linfold.core.losses.loss import Loss, RowDerivatives
from linfold.core.recipe import FamilyName, LinkName
from linfold.core.types import Floats
from linfold.errors import InputError


def default_link(family: FamilyName) -> LinkName:
    return "identity" if family == "gaussian" else "logit" if family == "binomial" else "log"


@dataclass(frozen=True)
class GLMLoss(Loss):
    name: FamilyName
    link: LinkName
    power: float | None = None
    information: Literal["observed", "expected"] | None = None
    """Which curvature to give. Solvers get the observed one only where it is never negative."""
    barrier: float = 0.0
    """The weight of a logarithmic barrier, which keeps each row's predictor off the bounds."""
    barrier_reach: float = 1.0
    """The distance from a bound past which the barrier fades."""
    is_clipped: bool = False
    """For held-out rows, whose means no fit can keep in range: count them at its end."""

    @cached_property
    def family(self) -> Family:
        return family_named(self.name, self.power)

    @property
    def has_exact_hessian(self) -> bool:
        return self.information == "observed" if self.information else self.family.is_convex(self.link)

    @property
    def can_separate(self) -> bool:
        is_positive = isinstance(self.family, Tweedie) and self.family.power >= 2
        return self.link != "identity" and not (is_positive and self.link in ("log", "inverse"))

    @property
    def bounds(self) -> tuple[float, float]:
        if isinstance(self.family, Binomial):
            known = {"identity": (0.0, 1.0), "log": (-np.inf, 0.0), "inverse": (1.0, np.inf)}
            return known.get(self.link, (-np.inf, np.inf))
        is_bounded = self.link in ("identity", "inverse") and self.family != Tweedie(0)
        return 0.0 if is_bounded else -np.inf, np.inf

    @property
    def has_edge(self) -> bool:
        """Whether the loss can be finite at a bound, so that the optimum may lie there."""
        if isinstance(self.family, Binomial) or not np.isfinite(self.bounds).any():
            return bool(np.isfinite(self.bounds).any())
        power = self.family.power if isinstance(self.family, Tweedie) else 1
        return power < 2 if self.link == "identity" else power > 2

    def mean(self, predictor: Floats) -> Mean:
        with np.errstate(over="ignore", divide="ignore"):
            return LINKS[self.link].mean(predictor)

    def derivatives(self, predictor: Floats, target: Floats, weight: Floats) -> RowDerivatives:
        if self.name in ("poisson", "quasipoisson") and self.link == "log":
            fused = np.empty((3, *predictor.shape))
            _poisson(predictor.ravel(), target.ravel(), weight.ravel(), *fused.reshape(3, -1))
            return RowDerivatives(*fused)
        # A trial step may leave the family's range. The loss is then infinite, and the step is shortened.
        with np.errstate(all="ignore"):
            if self.is_clipped:
                predictor = np.clip(predictor, self.bounds[0] + 1e-15, self.bounds[1] - 1e-15)
            terms = [weight * term for term in self._unit_derivatives(predictor, target)]
            for bound, sign in zip(self.bounds, (1, -1), strict=True):
                if self.barrier and np.isfinite(bound):
                    terms = list(map(np.add, terms, self._barrier_derivatives(sign * (predictor - bound), sign)))
        # Rows that do not count may be out of range.
        return RowDerivatives(*(terms if weight.all() else (np.where(weight > 0, term, 0) for term in terms)))

    def _unit_derivatives(self, predictor: Floats, target: Floats) -> RowDerivatives:
        if self.name == "binomial" and self.link in BINOMIAL_LOSSES and self.has_exact_hessian:
            return self._binomial_derivatives(predictor, target)
        if self.link == "log" and isinstance(self.family, Tweedie) and self.family.power > 1:
            return self._tweedie_derivatives(predictor, target, self.family.power)
        mean = self.mean(predictor)
        variance, variance_slope = self.family.variance(mean)
        ratio = mean.slope / np.maximum(variance, TINY)
        error = mean.value - target
        if mean.complement is not None:
            error = np.where(target == 1, -mean.complement, error)
        hessian = mean.slope
        if self.has_exact_hessian:
            hessian = hessian + error * (mean.bend - ratio * variance_slope)
        hessian = ratio * hessian
        if self.information != "observed" or self.family.is_convex(self.link):
            hessian = np.maximum(hessian, 0)
        # Where the variance underflows the derivatives are lost, which only a perfect prediction can afford.
        loss = np.where((variance <= TINY) & (np.abs(error) > 1e-100), np.inf, self.family.half_deviance(target, mean))
        return RowDerivatives(loss, ratio * error, hessian)

    def _binomial_derivatives(self, predictor: Floats, target: Floats) -> RowDerivatives:
        outcomes = zip(*BINOMIAL_LOSSES[self.link](predictor), strict=True)
        loss, gradient, hessian = (target * success + (1 - target) * failure for success, failure in outcomes)
        return RowDerivatives(loss + xlogy(target, target) + xlogy(1 - target, 1 - target), gradient, hessian)

    def _tweedie_derivatives(self, predictor: Floats, target: Floats, p: float) -> RowDerivatives:
        """For the log link, without the mean itself, whose powers overflow long before these do."""
        first = np.exp((2 - p) * predictor)
        second = np.where(target > 0, target * np.exp((1 - p) * predictor), 0)
        if p == 2:
            loss = predictor - np.log(target) + second - 1
        else:
            loss = target ** (2 - p) / ((1 - p) * (2 - p)) - second / (1 - p) + first / (2 - p)
        hessian = (2 - p) * first + (p - 1) * second if self.has_exact_hessian else first
        return RowDerivatives(loss, first - second, hessian)

    def _barrier_derivatives(self, distance: Floats, sign: int) -> RowDerivatives:
        """−log(1 − exp(−d)) is −log d near the bound, but does not drive far rows further away."""
        scaled = np.maximum(distance, 0) / self.barrier_reach
        odds, unit = 1 / np.expm1(scaled), self.barrier / self.barrier_reach
        hessian = unit * odds * (1 + odds) / self.barrier_reach
        return RowDerivatives(self.barrier * np.log1p(odds), -sign * unit * odds, hessian)

    def fit_intercept_only(self, mean: Floats) -> Floats:
        with np.errstate(all="ignore"):
            intercept = LINKS[self.link].predictor(mean)
        if not np.isfinite(intercept).all():
            raise InputError(
                f"The target's mean is {mean[0]:g}, which the {self.link} link cannot reach: "
                "check the target, or choose another family or link."
            )
        return intercept

    def check(self, block: Block, design: DesignInfo) -> None:
        check_targets(block, design, self.family.allows, f"the {self.name} family needs targets {self.family.range}")


@kernel
def _poisson(
    predictor: Floats, target: Floats, weight: Floats, loss: Floats, gradient: Floats, hessian: Floats
) -> None:
    """The commonest GLM, whose rows are often so narrow that the general formulas would be most of a pass."""
    for i in range(len(predictor)):
        small = exp_of_negative(-abs(predictor[i]))
        mean = small if predictor[i] < 0 else 1.0 / small
        loss[i] = weight[i] * (mean - target[i] * (1.0 + predictor[i]))
        gradient[i], hessian[i] = weight[i] * (mean - target[i]), weight[i] * mean
    for i in range(len(predictor)):
        size = log1p_of_positive(max(target[i], 1.0 / max(target[i], TINY)) - 1.0)
        loss[i] += weight[i] * target[i] * (size if target[i] > 1 else -size)  # y log y
