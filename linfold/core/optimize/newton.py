"""Newton's method, with the exact Hessian of all the rows at every step.

`convergence.py` says where it stops. It finishes what `QuasiNewton` could not, with a safeguard for each cause:

- a Gram matrix that has lost its digits is recentred, or replaced by its square root from TSQR;
- aliased coefficients, and those that only perfectly predicted rows determine, are held where they are;
- a loss that is not convex is stepped by its convex part until the whole Hessian is positive definite;
- a mean that could reach the end of its range is kept inside by a logarithmic barrier, which then shrinks away.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from math import inf, isfinite, sqrt

import numpy as np

from linfold.core.design.design_info import DesignInfo, number_terms
from linfold.core.design.terms import SparseColumns
from linfold.core.linalg.factor import EPSILON
from linfold.core.losses.glm import GLMLoss
from linfold.core.losses.loss import Loss, RowDerivatives
from linfold.core.optimize.convergence import NewtonConvergence
from linfold.core.optimize.hessian import (
    WIDEST_HESSIAN,
    FactoredHessian,
    Step,
    centring_error,
    choose_structure,
    has_affordable_root,
    is_complete,
    newton_step,
)
from linfold.core.optimize.lockstep import (
    LOSS_ROUNDING,
    SATURATION,
    Passes,
    Point,
    Progress,
    Status,
    backtracking_factor,
)
from linfold.core.optimize.objective import Objective
from linfold.core.summaries.columns import ColumnStats
from linfold.core.summaries.derivatives import HessianPrecision, HessianStructure
from linfold.core.types import Floats, Ints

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
FEWEST_JOINING = 32
KKT_SLACK = 1e-7


class Stopped(Exception):
    def __init__(self, status: Status) -> None:
        self.status = status


def exact_structure(structure: HessianStructure) -> HessianStructure:
    """With the observed curvature, whatever its sign."""
    loss = structure.loss
    if isinstance(loss, GLMLoss) and not loss.has_exact_hessian:
        return replace(structure, loss=replace(loss, information="observed"), signed=True)
    return structure


class Newton:
    """`null` is the null model about the design's centre."""

    def __init__(
        self, progress: Progress, structure: HessianStructure, null: Floats, mean_target: float, tolerance: float
    ) -> None:
        self.progress, self.initial_structure, self.null, self.tolerance = progress, structure, null, tolerance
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
        return float(self.structure.loss.fit_intercept_only(np.array([self.mean_target]))[0])

    def run(self) -> Passes[None]:
        progress, loss = self.progress, self.initial_structure.loss
        progress.structure, progress.status = self.initial_structure, Status.UNFINISHED
        try:
            here = yield from self._evaluate(progress.theta)
            if here.value == inf:
                here = yield from self._feasible_point()
            if not isfinite(progress.null_loss):
                progress.null_loss = here.loss
            if isinstance(loss, GLMLoss) and loss.has_edge:
                here = yield from self._follow_barrier(here, loss)
            here = yield from self._minimise(here)
            self._check(here)
            progress.status = Status.CONVERGED
        except Stopped as stopped:
            progress.status = stopped.status

    def _evaluate(self, theta: Floats) -> Passes[Point]:
        return self.progress.evaluate(self.structure, theta, HessianPrecision.DOUBLE)

    def _hessian(self, point: Point) -> FactoredHessian:
        """Never indefinite: where the loss is concave in some rows, they count for little."""
        if point.grams is None:
            raise Stopped(Status.STALLED)
        grams = point.grams[:1] + point.grams[1:] * 0.01 if self.structure.signed else point.grams
        return FactoredHessian(self.structure, self.objective, grams)

    def _step(self, here: Point, hessian: FactoredHessian) -> Step:
        step = newton_step(here.theta, here.gradient, hessian)
        if (
            not self.structure.signed
            or here.grams is None
            or not hessian.deciding(step.target, here.gradient).is_well_conditioned
        ):
            return step
        moving = self.objective.free & ((self.objective.l1 == 0) | (here.theta != 0) | (step.target != 0))
        signed_sum = here.grams[:1] + here.grams[1:] * -1
        exact = FactoredHessian(self.structure, replace(self.objective, free=moving), signed_sum)
        if exact.rank < hessian.on(moving).rank:
            return step
        exact_step = newton_step(here.theta, here.gradient, exact)
        return exact_step if exact_step.decrement >= step.decrement / 2 else step

    def _feasible_point(self) -> Passes[Point]:
        """Without an intercept, or with offsets, even the null model may put some means out of range."""
        (low, high), theta = self.structure.loss.bounds, self.null
        if not (isfinite(low) or isfinite(high)):  # a pole or an overflow: aim for the mean target
            low, high = sorted([self.typical / 2, self.typical * 2])
        plain = replace(self.objective, l1=0 * self.objective.l1, l2=0 * self.objective.l2)
        helper = replace(self.progress, objective=plain, values=[])
        for margin in np.array(MARGINS) * min(self.typical - low, high - self.typical):
            structure = replace(self.structure, loss=Infeasibility(low + margin, high - margin), signed=False)
            here = yield from helper.evaluate(structure, theta, HessianPrecision.DOUBLE)
            for _ in range(MOST_TRIALS):
                if here.grams is None or here.loss < margin**2 / 8:
                    break
                step = newton_step(here.theta, here.gradient, FactoredHessian(structure, plain, here.grams))
                if step.decrement < 1e-10 * here.loss:
                    break
                here = (yield from _search(helper, structure, here, step, 0.0)) or here._replace(grams=None)
            if (found := (yield from self._evaluate(theta := here.theta))).value < inf:
                return found
        raise Stopped(Status.INFEASIBLE)

    def _follow_barrier(self, here: Point, loss: GLMLoss) -> Passes[Point]:
        """Along the central path, until the barrier moves the coefficients by less than the tolerance."""
        progress, (low, high) = self.progress, loss.bounds
        reach = min(self.typical - low, high - self.typical) if loss.link != "log" else 1.0

        def with_barrier(weight: float, theta: Floats) -> Passes[Point]:
            self.barrier = weight
            progress.structure = replace(self.structure, loss=replace(loss, barrier=weight, barrier_reach=reach))
            return self._evaluate(theta)

        decrements = []
        here = yield from with_barrier(0.1 * progress.null_loss / progress.rows, here.theta)
        for _ in range(BARRIER_STAGES):
            here = yield from self._minimise(here, enough=0.05 * self.barrier)
            hessian = self._hessian(here)
            here = yield from with_barrier(self.barrier / BARRIER_SHRINKAGE, here.theta)
            # The old Hessian gives the path's tangent. The new one would step far past the bound.
            step = newton_step(here.theta, here.gradient, hessian)
            here = (yield from self._search(here, step, hessian)) or here
            decrements.append(step.decrement)
            if step.size < self.tolerance and self.barrier < 1e-7 * progress.null_loss / progress.rows:
                break
        # The barrier's pull costs in proportion to its weight at the edge, and to its square inside.
        progress.is_at_edge = decrements[-1] > self.barrier
        return here

    def _minimise(self, here: Point, enough: float = 0.0) -> Passes[Point]:
        """Step until `NewtonConvergence` is done, or until the decrement is below `enough`."""
        progress, test, steps_to_check = self.progress, NewtonConvergence(self.progress, self.tolerance), 0
        while True:
            here, hessian, step = yield from self._sound_step(here)
            rounding = _predictor_rounding(here, hessian) ** 2
            test.update(here, step, rounding, self.barrier)
            has_vanished = test.is_done or step.decrement < VANISHED * progress.null_loss / progress.rows
            # Rows that a long step has saturated outright leave the convergence quadratic, but lower the rank.
            has_lost_rank = not self.objective.is_penalised and hessian.rank < self.objective.free.sum()
            if self.structure.loss.can_separate and has_vanished and (has_lost_rank or not test.is_quadratic):
                steps_to_check -= 1
                if steps_to_check < 0:
                    before, free, steps_to_check = here.value, self.objective.free, STEPS_BETWEEN_CHECKS
                    here = yield from self._set_saturated_rows_aside(here)
                    if here.value < before - rounding or (free != self.objective.free).any():
                        test = NewtonConvergence(progress, self.tolerance)
                    continue
            if step.decrement < enough:
                return here
            if test.is_done and test.is_noise:
                break
            there = yield from self._search(here, step, hessian, test.is_negligible)
            here = there or here
            if test.is_done or there is None:
                break
        progress.theta, progress.loss = here.theta, here.loss
        if not (test.is_negligible and step.is_solved):
            progress.imprecise = EPSILON * np.abs(here.theta) * self.objective.spread > 1e-4
            raise Stopped(Status.IMPRECISE if progress.imprecise.any() else Status.STALLED)
        progress.imprecise = np.abs(step.direction) > 1e-4 * step.error_scale
        return here

    def _search(
        self, here: Point, step: Step, hessian: FactoredHessian, is_negligible: bool = False
    ) -> Passes[Point | None]:
        size = np.abs(here.theta[:: self.structure.width]).max() + 1
        total_curvature = hessian.diagonal[:: self.structure.width].sum()
        rounding = 4 * _predictor_rounding(here, hessian) * sqrt(abs(here.value))
        rounding += 10 * EPSILON * total_curvature * size
        return _search(self.progress, self.structure, here, step, rounding, 2 if is_negligible else MOST_TRIALS)

    def _sound_step(self, here: Point) -> Passes[tuple[Point, FactoredHessian, Step]]:
        """From the same point, with a Hessian that has kept its digits."""
        here = yield from self._recentred(here)
        hessian = self._hessian(here)
        step = self._step(here, hessian)
        # Far from an L1 optimum, more coefficients may contend than the rows can tell apart, and no harm done.
        is_early = self.objective.has_l1 and step.is_solved and step.decrement > 1e-6 * here.value
        if self.structure.with_roots or is_early or hessian.deciding(step.target, here.gradient).is_well_conditioned:
            return here, hessian, step
        if not self.objective.is_penalised and self.progress.aliases is None:
            yield from self._hold_aliases()
            return (yield from self._sound_step(here))
        if has_affordable_root(self.structure):
            self.progress.structure = replace(self.structure, with_roots=True)
            return (yield from self._sound_step((yield from self._evaluate(here.theta))))
        return here, hessian, step

    def _recentred(self, here: Point) -> Passes[Point]:
        progress = self.progress
        for _ in range(MOST_RECENTRINGS):
            if (error := centring_error(self.structure, self.objective, self._hessian(here).measured)) is None:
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
        progress, structure = self.progress, self.initial_structure
        loss = structure.loss if structure.loss.outputs > 1 else GLMLoss("gaussian", "identity")
        structure = replace(structure, loss=loss, signed=False, with_roots=has_affordable_root(structure))
        point = yield from replace(progress, values=[]).evaluate(structure, 0 * self.null, HessianPrecision.DOUBLE)
        if point.grams is None:
            raise Stopped(Status.STALLED)
        hessian = FactoredHessian(structure, progress.objective, point.grams)
        flat = hessian.null_space()
        progress.aliases = np.reshape([structure.raw(direction) for direction in flat.T], flat.T.shape).T
        self.unaliased = hessian.independent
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
            raise Stopped(Status.SEPARATED)
        rest, hessian, _ = yield from self._sound_step(rest)
        if not objective.is_penalised:
            without_curvature = self.objective.free & (hessian.diagonal == 0)
            progress.separated = without_curvature | hessian.null_space().any(axis=1)
            self.objective = replace(objective, free=hessian.independent)
        step = self._step(rest, self._hessian(rest))
        progress.structure = replace(self.structure, saturation=0.0, with_roots=before.with_roots)
        if step.decrement > VANISHED * progress.null_loss / progress.rows:
            # An outlier that the other rows would put on its wrong side pins its column near zero.
            pinned = replace(self.objective, free=self.objective.free & (step.target * rest.theta >= 0))
            cautious = newton_step(rest.theta, rest.gradient, FactoredHessian(self.structure, pinned, hessian.measured))
            for direction in (step.direction, cautious.direction, cautious.direction / 10):
                if (there := (yield from self._evaluate(rest.theta + direction))).value < here.value:
                    return there
        return here if self.structure.centre is before.centre else (yield from self._evaluate(rest.theta))

    def _check(self, here: Point) -> None:
        """The steps saw neither the gradient of what was held, nor what rounding did to the predictors."""
        progress, hessian = self.progress, self._hessian(here)
        rounding, terms = _predictor_rounding(here, hessian) ** 2, np.abs(here.theta) * np.sqrt(hessian.diagonal)
        if rounding > 1e-9 * progress.null_loss > 0:
            progress.imprecise = terms > 0.01 * terms.max()
            raise Stopped(Status.IMPRECISE)
        deciding = hessian.deciding(here.theta, here.gradient)
        if progress.imprecise is not None and not deciding.is_well_conditioned:
            progress.imprecise |= deciding.null_space().any(axis=1)
        doubts = [which for which in (progress.imprecise, progress.separated) if which is not None]
        is_huge = np.any(doubts, axis=0) & (self.objective.spread > HUGE_SPREAD)
        if self.objective.outputs > 1 and is_huge.any():
            progress.imprecise = is_huge
            raise Stopped(Status.IMPRECISE)
        allowed = 1e-6 * progress.null_loss / progress.rows + LOSS_ROUNDING * here.value + 100 * rounding
        if not self.objective.has_l1 and np.any(here.gradient**2 > allowed * hessian.diagonal):
            raise Stopped(Status.STALLED)


