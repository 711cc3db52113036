"""Quasi-Newton minimisation: L-BFGS on top of a Hessian from a sample or from an earlier point.

It reports convergence only where that is certain. Otherwise it stops, and `Newton` finishes the fit.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import inf, isfinite, log

import numpy as np

from linfold.core.linalg.tile import Grams
from linfold.core.losses.logistic import Logistic
from linfold.core.optimize.convergence import FirstOrderConvergence, HandoverToNewton, QuasiNewtonConvergence
from linfold.core.optimize.hessian import (
    FactoredHessian,
    HessianEstimate,
    Step,
    hessian_cost,
    is_complete,
    newton_step,
    suits_single_precision,
)
from linfold.core.optimize.lockstep import Passes, Point, Progress, Status, backtracking_factor
from linfold.core.optimize.objective import Objective
from linfold.core.recipe import Recipe
from linfold.core.summaries.derivatives import HessianPrecision
from linfold.core.types import Floats, Mask

MEMORY = 12
COSTLY = 16
"""Curvature that costs this many gradient passes, as a softmax's does, is measured as seldom as can be."""
SINGLE_PRECISION_CONDITION = 1e4
DAMPING = 1e-7
MOST_LENGTH_GROWTH = 3
"""A search starts at no more than this many times the last length, since outliers make step after step overshoot."""


class LBFGS:
    """Limited-memory BFGS on top of a curvature. Without memory it is gradient descent, Barzilai–Borwein scaled."""

    def __init__(self, objective: Objective, remembers: bool) -> None:
        self.objective, self.outputs, self.remembers = objective, objective.outputs, remembers
        self.pairs: deque[tuple[Floats, Floats]] = deque(maxlen=MEMORY if remembers else 1)
        """Recent moves, and how each changed the gradient."""

    def step(self, theta: Floats, gradient: Floats, hessian: FactoredHessian, held: Mask) -> Step:
        if self.objective.has_l1 and hessian.is_complete:
            return newton_step(theta, gradient, hessian)
        direction = self._direction(theta, gradient, hessian, held)
        return Step.to(self.advance(theta, direction, hessian), theta, gradient, self.objective, direction)

    def _direction(self, theta: Floats, gradient: Floats, hessian: FactoredHessian, held: Mask) -> Floats:
        free, l1 = self.objective.free, self.objective.l1
        if held.any():
            pairs = [(step * ~held, change * ~held) for step, change in self.pairs]
            return -self._two_loops(gradient * ~held, pairs, hessian) * ~held
        if not self.objective.has_l1:
            return self._level(-self._two_loops(gradient, list(self.pairs), hessian), slice(None))
        # Orthant-wise: a smooth problem in the coefficients that are off zero or pulled off it.
        slope = self.objective.steepest(theta, gradient)
        moving = free & ((theta != 0) | (slope != 0))
        pairs = [(step * moving, change * moving) for step, change in self.pairs]
        direction = -self._two_loops(slope, pairs, hessian) * moving
        direction[(theta == 0) & (l1 > 0) & (direction * slope >= 0)] = 0
        return self._level(direction, slice(1))

    def advance(self, theta: Floats, step: Floats, hessian: FactoredHessian) -> Floats:
        """θ + step, where orthant-wise steps stop at zero."""
        moved = theta + step
        if self.objective.has_l1 and not hessian.is_complete:
            moved[(moved * theta < 0) & (self.objective.l1 > 0)] = 0
        return moved

    def _level(self, direction: Floats, slots: slice) -> Floats:
        """Keep a softmax's coefficients summing to zero over the classes, as they do at the optimum."""
        if self.outputs > 1:
            by_class = direction.reshape(self.outputs, -1)[:, slots]
            by_class -= by_class.mean(axis=0)
        return direction

    def _two_loops(self, gradient: Floats, pairs: list[tuple[Floats, Floats]], hessian: FactoredHessian) -> Floats:
        convex = [(step, change, bend) for step, change in pairs if (bend := step @ change) > 0]
        scale = 1.0
        if convex and not hessian.is_complete:
            _, change, bend = convex[-1]
            scale = float(bend) / max(float(change @ hessian.solve(change)), 1e-300)
        convex = convex if self.remembers else []
        gradient, shares = gradient.copy(), []
        for step, change, bend in reversed(convex):
            shares.append(step @ gradient / bend)
            gradient -= shares[-1] * change
        direction = scale * hessian.solve(gradient)
        for step, change, bend in convex:
            direction += (shares.pop() - change @ direction / bend) * step
        return direction


