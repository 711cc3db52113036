import json

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from sklearn.linear_model import ElasticNet, LassoCV, Ridge, RidgeClassifier
from sklearn.model_selection import PredefinedSplit

from linfold.core.data.split import Split
from linfold.core.inference import coefficient_table
from linfold.core.recipe import Penalty, Recipe
from linfold.core.training import train
from linfold.errors import InputError
from tests.core.building import classification, counted, error, reference_theta, regression, rows_of, theta, whole

# The correct digits that exact arithmetic gets from the same float64 design.
NIST_LIMITS = {
    "Norris": 14.1, "Pontius": 13.5, "NoInt1": 14.7, "NoInt2": 15, "Filip": 7.6, "Longley": 14.6,
    "Wampler1": 15, "Wampler2": 13.2, "Wampler3": 15, "Wampler4": 15, "Wampler5": 15,
}  # fmt: skip


def nist(shared, name, partition_rows=None):
    certified = json.loads((shared / "nist/certified.json").read_text())[name]
    data = pd.read_csv(shared / f"nist/{name}.csv", dtype=str).map(float)
    x = data.drop(columns="y").to_numpy(float)
    x = x if x.shape[1] > 1 else x ** np.arange(1, certified["degree"] + 1)
    return train(rows_of(x, data.y, partition_rows), Recipe(intercept=certified["intercept"])), certified


@pytest.mark.parametrize("partition_rows", [None, 1, 7])
@pytest.mark.parametrize("name", NIST_LIMITS)
def test_nist_coefficients_are_within_a_digit_of_the_limit(shared, name, partition_rows):
    fit, certified = nist(shared, name, partition_rows)
    expected = np.array(certified["coef"], float)
    np.testing.assert_allclose(theta(fit)[-len(expected) :], expected, rtol=10 ** (1 - NIST_LIMITS[name]))


@pytest.mark.parametrize("name", NIST_LIMITS)
def test_nist_standard_errors(shared, name):
    fit, certified = nist(shared, name)
    found = coefficient_table(fit).table.std_err
    np.testing.assert_allclose(found, np.array(certified["std_err"], float), 1e-6 if name == "Filip" else 1e-9, 1e-13)


@pytest.mark.parametrize("partition_rows", [None, 1, 37])
def test_weighted_many_target_fit_takes_one_pass(partition_rows):
    x, y = regression()
    y, weight = np.column_stack([y, x[:, 0] - y]), np.random.default_rng(0).integers(0, 4, len(x))
    fit, passes = counted(rows_of(x, y, partition_rows, weight=weight * 1.0), Recipe())
    repeated = np.linalg.lstsq(sm.add_constant(x).repeat(weight, axis=0), y.repeat(weight, axis=0))[0]
    assert passes == 1
    assert error(theta(fit), repeated.T) < 1e-12


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("shape", [(400, 6), (20, 50)])
@pytest.mark.parametrize("l1_ratio", [0.3, 1])
def test_elastic_net_matches_scikit_learn_with_exact_zeros(l1_ratio, shape, intercept):
    x, y = regression(*shape)
    expected = ElasticNet(0.1, l1_ratio=l1_ratio, fit_intercept=intercept, tol=1e-15, max_iter=10**6).fit(x, y)
    fit = train(rows_of(x, y), Recipe(penalty=Penalty((0.1,), l1_ratio), intercept=intercept))
    assert error(theta(fit), reference_theta(expected)) < 1e-10
    assert ((theta(fit)[1:] == 0) == (expected.coef_ == 0)).all()


def test_lasso_with_duplicated_columns_reaches_the_optimum():
    x, y = regression()
    twice = theta(train(rows_of(np.hstack([x, 2 * x[:, 1:2]]), y), Recipe(penalty=Penalty((0.01,), 1))))
    x[:, 1] *= 2
    once = theta(train(rows_of(x, y), Recipe(penalty=Penalty((0.01,), 1))))
    assert twice[2] == 0
    assert error(twice[[0, 1, 7, 3, 4, 5, 6]], once) < 1e-10


def test_cross_validated_path_takes_one_pass():
    rows = rows_of(*regression(), partition_rows=64, split=Split(0.2, cv=5))
    fit, passes = counted(rows, Recipe(penalty=Penalty("auto", 1)))
    block = whole(rows)
    block = block[block.part < 5]
    expected = LassoCV(eps=1e-4, cv=PredefinedSplit(block.part), tol=1e-13, max_iter=10**5)
    expected.fit(block.dense, block.target[:, 0])
    assert passes == 1
    assert fit.alpha == pytest.approx(expected.alpha_)
    assert error(2 * fit.path.fold_losses.T, expected.mse_path_) < 1e-6
    assert error(theta(fit), reference_theta(expected)) < 1e-10


def test_standardised_ridge_reports_raw_units():
    x, y = regression()
    x *= 10.0 ** np.arange(6)
    fit = train(rows_of(x, y), Recipe(penalty=Penalty((0.5,), standardize=True)))
    np.testing.assert_allclose(theta(fit)[1:], Ridge(0.5 * len(x)).fit(x / x.std(0), y).coef_ / x.std(0), rtol=1e-10)


