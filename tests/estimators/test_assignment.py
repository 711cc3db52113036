"""Predictions and saved files follow what is assigned to fitted attributes, as in scikit-learn."""

import numpy as np
import pandas as pd
import pytest
from sklearn import discriminant_analysis, linear_model, multiclass

import linfold as lf

PAIRS = [
    (lf.Ridge(), linear_model.Ridge(), "y"),
    (lf.LinearRegression(fit_intercept=False), linear_model.LinearRegression(fit_intercept=False), "Y"),
    (lf.GLM("poisson"), linear_model.PoissonRegressor(), "counts"),
    (lf.LogisticRegression(), linear_model.LogisticRegression(), "two"),
    (lf.LogisticRegression(), linear_model.LogisticRegression(), "four"),
    (lf.LinearDiscriminantAnalysis("lsqr"), discriminant_analysis.LinearDiscriminantAnalysis("lsqr"), "four"),
]


def assert_alike(ours, theirs, X, path):
    for method in ("predict", "predict_proba", "decision_function"):
        if hasattr(theirs, method):
            assert getattr(ours, method)(X).ravel().tolist() == pytest.approx(
                getattr(theirs, method)(X).ravel().tolist()
            )
    ours.save(path)
    if hasattr(theirs, "classes_"):
        assert lf.load(path).classes_.tolist() == theirs.classes_.tolist()
    assert lf.load(path).predict(X).ravel().tolist() == pytest.approx(ours.predict(X).ravel().tolist())


@pytest.mark.parametrize("how", ["assigned", "in place", "never fitted"])
@pytest.mark.parametrize(("ours", "theirs", "target"), PAIRS)
def test_coefficients(data, tmp_path, ours, theirs, target, how):
    ours, y = type(ours)(**ours.get_params()), getattr(data, target)
    theirs.fit(data.X, y)
    theirs.coef_, theirs.intercept_ = theirs.coef_[..., ::-1] / 2, theirs.intercept_ + 0.5
    if how != "never fitted":
        ours.fit(data.X, y).predict(data.X)
    elif hasattr(theirs, "classes_"):
        ours.classes_ = theirs.classes_
    if how == "in place":
        ours.coef_[:] = theirs.coef_
        ours.intercept_ += theirs.intercept_ - ours.intercept_
    else:
        ours.coef_, ours.intercept_ = theirs.coef_, theirs.intercept_
    assert_alike(ours, theirs, data.X, tmp_path / "model")


@pytest.mark.parametrize("name", ["OneVsRestClassifier", "OneVsOneClassifier"])
def test_members_of_a_fan_out(data, tmp_path, name):
    ours, theirs = (
        getattr(home, name)(discriminant_analysis.LinearDiscriminantAnalysis()) for home in (lf, multiclass)
    )
    for model in (ours, theirs):
        model.fit(data.X, data.four).estimators_[0].intercept_ += 3
        model.estimators_[1].coef_ = -model.estimators_[1].coef_
    assert_alike(ours, theirs, data.X, tmp_path / "model")
    assert_alike(ours.fit(data.X, data.four), theirs.fit(data.X, data.four), data.X, tmp_path / "model")


def test_levels_and_scores_follow_and_a_new_fit_starts_afresh():
    rows = pd.DataFrame({"g": list("aaab"), "y": [1.0, 2, 3, 6]})
    model = lf.LinearRegression().fit(rows[["g"]], rows.y)
    model.coef_, model.intercept_ = [4, 8], 0
    assert model.predict(pd.DataFrame({"g": list("ab")})).tolist() == [4, 8]
    assert model.model_.predictor.coef[-1] == 5  # an unseen level has the mean effect
    assert model.score(lf.read(rows.assign(y=[4.0, 4, 4, 8]), "y")) == 1
    assert model.fit(rows[["g"]], rows.y).predict(rows) == pytest.approx([2, 2, 2, 6])


@pytest.mark.parametrize("coef", [np.ones(4), np.full(5, np.nan)])
def test_unusable_coefficients_are_refused(data, coef):
    model = lf.Ridge().fit(data.X, data.y)
    model.coef_ = coef
    with pytest.raises(lf.InputError, match="coef_"):
        model.predict(data.X)


def test_cut_offs_and_smearing(data):
    detector = lf.GaussianAnomalyDetector().fit(data.X)
    detector.offset_ = np.median(detector.score_samples(data.X))
    assert (detector.predict(data.X) == -1).mean() == 0.5
    model = lf.LogLinearRegression().fit(data.X, np.exp(data.y))
    model.smearing_ = 1
    assert np.log(model.predict(data.X)) == pytest.approx(lf.LinearRegression().fit(data.X, data.y).predict(data.X))