class HessianRefresh:
    """Decides when a new Hessian is worth its cost, and in which precision."""

    def __init__(self, progress: Progress, recipe: Recipe, is_newton: bool) -> None:
        self.tolerance, self.is_newton = recipe.tolerance, is_newton
        objective = progress.objective
        # With an L1 penalty and few rows, solving for a step costs more than measuring the curvature does.
        is_free = recipe.solver == "newton" or (objective.has_l1 and progress.rows < 10 * len(objective.free))
        self.cost = 0 if is_free else hessian_cost(progress.structure)
        self.is_costly = self.cost >= COSTLY
        self.may_use_single = self.cost > 0.5 and suits_single_precision(objective.spread)

    def is_due(self, step: Step, estimate: HessianEstimate) -> bool:
        """Whether new curvature at the end of this step is the quicker way to the optimum."""
        drift, age = step.distance_from(estimate.measured_at), len(estimate.decrements) - 1
        if not self.is_newton:
            return drift > 0.3
        if drift > (0.5 if self.is_costly else 0.2):
            return True
        # Old curvature converges linearly: at first about as fast as it is off, later at the rate seen so far.
        rate = max(drift, 1e-9)
        if age:
            rate = (abs(step.decrement) / max(estimate.decrements[0], 1e-300) + 1e-300) ** (0.5 / age)
        needed = log(self.tolerance * estimate.share / 4 / max(step.size, 1e-300))
        passes_left = needed / log(rate) if rate < 1 else inf
        return age >= self.cost // COSTLY and passes_left > (2 + self.cost if self.cost else 1)

    def precision(self, known: FactoredHessian) -> HessianPrecision:
        is_enough = self.may_use_single and known.condition < SINGLE_PRECISION_CONDITION
        return HessianPrecision.SINGLE if is_enough else HessianPrecision.DOUBLE


@dataclass(frozen=True, eq=False)
class Start:
    theta: Floats
    null: Floats
    """The null model, to fall back on. A cold start has this very array as `theta`."""
    null_loss: float | None = None
    grams: Grams | None = None
    """Curvature near `theta`, estimated from a `share` of the rows."""
    share: float = 1.0
    values: Sequence[float] = ()
    """The objective at each pass over all the rows that was made on the way here."""


def first_logistic_length(mean_decrement: Floats | float) -> Floats:
    """From the null model, Newton's step is LDA's answer times 1 − R², and R² is the mean decrement."""
    return np.asarray(1 / np.maximum(1 - mean_decrement, 0.2))


