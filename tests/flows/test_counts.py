"""A table of counts, with --weight, is the table of one row for each count."""

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression

import linfold


@pytest.fixture
def counts():
    """By rows "cat" is the rarer label, and by weight "dog" is."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"x": rng.normal(size=300), "y": rng.choice(["cat", "dog"], 300, p=[0.3, 0.7])})
    return frame.assign(x=frame.x + (frame.y == "dog"), n=rng.poisson(np.where(frame.y == "cat", 40, 2)))


def test_the_rarer_class_and_its_prior_go_by_weight(train, mlflow, counts, tmp_path):
    counts.to_csv(tmp_path / "counts.csv", index=False)
    options = {"target": "y", "weight": "n", "alpha": 0, "test_size": 0, "threshold": "prior"}
    result = train(tmp_path / "counts.csv", resample="weights", **options)
    each = counts.loc[counts.index.repeat(counts.n)]
    outside = LogisticRegression(C=np.inf, class_weight="balanced", tol=1e-10).fit(each[["x"]], each.y)
    assert result.coefficients["x"] == pytest.approx(outside.coef_[0, 0], rel=1e-5)
    assert mlflow.get_run(result.run_id).data.metrics["threshold"] == pytest.approx((each.y == "dog").mean())
    assert (linfold.load(result.model_uri).predict(counts) == outside.predict(counts[["x"]])).all()


def test_balancing_by_weight_reads_only_new_files(train, counts, tmp_path):
    options = {"target": "y", "weight": "n", "model": "lda", "resample": "weights"}
    for number in range(2):
        counts[number::2].to_csv(tmp_path / f"{number}.csv", index=False)
        result = train(tmp_path, incremental=True, **options)
    assert result.rows["read"] == 150
    assert result.coefficients == pytest.approx(train(tmp_path, **options).coefficients)


def test_an_ensemble_estimator_takes_counts(counts):
    each = counts.loc[counts.index.repeat(counts.n)]
    weighted, repeated = (linfold.EasyEnsembleClassifier(3, sampling_strategy=0.7, random_state=0) for _ in range(2))
    weighted.fit(counts[["x"]], counts.y, counts.n)
    assert weighted.coef_ == pytest.approx(repeated.fit(each[["x"]], each.y).coef_, rel=1e-5)


def test_smote_finds_the_shuttles_rare_classes(train, shared):
    data, test = shared / "real/shuttle_train.csv.gz", shared / "real/shuttle_test.csv"
    result = train(data, test=test, target="class", multiclass="ovo", resample="smote")
    assert result.metrics["test_balanced_accuracy"] >= 0.99
