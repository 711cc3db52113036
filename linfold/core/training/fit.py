"""Assembles solved problems into predictors."""

from dataclasses import dataclass, replace

import numpy as np

from linfold.core.design.terms import Spline
from linfold.core.losses.links import LINKS
from linfold.core.models.spec import fixed_thresholds
from linfold.core.optimize.solution import Solution
from linfold.core.prediction.predictor import Predictor
from linfold.core.prediction.rules import Classification, MultiLabel, Rule
from linfold.core.recipe import Recipe
from linfold.core.selection.thresholds import tuned_thresholds
from linfold.core.summaries.columns import ColumnStats
from linfold.core.summaries.pools import Totals
from linfold.core.training.limits import why_no_inference
from linfold.core.training.plan import Plan
from linfold.core.types import Floats
from linfold.errors import LinfoldError


@dataclass(frozen=True, eq=False)
class Path:
    """The fits among which a penalty was chosen. Losses are half the mean deviance."""

    alphas: Floats
    train_loss: Floats
    fold_losses: Floats
    """(folds, alphas), on each fold's validation rows."""
    coef: Floats
    """(alphas, width, predictors)"""

    @property
    def validation_loss(self) -> Floats:
        return self.fold_losses.mean(axis=0)


@dataclass(frozen=True, eq=False)
class Fit:
    plan: Plan
    solution: Solution
    predictor: Predictor
    validators: dict[int, Predictor]
    """For each validation fold, the same model fitted without it, at the penalty that the other folds choose."""

    def at_penalty(self, at: int) -> Fit:
        """With the penalty at this place in the path, for the validators too."""
        solution = replace(self.solution)
        solution.best = at
        return assemble(self.plan, solution, [at] * self.plan.request.shape.sets)

    def with_original_columns(self, columns: ColumnStats | None = None) -> Fit:
        """With the exact means and variances of the features, where the fit reweighted classes or took rates.

        They fill gaps in new rows, and measure drift. Unless they are given, this may take a pass.
        """
        if not (self.plan.reweights_classes or self.plan.fits_rates):
            return self
        if columns is None or len(columns.mean) < self.predictor.design.width:  # the fit has added automatic terms
            columns = self.plan.rebalanced.original_columns[-1]
        predictor = replace(self.predictor, feature_mean=columns.mean, feature_variance=columns.variance)
        return replace(self, predictor=predictor)

    @property
    def recipe(self) -> Recipe:
        return self.plan.recipe

    @property
    def alpha(self) -> float:
        """As the recipe states it: before any division by the total weight."""
        return float(self.solution.alphas[self.solution.best])

    @property
    def path(self) -> Path | None:
        solution, request = self.solution, self.plan.request
        if solution.validation_loss is None:
            return None
        fold_losses = solution.validation_loss.reshape(request.shape.sets - 1, -1, len(solution.alphas)).mean(axis=1)
        coef = np.array([_coefficients(self.plan, solution, -1, at)[1:] for at in range(len(solution.alphas))])
        return Path(solution.alphas, solution.train_loss[request.final].mean(axis=0), fold_losses, coef)

    @property
    def rank(self) -> float:
        """The degrees of freedom of one linear predictor. A ridge on plain terms is not counted as lowering them."""
        predictor, design, intercept = self.predictor, self.predictor.design, self.recipe.intercept
        if self.solution.rank is not None and not design.is_smooth:
            return self.solution.rank + intercept
        free = self.solution.totals[-1].columns.free(design, intercept, penalised=False)
        plain = np.count_nonzero(free & ~design.is_in_smooth & predictor.coef.any(axis=1))
        return float(intercept + plain + sum((predictor.freedom or {}).values()))

    @property
    def losses(self) -> list[float]:
        return self.solution.losses

    @property
    def notes(self) -> list[str]:
        return self.solution.notes

    @property
    def failure(self) -> LinfoldError | None:
        return self.solution.failure

    @property
    def threshold(self) -> float | list[float] | None:
        """The probability from which the positive class, or each label, is predicted; or the anomaly's distance."""
        return self.predictor.rule.threshold

    @property
    def is_untouched(self) -> bool:
        """Whether the model is that of independent rows as they are, with no class reweighted."""
        recipe = self.recipe
        is_plain = recipe.rebalance.method == "none" and recipe.priors is None and recipe.class_weight is None
        return is_plain and not self.plan.rebalanced.rows.clusters

    @property
    def has_inference(self) -> bool:
        return self.why_no_inference is None

    @property
    def why_no_inference(self) -> str | None:
        if self.failure is not None:
            return "the fit did not reach an optimum"
        several = "the code has several columns" if len(self.predictor.intercept) > 1 else None
        return why_no_inference(self.recipe, self.predictor.design, self.alpha) or several