class QuasiNewton:
    """Newton's method, which measures new curvature only when that is the quicker way to the optimum.

    Where the whole Hessian is out of reach, the same loop is L-BFGS or gradient descent, preconditioned by
    the part that the design keeps.
    """

    estimate: HessianEstimate
    """Set by `run` at the first point whose objective is finite."""

    def __init__(self, progress: Progress, recipe: Recipe, start: Start, has_successor: bool = True) -> None:
        self.progress, self.recipe, self.start = progress, recipe, start
        self.structure, self.objective = structure, objective = progress.structure, progress.objective
        self.lbfgs = LBFGS(objective, remembers=recipe.solver != "gd")
        self.is_newton = is_complete(structure, objective.has_l1) and structure.loss.has_exact_hessian
        self.can_saturate = structure.loss.can_separate and not objective.has_l1
        self.refresh = HessianRefresh(progress, recipe, self.is_newton)
        without_hessian = HandoverToNewton if has_successor else FirstOrderConvergence
        self.convergence = (QuasiNewtonConvergence if self.is_newton else without_hessian)(progress, recipe.tolerance)
        self.length = 1.0

    def run(self, most_passes: float = inf) -> Passes[None]:
        progress = self.progress
        progress.status = Status.UNFINISHED
        here: Point | None = (yield from self._begin_warm()) or (yield from self._begin_at_null())
        while here is not None and len(progress.values) < most_passes:
            progress.theta, progress.loss = here.theta, here.loss
            step = self.lbfgs.step(here.theta, here.gradient, self.estimate.hessian, self.convergence.held)
            self.estimate.decrements.append(step.decrement)
            if status := self._status(here, step):
                progress.status = status
                if status is Status.CONVERGED and not any(map(isfinite, self.structure.loss.bounds)):
                    progress.theta = step.target  # within the tolerance of a checked point, and nearer still
                return
            there = yield from self._search(here, step, self.recipe.solver != "gd" and self._should_refresh(step))
            if there is None and not self.is_newton and self.lbfgs.pairs:
                there = yield from self._restart(here)
            if there is None:
                progress.status = self.convergence.after_failed_search(here, self.estimate)
            here = there

    def _status(self, here: Point, step: Step) -> Status | None:
        return self.convergence.judge(here, step, self.estimate)

    def _should_refresh(self, step: Step) -> bool:
        return self.convergence.needs_hessian or self.refresh.is_due(step, self.estimate)

    def _begin_warm(self) -> Passes[Point | None]:
        """A start from a sample or an earlier fit may only affect speed, so it must prove itself."""
        start, progress, free = self.start, self.progress, self.objective.free.sum()
        if start.theta is start.null:
            return None
        inherited = self._hessian(start.grams)
        if inherited is not None and (inherited.rank < free or (self.is_newton and self.refresh.cost <= 1)):
            inherited = None  # the sample missed a column, or the real curvature comes almost free
        precision = HessianPrecision.NONE if inherited else HessianPrecision.DOUBLE
        here = yield from progress.evaluate(self.structure, start.theta, precision)
        progress.null_loss = start.null_loss or here.loss
        # A sample's optimum misses by about one row's loss per coefficient, for each row that it stands for.
        noise = free * progress.null_loss / progress.rows / start.share
        if not (here.loss < progress.null_loss + 10 * noise and isfinite(here.value)):
            return None
        if inherited and self.is_newton and self._decrement(here, inherited) > 20 * noise:
            here = yield from progress.evaluate(self.structure, start.theta, HessianPrecision.DOUBLE)
        hessian = self._hessian(here.grams) or inherited
        if hessian is None or self._is_saturated(here, hessian):
            return None
        is_fresh = here.grams is not None
        self.estimate = HessianEstimate(hessian, here.theta, 1.0 if is_fresh else start.share, is_fresh)
        return here

    def _begin_at_null(self) -> Passes[Point | None]:
        here = yield from self.progress.evaluate(self.structure, self.start.null, HessianPrecision.DOUBLE)
        self.progress.theta, self.progress.null_loss = here.theta, here.loss
        if (hessian := self._hessian(here.grams)) is None:
            self.progress.status = Status.INFEASIBLE
            return None
        self.estimate = HessianEstimate(hessian, here.theta)
        return here

    def _hessian(self, grams: Grams | None) -> FactoredHessian | None:
        if grams is None:
            return None
        objective = self.objective
        if not self.is_newton and self.structure.loss.can_separate:
            # A preconditioner need not be exact, and one that follows saturated rows to zero makes steps explode.
            least = DAMPING * min(objective.columns.weight, self.progress.null_loss) * objective.spread**2
            objective = replace(objective, l2=np.maximum(objective.l2, least))
        return FactoredHessian(self.structure, objective, grams)

    def _search(self, here: Point, step: Step, measure: bool) -> Passes[Point | None]:
        """Backtrack along the step until the objective falls enough."""
        progress, known, length = self.progress, self.estimate.hessian, self._first_length(here, step)
        while length > 1e-12:
            theta = self.lbfgs.advance(here.theta, length * step.direction, known)
            precision = self.refresh.precision(known) if measure else HessianPrecision.NONE
            there = yield from progress.evaluate(self.structure, theta, precision)
            hessian = self._hessian(there.grams)
            factor = backtracking_factor(self.objective, here, there, 1e-14 * progress.null_loss)
            if factor == 1 and not (hessian and self._overshoots(there, hessian, step)):
                self._learn(here, there, hessian)
                self.length = length
                return there
            length *= factor if factor < 1 else 0.2
            measure |= self.is_newton and not self.refresh.is_costly
        return None

    def _restart(self, here: Point) -> Passes[Point]:
        """Forget the recent steps, and measure the preconditioner again."""
        self.lbfgs.pairs.clear()
        here = yield from self.progress.evaluate(self.structure, here.theta, HessianPrecision.DOUBLE)
        self.estimate = HessianEstimate(self._hessian(here.grams) or self.estimate.hessian, here.theta)
        return here

    def _first_length(self, here: Point, step: Step) -> float:
        is_first = isinstance(self.structure.loss, Logistic) and here.theta is self.start.null
        if is_first and self.estimate.hessian.is_complete and not self.objective.has_l1:
            return float(first_logistic_length(step.decrement / self.objective.columns.weight))
        is_far = self.is_newton and step.decrement > self.progress.null_loss / self.progress.rows
        return min(MOST_LENGTH_GROWTH * self.length, 1.0) if is_far else 1.0

    def _learn(self, here: Point, there: Point, hessian: FactoredHessian | None) -> None:
        self.lbfgs.pairs.append((there.theta - here.theta, there.gradient - here.gradient))
        self.estimate.is_fresh = False
        if hessian is not None:
            self.estimate = HessianEstimate(hessian, there.theta)
            if self.is_newton:
                self.lbfgs.pairs.clear()

    def _overshoots(self, there: Point, hessian: FactoredHessian, step: Step) -> bool:
        """Reject a long step that saturates the probabilities or lowers the Hessian's rank, whatever it gains."""
        if not self.can_saturate or step.decrement < self.progress.null_loss / self.progress.rows:
            return False
        return (self.is_newton and hessian.rank < self.estimate.hessian.rank) or self._is_saturated(there, hessian)

    def _is_saturated(self, point: Point, hessian: FactoredHessian) -> bool:
        return self.can_saturate and self._decrement(point, hessian) > 10 * self.progress.null_loss

    def _decrement(self, point: Point, hessian: FactoredHessian) -> float:
        slope = self.objective.steepest(point.theta, point.gradient)
        return float(slope @ hessian.solve(slope))
