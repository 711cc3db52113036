"""Resampling takes weights as counts, and penalties standardise by the rows as they were before it."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

from linfold.core import engine
from linfold.core.data.split import Split
from linfold.core.recipe import Rebalance, Recipe
from linfold.core.sampling.rebalance import rebalance
from linfold.core.training import train
from tests.core.building import UNIT_RIDGE, classification, error, rows_of, theta, whole

METHODS = ["weights", "under", "over", "easy-ensemble", "smote", "borderline-smote"]
STANDARDISED = replace(UNIT_RIDGE, standardize=True)


@pytest.mark.parametrize("memory", [None, "700kB"])
@pytest.mark.parametrize("method", METHODS)
def test_counts_give_what_one_row_for_each_count_gives(method, memory):
    x, y = classification(400, 2, classes=3)
    random, x = np.random.default_rng(0), x.round()  # so that classes share points, as in a table of counts
    counts = random.poisson(np.array([9, 2, 0.7])[y])
    levels = pd.DataFrame({"g": random.integers(0, 3, len(y))})
    recipe = Recipe("logistic", STANDARDISED, rebalance=Rebalance(method, ratio=0.8), threshold="prior")
    with engine.limits(memory):
        weighted = train(rows_of(x, y, 70, classes=True, levels=levels, weight=counts.astype(float)), recipe)
    each = np.repeat(np.arange(len(y)), counts)
    repeated = train(rows_of(x[each], y[each], classes=True, levels=levels.iloc[each]), recipe)
    assert error(theta(weighted), theta(repeated)) < 1e-5
    assert error(weighted.predictor.rule.costs, repeated.predictor.rule.costs) < 1e-10
    assert weighted.plan.rebalanced.after.tolist() == repeated.plan.rebalanced.after.tolist()


@pytest.mark.parametrize("scale", [1e-9, 1.7, 1e13])
@pytest.mark.parametrize("method", METHODS)
def test_any_weights_end_in_balance_in_every_fold(method, scale, monkeypatch):
    monkeypatch.setattr("linfold.core.sampling.rebalance.MOST_SYNTHETIC", 5000)
    x, y = classification(4000, 2)
    weight = scale * np.random.default_rng(0).uniform(0.5, 1.5, len(y)) * np.where(y, 1, 4)
    rows = rows_of(x, y, classes=True, split=Split(0.2, cv=2), weight=weight)
    fit = train(rows, Recipe("lda", rebalance=Rebalance(method)))
    for totals in fit.solution.totals:
        assert totals.class_weight[1] == pytest.approx(totals.class_weight[0], rel=0.08)
    assert fit.threshold == pytest.approx(0.2, abs=0.015)


def test_one_row_with_a_count_is_its_own_neighbour():
    rows = rows_of([[0.0], [1], [5]], [0, 0, 1], classes=True, weight=np.array([6.0, 4, 3]))
    *_, made = rebalance(rows, Recipe("lda", rebalance=Rebalance("smote"))).rows.partitions
    assert [(block.dense.ravel().tolist(), block.weight.sum()) for block in made.read()] == [([5] * 7, 7)]


@pytest.mark.parametrize("method", ["none", "weights", "under", "smote"])
def test_the_penalty_standardises_before_classes_are_reweighted(method):
    x, y = classification(shares=[0.9, 0.1])
    x[y == 1, 0] *= 20
    class_weight = (1.0, 7.0) if method == "none" else None
    settings = Rebalance(method, restore_priors=False)
    recipe = Recipe("logistic", replace(STANDARDISED, alphas=(30.0,)), rebalance=settings, class_weight=class_weight)
    fit, scaler = train(rows_of(x, y, classes=True), recipe), StandardScaler().fit(x)
    problems = fit.plan.request.problems
    block = whole(fit.plan.rows.map(lambda b: replace(b, records=None, part=b.cells(99) // 99)).numbered())
    outside = LogisticRegression(C=1 / 30, tol=1e-12)
    outside.fit(scaler.transform(block.dense), block.labels, problems.row_weights(0, block))
    assert error(theta(fit)[1:], outside.coef_[0] / scaler.scale_) < 1e-5
