"""A gap in a new row gets the mean of the training rows as they were, however the fit weighted their classes."""

import numpy as np
import pandas as pd
import pytest

import linfold as lf

BALANCED = lf.LogisticRegression(class_weight="balanced")


@pytest.mark.parametrize(
    "estimator",
    [
        BALANCED,
        lf.LogisticRegressionCV(Cs=[0.1, 1], cv=2, class_weight={0: 1, 1: 9, 2: 4}),
        lf.LinearDiscriminantAnalysis("lsqr", priors=[0.2, 0.4, 0.4]),
        lf.OneVsOneClassifier(BALANCED),
        lf.OutputCodeClassifier(BALANCED, random_state=0),
        lf.EasyEnsembleClassifier(2, random_state=0),
    ],
    ids=lambda own: type(own).__name__,
)
def test_a_gap_gets_the_true_mean(estimator):
    random = np.random.default_rng(0)
    y = random.choice(3, 500, p=[0.8, 0.1, 0.1])
    rows = pd.DataFrame({"a": random.normal(size=500) + y, "w": random.uniform(1, 3, 500), "y": y})
    model, mean = estimator.fit(lf.read(rows, "y", weight="w")), np.average(rows.a, weights=rows.w)
    gap, filled = model.predict_proba(pd.DataFrame({"a": [np.nan, mean]}))
    assert gap == pytest.approx(filled, rel=1e-9)
    if not isinstance(estimator, lf.EasyEnsembleClassifier):  # which sees only a sample of the rows
        assert estimator.fit(rows[["a"]], y, rows.w).model_.predictor.feature_mean == pytest.approx([mean])
