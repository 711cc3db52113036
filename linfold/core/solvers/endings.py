"""Turns a finished descent into coefficients, notes and, where it failed, the reason."""

import numpy as np

from linfold.core.layout import Layout
from linfold.core.linalg.factor import shortest
from linfold.core.solvers.descent import Descent
from linfold.core.solvers.solution import Solution, describe_rank, name_terms
from linfold.core.solvers.stopping import Ending
from linfold.core.summaries.derivatives import Design
from linfold.core.types import Floats, Mask
from linfold.errors import ConvergenceError, InputError, LinfoldError, SeparationError


def conclude(descent: Descent, solution: Solution, is_final: bool) -> Floats:
    """(outputs, width) coefficients in raw units. Records what users should know in `solution`."""
    coef = descent.design.raw(_canonical(descent, solution, is_final))
    if len(coef) > 1:
        coef[:, 0] -= coef[:, 0].mean()  # a softmax's intercepts matter only by their differences
    descent.objective.columns.fill_unseen(descent.design.layout, coef[:, 1:])
    return coef


def _canonical(descent: Descent, solution: Solution, is_final: bool) -> Floats:
    """The one answer among equivalent ones."""
    layout, objective = descent.design.layout, descent.objective
    theta, outputs = descent.theta.copy(), descent.design.loss.outputs
    if descent.ending is not Ending.CONVERGED:
        solution.failure = solution.failure or _failure(descent)
        return theta
    unresolved = _unresolved(descent)
    if unresolved and descent.began_sound:  # so the terms do differ, and the answer is not the optimum
        solution.failure = solution.failure or ConvergenceError(*unresolved)
    aliased, rank = np.zeros(layout.width, bool), None
    if not objective.is_penalised and descent.gauge.curvature.is_complete:
        flat = descent.gauge.curvature.null_space()
        theta = shortest(theta, flat, np.arange(len(theta)) % descent.design.width > 0)
        aliased = _aliased(descent.design, flat)
        rank = int(objective.free[1 : 1 + layout.width].sum()) - flat.shape[1] // max(outputs - 1, 1)
    elif objective.l2.any() and not objective.has_l1 and objective.free[0]:
        # Only the penalty settles how the intercept and a column's levels share a constant; do it exactly.
        by_output, free = theta.reshape(outputs, -1), objective.free[1:]
        for slots in layout.level_slots:
            if free[slots].any():
                effects = by_output[:, 1:][:, slots]
                common = effects[:, free[slots]].mean(axis=1)
                effects[:, free[slots]] -= common[:, None]
                by_output[:, 0] += common
    if is_final:
        solution.rank, solution.centre = rank, descent.design.centre
        free = objective.free[1 : 1 + layout.width]
        solution.notes = describe_rank(layout, objective.columns, free, aliased, rank)
        solution.notes += unresolved
        if len(descent.values) >= len(solution.losses):
            solution.losses = (np.minimum.accumulate(descent.values) / objective.columns.weight).tolist()
    return theta


def _unresolved(descent: Descent) -> list[str]:
    """A ridge settles every coefficient, unless it is lost in the rounding of huge columns."""
    design, objective, curvature = descent.design, descent.objective, descent.gauge.curvature
    if objective.has_l1 or not (objective.is_penalised and curvature.is_complete):
        return []
    aliased = _aliased(design, curvature.null_space()) & design.layout.is_numeric
    note = "The effects of {} are lost in rounding. Look for huge outliers (--na-values), or columns that repeat."
    return [note.format(name_terms(design.layout, aliased))] if aliased.any() else []


def _aliased(design: Design, null_space: Floats) -> Mask:
    by_output = null_space.reshape(design.loss.outputs, design.width, -1)
    return np.asarray(by_output.any(axis=(0, 2)))[1:]


def _failure(descent: Descent) -> LinfoldError:
    if descent.ending is Ending.SEPARATED:
        return SeparationError(
            f"Perfect separation by {_runaway_terms(descent, descent.design.layout)}: the likelihood keeps "
            "rising as the coefficients grow without bound. Add a penalty (--alpha above 0), pool rare levels "
            "(--min-level-count), or drop the terms."
        )
    if not np.isfinite(descent.loss):
        return InputError("The null model's mean is outside the family's range: choose another link.")
    return ConvergenceError(
        f"The fit did not converge in {len(descent.values)} passes. If the classes or levels separate "
        "perfectly, add a penalty (--alpha above 0); otherwise try another solver or link."
    )


def _runaway_terms(descent: Descent, layout: Layout) -> str:
    step = descent.stopping.sunk or descent.stopping.previous
    assert step is not None
    speed = step.direction.reshape(-1, descent.design.width)[:, 1:].copy()
    shares = descent.objective.columns.mean
    for slots in layout.level_slots:
        # When the reference level runs away, it is all the others that move, together.
        typical = speed[:, slots.start + int(shares[slots].argmax())]
        speed[:, slots] = (speed[:, slots] - typical[:, None]) * (shares[slots] > 0)
    reach = np.abs(speed).max(axis=0) / step.yardstick[1:][: layout.width]
    return name_terms(layout, reach > 0.05 * reach.max(initial=0)) or "the intercept"
