"""Least squares, ridge, lasso and elastic net from moments, along a whole path of penalties.

Minimises Σ w (y − b − x·β)² / (2 Σ w) plus the penalty. One pass; memory is width² per pool of rows.

The normal equations lose as many digits as the Gram matrix's condition has. Passes of iterative refinement win those
back from residuals in double-double. Where the Gram matrix is too poor even for that, or to tell the rank, a TSQR pass
replaces its factor first.
"""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from operator import itemgetter

import numpy as np

from linfold.core.block import Block
from linfold.core.data.problems import Problems
from linfold.core.data.rows import Rows
from linfold.core.design.design_info import DesignInfo
from linfold.core.engine.keyed import Keyed
from linfold.core.linalg.factor import EPSILON, Factor, Hessian, shortest
from linfold.core.linalg.tile import tiles
from linfold.core.optimize.lasso import minimize_with_l1
from linfold.core.optimize.objective import Objective
from linfold.core.optimize.solution import Request, Solution, automatic_alphas, describe_rank, lost_in_rounding
from linfold.core.storage.cache import Codec
from linfold.core.summaries.columns import ColumnStats
from linfold.core.summaries.incremental import fold_by_file
from linfold.core.summaries.moments import Moments
from linfold.core.summaries.pools import Scoring, Totals
from linfold.core.summaries.residuals import Residuals
from linfold.core.summaries.triangle import TSQR_ABOVE, RFactor, can_take_root
from linfold.core.types import Floats, Mask
from linfold.errors import ConvergenceError

PATH_LENGTH = 100
PATH_TOLERANCE = 1e-8
"""For the lasso fits that only draw the curves; the chosen one is then solved exactly."""
PATH_CONDITION = 1e5
"""Past this, that tolerance says too little of the error, and every fit of a path is solved exactly."""
GRAM_CONDITION = 1e9
"""Past this, a fit that no refinement follows needs the square root of the Gram matrix."""
BINARY_TARGETS = np.array([-1.0, 1.0])
REFINE_ABOVE = 8e3
"""The condition at which the normal equations keep fewer than about 12 digits."""
CANCELLATION = 100
"""The intercept is ȳ − x̄·β; where those terms dwarf every coefficient, it loses digits too."""
NEARLY_PERFECT = 1e-4
"""Below this share of unexplained variance, moments give too few digits of the residual sum of squares."""
TEN_DIGITS = 5e5
MOST_REFINEMENTS = 6
ROUNDING = 256 * EPSILON
"""Of a relation's terms, for each unit of the independent columns' condition."""
MOST_ROUNDING = 1e-10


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
        moments = (moments.with_target(BINARY_TARGETS) if design.classes else moments).pooled()
        return NormalEquations(moments, len(moments.scatter) - design.width, intercept)

    @cached_property
    def gram_and_cross(self) -> tuple[Floats, Floats]:
        scatter, mean = self.moments.scatter, self.moments.mean[0]
        if not self.intercept:
            scatter = scatter + self.moments.total * np.outer(mean, mean)
        features = scatter[self.targets :]
        return np.ascontiguousarray(features[:, self.targets :]), features[:, : self.targets]

    @cached_property
    def _uncentred_root(self) -> Floats | None:
        if self.root is None or self.intercept:
            return self.root
        return np.vstack([self.root, np.sqrt(self.moments.total) * self.moments.mean])

    def hessian(self, ridge: Floats) -> Hessian:
        root = self._uncentred_root
        return Hessian(self.gram_and_cross[0], ridge, None if root is None else root[:, self.targets :])

    def gradient(self, slopes: Floats, ridge: Floats) -> Floats:
        """At (targets, width) slopes, of half the sum of squares plus the L2 penalty."""
        root, (gram, cross) = self._uncentred_root, self.gram_and_cross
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
        identity = np.broadcast_to(np.eye(self.targets), (len(coef), self.targets, self.targets))
        residual = np.concatenate([identity, -coef[..., 1:]], axis=-1)
        squares = (residual @ self.moments.scatter) * residual if self.root is None else (residual @ self.root.T) ** 2
        spread = squares.sum(axis=-1) / self.moments.total
        bias = residual @ self.moments.mean[0] - coef[..., 0]
        return (np.maximum(spread, 0) + bias**2).mean(axis=1) / 2  # type: ignore[no-any-return]