def _search(
    progress: Progress, structure: HessianStructure, here: Point, step: Step, rounding: float, trials: int = MOST_TRIALS
) -> Passes[Point | None]:
    """Backtrack along the step. The objective is never negative, which bounds how far it can be worth going."""
    length = 10 * here.value / step.decrement if step.decrement > 10 * here.value > 0 else 1.0
    for _ in range(trials):
        theta = step.target if length == 1 else here.theta + length * step.direction
        there = yield from progress.evaluate(structure, theta, HessianPrecision.DOUBLE)
        if (factor := backtracking_factor(progress.objective, here, there, rounding)) == 1:
            return there if (theta != here.theta).any() else None
        length *= factor
    return None


def _predictor_rounding(point: Point, hessian: FactoredHessian) -> float:
    """The norm of the rounding errors in the predictors, weighted by curvature. Its square is a decrement."""
    return EPSILON * float(np.abs(point.theta) @ np.sqrt(hessian.diagonal) + sqrt(abs(point.value)))


def _is_a_class_separated(structure: HessianStructure, total_curvatures: Floats) -> bool:
    """Whether all probabilities are 0 or 1, or for a softmax all those of some class."""
    if not structure.coupled:
        return not total_curvatures.any()
    in_doubt = np.array(np.tril_indices(structure.loss.outputs, -1))[:, total_curvatures > 0]
    return len(np.unique(in_doubt)) < structure.loss.outputs


