"""What training needs to know about a kind of model."""

from dataclasses import replace
from functools import partial
from typing import ClassVar, Literal

import numpy as np

from linfold.core import engine
from linfold.core.block import Block
from linfold.core.data.checks import check_roles
from linfold.core.data.problems import Problems
from linfold.core.data.rows import Rows
from linfold.core.design.design_info import DesignInfo
from linfold.core.losses.glm import GLMLoss
from linfold.core.losses.loss import Loss
from linfold.core.optimize.solution import Request, Solution
from linfold.core.prediction.codes import code_for
from linfold.core.prediction.predictor import Predictor
from linfold.core.prediction.rules import MultiLabel, Rule
from linfold.core.recipe import FamilyName, Kind, LinkName, Recipe
from linfold.core.summaries.columns import ColumnStats
from linfold.core.summaries.pools import Scoring, Totals
from linfold.core.types import Floats, Ints
from linfold.errors import InputError

TargetKind = Literal["numbers", "classes", "either", "optional"]
"""Several binary labels count as classes. An optional target only selects rows and scores the model."""


class ModelSpec:
    """A model is either solved directly from moments (`solve`), or by minimising a `loss` over the rows."""

    name: ClassVar[Kind]
    target: ClassVar[TargetKind]
    options: ClassVar[tuple[str, ...]]
    """Those that apply to it, of the options that depend on the kind of model."""
    default_alpha: ClassVar[float] = 0.0
    """A job's penalty where none is given, before division by the total weight."""
    lineage: ClassVar[str] = "linear"
    """Names the `transform` in cache keys. Models with the same lineage share their moments."""
    is_least_squares: ClassVar[bool] = False

    def takes_two_classes(self, family: FamilyName) -> bool:
        return self.target != "numbers"

    def has_probabilities(self, design: DesignInfo) -> bool:
        return self.target == "classes"

    def check(self, recipe: Recipe, design: DesignInfo) -> None:
        """Refuse settings that this model cannot use."""
        if "alpha" not in self.options and recipe.penalty.alphas != (0.0,):
            raise InputError(f"The {self.name} model takes shrinkage, not a penalty alpha.")

    def code(self, recipe: Recipe, design: DesignInfo) -> Ints | None:
        """The code matrix that splits the classes into binary problems, or None to fit them all at once."""
        return code_for(recipe, design.strata, design.positive)

    def transform(self, rows: Rows) -> Rows:
        """The rows as the solver needs them."""
        return rows.map(partial(self._response, rows.design), self.lineage)

    def _response(self, design: DesignInfo, block: Block) -> Block:
        """Moments are taken of the target less the offset."""
        if block.offset is None:
            return block
        if block.target is None or "offset" not in self.options:
            raise InputError(f"Offset {design.offset!r} cannot enter a {self.name} classifier: use the logistic model.")
        check_roles(block, design)
        return replace(block, target=block.target - block.offset[:, None], offset=None)

    def is_direct(self, recipe: Recipe, design: DesignInfo) -> bool:
        return True

    def solve(self, rows: Rows, request: Request, totals: list[Totals], scoring: Scoring, rereadable: bool) -> Solution:
        """From the `totals` of each problem's training rows. `scoring` has those of its validation rows."""
        raise NotImplementedError

    def likelihood(self, recipe: Recipe) -> GLMLoss | None:
        """The family and link on which standard errors rest, if the model has any."""
        return None

    def loss(self, recipe: Recipe, design: DesignInfo, code: Ints | None) -> Loss | None:
        return self.likelihood(recipe)

    def rule(self, recipe: Recipe, totals: list[Totals]) -> Rule:
        """The decision rule where the target is not one column of classes. `totals` are those of each target."""
        shares = np.array([total.label_share(label) for label, total in enumerate(totals)])
        return MultiLabel(fixed_thresholds(recipe, shares))

    def calibrate(self, recipe: Recipe, rows: Rows, problems: Problems, predictors: list[Predictor]) -> list[Rule]:
        """Each predictor's rule, with whatever it must learn from predictions on its problem's training rows."""
        return [predictor.rule for predictor in predictors]

    def calibrate_from_moments(self, recipe: Recipe, solution: Solution, predictor: Predictor) -> Rule:
        """The same by normal theory, for when the rows cannot be read again."""
        return predictor.rule

    def ratio_name(self, link: LinkName) -> str | None:
        """What the exponential of a coefficient is called, if it has a meaning."""
        return {"logit": "odds_ratio", "log": "rate_ratio"}.get(link)

    def projection(self, solution: Solution, design: DesignInfo, columns: ColumnStats) -> Floats | None:
        """See `Predictor.projection`."""
        return None


def scatter_fits(design: DesignInfo, widest: int) -> bool:
    """Whether memory allows a scatter matrix. A small one is always allowed."""
    width = design.width + len(design.targets)
    return width <= 256 or (width <= widest and 8 * width**2 <= engine.summary_budget())


def fixed_thresholds(recipe: Recipe, priors: Floats) -> Floats | None:
    if recipe.threshold == "prior":
        return priors
    return None if isinstance(recipe.threshold, str | None) else np.full(len(priors), float(recipe.threshold))
