"""Wald tests: of each coefficient, and jointly of those of each term."""

from collections import defaultdict
from collections.abc import Hashable
from typing import TYPE_CHECKING

import numpy as np
from scipy.linalg import qr, solve_triangular
from scipy.special import chdtrc, fdtrc, ndtr, stdtr

from linfold.core.design.terms import Number
from linfold.core.inference.covariance import Covariance
from linfold.core.inference.fit_statistics import FittedModel
from linfold.core.prediction.intervals import critical_value
from linfold.core.training import Fit
from linfold.core.types import Floats, Ints

if TYPE_CHECKING:
    import pandas as pd

SINGULAR = 1e-9
"""The ratio of a sandwich's extreme eigenvalues. Those that should be 0 are left by the tolerance of the fit."""


def coefficient_tests(model: FittedModel, covariance: Covariance, shown: Ints, level: float) -> pd.DataFrame:
    with np.errstate(invalid="ignore"):
        errors = np.sqrt(covariance.variances[shown])
    return wald_tests(model.fit, shown, errors, covariance.degrees, level)


def wald_tests(fit: Fit, shown: Ints, errors: Floats, degrees: int | None, level: float) -> pd.DataFrame:
    """Of the coefficients that are `shown`, among the intercept and the slots."""
    import pandas as pd

    predictor, loss = fit.predictor, fit.plan.spec.likelihood(fit.recipe)
    names = ["intercept"] * (0 in shown) + predictor.design.names_of(shown[shown > 0] - 1)
    coef, ratio = np.r_[predictor.intercept, predictor.coef[:, 0]][shown], loss and fit.plan.spec.ratio_name(loss.link)
    with np.errstate(all="ignore"):
        statistic, margin = coef / errors, errors * critical_value(level, degrees)
        tail = ndtr(-np.abs(statistic)) if degrees is None else stdtr(degrees, -np.abs(statistic))
        columns = {"coef": coef, "std_err": errors, "statistic": statistic, "p_value": 2 * tail}
        columns |= {"ci_low": coef - margin, "ci_high": coef + margin} | ({ratio: np.exp(coef)} if ratio else {})
    return pd.DataFrame(columns, index=pd.Index(names, name="term"))


def term_tests(model: FittedModel, covariance: Covariance) -> pd.DataFrame:
    """That all of a term's coefficients with a standard error are 0: by F where theirs are by t, or else by χ²."""
    import pandas as pd

    groups = defaultdict[tuple[str, Hashable], list[int]](list)
    for term, slots in zip(model.design.terms, model.design.slots, strict=True):
        group = (term.power_of, None) if isinstance(term, Number) and term.power_of else (term.name, term.key)
        groups[group] += (1 + slots.start + np.flatnonzero(covariance.has_error[1:][slots])).tolist()
    tested = {group: np.array(slots) for group, slots in groups.items() if len(slots) > 1}
    sizes = np.array(list(map(len, tested.values())), np.int64)
    wald = np.array(
        [_wald(model.coef[slots], covariance.root_of(slots), covariance.middle) for slots in tested.values()]
    )
    if covariance.degrees is None:
        columns = {"chi2": wald, "p_value": chdtrc(sizes, wald)}
    else:
        columns = {"F": wald / sizes, "p_value": fdtrc(sizes, covariance.degrees, wald / sizes)}
    return pd.DataFrame({"df": sizes, **columns}, index=pd.Index([name for name, _ in tested], name="term"))


def _wald(coef: Floats, root: Floats, middle: Floats) -> float:
    """bᵀ (root · middle · rootᵀ)⁻¹ b, without the product, which would lose the digits of powers. NaN if singular."""
    if not np.isfinite(middle).all():
        return np.nan
    basis, triangle = qr(root.T, mode="economic")
    whitened = solve_triangular(triangle, coef, trans="T")
    if not middle.ndim:
        return float(whitened @ whitened / middle) if middle > 0 else np.nan
    values, vectors = np.linalg.eigh(basis.T @ middle @ basis)
    return float(np.sum((whitened @ vectors) ** 2 / values)) if values[0] > SINGULAR * values[-1] > 0 else np.nan
