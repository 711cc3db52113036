"""The quick way to a likelihood's optimum: quasi-Newton steps, with curvature from a sample or an earlier point.

It claims convergence only where that is plain. Where there is any doubt it stops, and leaves the rest to `Newton`.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from math import inf, isfinite

import numpy as np

from linfold.core.linalg.tile import Grams
from linfold.core.losses.logistic import Logistic
from linfold.core.optimize.curvature import Curvature, is_complete
from linfold.core.optimize.directions import Steering, Step
from linfold.core.optimize.iteration import Ending, Passes, Point, Progress, backtracking_factor
from linfold.core.optimize.measuring import Gauge, Measuring
from linfold.core.optimize.stopping import FirstOrderStopping, HandoverStopping, NewtonStopping, Stopping
from linfold.core.recipe import Recipe
from linfold.core.summaries.derivatives import Want
from linfold.core.types import Floats

DAMPING = 1e-7
BOLDNESS = 3
"""A search starts at no more than this many times the last length, since outliers make step after step overshoot."""


@dataclass(frozen=True, eq=False)
class Start:
    theta: Floats
    null: Floats
    """The null model, to fall back on. A cold start has this very array as `theta`."""
    null_loss: float | None = None
    grams: Grams | None = None
    """Curvature near `theta`, estimated from a `share` of the rows."""
    share: float = 1.0


class Descent:
    """Newton's method, which measures new curvature only when that is the quicker way to the optimum.

    Where the whole Hessian is out of reach, the same loop is L-BFGS or gradient descent, preconditioned by
    the part that the design keeps.
    """

    gauge: Gauge
    """Set by `run` at the first point whose objective is finite."""

    def __init__(self, progress: Progress, recipe: Recipe, start: Start, has_successor: bool = True) -> None:
        self.progress, self.recipe, self.start = progress, recipe, start
        self.structure, self.objective = structure, objective = progress.structure, progress.objective
        self.steering = Steering(objective, remembers=recipe.solver != "gd")
        self.is_newton = is_complete(structure, objective.has_l1) and structure.loss.has_exact_curvature
        self.can_saturate = structure.loss.can_separate and not objective.has_l1
        self.measuring = Measuring(progress, recipe, self.is_newton)
        kind = NewtonStopping if self.is_newton else HandoverStopping if has_successor else FirstOrderStopping
        self.stopping: Stopping = kind(progress, recipe.tolerance)
        self.length = 1.0

    def run(self, most_passes: float = inf) -> Passes[None]:
        progress = self.progress
        progress.ending = Ending.UNFINISHED
        here: Point | None = (yield from self._begin_warm()) or (yield from self._begin_at_null())
        while here is not None and len(progress.values) < most_passes:
            progress.theta, progress.loss = here.theta, here.loss
            step = self.steering.step(here.theta, here.gradient, self.gauge.curvature, self.stopping.held)
            self.gauge.decrements.append(step.decrement)
            if ending := self._ending(here, step):
                progress.ending = ending
                if ending is Ending.CONVERGED and not any(map(isfinite, self.structure.loss.bounds)):
                    progress.theta = step.target  # within the tolerance of a checked point, and nearer still
                return
            there = yield from self._search(here, step, self.recipe.solver != "gd" and self._should_measure(step))
            if there is None and not self.is_newton and self.steering.pairs:
                there = yield from self._restart(here)
            if there is None:
                progress.ending = self.stopping.at_dead_end(here, self.gauge)
            here = there

    def _ending(self, here: Point, step: Step) -> Ending | None:
        return self.stopping.judge(here, step, self.gauge)

    def _should_measure(self, step: Step) -> bool:
        return self.stopping.wants_curvature or self.measuring.is_due(step, self.gauge)

    def _begin_warm(self) -> Passes[Point | None]:
        """A start from a sample or an earlier fit may only affect speed, so it must prove itself."""
        start, progress, free = self.start, self.progress, self.objective.free.sum()
        if start.theta is start.null:
            return None
        inherited = self._curvature(start.grams)
        if inherited is not None and (inherited.rank < free or (self.is_newton and self.measuring.cost <= 1)):
            inherited = None  # the sample missed a column, or the real curvature comes almost free
        here = yield from progress.evaluate(self.structure, start.theta, Want.NONE if inherited else Want.EXACT)
        progress.null_loss = start.null_loss or here.loss
        # A sample's optimum misses by about one row's loss per coefficient, for each row that it stands for.
        noise = free * progress.null_loss / progress.rows / start.share
        if not (here.loss < progress.null_loss + 10 * noise and isfinite(here.value)):
            return None
        if inherited and self.is_newton and self._decrement(here, inherited) > 20 * noise:
            here = yield from progress.evaluate(self.structure, start.theta, Want.EXACT)
        curvature = self._curvature(here.grams) or inherited
        if curvature is None or self._is_saturated(here, curvature):
            return None
        is_fresh = here.grams is not None
        self.gauge = Gauge(curvature, here.theta, 1.0 if is_fresh else start.share, is_fresh)
        return here

    def _begin_at_null(self) -> Passes[Point | None]:
        here = yield from self.progress.evaluate(self.structure, self.start.null, Want.EXACT)
        self.progress.theta, self.progress.null_loss = here.theta, here.loss
        if (curvature := self._curvature(here.grams)) is None:
            self.progress.ending = Ending.INFEASIBLE
            return None
        self.gauge = Gauge(curvature, here.theta)
        return here

    def _curvature(self, grams: Grams | None) -> Curvature | None:
        if grams is None:
            return None
        objective = self.objective
        if not self.is_newton and self.structure.loss.can_separate:
            # A preconditioner need not be exact, and one that follows saturated rows to zero makes steps explode.
            least = DAMPING * min(objective.columns.weight, self.progress.null_loss) * objective.spread**2
            objective = replace(objective, l2=np.maximum(objective.l2, least))
        return Curvature(self.structure, objective, grams)

    def _search(self, here: Point, step: Step, measure: bool) -> Passes[Point | None]:
        """Backtrack along the step until the objective falls enough."""
        progress, known, length = self.progress, self.gauge.curvature, self._first_length(here, step)
        while length > 1e-12:
            theta = self.steering.advance(here.theta, length * step.direction, known)
            want = self.measuring.precision(known) if measure else Want.NONE
            there = yield from progress.evaluate(self.structure, theta, want)
            curvature = self._curvature(there.grams)
            factor = backtracking_factor(self.objective, here, there, 1e-14 * progress.null_loss)
            if factor == 1 and not (curvature and self._overshoots(there, curvature, step)):
                self._learn(here, there, curvature)
                self.length = length
                return there
            length *= factor if factor < 1 else 0.2
            measure |= self.is_newton and not self.measuring.is_dear
        return None

    def _restart(self, here: Point) -> Passes[Point]:
        """Forget the recent steps, and measure the preconditioner again."""
        self.steering.pairs.clear()
        here = yield from self.progress.evaluate(self.structure, here.theta, Want.EXACT)
        self.gauge = Gauge(self._curvature(here.grams) or self.gauge.curvature, here.theta)
        return here

    def _first_length(self, here: Point, step: Step) -> float:
        is_first = isinstance(self.structure.loss, Logistic) and here.theta is self.start.null
        if is_first and self.gauge.curvature.is_complete and not self.objective.has_l1:
            # From the null model, Newton's step is LDA's answer times 1 − R², and R² is the mean decrement.
            return 1 / max(1 - step.decrement / self.objective.columns.weight, 0.2)
        is_far = self.is_newton and step.decrement > self.progress.null_loss / self.progress.rows
        return min(BOLDNESS * self.length, 1.0) if is_far else 1.0

    def _learn(self, here: Point, there: Point, curvature: Curvature | None) -> None:
        self.steering.pairs.append((there.theta - here.theta, there.gradient - here.gradient))
        self.gauge.is_fresh = False
        if curvature is not None:
            self.gauge = Gauge(curvature, there.theta)
            if self.is_newton:
                self.steering.pairs.clear()

    def _overshoots(self, there: Point, curvature: Curvature, step: Step) -> bool:
        """Reject a long step that saturates the probabilities or lowers the Hessian's rank, whatever it gains."""
        if not self.can_saturate or step.decrement < self.progress.null_loss / self.progress.rows:
            return False
        return (self.is_newton and curvature.rank < self.gauge.curvature.rank) or self._is_saturated(there, curvature)

    def _is_saturated(self, point: Point, curvature: Curvature) -> bool:
        return self.can_saturate and self._decrement(point, curvature) > 10 * self.progress.null_loss

    def _decrement(self, point: Point, curvature: Curvature) -> float:
        slope = self.objective.steepest(point.theta, point.gradient)
        return float(slope @ curvature.solve(slope))
