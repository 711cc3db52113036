import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from imblearn import over_sampling, under_sampling
from imblearn.pipeline import make_pipeline
from scipy import sparse
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import StandardScaler

import linfold as lf

SAMPLERS = [
    kind(random_state=0) for kind in (lf.RandomUnderSampler, lf.RandomOverSampler, lf.SMOTE, lf.BorderlineSMOTE)
]


def frame(X):
    return pd.DataFrame(X, columns=list("abcde"))


def in_order(X):
    return np.asarray(X)[np.lexsort(np.asarray(X).T)]


@pytest.mark.parametrize("name", ["RandomUnderSampler", "RandomOverSampler", "SMOTE"])
@pytest.mark.parametrize("strategy", ["auto", "all", "not minority", "not majority", "extreme", "dict", "call", 0.77])
def test_strategies_mean_what_they_do_in_imbalanced_learn(data, name, strategy):
    grow, y = "Under" not in name, data.two if strategy == 0.77 else data.four
    counts = {50: 300, 7: 200} if grow else {50: 20, 7: 10}
    special = {"extreme": "minority" if grow else "majority", "dict": counts, "call": lambda y: counts}
    ours, theirs = (
        getattr(home, name)(sampling_strategy=special.get(strategy, strategy))
        for home in (lf, over_sampling if grow else under_sampling)
    )
    (X, labels), (_, wanted) = ours.fit_resample(data.X, y), theirs.fit_resample(data.X, y)
    assert np.array_equal(labels, wanted)
    assert ours.sampling_strategy_ == dict(theirs.sampling_strategy_)
    if name != "SMOTE":
        assert np.array_equal(X, data.X[ours.sample_indices_])
        assert np.array_equal(labels, y[ours.sample_indices_])
        assert grow or len(set(ours.sample_indices_)) == len(X)


def test_a_ratio_is_not_lost_to_rounding(data):
    y = np.arange(128) < 28
    assert lf.SMOTE(sampling_strategy=0.29).fit_resample(data.X[:128], y)[1].sum() == 29


def test_smote_draws_between_neighbours_and_keeps_fractions(data):
    X = (1000 * data.X).astype(np.int32)
    new, labels = lf.SMOTE(k_neighbors=3, random_state=0).fit_resample(X, data.four)
    assert np.array_equal(new[:400], X) and (new[400:] % 1 != 0).mean() > 0.99
    for row, label in zip(new[400:], labels[400:], strict=True):
        own = X[data.four == label].astype(float)
        ends = own[NearestNeighbors(n_neighbors=3).fit(own).kneighbors(return_distance=False)]
        lengths = [np.linalg.norm(a - b, axis=-1) for a, b in ((row, own[:, None]), (row, ends), (own[:, None], ends))]
        assert (lengths[0] + lengths[1] - lengths[2]).min() < 1e-8


def test_few_minority_rows(data):
    with pytest.warns(UserWarning, match="k = 2"):
        lf.SMOTE().fit_resample(data.X, np.arange(400) < 3)
    with pytest.raises(lf.InputError, match="Class 'rare' has 1"):
        lf.SMOTE().fit_resample(data.X, np.where(np.arange(400) < 1, "rare", "usual"))


@pytest.mark.parametrize("sampler", SAMPLERS, ids=repr)
@pytest.mark.parametrize(
    "wrap",
    [
        lambda X, y: (frame(X), pd.Series(y, name="label", dtype="category")),
        lambda X, y: (frame(X), pd.DataFrame({"label": y})),
        lambda X, y: (pl.from_pandas(frame(X)), pl.Series("label", y)),
        lambda X, y: (pa.table(frame(X)), pa.array(y)),
        lambda X, y: (sparse.csc_matrix(X), y.tolist()),
    ],
)
def test_output_is_of_the_kind_given(data, close, sampler, wrap):
    given, (X, y) = wrap(data.X, data.two), sampler.fit_resample(data.X, data.two)
    found = clone(sampler).fit_resample(*given)
    assert list(map(type, found)) == list(map(type, given))
    close(found[0].toarray() if sparse.issparse(found[0]) else found[0], X)
    assert np.array_equal(np.ravel(found[1]), y)
    for attribute in ("name", "dtype"):
        assert getattr(found[1], attribute, None) == getattr(given[1], attribute, None)


