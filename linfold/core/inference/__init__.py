"""Standard errors, tests and intervals of an unpenalised fit, as statsmodels defines them.

Weights are precisions: the degrees of freedom count the rows that have any. Robust errors are the HC0
sandwich. Least squares needs no further pass; the rest take one, and a few more for a dispersion, a null model with
offsets or ill-conditioned columns.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from linfold.core.inference.covariance import standard_errors
from linfold.core.inference.fit_statistics import FittedModel
from linfold.core.inference.tests import wald_tests
from linfold.core.training import Fit
from linfold.errors import InputError

if TYPE_CHECKING:
    import pandas as pd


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
    model, spec = FittedModel(fit, robust), fit.plan.spec
    errors, rank = standard_errors(model)
    shown = np.flatnonzero(np.r_[fit.recipe.intercept, fit.predictor.has_coefficient])
    names = [("intercept", *model.design.slot_names)[slot] for slot in shown]
    degrees = model.count - rank if spec.is_least_squares and not robust else None
    table = wald_tests(names, model.coef[shown], errors[shown], degrees, level, spec.ratio_name(model.loss.link))
    return Inference(table, model.statistics(rank))
