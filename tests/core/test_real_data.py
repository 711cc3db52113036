"""Coefficients and standard errors against statsmodels, glum and scikit-learn on public data."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from glum import GeneralizedLinearRegressor
from sklearn.linear_model import ElasticNet, LogisticRegression

from linfold.core.data.split import Split
from linfold.core.inference import coefficient_table
from linfold.core.recipe import Penalty, Rebalance, Recipe
from linfold.core.selection.scoring import score
from linfold.core.training import train
from tests.core.building import UNIT_RIDGE, counted, error, reference_theta, rows_of, theta, whole

LOGISTIC = Recipe("logistic", Penalty((1.0,), per_weight=True, standardize=True))


def split_up(data, target, **options):
    """Rows, then the same design expanded: with every level, and without the reference levels."""
    features = data.drop(columns=target)
    numbers, levels = features.select_dtypes("number").to_numpy(float), features.select_dtypes(exclude="number")
    rows = rows_of(numbers, data[target].to_numpy(), levels=levels if levels.size else None, **options)
    if not levels.size:
        return rows, numbers, numbers
    return rows, *(np.hstack([numbers, pd.get_dummies(levels, drop_first=d).to_numpy(float)]) for d in (False, True))


def assert_matches(fit, expected, tolerance, robust=False):
    table = coefficient_table(fit, robust).table
    assert error(table.coef, expected.params) < tolerance
    np.testing.assert_allclose(table.std_err, expected.bse, rtol=1e-6)
    np.testing.assert_allclose(table.p_value, expected.pvalues, atol=1e-6)
    assert error(table[["ci_low", "ci_high"]], expected.conf_int()) < 1e-6
    assert coefficient_table(fit).statistics["aic"] == pytest.approx(expected.aic, rel=1e-9)


def test_wine(shared):
    data = pd.read_csv(shared / "real/winequality-red.csv", sep=";")
    weight = 1 + np.arange(len(data)) % 3 / 2
    (rows, x, _), weighted = split_up(data, "quality"), split_up(data, "quality", weight=weight)[0]
    y, design = data.quality.to_numpy(), sm.add_constant(x)
    assert_matches(train(rows, Recipe()), sm.OLS(y, design).fit(), 1e-10)
    assert_matches(train(weighted, Recipe()), sm.WLS(y, design, weight).fit(), 1e-10)
    assert_matches(train(weighted, Recipe()), sm.WLS(y, design, weight).fit(cov_type="HC0"), 1e-10, robust=True)
    expected = ElasticNet(0.002, l1_ratio=0.8, tol=1e-15, max_iter=10**6).fit(x, y)
    assert error(theta(train(rows, Recipe(penalty=Penalty((0.002,), 0.8)))), reference_theta(expected)) < 1e-10


def test_french_motor_claims(shared):
    data = pd.read_csv(shared / "real/freMTPL2freq.csv.gz", nrows=60_000).drop(columns="IDpol")
    offset, y = np.log(data.pop("Exposure").to_numpy()), data.ClaimNb.to_numpy()
    rows, full, reduced = split_up(data, "ClaimNb", offset=offset)
    expected = sm.GLM(y, sm.add_constant(reduced), sm.families.Poisson(), offset=offset).fit(tol=1e-13)
    found = train(rows, Recipe("glm", family="poisson"))
    assert_matches(found, expected, 1e-6)
    assert coefficient_table(found).statistics["null_deviance"] == pytest.approx(expected.null_deviance)
    np.testing.assert_allclose(found.predictor.predict(whole(rows)).value[:, 0], expected.fittedvalues, rtol=1e-6)
    penalised = GeneralizedLinearRegressor(family="poisson", alpha=1e-4, l1_ratio=0.5, gradient_tol=1e-10)
    found = train(rows, Recipe("glm", Penalty((1e-4,), 0.5), family="poisson"))
    assert error(theta(found), reference_theta(penalised.fit(full, y, offset=offset))) < 1e-6


@pytest.mark.filterwarnings("ignore:Maximum Likelihood optimization failed")
def test_adult(shared):
    data = pd.read_csv(shared / "real/adult_train.csv.gz")
    y = (data.income == ">50K").to_numpy()
    rows, full, _ = split_up(data, "income", classes=True)
    found, passes = counted(rows, Recipe("logistic", UNIT_RIDGE))
    expected = LogisticRegression(solver="newton-cholesky", tol=1e-13, max_iter=200).fit(full, y)
    assert error(theta(found), reference_theta(expected)) < 1e-6
    assert passes <= 11
    found, design = train(rows, Recipe("logistic")), sm.add_constant(split_up(data, "income", classes=True)[2])
    table = coefficient_table(found).table
    is_kept = ~table.index.isin(["x2", "occupation=Sales"])  # which other terms repeat
    expected, table = sm.Logit(y, design[:, is_kept]).fit(disp=0, maxiter=22, tol=0), table[is_kept]
    known = table.std_err.notna().to_numpy()
    assert "'education=Preschool'" in found.notes[-1]
    assert known.sum() == 60
    assert error(table.coef[known], expected.params[known]) < 1e-6
    assert error(table.std_err[known], expected.bse[known]) < 1e-6
    rows, _, reduced = split_up(data.drop(columns=["education", "workclass", "native-country"]), "income", classes=True)
    assert_matches(train(rows, Recipe("logistic")), sm.Logit(y, sm.add_constant(reduced)).fit(disp=0, tol=1e-12), 1e-6)


def test_flights(shared):
    data = pd.read_csv(shared / "real/flights.csv.gz", nrows=40_000).drop(columns=["time_hour", "tailnum"]).dropna()
    y = data.arr_delay.to_numpy()
    aliased = train(split_up(data, "arr_delay")[0], Recipe())
    assert "'x0'" in aliased.notes[0]
    assert "'x4', 'x11', 'x12'" in aliased.notes[1]
    rows, full, reduced = split_up(data.drop(columns=["year", "sched_dep_time"]), "arr_delay")
    found = train(rows, Recipe())
    assert_matches(found, sm.OLS(y, sm.add_constant(reduced)).fit(method="qr"), 1e-9)
    assert aliased.solution.train_loss == pytest.approx(found.solution.train_loss, rel=1e-9)
    expected = GeneralizedLinearRegressor(family="normal", alpha=0.01, l1_ratio=0).fit(full, y)
    assert error(theta(train(rows, Recipe(penalty=Penalty((0.01,))))), reference_theta(expected)) < 1e-7


def test_shuttle_softmax_with_heavy_tails_and_tiny_classes(shared):
    data = pd.read_csv(shared / "real/shuttle_train.csv.gz")
    rows, x, _ = split_up(data, "class", classes=True)
    found, passes = counted(rows, LOGISTIC)
    expected = LogisticRegression(solver="newton-cholesky", tol=1e-13, max_iter=200).fit(x / x.std(0), data["class"])
    assert error(found.predictor.coef.T * x.std(0), expected.coef_) < 1e-6
    assert passes <= 45
    assert counted(rows, Recipe("logistic", UNIT_RIDGE))[1] <= 50  # unscaled, its outliers make most steps overshoot


@pytest.mark.parametrize(("multiclass", "accuracy"), [("ovo", 0.82), ("ecoc", 0.75)])
def test_letter(shared, multiclass, accuracy):
    rows = split_up(pd.read_csv(shared / "real/letter.csv"), "letter", classes=True, split=Split(0.2))[0]
    found = train(rows, Recipe("logistic", LOGISTIC.penalty, multiclass=multiclass))
    metrics = score(rows, [found.predictor])[0][0]["test"].metrics()
    assert metrics["accuracy"] > accuracy
    assert metrics["log_loss"] < 0.95


@pytest.mark.parametrize("method", ["under", "over", "smote", "borderline-smote", "easy-ensemble", "weights"])
@pytest.mark.parametrize(
    ("file", "separator", "target"), [("mammography.csv", ",", "class"), ("bank-full.csv.gz", ";", "y")]
)
def test_resampling_raises_recall_and_keeps_probabilities_honest(shared, file, separator, target, method):
    data = pd.read_csv(shared / "real" / file, sep=separator)
    rows = split_up(data, target, classes=True, split=Split(0.2))[0]
    plain, balanced = (
        train(rows, Recipe("logistic", LOGISTIC.penalty, rebalance=Rebalance(m))) for m in ("none", method)
    )
    before, after = (scores["test"].metrics() for scores in score(rows, [plain.predictor, balanced.predictor])[0])
    block = whole(rows)
    test = block[block.part == 1]
    assert after["recall"] > before["recall"] + 0.2
    assert balanced.predictor.predict(test).probabilities[:, 1].mean() == pytest.approx(test.labels.mean(), rel=0.2)
