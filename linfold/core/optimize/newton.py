"""The sure way to a likelihood's optimum: Newton's method, with the exact Hessian of all the rows at every step.

It finishes whatever the quick descent could not prove, and has a safeguard for each reason why:

- a Gram matrix that has lost its digits is recentred, or replaced by its square root from TSQR;
- aliased coefficients, and those that only perfectly predicted rows determine, are held where they are;
- a loss that is not convex is stepped by its convex part until the whole Hessian is positive definite;
- a mean that could reach the end of its range is kept inside by a logarithmic barrier, which then shrinks away.
"""

from __future__ import annotations

from dataclasses import replace
from math import inf, isfinite, sqrt

import numpy as np

from linfold.core.linalg.factor import EPSILON
from linfold.core.losses.feasibility import Infeasibility
from linfold.core.losses.glm import GLMLoss
from linfold.core.losses.loss import Loss
from linfold.core.optimize.centring import centring_error
from linfold.core.optimize.curvature import Curvature, has_affordable_root
from linfold.core.optimize.directions import Step, newton_step
from linfold.core.optimize.iteration import (
    LOSS_ROUNDING,
    RAPID,
    SATURATION,
    Ending,
    Passes,
    Point,
    Progress,
    backtracking_factor,
)
from linfold.core.summaries.derivatives import HessianStructure, Want
from linfold.core.types import Floats

VANISHED = 1e-8
"""A decrement below this share of one row's loss that still falls slowly comes from saturated rows."""
STEPS_BETWEEN_CHECKS = 5
BARRIER_SHRINKAGE = 30
BARRIER_STAGES = 10
HUGE_SPREAD = 1e12
"""A softmax's classes share one centre. Past this, one that suits some of them can erase a column for the others."""
MOST_RECENTRINGS = 20
MOST_TRIALS = 60
MARGINS = (0.5, 1e-2, 1e-4, 1e-7)
"""How far inside the bounds a first feasible point is sought, as shares of the null model's distance from them."""


class Stopped(Exception):
    def __init__(self, ending: Ending) -> None:
        self.ending = ending


def exact_structure(structure: HessianStructure) -> HessianStructure:
    """With the observed curvature, whatever its sign."""
    loss = structure.loss
    if isinstance(loss, GLMLoss) and not loss.has_exact_curvature:
        return replace(structure, loss=replace(loss, information="observed"), signed=True)
    return structure


