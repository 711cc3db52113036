"""Gives a case to linfold in its storage, and states what came back as claims about plain matrices."""

import warnings
from dataclasses import dataclass, field

import dask.array
import numpy as np
import pandas as pd
from scipy.sparse import csr_array
from sklearn.exceptions import ConvergenceWarning

import linfold
from linfold.core.data.split import Split
from linfold.core.recipe import Penalty, Recipe
from linfold.core.training import train
from linfold.errors import LinfoldError
from tests.core.building import rows_of, whole
from tests.differential.optimality import Problem


@dataclass
class Outcome:
    problems: list[Problem]
    """What was to be solved. The last is the fit on all the rows."""
    coefs: list[np.ndarray] = field(default_factory=list)
    """For each problem, (outputs, 1 + terms)."""
    notes: str = ""
    refusal: str | None = None
    warnings: list[str] = field(default_factory=list)
    errors: np.ndarray | None = None
    """Standard errors, NaN where there are none."""
    fold_losses: list[tuple[Problem, np.ndarray, float]] = field(default_factory=list)


def fit(case):
    weight = np.ones(len(case.y)) if case.weight is None else case.weight
    design = _design(case, weight)
    outcome = Outcome([Problem.of(case, design.to_numpy(float), weight, case.alpha)])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            (_fit_folds if case.storage == "folds" else _fit_estimator)(case, design, weight, outcome)
        except LinfoldError as error:
            outcome.refusal = str(error)
    for warning in caught:
        if warning.category is ConvergenceWarning:
            outcome.refusal = str(warning.message)
        elif warning.category is RuntimeWarning:
            outcome.warnings.append(f"{warning.message} at {warning.filename}:{warning.lineno}")
    return outcome


def _design(case, weight):
    """Every term as a column of numbers: missing values are the weighted mean and an indicator."""
    design = pd.DataFrame(case.x).add_prefix("x")
    for name in design.columns[design.isna().any()]:
        known = design[name].notna()
        design[f"{name} missing"] = ~known
        design[name] = design[name].fillna(np.average(design[name][known], weights=weight[known]))
    if case.levels is not None:
        levels = pd.get_dummies(case.levels).add_prefix("g=")
        # Levels are columns of their own where the storage has only numbers.
        design = design.join(levels if case.storage in ("frame", "missing", "folds") else levels.iloc[:, 1:])
    return design.astype(float)


def _estimator(case, total_weight):
    if case.model == "lda":
        return linfold.LinearDiscriminantAnalysis()
    options = {"fit_intercept": case.intercept}
    if case.model == "linear":
        if case.l1_ratio:
            return linfold.ElasticNet(case.alpha, l1_ratio=case.l1_ratio, **options)
        return (
            linfold.Ridge(case.alpha * total_weight, **options) if case.alpha else linfold.LinearRegression(**options)
        )
    options |= {"solver": case.solver, "l1_ratio": case.l1_ratio}
    if case.model == "glm":
        return linfold.GLM(case.family, case.link, case.alpha, power=case.power, **options)
    return linfold.LogisticRegression(C=1 / (case.alpha * total_weight) if case.alpha else np.inf, **options)


def _fit_estimator(case, design, weight, outcome):
    model, matrix = _estimator(case, weight.sum()), design.to_numpy()
    roles = {"sample_weight": case.weight, "offset": case.offset}
    roles = {name: values for name, values in roles.items() if values is not None}
    frame = pd.DataFrame(case.x).add_prefix("x").assign(**({} if case.levels is None else {"g": case.levels}))
    if case.storage == "missing":
        named = {name.removeprefix("sample_"): name for name in roles}
        model.fit(linfold.read(frame.assign(y=case.y, **roles), "y", features=list(frame), **named))
    else:
        store = {
            "dense": lambda: np.ascontiguousarray(matrix),
            "column-major": lambda: np.asfortranarray(matrix),
            "float32": lambda: matrix.astype(np.float32),
            "sparse": lambda: csr_array(matrix),
            "frame": lambda: frame,
            "dask": lambda: dask.array.from_array(matrix, chunks=(len(matrix) // 3 + 1, -1)),
        }
        model.fit(store[case.storage](), case.y, **roles)
    terms = list(design)
    if case.storage in ("frame", "missing"):
        terms = [name if name in design else f"{name.split('=')[0].split()[0]} missing" for name in model.terms_]
    slopes = pd.DataFrame(np.atleast_2d(model.coef_), columns=terms).reindex(columns=list(design), fill_value=0.0)
    outcome.coefs = [np.column_stack([np.broadcast_to(model.intercept_, len(slopes)), slopes])]
    outcome.notes = " ".join(model.notes_)
    if not case.alpha and len(slopes) == 1 and case.model != "lda" and case.levels is None and terms == list(design):
        try:
            errors = model.summary().std_err.to_numpy()
        except LinfoldError:
            return  # the fit has failed, and has said why
        outcome.errors = errors if case.intercept else np.r_[np.nan, errors]


def _fit_folds(case, design, weight, outcome):
    """A path of penalties on three folds, all of which must be optimal."""
    alphas = tuple(case.alpha * 10.0 ** np.arange(2, -1, -1)) if case.alpha else (0.0,)
    model = {"softmax": "logistic"}.get(case.model, case.model)
    family = {"family": case.family, "link": case.link, "power": case.power} if model == "glm" else {}
    recipe = Recipe(model, Penalty(alphas, case.l1_ratio), case.intercept, solver=case.solver, **family)
    levels = None if case.levels is None else pd.DataFrame({"g": case.levels})
    options = {"classes": case.has_classes, "levels": levels, "weight": case.weight, "offset": case.offset}
    rows = rows_of(case.x, case.y, len(case.y) // 2 + 1, Split(cv=3), **options)
    part, matrix = whole(rows).part, design.to_numpy()
    places = [(fold, at) for fold in range(4) for at in range(len(alphas))]
    outcome.problems = [Problem.of(case, matrix, weight * (part != fold), alphas[at]) for fold, at in places]
    found = train(rows, recipe)
    if found.failure:
        raise found.failure
    coef = found.solution.coef[..., np.r_[True, rows.design.is_shown]]
    outcome.coefs, outcome.notes = [coef[place] for place in places], " ".join(found.notes)
    for fold, at in places[: -len(alphas)] if case.alpha and case.weight is None else ():
        held_out = Problem.of(case, matrix, 1.0 * (part == fold), 0.0)
        outcome.fold_losses.append((held_out, coef[fold, at], found.path.fold_losses[fold, at]))
