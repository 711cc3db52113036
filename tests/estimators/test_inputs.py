"""The same rows give the same model, in whatever form, chunks and scheduler they come."""

import gc
import pickle
import tracemalloc

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from scipy import sparse
from sklearn import discriminant_analysis, linear_model, multiclass
from sklearn.base import clone, is_classifier
from sklearn.metrics import accuracy_score, r2_score

import linfold as lf
from linfold.core.engine.cache import _Store
from linfold.core.prediction.model import Model
from linfold.datasets.predictions import predict_frame

NEWTON = {"solver": "newton-cholesky", "tol": 1e-12}
LOGISTIC = linear_model.LogisticRegression(**NEWTON)
ALGORITHMS = {
    "least squares": (lf.LinearRegression(), linear_model.LinearRegression(), "y", "predict", 1e-10),
    "lasso": (lf.LassoCV(alphas=5), linear_model.LassoCV(alphas=5, tol=1e-14), "y", "predict", 1e-10),
    "poisson": (lf.GLM("poisson"), linear_model.PoissonRegressor(alpha=0, **NEWTON), "counts", "predict", 1e-6),
    "softmax": (lf.LogisticRegression(), LOGISTIC, "four", "predict_proba", 1e-5),
    "lda": (
        lf.LinearDiscriminantAnalysis(),
        discriminant_analysis.LinearDiscriminantAnalysis(),
        "two",
        "predict_proba",
        1e-10,
    ),
    "ovo": (
        lf.OneVsOneClassifier(LOGISTIC),
        multiclass.OneVsOneClassifier(LOGISTIC),
        "four",
        "decision_function",
        1e-5,
    ),
}
UNEVEN = (0, 1, 150, 0, 1, 248, 0)


def frame(X):
    return pd.DataFrame(X, columns=list("abcde"))


def unknown_chunks(X, y, folder):
    keep = da.ones(len(X), chunks=170, dtype=bool)
    return da.from_array(X, (170, 2))[keep], da.from_array(y, 170)[keep]


def memory_map(X, y, folder):
    np.save(folder / "X.npy", X)
    return np.load(folder / "X.npy", mmap_mode="r"), y


def dask_frame(X, y, folder):
    rows = dd.from_pandas(frame(X).assign(y=y), npartitions=3)
    return rows.drop(columns="y"), rows["y"]


def files(X, y, folder):
    rows = frame(X).assign(y=y)
    rows[:90].to_parquet(folder / "1.parquet")
    rows[90:].to_parquet(folder / "2.parquet")
    return lf.read(folder, target="y"), None


IN_MEMORY = {
    "fortran": lambda X, y, folder: (np.asfortranarray(X), y.tolist()),
    "memory map": memory_map,
    "sparse": lambda X, y, folder: (sparse.coo_matrix(X), y),
    "pandas": lambda X, y, folder: (frame(X), pd.Series(y)),
    "polars": lambda X, y, folder: (pl.from_pandas(frame(X)), pl.Series(y)),
    "arrow": lambda X, y, folder: (pa.table(frame(X)), pa.array(y)),
}
LAZY = {
    "empty and one-row chunks": lambda X, y, folder: (da.from_array(X, (UNEVEN, 5)), da.from_array(y, 77)),
    "unknown chunks": unknown_chunks,
    "dask frame": dask_frame,
    "files": files,
}


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize(
    ("kind", "scheduler"),
    [
        *((kind, "threads") for kind in IN_MEMORY | LAZY),
        ("empty and one-row chunks", "sync"),
        *((kind, "client") for kind in ("fortran", "empty and one-row chunks", "files")),
    ],
)
def test_every_input_gives_the_reference_model(data, close, request, tmp_path, algorithm, kind, scheduler):
    ours, theirs, target, method, tolerance = ALGORITHMS[algorithm]
    order = np.argsort(getattr(data, target), kind="stable")  # so that chunks lack classes
    X, y = data.X[order], getattr(data, target)[order]
    given = (IN_MEMORY | LAZY)[kind](X, y, tmp_path)
    with dask.config.set(scheduler=request.getfixturevalue("client") if scheduler == "client" else scheduler):
        model = clone(ours).fit(*given)
        found = getattr(model, method)(given[0])
        assert isinstance(found, da.Array if kind in LAZY else np.ndarray)
        reference, metric = clone(theirs).fit(X, y), accuracy_score if is_classifier(ours) else r2_score
        close(found, getattr(reference, method)(X), tolerance)
        assert model.score(*given) == pytest.approx(metric(y, reference.predict(X)))
    close(getattr(model, method)(X[:1]), getattr(reference, method)(X[:1]), 10 * tolerance)


def test_lazy_predictions_compute_nothing_until_asked(data):
    def explode(chunk):
        raise RuntimeError("computed")

    X = da.from_array(data.X, (100, 5)).map_blocks(explode, meta=data.X[:0])
    predictions = lf.LogisticRegression().fit(data.X, data.four).predict_proba(X)
    assert predictions.chunks == ((100,) * 4, (4,))
    with pytest.raises(RuntimeError, match="computed"):
        predictions.compute()


