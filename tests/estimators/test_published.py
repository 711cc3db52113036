"""Answers printed in textbooks and courses."""

import json

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import log_loss

import linfold as lf


@pytest.fixture(scope="module")
def expected(shared):
    return json.loads((shared / "expected.json").read_text())


def course(shared, name):
    rows = pd.read_csv(shared / "textbook" / f"{name}.csv")
    return rows.iloc[:, :-1], rows.iloc[:, -1]


def test_watermelon(shared, expected, close):
    rows, answers = pd.read_csv(shared / "textbook/watermelon_3.0.csv"), expected["watermelon_3.0_alpha"]
    X, good = rows[["密度", "含糖率"]], rows["好瓜"] == "是"
    logistic, published = lf.LogisticRegression(C=np.inf).fit(X, good), answers["logistic_unpenalised"]["published"]
    close([*logistic.coef_[0], *logistic.intercept_], [*published["w"], published["b"]], 1e-6)
    assert logistic.score(X, good) == pytest.approx(12 / 17)
    lda = lf.LinearDiscriminantAnalysis().fit(X, good)
    close(np.linalg.solve(lda.within_scatter_, lda.means_[0] - lda.means_[1]), answers["lda"]["published"]["w"], 1e-6)
    close(-lda.coef_[0] / 17, answers["lda"]["published"]["w"], 1e-6)


@pytest.mark.parametrize(("name", "source"), [("ex1data1", "recomputed"), ("ex1data2", "published")])
def test_least_squares(shared, expected, close, name, source):
    model = lf.LinearRegression().fit(*course(shared, name))
    close([model.intercept_, *model.coef_], expected[name][source]["ols_theta"], 1e-9)


def test_admissions(shared, expected):
    (X, y), published = course(shared, "ex2data1"), expected["ex2data1"]["published"]
    model = lf.LogisticRegression(penalty=None).fit(X, y)
    assert [*model.intercept_, *model.coef_[0]] == pytest.approx(published["theta"], abs=5e-4)
    assert model.predict_proba([[45, 85]])[0, 1] == pytest.approx(published["probability_at_[45,85]"], abs=0.002)
    assert 100 * model.score(X, y) == pytest.approx(published["accuracy_percent"])


def test_regularised_polynomial(shared, expected):
    (X, y), answers = course(shared, "ex2data2"), expected["ex2data2"]
    rows = lf.read(shared / "textbook/ex2data2.csv", target=y.name, degree=6)
    model = lf.LogisticRegression(C=1).fit(rows)
    cost = log_loss(y, model.predict_proba(X)) + np.sum(model.coef_**2) / (2 * len(y))
    assert cost == pytest.approx(answers["recomputed"]["cost_lambda1"], abs=1e-9)
    assert round(100 * model.score(rows), 1) == answers["published"]["accuracy_percent_lambda1"]


@pytest.mark.parametrize(
    ("name", "estimator"),
    [
        ("indicator_regression", lf.OneVsRestClassifier(lf.LinearRegression())),
        ("lda", lf.LinearDiscriminantAnalysis()),
        ("multinomial_logistic", lf.LogisticRegression(C=np.inf)),
    ],
)
def test_vowel(shared, expected, name, estimator):
    rows = pd.read_csv(shared / "real/vowel.csv")
    sets = [(own.filter(regex=r"^F\d$"), own["class"]) for _, own in rows.groupby("is_test")]
    estimator.fit(*sets[0])
    assert [round(1 - estimator.score(*own), 2) for own in sets] == expected["vowel"]["published"][name]
