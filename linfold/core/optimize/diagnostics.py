"""Turns a finished fit into coefficients, notes and, where it failed, the reason."""

import numpy as np

from linfold.core.linalg.factor import shortest
from linfold.core.losses.glm import GLMLoss
from linfold.core.optimize.hessian import is_complete
from linfold.core.optimize.lockstep import Progress, Status
from linfold.core.optimize.solution import Solution, describe_rank, lost_in_rounding, name_terms
from linfold.core.recipe import Recipe
from linfold.core.types import Floats, Mask
from linfold.errors import ConvergenceError, InputError, LinfoldError, SeparationError


def conclude(progress: Progress, solution: Solution, is_final: bool, recipe: Recipe) -> Floats:
    """(outputs, width) coefficients in raw units. Records what users should know in `solution`."""
    structure, objective = progress.structure, progress.objective
    coef = structure.raw(progress.theta)
    if progress.status is Status.CONVERGED:
        coef = _canonical(progress, coef)
        if is_final:
            _describe(progress, solution)
    elif solution.failure is None or is_final:
        solution.failure = _failure(progress, "" if is_final else " in a validation fold", recipe)
    objective.columns.fill_unseen(structure.design, coef[:, 1:], _unbounded(progress)[1:])
    return coef


def _canonical(progress: Progress, coef: Floats) -> Floats:
    """The one answer among equivalent ones."""
    objective, design = progress.objective, progress.structure.design
    if progress.aliases is not None:
        is_slope = np.arange(coef.size) % coef.shape[1] > 0
        # How far separated coefficients have run is arbitrary, so they get almost no weight.
        scale = np.where(False if progress.separated is None else progress.separated, 1e-5, np.ones(coef.size))
        coef = (shortest(coef.ravel() * scale, progress.aliases * scale[:, None], is_slope) / scale).reshape(coef.shape)
    elif objective.l2.any() and not objective.has_l1 and objective.free[0]:
        # Only the penalty settles how the intercept and a column's levels share a constant; do it exactly.
        free = objective.free[1:]
        for slots in design.level_slots:
            if free[slots].any():
                effects = coef[:, 1:][:, slots]
                common = effects[:, free[slots]].mean(axis=1)
                effects[:, free[slots]] -= common[:, None]
                coef[:, 0] += common
    return objective.balanced(coef.ravel()).reshape(coef.shape)


def _describe(progress: Progress, solution: Solution) -> None:
    structure, objective, design = progress.structure, progress.objective, progress.structure.design
    free, rank = objective.free[1 : structure.width], None
    aliases = np.zeros((len(objective.free), 0)) if progress.aliases is None else progress.aliases
    if not objective.is_penalised and is_complete(structure, has_l1=False):
        rank = int(free.sum()) - aliases.shape[1] // max(objective.outputs - 1, 1)
    solution.rank, solution.centre = rank, structure.centre
    aliased = _terms(progress, np.asarray(aliases.any(axis=1)))[1:]
    notes = describe_rank(design, solution.is_constant, free, aliased, rank)
    solution.separated = _unbounded(progress)
    if _terms(progress, progress.separated).any():
        notes.append(
            f"Some rows are predicted perfectly by {_separating_terms(progress)}, as when a level has no events. "
            "Such terms have no finite best coefficient: they are given a large one, and no standard error. The other "
            "terms are not affected. A penalty (--alpha) or pooling rare levels (--min-level-count) gives estimates."
        )
    notes += lost_in_rounding(design, _terms(progress, progress.imprecise)[1:] & design.is_numeric)
    if progress.is_at_edge:
        notes.append(
            "The optimum lies on the edge of the mean's range, which some training rows reach. New rows may be "
            "predicted beyond it, and standard errors are unreliable there. The family's default link has no edge."
        )
    solution.notes += [note for note in notes if note not in solution.notes]
    if len(progress.values) >= len(solution.losses):
        losses = np.minimum.accumulate(progress.values) / objective.columns.weight
        solution.losses = losses[np.isfinite(losses)].tolist()


def _unbounded(progress: Progress) -> Mask:
    """(1 + width,): those that have no finite optimum."""
    return _terms(progress, progress.separated) | _terms(progress, progress.without_events)


def _terms(progress: Progress, which: Mask | None) -> Mask:
    """(1 + width,): those that are marked for any output."""
    width = progress.structure.width
    return np.zeros(width, bool) if which is None else np.asarray(which.reshape(-1, width).any(axis=0))


def _failure(progress: Progress, where: str, recipe: Recipe) -> LinfoldError:
    design, loss = progress.structure.design, progress.structure.loss
    if progress.status is Status.SEPARATED:
        effects = np.abs(progress.theta * progress.objective.spread).reshape(-1, 1 + design.width)[:, 1:].max(axis=0)
        largest = name_terms(design, effects > 0.05 * effects.max(initial=0)) or "the intercept"
        return SeparationError(
            f"Perfect separation by {largest}{where}: the likelihood keeps rising as the coefficients "
            "grow without bound. Add a penalty (--alpha above 0), or drop the terms."
        )
    if progress.status is Status.INFEASIBLE:
        return InputError(
            f"No coefficients were found that keep every row's mean in the family's range{where}: check the offsets, "
            "fit an intercept, or choose another link."
        )
    if progress.status is Status.IMPRECISE:
        return ConvergenceError(*lost_in_rounding(design, _terms(progress, progress.imprecise)[1:]))
    if progress.status is Status.UNFINISHED:
        cause = f"The fit did not converge in {len(progress.values)} passes{where}."
    else:
        cause = f"The fit did not converge{where}: after {len(progress.values)} passes no step lowered the objective."
    if isinstance(loss, GLMLoss) and loss.has_edge:
        return ConvergenceError(f"{cause} Its optimum may lie on the edge of the mean's range: try the default link.")
    if isinstance(loss, GLMLoss) and not loss.family.is_convex(loss.link):
        return ConvergenceError(f"{cause} This family's loss is not convex with the {loss.link} link: try another.")
    spread = progress.objective.spread
    huge = name_terms(design, _terms(progress, spread > 1e5 * max(np.median(spread), 1))[1:])
    if huge and not is_complete(progress.structure, progress.objective.has_l1):
        cause += f" Huge values in {huge} may be why: look for codes for missing values (--na-values)."
    if recipe.max_passes:  # only estimators set this, and they respell the option as theirs
        cause += " Allow more (--max-passes)."
    return ConvergenceError(f"{cause} A stronger penalty (--alpha) needs fewer passes.")


def _separating_terms(progress: Progress) -> str:
    """When a column's first level diverges, it is the intercept and all the other levels that move."""
    design, objective = progress.structure.design, progress.objective
    which = _terms(progress, progress.separated)[1:]
    effects, shares, against = progress.theta.reshape(-1, progress.structure.width)[:, 1:], objective.columns.mean, ""
    for slots in design.level_slots:
        is_base = (shares[slots] > 0) & ~objective.free[1:][slots]
        if is_base.any() and which[slots].any() and (which[slots] | ~objective.free[1:][slots]).all():
            typical = effects[:, slots.start + int((shares[slots] * ~is_base).argmax()), None]
            which[slots] = (np.abs(effects[:, slots] - typical).max(axis=0) > 8) & (shares[slots] > 0) | is_base
            against = " and so by the terms measured against a base level (choose another with --base)"
    return (name_terms(design, which) or "the intercept") + against
