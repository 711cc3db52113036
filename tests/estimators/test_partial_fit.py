import pickle

import numpy as np
import pandas as pd
import pytest
from scipy.stats import chi2
from sklearn import discriminant_analysis, linear_model
from sklearn.base import clone

import linfold as lf

BATCHES = np.split(np.arange(400), [1, 3, 120, 121])


@pytest.mark.parametrize("name", ["LinearRegression", "Ridge", "Lasso", "ElasticNet"])
def test_batches_equal_one_fit(data, close, name):
    settings = {"alpha": 0.1, "tol": 1e-14} if name != "LinearRegression" else {}
    model, weight = getattr(lf, name)(**settings), np.where(np.isin(np.arange(400), [0, 120]), 0, data.weight)
    for rows in BATCHES:
        model = pickle.loads(pickle.dumps(model.partial_fit(data.X[rows], data.Y[rows], weight[rows])))
    reference = getattr(linear_model, name)(**settings).fit(data.X, data.Y, weight)
    close(model.coef_, reference.coef_)
    close(model.intercept_, reference.intercept_)


def test_continues_from_fit_and_fit_starts_again(data, close):
    X = (data.X * 1000).round()
    whole = lf.LinearRegression().fit(X, data.y)
    model = lf.LinearRegression().fit(X[:100] + 4e9, data.y[:100]).partial_fit(X[100:] + 4e9, data.y[100:])
    close(model.coef_, whole.coef_)
    close(model.summary()["std_err"][1:], whole.summary()["std_err"][1:], 1e-7)
    close(model.fit(X, data.y).intercept_, whole.intercept_)


@pytest.mark.parametrize("settings", [{}, {"priors": [0.1, 0.2, 0.3, 0.4]}, {"solver": "lsqr", "shrinkage": 0.2}])
def test_classes_may_arrive_late(data, close, settings):
    model, order = lf.LinearDiscriminantAnalysis(**settings), np.argsort(-data.four)
    for rows in BATCHES:
        model.partial_fit(data.X[order[rows]], data.four[order[rows]])
    reference = discriminant_analysis.LinearDiscriminantAnalysis(**settings).fit(data.X, data.four)
    close(model.coef_, reference.coef_)
    close(model.intercept_, reference.intercept_)
    assert (model.predict(data.X) == reference.predict(data.X)).all()


@pytest.mark.parametrize("estimator", [lf.LinearRegression(), lf.Ridge()], ids=repr)
def test_levels_may_arrive_late(data, close, estimator):
    rows = pd.DataFrame({"a": data.X[:, 0], "b": data.X[:, 1], "level": np.repeat(list("qbzc"), 100)})
    model = clone(estimator)
    for batch in BATCHES:
        model.partial_fit(rows.iloc[batch, :: 1 if len(batch) % 2 else -1], data.y[batch])
    whole = clone(estimator).fit(rows, data.y)
    assert list(model.terms_) == list(whole.terms_)
    close(model.coef_, whole.coef_)


def test_a_validated_penalty_stays(data, close):
    model = lf.LassoCV(alphas=10).partial_fit(data.X[:100], data.y[:100]).partial_fit(data.X[100:], data.y[100:])
    assert model.alpha_ == pytest.approx(linear_model.LassoCV(alphas=10).fit(data.X[:100], data.y[:100]).alpha_)
    close(model.coef_, linear_model.Lasso(model.alpha_, tol=1e-14).fit(data.X, data.y).coef_)


def test_what_moments_cannot_give_comes_from_normal_theory(data, close):
    detector, logs = lf.GaussianAnomalyDetector(), lf.LogLinearRegression()
    for rows in BATCHES:
        detector.partial_fit(data.X[rows])
        logs.partial_fit(data.X[rows], np.exp(data.y[rows]))
    close(detector.mahalanobis(data.X), lf.GaussianAnomalyDetector().fit(data.X).mahalanobis(data.X))
    close(detector.threshold_, chi2.isf(0.01, 5))
    fitted = linear_model.LinearRegression().fit(data.X, data.y).predict(data.X)
    close(logs.predict(data.X), np.exp(fitted + np.var(data.y - fitted) / 2))


def test_a_bad_batch_loses_nothing(data, close):
    model = lf.Ridge().partial_fit(data.X[:100], data.y[:100])
    for X, y in ((data.X[:, :4], data.y), (data.X * np.nan, data.y), (data.X, data.Y)):
        with pytest.raises(lf.InputError):
            model.partial_fit(X, y)
    close(model.partial_fit(data.X[100:], data.y[100:]).coef_, linear_model.Ridge().fit(data.X, data.y).coef_)


@pytest.mark.parametrize(
    "levels",
    [["b", "a", "c"], pd.Categorical([True, False, True]), pd.Categorical([10, 9, -1]), ["(unseen)", "b", "(other)"]],
    ids=str,
)
def test_levels_of_any_kind_beside_columns_named_like_terms(close, levels):
    random = np.random.default_rng(0)
    X = pd.DataFrame(random.normal(size=(90, 2)), columns=["g=b", "g=(unseen)"])
    X["g"] = pd.Series(levels).repeat(30).reset_index(drop=True)
    y = X["g=b"] + np.arange(90) // 30 + random.normal(size=90)
    batches, whole = lf.LinearRegression(), lf.LinearRegression().fit(X, y)
    for start, order in ((0, 1), (30, -1), (60, 1)):
        batches.partial_fit(X.iloc[start : start + 30, ::order], y[start : start + 30])
    assert batches.terms_.tolist() == whole.terms_.tolist()
    close(batches.coef_, whole.coef_)
    close(
        batches.predict(X), pd.get_dummies(X, prefix="level").pipe(lambda d: d @ np.linalg.lstsq(d.astype(float), y)[0])
    )
