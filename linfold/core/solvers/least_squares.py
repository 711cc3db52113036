"""Least squares, ridge, lasso and elastic net from moments, along a whole path of penalties.

Minimises Σ w (y − b − x·β)² / (2 Σ w) plus the penalty. One pass; memory is width² per pool of rows.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from linfold.core.layout import Layout
from linfold.core.linalg.factor import Factor, shortest
from linfold.core.rows import Rows
from linfold.core.solvers.lasso import minimize_with_l1
from linfold.core.solvers.objective import Objective
from linfold.core.solvers.refinement import needs_refinement, refine
from linfold.core.solvers.solution import Request, Solution, automatic_alphas, describe_rank
from linfold.core.summaries.moments import Moments
from linfold.core.summaries.pools import Totals
from linfold.core.types import Floats

PATH_LENGTH = 100
PATH_TOLERANCE = 1e-8
"""For the lasso fits that only draw the curves; the chosen one is then solved exactly."""
SIDE_TARGETS = np.array([-1.0, 1.0])


@dataclass(frozen=True, eq=False)
class NormalEquations:
    """XᵀWX β = XᵀWy, about the means where there is an intercept and about zero otherwise."""

    moments: Moments
    targets: int
    intercept: bool

    @staticmethod
    def of(moments: Moments, layout: Layout, intercept: bool) -> NormalEquations:
        moments = (moments.with_target(SIDE_TARGETS) if layout.classes else moments).pooled()
        return NormalEquations(moments, len(moments.scatter) - layout.width, intercept)

    def system(self) -> tuple[Floats, Floats]:
        scatter, mean = self.moments.scatter, self.moments.mean[0]
        if not self.intercept:
            scatter = scatter + self.moments.total * np.outer(mean, mean)
        return scatter[self.targets :, self.targets :], scatter[self.targets :, : self.targets]

    def with_intercepts(self, slopes: Floats) -> Floats:
        """(..., targets, 1 + width) coefficients from (..., targets, width) slopes."""
        mean = self.moments.mean[0]
        intercepts = (mean[: self.targets] - slopes @ mean[self.targets :]) * self.intercept
        return np.concatenate([intercepts[..., None], slopes], axis=-1)

    def mean_loss(self, coef: Floats) -> Floats:
        """Half the mean squared error of (alphas, targets, 1 + width) coefficients, averaged over targets."""
        own = np.broadcast_to(np.eye(self.targets), (len(coef), self.targets, self.targets))
        residual = np.concatenate([own, -coef[..., 1:]], axis=-1)
        spread = np.sum((residual @ self.moments.scatter) * residual, axis=-1) / self.moments.total
        bias = residual @ self.moments.mean[0] - coef[..., 0]
        return (np.maximum(spread, 0) + bias**2).mean(axis=1) / 2  # type: ignore[no-any-return]


def solve_least_squares(
    rows: Rows, request: Request, totals: list[Totals], scoring: list[Totals | None], rereadable: bool = True
) -> Solution:
    """`scoring` holds the totals of the request's validation rows. Reads `rows` only to refine, if they allow."""
    layout, recipe = rows.layout, request.recipe
    systems = [NormalEquations.of(own.moments, layout, recipe.intercept) for own in totals]
    columns = [own.columns for own in totals]
    scales = request.penalty_scales(columns, layout)
    alphas = _alphas(request, systems, scales)

    def objective(problem: int, alpha: float) -> Objective:
        return Objective.of(columns[problem], scales[problem], layout, recipe, alpha)

    coef = np.zeros((len(systems), len(alphas), systems[0].targets, 1 + layout.width))
    for problem, system in enumerate(systems if len(alphas) > 1 or request.shape.sets > 1 else ()):
        gram, cross = system.system()
        slopes = coef[problem, :, :, 1:]
        for at, alpha in enumerate(alphas):
            tolerance = PATH_TOLERANCE if len(alphas) > 1 else 0
            slopes[at], _ = _solve(gram, cross, objective(problem, alpha), slopes[max(at - 1, 0)], tolerance)
        columns[problem].fill_unseen(layout, slopes)
        coef[problem] = system.with_intercepts(slopes)

    solution = Solution(alphas, coef, totals, np.empty(coef.shape[:2]))
    if scoring:
        solution.validation_loss = np.zeros((len(scoring), len(alphas)))
        for problem, held_out in enumerate(scoring):
            if held_out is not None:
                scorer = NormalEquations.of(held_out.moments, layout, intercept=True)
                solution.validation_loss[problem] = scorer.mean_loss(coef[problem])
    for problem in range(len(systems))[request.final]:
        chosen, system, own = (
            objective(problem, alphas[solution.best]),
            systems[problem],
            coef[problem, solution.best],
        )
        slopes, factor = _solve(*system.system(), chosen, own[:, 1:], 0)
        own[:] = system.with_intercepts(slopes)
        if factor is not None:
            is_dear = rows.past.cell_moments is not None
            if rereadable and not layout.classes and needs_refinement(factor, system.moments, own, is_dear):
                own[:], factor = refine(rows, request.problems[[problem]], chosen, factor, own)
            aliased = np.asarray(factor.null_space().any(axis=1))
            solution.rank, solution.factor = factor.rank, factor
            solution.notes = describe_rank(layout, chosen.columns, chosen.free[1:], aliased, factor.rank)
        chosen.columns.fill_unseen(layout, own[:, 1:])
    solution.train_loss[:] = [system.mean_loss(own) for system, own in zip(systems, coef, strict=True)]
    return solution


def _alphas(request: Request, systems: list[NormalEquations], scales: list[Floats]) -> Floats:
    penalty = request.recipe.penalty
    if penalty.alphas != "auto":
        return np.sort(penalty.alphas)[::-1].astype(np.float64)
    gradients, curvatures = [], []
    for system, scale in zip(systems[request.final], scales[request.final], strict=True):
        gram, cross = system.system()
        weight = 1 if penalty.per_weight else system.moments.total
        gradients.append(cross.T / scale / weight)
        curvatures.append(gram.diagonal() / scale**2 / weight)
    return automatic_alphas(np.array(gradients), np.array(curvatures), penalty, PATH_LENGTH)


def _solve(
    gram: Floats, cross: Floats, objective: Objective, start: Floats, tolerance: float
) -> tuple[Floats, Factor | None]:
    """(targets, width) slopes, and unless there is an L1 penalty the factorisation behind them."""
    free, l1, l2 = objective.free[1:], objective.l1[1:], objective.l2[1:]
    hessian = gram.copy()
    hessian.flat[:: len(gram) + 1] += l2
    if l1.any():
        starts = zip(start * free, cross.T, strict=True)
        return np.array([minimize_with_l1(hessian, hessian @ s - c, l1, free, s, tolerance) for s, c in starts]), None
    factor = Factor.of_gram(hessian, free)
    return shortest(factor.solve(cross), factor.null_space()).T, factor
