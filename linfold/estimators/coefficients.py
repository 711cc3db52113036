"""Models from a `coef_` and an `intercept_` that the caller has assigned."""

from dataclasses import replace
from typing import Any

import numpy as np
from scipy.sparse import issparse

from linfold.core.design.design_info import DesignInfo
from linfold.core.design.encoder import Encoder
from linfold.core.model.model import Model
from linfold.core.model.predictor import Predictor
from linfold.core.model.rules import Rule
from linfold.core.summaries.columns import Columns
from linfold.core.types import Floats
from linfold.errors import InputError


def as_coefficients(coef: Any, intercept: Any, shape: tuple[int, ...]) -> tuple[Floats, Floats]:
    """As (predictors, terms) and (predictors,) arrays."""
    slopes = np.atleast_2d(np.asarray(coef.toarray() if issparse(coef) else coef, np.float64))
    intercepts = np.ravel(np.asarray(intercept, np.float64))
    if slopes.shape != shape or len(intercepts) not in (1, shape[0]):
        raise InputError(
            f"coef_ has shape {np.shape(coef)} and intercept_ {np.shape(intercept)}, but the model has "
            f"{shape[1]} terms for each of {shape[0]} intercepts."
        )
    return slopes, intercepts.repeat(shape[0] // len(intercepts))


def with_coefficients(model: Model, slopes: Floats, intercepts: Floats) -> Model:
    """An unseen level gets the mean of the new effects, and a base level a term if its effect is no longer 0."""
    if not (np.isfinite(slopes).all() and np.isfinite(intercepts).all()):
        raise InputError("coef_ and intercept_ must be finite.")
    predictor, layout = model.predictor, model.predictor.layout
    coef = np.zeros((len(slopes), layout.width))
    coef[:, layout.is_shown] = slopes
    Columns(1, predictor.feature_mean, predictor.feature_variance).fill_unseen(layout, coef)
    coef[:, layout.is_shown] = slopes  # also for levels whose rows had no weight
    terms = predictor.terms | (layout.is_shown & coef.any(axis=0))
    return replace(model, predictor=replace(predictor, coef=coef.T.copy(), intercept=intercepts, terms=terms))


def blank_model(layout: DesignInfo, predictors: int, rule: Rule) -> Model:
    """For an estimator that has coefficients without ever having been fitted."""
    coef, nothing = np.zeros((layout.width, predictors)), np.zeros(layout.width)
    predictor = Predictor(layout, coef, np.zeros(predictors), rule, layout.is_shown, nothing, nothing)
    return Model(Encoder.plain(layout).changed(missing="error"), predictor)
