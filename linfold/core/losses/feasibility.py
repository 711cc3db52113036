"""The loss that finds a first point at which every row's mean is in the family's range."""

from dataclasses import dataclass

import numpy as np

from linfold.core.block import Block
from linfold.core.design.design_info import DesignInfo
from linfold.core.losses.loss import Terms
from linfold.core.types import Floats


@dataclass(frozen=True)
class Infeasibility:
    """Half the squared distance of each predictor from the interval [low, high]."""

    low: float
    high: float
    outputs = 1
    has_exact_curvature = True
    can_separate = False
    bounds = (-np.inf, np.inf)

    def terms(self, predictor: Floats, target: Floats, weight: Floats) -> Terms:
        excess = (predictor - np.clip(predictor, self.low, self.high)) * (weight > 0)
        # A trace of curvature inside makes the step the one that moves those rows least.
        return Terms(excess**2 / 2, excess, np.where(excess != 0, 1.0, 1e-10) * (weight > 0))

    def start(self, mean: Floats) -> Floats:
        return np.clip(mean, self.low, self.high)

    def check(self, block: Block, design: DesignInfo) -> None:
        """Targets play no part."""
