from dataclasses import replace

import dask
import numpy as np
import pandas as pd
import pytest
from scipy.sparse import csr_array

from linfold.core import engine
from linfold.core.data.rows import Rows
from linfold.core.data.split import Split
from linfold.core.recipe import Rebalance, Recipe
from linfold.core.sampling.comparison import Distance
from linfold.core.sampling.neighbours import Chunks, with_positions
from linfold.core.sampling.rebalance import rebalance
from linfold.core.training import train
from linfold.errors import InputError
from tests.core.building import UNIT_RIDGE, block_of, classification, correlated, error, rows_of, theta, whole


def recipe(method, model="logistic", **settings):
    return Recipe(model, rebalance=Rebalance(method, **settings))


def multiplicities(rebalanced, member=0):
    block = whole(rebalanced.rows.numbered())
    return rebalanced.draws[member].multiplicity(block.cells(rebalanced.rows.design.strata), block.ordinal)


def synthetic(rows, method="smote", **settings):
    block = whole(
        rebalance(rows, recipe(method, **settings)).rows.map(
            lambda b: replace(b, records=None, part=b.cells(10**6) // 10**6)
        )
    )
    return block[block.part >= rows.split.parts]


def brute_force(x, k, codes=None, mismatch=0.0):
    distances = np.zeros((len(x), len(x)))
    for column in x.T:
        distances += (column[:, None] - column) ** 2
    for column in () if codes is None else codes.T:
        distances += mismatch * (column[:, None] != column)
    np.fill_diagonal(distances, np.inf)
    return np.argsort(distances, axis=1, kind="stable")[:, :k]


def neighbours(rows, metric, k):
    chunks = Chunks.of(with_positions(rows), np.ones(rows.counts.shape, bool)).cached()
    return np.vstack([chunks.nearest(chunk, metric, k, query_chunk=index).rows for index, chunk in enumerate(chunks)])


POINTS = {
    "gaussian": lambda: correlated(2500, 12),
    "ties": lambda: np.round(correlated(2500, 3)),
    "tight clusters far apart": lambda: correlated(2500, 4) * 1e-4 + 1e4 * (np.arange(2500) % 3)[:, None],
    "a fill value": lambda: np.where(
        (np.arange(1000) % 9 == 0)[:, None] & [True, False, False], 1e30, correlated(1000, 3)
    ),
}


@pytest.mark.parametrize("memory", [None, "8MB"])
@pytest.mark.parametrize("kind", POINTS)
def test_neighbours_equal_brute_force(kind, memory):
    x = POINTS[kind]()
    with engine.limits(memory):
        found = neighbours(rows_of(x, partition_rows=700), Distance(x.mean(0), np.ones(x.shape[1]), 1.0, ()), 5)
    assert (found == brute_force(x, 5)).all()


def test_neighbours_with_levels_equal_brute_force_on_real_rows(shared):
    data = pd.read_csv(shared / "real/freMTPL2freq.csv.gz", nrows=3000).drop(columns="IDpol")
    x = data.select_dtypes("number").to_numpy(float)
    rows = rows_of(x, levels=data.select_dtypes(exclude="number"))
    metric = Distance(x.mean(0), np.ones(x.shape[1]), 2.5, tuple(len(c.levels) + 1 for c in rows.design.categorical))
    assert (neighbours(rows, metric, 8) == brute_force(x, 8, whole(rows).codes, 2.5)).all()


@pytest.mark.parametrize(("method", "after"), [("over", [100, 29]), ("smote", [100, 29]), ("under", [97, 28])])
def test_ratio_gives_exact_counts(method, after):
    y = np.arange(128) >= 100
    rebalanced = rebalance(rows_of(correlated(128, 2), y, 9, classes=True), recipe(method, ratio=0.29))
    counts = rebalanced.rows.counts.sum(axis=0) if method == "smote" else np.bincount(y, multiplicities(rebalanced))
    assert counts.tolist() == rebalanced.after.tolist() == after


@pytest.mark.parametrize("model", ["logistic", "lda"])
@pytest.mark.parametrize("method", ["under", "over"])
def test_draws_equal_repeated_rows(method, model):
    x, y = classification(classes=3, shares=[0.7, 0.2, 0.1])
    rows, settings = rows_of(x, y, 50, classes=True), recipe(method, model, restore_priors=False)
    counts = multiplicities(rebalance(rows, settings))
    repeated = train(rows_of(x.repeat(counts, axis=0), y.repeat(counts), classes=True), Recipe(model))
    assert error(theta(train(rows, settings)), theta(repeated)) < 1e-8


@pytest.mark.parametrize("method", ["under", "over", "smote", "borderline-smote", "easy-ensemble"])
def test_partitions_memory_and_workers_change_nothing(method, client):
    x, y = classification(900, classes=3, shares=[0.6, 0.3, 0.1])
    on_cluster = theta(train(rows_of(x, y, 300, classes=True, split=Split(0.2)), recipe(method, "lda")))
    with engine.limits("700kB"), dask.config.set(scheduler="threads"):
        in_chunks = theta(train(rows_of(x, y, 41, classes=True, split=Split(0.2)), recipe(method, "lda")))
    assert error(in_chunks, on_cluster) < 1e-10


def test_ensemble_members_are_reproducible_and_distinct():
    rows = rows_of(*classification(shares=[0.9, 0.1]), classes=True)
    first, second = ([multiplicities(rebalance(rows, recipe("easy-ensemble")), m) for m in range(10)] for _ in range(2))
    assert np.array_equal(first, second)
    assert len(np.unique(first, axis=0)) == 10


def test_smote_rows_lie_between_standardised_neighbours_and_are_not_truncated():
    x, y = classification(200, 3, shares=[0.8, 0.2])
    x = np.round(x * [10, 1000, 100]).astype(np.int64)
    made, own = synthetic(rows_of(x, y, 30, classes=True)).dense, x[y == 1]
    starts, ends = own.repeat(5, axis=0), own[brute_force(own / x.std(0), 5).ravel()]
    gaps = (made[:, None] - starts) / np.where(ends == starts, np.nan, ends - starts)
    assert (
        ((np.nanmax(gaps, 2) - np.nanmin(gaps, 2) < 1e-9) & (np.nanmin(gaps, 2) >= 0) & (np.nanmax(gaps, 2) <= 1))
        .any(1)
        .all()
    )
    assert (made != np.round(made)).any(axis=1).all()


def test_smote_on_sparse_rows_equals_dense():
    x, y = classification(200, shares=[0.8, 0.2])
    x[x < 0] = 0
    dense, sparse = (
        synthetic(rows_of(x, y, classes=True)),
        synthetic(rows_of(x[:, :0], y, classes=True, sparse=csr_array(x))),
    )
    np.testing.assert_allclose(sparse.sparse.toarray(), dense.dense, atol=1e-14)


def test_smote_lowers_k_by_global_counts_and_needs_two_rows():
    x, y = correlated(60, 2), np.where(np.arange(60) % 20 == 0, "rare", "usual")
    assert "k = 2" in rebalance(rows_of(x, y, 10, classes=True), recipe("smote")).notes[0]
    with pytest.raises(InputError, match="Class 'rare' has 1 training row"):
        rebalance(rows_of(x[:20], y[:20], 10, classes=True), recipe("smote"))


def test_smote_nc_takes_levels_from_same_class_neighbours():
    y = np.repeat([0, 1, 2], [120, 40, 20])
    x = correlated(180, 2) * np.array([1, 0.01, 50])[y, None]
    made = synthetic(rows_of(x, y, classes=True, levels=pd.DataFrame({"g": 2 * y + np.arange(180) % 2})))
    assert np.bincount(made.labels).tolist() == [0, 80, 100]
    assert (made.codes[:, 0] // 2 == made.labels).all()


def test_borderline_smote_starts_from_imbalanced_learns_rows_in_danger():
    from imblearn.over_sampling import BorderlineSMOTE

    x, y = classification(400, 2, shares=[0.75, 0.25])
    outside = BorderlineSMOTE(random_state=0)
    outside.fit_resample(x, y)
    own, danger = x[y == 1], np.searchsorted(np.flatnonzero(y == 1), outside.in_danger_indices[1])
    made = synthetic(rows_of(x, y, classes=True), "borderline-smote", standardize=False).dense
    starts, ends = own[danger].repeat(5, axis=0), own[brute_force(own, 5)[danger].ravel()]
    on_line = np.abs(np.diff((made[:, None] - starts) / (ends - starts))[..., 0]) < 1e-9
    assert on_line.any(axis=1).all()
    assert on_line.reshape(len(made), -1, 5).any(axis=(0, 2)).all()


@pytest.mark.parametrize("method", ["under", "over", "smote", "borderline-smote", "easy-ensemble", "weights"])
def test_no_held_out_row_is_resampled_or_a_neighbour(method):
    split = Split(0.2, cv=3)
    block, design = block_of(*classification(shares=[0.8, 0.2]), classes=True, split=split)
    settings = Recipe("logistic", replace(UNIT_RIDGE, standardize=True), rebalance=Rebalance(method))

    def fit_with_poisoned(part):
        poisoned = np.where((block.part == part)[:, None], block.dense[::-1] * 3 + 1, block.dense)
        return train(Rows.of(replace(block, dense=poisoned), design, split, 100), settings)

    clean = fit_with_poisoned(-1)
    assert (theta(fit_with_poisoned(split.test)) == theta(clean)).all()
    changed = fit_with_poisoned(1)
    assert error(changed.validators[1].coef, clean.validators[1].coef) < 1e-8
    assert error(changed.validators[0].coef, clean.validators[0].coef) > 1e-2


def test_decisions_are_the_rebalanced_models_and_probabilities_the_original_priors():
    rows = rows_of(*classification(5000, shares=[0.9, 0.1]), classes=True)
    restored, raw = (train(rows, recipe("weights", restore_priors=r)) for r in (True, False))
    block = whole(rows)
    prediction = restored.predictor.predict(block)
    assert (prediction.value == raw.predictor.predict(block).value).all()
    assert prediction.probabilities[:, 1].mean() == pytest.approx(block.labels.mean(), rel=0.03)
    assert restored.threshold == pytest.approx(block.labels.mean())


def test_synthetic_rows_and_read_ones_share_a_starting_sample():
    x, y = classification(60_000, 3, classes=3)
    y = np.where(np.arange(len(y)) % 20, y // 2, 2)
    rows, smote = rows_of(x, y, classes=True), Rebalance("smote")
    fits = (train(rows, Recipe("logistic", UNIT_RIDGE, solver=s, rebalance=smote)) for s in ("auto", "newton"))
    assert error(*map(theta, fits)) < 1e-6


def test_neighbourhoods_in_pieces_give_the_same_rows(monkeypatch):
    rows = rows_of(*classification(shares=[0.7, 0.3]), classes=True)
    expected = synthetic(rows).dense
    monkeypatch.setattr("linfold.core.sampling.smote.BLOCK_BYTES", 4000)
    with engine.limits("700kB"):
        assert (synthetic(rows).dense == expected).all()