def solve_least_squares(
    rows: Rows, request: Request, totals: list[Totals], scoring: Scoring, rereadable: bool
) -> Solution:
    """Reads `rows` only to refine, if they allow."""
    design, recipe = rows.design, request.recipe
    systems = [NormalEquations.of(total.moments, design, recipe.intercept) for total in totals]
    columns = [total.columns for total in totals]
    scales = request.penalty_scales(columns, design)
    alphas = _alphas(request, systems, scales)

    def objective(problem: int, alpha: float) -> Objective:
        return Objective.of(columns[problem], scales[problem], design, recipe, alpha)

    scorers = {at: NormalEquations.of(total.moments, design, True) for at, total in enumerate(scoring) if total}
    is_path, is_costly = len(alphas) > 1, bool(rows.files)
    weakest = [objective(problem, alphas[-1]) for problem in range(len(systems))]
    condition = np.inf
    if is_path or request.shape.sets > 1 or design.classes or weakest[-1].has_l1:  # which no refinement follows
        condition, is_rank_known = _conditioning(systems, weakest, rows)
        if rereadable and can_take_root(design) and not (is_rank_known and condition < GRAM_CONDITION):
            sharp_systems, sharp_scorers = _with_roots(rows, request, systems, scorers)
            condition, _ = _conditioning(sharp_systems, weakest, rows)
            # Where columns were merely aliased, the Gram matrix is quicker. With too few rows, any might be near.
            if condition > GRAM_CONDITION or min(system.moments.count for system in systems) <= design.width:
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
        best = coef[problem, solution.best]
        slopes, factor = _solve(system, chosen, best[:, 1:], 0, solution)
        best[:] = system.with_intercepts(slopes)
        if factor is None:
            solution.notes = _collinear_note(system, chosen, slopes, design)
        else:
            if rereadable and not design.classes:
                is_exact = is_exactly_collinear(rows, factor, chosen.columns, recipe.intercept)
                if not (factor.is_full_rank or is_exact) or needs_refinement(factor, system.moments, best, is_costly):
                    best[:], factor = refine(rows, request.problems[[problem]], chosen, factor, best)
            aliased = np.asarray(factor.null_space().any(axis=1))
            solution.rank, solution.factor = factor.rank, factor
            solution.notes = describe_rank(design, solution.is_constant, chosen.free[1:], aliased, factor.rank)
        chosen.columns.fill_unseen(design, best[:, 1:])
    solution.train_loss[:] = [system.mean_loss(by_alpha) for system, by_alpha in zip(systems, coef, strict=True)]
    return solution


def _alphas(request: Request, systems: list[NormalEquations], scales: list[Floats]) -> Floats:
    penalty = request.recipe.penalty
    if penalty.alphas != "auto":
        return np.sort(penalty.alphas)[::-1].astype(np.float64)
    gradients, curvatures = [], []
    for system, scale in zip(systems[request.final], scales[request.final], strict=True):
        gram, cross = system.gram_and_cross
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
        gradients = system.gradient(start, l2)
        fits = (minimize_with_l1(hessian, g, l1, free, s, tolerance) for g, s in zip(gradients, start, strict=True))
        slopes, is_optimal = zip(*fits, strict=True)
        if not all(is_optimal):
            solution.failure = ConvergenceError("The lasso did not meet its optimality conditions: raise --alpha.")
        return np.array(slopes), None
    factor, solved = system.factor(l2, free), np.zeros(start.shape)
    for _ in range(1 if system.root is None else 3):  # residuals from the root win back what solving loses
        solved -= factor.solve(system.gradient(solved, l2).T).T
    return shortest(solved.T, factor.null_space()).T, factor


