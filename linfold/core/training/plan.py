"""Lays a recipe out as a table of problems: training sets × ensemble members × code columns."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from linfold.core.block import Block
from linfold.core.data.problems import Problems
from linfold.core.data.rows import Rows
from linfold.core.losses.loss import Loss
from linfold.core.models import MODELS
from linfold.core.models.spec import ModelSpec
from linfold.core.optimize.solution import Request, Shape
from linfold.core.recipe import Recipe
from linfold.core.sampling.rebalance import Rebalanced
from linfold.core.training.limits import check_recipe, check_size
from linfold.core.types import Floats, Ints
from linfold.errors import InputError


@dataclass(frozen=True, eq=False)
class Plan:
    rebalanced: Rebalanced
    request: Request
    code: Ints | None
    loss: Loss | None
    """None where moments give the answer."""
    has_classes: bool
    """Whether the model predicts one column of classes."""

    @staticmethod
    def of(rebalanced: Rebalanced, recipe: Recipe) -> Plan:
        rows, design, spec = rebalanced.rows, rebalanced.rows.design, MODELS[recipe.model]
        recipe = recipe if design.has_intercept else replace(recipe, intercept=False)
        check_recipe(rows, recipe)
        if _fits_rates(rows, recipe) and (design.classes or spec.target in ("classes", "optional")):
            raise InputError(
                f"An exposure turns a total into a rate, and this {recipe.model} model predicts no total. "
                "Leave out --exposure, or give its logarithm as --offset."
            )
        has_classes = bool(design.classes) and spec.target != "optional"
        code = spec.code(recipe, design) if has_classes else None
        loss = None if spec.is_direct(recipe, design) else spec.loss(recipe, design, code)

        uses = np.ones((1, design.strata)) if code is None else np.abs(code.T).astype(np.float64)
        outcomes = np.arange(design.strata)[None] * has_classes if code is None else code.T > 0
        targets = np.zeros(len(uses), np.int64)
        if recipe.normal is not None:
            uses = uses * (np.arange(design.strata) == recipe.normal)
        if not design.classes and (loss is not None or spec.target == "classes"):
            targets = np.arange(len(design.targets))
            uses, outcomes = uses[0 * targets], outcomes[0 * targets]
        if recipe.class_weight is not None:
            uses = uses * recipe.class_weight
        shape = Shape(len(rebalanced.weights), len(rebalanced.draws), len(uses))
        check_size(int(np.prod(shape)), design.strata if code is None else 1, design)

        def table(weights: Floats, draws: list[object]) -> Problems:
            training_set, member, column = np.indices((len(weights), shape.members, shape.columns)).reshape(3, -1)
            cells = weights[training_set] * uses[column][:, None]
            return Problems(cells, outcomes[column].astype(np.int32), targets[column], np.array(draws)[member])

        validation = None
        if recipe.penalty.alphas == "auto" or len(recipe.penalty.alphas) > 1:
            # No validation row is resampled: class weights give it the balance that the fit was made for.
            folds = np.eye(len(rows.counts))[[fold for _, fold in rows.split.validations]]
            validation = table(folds[:, :, None] * rebalanced.factors[:-1, None], [None] * shape.members)
        problems = table(rebalanced.weights, list(rebalanced.draws))
        request = Request(recipe, problems, shape, validation)
        plan = Plan(rebalanced, request, code, loss, has_classes)
        if recipe.penalty.standardize and recipe.penalty.alphas != (0,) and plan.reweights_classes:
            return replace(plan, request=replace(request, original_columns=rebalanced.original_columns))
        return plan

    @property
    def reweights_classes(self) -> bool:
        """Whether the problems, taken together, have the classes in other shares than the rows do."""
        is_uneven = self.code is not None and np.ptp(np.count_nonzero(self.code, axis=1)) > 0
        return self.recipe.rebalance.method != "none" or self.recipe.class_weight is not None or bool(is_uneven)

    @property
    def recipe(self) -> Recipe:
        return self.request.recipe

    @property
    def fits_rates(self) -> bool:
        return _fits_rates(self.rebalanced.rows, self.recipe)

    @property
    def rows(self) -> Rows:
        """As the solver needs them."""
        rows = self.rebalanced.rows
        if ignored := self.recipe.ignored:
            rows = rows.map(partial(replace, **dict.fromkeys(ignored)), f"without {ignored}")
        if self.fits_rates:
            design = replace(rows.design, targets=tuple(f"{name} / exposure" for name in rows.design.targets))
            rows = replace(rows.map(Block.as_rates, "rates"), design=design)
        return self.spec.transform(rows)

    @property
    def spec(self) -> ModelSpec:
        return MODELS[self.recipe.model]

    @property
    def sharing_key(self) -> tuple[object, ...]:
        """Plans with equal keys can share their passes."""
        rows, recipe = self.rebalanced.rows, self.recipe
        if self.loss is None:
            return rows, recipe.ignored, self.spec.lineage
        settings = (recipe.solver, recipe.intercept, recipe.tolerance, recipe.max_passes, recipe.penalty.l1_ratio > 0)
        return rows, recipe.ignored, recipe.model, self.loss, settings


def _fits_rates(rows: Rows, recipe: Recipe) -> bool:
    return rows.has_exposure and "exposure" not in recipe.ignored
