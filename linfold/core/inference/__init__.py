"""Standard errors, tests and intervals of an unpenalised fit, as statsmodels defines them.

Weights are precisions: the degrees of freedom count the rows that have any. Robust errors are the HC0
sandwich. Least squares needs no further pass; the rest take one, and a few more for a dispersion, a null model with
offsets or ill-conditioned columns.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from scipy.special import ndtr, ndtri, stdtr, stdtrit

from linfold.core.inference.covariance import standard_errors
from linfold.core.inference.fit_statistics import FittedModel
from linfold.core.training import Fit
from linfold.errors import InputError

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, eq=False)
class Inference:
    table: pd.DataFrame
    statistics: dict[str, float]


def coefficient_table(fit: Fit, robust: bool = False, level: float = 0.95) -> Inference:
    """Wald tests and intervals: by Student's t for least squares, and otherwise by the normal."""
    import pandas as pd

    if not fit.has_inference:
        raise InputError(
            "Standard errors need a converged, unpenalised fit (alpha 0) of one target or two classes, "
            "without resampling, on fewer than 3,000 terms."
        )
    model, spec = FittedModel(fit, robust), fit.plan.spec
    errors, rank = standard_errors(model)
    shown = np.flatnonzero(np.r_[fit.recipe.intercept, fit.predictor.has_coefficient])
    names = [("intercept", *model.design.slot_names)[slot] for slot in shown]
    coef, errors, ratio = model.coef[shown], errors[shown], spec.ratio_name(model.loss.link)
    degrees = model.count - rank if spec.is_least_squares and not robust else None
    with np.errstate(all="ignore"):
        statistic = coef / errors
        tail = ndtr(-np.abs(statistic)) if degrees is None else stdtr(degrees, -np.abs(statistic))
        margin = errors * (ndtri((1 + level) / 2) if degrees is None else stdtrit(degrees, (1 + level) / 2))
        columns = {"coef": coef, "std_err": errors, "statistic": statistic, "p_value": 2 * tail}
        columns |= {"ci_low": coef - margin, "ci_high": coef + margin} | ({ratio: np.exp(coef)} if ratio else {})
    return Inference(pd.DataFrame(columns, index=pd.Index(names, name="term")), model.statistics(rank))
