"""Refuses, before the long work begins, recipes that cannot apply and jobs past the limits."""

import numpy as np

from linfold.core import engine
from linfold.core.data.rows import Rows
from linfold.core.design.design_info import DesignInfo
from linfold.core.design.terms import Spline
from linfold.core.models import MODELS
from linfold.core.models.spec import scatter_fits
from linfold.core.optimize.absorption import absorbed_for_errors, needs_absorbing
from linfold.core.optimize.smoothing import inner_slots
from linfold.core.recipe import Recipe
from linfold.core.selection.thresholds import TUNABLE
from linfold.errors import InputError

WIDEST_SCATTER = 8192
MOST_COEFFICIENTS = 100_000_000


def check_recipe(rows: Rows, recipe: Recipe) -> None:
    design, spec = rows.design, MODELS[recipe.model]
    _check_target(rows, recipe)
    _check_decisions(rows, recipe)
    alphas = recipe.penalty.alphas
    if (alphas == "auto" or len(alphas) > 1) and not rows.split.validations:
        raise InputError("Choosing among penalties needs validation rows: give the number of folds (--cv).")
    if not design.width and spec.likelihood(recipe) is None:
        raise InputError(f"The {recipe.model} model needs a term beside the intercept.")
    spec.check(recipe, design)
    if design.is_smooth:
        _check_smooth(design, recipe)
    if spec.is_direct(recipe, design) and not scatter_fits(design, WIDEST_SCATTER):
        sizes = {"the numeric columns": len(design.dense) + design.sparse}
        sizes |= {f"column {column.name!r}": len(column.levels) for column in design.categorical}
        widest = max(sizes, key=sizes.__getitem__)
        limit = min(WIDEST_SCATTER, int(np.sqrt(engine.summary_budget() / 8)))
        raise InputError(
            f"The {recipe.model} model needs a scatter matrix of {design.width:,} terms, of which {sizes[widest]:,} "
            f"come from {widest}; the limit is {limit:,} ({WIDEST_SCATTER:,} with enough --memory-limit). "
            "Pool levels (--max-levels), drop columns, or use the logistic model."
        )


def why_no_inference(recipe: Recipe, design: DesignInfo, alpha: float = 0) -> str | None:
    """Standard errors need one unpenalised coefficient vector, fitted to the rows as they are."""
    spec = MODELS[recipe.model]
    obstacles = {
        f"the {recipe.model} model has no likelihood for this target": spec.likelihood(recipe) is None
        or (bool(design.classes) and not spec.has_probabilities(design)),
        f"the target has {design.strata:,} classes, not two": design.strata > 2,
        f"there are {len(design.targets):,} targets, not one": len(design.targets) > 1,
        "smooth terms are penalised": design.is_smooth or recipe.terms not in (None, "linear"),
        "the fit has a penalty (--alpha 0 removes it)": alpha > 0,
        "--resample changes the rows": recipe.rebalance.method != "none",
        "--priors moves the intercept": recipe.priors is not None,
        f"the model has {design.is_shown.sum():,} terms, and too many of them are not levels that could be absorbed": (
            needs_absorbing(design) and absorbed_for_errors(design) is None
        ),
    }
    return next((obstacle for obstacle, holds in obstacles.items() if holds), None)


def widest_hessian(outputs: int) -> int:
    """Of smooth terms. Each thread holds about two for each linear predictor, and so does the solver."""
    return min(WIDEST_SCATTER, int(np.sqrt(engine.memory_limit() / 8 / outputs / (2 * engine.local_threads() + 2))))


