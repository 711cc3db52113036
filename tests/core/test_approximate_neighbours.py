import logging
from dataclasses import replace

import dask
import numpy as np
import pandas as pd
import pytest
from sklearn.neighbors import NearestNeighbors

import linfold as lf
from linfold.core import engine
from linfold.core.block import Block
from linfold.core.data.split import Split
from linfold.core.recipe import Rebalance, Recipe
from linfold.core.sampling import inverted_file, search, smote
from linfold.core.sampling.comparison import Distance
from linfold.core.sampling.neighbours import Chunks, with_positions
from linfold.core.sampling.rebalance import rebalance
from linfold.core.training import train
from tests.core.building import correlated, rows_of, theta, whole

APPROXIMATE = Rebalance("smote", neighbor_search="approximate")


@pytest.fixture(autouse=True)
def index_small_classes(monkeypatch):
    monkeypatch.setattr(search, "MOST_EXACT_PAIRS", 1000**2)


def search_of(x, k=5):
    chunks = Chunks.of(with_positions(rows := rows_of(x)), np.ones(rows.counts.shape, bool))
    metric = Distance(x.mean(axis=0), np.ones(x.shape[1]), 1.0, ())
    return search.Search.of(chunks, chunks, metric, k, APPROXIMATE, seed=0)


def assert_recall(x, k=5):
    found = search_of(x, k)
    ids = np.vstack([found.nearest(chunk).rows for chunk in found.references])
    assert found.index is not None
    assert (ids != np.arange(len(x))[:, None]).all() and np.diff(np.sort(ids)).all()
    kth = NearestNeighbors(n_neighbors=k).fit(x).kneighbors()[0][:, -1:]
    recall = np.mean(np.linalg.norm(x[ids] - x[:, None], axis=2) <= kth * (1 + 1e-9))
    assert recall >= 0.95 and found.recall == pytest.approx(recall, abs=0.015)


POINTS = {
    "gaussian": lambda random: correlated(6000, 20),
    "clusters": lambda random: (
        random.normal(size=(6000, 8)) + 4 * random.normal(size=(50, 8))[random.zipf(1.5, 6000) % 50]
    ),
    "heavy tails": lambda random: random.standard_cauchy((6000, 6)),
    "wide": lambda random: random.normal(size=(4000, 6)) @ random.normal(size=(6, 200)),
    "duplicates": lambda random: np.c_[random.normal(size=(6000, 4)) * (random.random((6000, 1)) < 0.7), np.ones(6000)],
}


@pytest.mark.parametrize("kind", POINTS)
def test_recall_is_reached_and_reported(kind):
    assert_recall(POINTS[kind](np.random.default_rng(0)))


def test_recall_beside_a_fill_value():
    x = correlated(4000, 4)
    x[::9, 0] = 1e30
    assert_recall(x)


def test_recall_with_many_neighbours_and_cells_of_several_lists(monkeypatch):
    monkeypatch.setattr(inverted_file, "MOST_LIST_VALUES", 1000)
    assert_recall(correlated(5000, 5), k=30)


def test_recall_on_real_rows(shared):
    assert_recall(pd.read_csv(shared / "real/letter.csv", nrows=8000).select_dtypes("number").to_numpy(float))


@pytest.mark.parametrize("shape", [(900, 4), (2000, 100)])
def test_search_is_exact_where_an_index_would_gain_nothing(shape):
    assert search_of(np.random.default_rng(0).normal(size=shape)).index is None


def mixed(rows=9000):
    random = np.random.default_rng(0)
    x, levels = np.round(correlated(rows, 5), 1), pd.DataFrame({"a": random.integers(20, size=rows) // 7})
    return x, x[:, 0] + random.normal(size=rows) > 0.6, levels, random.integers(3, size=rows).astype(float) + 1


@pytest.mark.parametrize("method", ["smote", "borderline-smote"])
def test_partitions_memory_and_workers_change_no_row(method, client):
    x, y, levels, weight = mixed()

    def made(partition_rows, **settings):
        rows = rows_of(x, y, partition_rows, classes=True, levels=levels, weight=weight)
        found = rebalance(rows, Recipe("lda", rebalance=replace(APPROXIMATE, method=method, **settings)))
        block = Block.stack(list(engine.stream(found.rows.partitions[len(rows.partitions) :], None)))
        return np.c_[block.dense, block.codes], found.notes

    on_cluster, notes = made(4000)
    with engine.limits("8MB"), dask.config.set(scheduler="threads"):
        in_chunks, same_notes = made(700)
    with dask.config.set(scheduler="threads"):
        exact, no_notes = made(None, neighbor_search="exact")
    assert (in_chunks == on_cluster).all() and (in_chunks != exact).any()
    assert notes == same_notes and "approximate search found 96." in notes[0] and not no_notes


def test_no_held_out_row_shapes_the_index():
    x, y, _, _ = mixed()
    rows = rows_of(x, y, classes=True, split=(split := Split(0.2, cv=2)))
    is_test = whole(rows).part == split.test
    poisoned = rows_of(np.where(is_test[:, None], x[::-1] * 3 + 1, x), y, classes=True, split=split)
    clean, changed = (train(some, Recipe("lda", rebalance=APPROXIMATE)) for some in (rows, poisoned))
    assert clean.plan.rebalanced.recalls and (theta(clean) == theta(changed)).all()


@pytest.mark.parametrize("sampler", [lf.SMOTE(), lf.SMOTENC([5])])
def test_samplers_make_nearly_the_rows_of_the_exact_search(sampler):
    x, y, levels, _ = mixed()
    x = np.c_[x + np.random.default_rng(1).random(x.shape) / 10, levels]
    exact, _ = sampler.set_params(random_state=0).fit_resample(x, y)
    assert sampler.recall_ == {True: 1.0}
    found, _ = sampler.set_params(neighbor_search="approximate").fit_resample(x, y)
    assert 0.96 <= sampler.recall_[True] < 1 and 0.8 < (found == exact)[len(x) :].all(axis=1).mean() < 1


def test_long_exact_search_is_announced_before_it_starts(monkeypatch, caplog):
    monkeypatch.setattr(smote.Search, "of", lambda *_: 1 / 0)
    monkeypatch.setattr(logging.getLogger("linfold"), "handlers", [caplog.handler])
    monkeypatch.setattr(search, "SECONDS_PER_VALUE", 1e-5)
    x, y, _, _ = mixed()
    with pytest.warns(UserWarning, match='minutes.*neighbor_search="approximate"'), pytest.raises(ZeroDivisionError):
        lf.SMOTE().fit_resample(x, y)
    with pytest.raises(ZeroDivisionError):
        rebalance(rows_of(x, y, classes=True), Recipe("lda", rebalance=Rebalance("smote")))
    assert "--neighbor-search approximate" in caplog.text


def test_long_exact_search_in_place_of_an_approximate_one_is_announced(monkeypatch):
    monkeypatch.setattr(search, "SECONDS_PER_VALUE", 1e-4)
    x, y = np.random.default_rng(0).normal(size=(3300, 100)), np.arange(3300) < 1500
    with pytest.warns(UserWarning, match="would be no quicker"):
        lf.SMOTE(neighbor_search="approximate").fit_resample(x, y)