def test_indicator_regression_matches_ridge_classifier():
    x, y = classification(classes=4)
    fit = train(rows_of(x, y, classes=True), Recipe(penalty=Penalty((2.0,), per_weight=True)))
    assert error(theta(fit), reference_theta(RidgeClassifier(2.0).fit(x, y))) < 1e-10


def test_huge_penalty_leaves_the_mean():
    x, y = regression()
    found = theta(train(rows_of(x, y + 1000), Recipe(penalty=Penalty((1e15,)))))
    assert found == pytest.approx([y.mean() + 1000, *np.zeros(6)], abs=1e-10)


@pytest.mark.parametrize("partition_rows", [None, 1])
def test_shifting_a_column_to_4e9_changes_only_the_intercept(partition_rows):
    x, y = regression()
    x[:, 1] = np.round(1000 * x[:, 1])
    near, far = (theta(train(rows_of(x + by * np.eye(6)[1], y, partition_rows), Recipe())) for by in (0, 4e9))
    np.testing.assert_allclose(far[1:], near[1:], rtol=1e-11)


@pytest.mark.parametrize("model", ["linear", "glm"])
def test_weighted_constant_is_named_and_a_tiny_column_kept(model):
    x, y = regression(columns=2)
    weight = np.random.default_rng(0).uniform(0.1, 3, len(x))
    fit = train(rows_of(np.column_stack([np.full(len(x), 0.1), 1e-12 * x[:, 1]]), y, 33, weight=weight), Recipe(model))
    expected = sm.WLS(y, sm.add_constant(x[:, 1]), weight).fit().params
    np.testing.assert_allclose(theta(fit), [expected[0], 0, 1e12 * expected[1]], rtol=1e-9)
    assert "Constant" in fit.notes[0]
    assert "'x0'" in fit.notes[0]


@pytest.mark.parametrize("partition_rows", [None, 1, 9])
@pytest.mark.parametrize("wide", [False, True])
def test_aliased_columns_get_the_minimum_norm_solution(wide, partition_rows):
    x, y = regression(20, 30) if wide else regression(60, 4)
    x = np.column_stack([x, x[:, 0], x[:, 1] - 30 * x[:, 2]])
    fit = train(rows_of(x, y, partition_rows), Recipe())
    assert error(theta(fit)[1:], np.linalg.lstsq(x - x.mean(0), y - y.mean(), rcond=1e-12)[0]) < 1e-10
    assert fit.solution.rank == (19 if wide else 4)
    assert wide or "'x0', 'x1', 'x2', 'x4', 'x5'" in fit.notes[0]


def test_storage_type_does_not_change_the_fit_over_ten_million_rows():
    random = np.random.default_rng(0)
    x = random.integers(1000, 1100, (10_000_000, 1), dtype=np.int32)
    y = 0.5 * x[:, 0] + random.normal(size=len(x))
    fits = [theta(train(rows_of(x.astype(kind), y), Recipe())) for kind in (np.float64, np.float32, np.int16)]
    assert error(fits[1], fits[0]) < 1e-10
    assert error(fits[2], fits[0]) < 1e-10
    assert fits[0][1] == pytest.approx(0.5, abs=1e-4)


@pytest.mark.parametrize("model", ["linear", "glm"])
@pytest.mark.parametrize(("column", "value"), [("x2", np.inf), ("x2", np.nan), ("sample_weight", -1), ("y", np.inf)])
def test_bad_values_are_named_with_their_first_row(model, column, value):
    x, y = regression()
    weight = np.ones(len(x))
    {"x2": x[:, 2], "sample_weight": weight, "y": y}[column][[123, 200, 390]] = value
    with pytest.raises(InputError, match=f"'{column}'.* index 123"):
        train(rows_of(x, y, 10, weight=weight), Recipe(model))


def test_log_linear_predicts_the_mean_by_smearing():
    x, logs = regression()
    fit, expected = train(rows_of(x, np.exp(logs)), Recipe("log-linear")), sm.OLS(logs, sm.add_constant(x)).fit()
    predicted = fit.predictor.predict(whole(rows_of(x, logs))).value[:, 0]
    np.testing.assert_allclose(predicted, np.exp(expected.fittedvalues) * np.exp(expected.resid).mean(), rtol=1e-10)


def test_unseen_level_gets_the_weighted_mean_effect():
    x, y = regression()
    levels, weight = pd.DataFrame({"a": np.arange(len(x)) % 4}), np.arange(len(x)) % 4 * 1.0
    fit = train(rows_of(x, y + levels.a, levels=levels, weight=weight), Recipe())
    effects = fit.predictor.coef[6:, 0]
    assert effects[1] == 0  # the first level with weight is the reference
    assert effects[[0, 4]] == pytest.approx(np.average(effects[:4], weights=range(4)))
    assert list(fit.predictor.named_coefficients()[1])[6:] == ["a=2", "a=3"]
