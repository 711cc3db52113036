"""Standard errors, tests and intervals of an unpenalised fit, as statsmodels defines them.

Weights are precisions: the degrees of freedom count the rows that have any. Robust errors are the HC0 sandwich.
Clustered ones, and robust ones beside fixed effects, have fixest's small-sample corrections. Classical errors of least
squares need no further pass; the rest take one, and a few more for a dispersion, a null model with offsets or
ill-conditioned columns.
"""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from linfold.core.inference.covariance import Covariance, covariance_of
from linfold.core.inference.fit_statistics import FittedModel
from linfold.core.inference.wald import coefficient_tests, term_tests
from linfold.core.optimize.hessian import WIDEST_HESSIAN
from linfold.core.prediction.intervals import WIDEST_STORED, Uncertainty
from linfold.core.prediction.model import Model
from linfold.core.training import Fit
from linfold.core.types import Floats, Ints
from linfold.errors import InputError
from linfold.wording import counted, listed

if TYPE_CHECKING:
    import pandas as pd

RUNAWAY = 1000
"""Times the smallest standard error, in columns of unit variance."""


@dataclass(frozen=True, eq=False)
class Inference:
    table: pd.DataFrame
    statistics: dict[str, float]
    term_tests: pd.DataFrame
    """A joint test for each term of several coefficients."""
    covariance: Covariance
    shown: Ints
    """The table's coefficients, among the intercept and the slots."""
    uncertainty: Uncertainty | str
    """What intervals need, or why a model cannot carry it."""
    notes: tuple[str, ...]

    def covariance_matrix(self) -> pd.DataFrame:
        import pandas as pd

        # Absorbed levels have no errors, and are too many to cross.
        is_listed = self.covariance.has_error[self.shown] | (len(self.shown) < WIDEST_HESSIAN)
        names = self.table.index[is_listed]
        return pd.DataFrame(self.covariance.among(self.shown[is_listed]), names, list(names))


def coefficient_table(fit: Fit, robust: bool = False, level: float = 0.95) -> Inference:
    """Wald tests and intervals: by Student's t for least squares, and otherwise by the normal."""
    if why := fit.why_no_inference:
        raise InputError(f"There are no standard errors, since {why}.")
    model = FittedModel(fit, robust)
    covariance = covariance_of(model)
    has_intercept = fit.recipe.intercept and not model.design.has_fixed_effects
    shown = np.flatnonzero(np.r_[has_intercept, fit.predictor.is_listed])
    statistics = model.statistics(covariance.rank)
    if model.clusters:
        statistics["clusters"] = min(model.cluster_counts)
    table, joint = coefficient_tests(model, covariance, shown, level), term_tests(model, covariance)
    notes = _notes(model, covariance, joint)
    return Inference(table, statistics, joint, covariance, shown, _uncertainty(model, covariance), notes)


def with_inference(model: Model, inference: Inference | str) -> Model:
    """With its table and what intervals need, or else with the reason that it lacks them."""
    if isinstance(inference, str):
        return replace(model, about=model.about | {"no_intervals": inference})
    model = model.with_table(inference.table, inference.statistics)
    model = replace(model, about=model.about | {"term_tests": inference.term_tests.to_dict("index")})
    if isinstance(inference.uncertainty, str):
        return with_inference(model, inference.uncertainty)
    return replace(model, uncertainty=inference.uncertainty)


def _uncertainty(model: FittedModel, covariance: Covariance) -> Uncertainty | str:
    if model.design.has_fixed_effects:
        return "its fixed effects have no standard errors"
    if (terms := int(model.design.is_shown.sum())) > WIDEST_STORED:
        return f"it has {terms:,} terms, and a model keeps the covariance of at most {WIDEST_STORED:,}"
    if why := _why_undefined(model, covariance):
        return why
    root, flat, design, columns = covariance.positive_root(), covariance.flat, model.design, model.columns
    flat = np.c_[flat, _runaway_directions(model, covariance)]
    flat /= np.sqrt(np.r_[1, columns.variance] @ flat**2)
    for matrix in (root, flat):  # an unseen level's effect is linear in the others
        slopes = matrix[1:].T.copy()
        columns.fill_unseen(design, slopes, None if (at := model.fit.solution.separated) is None else at[1:])
        matrix[1:] = slopes.T
    has_noise = model.fit.plan.spec.is_least_squares
    noise = model.dispersion(covariance.rank) if has_noise else None
    return Uncertainty(root, flat, model.centre, covariance.degrees, noise)


def _runaway_directions(model: FittedModel, covariance: Covariance) -> Floats:
    """Those that have lost their information to separation. A sandwich would give them next to no variance."""
    if (separated := model.fit.solution.separated) is None or not separated.any():
        return covariance.root[:, :0]
    scaled = covariance.root * np.sqrt(np.r_[1, model.columns.variance])[:, None]
    errors = np.linalg.norm(scaled, axis=1)
    _, sizes, directions = np.linalg.svd(scaled[separated], full_matrices=False)
    return np.asarray(covariance.root @ directions[sizes > RUNAWAY * errors.min(where=errors > 0, initial=np.inf)].T)


def _why_undefined(model: FittedModel, covariance: Covariance) -> str | None:
    if model.clusters and (fewest := min(model.cluster_counts)) < 2:
        return f"{model.clusters[model.cluster_counts.index(fewest)]!r} has only one cluster in the training rows"
    if np.isnan(covariance.middle).any():
        return f"its {counted(model.count, 'row')} leave no degree of freedom beside the coefficients"
    return None


def _notes(model: FittedModel, covariance: Covariance, joint: pd.DataFrame) -> tuple[str, ...]:
    if why := _why_undefined(model, covariance):
        return (f"There are no standard errors, since {why}.",)
    notes = []
    if model.clusters:
        ways = (f"{name!r} ({count:,})" for name, count in zip(model.clusters, model.cluster_counts, strict=True))
        notes.append(f"Standard errors are clustered by {' and '.join(ways)}.")
    if (absorption := model.absorption) is not None:
        terms = absorption.terms
        if plain := [name for name, is_fixed in zip(terms.names, terms.is_fixed_effect, strict=True) if not is_fixed]:
            notes.append(f"The levels of {listed(plain)} are too many to have standard errors. The other terms have.")
    if len(negative := np.flatnonzero(covariance.variances < 0)):
        names = listed([("intercept", *model.design.slot_names)[slot] for slot in negative])
        notes.append(f"Two-way clustering gives {names} a negative variance, and so no standard error.")
    if untested := list(joint.index[joint["p_value"].isna()]):
        cause = "the clusters are too few for so many coefficients" if model.clusters else "the covariance is singular"
        notes.append(f"There is no joint test of {listed(untested)}, since {cause}.")
    return tuple(notes)
