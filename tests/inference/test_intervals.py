"""Covariances, joint tests and intervals, against statsmodels."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose

import linfold as lf
from linfold.core import engine

LINKS = sm.families.links
CASES = {
    "linear": (lf.LinearRegression, "y", None),
    "poisson": (lambda: lf.GLM("poisson"), "visits", sm.families.Poisson()),
    "gamma": (lambda: lf.GLM("gamma", "log"), "cost", sm.families.Gamma(LINKS.Log())),
    "logistic": (lambda: lf.LogisticRegression(C=np.inf), "chosen", sm.families.Binomial()),
}


def pair(panel, case, terms, their_terms=None, errors="nonrobust"):
    estimator, target, family = CASES[case]
    cluster = "firm" if errors == "cluster" else None
    ours = estimator().fit(lf.read(panel, formula=f"{target} ~ {terms}", weight="w", cluster=cluster))
    settings = {"cov_type": errors} | ({"cov_kwds": {"groups": pd.factorize(panel.firm)[0]}} if cluster else {})
    formula = f"{target} ~ {their_terms or terms}"
    if family is None:
        return ours, smf.wls(formula, panel, weights=panel.w).fit(**settings, use_t=errors != "HC0")
    return ours, smf.glm(formula, panel, family=family, var_weights=panel.w).fit(**settings, tol=1e-13)


@pytest.mark.filterwarnings("ignore:cov_type not fully supported")
@pytest.mark.parametrize("errors", ["nonrobust", "HC0", "cluster"])
@pytest.mark.parametrize("case", CASES)
def test_covariance_joint_tests_and_intervals(panel, case, errors):
    ours, theirs = pair(panel, case, "poly(x, 2) + g * z", "x + I(x**2) + g * z", errors)
    robust, tests = errors == "HC0", {"g": r"^g\[T..\]$", "g:z": ":z", "poly(x, 2)": "x"}
    order, found = np.argsort(theirs.params.to_numpy()), ours.summary(robust).coef.sort_values().index
    scale = np.outer(theirs.bse.iloc[order], theirs.bse.iloc[order])
    expected = theirs.cov_params().iloc[order, order].to_numpy()
    assert_allclose(ours.cov_params(robust).loc[found, found] / scale, expected / scale, atol=1e-5)

    joint = ours.wald_test_terms(robust)
    assert set(joint.index) == set(tests)
    for term, pattern in tests.items():
        test = theirs.wald_test(np.eye(len(order))[theirs.params.index.str.contains(pattern)], scalar=True)
        assert joint.loc[term].tolist()[1:] == pytest.approx([test.statistic, test.pvalue], rel=2e-3, abs=1e-12)

    if errors == "cluster":  # statsmodels tests with these degrees of freedom, but does not predict with them
        theirs._results.df_resid = 39
    expected = theirs.get_prediction(panel[:50]).conf_int(alpha=0.1)
    assert_allclose(ours.predict_interval(panel[:50], 0.9, robust=robust), expected, atol=1e-5, rtol=1e-5)


def test_a_saved_model_gives_intervals_for_means_and_observations(panel, tmp_path):
    ours, theirs = pair(panel, "linear", "x + z + g")
    ours.save(tmp_path / "model")
    loaded, expected = lf.load(tmp_path / "model"), theirs.get_prediction(panel[:50], weights=1)
    for around in ("mean", "observation"):
        found = loaded.predict_frame(panel[:50], interval=0.95, interval_for=around)
        assert list(found) == ["prediction", "lower", "upper"]
        assert_allclose(found[["lower", "upper"]], expected.conf_int(obs=around == "observation"), atol=1e-10)
    with pytest.raises(lf.InputError, match="between 0 and 1"):
        loaded.predict_frame(panel, interval=95)


def test_intervals_follow_exposures_logarithms_and_unseen_levels(panel, tmp_path):
    new = panel[:20]
    rates = lf.GLM("poisson").fit(lf.read(panel, formula="visits ~ x", exposure="w"))
    with engine.Meter().running() as meter:
        rates.save(tmp_path / "model")
    assert set(meter.purposes) == {"profile", "inference"}  # it is not fitted again
    theirs = smf.glm("visits ~ x", panel, family=sm.families.Poisson(), exposure=panel.w).fit()
    found = lf.load(tmp_path / "model").predict_frame(new, interval=0.95)[["lower", "upper"]]
    assert_allclose(found, theirs.get_prediction(new, exposure=new.w).conf_int(), rtol=1e-5)
    with pytest.raises(lf.InputError, match="needs least squares"):
        rates.predict_interval(new, interval_for="observation")

    logs = lf.LogLinearRegression().fit(lf.read(panel, formula="cost ~ x"))
    expected = np.exp(smf.ols("np.log(cost) ~ x", panel).fit().get_prediction(new).conf_int(obs=True))
    assert_allclose(logs.predict_interval(new, interval_for="observation"), expected)

    model, theirs = lf.LinearRegression().fit(lf.read(panel, formula="y ~ g")), smf.ols("y ~ g", panel).fit()
    with pytest.warns(UserWarning, match="unseen"):
        found = model.predict_interval(pd.DataFrame({"g": ["new"]}))
    assert_allclose(found, theirs.t_test(theirs.model.exog.mean(axis=0)).conf_int())


def test_a_row_that_aliased_columns_leave_open_has_no_interval(panel):
    x = np.c_[panel.x, panel.z, panel.x + panel.z + 1]
    model = lf.LinearRegression().fit(x, panel.y)
    expected = sm.OLS(panel.y, sm.add_constant(x[:, :2])).fit().get_prediction().conf_int()
    assert_allclose(model.predict_interval(x), expected, atol=1e-9)
    assert np.isnan(model.predict_interval(x[:3] + np.eye(3))).all()


@pytest.mark.parametrize("cluster", [None, "firm"])
@pytest.mark.parametrize("level", ["a", "c"])
def test_a_level_without_events_has_no_interval(panel, level, cluster):
    frame, rest = panel.assign(visits=panel.visits * (panel.g != level)), panel[panel.g != level]
    whole, part = (lf.GLM("poisson").fit(lf.read(f, formula="visits ~ x + g", cluster=cluster)) for f in (frame, rest))
    found = whole.predict_interval(frame)
    assert np.isnan(found[panel.g == level]).all()
    assert_allclose(found[panel.g != level], part.predict_interval(rest), rtol=1e-3)


def test_a_model_without_intervals_says_why(panel, tmp_path):
    changed, gone = lf.LinearRegression().fit(panel[["x"]], panel.y), lf.GLM("poisson")
    changed.coef_ = changed.coef_ * 2
    panel.to_parquet(tmp_path / "rows.parquet")
    gone.fit(lf.read(tmp_path / "rows.parquet", formula="visits ~ x"))
    (tmp_path / "rows.parquet").unlink()
    wide = lf.LinearRegression().fit(lf.read(panel.assign(g=panel.index % 1001), formula="y ~ C(g)"))
    for model, reason in (
        (lf.Ridge().fit(panel[["x"]], panel.y), "has a penalty"),
        (changed, "changed after the fit"),
        (gone, "rows were gone"),
        (wide, "1,001 terms"),
    ):
        model.save(tmp_path / "model")
        with pytest.raises(lf.InputError, match=reason):
            lf.load(tmp_path / "model").predict_frame(panel, interval=0.95)
