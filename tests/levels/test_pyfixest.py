"""Coefficients and errors under fixed effects, against pyfixest with its defaults."""

import numpy as np
import pandas as pd
import pyfixest as pf
import pytest
from numpy.testing import assert_allclose

import linfold as lf
from tests.levels.test_solver import chain, panel

pytestmark = pytest.mark.filterwarnings("ignore:.*(singleton|separation|removed).*")
MODELS = {
    "y": (lf.LinearRegression, pf.feols, {}),
    "visits": (lambda: lf.GLM("poisson"), pf.fepois, {"iwls_tol": 1e-12}),
    "chosen": (lambda: lf.LogisticRegression(C=np.inf), pf.feglm, {"family": "logit", "iwls_tol": 1e-12}),
}


def assert_agree(frame, target, terms, ways=(), weight=None, rtol=1e-6, robust=False):
    estimator, peer, settings = MODELS.get(target, MODELS["y"])
    ours = (
        estimator()
        .fit(lf.read(frame, formula=f"{target} ~ {terms}", cluster=ways, weight=weight))
        .summary(robust=robust)
    )
    settings = (
        settings
        | ({"weights": weight} if weight else {})
        | {"vcov": {"CRV1": "+".join(ways)} if ways else "hetero" if robust else "iid"}
    )
    exact = pf.LsmrDemeaner(fixef_atol=1e-12, fixef_btol=1e-12, fixef_maxiter=10_000)
    theirs = peer(f"{target} ~ {terms}", frame, demeaner=exact, **settings).tidy()
    theirs = theirs.rename(lambda name: name.replace("[T.", "=").rstrip("]"))
    assert sorted(ours.index) == sorted(theirs.index)
    assert_allclose(ours.loc[theirs.index, :"std_err"], theirs[["Estimate", "Std. Error"]], rtol=rtol)
    assert_allclose(ours.p_value[theirs.index], theirs["Pr(>|t|)"], atol=30 * rtol)


@pytest.mark.parametrize("weight", [None, "w"])
@pytest.mark.parametrize("ways", [(), ["worker"], ["g2"], ["firm", "year"]])
def test_least_squares_with_singletons(ways, weight):
    frame = panel(3000, 900, 40).assign(g2=lambda frame: frame.index % 31)
    assert_agree(frame, "y", "x + z + g | worker + firm + year", ways, weight)


@pytest.mark.parametrize("ways", [["worker"], ["firm", "year"]])
@pytest.mark.parametrize("target", ["visits", "chosen"])
def test_counts_and_choices_with_levels_without_events(target, ways):
    assert_agree(panel(), target, "x + z | worker + firm", ways, rtol=1e-5)


@pytest.mark.parametrize("target", MODELS)
def test_robust_errors_allow_for_the_fixed_effects(target):
    assert_agree(
        panel(3000, 400 if target == "chosen" else 900, 40), target, "x + z | worker + firm", rtol=1e-5, robust=True
    )


def test_a_chain():
    frame = chain()
    assert_agree(frame, "y", "x | worker + firm", ["worker"])


def test_flights(shared):
    columns = ["arr_delay", "dep_delay", "distance", "tailnum", "origin", "month", "day"]
    frame = pd.read_csv(shared / "real/flights.csv.gz", usecols=columns).dropna()
    assert_agree(frame, "arr_delay", "dep_delay + distance | tailnum + origin:month:day", ["tailnum"])
