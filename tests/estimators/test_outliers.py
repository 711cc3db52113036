"""Huge values in rows that they predict for certain leave the fit of the other rows as it was."""

import warnings

import numpy as np
import pytest
import statsmodels.api as sm
from scipy import sparse
from sklearn import linear_model
from sklearn.exceptions import ConvergenceWarning

import linfold as lf


def spoiled(huge, count, classes=2):
    """The first `count` rows have the value `huge`, and the class that it points to."""
    random = np.random.default_rng(0)
    x = random.normal(size=(300, 2))
    y = np.digitize(x.sum(axis=1) + random.logistic(size=300), np.linspace(-2, 2, classes + 1)[1:-1])
    x[:count, 0], y[:count] = huge, (classes - 1) * (huge > 0)
    return x, y


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("C", [1, np.inf])
@pytest.mark.parametrize(("huge", "count"), [(999_999_999, 1), (-1e12, 1), (9_999_999, 90), (999_999_999, 210)])
def test_logistic_regression(close, huge, count, C, classes):
    x, y = spoiled(huge, count, classes)
    wanted = linear_model.LogisticRegression(C=C, solver="newton-cholesky", tol=1e-12).fit(x[count:], y[count:])
    close(lf.LogisticRegression(C=C).fit(x, y).predict_proba(x[count:]), wanted.predict_proba(x[count:]), 1e-6)


@pytest.mark.parametrize("C", [1, np.inf])
def test_outliers_of_different_sizes_in_two_columns(close, C):
    x, y = spoiled(1e10, 2)
    x[2:5, 1], y[2:5] = 1e5, 1
    wanted = linear_model.LogisticRegression(C=C, solver="newton-cholesky", tol=1e-12).fit(x[5:], y[5:])
    close(lf.LogisticRegression(C=C).fit(x, y).coef_, wanted.coef_, 1e-6)


def test_each_column_of_a_code_finds_its_own_centre(close):
    x, y = spoiled(1e9, 30, classes=3)
    x[y == 0, 1] -= 1e9 * (np.arange(np.sum(y == 0)) < 5)
    for column, pair in zip(
        lf.OneVsOneClassifier(lf.LogisticRegression()).fit(x, y).estimators_, ((0, 1), (0, 2), (1, 2)), strict=True
    ):
        own = np.isin(y, pair) & (np.abs(x).max(axis=1) < 10)
        close(
            column.coef_,
            linear_model.LogisticRegression(solver="newton-cholesky", tol=1e-12).fit(x[own], y[own]).coef_,
            1e-6,
        )


def test_counts_and_their_standard_errors(close):
    x, y = spoiled(-1e9, 40, classes=4)
    table = lf.GLM("poisson").fit(x, y).summary()
    wanted = sm.GLM(y[40:], sm.add_constant(x[40:]), sm.families.Poisson()).fit(tol=1e-13)
    close(table.coef, wanted.params, 1e-6)
    close(table.std_err, wanted.bse, 1e-5)


def test_what_float64_cannot_tell_apart_is_named():
    x, y = spoiled(1e20, 40, classes=3)
    y[:20] = 1
    with pytest.warns(ConvergenceWarning, match="'x0' are lost in rounding"):
        lf.LogisticRegression().fit(x, y)
    x[:40, 1] = 1e20
    assert "'x0', 'x1' are lost in rounding" in lf.LogisticRegression().fit(x, y == 2).notes_[-1]


@pytest.mark.parametrize("model", [lf.LogisticRegression(), lf.Ridge()], ids=repr)
def test_a_fit_too_wide_for_a_hessian_fails_by_name_where_two_columns_share_a_huge_code(model):
    random = np.random.default_rng(0)
    x, words = random.normal(size=(2000, 4)), sparse.random_array((2000, 3200), density=0.003, rng=random)
    y = x @ [1.5, -1, 0.5, 0] + random.logistic(size=2000) > 0
    x[:60, :2] = 1e20
    with pytest.warns(ConvergenceWarning, match="'x0', 'x1' are lost in rounding"):
        model.fit(sparse.hstack([x, words]), y)
    x[:60, :2] = 0
    x[:, 2] = x[:, 3] = 1e7 * random.lognormal(size=2000)  # large amounts that merely repeat
    with warnings.catch_warnings(action="error"):
        assert np.ravel(model.fit(sparse.hstack([x, words]), y).coef_)[0] > 0.1
