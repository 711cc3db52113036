"""Each row keeps its own label, weight and offset, and each column its own coefficient."""

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

import linfold as lf

RANDOM = np.random.default_rng(0)
ROWS = pd.DataFrame(RANDOM.normal(size=(600, 3)), columns=["a", "b", "o"]).assign(k=np.arange(600))
ROWS["w"] = (ROWS.k % 4 > 0) * 1.0
ROWS["y"] = 2 * ROWS.a + 3 * ROWS.b + ROWS.o + 100 * (ROWS.w == 0)


def merged():
    right = ROWS[["k", "b"]].sample(frac=1, random_state=0).reset_index(drop=True)
    return dd.from_pandas(ROWS.drop(columns="b"), 4).merge(dd.from_pandas(right, 3), on="k")


REORDERED = {
    "merged": merged,
    "shuffled": lambda: dd.from_pandas(ROWS, 4).shuffle("k"),
    "cut again": lambda: merged().repartition(npartitions=6),
}
FORMS = {
    "frames": lambda values: values,
    "arrays": lambda values: values.to_dask_array(lengths=True),
    "frame and arrays": lambda values: values if values.ndim == 2 else values.values,
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("kind", "scheduler"), [*((kind, "threads") for kind in REORDERED), ("merged", "client")])
def test_rows_of_a_shuffled_frame_stay_together(request, form, kind, scheduler):
    with dask.config.set(
        scheduler=request.getfixturevalue("client") if scheduler == "client" else scheduler, num_workers=8
    ):
        frame = REORDERED[kind]()
        X, y, w, o, rest = map(FORMS[form], (frame[["a", "b"]], frame.y, frame.w, frame.o, frame.y - frame.o))
        assert lf.GLM().fit(X, y, w, o).coef_ == pytest.approx([2, 3])
        model = lf.LinearRegression().fit(X, rest, w)
        assert model.score(X, rest, w) == pytest.approx(1)


@pytest.mark.parametrize("sampler", [lf.RandomUnderSampler(), lf.SMOTE()], ids=repr)
def test_a_sampler_keeps_labels_with_their_rows(sampler):
    frame = merged()
    X, y = sampler.fit_resample(frame[["a", "b"]], frame.a > 1)
    assert lf.LogisticRegression(C=1e4).fit(X, y).score(X, y) > 0.99


def test_rows_that_were_shuffled_apart_are_refused():
    frame = merged()
    for y in (frame.y.compute(), dd.from_pandas(ROWS.y, 4)):
        with pytest.raises(lf.InputError, match=r"cannot be paired.*persist"):
            lf.LinearRegression().fit(frame[["a", "b"]], y)
    frame = frame.persist()
    model = lf.LinearRegression().fit(frame[["a", "b", "o"]], frame.y.compute(), frame.w)
    assert model.coef_ == pytest.approx([2, 3, 1])


@pytest.mark.parametrize("method", ["sort_values", "set_index"])
def test_rows_sorted_by_a_key_with_ties_stay_together(method):
    many = pd.concat([ROWS] * 20, ignore_index=True)
    frame = getattr(dd.from_pandas(many.assign(k=RANDOM.integers(0, 300, len(many))), 5), method)("k")
    X, y = frame[["a", "b"]], frame.y - frame.o
    model = lf.LinearRegression().fit(X, y, frame.w)
    assert model.coef_ == pytest.approx([2, 3])
    assert model.score(X, y, frame.w) == pytest.approx(1)
    for features in (X, X.values):
        with pytest.raises(lf.InputError, match="cannot be paired"):
            lf.LinearRegression().fit(features, y.values)


def test_rows_shuffled_on_different_keys_are_refused():
    frame = dd.from_pandas(ROWS, 4)
    with pytest.raises(lf.InputError, match="cannot be paired"):
        lf.LinearRegression().fit(frame.shuffle("k")[["a", "b"]], frame.shuffle("a").y)


@pytest.mark.parametrize("labels", [[2019, 2020, 2021], [0, 1, 2], [2, 0, 1]])
def test_columns_named_by_integers_are_matched_by_name(labels):
    X = ROWS[["a", "b", "o"]].set_axis(labels, axis=1)
    y = X.to_numpy() @ [1, 10, 100]
    model = lf.LinearRegression().fit(X, y)
    assert model.predict(X.iloc[:, ::-1]) == pytest.approx(y)
    assert model.predict(X.to_numpy()) == pytest.approx(y)
    assert lf.LinearRegression().fit(X.to_numpy(), y).predict(X) == pytest.approx(y)