class Newton:
    """`null` is the null model about the design's centre."""

    def __init__(
        self, progress: Progress, structure: HessianStructure, null: Floats, mean_target: float, tolerance: float
    ) -> None:
        self.progress, self.first_design, self.null, self.tolerance = progress, structure, null, tolerance
        self.mean_target = mean_target
        self.objective = progress.objective
        """With the coefficients that are held no longer free."""
        self.unaliased = self.objective.free
        self.barrier = 0.0

    @property
    def structure(self) -> HessianStructure:
        return self.progress.structure

    @property
    def typical(self) -> float:
        """The predictor of the mean target."""
        return float(self.structure.loss.start(np.array([self.mean_target]))[0])

    def run(self) -> Passes[None]:
        progress, loss = self.progress, self.first_design.loss
        progress.structure, progress.ending = self.first_design, Ending.UNFINISHED
        try:
            here = yield from self._begin()
            if isinstance(loss, GLMLoss) and loss.has_edge:
                here = yield from self._follow_barrier(here, loss)
            here = yield from self._minimise(here)
            self._check(here)
            progress.ending = Ending.CONVERGED
        except Stopped as stopped:
            progress.ending = stopped.ending

    def _evaluate(self, theta: Floats) -> Passes[Point]:
        return self.progress.evaluate(self.structure, theta, Want.EXACT)

    def _curvature(self, point: Point) -> Curvature:
        """Never indefinite: where the loss is concave in some rows, they count for little."""
        if point.grams is None:
            raise Stopped(Ending.STALLED)
        grams = point.grams[:1] + point.grams[1:] * 0.01 if self.structure.signed else point.grams
        return Curvature(self.structure, self.objective, grams)

    def _step(self, here: Point, curvature: Curvature) -> Step:
        step = newton_step(here.theta, here.gradient, curvature)
        if (
            not self.structure.signed
            or here.grams is None
            or not curvature.deciding(step.target, here.gradient).is_sound
        ):
            return step
        moving = self.objective.free & ((self.objective.l1 == 0) | (here.theta != 0) | (step.target != 0))
        exact = Curvature(self.structure, replace(self.objective, free=moving), here.grams[:1] + here.grams[1:] * -1)
        if exact.rank < curvature.on(moving).rank:
            return step
        exact_step = newton_step(here.theta, here.gradient, exact)
        return exact_step if exact_step.decrement >= step.decrement / 2 else step

    def _begin(self) -> Passes[Point]:
        progress = self.progress
        here = yield from self._evaluate(progress.theta)
        if here.value == inf:
            here = yield from self._feasible_point()
        if not isfinite(progress.null_loss):
            progress.null_loss = here.loss
        return here

    def _feasible_point(self) -> Passes[Point]:
        """Without an intercept, or with offsets, even the null model may put some means out of range."""
        (low, high), theta = self.structure.loss.bounds, self.null
        if not (isfinite(low) or isfinite(high)):  # a pole or an overflow: aim for the mean target
            low, high = sorted([self.typical / 2, self.typical * 2])
        plain = replace(self.objective, l1=0 * self.objective.l1, l2=0 * self.objective.l2)
        helper = replace(self.progress, objective=plain, values=[])
        for margin in np.array(MARGINS) * min(self.typical - low, high - self.typical):
            structure = replace(self.structure, loss=Infeasibility(low + margin, high - margin), signed=False)
            here = yield from helper.evaluate(structure, theta, Want.EXACT)
            for _ in range(MOST_TRIALS):
                if here.grams is None or here.loss < margin**2 / 8:
                    break
                step = newton_step(here.theta, here.gradient, Curvature(structure, plain, here.grams))
                if step.decrement < 1e-10 * here.loss:
                    break
                here = (yield from _search(helper, structure, here, step, 0.0)) or here._replace(grams=None)
            if (found := (yield from self._evaluate(theta := here.theta))).value < inf:
                return found
        raise Stopped(Ending.INFEASIBLE)

    def _follow_barrier(self, here: Point, loss: GLMLoss) -> Passes[Point]:
        """Along the central path, until the barrier moves the coefficients by less than the tolerance."""
        progress, (low, high) = self.progress, loss.bounds
        reach = min(self.typical - low, high - self.typical) if loss.link != "log" else 1.0
        self.barrier, decrements = 0.1 * progress.null_loss / progress.rows, []
        self._use(replace(loss, barrier=self.barrier, barrier_reach=reach))
        here = yield from self._evaluate(here.theta)
        for _ in range(BARRIER_STAGES):
            here = yield from self._minimise(here, enough=0.05 * self.barrier)
            curvature = self._curvature(here)
            self.barrier /= BARRIER_SHRINKAGE
            self._use(replace(loss, barrier=self.barrier, barrier_reach=reach))
            here = yield from self._evaluate(here.theta)
            # The old Hessian gives the path's tangent. The new one would step far past the bound.
            step = newton_step(here.theta, here.gradient, curvature)
            here = (yield from self._search(here, step, curvature)) or here
            decrements.append(step.decrement)
            if step.size < self.tolerance and self.barrier < 1e-7 * progress.null_loss / progress.rows:
                break
        # The barrier's pull costs in proportion to its weight at the edge, and to its square inside.
        progress.is_at_edge = decrements[-1] > self.barrier
        return here

    def _use(self, loss: Loss) -> None:
        self.progress.structure = replace(self.structure, loss=loss)

    def _minimise(self, here: Point, enough: float = 0.0) -> Passes[Point]:
        """To the optimum, or until the decrement is below `enough`."""
        progress, history, steps_to_check = self.progress, _Decrements(), 0
        while True:
            here, curvature, step = yield from self._sound_step(here)
            rounding = _predictor_rounding(here, curvature) ** 2
            is_spent = step.decrement <= min(LOSS_ROUNDING * here.value, 0.01 * self.barrier or inf) + 100 * rounding
            history.add(step.decrement, is_spent)
            is_quadratic = history.is_falling_rapidly and step.size < self.tolerance
            is_noise = history.is_idle or step.decrement <= 1e-28 * progress.null_loss
            is_done = is_spent and (is_quadratic or is_noise)

            has_vanished = is_done or step.decrement < VANISHED * progress.null_loss / progress.rows
            # Rows that a long step has saturated outright leave the convergence quadratic, but lower the rank.
            has_lost_rank = not self.objective.is_penalised and curvature.rank < self.objective.free.sum()
            if self.structure.loss.can_separate and has_vanished and (has_lost_rank or not is_quadratic):
                steps_to_check -= 1
                if steps_to_check < 0:
                    before, free, steps_to_check = here.value, self.objective.free, STEPS_BETWEEN_CHECKS
                    here = yield from self._set_saturated_rows_aside(here)
                    if here.value < before - rounding or (free != self.objective.free).any():
                        history = _Decrements()
                    continue
            if step.decrement < enough:
                return here
            there = None if is_noise and is_done else (yield from self._search(here, step, curvature, is_spent))
            here = there or here
            if is_done or there is None:
                break
        progress.theta, progress.loss = here.theta, here.loss
        if not (is_spent and step.is_solved):
            progress.imprecise = EPSILON * np.abs(here.theta) * self.objective.spread > 1e-4
            raise Stopped(Ending.IMPRECISE if progress.imprecise.any() else Ending.STALLED)
        progress.imprecise = np.abs(step.direction) > 1e-4 * step.yardstick
        return here

    def _search(self, here: Point, step: Step, curvature: Curvature, is_spent: bool = False) -> Passes[Point | None]:
        size = np.abs(here.theta[:: self.structure.width]).max() + 1
        total_curvature = curvature.diagonal[:: self.structure.width].sum()
        rounding = (
            4 * _predictor_rounding(here, curvature) * sqrt(abs(here.value)) + 10 * EPSILON * total_curvature * size
        )
        return _search(self.progress, self.structure, here, step, rounding, 2 if is_spent else MOST_TRIALS)

    def _sound_step(self, here: Point) -> Passes[tuple[Point, Curvature, Step]]:
        """From the same point, with a Hessian that has kept its digits."""
        here = yield from self._recentred(here)
        curvature = self._curvature(here)
        step = self._step(here, curvature)
        # Far from an L1 optimum, more coefficients may contend than the rows can tell apart, and no harm done.
        is_early = self.objective.has_l1 and step.is_solved and step.decrement > 1e-6 * here.value
        if self.structure.with_roots or is_early or curvature.deciding(step.target, here.gradient).is_sound:
            return here, curvature, step
        if not self.objective.is_penalised and self.progress.aliases is None:
            yield from self._hold_aliases()
            return (yield from self._sound_step(here))
        if has_affordable_root(self.structure):
            self.progress.structure = replace(self.structure, with_roots=True)
            return (yield from self._sound_step((yield from self._evaluate(here.theta))))
        return here, curvature, step

    def _recentred(self, here: Point) -> Passes[Point]:
        progress = self.progress
        for _ in range(MOST_RECENTRINGS):
            if (error := centring_error(self.structure, self.objective, self._curvature(here).measured)) is None:
                break
            centre = self.structure.centre + error
            moved = replace(self.structure, centre=centre - self.structure.centre)  # by what float64 made of the error
            progress.theta = moved.centred(here.theta.reshape(-1, self.structure.width))
            progress.structure = replace(self.structure, centre=centre, needs_centring=True)
            here = yield from self._evaluate(progress.theta)
        progress.theta, progress.loss = here.theta, here.loss
        return here

    def _hold_aliases(self) -> Passes[None]:
        """Aliasing is a matter of the columns alone, so it is judged with every row's curvature alike."""
        progress, structure = self.progress, self.first_design
        loss = structure.loss if structure.loss.outputs > 1 else GLMLoss("gaussian", "identity")
        structure = replace(structure, loss=loss, signed=False, with_roots=has_affordable_root(structure))
        point = yield from replace(progress, values=[]).evaluate(structure, 0 * self.null, Want.EXACT)
        if point.grams is None:
            raise Stopped(Ending.STALLED)
        curvature = Curvature(structure, progress.objective, point.grams)
        flat = curvature.null_space()
        progress.aliases = np.reshape([structure.raw(direction) for direction in flat.T], flat.T.shape).T
        self.unaliased = curvature.independent
        self.objective = replace(self.objective, free=self.objective.free & self.unaliased)

    def _set_saturated_rows_aside(self, here: Point) -> Passes[Point]:
        """Rows that are predicted perfectly mean separation, or are outliers whose curvature hides the others'.

        Coefficients that the other rows leave undetermined are held. The other rows' own step is then tried.
        """
        progress, objective, before = self.progress, self.objective, self.structure
        unit = min(1.0, progress.null_loss / objective.columns.weight)
        progress.structure = replace(before, saturation=SATURATION * unit)
        self.objective = replace(objective, free=self.unaliased)
        rest = yield from self._evaluate(here.theta)
        assert rest.grams is not None
        if not objective.is_penalised and _is_a_class_separated(self.structure, rest.grams.diagonal[:, 0]):
            raise Stopped(Ending.SEPARATED)
        rest, curvature, _ = yield from self._sound_step(rest)
        if not objective.is_penalised:
            without_curvature = self.objective.free & (curvature.diagonal == 0)
            progress.separated = without_curvature | curvature.null_space().any(axis=1)
            self.objective = replace(objective, free=curvature.independent)
        step = self._step(rest, self._curvature(rest))
        progress.structure = replace(self.structure, saturation=0.0, with_roots=before.with_roots)
        if step.decrement > VANISHED * progress.null_loss / progress.rows:
            # An outlier that the other rows would put on its wrong side pins its column near zero.
            pinned = replace(self.objective, free=self.objective.free & (step.target * rest.theta >= 0))
            cautious = newton_step(rest.theta, rest.gradient, Curvature(self.structure, pinned, curvature.measured))
            for direction in (step.direction, cautious.direction, cautious.direction / 10):
                if (there := (yield from self._evaluate(rest.theta + direction))).value < here.value:
                    return there
        return here if self.structure.centre is before.centre else (yield from self._evaluate(rest.theta))

    def _check(self, here: Point) -> None:
        """The steps saw neither the gradient of what was held, nor what rounding did to the predictors."""
        progress, curvature = self.progress, self._curvature(here)
        rounding, terms = _predictor_rounding(here, curvature) ** 2, np.abs(here.theta) * np.sqrt(curvature.diagonal)
        if rounding > 1e-9 * progress.null_loss > 0:
            progress.imprecise = terms > 0.01 * terms.max()
            raise Stopped(Ending.IMPRECISE)
        deciding = curvature.deciding(here.theta, here.gradient)
        if progress.imprecise is not None and not deciding.is_sound:
            progress.imprecise |= deciding.null_space().any(axis=1)
        doubts = [which for which in (progress.imprecise, progress.separated) if which is not None]
        is_huge = np.any(doubts, axis=0) & (self.objective.spread > HUGE_SPREAD)
        if self.objective.outputs > 1 and is_huge.any():
            progress.imprecise = is_huge
            raise Stopped(Ending.IMPRECISE)
        allowed = 1e-6 * progress.null_loss / progress.rows + LOSS_ROUNDING * here.value + 100 * rounding
        if not self.objective.has_l1 and np.any(here.gradient**2 > allowed * curvature.diagonal):
            raise Stopped(Ending.STALLED)


