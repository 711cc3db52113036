"""The loss of a generalised linear model: any family through any link."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from linfold.core.block import Block
from linfold.core.checks import check_targets
from linfold.core.jit import kernel
from linfold.core.layout import Layout
from linfold.core.losses.elementary import exp_of_negative, log1p_of_positive
from linfold.core.losses.families import TINY, Family, family_named
from linfold.core.losses.links import LINKS, Mean
from linfold.core.losses.loss import Terms
from linfold.core.recipe import FamilyName, LinkName
from linfold.core.types import Floats
from linfold.errors import InputError


def default_link(family: FamilyName) -> LinkName:
    return "identity" if family == "gaussian" else "logit" if family == "binomial" else "log"


@dataclass(frozen=True)
class GLMLoss:
    name: FamilyName
    link: LinkName
    power: float | None = None
    information: Literal["observed", "expected"] | None = None
    """Which curvature to give. Solvers get the observed one only where it is never negative."""
    outputs = 1

    @cached_property
    def family(self) -> Family:
        return family_named(self.name, self.power)

    @property
    def has_exact_curvature(self) -> bool:
        return self.information == "observed" if self.information else self.family.is_convex(self.link)

    @property
    def can_separate(self) -> bool:
        return self.link != "identity"

    def mean(self, predictor: Floats) -> Mean:
        with np.errstate(over="ignore", divide="ignore"):
            return LINKS[self.link].mean(predictor)

    def terms(self, predictor: Floats, target: Floats, weight: Floats) -> Terms:
        if (self.name, self.link) == ("poisson", "log"):
            fused = np.empty((3, *predictor.shape))
            _poisson(predictor.ravel(), target.ravel(), weight.ravel(), *fused.reshape(3, -1))
            return Terms(*fused)
        # A trial step may leave the family's range. The loss is then infinite, and the step is shortened.
        with np.errstate(all="ignore"):
            mean = self.mean(predictor)
            variance, variance_slope = self.family.variance(mean)
            ratio = mean.slope / np.maximum(variance, TINY)
            error = mean.value - target
            if mean.complement is not None:
                error = np.where(target == 1, -mean.complement, error)
            curvature = mean.slope
            if self.has_exact_curvature:
                curvature = curvature + error * (mean.bend - ratio * variance_slope)
            curvature = ratio * curvature if self.information else np.maximum(ratio * curvature, 0)
            terms = (self.family.half_deviance(target, mean), ratio * error, curvature)
            if not weight.all():  # rows that do not count may be out of range
                return Terms(*(np.where(weight > 0, weight * term, 0) for term in terms))
            return Terms(*(weight * term for term in terms))

    def start(self, mean: Floats) -> Floats:
        with np.errstate(all="ignore"):
            start = LINKS[self.link].predictor(mean)
        if not np.isfinite(start).all():
            raise InputError(
                f"The target's mean is {mean[0]:g}, which the {self.link} link cannot reach: "
                "check the target, or choose another family or link."
            )
        return start

    def check(self, block: Block, layout: Layout) -> None:
        remedy = f"the {self.name} family needs targets {self.family.range}"
        check_targets(block, layout, self.family.allows, remedy)


@kernel
def _poisson(
    predictor: Floats, target: Floats, weight: Floats, value: Floats, slope: Floats, curvature: Floats
) -> None:
    """The commonest GLM, whose rows are often so narrow that the general formulas would be most of a pass."""
    for i in range(len(predictor)):
        small = exp_of_negative(-abs(predictor[i]))
        mean = small if predictor[i] < 0 else 1.0 / small
        value[i] = weight[i] * (mean - target[i] * (1.0 + predictor[i]))
        slope[i], curvature[i] = weight[i] * (mean - target[i]), weight[i] * mean
    for i in range(len(predictor)):
        size = log1p_of_positive(max(target[i], 1.0 / max(target[i], TINY)) - 1.0)
        value[i] += weight[i] * target[i] * (size if target[i] > 1 else -size)  # y log y
