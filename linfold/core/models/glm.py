"""Generalised linear models and logistic regression, fitted by maximum likelihood."""

from linfold.core.data.rows import Rows
from linfold.core.design.design_info import DesignInfo
from linfold.core.losses.glm import GLMLoss, default_link
from linfold.core.losses.logistic import Logistic, Softmax
from linfold.core.losses.loss import Loss
from linfold.core.models.spec import ModelSpec
from linfold.core.prediction.rules import Regression, Rule
from linfold.core.recipe import FamilyName, Recipe
from linfold.core.summaries.pools import Totals
from linfold.core.types import Ints


class _LikelihoodSpec(ModelSpec):
    def transform(self, rows: Rows) -> Rows:
        return rows  # the offset enters the linear predictor

    def is_direct(self, recipe: Recipe, design: DesignInfo) -> bool:
        return False


class GLMSpec(_LikelihoodSpec):
    name = "glm"
    target = "numbers"
    options = ("family", "link", "alpha", "intercept", "offset", "exposure", "solver", "terms")

    def takes_two_classes(self, family: FamilyName) -> bool:
        return family == "binomial"

    def has_probabilities(self, design: DesignInfo) -> bool:
        return len(design.classes) == 2

    def likelihood(self, recipe: Recipe) -> GLMLoss:
        loss = GLMLoss(recipe.family, recipe.link or default_link(recipe.family), recipe.power)
        loss.family  # noqa: B018  refuses a wrong power before any row is read
        return loss

    def rule(self, recipe: Recipe, totals: list[Totals]) -> Rule:
        return Regression(recipe.family, self.likelihood(recipe).link, recipe.power)


class LogisticSpec(_LikelihoodSpec):
    name = "logistic"
    target = "classes"
    options = ("alpha", "intercept", "offset", "solver", "terms")
    default_alpha = 1.0

    def likelihood(self, recipe: Recipe) -> GLMLoss:
        return GLMLoss("binomial", "logit")

    def loss(self, recipe: Recipe, design: DesignInfo, code: Ints | None) -> Loss:
        return Softmax(design.strata) if design.classes and code is None else Logistic()
