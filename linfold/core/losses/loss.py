"""What the likelihood solvers know about a model."""

from math import inf
from typing import NamedTuple

from linfold.core.block import Block
from linfold.core.design.design_info import DesignInfo
from linfold.core.types import Floats


class RowDerivatives(NamedTuple):
    """Half the unit deviance and its derivatives in the linear predictor, each times the row's weight."""

    loss: Floats
    """(rows, problems)"""
    gradient: Floats
    """(rows, problems × outputs)"""
    hessian: Floats
    """(rows, problems × outputs); negative only where the observed curvature was asked for."""


class Loss:
    outputs: int = 1
    """Linear predictors per problem."""

    @property
    def has_exact_hessian(self) -> bool:
        """False where the loss is not convex, and the expected curvature stands in."""
        return True

    @property
    def can_separate(self) -> bool:
        """Whether the loss can approach its infimum as the predictor runs to infinity."""
        return True

    @property
    def bounds(self) -> tuple[float, float]:
        """The predictors between which the mean is in the family's range."""
        return -inf, inf

    def derivatives(self, predictor: Floats, target: Floats, weight: Floats) -> RowDerivatives:
        """`target` and `weight` are (rows, problems). May overwrite `predictor`."""
        raise NotImplementedError

    def fit_intercept_only(self, mean: Floats) -> Floats:
        """The intercepts that fit a mean target, or for several outputs the class shares."""
        raise NotImplementedError

    def check(self, block: Block, design: DesignInfo) -> None:
        """Refuse targets outside the family's range."""