def _conditioning(systems: list[NormalEquations], objectives: list[Objective], rows: Rows) -> tuple[float, bool]:
    """The worst condition of the independent columns, and whether any others are known to be exactly aliased."""
    conditions, is_rank_known = [], True
    for system, objective in zip(systems, objectives, strict=True):
        stats, intercept = objective.columns, system.intercept
        factor = system.factor(objective.l2[1:], stats.free(rows.design, intercept, penalised=False))
        conditions.append(factor.condition)
        if is_rank_known and not factor.is_full_rank:
            is_rank_known = system.moments.count > factor.size and is_exactly_collinear(rows, factor, stats, intercept)
    return max(conditions), is_rank_known


def _with_roots(
    rows: Rows, request: Request, systems: list[NormalEquations], scorers: dict[int, NormalEquations]
) -> tuple[list[NormalEquations], dict[int, NormalEquations]]:
    """One pass of TSQR, for the training and the validation rows alike."""
    problems = Problems.join([request.problems, *([request.validation[list(scorers)]] if request.validation else [])])
    every = [*systems, *scorers.values()]
    centres = [ColumnStats.of(system.moments, rows.design).centre(rows.design) for system in every]
    triangles = problems.within(rows).fold(partial(_triangles, rows.design, problems, centres), "TSQR")
    # With the ones eliminated first, the rest of the triangle is that of the centred columns. The targets lead.
    roots = (np.roll(triangles[at].upper[1:, 1:], -rows.design.width, axis=1) for at in range(len(every)))
    every = [replace(system, root=root) for system, root in zip(every, roots, strict=True)]
    return every[: len(systems)], dict(zip(scorers, every[len(systems) :], strict=True))


def _collinear_note(system: NormalEquations, objective: Objective, slopes: Floats, design: DesignInfo) -> list[str]:
    """On numeric columns among which the lasso had to choose by differences that rounding hides."""
    l1, l2 = objective.l1[1:], objective.l2[1:]
    contending = (slopes != 0) | (np.abs(system.gradient(slopes, l2)) > 0.9999 * l1)
    factor = system.factor(l2, objective.free[1:] & design.is_numeric & contending.any(axis=0))
    return lost_in_rounding(design, np.asarray(factor.null_space().any(axis=1)))


def needs_refinement(factor: Factor, moments: Moments, coef: Floats, is_costly: bool = False) -> bool:
    """Given the factor's rank. Where a pass `is_costly`, as for an incremental fit, ten digits are enough."""
    slots = len(moments.scatter) - factor.size + factor.order
    variance = moments.variance[slots]
    # Sparse columns are centred after their squares are summed, so a large mean costs them digits.
    uncentred = np.max(moments.offset[0, slots] ** 2 / np.where(variance > 0, variance, np.inf), initial=1)
    terms = np.abs(coef[:, 1:]) @ np.abs(moments.mean[0, -factor.size :]) if factor.size else 0
    cancellation = np.max(terms / (np.abs(coef).max(axis=1) + 1e-300) * (coef[:, 0] != 0), initial=1)
    condition = factor.condition * uncentred
    if is_costly:
        return bool(condition * cancellation > TEN_DIGITS)
    return bool(condition > REFINE_ABOVE or cancellation > CANCELLATION)


def sharper_factor(rows: Rows, problem: Problems, objective: Objective, factor: Factor) -> tuple[Factor, float]:
    """The factor, from a TSQR pass if need be, and the share of an error that a step by it leaves."""
    design, columns, intercept = rows.design, objective.columns, objective.free[0]
    if (factor.is_full_rank and factor.condition <= TSQR_ABOVE) or not can_take_root(design):
        return factor, EPSILON * factor.condition
    summarize = partial(_triangle, design, problem, columns.centre(design) if intercept else None)
    upper = problem.within(rows).fold(summarize, "TSQR").upper
    # With the ones eliminated first, the rest of the triangle is that of the centred columns.
    root = np.vstack([upper[int(intercept) :, 1:], np.diag(np.sqrt(objective.l2[1:]))])
    magnitudes = np.sqrt(columns.weight * (columns.variance + columns.mean**2) + objective.l2[1:])
    factor = Factor.of_root(root, objective.free[1:], magnitudes)
    return factor, EPSILON * np.sqrt(factor.condition)


