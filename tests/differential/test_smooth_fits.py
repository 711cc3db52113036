"""Smooth terms hold the linear ones, so on any awkward case they must fit the training rows at least as well.

Not so for near duplicates, between which a tiny ridge shares the slope, or an inverse link, which has local optima.
A huge code in the same rows of two columns makes them near duplicates.
"""

import os
import warnings

import numpy as np
import pandas as pd
import pytest

import linfold
from linfold.errors import LinfoldError
from tests.differential.cases import generate
from tests.differential.fitting import _estimator
from tests.differential.optimality import Problem

CASES = int(os.environ.get("LINFOLD_SMOOTH_CASES", 30))


def training_loss(case, terms):
    """None if the fit is refused, or says that it did not converge."""
    roles = {name: values for name in ("weight", "offset") if (values := getattr(case, name)) is not None}
    frame = pd.DataFrame(case.x).add_prefix("x").assign(y=case.y, **roles)
    if case.levels is not None and terms != "linear":  # they are shrunk, so only numbers are fitted in full
        frame["g"] = case.levels
    weight = np.ones(len(frame)) if case.weight is None else case.weight
    features = [name for name in frame if name[0] in "xg"]
    rows = linfold.read(frame, "y", features=features, terms=terms, **{name: name for name in roles})
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            model = _estimator(case, weight.sum()).fit(rows)
        except LinfoldError:
            return None
    if any(warning.category.__name__ in ("ConvergenceWarning", "RuntimeWarning") for warning in caught):
        return None
    predictor = model.model_.predictor
    linear = model._apply(frame[weight > 0], lambda block: np.vstack(list(predictor.linear(block))))
    problem = Problem.of(case, np.empty((len(frame), 0)), weight, 0.0)
    with np.errstate(all="ignore"):
        return problem.weight @ problem.rows(np.asarray(linear))[0]


@pytest.mark.parametrize("seed", range(CASES))
def test_smooth_terms_fit_whatever_linear_ones_do(seed):
    case = generate(seed)
    case.model, case.alpha, case.l1_ratio, case.solver = case.model.replace("lda", "softmax"), 0.0, 0.0, "auto"
    linear, smooth = training_loss(case, "linear"), training_loss(case, ("smooth", "pairs")[seed % 2])
    has_twins = bool({"near duplicate", "code in two columns"} & set(case.hazards))
    if smooth is None:
        has_edge = np.isfinite(Problem.of(case, case.x, np.ones(len(case.y)), 0.0).bounds).any()
        assert linear is None or (case.model == "glm" and has_edge)
    elif linear is not None and not has_twins and case.link != "inverse":
        assert smooth <= linear * (1 + 1e-4) + 1e-6
