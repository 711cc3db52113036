"""A loaded model: its coefficients, its predictions for single rows, and their explanations."""

import pickle
from datetime import date
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from scipy.sparse import random_array
from scipy.special import logit

import linfold
from linfold.core.block import Block
from linfold.core.prediction.explanation import Explainer
from linfold.flows.trained_model import TrainedModel
from tests.export.cases import CASES, fitted, model, new_rows, predicted, rows

pytestmark = pytest.mark.filterwarnings("ignore:Column .* has levels unseen")


@pytest.mark.parametrize("name", [*CASES, "hashed"])
def test_single_rows_get_the_answers_of_a_batch(name):
    loaded, frame = model(name), new_rows()
    frame = frame.assign(dose=frame["dose"].astype(float).round(6))
    records = pa.table(frame).to_pylist()
    assert all(loaded._single_rows.predict(record) is not None for record in records)
    pd.testing.assert_frame_equal(loaded.predict_frame(frame[5:20]), loaded.predict_frame(frame)[5:20], rtol=1e-9)
    for method in [loaded.predict, *[loaded.predict_proba] * loaded.model.predictor.has_probabilities]:
        expected = method(frame)
        for found in (
            np.concatenate([method(record) for record in records]),
            np.concatenate([method(records[:10]), method(records[10:])]),
            np.concatenate([method(frame[start : start + 15]) for start in range(0, 60, 15)]),
        ):
            assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
            if expected.dtype == float:
                np.testing.assert_allclose(found, expected, rtol=1e-9)
            else:
                assert found.tolist() == expected.tolist()


def test_cells_that_are_not_plain_are_read_as_in_a_batch():
    loaded, row = model("logistic"), {"x": 1.5, "z": None, "city": "Oslo"}
    for same in [{"x": "1.5"}, {"x": Decimal("1.5")}, {"z": "NA"}, {"z": pd.NA}, {"z": np.nan}, {"other": [1]}]:
        np.testing.assert_allclose(loaded.predict_proba(row | same), loaded.predict_proba(row), rtol=1e-12)
    columns = {name: [cell] for name, cell in row.items()}
    np.testing.assert_allclose(loaded.predict_proba(columns), loaded.predict_proba(row), rtol=1e-12)
    np.testing.assert_allclose(loaded.predict_proba(pd.Series(row)), loaded.predict_proba(row), rtol=1e-12)
    np.testing.assert_allclose(loaded.predict_proba([row | {"x": 2**70}] * 17)[:, 1], 1)
    assert loaded.predict([]).shape == (0,)
    assert pickle.loads(pickle.dumps(loaded)).predict(row) == loaded.predict_frame(row)["prediction"][0]


@pytest.mark.parametrize(
    ("bad", "words"),
    [
        ({"x": 1, "z": 2}, "'city'"),
        ({"x": "many", "z": 2, "city": "Oslo"}, "column 'x': 'many' is not a number"),
        ({"x": np.inf, "z": 2, "city": "Oslo"}, "column 'x'.*infinite"),
        ({"x": date(2026, 1, 1), "z": 2, "city": "Oslo"}, "column 'x'"),
        ([{"x": 1, "z": 2, "city": "Oslo"}, {"X": 1, "z": 2, "city": "Oslo"}], "Row 2 has no key 'x'"),
        ({"x": "\ud800", "z": 2, "city": "Oslo"}, "not valid Unicode"),
        (None, "Give a dictionary"),
        ([[1, 2, "Oslo"]], "dictionaries"),
        ({"x": [1], "z": [1, 2], "city": ["Oslo"]}, "differ in length"),
    ],
)
def test_a_bad_row_gets_a_clear_error(bad, words):
    with pytest.raises(linfold.InputError, match=words):
        model("logistic").predict(bad)


def test_a_code_for_missing_is_matched_at_the_precision_of_its_column():
    loaded = TrainedModel(fitted(linfold.LinearRegression(), "y ~ z", na_values="999999999"))
    assert loaded.predict(pd.DataFrame({"z": np.float32([999999999])})) == pytest.approx(loaded.predict({"z": None}))
    assert abs(loaded.predict({"z": 1e9})) > 1e6


def test_a_single_row_warns_of_an_unseen_level():
    with pytest.warns(UserWarning, match="'city' has levels unseen"):
        model("logistic").predict({"x": 1, "z": 2, "city": "Lima"})


