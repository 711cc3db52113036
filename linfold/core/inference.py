"""Standard errors, tests and intervals of an unpenalised fit, as statsmodels defines them.

Weights are precisions: the degrees of freedom count the rows that have any. Robust errors are the HC0
sandwich. Least squares needs no further pass; the rest take one, and a few more for a dispersion, a null model with
offsets or ill-conditioned columns.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.special import gammaln, ndtr, ndtri, stdtr, stdtrit

from linfold.core.block import Block
from linfold.core.data.problems import Problems
from linfold.core.data.rows import Rows
from linfold.core.design.design_info import DesignInfo
from linfold.core.engine.keyed import Keyed
from linfold.core.linalg.factor import Factor
from linfold.core.linalg.hessian import Hessian
from linfold.core.linalg.tile import Grams, symmetric, tiles
from linfold.core.losses.glm import GLMLoss
from linfold.core.optimize.refinement import TSQR_ABOVE, can_take_root, residuals_of
from linfold.core.storage.cache import SummaryCache
from linfold.core.summaries.columns import ColumnStats
from linfold.core.training import Fit, train
from linfold.core.types import Floats, Mask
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
    design, recipe, predictor, solution = fit.predictor.design, fit.recipe, fit.predictor, fit.solution
    problem, rows, columns = fit.plan.request.problems[-1:], fit.plan.rows, solution.totals[-1].columns
    coef = np.r_[predictor.intercept, predictor.coef[:, 0]]
    centre = columns.centre(design) * recipe.intercept if solution.centre is None else solution.centre
    free = np.r_[recipe.intercept, columns.free(design, recipe.intercept, penalised=False)]
    loss = fit.plan.spec.likelihood(recipe)
    assert loss is not None

    def read(with_roots: bool = False) -> dict[str, Any]:
        summarize = partial(_sums, design, problem, loss, coef, centre, null_intercept, robust, with_roots)
        return problem.within(rows).fold(summarize, "inference")

    sums = _row_sums(fit, int(problem.sizes(rows)[0]))
    if solution.factor is None or robust or np.isnan(sums["count"]):
        null_intercept = _null_intercept(fit, loss)
        sums = read()
    if solution.factor is None:
        factor = _information_factor(sums["information"], free, centre)
        if not (factor.is_full_rank and factor.condition < TSQR_ABOVE) and can_take_root(design):
            sums = read(with_roots=True)
            factor = _information_factor(sums["information"], free, centre)
        root, flat = factor.inverse_root(), factor.null_space()
    else:
        root, flat = _least_squares_root(solution.factor, columns, centre, recipe.intercept)
        sums |= _least_squares_sums(fit, rows, problem, coef)
    count, rank = int(sums["count"]), root.shape[1] if solution.rank is None else solution.rank + recipe.intercept
    degrees = count - rank
    dispersion = (sums["pearson"] / degrees if degrees > 0 else np.nan) if loss.family.has_dispersion else 1.0

    raw_root = np.vstack([root[0] - centre @ root[1:], root[1:]])
    if robust:
        if solution.factor is not None and solution.factor.condition > TSQR_ABOVE and can_take_root(design):
            sums["meat"] = read(with_roots=True)["meat"]
        variance = _sandwich(raw_root, root, sums["meat"])
    else:
        variance = dispersion * np.sum(raw_root**2, axis=1)
    has_error = free & ~_is_aliased(flat, centre) & (True if solution.separated is None else ~solution.separated)
    errors = np.where(has_error, np.sqrt(np.maximum(variance, 0)), np.nan)
    shown = np.flatnonzero(np.r_[recipe.intercept, predictor.has_coefficient])
    names = [("intercept", *design.slot_names)[slot] for slot in shown]
    ratio, is_student = fit.plan.spec.ratio_name(loss.link), fit.plan.spec.is_least_squares and not robust
    table = _table(names, coef[shown], errors[shown], degrees if is_student else None, level, ratio)

    log_likelihood = _log_likelihood(rows, problem, loss, sums, dispersion, count)
    statistics = {
        "rows": count,
        "rank": rank,
        "residual_degrees_of_freedom": degrees,
        "deviance": sums["deviance"],
        "null_deviance": sums["null_deviance"],
        "dispersion": dispersion,
        "log_likelihood": log_likelihood,
        "aic": 2 * rank - 2 * log_likelihood,
    }
    return Inference(table, {name: float(value) for name, value in statistics.items() if np.isfinite(value)})


def _row_sums(fit: Fit, rows: int) -> dict[str, Any]:
    """What the moments know. Those that the first release stored lack both, which unit weights imply."""
    moments = fit.solution.totals[-1].moments
    if np.isnan(moments.count) and moments.total == rows:
        return {"count": rows, "log_weights": 0.0}
    return {"count": moments.count, "log_weights": moments.log_weight}


def _information_factor(information: Grams, free: Mask, centre: Floats) -> Factor:
    """From the positive and the negative curvature of the rows. Only the first alone has a root."""
    positive, negative = information.columns
    root = None if information.roots is None or negative.any() else information.roots[0]
    hessian = Hessian(symmetric(positive - negative), np.zeros(len(free)), root)
    return hessian.factor(free, positive[0, 0] * np.r_[0, centre] ** 2)


def _sandwich(raw_root: Floats, root: Floats, meat: Grams) -> Floats:
    """The diagonal of bread · meat · bread, where the bread is `raw_root` · `root`ᵀ."""
    if meat.roots is not None:
        return np.asarray(np.sum((meat.roots[0] @ root @ raw_root.T) ** 2, axis=0))
    bread = raw_root @ root.T
    return np.asarray(np.sum(bread @ symmetric(meat.columns[0]) * bread, axis=1))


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
    totals, design = fit.solution.totals[-1], fit.predictor.design
    if not fit.recipe.intercept:
        return 0.0
    if len(totals.moments.scatter) - design.width == (0 if design.classes else 1):
        return float(loss.start(np.array([totals.label_share(0)]))[0])
    bare = replace(design, terms=())
    rows = replace(fit.plan.rebalanced.rows.map(_without_features), design=bare, cache=SummaryCache(), files=())
    return float(train(rows, replace(fit.recipe, threshold=None, solver="auto")).predictor.intercept[0])


def _without_features(block: Block) -> Block:
    return replace(block, dense=np.empty((len(block), 0)), codes=None, sparse=None)


def _target(block: Block, problem: Problems) -> Floats:
    return problem.sides[0][block.labels, None].astype(np.float64) if block.target is None else block.target


def _sums(
    design: DesignInfo,
    problem: Problems,
    loss: GLMLoss,
    coef: Floats,
    centre: Floats,
    null_intercept: float,
    robust: bool,
    with_roots: bool,
    block: Block,
) -> Keyed[str, Any]:
    weights, targets, width = problem.row_weights(0, block), _target(block, problem), len(coef)
    theta = np.r_[coef[0] + centre @ coef[1:], coef[1:]][:, None]
    informer = replace(loss, information="observed" if robust else "expected")
    information, meat = (Grams.zeros(count, width, width, with_roots) for count in (2, int(robust)))
    total: Keyed[str, Any] = Keyed(information=information, meat=meat)
    for tile in tiles(block, design, np.flatnonzero(weights), 1, centre[None]):
        tile.dense[:, 0] = 1
        weight, target = weights[tile.rows, None], targets[tile.rows]
        offset = np.zeros_like(weight) if block.offset is None else block.offset[tile.rows, None]
        exposure = 1.0 if block.exposure is None else block.exposure[tile.rows, None]
        predictor = tile.times(theta) + offset
        terms, mean = informer.terms(predictor, target, weight), loss.mean(predictor)
        tile.add_grams(np.maximum(terms.curvature, 0), information[:1])
        if (terms.curvature < 0).any():
            tile.add_grams(np.maximum(-terms.curvature, 0), information[1:])
        if robust:
            tile.add_grams(terms.slope**2, meat)
        total += Keyed(
            deviance=2 * terms.value.sum(),
            null_deviance=2 * loss.terms(offset + null_intercept, target, weight).value.sum(),
            pearson=np.sum(weight * (target - mean.value) ** 2 / np.maximum(loss.family.variance(mean)[0], 1e-300)),
            saturated=0 if loss.family.has_dispersion else _saturated_counts(loss, target, weight, exposure),
            count=len(weight),
            log_weights=np.log(weight).sum(),
        )
    return total


def _saturated_counts(loss: GLMLoss, target: Floats, weight: Floats, exposure: Floats | float) -> float:
    """The log-likelihood of a perfect fit. It is that of the counts, where the target is a share or a Poisson rate."""
    if loss.name == "poisson":
        target, weight = target * exposure, weight / exposure
    saturated = weight * loss.family.saturated_log_likelihood(target, 1)
    if loss.name == "binomial":
        # With an exposure, it is the trials, and the rest of the weight repeats the row.
        trials = weight if np.isscalar(exposure) else exposure
        choices = gammaln(trials + 1) - gammaln(trials * target + 1) - gammaln(trials * (1 - target) + 1)
        saturated += weight / trials * choices
    return float(saturated.sum())


def _log_likelihood(
    rows: Rows, problem: Problems, loss: GLMLoss, sums: dict[str, Any], dispersion: float, count: int
) -> float:
    with np.errstate(all="ignore"):
        if (loss.name, loss.link) == ("gaussian", "identity"):
            return float(sums["log_weights"] - count * (np.log(2 * np.pi * sums["deviance"] / count) + 1)) / 2
    if not loss.family.has_dispersion:
        return float(sums["saturated"] - sums["deviance"] / 2)
    saturated = problem.within(rows).fold(partial(_saturated, problem, loss, dispersion), "likelihood")
    return float(saturated - sums["deviance"] / dispersion / 2) if dispersion > 0 else np.nan


def _saturated(problem: Problems, loss: GLMLoss, dispersion: float, block: Block) -> float:
    weights = problem.row_weights(0, block)
    rows = np.flatnonzero(weights)
    with np.errstate(all="ignore"):  # a perfect fit has no dispersion, and so no likelihood to report
        saturated = loss.family.saturated_log_likelihood(_target(block, problem)[rows, 0], dispersion / weights[rows])
        return float(saturated.sum())
