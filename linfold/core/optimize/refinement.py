"""Accuracy on demand: the extra passes that ill-conditioned least squares needs.

The normal equations lose as many digits as the Gram matrix's condition has. Each refinement pass wins
those back from residuals in double-double. Where the Gram matrix is too poor even to steer that, or to
tell the rank, a TSQR pass replaces its factor first.
"""

from functools import partial

import numpy as np

from linfold.core.block import Block
from linfold.core.data.problems import Problems
from linfold.core.data.rows import Rows
from linfold.core.design.design_info import DesignInfo
from linfold.core.engine.keyed import Keyed
from linfold.core.linalg.factor import EPSILON, Factor, shortest
from linfold.core.optimize.objective import Objective
from linfold.core.summaries.columns import ColumnStats
from linfold.core.summaries.moments import Moments
from linfold.core.summaries.residuals import Residuals
from linfold.core.summaries.triangle import Triangle
from linfold.core.types import Floats

REFINE_ABOVE = 8e3
"""The condition at which the normal equations keep fewer than about 12 digits."""
CANCELLATION = 100
"""The intercept is ȳ − x̄·β; where those terms dwarf every coefficient, it loses digits too."""
TEN_DIGITS = 5e5
TSQR_ABOVE = 1e10
TSQR_WIDTH = 512
"""TSQR needs levels and sparse columns as dense ones, which past this many costs too much."""
MOST_PASSES = 6


def needs_refinement(factor: Factor, moments: Moments, coef: Floats, is_dear: bool = False) -> bool:
    """Given the factor's rank. Where a pass `is_dear`, as for an incremental fit, ten digits are enough."""
    slots = len(moments.scatter) - factor.size + factor.order
    variance = moments.variance[slots]
    # Sparse columns are centred after their squares are summed, so a large mean costs them digits.
    uncentred = np.max(moments.offset[0, slots] ** 2 / np.where(variance > 0, variance, np.inf), initial=1)
    terms = np.abs(coef[:, 1:]) @ np.abs(moments.mean[0, -factor.size :]) if factor.size else 0
    cancellation = np.max(terms / (np.abs(coef).max(axis=1) + 1e-300) * (coef[:, 0] != 0), initial=1)
    condition = factor.condition * uncentred
    if is_dear:
        return bool(condition * cancellation > TEN_DIGITS)
    return bool(condition > REFINE_ABOVE or cancellation > CANCELLATION)


def can_take_root(design: DesignInfo) -> bool:
    return design.width - len(design.dense) <= TSQR_WIDTH


def scatter_roots(rows: Rows, problems: Problems, columns: list[ColumnStats]) -> list[Floats]:
    """One pass: for each problem, a square root of the centred scatter of [targets | design]."""
    centres, width = [own.centre(rows.design) for own in columns], rows.design.width
    triangles = problems.within(rows).fold(partial(_triangles, rows.design, problems, centres), "TSQR")
    # With the ones eliminated first, the rest of the triangle is that of the centred columns.
    return [np.roll(triangles[problem].upper[1:, 1:], -width, axis=1) for problem in range(len(problems))]


def sharper_factor(rows: Rows, problem: Problems, objective: Objective, factor: Factor) -> tuple[Factor, float]:
    """The factor, from a TSQR pass if need be, and the share of an error that a step by it leaves."""
    design, columns, intercept = rows.design, objective.columns, objective.free[0]
    if (factor.is_full_rank and factor.condition <= TSQR_ABOVE) or not can_take_root(design):
        return factor, EPSILON * factor.condition
    summarize = partial(_triangle, design, problem, columns.centre(design) if intercept else None)
    upper = problem.within(rows).fold(summarize, "TSQR").upper
    # With the ones eliminated first, the rest of the triangle is that of the centred columns.
    root = upper[int(intercept) :, 1:]
    root = np.vstack([root, np.diag(np.sqrt(objective.l2[1:]))])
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
    for _ in range(MOST_PASSES):
        gradient = residuals_of(rows, problem, coef).centred(mean) - objective.l2 * coef
        slopes = factor.solve(gradient[:, 1:].T)
        if flat.shape[1]:
            slopes = shortest(coef[:, 1:].T + slopes, flat) - coef[:, 1:].T
        step = np.column_stack([gradient[:, 0] / columns.weight * intercept - mean @ slopes, slopes.T])
        coef += step
        size = max(np.max(np.abs(s) / objective.yardstick(c)) for s, c in zip(step, coef, strict=True))
        if size * contraction < EPSILON**1.25 or size > previous / 4:
            break
        previous = size
    return coef, factor


def residuals_of(rows: Rows, problem: Problems, coef: Floats) -> Residuals:
    return problem.within(rows).fold(partial(_residuals, rows.design, problem, coef), "residuals")


def _triangle(design: DesignInfo, problem: Problems, centre: Floats | None, block: Block) -> Triangle:
    return Triangle.of(block, design, problem.row_weights(0, block), centre, np.empty((len(block), 0)))


def _triangles(design: DesignInfo, problems: Problems, centres: list[Floats], block: Block) -> Keyed[int, Triangle]:
    triangles: Keyed[int, Triangle] = Keyed()
    for problem, (centre, sides) in enumerate(zip(centres, problems.sides, strict=True)):
        targets = 2.0 * sides[block.labels, None] - 1 if block.target is None else block.target
        triangles[problem] = Triangle.of(block, design, problems.row_weights(problem, block), centre, targets)
    return triangles


def _residuals(design: DesignInfo, problem: Problems, coef: Floats, block: Block) -> Residuals:
    assert block.target is not None
    return Residuals.of(block, design, problem.row_weights(0, block), block.target, coef)