def assemble(plan: Plan, solution: Solution, penalties: list[int] | None = None) -> Fit:
    """`penalties` are each training set's place in the path; by default, validation chooses.

    Reads the rows only for a log-linear model's smearing, an anomaly cut-off or a tuned threshold.
    """
    recipe, rows = plan.recipe, plan.rebalanced.rows
    sets, per_set = plan.request.shape.sets, plan.request.shape.per_set
    penalties = penalties or [*_chosen_by_other_folds(solution, sets - 1), solution.best]
    predictors = [_predictor(plan, solution, training_set, at) for training_set, at in enumerate(penalties)]
    firsts = plan.request.problems[::per_set]
    rules = plan.spec.calibrate(recipe, rows, firsts, predictors)
    folds = [fold for _, fold in rows.split.validations]
    if recipe.tunes_threshold and solution.failure is None:
        validators = {at: [_predictor(plan, solution, fold, at) for fold in range(sets - 1)] for at in set(penalties)}
        thresholds = tuned_thresholds(rows, [validators[at] for at in penalties], str(recipe.threshold))
        rules = list(map(with_thresholds, rules, thresholds))
    predictors = [replace(predictor, rule=rule) for predictor, rule in zip(predictors, rules, strict=True)]
    return Fit(plan, solution, predictors[-1], dict(zip(folds, predictors, strict=False)))


def assemble_without_rows(plan: Plan, solution: Solution) -> Fit:
    predictor = _predictor(plan, solution, 0, 0)
    rule = plan.spec.calibrate_from_moments(plan.recipe, solution, predictor)
    return Fit(plan, solution, replace(predictor, rule=rule), {})


def _chosen_by_other_folds(solution: Solution, folds: int) -> list[int]:
    """A fold that helped to choose its penalty would flatter it."""
    if solution.validation_loss is None or folds < 2:
        return [solution.best] * folds
    losses = solution.validation_loss.reshape(folds, -1, len(solution.alphas)).mean(axis=1)
    losses = np.where(np.isfinite(losses).all(axis=0), losses, np.inf)
    return [int(np.delete(losses, fold, axis=0).mean(axis=0).argmin()) for fold in range(folds)]


def with_thresholds(rule: Rule, thresholds: Floats | None) -> Rule:
    assert isinstance(rule, Classification | MultiLabel)
    return replace(rule, thresholds=thresholds)


def _coefficients(plan: Plan, solution: Solution, training_set: int, at: int) -> Floats:
    """(1 + width, predictors) of one training set. Ensemble members are averaged, which stays a linear model."""
    by_member = solution.coef[:, at].reshape(*plan.request.shape[:2], -1, solution.coef.shape[-1])
    return by_member[training_set].mean(axis=0).T  # type: ignore[no-any-return]


