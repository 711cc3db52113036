"""The covariance of the coefficients: the inverse of the information, or the sandwich.

It is held as a square root, about the columns' centre. The intercept comes first.
"""

import numpy as np

from linfold.core.inference.fit_statistics import FittedModel
from linfold.core.linalg.factor import Factor, Hessian
from linfold.core.linalg.tile import Grams, symmetric
from linfold.core.summaries.columns import ColumnStats
from linfold.core.summaries.triangle import TSQR_ABOVE, can_take_root
from linfold.core.types import Floats, Mask


def standard_errors(model: FittedModel) -> tuple[Floats, int]:
    """NaN where a coefficient is fixed, aliased or separated. Also gives the rank of the design."""
    solution, centre, intercept = model.fit.solution, model.centre, model.fit.recipe.intercept
    free = np.r_[intercept, model.columns.free(model.design, intercept, penalised=False)]
    if (factor := solution.factor) is None:
        factor = _information_factor(model.sums.information, free, centre)
        if not (factor.is_full_rank and factor.condition < TSQR_ABOVE) and can_take_root(model.design):
            model.sums = model.read_sums(with_roots=True)
            factor = _information_factor(model.sums.information, free, centre)
        root, flat = factor.inverse_root(), factor.null_space()
    else:
        if model.robust and factor.condition > TSQR_ABOVE and can_take_root(model.design):
            model.sums = model.read_sums(with_roots=True)
        root, flat = _least_squares_root(factor, model.columns, centre, intercept)
    rank = root.shape[1] if solution.rank is None else solution.rank + intercept
    raw_root = np.vstack([root[0] - centre @ root[1:], root[1:]])
    if model.robust:
        variance = sandwich((raw_root, root), model.sums.meat)
    else:
        variance = model.dispersion(rank) * np.sum(raw_root**2, axis=1)
    has_error = free & ~_is_aliased(flat, centre) & (True if solution.separated is None else ~solution.separated)
    return np.where(has_error, np.sqrt(np.maximum(variance, 0)), np.nan), rank


def sandwich(bread: tuple[Floats, Floats], meat: Grams) -> Floats:
    """The diagonal of B · meat · Bᵀ. The bread B = L Rᵀ is given as (L, R), since the product loses digits."""
    left, right = bread
    if meat.roots is not None:
        return np.asarray(np.sum((meat.roots[0] @ right @ left.T) ** 2, axis=0))
    product = left @ right.T
    return np.asarray(np.sum(product @ symmetric(meat.columns[0]) * product, axis=1))


def _information_factor(information: Grams, free: Mask, centre: Floats) -> Factor:
    """From the positive and the negative curvature of the rows. Only the first alone has a root."""
    positive, negative = information.columns
    root = None if information.roots is None or negative.any() else information.roots[0]
    hessian = Hessian(symmetric(positive - negative), np.zeros(len(free)), root)
    return hessian.factor(free, positive[0, 0] * np.r_[0, centre] ** 2)


def _least_squares_root(factor: Factor, columns: ColumnStats, centre: Floats, intercept: bool) -> tuple[Floats, Floats]:
    """The solver's own inverse root and null space, which TSQR may have sharpened, with the intercept added."""
    shift = centre - columns.mean * intercept
    root, flat = (np.vstack([shift @ slopes, slopes]) for slopes in (factor.inverse_root(), factor.null_space()))
    if intercept:
        root = np.column_stack([np.eye(len(root), 1) / np.sqrt(columns.weight), root])
    return root, flat


def _is_aliased(flat: Floats, centre: Floats) -> Mask:
    """The intercept is too, where the aliased columns add up to a constant other than zero."""
    constants, sizes = flat[0] - centre @ flat[1:], np.abs(flat[0]) + np.abs(centre) @ np.abs(flat[1:])
    return np.r_[np.any(np.abs(constants) > 1e-6 * sizes), flat[1:].any(axis=1)]  # type: ignore[no-any-return]
