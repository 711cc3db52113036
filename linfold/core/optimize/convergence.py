"""Where the iterative fits stop. Every test is made on all the rows.

Newton's method has converged when its decrement gᵀH⁻¹g is below the rounding of the loss, and its next step would move
no coefficient by more than `Recipe.tolerance` times the largest. Most fits end by `QuasiNewtonConvergence`. Those that
it reports as stalled go on with exact Hessians, and end by `NewtonConvergence`.
"""

import numpy as np

from linfold.core.optimize.hessian import HessianEstimate, Step, centring_error
from linfold.core.optimize.lockstep import LOSS_ROUNDING, RAPID, SATURATION, Point, Progress, Status


class NewtonConvergence:
    """Where `Newton` stops: the decrement is negligible, and either convergence is quadratic or only noise is left."""

    def __init__(self, progress: Progress, tolerance: float) -> None:
        self.progress, self.tolerance = progress, tolerance
        self.last, self.least, self.idle_steps = 0.0, np.inf, 0

    def update(self, here: Point, step: Step, rounding: float, barrier: float) -> None:
        """`rounding` is the decrement that rounding in the predictors would cause by itself."""
        decrement = step.decrement
        self.is_negligible = decrement <= min(LOSS_ROUNDING * here.value, 0.01 * barrier or np.inf) + 100 * rounding
        self.idle_steps = self.idle_steps + 1 if self.is_negligible and not abs(decrement) < 0.9 * self.least else 0
        self.is_quadratic = decrement <= self.last / RAPID and step.size < self.tolerance
        self.is_noise = self.idle_steps > 1 or decrement <= 1e-28 * self.progress.null_loss
        self.is_done = self.is_negligible and (self.is_quadratic or self.is_noise)
        self.last, self.least = decrement, min(self.least, abs(decrement))


class ConvergenceTest:
    """Where `QuasiNewton` stops. `judge` sees every step in turn, and gives None to go on."""

    needs_hessian = False

    def __init__(self, progress: Progress, tolerance: float) -> None:
        self.progress, self.tolerance = progress, tolerance
        self.held = np.zeros(len(progress.theta), bool)
        """The coefficients that steps should leave where they are."""

    def judge(self, here: Point, step: Step, estimate: HessianEstimate) -> Status | None:
        raise NotImplementedError

    def after_failed_search(self, here: Point, estimate: HessianEstimate) -> Status:
        """Where no length of the step lowers the objective."""
        return Status.STALLED


class QuasiNewtonConvergence(ConvergenceTest):
    """A sound Hessian turns the gradient into the distance from the optimum."""

    MOST_PASSES = 150
    previous: Step | None = None
    flat_steps = 0
    """How many in a row have promised no decrease, and yet not shrunk."""

    def judge(self, here: Point, step: Step, estimate: HessianEstimate) -> Status | None:
        progress, hessian = self.progress, estimate.hessian
        objective, previous, self.previous = progress.objective, self.previous, step
        if estimate.is_fresh:
            is_flat = abs(step.decrement) < 1e-6 * progress.null_loss / progress.rows
            self.flat_steps = self.flat_steps + 1 if is_flat and step.size > (previous or step).size / 2 else 0
            self.needs_hessian = self.flat_steps > 0
            if centring_error(progress.structure, objective, hessian.measured) is not None:
                return Status.STALLED
        if not (
            step.is_solved
            if objective.has_l1
            else (hessian.is_well_conditioned and hessian.rank == objective.free.sum())
        ):
            return Status.STALLED
        if self._is_within_bound(step, previous, estimate):
            is_sure = hessian.deciding(step.target, here.gradient).is_well_conditioned
            return Status.CONVERGED if is_sure else Status.STALLED
        return Status.STALLED if self.flat_steps > 1 or len(progress.values) > self.MOST_PASSES else None

    def _is_within_bound(self, step: Step, previous: Step | None, estimate: HessianEstimate) -> bool:
        if not abs(step.decrement) <= LOSS_ROUNDING * self.progress.null_loss:
            return False
        if estimate.share < 1:
            # The sampled rows' own Hessian is a lower bound on the true one, which bounds the error.
            allowed = self.tolerance * estimate.share
            return step.size < allowed and bool(
                np.all(estimate.hessian.inverse_diagonal * step.decrement < (allowed * step.error_scale) ** 2)
            )
        # While an outlier holds all of a column's curvature, steps are tiny, but the decrement falls slowly.
        is_rapid = previous is None or step.decrement <= previous.decrement / RAPID
        if estimate.is_fresh:
            return is_rapid and step.size < self.tolerance
        return step.size < self.tolerance / (4 if is_rapid else 1000)


