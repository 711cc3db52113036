"""Least squares, ridge, lasso and elastic net from moments, along a whole path of penalties.

Minimises Σ w (y − b − x·β)² / (2 Σ w) plus the penalty. One pass; memory is width² per pool of rows.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from linfold.core.data.problems import Problems
from linfold.core.data.rows import Rows
from linfold.core.design.design_info import DesignInfo
from linfold.core.linalg.factor import Factor, shortest
from linfold.core.linalg.hessian import Hessian
from linfold.core.optimize.collinearity import is_exactly_collinear
from linfold.core.optimize.lasso import minimize_with_l1
from linfold.core.optimize.objective import Objective
from linfold.core.optimize.refinement import can_take_root, needs_refinement, refine, scatter_roots
from linfold.core.optimize.solution import Request, Solution, automatic_alphas, describe_rank, lost_in_rounding
from linfold.core.summaries.columns import ColumnStats
from linfold.core.summaries.moments import Moments
from linfold.core.summaries.pools import Totals
from linfold.core.types import Floats, Mask
from linfold.errors import ConvergenceError

PATH_LENGTH = 100
PATH_TOLERANCE = 1e-8
"""For the lasso fits that only draw the curves; the chosen one is then solved exactly."""
PATH_CONDITION = 1e5
"""Past this, that tolerance says too little of the error, and every fit of a path is solved exactly."""
GRAM_CONDITION = 1e9
"""Past this, a fit that no refinement follows needs the square root of the Gram matrix."""
SIDE_TARGETS = np.array([-1.0, 1.0])


@dataclass(frozen=True, eq=False)
class NormalEquations:
    """XᵀWX β = XᵀWy, about the means where there is an intercept and about zero otherwise."""

    moments: Moments
    targets: int
    intercept: bool
    root: Floats | None = None
    """Of the scatter, where that has lost too many digits."""

    @staticmethod
    def of(moments: Moments, design: DesignInfo, intercept: bool) -> NormalEquations:
        moments = (moments.with_target(SIDE_TARGETS) if design.classes else moments).pooled()
        return NormalEquations(moments, len(moments.scatter) - design.width, intercept)

    def system(self) -> tuple[Floats, Floats]:
        scatter, mean = self.moments.scatter, self.moments.mean[0]
        if not self.intercept:
            scatter = scatter + self.moments.total * np.outer(mean, mean)
        return scatter[self.targets :, self.targets :], scatter[self.targets :, : self.targets]

    @cached_property
    def _gram_and_cross(self) -> tuple[Floats, Floats]:
        gram, cross = self.system()
        return np.ascontiguousarray(gram), cross

    @cached_property
    def _uncentred_root(self) -> Floats | None:
        if self.root is None or self.intercept:
            return self.root
        return np.vstack([self.root, np.sqrt(self.moments.total) * self.moments.mean])

    def hessian(self, ridge: Floats) -> Hessian:
        root = self._uncentred_root
        return Hessian(self._gram_and_cross[0], ridge, None if root is None else root[:, self.targets :])

    def gradient(self, slopes: Floats, ridge: Floats) -> Floats:
        """At (targets, width) slopes, of half the sum of squares plus the L2 penalty."""
        root, (gram, cross) = self._uncentred_root, self._gram_and_cross
        if root is None:
            return slopes @ gram - cross.T + ridge * slopes
        features = root[:, self.targets :]
        return (slopes @ features.T - root[:, : self.targets].T) @ features + ridge * slopes

    def factor(self, ridge: Floats, free: Mask) -> Factor:
        uncentred = self.moments.total * self.moments.mean[0, self.targets :] ** 2 * self.intercept
        return self.hessian(ridge).factor(free, uncentred)

    def with_intercepts(self, slopes: Floats) -> Floats:
        """(..., targets, 1 + width) coefficients from (..., targets, width) slopes."""
        mean = self.moments.mean[0]
        intercepts = (mean[: self.targets] - slopes @ mean[self.targets :]) * self.intercept
        return np.concatenate([intercepts[..., None], slopes], axis=-1)

    def mean_loss(self, coef: Floats) -> Floats:
        """Half the mean squared error of (alphas, targets, 1 + width) coefficients, averaged over targets."""
        own = np.broadcast_to(np.eye(self.targets), (len(coef), self.targets, self.targets))
        residual = np.concatenate([own, -coef[..., 1:]], axis=-1)
        squares = (residual @ self.moments.scatter) * residual if self.root is None else (residual @ self.root.T) ** 2
        spread = squares.sum(axis=-1) / self.moments.total
        bias = residual @ self.moments.mean[0] - coef[..., 0]
        return (np.maximum(spread, 0) + bias**2).mean(axis=1) / 2  # type: ignore[no-any-return]


def solve_least_squares(
    rows: Rows, request: Request, totals: list[Totals], scoring: list[Totals | None], rereadable: bool = True
) -> Solution:
    """`scoring` holds the totals of the request's validation rows. Reads `rows` only to refine, if they allow."""
    design, recipe = rows.design, request.recipe
    systems = [NormalEquations.of(own.moments, design, recipe.intercept) for own in totals]
    columns = [own.columns for own in totals]
    scales = request.penalty_scales(columns, design)
    alphas = _alphas(request, systems, scales)

    def objective(problem: int, alpha: float) -> Objective:
        return Objective.of(columns[problem], scales[problem], design, recipe, alpha)

    scorers = {at: NormalEquations.of(own.moments, design, True) for at, own in enumerate(scoring) if own}
    is_path, is_dear = len(alphas) > 1, bool(rows.files)
    weakest = [objective(problem, alphas[-1]) for problem in range(len(systems))]
    condition = np.inf
    if is_path or request.shape.sets > 1 or design.classes or weakest[-1].has_l1:  # which no refinement follows
        condition, is_rank_known = _conditioning(systems, weakest, rows)
        if rereadable and can_take_root(design) and not (is_rank_known and condition < GRAM_CONDITION):
            sharp_systems, sharp_scorers = _with_roots(rows, request, systems, scorers)
            condition, _ = _conditioning(sharp_systems, weakest, rows)
            # Where columns were merely aliased, the Gram matrix is quicker. With too few rows, any might be near.
            if condition > GRAM_CONDITION or min(own.moments.count for own in systems) <= design.width:
                systems, scorers = sharp_systems, sharp_scorers

    coef = np.zeros((len(systems), len(alphas), systems[0].targets, 1 + design.width))
    solution = Solution(alphas, coef, totals, np.empty(coef.shape[:2]))
    for problem, system in enumerate(systems if is_path or request.shape.sets > 1 else ()):
        slopes = coef[problem, :, :, 1:]
        tolerance = PATH_TOLERANCE if is_path and condition < PATH_CONDITION else 0
        for at, alpha in enumerate(alphas):
            slopes[at], _ = _solve(system, objective(problem, alpha), slopes[max(at - 1, 0)], tolerance, solution)
        columns[problem].fill_unseen(design, slopes)
        coef[problem] = system.with_intercepts(slopes)
    if scoring:
        solution.validation_loss = np.zeros((len(scoring), len(alphas)))
        for problem, scorer in scorers.items():
            solution.validation_loss[problem] = scorer.mean_loss(coef[problem])

    for problem in range(len(systems))[request.final]:
        chosen, system = objective(problem, alphas[solution.best]), systems[problem]
        own = coef[problem, solution.best]
        slopes, factor = _solve(system, chosen, own[:, 1:], 0, solution)
        own[:] = system.with_intercepts(slopes)
        if factor is None:
            solution.notes = _collinear_note(system, chosen, slopes, design)
        else:
            if rereadable and not design.classes:
                is_exact = is_exactly_collinear(rows, factor, chosen.columns, recipe.intercept)
                if not (factor.is_full_rank or is_exact) or needs_refinement(factor, system.moments, own, is_dear):
                    own[:], factor = refine(rows, request.problems[[problem]], chosen, factor, own)
            aliased = np.asarray(factor.null_space().any(axis=1))
            solution.rank, solution.factor = factor.rank, factor
            solution.notes = describe_rank(design, chosen.columns, chosen.free[1:], aliased, factor.rank)
        chosen.columns.fill_unseen(design, own[:, 1:])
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
    system: NormalEquations, objective: Objective, start: Floats, tolerance: float, solution: Solution
) -> tuple[Floats, Factor | None]:
    """(targets, width) slopes, and unless there is an L1 penalty the factorisation behind them."""
    free, l1, l2 = objective.free[1:], objective.l1[1:], objective.l2[1:]
    if objective.has_l1:
        hessian, start = system.hessian(l2), start * free
        starts = zip(system.gradient(start, l2), start, strict=True)
        slopes, is_optimal = zip(
            *(minimize_with_l1(hessian, g, l1, free, s, tolerance) for g, s in starts), strict=True
        )
        if not all(is_optimal):
            solution.failure = ConvergenceError("The lasso did not meet its optimality conditions: raise --alpha.")
        return np.array(slopes), None
    factor, solved = system.factor(l2, free), np.zeros(start.shape)
    for _ in range(1 if system.root is None else 3):  # residuals from the root win back what solving loses
        solved -= factor.solve(system.gradient(solved, l2).T).T
    return shortest(solved.T, factor.null_space()).T, factor