def _check_smooth(design: DesignInfo, recipe: Recipe) -> None:
    if MODELS[recipe.model].is_direct(recipe, design):
        raise InputError(
            f"Smooth terms choose their smoothing by a likelihood, which this {recipe.model} model has none of. Use "
            "--model logistic, or write cut() or poly() in a formula."
        )
    if recipe.penalty.l1_ratio > 0 or recipe.solver != "auto":
        raise InputError(
            "Smooth terms have their own solver, which takes no L1 penalty. Leave out --l1-ratio and --solver."
        )
    if design.strata > 2 and any(isinstance(term, Spline) and term.direction for term in design.terms):
        raise InputError("A smooth can be monotone for a number or for two classes, but not for more.")
    outputs = design.strata if design.strata > 2 and recipe.multiclass == "native" else 1
    limit = widest_hessian(outputs)
    if (width := inner_slots(design).sum()) > limit:
        raise InputError(
            f"The smooth terms need a Hessian of {width:,} coefficients, and the limit is {limit:,} "
            f"({WIDEST_SCATTER:,} with enough --memory-limit). Pool levels with --max-levels, or use fewer columns."
        )


def check_size(problems: int, outputs: int, design: DesignInfo) -> None:
    if problems * outputs * design.width > MOST_COEFFICIENTS:
        raise InputError(
            f"The job has {problems * outputs:,} coefficient vectors of {design.width:,} terms, past the limit of "
            f"{MOST_COEFFICIENTS:,} coefficients: use fewer folds, code columns or terms."
        )


def _check_target(rows: Rows, recipe: Recipe) -> None:
    design, model, spec = rows.design, recipe.model, MODELS[recipe.model]
    trained = rows.counts[: rows.split.folds].sum(axis=0)
    if not trained.any():
        raise InputError("No row is left to train on: check the data and the test size.")
    for _, fold in rows.split.validations:
        if not rows.counts[fold].any():
            raise InputError(f"Validation fold {fold + 1} has no rows: use fewer folds, or more rows or groups.")
    if spec.target == "optional":
        return
    target = design.targets[0] if design.targets else None
    if target is None or (spec.target == "classes" and not design.classes and len(design.targets) == 1):
        raise InputError(f"The {model} model needs a {'class ' * (target is not None)}target.")
    if design.classes and np.count_nonzero(trained) < 2:
        raise InputError(
            f"The training rows have only one class, {design.classes[trained.argmax()]!r}, in {target!r}: "
            "a classifier needs at least 2 classes."
        )
    is_binary = len(design.classes) == 2 and spec.takes_two_classes(recipe.family)
    if design.classes and spec.target == "numbers" and not is_binary:
        raise InputError(f"Target {target!r} has classes, and this {model} model needs numbers: use logistic or lda.")


def _check_decisions(rows: Rows, recipe: Recipe) -> None:
    threshold, classes = recipe.threshold, len(rows.design.classes)
    for name, values in (("priors", recipe.priors), ("class weights", recipe.class_weight), ("costs", recipe.costs)):
        if values is not None and np.shape(values)[-1 - (name == "costs") :] != (classes,) * (1 + (name == "costs")):
            raise InputError(f"The {name} have shape {np.shape(values)}, but the target has {classes} classes.")
        if values is not None and not (np.isfinite(values).all() and np.min(values) >= 0):
            raise InputError(f"The {name} must be finite and not negative.")
    if recipe.priors is not None and abs(sum(recipe.priors) - 1) > 1e-5:
        raise InputError(f"The priors add up to {sum(recipe.priors):g}, not 1.")
    spec = MODELS[recipe.model]
    if not spec.has_probabilities(rows.design) and (threshold is not None or recipe.costs is not None):
        raise InputError(f"A threshold or costs need probabilities, which this {recipe.model} model does not have.")
    if recipe.priors is not None and spec.target != "classes":
        raise InputError("Priors apply to the logistic and lda models only.")
    if threshold is not None and recipe.costs is not None:
        raise InputError("Give a threshold or costs, not both: each decides the prediction.")
    if classes > 2 and threshold not in (None, "prior"):
        raise InputError(f"With {classes} classes the threshold can only be 'prior'; otherwise give costs.")
    if isinstance(threshold, str) and threshold != "prior":
        if threshold not in TUNABLE:
            raise InputError(f"The threshold is {threshold!r}: give a number, prior, or one of {', '.join(TUNABLE)}.")
        if not rows.split.validations:
            raise InputError("Tuning a threshold needs validation rows: give the number of folds (--cv).")
