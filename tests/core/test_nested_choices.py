"""No validation row scores a threshold or a penalty that it helped to choose."""

from dataclasses import replace

import numpy as np
import pytest
from sklearn.linear_model import Ridge
from sklearn.metrics import roc_curve

from linfold.core.data.rows import Rows
from linfold.core.data.split import Split
from linfold.core.recipe import Penalty, Recipe
from linfold.core.selection.scoring import score
from linfold.core.training import train
from tests.core.building import block_of, classification, error, regression, rows_of

TUNED = Recipe("lda", threshold="balanced_accuracy")


@pytest.mark.parametrize("split", [Split(holdout=True), Split(cv=5), Split(cv=3, by_time=True)])
def test_a_threshold_tuned_on_noise_scores_one_half(split):
    random, found = np.random.default_rng(0), []
    for _ in range(40):
        rows = rows_of(random.normal(size=(1000, 5)), random.random(1000) < 0.05, classes=True, split=split)
        fit = train(rows, TUNED)
        found.append(score(rows, [fit.predictor], [fit.validators])[0][0]["cv"].metrics()["balanced_accuracy"])
    assert np.mean(found) == pytest.approx(0.5, abs=0.025)


def test_each_fold_has_the_best_threshold_of_the_others():
    block, design = block_of(*classification(shares=[0.8, 0.2]), classes=True, split=Split(cv=4))
    fit = train(Rows.of(block, design, Split(cv=4)), TUNED)
    held_out = np.choose(block.part, [fit.validators[k].predict(block).probabilities[:, 1] for k in range(4)])
    for fold, predictor in (*fit.validators.items(), (4, fit.predictor)):
        truth, shares = block.labels[block.part != fold], held_out[block.part != fold]
        false, true, cuts = roc_curve(truth, shares)
        assert ((shares >= predictor.rule.thresholds[0]) == (shares >= cuts[np.argmax(true - false)])).all()


def test_each_fold_has_the_best_penalty_of_the_others():
    (x, y), alphas = regression(60, 25), np.geomspace(100, 0.01, 40)
    block, design = block_of(x, y, split=Split(cv=4))
    recipe = Recipe(penalty=replace(Penalty(tuple(alphas)), per_weight=True))
    fit, folds = train(Rows.of(block, design, Split(cv=4)), recipe), [block.part == fold for fold in range(4)]
    outside = [[Ridge(alpha).fit(x[~own], y[~own]) for alpha in alphas] for own in folds]
    losses = np.array(
        [[np.mean((m.predict(x[own]) - y[own]) ** 2) for m in path] for path, own in zip(outside, folds, strict=True)]
    )
    chosen = (losses.sum(axis=0) - losses).argmin(axis=1)
    assert len(set(chosen)) > 1
    for fold, at in enumerate(chosen):
        assert error(fit.validators[fold].coef[:, 0], outside[fold][at].coef_) < 1e-9
    assert fit.alpha == alphas[losses.sum(axis=0).argmin()]
