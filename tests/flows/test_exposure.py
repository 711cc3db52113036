"""With an exposure, the fit is that of the rate weighted by it, and predictions and scores are of the total."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from sklearn.linear_model import TweedieRegressor
from sklearn.metrics import mean_tweedie_deviance, root_mean_squared_error

import linfold
from linfold.errors import InputError

links = sm.families.links


@pytest.fixture(scope="module")
def policies():
    rng, rows = np.random.default_rng(0), 600
    frame = pd.DataFrame(
        {"x": rng.uniform(size=rows), "years": rng.integers(1, 30, rows), "w": rng.uniform(1, 3, rows)}
    )
    frame["claims"] = rng.binomial(frame.years, 0.2 + 0.3 * frame.x)
    frame["cost"] = rng.gamma(frame.years, 1 + frame.x) * (1 + 3 / frame.years)
    return frame


@pytest.mark.filterwarnings("ignore:The .* link function does not respect")
@pytest.mark.parametrize(
    ("target", "settings", "family"),
    [
        ("cost", {"family": "tweedie"}, sm.families.Tweedie(var_power=1.5)),
        ("cost", {"family": "gamma", "link": "inverse"}, sm.families.Gamma()),
        ("cost", {"family": "gaussian"}, sm.families.Gaussian()),
        ("cost", {"family": "inverse-gaussian"}, sm.families.InverseGaussian(links.Log())),
        ("claims", {"family": "poisson", "link": "identity"}, sm.families.Poisson(links.Identity())),
        ("claims", {"family": "negative-binomial"}, sm.families.NegativeBinomial(alpha=1.0)),
        ("claims", {"family": "binomial", "link": "probit"}, sm.families.Binomial(links.Probit())),
    ],
)
def test_every_family_fits_the_rate(policies, target, settings, family):
    reading = linfold.read(policies, target, features="x", weight="w", exposure="years")
    model, rate = linfold.GLM(**settings).fit(reading), policies[target] / policies.years
    outside = sm.GLM(rate, sm.add_constant(policies.x), family, var_weights=policies.w * policies.years).fit(tol=1e-13)
    assert model.summary().coef.tolist() == pytest.approx(outside.params.tolist(), rel=1e-5)
    assert model.summary().std_err.tolist() == pytest.approx(outside.bse.tolist(), rel=1e-5)
    assert np.asarray(model.predict(reading)) == pytest.approx(outside.mu * policies.years.to_numpy(), rel=1e-5)


def test_a_log_linear_model_balances_the_total(policies):
    reading = linfold.read(policies.assign(x=1.0), "cost", features="x", exposure="years")
    predicted = np.asarray(linfold.LogLinearRegression().fit(reading).predict(reading))
    assert predicted == pytest.approx(policies.years * policies.cost.sum() / policies.years.sum())


def test_a_job_scores_totals(train, policies, tmp_path):
    policies.to_csv(path := tmp_path / "rows.csv", index=False)
    options = {"family": "tweedie", "alpha": 0.1, "standardize": False, "test_size": 0, "save": tmp_path / "model"}
    result = train(path, target="cost", features="x", exposure="years", **options)
    outside = TweedieRegressor(power=1.5, alpha=0.1, tol=1e-12)
    outside.fit(policies[["x"]], policies.cost / policies.years, policies.years)
    totals = outside.predict(policies[["x"]]) * policies.years.to_numpy()
    assert linfold.load(tmp_path / "model").predict(policies) == pytest.approx(totals, rel=1e-5)
    assert result.metrics["train_rmse"] == pytest.approx(root_mean_squared_error(policies.cost, totals), rel=1e-5)
    deviance = mean_tweedie_deviance(policies.cost, totals, power=1.5)
    assert result.metrics["train_deviance"] == pytest.approx(deviance, rel=1e-5)


def test_tweedie_predicts_the_french_motor_losses(shared):
    frame, claims = (pd.read_csv(shared / "real" / name) for name in ("freMTPL2freq.csv.gz", "freMTPL2sev.csv"))
    frame["loss"] = frame.IDpol.map(claims.groupby("IDpol").ClaimAmount.sum()).fillna(0)
    model = linfold.GLM("tweedie").fit(linfold.read(frame, "loss", drop=["IDpol", "ClaimNb"], exposure="Exposure"))
    assert model.predict(frame).sum() / frame.loss.sum() == pytest.approx(1.008504, abs=1e-5)  # glum's, of the rate


def test_a_binomial_total_has_the_deviance_of_its_counts(train, policies, tmp_path):
    policies.to_csv(path := tmp_path / "rows.csv", index=False)
    result = train(path, target="claims", features="x", exposure="years", link="logit", test_size=0)
    counts = np.c_[policies.claims, policies.years - policies.claims]
    outside = sm.GLM(counts, sm.add_constant(policies.x), sm.families.Binomial()).fit()
    assert result.metrics["train_deviance"] == pytest.approx(outside.deviance / len(policies))
    with pytest.raises(InputError, match=r"'cost / exposure' is .* between 0 and 1"):
        train(path, target="cost", features="x", exposure="years", family="binomial")


@pytest.mark.parametrize(
    "options",
    [
        {"target": "claims", "model": "linear,glm", "exposure": "years", "drop": "cost,high"},
        {"target": "high", "model": "lda,logistic", "offset": "w", "drop": "cost,claims"},
        {"target": "high", "model": "linear,logistic", "features": "x,years"},
    ],
)
def test_each_candidate_is_what_its_own_job_file_gives(train, mlflow, artifact, policies, tmp_path, options):
    policies.assign(high=(policies.claims > 5) * 1).to_csv(path := tmp_path / "rows.csv", index=False)
    for candidate in train(path, **options).candidates:
        alone = linfold.train(linfold.Job.from_file(artifact(candidate.run_id, "job.toml")))
        assert alone.metrics == pytest.approx({name: candidate.metrics[name] for name in alone.metrics}, rel=1e-5)
        models = [linfold.load(own.model_uri) for own in (candidate, alone)]
        assert models[0].model.encoder == models[1].model.encoder
        pd.testing.assert_frame_equal(*(own.predict_frame(policies) for own in models), rtol=1e-5)


def test_poisson_is_the_same_with_an_offset(policies):
    model = linfold.GLM("poisson").fit(linfold.read(policies, "claims", features="x", exposure="years"))
    outside = sm.GLM(policies.claims, sm.add_constant(policies.x), sm.families.Poisson(), exposure=policies.years).fit()
    for name in ("aic", "deviance", "null_deviance"):
        assert model.summary().attrs[name] == pytest.approx(getattr(outside, name))
    robust = outside.model.fit(cov_type="HC0").bse
    assert model.summary(robust=True).std_err.tolist() == pytest.approx(robust.tolist(), rel=1e-5)
    gap, filled = model.predict(pd.DataFrame({"x": [np.nan, policies.x.mean()], "years": 2}))
    assert gap == pytest.approx(filled)


def test_classes_have_no_rate(policies):
    reading = linfold.read(policies.assign(high=policies.claims > 5), "high", features="x", exposure="years")
    with pytest.raises(InputError, match="predicts no total"):
        linfold.LogisticRegression().fit(reading)
