"""Plain Newton steps for many problems at once, as arrays.

A fan-out of hundreds of problems, or one fit to a few rows, spends its time in Python unless its steps are this bare.
They have no safeguard but backtracking, so where they end is only a start, which `QuasiNewton` must prove.
"""

from collections.abc import Sequence
from math import isfinite

import numpy as np
from scipy.linalg import lapack

from linfold.core.data.problems import Problems
from linfold.core.data.rows import Rows
from linfold.core.linalg.tile import Grams
from linfold.core.losses.logistic import Logistic
from linfold.core.optimize.hessian import suits_single_precision
from linfold.core.optimize.lbfgs import Start, first_logistic_length
from linfold.core.optimize.lockstep import LOSS_ROUNDING, RAPID
from linfold.core.optimize.objective import Objective
from linfold.core.summaries.derivatives import Derivatives, Differentiator, HessianPrecision, HessianStructure
from linfold.core.types import Floats, Ints

DAMPING = 1e-10
"""Of the Hessian's diagonal, so that aliased columns do not stop its factorisation."""
SINGLE_PRECISION_EIGENVALUE = 1e-3
"""The least, of a Hessian with a unit diagonal."""


def can_be_batched(structure: HessianStructure, objectives: Sequence[Objective]) -> bool:
    """Whether each is smooth, convex and unbounded, with one dense Hessian."""
    loss = structure.loss
    is_plain = loss.outputs == 1 and loss.has_exact_hessian and not any(map(isfinite, loss.bounds))
    return is_plain and structure.head == structure.width and not any(objective.has_l1 for objective in objectives)


class BatchedNewton:
    """Each array has a row for each problem."""

    def __init__(
        self, structure: HessianStructure, problems: Problems, objectives: Sequence[Objective], starts: Sequence[Start]
    ) -> None:
        self.structure, self.problems, self.starts = structure, problems, starts
        self.l2, self.free = np.array([o.l2 for o in objectives]), np.array([o.free for o in objectives])
        self.may_use_single = suits_single_precision(np.array([objective.spread for objective in objectives]))
        self.theta = np.array([start.theta for start in starts])
        is_cold = np.array([start.theta is start.null for start in starts])
        self.per_cold_weight = is_cold / np.array([objective.columns.weight for objective in objectives])
        self.step = np.zeros(self.theta.shape)
        self.value, self.decrement = np.full((2, len(starts)), np.inf)
        self.is_done = np.zeros(len(starts), bool)
        self.values: list[list[float]] = [[] for _ in starts]
        """The objective at each pass."""
        self.hessians = np.empty((*self.theta.shape, structure.width))
        self.precisions = np.full(len(starts), HessianPrecision.DOUBLE)
        for index, start in enumerate(starts):
            if start.grams is not None:  # it serves for the first step
                self.hessians[index], self.precisions[index] = start.grams.columns[0], HessianPrecision.NONE

    def run(self, rows: Rows, tolerances: Floats, most_passes: int, must_be_rapid: bool = False) -> None:
        """Until each decrement, by a fresh Hessian, is within its tolerance as a share of the objective."""
        active, differentiator = np.arange(len(self.theta)), None
        for number in range(most_passes):
            if differentiator is None or differentiator.count > len(active):
                differentiator = Differentiator(self.structure, problems := self.problems[active])
                needed = rows.holding(problems.used)
            trial, precisions, before = (
                self.theta[active] + self.step[active],
                self.precisions[active],
                self.decrement[active],
            )
            derivatives = needed.fold(
                differentiator.at(trial, precisions), "hessian" if precisions.any() else "gradient"
            )
            self._advance(active, trial, derivatives)
            if not number and isinstance(self.structure.loss, Logistic):
                self.step *= first_logistic_length(self.decrement * self.per_cold_weight)[:, None]
            decrement, value = self.decrement[active], self.value[active]
            is_near = decrement < np.minimum(tolerances[active] * value, before / RAPID if must_be_rapid else before)
            self.is_done[active] = is_done = is_near & (precisions > 0)
            if not len(active := active[~is_done & np.isfinite(decrement)]):
                return

    def ends(self) -> list[Start | None]:
        """None for each that is not done."""
        no_tail = np.empty((1, 0))
        return [
            Start(theta, start.null, start.null_loss or values[0], Grams(hessian[None], no_tail)) if is_done else None
            for start, theta, hessian, values, is_done in zip(
                self.starts, self.theta + self.step, self.hessians, self.values, self.is_done, strict=True
            )
        ]

    def _advance(self, active: Ints, trial: Floats, derivatives: Derivatives) -> None:
        """Accept each trial point that is no worse, and find the step from there. Shorten the other steps."""
        pull = self.l2[active] * trial
        values = derivatives.loss + np.vecdot(pull, trial) / 2
        for index, value in zip(active.tolist(), values.tolist(), strict=True):
            self.values[index].append(value)
        self.hessians[active[self.precisions[active] > 0]] = derivatives.hessian.columns
        is_accepted = values < self.value[active] + LOSS_ROUNDING * np.abs(values)
        self.step[active] *= 0.2
        self.precisions[active] = HessianPrecision.DOUBLE
        moved, gradient = active[is_accepted], (derivatives.gradient[:, 0] + pull)[is_accepted]
        self.theta[moved], self.value[moved] = trial[is_accepted], values[is_accepted]
        step, least_eigenvalues = _newton_steps(self.hessians[moved], self.l2[moved], self.free[moved], gradient)
        self.decrement[moved] = decrement = -np.vecdot(gradient, step)
        # The objective is never negative, which bounds how far it can be worth going.
        self.step[moved] = step / np.maximum(decrement / (10 * self.value[moved]), 1)[:, None]
        if self.may_use_single:
            self.precisions[moved[least_eigenvalues > SINGLE_PRECISION_EIGENVALUE]] = HessianPrecision.SINGLE


def _newton_steps(hessians: Floats, l2: Floats, free: Floats, gradients: Floats) -> tuple[Floats, Floats]:
    """Also an estimate of each scaled Hessian's least eigenvalue. Overwrites `hessians`; a step is NaN if it fails."""
    diagonals = np.einsum("pjj->pj", hessians)
    scales = np.divide(1, np.sqrt(diagonals + l2), out=np.zeros(l2.shape), where=free & (diagonals + l2 > 0))
    hessians *= scales[:, :, None]
    hessians *= scales[:, None]
    diagonals[:] = 1 + DAMPING
    steps, least = -gradients * scales, np.zeros(len(hessians))
    for index, hessian in enumerate(hessians):
        factor, step, failed = lapack.dposv(hessian.T, steps[index], overwrite_a=True)
        steps[index], least[index] = (np.nan, 0) if failed else (step, lapack.dpocon(factor, 1.0)[0])
    return steps * scales, least