@pytest.mark.parametrize(
    ("estimator", "target"),
    [(linfold.Ridge(), "y"), (linfold.LogisticRegression(), "bought"), (linfold.LogisticRegression(), "kind")],
)
def test_a_loaded_model_has_the_coefficients_of_its_estimator(estimator, target, tmp_path):
    frame = rows(200, 0)
    estimator.fit(frame[["x", "age", "brand"]], frame[target]).save(tmp_path / "m.npz")
    loaded = linfold.load(tmp_path / "m.npz")
    for name in ("terms_", "coef_", "intercept_"):
        np.testing.assert_array_equal(getattr(loaded, name), getattr(estimator, name), strict=True)
    assert loaded.summary().loc["x"].tolist() == np.atleast_2d(estimator.coef_)[:, 0].tolist()


def contributions(loaded, frame, count=40):
    explained = loaded.predict_frame(frame, explain=count)
    return explained.filter(like="reason_").to_numpy(), explained.filter(like="contribution_").to_numpy()


@pytest.mark.parametrize("name", ["degree", "expressions", "interactions", "smooths", "logistic"])
def test_contributions_add_up_to_the_distance_from_the_training_mean(name):
    def linear_predictor(frame):
        found = predicted(model(name), frame)
        return found["prediction"] if name != "logistic" else logit(found["probability_yes"])

    frame = new_rows().drop(index=[9, 10])
    _, found = contributions(model(name), frame)
    expected = linear_predictor(frame) - linear_predictor(rows(500, 0)).mean()
    np.testing.assert_allclose(np.nansum(found, axis=1), expected, atol=1e-7)
    assert not (np.diff(np.abs(found), axis=1) > 0).any()


def test_reasons_are_the_terms_furthest_from_their_means():
    training, frame = rows(500, 0), rows(30, 4)
    loaded = TrainedModel(fitted(linfold.LinearRegression(), "y ~ x + age + brand"))
    coef = dict(zip(loaded.terms_, loaded.coef_, strict=True))

    def effects(rows):
        brand = ("brand=" + rows["brand"]).map(coef)
        return pd.DataFrame({"x": rows["x"] * coef["x"], "age": rows["age"] * coef["age"], "brand": brand})

    expected, (reasons, found) = effects(frame) - effects(training).mean(), contributions(loaded, frame, 4)
    assert reasons[:, 0].tolist() == expected.abs().idxmax(axis=1).tolist()
    np.testing.assert_allclose(found[:, 1], [expected.loc[row, name] for row, name in enumerate(reasons[:, 1])])
    assert pd.isna(reasons[:, 3]).all() and np.isnan(found[:, 3]).all()


@pytest.mark.parametrize(("terms", "reason"), [("z", "z"), ("poly(z, 2)", "poly(z, 2)"), ("s(z)", "s(z)")])
def test_a_column_is_one_reason_whether_or_not_it_is_missing(terms, reason):
    loaded = TrainedModel(fitted(linfold.LinearRegression(), f"y ~ {terms}"))
    reasons, _ = contributions(loaded, pd.DataFrame({"z": [0.3, np.nan]}), 2)
    assert reasons[:, 0].tolist() == [reason] * 2 and pd.isna(reasons[:, 1]).all()


def test_many_classes_are_explained_by_the_predicted_one():
    def centred_logs(frame):
        logs = np.log(model("softmax").predict_proba(frame))
        return logs - logs.mean(axis=1, keepdims=True)

    frame = rows(30, 4)
    gaps = centred_logs(frame) - centred_logs(rows(500, 0)).mean(axis=0)
    expected = gaps[np.arange(30), centred_logs(frame).argmax(axis=1)]
    np.testing.assert_allclose(np.nansum(contributions(model("softmax"), frame)[1], axis=1), expected, atol=1e-9)
    reasons, found = contributions(model("ovo"), pd.DataFrame({"x": [-9, 9], "z": 0, "city": "Oslo"}), 1)
    assert reasons.tolist() == [["x"], ["x"]] and (found > 0).all()


def test_each_sparse_column_is_a_reason_even_where_it_is_absent():
    matrix = random_array((80, 30), density=0.3, rng=0, format="csr")
    estimator = linfold.Ridge().fit(matrix, np.random.default_rng(0).normal(size=80))
    reasons, found = Explainer(estimator.model_.predictor, 12)(Block(np.empty((80, 0)), sparse=matrix), np.zeros(80))
    expected = (matrix.toarray() - matrix.mean(axis=0)) * estimator.coef_
    assert reasons.tolist() == np.argsort(-np.abs(expected))[:, :12].tolist()
    np.testing.assert_allclose(found, np.take_along_axis(expected, reasons, axis=1))


@pytest.mark.parametrize(
    ("name", "count", "words"),
    [("anomaly", 1, "anomaly score"), ("targets", 1, "several targets"), ("ovo", 0, "from 1")],
)
def test_what_has_no_explanation_is_refused(name, count, words):
    with pytest.raises(linfold.InputError, match=words):
        model(name).predict_frame(rows(2, 0), explain=count)
