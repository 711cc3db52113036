from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit
from sklearn import metrics as outside

from linfold.core.data.split import Split
from linfold.core.recipe import Rebalance, Recipe
from linfold.core.selection.ranking import BinnedRanking
from linfold.core.selection.scoring import score
from linfold.core.training import refit, train
from tests.core.building import UNIT_RIDGE, classification, error, regression, rows_of, theta, whole

LOGISTIC = Recipe("logistic", UNIT_RIDGE)


@given(
    st.sampled_from([0, 0.1, 0.2, 0.25, 0.33, 0.7]),
    st.sampled_from([0, 2, 5]),
    st.integers(1, 2000),
    st.integers(0, 999),
)
def test_split_is_stratified_to_a_row_and_its_census_needs_no_data(test_size, cv, count, before):
    split, labels = Split(test_size, cv, seed=before), np.ones(before + count, np.int32)
    parts = split.by_position("a.csv", labels, np.arange(before + count))
    sizes = np.bincount(parts, minlength=split.parts)
    assert abs(sizes[-1] - test_size * len(parts)) < 1.5
    assert np.ptp(sizes[:-1]) <= 1
    assert (split.by_position("a.csv", labels[:count], np.arange(count)) == parts[:count]).all()
    cell_counts = split.counts_by_position("a.csv", np.array([0, before]), np.array([0, count]))
    assert (cell_counts[:, 1] == np.bincount(parts[before:], minlength=split.parts)).all()


def test_split_follows_no_period_in_the_rows():
    tested = np.flatnonzero(Split(0.2).by_position("", np.zeros(70_000, np.int32), np.arange(70_000)))
    for period in (2, 5, 7, 10):
        assert np.bincount(tested % period) == pytest.approx(14_000 / period, rel=0.1)


def test_time_folds_train_on_the_past_only():
    assert Split(0.2, cv=3, by_time=True).validations == [((0,), 1), ((0, 1), 2), ((0, 1, 2), 3)]


@pytest.mark.parametrize("classes", [2, 4])
def test_class_metrics_match_scikit_learn(classes):
    x, y = classification(classes=classes)
    rows = rows_of(x, y, 70, classes=True, split=Split(0.3), weight=np.arange(600) % 4 * 1.0)
    predictor, block = train(rows, LOGISTIC).predictor, whole(rows)
    test = block[block.part == 1]
    (given, shares, _), truth, weight = predictor.predict(test), test.labels, {"sample_weight": test.weight}
    hot, ranked = (truth, shares[:, 1]) if classes == 2 else (np.eye(classes)[truth], shares)
    average = {"average": "binary" if classes == 2 else "macro"}
    assert score(rows, [predictor])[0][0]["test"].metrics() == pytest.approx(
        {
            "accuracy": outside.accuracy_score(truth, given, **weight),
            "balanced_accuracy": outside.balanced_accuracy_score(truth, given, **weight),
            "f1": outside.f1_score(truth, given, **average, **weight),
            "precision": outside.precision_score(truth, given, **average, **weight),
            "recall": outside.recall_score(truth, given, **average, **weight),
            "log_loss": outside.log_loss(truth, shares, **weight),
            "deviance": 2 * outside.log_loss(truth, shares, **weight),
            "brier": outside.mean_squared_error(hot, ranked, **weight),
            "roc_auc": outside.roc_auc_score(hot, ranked, **weight),
            "average_precision": outside.average_precision_score(hot, ranked, **weight),
        },
        rel=1e-10,
    )


def test_label_metrics_match_scikit_learn():
    x, y = classification(classes=4)
    truth = np.column_stack([y > 0, y % 2, y == 2])
    rows = rows_of(x, truth, 70)
    predictor = train(rows, replace(LOGISTIC, threshold="prior")).predictor
    (given, shares, _), found = predictor.predict(whole(rows)), score(rows, [predictor])[0][0]["train"].metrics()
    assert (given == (shares >= truth.mean(0))).all()
    assert found["accuracy"] == pytest.approx(outside.accuracy_score(truth, given))
    assert found["hamming_loss"] == pytest.approx(outside.hamming_loss(truth, given))
    assert found["f1"] == pytest.approx(outside.f1_score(truth, given, average="macro"))
    assert found["micro_f1"] == pytest.approx(outside.f1_score(truth, given, average="micro"))
    assert found["roc_auc"] == pytest.approx(outside.roc_auc_score(truth, shares))