@pytest.mark.parametrize("sampler", SAMPLERS, ids=repr)
@pytest.mark.parametrize("kind", ["array", "frame", "files", "cluster"])
def test_lazy_input_gives_the_same_rows_lazily(data, close, request, tmp_path, sampler, kind):
    if kind == "cluster":
        request.getfixturevalue("client")
    rows = frame(data.X).assign(y=data.four)
    rows.to_parquet(tmp_path / "rows.parquet")
    lazy = dd.from_pandas(rows, npartitions=3)
    given = {
        "frame": (lazy.drop(columns="y"), lazy["y"].astype("category")),
        "files": (lf.read(tmp_path, target="y"),),
    }.get(kind, (da.from_array(data.X, ((0, 1, 150, 249), 3)), da.from_array(data.four, 77)))
    found = clone(sampler).fit_resample(*given)
    assert all(map(dask.is_dask_collection, found))
    wanted = sampler.fit_resample(data.X, data.four)
    close(in_order(np.column_stack(dask.compute(*found))), in_order(np.column_stack(wanted)))
    model = lf.LinearDiscriminantAnalysis()
    close(clone(model).fit(*found).coef_, model.fit(*wanted).coef_)


def test_random_samplers_take_any_values(data):
    rows = pd.DataFrame({"text": data.four.astype(str), "gaps": np.where(data.y > 2, np.nan, data.y)})
    sampler = lf.RandomOverSampler()
    pd.testing.assert_frame_equal(sampler.fit_resample(rows, data.two)[0], rows.iloc[sampler.sample_indices_])


@pytest.mark.parametrize("kind", ["names", "auto", "objects", "numbers", "lazy"])
def test_smotenc_takes_levels_from_the_same_class(data, kind):
    levels = data.four * 10 + (data.X[:, 0] > 1)
    rows = pd.DataFrame({"a": data.X[:, 0], "level": levels.astype(str), "n": data.counts})
    X, chosen = {
        "names": (rows.astype({"level": "category"}), ["level"]),
        "auto": (rows, "auto"),
        "objects": (rows.to_numpy(), [False, True, False]),
        "numbers": (rows.to_numpy(float), [1]),
        "lazy": (dd.from_pandas(rows, npartitions=3).astype({"level": "category"}), ["level"]),
    }[kind]
    new, y = dask.compute(*lf.SMOTENC(chosen, random_state=0).fit_resample(X, data.four))
    if hasattr(X, "columns"):
        assert new["level"].dtype.name == X["level"].dtype.name
    numbers = np.asarray(new).astype(float)
    assert len(set(np.unique_counts(y).counts)) == 1
    assert np.isin(numbers[:, 1], levels).all() and (numbers[:, 1] // 10 == y).all()
    assert (numbers[400:, 2] % 1 != 0).any()


@pytest.mark.parametrize(
    ("sampler", "named"),
    [
        (lf.SMOTE(sampling_strategy=0.5), "two classes"),
        (lf.SMOTE(sampling_strategy={7: 3}), "only adds"),
        (lf.RandomUnderSampler(sampling_strategy={8: 3}), "class 8"),
        (lf.RandomOverSampler(shrinkage=0.2), "shrinkage"),
        (lf.BorderlineSMOTE(kind="borderline-2"), "kind"),
        (lf.SMOTENC([9]), "9"),
    ],
    ids=repr,
)
def test_wrong_parameters_are_named(data, sampler, named):
    with pytest.raises(lf.InputError, match=named):
        sampler.fit_resample(data.X, data.four)


@pytest.mark.parametrize("sampler", SAMPLERS, ids=repr)
def test_in_an_imbalanced_learn_pipeline(data, close, sampler):
    pipeline = make_pipeline(StandardScaler(), clone(sampler), lf.LinearDiscriminantAnalysis())
    grid = {f"{pipeline.steps[1][0]}__sampling_strategy": [0.9]}
    search = GridSearchCV(pipeline.set_output(transform="pandas"), grid, cv=2, error_score="raise")
    search.fit(frame(data.X), data.two)
    scaled = StandardScaler().fit_transform(data.X)
    resampled = clone(sampler).set_params(sampling_strategy=0.9).fit_resample(scaled, data.two)
    close(search.predict_proba(frame(data.X)), lf.LinearDiscriminantAnalysis().fit(*resampled).predict_proba(scaled))
