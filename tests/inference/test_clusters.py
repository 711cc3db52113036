"""Clustered standard errors, against pyfixest and statsmodels."""

import pickle

import numpy as np
import pyfixest as pf
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose

import linfold as lf
from linfold.core import engine
from linfold.core.engine import execute
from linfold.core.summaries import by_key

TIGHT = {"iwls_tol": 1e-13}
MODELS = {
    "y": (lf.LinearRegression, pf.feols, {}),
    "visits": (lambda: lf.GLM("poisson"), pf.fepois, TIGHT),
    "chosen": (lambda: lf.LogisticRegression(C=np.inf), pf.feglm, {"family": "logit", **TIGHT}),
}


def both(frame, target, terms, ways, weight=None, source=None, **options):
    estimator, peer, settings = MODELS[target]
    formula = f"{target} ~ {terms}"
    rows = lf.read(frame if source is None else source, formula=formula, cluster=ways, weight=weight, **options)
    settings = settings | ({"weights": weight} if weight else {})
    return estimator().fit(rows), peer(formula, frame, vcov={"CRV1": "+".join(ways)}, **settings)


def assert_agree(ours, theirs, rtol=1e-5):
    expected = theirs.tidy().rename(lambda name: name.replace("[T.", "=").rstrip("]").replace("Intercept", "intercept"))
    table = ours.summary().loc[expected.index]
    assert len(table) == len(ours.summary())
    assert_allclose(table[["coef", "std_err"]], expected[["Estimate", "Std. Error"]], rtol=rtol)
    assert_allclose(table[["p_value", "ci_low", "ci_high"]], expected[["Pr(>|t|)", "2.5%", "97.5%"]], atol=30 * rtol)
    scale = np.outer(table.std_err, table.std_err)
    found = ours.cov_params().loc[table.index, table.index]
    assert_allclose(found / scale, theirs.variance_covariance.vcov / scale, atol=rtol)


@pytest.mark.parametrize("weight", [None, "w"])
@pytest.mark.parametrize("ways", [["firm"], ["worker", "year"]])
@pytest.mark.parametrize("target", MODELS)
def test_errors_are_those_of_pyfixest(panel, target, ways, weight):
    assert_agree(*both(panel, target, "x + z + g", ways, weight))


def test_a_cluster_may_be_a_feature_and_is_none_unasked(panel):
    assert_agree(*both(panel, "y", "x + year + g", ["year"]))
    model = lf.LinearRegression().fit(lf.read(panel[["x", "firm", "year", "y"]], "y", cluster=["firm", "year"]))
    assert list(model.terms_) == ["x"]
    rows = lf.read(panel[["x", "year", "y"]], "y", cluster="year", categorical="year")
    assert "year=2001" in lf.LinearRegression().fit(rows).terms_
    assert model.notes_ == ["Standard errors are clustered by 'firm' (40) and 'year' (12)."]
    assert model.predict(panel[["x"]]).shape == (len(panel),)
    assert pickle.loads(pickle.dumps(model)).summary().attrs["clusters"] == 12


def test_a_gamma_model_and_an_exposure_match_statsmodels(panel):
    clustered = {"cov_type": "cluster", "cov_kwds": {"groups": panel.worker}, "tol": 1e-13}
    for target, family, options, theirs in (
        ("cost", "gamma", {}, {"family": sm.families.Gamma(sm.families.links.Log())}),
        ("visits", "poisson", {"exposure": "w"}, {"family": sm.families.Poisson(), "exposure": panel.w}),
    ):
        formula = f"{target} ~ x + z"
        table = lf.GLM(family, "log").fit(lf.read(panel, formula=formula, cluster="worker", **options)).summary()
        assert_allclose(table.std_err, smf.glm(formula, panel, **theirs).fit(**clustered).bse, rtol=1e-5)