class HandoverToNewton(ConvergenceTest):
    """Without the Hessian a small step proves nothing, so Newton's method is left to confirm it."""

    MOST_PASSES = 500

    def judge(self, here: Point, step: Step, estimate: HessianEstimate) -> Status | None:
        passes = len(self.progress.values)
        is_done = step.size < self.tolerance / 10 or not step.decrement > 1e-16 * self.progress.null_loss
        return Status.STALLED if is_done or passes > self.MOST_PASSES else None


class FirstOrderConvergence(ConvergenceTest):
    """For fits too wide for a Hessian: the coefficients have settled, and the KKT conditions hold."""

    GAP = 1e-8
    """Of the null loss."""
    GRADIENT = 1e-9
    """Of the gradient that a column would have, were it to explain all of the loss."""

    def __init__(self, progress: Progress, tolerance: float) -> None:
        super().__init__(progress, tolerance)
        self.anchor, self.anchored_at = progress.theta, len(progress.values)

    def judge(self, here: Point, step: Step, estimate: HessianEstimate) -> Status | None:
        progress = self.progress
        if progress.structure.loss.can_separate and not progress.objective.is_penalised:
            self.needs_hessian = step.decrement < progress.null_loss / progress.rows
            if estimate.is_fresh:
                unit = min(progress.objective.columns.weight, progress.null_loss)
                totals = estimate.hessian.measured.diagonal[:, 0]
                if totals.max() < SATURATION * unit or totals.min() < 1e-3 * unit / progress.rows:
                    return Status.SEPARATED  # all probabilities are 0 or 1, or those of some class
                self._hold_saturated(here, estimate)
        is_still = step.size < 1e-14 or abs(step.decrement) <= 1e-30 * progress.null_loss
        if (is_still or self._has_settled(step)) and self._is_stationary(here, estimate):
            return self._converged()
        return Status.STALLED if is_still else None

    def after_failed_search(self, here: Point, estimate: HessianEstimate) -> Status:
        return self._converged() if self._is_stationary(here, estimate) else Status.STALLED

    def _converged(self) -> Status:
        """Where the same rows are huge in two columns, their gradients say nothing of the other rows."""
        objective = self.progress.objective
        if not (hidden := objective.columns.shares_a_huge_code()).any():
            return Status.CONVERGED
        self.progress.imprecise = np.tile(np.r_[False, hidden], objective.outputs)
        return Status.IMPRECISE

    def _has_settled(self, step: Step) -> bool:
        """Convergence is linear, so what remains is less than a long stretch moved."""
        passes = len(self.progress.values)
        if passes - self.anchored_at < max(3, passes // 8):
            return False
        moved, self.anchor, self.anchored_at = step.distance_from(self.anchor), step.target, passes
        return moved < self.tolerance / 2

    def _hold_saturated(self, here: Point, estimate: HessianEstimate) -> None:
        """Those of columns whose rows are all predicted perfectly would run on for ever."""
        progress = self.progress
        objective, columns, design = progress.objective, progress.objective.columns, progress.structure.design
        least = 0.1 * SATURATION * min(columns.weight, progress.null_loss) * np.r_[1, columns.variance]
        slopes = np.abs(here.gradient).reshape(objective.outputs, -1) * np.r_[1, np.sqrt(columns.variance)]
        held = (estimate.hessian.measured.diagonal < least) & (slopes < least)
        separated = held.copy()
        for slots in design.level_slots:
            first = slots.start + int((columns.mean[slots] > 0).argmax())
            if not objective.free[1 + first]:  # it diverges by moving the intercept and the other levels
                outputs = held[:, 1 + first]
                separated[outputs, 0] = separated[outputs, 1 + slots.start : 1 + slots.stop] = True
                commonest = np.where(held[outputs, 1:][:, slots], 0, columns.mean[slots]).argmax(axis=1)
                held[outputs, 1 + slots.start + commonest] = True
        self.held, progress.separated = held.ravel() & objective.free, separated.ravel() & objective.free

    def _is_stationary(self, here: Point, estimate: HessianEstimate) -> bool:
        """Each subgradient is negligible beside its column or its L1 penalty, or the ridge bounds the gap it leaves."""
        objective, null_loss = self.progress.objective, self.progress.null_loss
        mean_curvature = estimate.hessian.diagonal[:: self.progress.structure.width].max()
        negligible = self.GRADIENT * objective.spread * np.sqrt(mean_curvature * null_loss) + 1e-5 * objective.l1
        negligible[:: self.progress.structure.width] *= 100  # an intercept is never ill-conditioned alone
        excess = np.maximum(np.abs(objective.steepest(here.theta, here.gradient)) - negligible, 0) * ~self.held
        return bool(np.sum(excess[excess > 0] ** 2 / objective.l2[excess > 0]) / 2 <= self.GAP * null_loss)
