"""Fits whose optimum is hard to reach, each beside an outside answer. Any warning fails them."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy.optimize import minimize
from scipy.sparse import csr_array, hstack, random_array
from scipy.special import expit, softmax, xlogy
from sklearn import discriminant_analysis, linear_model
from sklearn.exceptions import ConvergenceWarning

import linfold as lf
from linfold.core import engine
from linfold.core.data.split import Split
from linfold.core.recipe import Recipe
from linfold.core.training import train
from linfold.errors import InputError
from tests.core.building import error, reference_theta, rows_of, theta

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "error::sklearn.exceptions.ConvergenceWarning")


def kkt_violation(model, x, y, weight=1.0):
    """Of a logistic model with an elastic net, as a share of its L1 penalty."""
    scores = x @ model.coef_.T + model.intercept_
    residual = expit(scores) - y[:, None] if len(model.coef_) == 1 else softmax(scores, 1) - np.eye(len(model.coef_))[y]
    gradient = model.C * (residual.T * weight) @ x + (1 - model.l1_ratio) * model.coef_
    off_zero, at_zero = np.abs(gradient / model.l1_ratio + np.sign(model.coef_)), np.abs(gradient) / model.l1_ratio - 1
    return np.where(model.coef_ == 0, at_zero, off_zero).max()


@pytest.mark.parametrize("seed", [1, 2])
@pytest.mark.parametrize(("family", "link"), [("binomial", "log"), ("poisson", "identity"), ("binomial", "identity")])
def test_bounded_links_reach_the_constrained_optimum(family, link, seed):
    random, top = np.random.default_rng(seed), 1 if family == "binomial" else np.inf
    x = random.normal(size=(500, 3))
    y = 1.0 * (random.random(500) < expit(x @ [1, 0.5, 0] - 0.5) if top == 1 else random.poisson(np.exp(x[:, 0] * 0.7)))
    design = sm.add_constant(x)

    def loss(coef):
        mean = np.clip(np.exp(design @ coef) if link == "log" else design @ coef, 1e-300, top - 1e-16)
        return np.mean(-xlogy(y, mean) + (-xlogy(1 - y, 1 - mean) if top == 1 else mean))

    def room(coef):
        return (-design @ coef if link == "log" else np.r_[design @ coef, np.minimum(top - design @ coef, 9)]) - 1e-7

    start = np.r_[np.log(y.mean()) if link == "log" else y.mean(), 0, 0, 0]
    best = minimize(loss, start, constraints={"type": "ineq", "fun": room}, method="SLSQP", tol=1e-14)
    assert best.success
    model = lf.GLM(family, link).fit(x, y)
    assert error(reference_theta(model), best.x) < 1e-5
    assert 0 <= model.predict(x).min() < model.predict(x).max() <= top
    assert ("edge of the mean's range" in " ".join(model.notes_)) == (room(best.x).min() < 1e-6)


def test_a_range_that_no_coefficients_keep_is_refused():
    with pytest.raises(InputError, match="keep every row's mean in the family's range"):
        lf.GLM("poisson", "identity", fit_intercept=False).fit([[-1.0], [1], [2]], [1, 2, 3])


@pytest.mark.parametrize("alpha", [1e-5, 1e-6])
def test_lasso_on_smooth_curves_has_no_duality_gap(alpha):
    random = np.random.default_rng(0)
    x = random.normal(size=(40, 100)).cumsum(axis=1).cumsum(axis=1) / 100
    y = x[:, 20] - x[:, 60] / 2 + 0.1 * random.normal(size=40)
    model = lf.Lasso(alpha).fit(x, y)
    residual = y - model.predict(x)
    primal = np.mean(residual**2) / 2 + alpha * np.abs(model.coef_).sum()
    dual = (residual - residual.mean()) * min(1, 40 * alpha / np.abs((residual - residual.mean()) @ x).max())
    assert primal - np.mean(dual * y - dual**2 / 2) < 1e-5 * primal
    assert error(model.coef_, linear_model.LassoLars(alpha, max_iter=5000).fit(x, y).coef_) < 1e-5


def test_lasso_finds_the_fee_between_amounts_and_their_total():
    random = np.random.default_rng(0)
    amounts, fee = np.exp(random.normal(12, 2, size=(2000, 3))).round(2), random.integers(0, 5, 2000)
    y = fee + random.normal(size=2000)
    found = lf.Lasso(1e-3).fit(np.column_stack([amounts, amounts.sum(axis=1) + fee]), y).coef_
    slope = sm.OLS(y - 4e-3 * (fee - fee.mean()) / fee.var(), sm.add_constant(np.c_[amounts, fee])).fit().params[-1]
    assert error(found, slope * np.array([-1, -1, -1, 1])) < 1e-4  # the fee is penalised once for each column


@pytest.mark.parametrize("l1_ratio", [0.5, 1])
def test_l1_softmax_with_mixed_units_and_survey_weights_takes_few_passes(l1_ratio):
    random = np.random.default_rng(0)
    x = random.normal(size=(3000, 30))
    y, weight = (x[:, :9] + random.gumbel(size=(3000, 9))).argmax(axis=1), np.exp(random.normal(size=3000))
    x *= 10.0 ** random.integers(-2, 7, 30)
    model = lf.LogisticRegression(l1_ratio=l1_ratio).fit(x, y, 1e4 * weight)
    scale = np.abs(x).max(axis=0)
    unpenalised = linear_model.LogisticRegression(C=np.inf, solver="newton-cholesky", tol=1e-10)
    assert error(model.predict_proba(x), unpenalised.fit(x / scale, y, weight).predict_proba(x / scale)) < 1e-3
    assert model.n_iter_.max() < 40


@pytest.mark.parametrize(("classes", "columns"), [(5, 400), (2, 3500), (4, 1000)])
def test_l1_fits_of_many_correlated_columns_meet_the_kkt_conditions(classes, columns):
    """The last two are too wide for a Hessian."""
    random = np.random.default_rng(0)
    x = random.normal(size=(120, columns))
    y = (x[:, :classes] + random.gumbel(size=(120, classes))).argmax(axis=1)
    x = 0.3 * x + random.normal(size=(120, 1))
    model = lf.LogisticRegression(l1_ratio=0.9, C=20).fit(x, y)
    assert kkt_violation(model, x, y) < 1e-4
    assert model.n_iter_.max() < 400


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (lf.LinearRegression(), linear_model.LinearRegression()),
        (lf.Lasso(1e-4), linear_model.LassoLars(1e-4)),
        (lf.LinearDiscriminantAnalysis(), discriminant_analysis.LinearDiscriminantAnalysis(solver="lsqr")),
        (lf.LogisticRegression(), linear_model.LogisticRegression(solver="newton-cholesky", tol=1e-12)),
    ],
)
def test_a_sparse_column_of_dates_gives_the_dense_answer(ours, theirs):
    random = np.random.default_rng(0)
    day, noise = random.integers(1, 29, 2000), random.normal(size=2000)
    x, y = np.column_stack([day + 0.3 * noise, day]), noise + random.normal(size=2000) > 0
    assert error(ours.fit(csr_array(x + np.array([0, 20240100])), y * 1).coef_, theirs.fit(x, y * 1).coef_) < 1e-6


@pytest.mark.parametrize("code", [9999999, 999999999])
def test_a_code_in_two_columns_is_fitted_and_named(code):
    random = np.random.default_rng(0)
    x = random.normal(size=(5000, 3))
    signal = x @ [1, -1, 0.5]
    counts, y = random.poisson(np.exp(signal / 2)), signal + random.normal(size=5000)
    assert lf.GLM("poisson").fit(x * 1000, counts).notes_ == []
    x[:100, :2] = code
    # The same span, in columns that any solver can tell apart.
    change = np.array([[1, 1 / code, 0], [-1, 0, 0], [0, 0, 1]])
    plain = sm.add_constant(np.column_stack([x[:, 0] - x[:, 1], x[:, 0] / code, x[:, 2]]))
    for model, target, family in (
        (lf.GLM("poisson"), counts, sm.families.Poisson()),
        (lf.LogisticRegression(C=1e6, l1_ratio=1), 1 * (y > 0), sm.families.Binomial()),
        (lf.Lasso(1e-8), y, sm.families.Gaussian()),
    ):
        expected = change @ sm.GLM(target, plain, family).fit(tol=1e-13).params[1:]
        assert error(model.fit(x, target).coef_.ravel(), expected) < 1e-5
        assert model.notes_[0].startswith(f"The value {code} in 'x0', 'x1' looks like a code for a missing value")
        assert "na_values=" in model.notes_[0]


def test_a_wide_fit_that_huge_values_defeat_names_them():
    random = np.random.default_rng(0)
    x = random.normal(size=(500, 2))
    y = x @ [1, -1] + random.logistic(size=500) > 0
    x[:10] = 999999999
    wide = hstack([csr_array(x), random_array((500, 4000), density=0.01, rng=random)], "csr")
    with pytest.warns(ConvergenceWarning, match="Huge values in 'x0', 'x1' may be why"):
        lf.LogisticRegression(max_iter=100).fit(wide, y)


def claims(level, events=0):
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"x": random.normal(size=4000), "c": random.choice(list("bcdef"), 4000)})
    y = random.poisson(0.2 * np.exp(0.3 * frame.x)).clip(max=1)
    frame.loc[:39, "c"], y[:40], y[3] = level, 0, events
    return frame, y


@pytest.mark.parametrize("family", [sm.families.Poisson(), sm.families.Binomial()])
def test_a_level_without_events_leaves_the_other_terms_alone(family):
    frame, y = claims("z")
    model = lf.GLM(type(family).__name__.lower()).fit(frame, y)
    design = sm.add_constant(pd.get_dummies(frame[40:], drop_first=True, dtype=float))
    expected, table = sm.GLM(y[40:], design, family).fit(tol=1e-13), model.summary()
    others = table.drop(["c=b", "c=z"], errors="ignore")
    assert error(others.coef, expected.params) < 1e-6
    assert error(others.std_err, expected.bse) < 1e-6
    assert -100 < table.coef["c=z"] < -10
    assert np.isnan(table.std_err["c=z"])
    assert "predicted perfectly by 'c=z'" in model.notes_[-1]


@pytest.mark.parametrize("memory", [None, "1kB"])
@pytest.mark.parametrize("level", ["a", "z"])
def test_a_level_without_events_may_be_the_base_or_lack_a_hessian(level, memory):
    frame, y = claims(level)
    with engine.limits(memory):
        model = lf.GLM("poisson").fit(frame, y)
    design = sm.add_constant(pd.get_dummies(frame[40:], drop_first=True, dtype=float))
    assert error(model.predict(frame), np.r_[y[:40], sm.GLM(y[40:], design, sm.families.Poisson()).fit().mu]) < 1e-5
    assert f"'c={level}'" in model.notes_[-1]


def test_a_level_without_events_in_one_fold_is_fitted():
    frame, y = claims("z", events=1)
    found = train(rows_of(frame[["x"]], y, split=Split(cv=5), levels=frame[["c"]]), Recipe("glm", family="poisson"))
    design = sm.add_constant(pd.get_dummies(frame, dtype=float).drop(columns="c_b"))
    expected = sm.GLM(y, design, sm.families.Poisson()).fit(tol=1e-13)
    assert error(theta(found), expected.params) < 1e-6
    assert found.solution.coef[:5].min() < -10  # in the fold that holds the event out


def test_complete_separation_still_fails():
    frame, _ = claims("z")
    with pytest.warns(ConvergenceWarning, match="Perfect separation by 'x'"):
        lf.LogisticRegression(C=np.inf).fit(frame, frame.x > 0)


@pytest.mark.parametrize("robust", [False, True])
@pytest.mark.parametrize("family", [None, sm.families.Gamma(sm.families.links.Log())])
def test_rows_without_weight_are_absent(family, robust):
    random = np.random.default_rng(0)
    x, y, weight = random.normal(size=(1000, 1)), random.gamma(4, size=1000), 1.0 * (np.arange(1000) < 100)
    table = (lf.GLM("gamma", "log") if family else lf.LinearRegression()).fit(x, y, weight).summary(robust=robust)
    design, errors = sm.add_constant(x[:100]), "HC0" if robust else "nonrobust"
    outside = sm.GLM(y[:100], design, family) if family else sm.OLS(y[:100], design)
    expected = outside.fit(cov_type=errors, tol=1e-13)
    assert error(table.p_value, expected.pvalues) < 1e-6
    assert table.attrs["residual_degrees_of_freedom"] == 98
    assert table.attrs["aic"] == pytest.approx(expected.aic)


def test_aic_with_weights_that_sum_to_the_rows():
    random = np.random.default_rng(0)
    x, weight = random.normal(size=(400, 2)), np.tile([0.25, 1.75], 200)
    y = x[:, 0] + random.normal(size=400)
    expected = sm.WLS(y, sm.add_constant(x), weight).fit()
    assert lf.LinearRegression().fit(x, y, weight).summary().attrs["aic"] == pytest.approx(expected.aic)


def test_aic_of_shares_is_that_of_their_counts():
    random = np.random.default_rng(0)
    x, trials = random.normal(size=(20, 1)), random.integers(5, 40, 20)
    events = random.binomial(trials, expit(x[:, 0]))
    expected = sm.GLM(np.c_[events, trials - events], sm.add_constant(x), sm.families.Binomial()).fit()
    assert lf.GLM("binomial").fit(x, events / trials, trials).summary().attrs["aic"] == pytest.approx(expected.aic)
