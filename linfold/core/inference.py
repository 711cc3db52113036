"""Standard errors, tests and intervals of an unpenalised fit, as statsmodels defines them.

Weights are precisions: the degrees of freedom count rows. Robust errors are the HC0 sandwich. Plain least
squares needs no further pass; the rest take one, and a few more for a dispersion or a null model with offsets.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.special import ndtr, ndtri, stdtr, stdtrit

from linfold.core.block import Block
from linfold.core.journal import Past
from linfold.core.layout import Layout
from linfold.core.linalg.factor import Factor
from linfold.core.linalg.tile import Grams, symmetric, tiles
from linfold.core.losses.glm import GLMLoss
from linfold.core.problems import Problems
from linfold.core.rows import Rows
from linfold.core.solvers.refinement import residuals_of
from linfold.core.summaries.columns import Columns
from linfold.core.summaries.keyed import Keyed
from linfold.core.training import Fit, train
from linfold.core.types import Floats
from linfold.errors import InputError

if TYPE_CHECKING:
    import pandas as pd

NEARLY_PERFECT = 1e-4
"""Below this share of unexplained variance, moments give too few digits of the residual sum of squares."""


@dataclass(frozen=True, eq=False)
class Inference:
    table: pd.DataFrame
    statistics: dict[str, float]


def coefficient_table(fit: Fit, robust: bool = False, level: float = 0.95) -> Inference:
    if not fit.has_inference:
        raise InputError(
            "Standard errors need a converged, unpenalised fit (alpha 0) of one target or two classes, "
            "without resampling, on fewer than 3,000 terms."
        )
    layout, recipe, predictor = fit.predictor.layout, fit.recipe, fit.predictor
    problem, rows, totals = fit.plan.request.problems[-1:], fit.plan.rows, fit.solution.totals[-1]
    columns, count = totals.columns, int(problem.sizes(rows)[0])
    coef = np.r_[predictor.intercept, predictor.coef[:, 0]]
    centre = np.where(np.arange(layout.width) < len(layout.dense), columns.mean, 0) * recipe.intercept
    if fit.solution.centre is not None:
        centre[: len(layout.dense)] = fit.solution.centre
    free = np.r_[recipe.intercept, columns.free(layout, recipe.intercept, penalised=False)]
    is_linear = recipe.model in ("linear", "log-linear")
    loss = fit.plan.loss if isinstance(fit.plan.loss, GLMLoss) else GLMLoss("gaussian", "identity")
    loss = GLMLoss("binomial", "logit") if recipe.model == "logistic" else loss

    # Weights enter only the log-likelihood, which is not worth reading an incremental fit's old files for.
    is_weighted = totals.moments.total != count
    sums: dict[str, Any] = {"log_weights": np.nan if is_weighted else 0.0}
    if fit.solution.factor is None or robust or (is_weighted and not rows.past.cell_moments):
        summarize = partial(_sums, layout, problem, loss, coef, centre, _null_intercept(fit, loss), robust)
        sums = problem.within(rows).fold(summarize, "inference")
    if fit.solution.factor is None:
        factor = Factor.of_gram(sums["information"].columns[0] - sums["concave"].columns.sum(axis=0), free)
        root, aliased = factor.inverse_root(), factor.null_space()[1:].any(axis=1)
    else:
        root, aliased = _least_squares_root(fit.solution.factor, columns, centre, recipe.intercept)
        sums |= _least_squares_sums(fit, rows, problem, coef)
    degrees = count - root.shape[1]
    dispersion = (sums["pearson"] / degrees if degrees > 0 else np.nan) if loss.family.has_dispersion else 1.0

    raw_root = np.vstack([root[0] - centre @ root[1:], root[1:]])
    if robust:
        influence = raw_root @ root.T
        variance = np.sum(influence @ symmetric(sums["meat"].columns[0]) * influence, axis=1)
    else:
        variance = dispersion * np.sum(raw_root**2, axis=1)
    errors = np.where(free & ~np.r_[False, aliased], np.sqrt(np.maximum(variance, 0)), np.nan)
    shown = np.flatnonzero(np.r_[recipe.intercept, predictor.terms])
    names = [("intercept", *layout.terms)[slot] for slot in shown]
    ratio = {"logit": "odds_ratio", "log": "rate_ratio"}.get("log" if recipe.model == "log-linear" else loss.link)
    table = _table(names, coef[shown], errors[shown], degrees if is_linear and not robust else None, level, ratio)

    log_likelihood = _log_likelihood(rows, problem, loss, sums, dispersion, count)
    statistics = {
        "rows": count,
        "rank": root.shape[1],
        "residual_degrees_of_freedom": degrees,
        "deviance": sums["deviance"],
        "null_deviance": sums["null_deviance"],
        "dispersion": dispersion,
        "log_likelihood": log_likelihood,
        "aic": 2 * root.shape[1] - 2 * log_likelihood,
    }
    return Inference(table, {name: float(value) for name, value in statistics.items() if np.isfinite(value)})


def _table(
    names: list[str], coef: Floats, errors: Floats, degrees: int | None, level: float, ratio: str | None
) -> pd.DataFrame:
    import pandas as pd

    with np.errstate(all="ignore"):
        statistic = coef / errors
        tail = ndtr(-np.abs(statistic)) if degrees is None else stdtr(degrees, -np.abs(statistic))
        margin = errors * (ndtri((1 + level) / 2) if degrees is None else stdtrit(degrees, (1 + level) / 2))
        columns = {"coef": coef, "std_err": errors, "statistic": statistic, "p_value": 2 * tail}
        columns |= {"ci_low": coef - margin, "ci_high": coef + margin} | ({ratio: np.exp(coef)} if ratio else {})
    return pd.DataFrame(columns, index=pd.Index(names, name="term"))


def _least_squares_root(factor: Factor, columns: Columns, centre: Floats, intercept: bool) -> tuple[Floats, Any]:
    """The solver's own factor, which TSQR may have sharpened, with the intercept's direction added."""
    slopes = factor.inverse_root()
    root = np.vstack([(centre - columns.mean * intercept) @ slopes, slopes])
    if intercept:
        root = np.column_stack([np.eye(len(root), 1) / np.sqrt(columns.weight), root])
    return root, factor.null_space().any(axis=1)


def _least_squares_sums(fit: Fit, rows: Rows, problem: Problems, coef: Floats) -> dict[str, float]:
    moments = fit.solution.totals[-1].moments
    null = moments.scatter[0, 0] + (0 if fit.recipe.intercept else moments.total * moments.mean[0, 0] ** 2)
    squares = 2 * moments.total * fit.solution.train_loss[-1, 0]
    if squares < NEARLY_PERFECT * null or (
        fit.solution.factor and fit.solution.factor.condition > 1 / NEARLY_PERFECT**2
    ):
        squares = residuals_of(rows, problem, coef[None]).squares[0]
    return {"deviance": squares, "pearson": squares, "null_deviance": null}


def _null_intercept(fit: Fit, loss: GLMLoss) -> float:
    """Of the model with no slopes. With offsets that takes a fit of its own."""
    totals, layout = fit.solution.totals[-1], fit.predictor.layout
    if not fit.recipe.intercept:
        return 0.0
    if len(totals.moments.scatter) - layout.width == (0 if layout.classes else 1):
        return float(loss.start(np.array([totals.label_share(0)]))[0])
    bare = replace(layout, dense=(), indicators=0, categorical=(), sparse=0)
    rows = replace(fit.plan.rebalanced.rows.map(_without_features), layout=bare, past=Past())
    return float(train(rows, replace(fit.recipe, threshold=None, solver="auto")).predictor.intercept[0])


def _without_features(block: Block) -> Block:
    return replace(block, dense=np.empty((len(block), 0)), codes=None, sparse=None)


def _target(block: Block, problem: Problems) -> Floats:
    return problem.sides[0][block.labels, None].astype(np.float64) if block.target is None else block.target


def _sums(
    layout: Layout,
    problem: Problems,
    loss: GLMLoss,
    coef: Floats,
    centre: Floats,
    null_intercept: float,
    robust: bool,
    block: Block,
) -> Keyed[str, Any]:
    weights, targets, width = problem.row_weights(0, block), _target(block, problem), len(coef)
    theta = np.r_[coef[0] + centre @ coef[1:], coef[1:]][:, None]
    informer = replace(loss, information="observed" if robust else "expected")
    information, concave, meat = (Grams.zeros(count, width, width) for count in (1, int(robust), int(robust)))
    total: Keyed[str, Any] = Keyed(information=information, concave=concave, meat=meat)
    for tile in tiles(block, layout, np.flatnonzero(weights), 1, centre[None, : len(layout.dense)]):
        tile.dense[:, 0] = 1
        weight, target = weights[tile.rows, None], targets[tile.rows]
        offset = np.zeros_like(weight) if block.offset is None else block.offset[tile.rows, None]
        predictor = tile.times(theta) + offset
        terms, mean = informer.terms(predictor, target, weight), loss.mean(predictor)
        tile.add_grams(np.maximum(terms.curvature, 0), information)
        if robust:
            tile.add_grams(np.maximum(-terms.curvature, 0), concave)
            tile.add_grams(terms.slope**2, meat)
        total += Keyed(
            deviance=2 * terms.value.sum(),
            null_deviance=2 * loss.terms(offset + null_intercept, target, weight).value.sum(),
            pearson=np.sum(weight * (target - mean.value) ** 2 / np.maximum(loss.family.variance(mean)[0], 1e-300)),
            saturated=0
            if loss.family.has_dispersion
            else np.sum(weight * loss.family.saturated_log_likelihood(target, 1)),
            log_weights=np.log(weight).sum(),
        )
    return total


def _log_likelihood(
    rows: Rows, problem: Problems, loss: GLMLoss, sums: dict[str, Any], dispersion: float, count: int
) -> float:
    with np.errstate(all="ignore"):
        if (loss.name, loss.link) == ("gaussian", "identity"):
            return float(sums["log_weights"] - count * (np.log(2 * np.pi * sums["deviance"] / count) + 1)) / 2
    if not loss.family.has_dispersion:
        return float(sums["saturated"] - sums["deviance"] / 2)
    saturated = problem.within(rows).fold(partial(_saturated, problem, loss, dispersion), "likelihood")
    return float(saturated - sums["deviance"] / dispersion / 2)


def _saturated(problem: Problems, loss: GLMLoss, dispersion: float, block: Block) -> float:
    weights = problem.row_weights(0, block)
    rows = np.flatnonzero(weights)
    return float(
        loss.family.saturated_log_likelihood(_target(block, problem)[rows, 0], dispersion / weights[rows]).sum()
    )