class _Decrements:
    """Near an optimum they fall quadratically, and then only wander with the rounding."""

    def __init__(self) -> None:
        self.last, self.least, self.idle_steps = 0.0, inf, 0
        self.is_falling_rapidly = False

    def add(self, decrement: float, is_spent: bool) -> None:
        self.idle_steps = self.idle_steps + 1 if is_spent and not abs(decrement) < 0.9 * self.least else 0
        self.is_falling_rapidly = decrement <= self.last / RAPID
        self.last, self.least = decrement, min(self.least, abs(decrement))

    @property
    def is_idle(self) -> bool:
        return self.idle_steps > 1


def _search(
    progress: Progress, structure: HessianStructure, here: Point, step: Step, rounding: float, trials: int = MOST_TRIALS
) -> Passes[Point | None]:
    """Backtrack along the step. The objective is never negative, which bounds how far it can be worth going."""
    length = 10 * here.value / step.decrement if step.decrement > 10 * here.value > 0 else 1.0
    for _ in range(trials):
        theta = step.target if length == 1 else here.theta + length * step.direction
        there = yield from progress.evaluate(structure, theta, Want.EXACT)
        if (factor := backtracking_factor(progress.objective, here, there, rounding)) == 1:
            return there if (theta != here.theta).any() else None
        length *= factor
    return None


def _predictor_rounding(point: Point, curvature: Curvature) -> float:
    """The norm of the rounding errors in the predictors, weighted by curvature. Its square is a decrement."""
    return EPSILON * float(np.abs(point.theta) @ np.sqrt(curvature.diagonal) + sqrt(abs(point.value)))


def _is_a_class_separated(structure: HessianStructure, total_curvatures: Floats) -> bool:
    """Whether no row is left in doubt, or for a softmax none between some class and the others."""
    if not structure.coupled:
        return not total_curvatures.any()
    in_doubt = np.array(np.tril_indices(structure.loss.outputs, -1))[:, total_curvatures > 0]
    return len(np.unique(in_doubt)) < structure.loss.outputs