def test_stratified_folds_of_lazy_rows_are_scikit_learns(data, close):
    settings = {
        "Cs": [0.01, 1],
        "cv": 7,
        "scoring": "neg_log_loss",
        "l1_ratios": (0.0,),
        "use_legacy_attributes": False,
    }
    ours = lf.LogisticRegressionCV(**settings).fit(da.from_array(data.X, (UNEVEN, 5)), data.four, data.weight)
    theirs = linear_model.LogisticRegressionCV(**settings, **NEWTON).fit(data.X, data.four, data.weight)
    close(ours.scores_, theirs.scores_, 1e-6)


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.float16, np.float32, ">f8", object])
def test_any_real_type_gives_the_float64_fit(data, close, dtype):
    X = np.abs(data.X).round().astype(dtype)
    close(lf.Ridge().fit(X, data.y).coef_, linear_model.Ridge().fit(X.astype(float), data.y).coef_)


def test_arrays_are_not_copied():
    X = np.random.default_rng(0).random((40_000, 100), np.float32)
    model = lf.Ridge().fit(X[:200], X[:200, 0])
    tracemalloc.start()
    with dask.config.set(scheduler="sync"):
        model.fit(X, X[:, 0]).predict(X)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < X.nbytes / 3


@pytest.mark.parametrize("wrap", [np.asarray, frame, lambda X: da.from_array(X, (150, 5))])
@pytest.mark.parametrize(
    "labels",
    [
        np.array([10, 50, 20]),
        np.array([0, 2], np.uint8),
        np.array([-128, 127, 0], np.int8),
        np.array([-1.0, 1.0], np.float32),
        np.array([2**62 + 1, 2**62, -5]),
        np.array([2**64 - 1, 2**64 - 3], np.uint64),
        np.array([True, False]),
        np.array(["好瓜", " 1", "1", "NA"]),
        np.array(["b", "a"], object),
    ],
    ids=str,
)
def test_predictions_come_back_in_the_same_labels(data, labels, wrap):
    y = labels[np.argsort(np.argsort(data.y)) * len(labels) // 400]
    model = lf.LinearDiscriminantAnalysis().fit(wrap(data.X), y)
    found = np.asarray(model.predict(wrap(data.X)))
    index = np.unique(y, return_inverse=True)[1]
    wanted = np.unique(y)[discriminant_analysis.LinearDiscriminantAnalysis().fit(data.X, index).predict(data.X)]
    assert found.dtype == model.classes_.dtype == y.dtype
    assert np.array_equal(found, wanted)


@pytest.mark.parametrize("wrap", [np.asarray, frame, lambda X: da.from_array(X, (150, 5))])
def test_bad_rows_are_named(data, wrap):
    X, labels = data.X.copy(), data.two.astype(object)
    X[310, 3], labels[7] = np.inf, None
    with pytest.raises(lf.InputError, match=r"'(x3|d)' is inf.*index 310"):
        lf.LogisticRegression().fit(wrap(X), data.two)
    with pytest.raises(lf.InputError, match=r"'(x3|d)'"):
        np.asarray(lf.Ridge().fit(wrap(data.X), data.y).predict(wrap(np.where(np.inf == X, np.nan, X))))
    with pytest.raises(lf.InputError, match="no label"):
        lf.LogisticRegression().fit(wrap(data.X), labels)
    with pytest.raises(lf.InputError, match="NaN"):
        lf.Ridge().fit(wrap(data.X), np.where(np.arange(400) == 7, np.nan, data.y))
    with pytest.raises(lf.InputError, match="only one class"):
        lf.LogisticRegression().fit(wrap(data.X), np.ones(400))
    with pytest.raises(lf.InputError, match="399 rows"):
        lf.Ridge().fit(wrap(data.X), data.y[1:])


def test_masked_values_are_missing(data):
    with pytest.raises(lf.InputError, match="NaN"):
        lf.Ridge().fit(np.ma.masked_greater(data.X, 5), data.y)


def test_discriminant_analysis_without_spread_within_classes():
    model = lf.LinearDiscriminantAnalysis().fit([[0], [1], [1]], [0, 1, 1])
    assert model.predict([[0], [1]]).tolist() == [0, 1]
    assert "is added to the within-class covariance" in model.notes_[-1]


@pytest.fixture
def mixed(data):
    rows = frame(data.X)[["a", "b"]]
    rows.insert(0, "city", np.array(["Paris", "=1+1", "Oslo"])[np.digitize(data.X[:, 2], [-1, 1])])
    return rows.assign(size=pd.Categorical(np.where(data.X[:, 3] > 3, "L", "S")))


def test_text_and_categories_become_levels(data, close, mixed):
    model = lf.LinearRegression().fit(mixed, data.y)
    reference = smf.ols("y ~ a + b + city + size", mixed.assign(y=data.y)).fit()
    close(model.predict(mixed), reference.fittedvalues)
    assert list(model.feature_names_in_) == ["city", "a", "b", "size"]
    assert dict(zip(model.terms_, model.coef_, strict=True))["city=Oslo"] == pytest.approx(
        reference.params["city[T.Oslo]"]
    )
    assert model.summary().loc["size=S", "std_err"] == pytest.approx(reference.bse["size[T.S]"])


def test_columns_and_levels_are_matched_by_name(data, close, mixed):
    model = lf.Ridge().fit(mixed, data.y)
    wanted = model.predict(mixed)
    shuffled = mixed.iloc[:, ::-1].assign(extra=1, size=mixed["size"].cat.reorder_categories(["S", "L"]))
    close(model.predict(shuffled), wanted)
    close(model.predict(shuffled[7:8]), wanted[7:8])
    close(model.predict(mixed.to_numpy()), wanted)
    close(model.predict(mixed.assign(city="unseen")).mean(), wanted.mean())
    with pytest.raises(lf.InputError, match="no column 'b'"):
        model.predict(mixed.drop(columns="b"))


def test_a_file_is_scored_with_its_weights(data, tmp_path):
    for name, weight in (("rows", data.weight), ("weightless", 0)):
        frame(data.X).assign(y=data.two, w=weight).to_parquet(tmp_path / name)
    rows, weightless = (lf.read(tmp_path / name, target="y", weight="w") for name in ("rows", "weightless"))
    model = lf.LogisticRegression().fit(rows)
    wanted = accuracy_score(data.two, model.predict(frame(data.X)), sample_weight=data.weight)
    assert model.score(rows) == pytest.approx(wanted, rel=1e-12)
    with pytest.raises(lf.InputError, match="No row has a weight above zero"):
        model.score(weightless)


def test_offsets_reach_frames_and_files(data, close, tmp_path):
    rows, plain = frame(data.X), lf.GLM("poisson").fit(data.X, data.counts, data.weight, data.offset)
    model = lf.GLM("poisson").fit(rows, data.counts, data.weight, data.offset)
    close(model.predict(rows, data.offset), plain.predict(data.X, data.offset), 1e-6)
    close(model.predict(rows), plain.predict(data.X), 1e-6)
    rows.assign(n=data.counts, w=data.weight, years=np.exp(data.offset)).to_csv(tmp_path / "rows.csv", index=False)
    reading = lf.read(tmp_path / "rows.csv", target="n", weight="w", exposure="years")
    model = lf.GLM("poisson").fit(reading)
    close(model.predict(reading), plain.predict(data.X, data.offset), 1e-6)
    with pytest.raises(lf.InputError, match="years"):
        model.predict(rows)


@pytest.mark.parametrize("named", [False, True])
def test_a_saved_model_predicts_as_the_estimator_does(data, close, mixed, tmp_path, named):
    X = mixed if named else data.X
    model = lf.LogisticRegression().fit(X, data.two)
    model.save(tmp_path / "model")
    found = predict_frame(Model.load(tmp_path / "model"), X if named else pd.DataFrame(X).add_prefix("x"))
    assert found["prediction"].tolist() == model.predict(X).tolist()
    close(found[["probability_no", "probability_yes"]], model.predict_proba(X))


def test_a_pickle_holds_no_rows(data, close):
    X, y = np.tile(data.X, (20, 1)), np.tile(data.y, 20)
    model = lf.LinearRegression().fit(X, y)
    stored = pickle.dumps(model)
    assert len(stored) < len(X)
    reference = sm.OLS(y, sm.add_constant(X)).fit()
    close(pickle.loads(stored).summary()["std_err"], reference.bse)
    close(model.summary(robust=True)["std_err"], reference.HC0_se)
    with pytest.raises(lf.InputError, match="pickling"):
        pickle.loads(stored).summary(robust=True)
    X[:100] = 0
    with pytest.raises(lf.InputError, match="changed"):
        model.summary(robust=True)


def test_a_fitted_model_holds_no_cache(data, close, tmp_path):
    frame(data.X).assign(y=data.two).to_csv(tmp_path / "rows.csv", index=False)
    gc.collect()
    before = _Store.resident
    model = lf.LogisticRegression(C=np.inf).fit(lf.read(tmp_path / "rows.csv", target="y"))
    gc.collect()
    assert _Store.resident <= before
    close(model.summary()["std_err"], sm.Logit(data.two == "yes", sm.add_constant(data.X)).fit(disp=0).bse, 1e-5)


@pytest.mark.parametrize(
    ("name", "value"), [("degree", 0), ("missing", "dorp"), ("max_levels", 1.5), ("skip_rows", -1), ("delimiter", 3)]
)
def test_read_refuses_the_values_that_a_job_does(name, value):
    with pytest.raises(lf.InputError, match=f"{name} cannot be {value!r}"):
        lf.read(pd.DataFrame({"x": [1.0], "y": [2.0]}), "y", **{name: value})
    with pytest.raises(lf.InputError, match="cannot be"):
        lf.Job.of({"data": "rows.csv", name: value})