def refine(rows: Rows, problem: Problems, objective: Objective, factor: Factor, coef: Floats) -> tuple[Floats, Factor]:
    """Correct (targets, 1 + width) coefficients until they are right to rounding."""
    factor, contraction = sharper_factor(rows, problem, objective, factor)
    columns, intercept = objective.columns, objective.free[0]
    mean, coef = columns.mean * intercept, coef.copy()
    flat = factor.null_space()
    previous = np.inf
    for _ in range(MOST_REFINEMENTS):
        gradient = residuals_of(rows, problem, coef).centred(mean) - objective.l2 * coef
        slopes = factor.solve(gradient[:, 1:].T)
        if flat.shape[1]:
            slopes = shortest(coef[:, 1:].T + slopes, flat) - coef[:, 1:].T
        step = np.column_stack([gradient[:, 0] / columns.weight * intercept - mean @ slopes, slopes.T])
        coef += step
        size = max(np.max(np.abs(s) / objective.error_scale(c)) for s, c in zip(step, coef, strict=True))
        if size * contraction < EPSILON**1.25 or size > previous / 4:
            break
        previous = size
    return coef, factor


def residuals_of(rows: Rows, problem: Problems, coef: Floats) -> Residuals:
    return problem.within(rows).fold(partial(_residuals, rows.design, problem, coef), "residuals")


def _triangle(design: DesignInfo, problem: Problems, centre: Floats | None, block: Block) -> RFactor:
    return RFactor.of(block, design, problem.row_weights(0, block), centre, np.empty((len(block), 0)))


def _triangles(design: DesignInfo, problems: Problems, centres: list[Floats], block: Block) -> Keyed[int, RFactor]:
    triangles: Keyed[int, RFactor] = Keyed()
    for problem, (centre, outcomes) in enumerate(zip(centres, problems.outcomes, strict=True)):
        targets = 2.0 * outcomes[block.labels, None] - 1 if block.target is None else block.target
        triangles[problem] = RFactor.of(block, design, problems.row_weights(problem, block), centre, targets)
    return triangles


def _residuals(design: DesignInfo, problem: Problems, coef: Floats, block: Block) -> Residuals:
    assert block.target is not None
    return Residuals.of(block, design, problem.row_weights(0, block), block.target, coef)


def is_exactly_collinear(rows: Rows, factor: Factor, columns: ColumnStats, intercept: bool) -> bool:
    """Whether the relations in the factor's null space hold exactly. False unless the rows keep summaries by file.

    Moments cannot tell a total of other columns from one that is off in its eighth digit. A full fit asks TSQR; an
    incremental fit checks each file once. Relations among levels alone are exact by their nature.
    """
    if not rows.files or factor.is_full_rank:
        return False
    design, null = rows.design, factor.null_space()
    numeric = np.flatnonzero(design.is_numeric & null.any(axis=1))
    if not len(numeric):
        return True
    null = null[:, null[numeric].any(axis=0)]
    sizes = (np.abs(columns.mean) + np.sqrt(columns.variance)) @ np.abs(null)
    tolerance = min(ROUNDING * factor.condition, MOST_ROUNDING) * sizes
    count = partial(_exceptions, design, rows.split.folds, null, columns.mean @ null * intercept, tolerance)
    relations = null[numeric] / np.linalg.norm(null[numeric], axis=1, keepdims=True)
    key = [design.slot_names[slot] for slot in numeric], int(np.linalg.matrix_rank(relations, 1e-6))
    codec = Codec[int]("collinearity", lambda found: {"exceptions": found}, itemgetter("exceptions"))
    return not fold_by_file(rows, count, 0, codec, key)


def _exceptions(design: DesignInfo, folds: int, null: Floats, constant: Floats, tolerance: Floats, block: Block) -> int:
    trains = np.ones(len(block), bool) if block.part is None else block.part < folds
    chosen = np.flatnonzero(trains & (block.weight is None or block.weight > 0))
    pieces = tiles(block, design, chosen, outputs=null.shape[1])
    return sum(int(np.sum(np.abs(tile.times(np.ascontiguousarray(null)) - constant) > tolerance)) for tile in pieces)
