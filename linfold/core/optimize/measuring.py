"""Decides when new curvature is worth its cost, and in which precision."""

from dataclasses import dataclass, field
from math import inf, log

from linfold.core.optimize.curvature import Curvature, curvature_cost
from linfold.core.optimize.directions import Step
from linfold.core.optimize.iteration import Progress
from linfold.core.recipe import Recipe
from linfold.core.summaries.derivatives import Want
from linfold.core.types import Floats

DEAR = 16
"""Curvature that costs this many gradient passes, as a softmax's does, is measured as seldom as can be."""
ROUGH_CONDITION = 1e4


@dataclass
class Gauge:
    """The curvature that steers a descent, and how far it can be trusted."""

    curvature: Curvature
    measured_at: Floats
    share: float = 1.0
    """Of the rows, that it was measured on."""
    is_fresh: bool = True
    """It was measured at the descent's present point."""
    decrements: list[float] = field(default_factory=list)
    """Of the steps that it has steered."""


class Measuring:
    def __init__(self, progress: Progress, recipe: Recipe, is_newton: bool) -> None:
        self.tolerance, self.is_newton = recipe.tolerance, is_newton
        objective = progress.objective
        # With an L1 penalty and few rows, solving for a step costs more than measuring the curvature does.
        is_free = recipe.solver == "newton" or (objective.has_l1 and progress.rows < 10 * len(objective.free))
        self.cost = 0 if is_free else curvature_cost(progress.structure)
        self.is_dear = self.cost >= DEAR
        self.may_be_rough = self.cost > 0.5 and 1e-6 < objective.spread.min() <= objective.spread.max() < 1e9

    def is_due(self, step: Step, gauge: Gauge) -> bool:
        """Whether new curvature at the end of this step is the quicker way to the optimum."""
        drift, age = step.distance_from(gauge.measured_at), len(gauge.decrements) - 1
        if not self.is_newton:
            return drift > 0.3
        if drift > (0.5 if self.is_dear else 0.2):
            return True
        # Old curvature converges linearly: at first about as fast as it is off, later at the rate seen so far.
        rate = max(drift, 1e-9)
        if age:
            rate = (abs(step.decrement) / max(gauge.decrements[0], 1e-300) + 1e-300) ** (0.5 / age)
        needed = log(self.tolerance * gauge.share / 4 / max(step.size, 1e-300))
        passes_left = needed / log(rate) if rate < 1 else inf
        return age >= self.cost // DEAR and passes_left > (2 + self.cost if self.cost else 1)

    def precision(self, known: Curvature) -> Want:
        return Want.ROUGH if self.may_be_rough and known.condition < ROUGH_CONDITION else Want.EXACT
