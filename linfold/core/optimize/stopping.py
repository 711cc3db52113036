"""Tells when a descent has reached its optimum, and when it should give up. Every test is on all the rows."""

import numpy as np

from linfold.core.optimize.centring import centring_error
from linfold.core.optimize.directions import Step
from linfold.core.optimize.iteration import LOSS_ROUNDING, RAPID, SATURATION, Ending, Point, Progress
from linfold.core.optimize.measuring import Gauge


class Stopping:
    """Judges each step in the light of those that it was shown before."""

    wants_curvature = False

    def __init__(self, progress: Progress, tolerance: float) -> None:
        self.progress, self.tolerance = progress, tolerance
        self.held = np.zeros(len(progress.theta), bool)
        """The coefficients that steps should leave where they are."""

    def judge(self, here: Point, step: Step, gauge: Gauge) -> Ending | None:
        raise NotImplementedError

    def at_dead_end(self, here: Point, gauge: Gauge) -> Ending:
        """Where no length of the step lowers the objective."""
        return Ending.STALLED


class NewtonStopping(Stopping):
    """A sound Hessian turns the gradient into the distance from the optimum."""

    MOST_PASSES = 150
    previous: Step | None = None
    flat_steps = 0
    """How many in a row have promised no decrease, and yet not shrunk."""

    def judge(self, here: Point, step: Step, gauge: Gauge) -> Ending | None:
        progress, curvature = self.progress, gauge.curvature
        objective, previous, self.previous = progress.objective, self.previous, step
        if gauge.is_fresh:
            is_flat = abs(step.decrement) < 1e-6 * progress.null_loss / progress.rows
            self.flat_steps = self.flat_steps + 1 if is_flat and step.size > (previous or step).size / 2 else 0
            self.wants_curvature = self.flat_steps > 0
            if centring_error(progress.structure, objective, curvature.measured) is not None:
                return Ending.STALLED
        if not (
            step.is_solved if objective.has_l1 else (curvature.is_sound and curvature.rank == objective.free.sum())
        ):
            return Ending.STALLED
        if self._is_within_bound(step, previous, gauge):
            is_sure = curvature.deciding(step.target, here.gradient).is_sound
            return Ending.CONVERGED if is_sure else Ending.STALLED
        return Ending.STALLED if self.flat_steps > 1 or len(progress.values) > self.MOST_PASSES else None

    def _is_within_bound(self, step: Step, previous: Step | None, gauge: Gauge) -> bool:
        if not abs(step.decrement) <= LOSS_ROUNDING * self.progress.null_loss:
            return False
        if gauge.share < 1:
            # The sampled rows' own Hessian is a lower bound on the true one, which bounds the error.
            allowed = self.tolerance * gauge.share
            return step.size < allowed and bool(
                np.all(gauge.curvature.inverse_diagonal * step.decrement < (allowed * step.yardstick) ** 2)
            )
        # While an outlier holds all of a column's curvature, steps are tiny, but the decrement falls slowly.
        is_rapid = previous is None or step.decrement <= previous.decrement / RAPID
        if gauge.is_fresh:
            return is_rapid and step.size < self.tolerance
        return step.size < self.tolerance / (4 if is_rapid else 1000)


class HandoverStopping(Stopping):
    """Without the Hessian a small step proves nothing, so Newton's method is left to confirm it."""

    MOST_PASSES = 500

    def judge(self, here: Point, step: Step, gauge: Gauge) -> Ending | None:
        passes = len(self.progress.values)
        is_done = step.size < self.tolerance / 10 or not step.decrement > 1e-16 * self.progress.null_loss
        return Ending.STALLED if is_done or passes > self.MOST_PASSES else None


class FirstOrderStopping(Stopping):
    """For fits too wide for a Hessian: the coefficients have settled, and the KKT conditions hold."""

    GAP = 1e-8
    """Of the null loss."""
    GRADIENT = 1e-9
    """Of the gradient that a column would have, were it to explain all of the loss."""

    def __init__(self, progress: Progress, tolerance: float) -> None:
        super().__init__(progress, tolerance)
        self.anchor, self.anchored_at = progress.theta, len(progress.values)

    def judge(self, here: Point, step: Step, gauge: Gauge) -> Ending | None:
        progress = self.progress
        if progress.structure.loss.can_separate and not progress.objective.is_penalised:
            self.wants_curvature = step.decrement < progress.null_loss / progress.rows
            if gauge.is_fresh:
                unit = min(progress.objective.columns.weight, progress.null_loss)
                totals = gauge.curvature.measured.diagonal[:, 0]
                if totals.max() < SATURATION * unit or totals.min() < 1e-3 * unit / progress.rows:
                    return Ending.SEPARATED  # no row is in doubt, or none about some class
                self._hold_saturated(here, gauge)
        is_still = step.size < 1e-14 or abs(step.decrement) <= 1e-30 * progress.null_loss
        if (is_still or self._has_settled(step)) and self._is_stationary(here, gauge):
            return Ending.CONVERGED
        return Ending.STALLED if is_still else None

    def at_dead_end(self, here: Point, gauge: Gauge) -> Ending:
        return Ending.CONVERGED if self._is_stationary(here, gauge) else Ending.STALLED

    def _has_settled(self, step: Step) -> bool:
        """Convergence is linear, so what remains is less than a long stretch moved."""
        passes = len(self.progress.values)
        if passes - self.anchored_at < max(3, passes // 8):
            return False
        moved, self.anchor, self.anchored_at = step.distance_from(self.anchor), step.target, passes
        return moved < self.tolerance / 2

    def _hold_saturated(self, here: Point, gauge: Gauge) -> None:
        """Those of columns whose rows are all predicted perfectly would run on for ever."""
        progress = self.progress
        objective, columns, design = progress.objective, progress.objective.columns, progress.structure.design
        least = 0.1 * SATURATION * min(columns.weight, progress.null_loss) * np.r_[1, columns.variance]
        slopes = np.abs(here.gradient).reshape(objective.outputs, -1) * np.r_[1, np.sqrt(columns.variance)]
        held = (gauge.curvature.measured.diagonal < least) & (slopes < least)
        separated = held.copy()
        for slots in design.level_slots:
            first = slots.start + int((columns.mean[slots] > 0).argmax())
            if not objective.free[1 + first]:  # it runs away by moving the intercept and the other levels
                outputs = held[:, 1 + first]
                separated[outputs, 0] = separated[outputs, 1 + slots.start : 1 + slots.stop] = True
                held[
                    outputs, 1 + slots.start + np.where(held[outputs, 1:][:, slots], 0, columns.mean[slots]).argmax(1)
                ] = True
        self.held, progress.separated = held.ravel() & objective.free, separated.ravel() & objective.free

    def _is_stationary(self, here: Point, gauge: Gauge) -> bool:
        """Each subgradient is negligible beside its column or its L1 penalty, or the ridge bounds the gap it leaves."""
        objective, null_loss = self.progress.objective, self.progress.null_loss
        mean_curvature = gauge.curvature.diagonal[:: self.progress.structure.width].max()
        negligible = self.GRADIENT * objective.spread * np.sqrt(mean_curvature * null_loss) + 1e-5 * objective.l1
        negligible[:: self.progress.structure.width] *= 100  # an intercept is never ill-conditioned alone
        excess = np.maximum(np.abs(objective.steepest(here.theta, here.gradient)) - negligible, 0) * ~self.held
        return bool(np.sum(excess[excess > 0] ** 2 / objective.l2[excess > 0]) / 2 <= self.GAP * null_loss)