def _conditioning(systems: list[NormalEquations], objectives: list[Objective], rows: Rows) -> tuple[float, bool]:
    """The worst condition of the independent columns, and whether any others are known to be exactly aliased."""
    factors = [
        system.factor(objective.l2[1:], objective.columns.free(rows.design, system.intercept, penalised=False))
        for system, objective in zip(systems, objectives, strict=True)
    ]
    is_rank_known = all(
        factor.is_full_rank
        or (own.moments.count > factor.size and is_exactly_collinear(rows, factor, objective.columns, own.intercept))
        for factor, objective, own in zip(factors, objectives, systems, strict=True)
    )
    return max(factor.condition for factor in factors), is_rank_known


def _with_roots(
    rows: Rows, request: Request, systems: list[NormalEquations], scorers: dict[int, NormalEquations]
) -> tuple[list[NormalEquations], dict[int, NormalEquations]]:
    """One pass of TSQR, for the training and the validation rows alike."""
    problems = Problems.join([request.problems, *([request.validation[list(scorers)]] if request.validation else [])])
    every = [*systems, *scorers.values()]
    roots = scatter_roots(rows, problems, [ColumnStats.of(own.moments, rows.design) for own in every])
    every = [replace(own, root=root) for own, root in zip(every, roots, strict=True)]
    return every[: len(systems)], dict(zip(scorers, every[len(systems) :], strict=True))


def _collinear_note(system: NormalEquations, objective: Objective, slopes: Floats, design: DesignInfo) -> list[str]:
    """On numeric columns among which the lasso had to choose by differences that rounding hides."""
    l1, l2 = objective.l1[1:], objective.l2[1:]
    contending = (slopes != 0) | (np.abs(system.gradient(slopes, l2)) > 0.9999 * l1)
    factor = system.factor(l2, objective.free[1:] & design.is_numeric & contending.any(axis=0))
    return lost_in_rounding(design, np.asarray(factor.null_space().any(axis=1)))
