"""Least squares: on numbers, on their logarithms, or on class indicators."""

from dataclasses import replace
from functools import partial
from typing import ClassVar

import numpy as np

from linfold.core.block import Block
from linfold.core.data.checks import check_targets
from linfold.core.data.problems import Problems
from linfold.core.data.rows import Rows
from linfold.core.design.design_info import DesignInfo
from linfold.core.losses.glm import GLMLoss
from linfold.core.models.spec import ModelSpec, TargetKind, scatter_fits
from linfold.core.optimize.hessian import WIDEST_HESSIAN
from linfold.core.optimize.least_squares import solve_least_squares
from linfold.core.optimize.solution import Request, Solution
from linfold.core.prediction.predictor import Predictor
from linfold.core.prediction.rules import Regression, Rule
from linfold.core.recipe import Kind, LinkName, Recipe
from linfold.core.summaries.pools import Scoring, Totals
from linfold.core.types import Floats, Ints


class LinearSpec(ModelSpec):
    name: ClassVar[Kind] = "linear"
    target: ClassVar[TargetKind] = "either"
    options: ClassVar[tuple[str, ...]] = ("alpha", "intercept", "offset", "terms")
    is_least_squares = True

    def code(self, recipe: Recipe, design: DesignInfo) -> Ints | None:
        return super().code(replace(recipe, multiclass="ovr") if recipe.multiclass == "native" else recipe, design)

    def is_direct(self, recipe: Recipe, design: DesignInfo) -> bool:
        """A regression that is too wide for moments is solved iteratively, as a Gaussian likelihood."""
        is_plain = recipe.solver == "auto" and not (design.is_smooth or design.has_fixed_effects)
        return bool(design.classes) or (is_plain and scatter_fits(design, WIDEST_HESSIAN))

    def solve(self, rows: Rows, request: Request, totals: list[Totals], scoring: Scoring, rereadable: bool) -> Solution:
        return solve_least_squares(rows, request, totals, scoring, rereadable)

    def likelihood(self, recipe: Recipe) -> GLMLoss:
        return GLMLoss("gaussian", "identity")

    def rule(self, recipe: Recipe, totals: list[Totals]) -> Rule:
        return Regression()


class LogLinearSpec(LinearSpec):
    name = "log-linear"
    lineage = "log-linear"
    target = "numbers"
    options = (*LinearSpec.options, "exposure")

    def _response(self, design: DesignInfo, block: Block) -> Block:
        assert block.target is not None
        check_targets(block, design, lambda y: y > 0, "a log-linear model needs targets above 0")
        return super()._response(design, replace(block, target=np.log(block.target)))

    def rule(self, recipe: Recipe, totals: list[Totals]) -> Rule:
        return Regression(link="log")

    def calibrate(self, recipe: Recipe, rows: Rows, problems: Problems, predictors: list[Predictor]) -> list[Rule]:
        by_set = problems.within(rows).fold(partial(_smear, problems, predictors), "smearing")
        return [Regression(link="log", smearing=sums[1:] / sums[0]) for sums in by_set]

    def calibrate_from_moments(self, recipe: Recipe, solution: Solution, predictor: Predictor) -> Rule:
        return Regression(link="log", smearing=np.exp(solution.train_loss[0]))

    def ratio_name(self, link: LinkName) -> str | None:
        return "rate_ratio"


def _smear(problems: Problems, predictors: list[Predictor], block: Block) -> Floats:
    """For each training set: its weight, then the weighted sum of each target over its fitted median."""
    assert block.target is not None
    sums = []
    for index, predictor in enumerate(predictors):
        weights = problems.row_weights(index, block.as_rates() if predictor.is_rate else block)
        rows = np.flatnonzero(weights)
        ratios = block.target[rows] / predictor.predict(block[rows]).value
        sums.append([weights.sum(), *(weights[rows] @ ratios)])
    return np.array(sums)