def test_cross_validated_regression_metrics_pool_the_held_out_rows():
    x, y = regression()
    rows = rows_of(x, np.exp(y / 4), 70, split=Split(cv=4))
    fit, block, given = train(rows, Recipe("glm", family="gamma")), whole(rows), np.empty((len(x), 1))
    for fold, predictor in fit.validators.items():
        given[block.part == fold] = predictor.predict(block[block.part == fold]).value
    lorenz = np.cumsum(np.r_[0, block.target[given[:, 0].argsort(), 0]]) / block.target.sum()
    assert score(rows, [fit.predictor], [fit.validators])[0][0]["cv"].metrics() == pytest.approx(
        {
            "rmse": outside.root_mean_squared_error(block.target, given),
            "mae": outside.mean_absolute_error(block.target, given),
            "r2": outside.r2_score(block.target, given),
            "deviance": outside.mean_gamma_deviance(block.target, given),
            "gini": 1 - 2 * np.trapezoid(lorenz, dx=1 / len(x)),
        }
    )


@pytest.mark.parametrize("spread", [1e-6, 1, 30])
def test_binned_ranking_is_within_its_bound_at_any_spread(spread):
    random = np.random.default_rng(0)
    signal = random.normal(size=(50_000, 1))
    truth, shares = random.random(signal.shape) < expit(3 * signal), expit(spread * signal - 2)
    curve = BinnedRanking.of(shares, truth, np.ones(len(truth))).curve(0)
    tied = np.diff(curve.true, prepend=0) @ np.diff(curve.false, prepend=0) / curve.true[-1] / curve.false[-1]
    assert abs(curve.roc_auc - outside.roc_auc_score(truth, shares)) <= tied / 2 < 1e-3
    assert curve.average_precision == pytest.approx(outside.average_precision_score(truth, shares), abs=5e-3)
    assert curve.true[100] == np.sum(truth & (shares >= curve.thresholds[100]))


def test_tuned_threshold_is_best_on_validation_rows_and_decides_the_saved_model():
    rows = rows_of(*classification(2000, shares=[0.85, 0.15]), classes=True, split=Split(0.2, holdout=True))
    fit, block = train(rows, replace(LOGISTIC, threshold="f1", rebalance=Rebalance("under"))), whole(rows)
    held = block[block.part == 4]
    shares = fit.validators[4].predict(held).probabilities[:, 1]
    precision, recall, _ = outside.precision_recall_curve(held.labels, shares)
    assert outside.f1_score(held.labels, shares >= fit.threshold) == pytest.approx(
        np.max(2 * precision * recall / (precision + recall + 1e-300))
    )
    for model in (fit, refit(rows, fit)):
        prediction = model.predictor.predict(block)
        assert (prediction.value == (prediction.probabilities[:, 1] >= fit.threshold)).all()


def test_refit_uses_every_row():
    x, y = regression()
    rows = rows_of(x, y, split=Split(0.2, cv=3))
    assert error(theta(refit(rows, train(rows, Recipe()))), theta(train(rows_of(x, y), Recipe()))) < 1e-13


def test_costs_and_stated_priors():
    rows, costs = rows_of(*classification(classes=3), classes=True), ((0, 1, 1), (5, 0, 5), (1, 2, 0))
    block, priors = whole(rows), np.array([0.6, 0.3, 0.1])
    plain = train(rows, LOGISTIC).predictor.predict(block).probabilities
    assert (
        train(rows, replace(LOGISTIC, costs=costs)).predictor.predict(block).value == (plain @ costs).argmin(1)
    ).all()
    moved = plain * priors / np.bincount(block.labels)
    found = train(rows, replace(LOGISTIC, priors=tuple(priors))).predictor.predict(block).probabilities
    np.testing.assert_allclose(found, moved / moved.sum(1, keepdims=True))


def test_each_code_column_is_scored_on_its_own_classes():
    rows = rows_of(*classification(classes=3), classes=True)
    predictor, block = train(rows, replace(LOGISTIC, multiclass="ovo")).predictor, whole(rows)
    agreement = np.sign(block.dense @ predictor.coef + predictor.intercept) * predictor.code[block.labels]
    assert score(rows, [predictor])[0][0]["train"].column_accuracy == pytest.approx(
        (agreement > 0).sum(0) / (agreement != 0).sum(0)
    )
