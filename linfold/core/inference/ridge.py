"""Bayesian variances of a logistic model under a ridge, which is then a normal prior. They are for drawing effects.

The information is measured on a sample of the training rows, so that a default fit takes no further pass.
"""

from collections.abc import Callable

import numpy as np
from scipy.linalg import lapack, solve_triangular
from scipy.special import expit

from linfold.core.block import Block
from linfold.core.engine import one_blas_thread
from linfold.core.linalg.tile import Grams, symmetric, tiles
from linfold.core.optimize.objective import Objective
from linfold.core.prediction.intervals import WIDEST_STORED
from linfold.core.training import Fit
from linfold.core.types import Floats


def ridge_variances(fit: Fit, sample: Block) -> Callable[[Floats], Floats] | None:
    """From (m, width) combinations of the slopes to their (1, m) variances. The `sample` is even."""
    recipe, predictor, design = fit.recipe, fit.predictor, fit.predictor.design
    is_ridge = recipe.model == "logistic" and fit.alpha > 0 and not recipe.penalty.l1_ratio and not design.is_smooth
    is_single = len(design.classes) == 2 and len(predictor.intercept) == 1
    weights = np.ones(len(sample)) if sample.weight is None else sample.weight
    if not (is_ridge and is_single and fit.is_untouched and weights.any()) or design.width > WIDEST_STORED:
        return None
    columns = fit.solution.totals[-1].columns
    centre, weights = columns.centre(design) * recipe.intercept, weights * columns.weight / weights.sum()
    theta = np.vstack([predictor.intercept + centre @ predictor.coef, predictor.coef])
    information = Grams.zeros(1, len(theta), len(theta))
    for tile in tiles(sample, design, np.flatnonzero(weights), 1, centre[None]):
        tile.dense[:, 0] = 1
        share = expit(tile.times(theta) + (0 if sample.offset is None else sample.offset[tile.rows, None]))
        tile.add_grams(weights[tile.rows, None] * share * (1 - share), information)
    scale = columns.penalty_scale(design, recipe.penalty.standardize)
    objective = Objective.of(columns, scale, design, recipe, fit.alpha)
    free = np.flatnonzero(objective.free)
    lower, failed = lapack.dpotrf(
        (symmetric(information.columns[0]) + np.diag(objective.l2))[np.ix_(free, free)], lower=1
    )

    def variances(contrasts: Floats) -> Floats:
        rows = np.pad(contrasts, ((0, 0), (1, 0)))[:, free]
        with one_blas_thread():  # waking the others takes longer than so small a solve
            return np.asarray(np.sum(solve_triangular(lower, rows.T, lower=True) ** 2, axis=0)[None])

    return None if failed else variances