def test_missing_values_and_rows_without_weight(panel):
    holed = panel.assign(x=panel.x.mask(panel.index % 9 == 0), firm=panel.firm.mask(panel.index % 13 == 0))
    weightless = holed.assign(w=holed.w * (holed.firm != "f03"))
    rest = holed.dropna().query("firm != 'f03'")
    assert_agree(*both(rest, "y", "x + g", ["firm"], "w", source=weightless, missing="drop"))
    with pytest.raises(lf.InputError, match="column 'firm': the value is missing"):
        lf.LinearRegression().fit(lf.read(holed, formula="y ~ x", cluster="firm"))

    imputed = lf.LinearRegression().fit(lf.read(holed, formula="y ~ x", cluster="worker")).summary()
    filled = holed.assign(x=holed.x.fillna(holed.x.mean()), gap=holed.x.isna() * 1.0)
    assert_allclose(imputed.std_err, pf.feols("y ~ x + gap", filled, vcov={"CRV1": "worker"}).se(), rtol=1e-8)


@pytest.fixture
def files(panel, tmp_path):
    """Clusters straddle files, which spell their numbers differently."""
    for at in range(6):
        part = panel[at::6]
        if at % 2:
            part.astype({"worker": float}).to_parquet(tmp_path / f"{at}.parquet")
        else:
            part.to_csv(tmp_path / f"{at}.csv", index=False)
    return sorted(map(str, tmp_path.iterdir()))


@pytest.fixture
def spilled(monkeypatch):
    """Memory for few clusters. Gives the partitions that had to wait."""
    waiting, keep = [], engine.keep
    monkeypatch.setattr(execute, "summary_budget", lambda: 150_000)
    monkeypatch.setattr(by_key, "engine", stand_in := type(engine)("engine"))
    vars(stand_in).update(vars(engine), summary_budget=lambda: 150_000)
    stand_in.keep = lambda items: waiting.extend(kept := keep(items)) or kept
    return waiting


def test_more_clusters_than_memory_holds_take_one_pass(panel, files, spilled):
    with engine.limits(memory=100_000):
        ours, theirs = both(panel, "y", "x + z + g", ["worker", "year"], "w", source=files)
    assert_agree(ours, theirs, 1e-9)
    assert len(spilled) > 10
    assert ours.passes_ == 3


def test_on_a_cluster(panel, files, spilled, client):
    assert_agree(*both(panel, "visits", "x + z + g", ["worker", "year"], source=files))
    assert spilled


def test_nearly_collinear_columns_keep_their_digits(panel):
    frame = panel.assign(near=panel.x + 1e-7 * panel.z, gap=lambda d: d.near - d.x)
    ours = lf.LinearRegression().fit(lf.read(frame, formula="y ~ x + near + g", cluster=["worker", "year"])).summary()
    theirs = pf.feols("y ~ x + gap + g", frame.assign(gap=1e7 * frame.gap), vcov={"CRV1": "worker+year"})
    assert ours.std_err["near"] == pytest.approx(1e7 * theirs.se()["gap"], rel=1e-6)


def test_what_cannot_be_given_is_explained(panel):
    def fitted(formula, cluster, estimator=None, frame=panel):
        return (estimator or lf.LinearRegression()).fit(lf.read(frame, formula=formula, cluster=cluster))

    one = fitted("y ~ x", "firm", frame=panel.assign(firm="only"))
    assert one.summary().std_err.isna().all()
    assert "'firm' has only one cluster" in one.notes_[-1]
    assert "no joint test of 'firm', since the clusters are too few" in fitted("y ~ firm", "g").notes_[-1]
    penalised = fitted("chosen ~ x", "firm", lf.LogisticRegression())
    assert "the fit has a penalty (C=np.inf removes it)" in penalised.notes_[-1]
    for model, reason in (
        (penalised, "has a penalty"),
        (fitted("g ~ x", None, lf.LogisticRegression(C=np.inf)), "4 classes"),
        (fitted("y + cost ~ x", None), "2 targets"),
    ):
        with pytest.raises(lf.InputError, match=reason):
            model.summary()
    for cluster, message in (
        (["g", "firm", "year"], "one column or two"),
        ("y", "target and a cluster"),
        ("no", "'no'"),
    ):
        with pytest.raises(lf.InputError, match=message):
            fitted("y ~ x", cluster)
    with pytest.raises(lf.InputError, match="not partial_fit"):
        lf.LinearRegression().partial_fit(lf.read(panel, formula="y ~ x", cluster="firm"))
