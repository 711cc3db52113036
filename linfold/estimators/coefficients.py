"""Models from a `coef_` and an `intercept_` that the caller has assigned."""

from dataclasses import replace
from typing import Any

import numpy as np
from scipy.sparse import issparse

from linfold.core.design.design_info import DesignInfo
from linfold.core.design.encoder import Encoder
from linfold.core.prediction.model import Model
from linfold.core.prediction.predictor import Predictor
from linfold.core.prediction.rules import Rule
from linfold.core.summaries.columns import ColumnStats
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
    predictor, design = model.predictor, model.predictor.design
    coef = np.zeros((len(slopes), design.width))
    coef[:, design.is_shown] = slopes
    ColumnStats(1, predictor.feature_mean, predictor.feature_variance).fill_unseen(design, coef)
    coef[:, design.is_shown] = slopes  # also for levels whose rows had no weight
    terms = predictor.has_coefficient | (design.is_shown & coef.any(axis=0))
    return replace(model, predictor=replace(predictor, coef=coef.T.copy(), intercept=intercepts, has_coefficient=terms))


def blank_model(design: DesignInfo, predictors: int, rule: Rule) -> Model:
    """For an estimator that has coefficients without ever having been fitted."""
    coef, nothing = np.zeros((design.width, predictors)), np.zeros(design.width)
    predictor = Predictor(design, coef, np.zeros(predictors), rule, design.is_shown, nothing, nothing)
    return Model(Encoder.plain(design).changed(missing="error"), predictor)