def _predictor(plan: Plan, solution: Solution, training_set: int, at: int) -> Predictor:
    recipe, design, (_, members, per_fit) = plan.recipe, plan.rebalanced.rows.design, plan.request.shape
    coef = _coefficients(plan, solution, training_set, at)
    totals = solution.totals[training_set * members * per_fit :][:per_fit]
    trained = np.array([total.class_weight for total in totals]).max(axis=0)
    columns = _original_columns(plan, totals, training_set)
    rule: Rule
    if plan.has_classes:
        rule, shift = _classification(plan, trained, plan.rebalanced.factors[training_set])
        coef[0] += shift
    else:
        rule = plan.spec.rule(recipe, totals)

    penalised = solution.alphas[at] > 0 or bool(recipe.shrinkage)
    terms = columns.free(design, recipe.intercept, penalised) | (design.is_numeric & design.is_shown)
    terms[: len(design.dense)] = True
    is_final = training_set == plan.request.shape.sets - 1
    projection = plan.spec.projection(solution, design, columns) if is_final else None
    predictor = Predictor(design, coef[1:].copy(), coef[0].copy(), rule, terms, columns.mean, columns.variance)
    predictor = replace(predictor, projection=projection, is_rate=plan.fits_rates, ignored=recipe.ignored)
    return replace(predictor, freedom=_freedom(plan, solution, at) if is_final else None)


def _freedom(plan: Plan, solution: Solution, at: int) -> dict[str, float] | None:
    """A spline's include its slope."""
    design, (_, members, columns) = plan.rebalanced.rows.design, plan.request.shape
    fits = [solution.freedom.get((problem, at), {}) for problem in range(len(solution.coef))[plan.request.final]]
    if not all(fits):
        return None
    sloped = {term.key for term in design.terms if isinstance(term, Spline) and term.of in design.plain_slots}
    slopes = columns * max(solution.coef.shape[2] - 1, 1)
    return {
        name: sum(fit[key] for fit in fits) / members + slopes * (key in sloped)
        for key, name in design.smooth_names.items()
    }


def _original_columns(plan: Plan, totals: list[Totals], training_set: int) -> ColumnStats:
    """The training rows' columns, with the means that they had before any rebalancing or class weights."""
    design, factors = plan.rebalanced.rows.design, plan.rebalanced.factors[training_set]
    columns = ColumnStats.mixture([total.columns for total in totals])
    if not plan.has_classes:
        return columns
    weight, sums = np.zeros(design.strata), np.zeros((design.strata, design.width))
    growth = np.broadcast_to(factors * np.array(plan.recipe.class_weight or 1), (len(totals), design.strata))
    for total, grown in zip(totals, np.where(growth > 0, growth, 1), strict=True):
        weight[total.classes] = (total.class_weight / grown)[total.classes]
        sums[total.classes] = total.class_sums / grown[total.classes, None]
    return replace(columns, mean=sums.sum(axis=0) / weight.sum())


def _classification(plan: Plan, trained: Floats, factors: Floats) -> tuple[Classification, Floats]:
    """The rule, and what moves the intercepts from the class weights `trained` on to the priors to report."""
    recipe, code = plan.recipe, plan.code

    def log_odds(weights: Floats) -> Floats:
        weights = np.maximum(weights / weights.sum(), 1e-300)
        return np.asarray(np.log(weights if code is None else (weights @ (code > 0)) / (weights @ (code < 0))))

    has_probabilities = plan.spec.has_probabilities(plan.rebalanced.rows.design)
    rebalanced = recipe.rebalance.method != "none" and recipe.rebalance.restore_priors and has_probabilities
    priors = trained / np.where(factors > 0, factors, 1) if rebalanced else trained
    priors = priors if recipe.priors is None else np.array(recipe.priors)
    shift = log_odds(priors) - log_odds(trained)
    link = (recipe.link or "logit") if has_probabilities else None
    bias = -shift if rebalanced else None
    if link not in (None, "logit"):
        bias = -LINKS[link].predictor(np.array([0.5]))
    costs = None if recipe.costs is None else np.array(recipe.costs, np.float64)
    thresholds = None
    if len(priors) == 2:
        thresholds = fixed_thresholds(recipe, priors[[plan.rebalanced.rows.design.positive]] / priors.sum())
    elif recipe.threshold == "prior":
        costs = (1 - np.eye(len(priors))) / np.maximum(priors / priors.sum(), 1e-300)[:, None]
    return Classification(code, recipe.decode or "loss", link, bias, thresholds, costs), shift
