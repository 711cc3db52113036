"""Anomaly detection by the Mahalanobis distance from the mean of the normal rows."""

from dataclasses import replace

import numpy as np
from scipy.special import chdtri

from linfold.core.block import Block
from linfold.core.data.problems import Problems
from linfold.core.data.rows import Rows
from linfold.core.design.design_info import DesignInfo
from linfold.core.linalg.factor import Factor
from linfold.core.models.discriminant import VARIANCE_FLOOR
from linfold.core.models.shrinkage import shrunk_covariances
from linfold.core.models.spec import ModelSpec
from linfold.core.optimize.solution import Request, Solution
from linfold.core.prediction.predictor import Predictor
from linfold.core.prediction.rules import Anomaly, Rule
from linfold.core.recipe import Recipe
from linfold.core.selection.thresholds import distance_thresholds
from linfold.core.summaries.pools import Scoring, Totals


class AnomalySpec(ModelSpec):
    name = "anomaly"
    target = "optional"
    options = ("shrinkage", "normal", "contamination")
    lineage = "anomaly"

    def _response(self, design: DesignInfo, block: Block) -> Block:
        return replace(block, target=None)

    def solve(self, rows: Rows, request: Request, totals: list[Totals], scoring: Scoring, rereadable: bool) -> Solution:
        """Coefficients whose predictors' squared length is the squared Mahalanobis distance from the mean.

        Leaving a direction in which normal rows never move is the clearest anomaly of all, so those get a tiny
        variance, not none. A constant column gets that of one row off by one.
        """
        coef = []
        for total, covariance in zip(totals, shrunk_covariances(rows, request, totals), strict=True):
            variance, free = covariance.diagonal(), np.ones(rows.design.width, bool)
            is_varying = total.moments.varies | (variance > 1e-13)
            covariance = covariance + np.diag(np.where(is_varying, 0, 1 / total.moments.total))
            factor = Factor.of_gram(covariance, free)
            if factor.rank < len(free):
                factor = Factor.of_gram(covariance + np.diag(VARIANCE_FLOOR * covariance.diagonal()), free)
            whitening = factor.inverse_root()
            coef.append(np.column_stack([-total.moments.mean[0] @ whitening, whitening.T]))
        return Solution(np.zeros(1), np.array(coef)[:, None], totals, np.zeros((len(coef), 1)))

    def rule(self, recipe: Recipe, totals: list[Totals]) -> Rule:
        return Anomaly(np.inf)

    def calibrate(self, recipe: Recipe, rows: Rows, problems: Problems, predictors: list[Predictor]) -> list[Rule]:
        cuts = distance_thresholds(rows, problems, predictors, recipe.contamination)
        return [Anomaly(cut, recipe.normal) for cut in cuts]

    def calibrate_from_moments(self, recipe: Recipe, solution: Solution, predictor: Predictor) -> Rule:
        return Anomaly(float(chdtri(len(predictor.intercept), recipe.contamination)))