def solve_on_working_sets(progress: Progress, null: Floats, solve: Callable[[Progress], Passes[None]]) -> Passes[None]:
    """Finish an L1 fit that is too wide for a Hessian, by Newton's method on its nonzero columns.

    First-order steps crawl where columns are correlated. So a working set is solved exactly, and the gradient of all
    columns then shows which others must join it. Leaves `progress` as it was if the set outgrows a Hessian.
    """
    structure, objective = progress.structure, progress.objective
    most = WIDEST_HESSIAN // objective.outputs - 1

    def by_column(values: Floats) -> Floats:
        return np.abs(values).reshape(objective.outputs, -1)[:, 1:].max(axis=0)

    # The descent's point suggests the columns, but its many stray coefficients would make a slow start.
    size, theta = by_column(progress.theta * objective.spread), null
    slots = np.argsort(-size)[: min(np.count_nonzero(size), most // 2)]
    if np.count_nonzero(size) > 2 * most:
        return
    while True:
        slots.sort()
        places = (np.r_[0, 1 + slots] + structure.width * np.arange(objective.outputs)[:, None]).ravel()
        narrow = _narrow_structure(structure, slots)
        if not is_complete(narrow, has_l1=True):
            return
        part = replace(progress, structure=narrow, objective=_narrow(objective, slots, places), theta=theta[places])
        part.imprecise = None
        yield from solve(part)
        if part.status is not Status.CONVERGED:
            return
        theta = np.zeros(len(theta))
        theta[places] = narrow.centred(part.structure.raw(part.theta))
        here = yield from progress.evaluate(structure, theta, HessianPrecision.NONE)
        kkt_ratio, support = by_column(here.gradient / objective.l1), np.flatnonzero(by_column(theta))
        kkt_ratio[slots] = 0
        if not len(violators := np.flatnonzero(kkt_ratio > 1 + KKT_SLACK)):
            progress.theta, progress.loss, progress.status = theta, here.loss, Status.CONVERGED
            progress.imprecise = None
            if part.imprecise is not None:
                progress.imprecise = np.isin(np.arange(len(theta)), places[part.imprecise])
            return
        if not (room := min(max(len(support) // 2, FEWEST_JOINING), most - len(support))):
            return
        slots = np.r_[support, violators[np.argsort(-kkt_ratio[violators])[:room]]]


def _narrow_structure(structure: HessianStructure, slots: Ints) -> HessianStructure:
    """Levels join the sparse part."""
    design, dense = structure.design, slots[slots < len(structure.design.dense)]
    numbers = number_terms(design.dense[slot] for slot in dense)
    sparse = SparseColumns(count=len(slots) - len(dense))
    narrow = DesignInfo((*numbers, sparse), targets=design.targets, classes=design.classes)
    chosen = choose_structure(narrow, structure.loss, structure.centre[slots], has_l1=True)
    return replace(chosen, taken_from=(design, slots))


def _narrow(objective: Objective, slots: Ints, places: Ints) -> Objective:
    columns = ColumnStats(objective.columns.weight, objective.columns.mean[slots], objective.columns.variance[slots])
    l1, l2, spread = (values[places] for values in (objective.l1, objective.l2, objective.spread))
    return Objective(columns, objective.free[places], l1, l2, spread, objective.outputs)


@dataclass(frozen=True)
class Infeasibility(Loss):
    """Half the squared distance of each predictor from the interval [low, high]."""

    low: float
    high: float
    can_separate = False

    def derivatives(self, predictor: Floats, target: Floats, weight: Floats) -> RowDerivatives:
        excess = (predictor - np.clip(predictor, self.low, self.high)) * (weight > 0)
        # A trace of curvature inside makes the step the one that moves those rows least.
        return RowDerivatives(excess**2 / 2, excess, np.where(excess != 0, 1.0, 1e-10) * (weight > 0))

    def fit_intercept_only(self, mean: Floats) -> Floats:
        return np.clip(mean, self.low, self.high)
