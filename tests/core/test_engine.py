import pickle
from dataclasses import replace
from functools import partial

import dask
import numpy as np
import pytest
from distributed import get_task_stream
from threadpoolctl import ThreadpoolController, threadpool_limits

from linfold.core import engine
from linfold.core.design.encoder import Encoder
from linfold.core.engine import Meter, Partition
from linfold.core.prediction.model import Model
from linfold.core.recipe import Rebalance, Recipe
from linfold.core.summaries.derivatives import Differentiator
from linfold.core.training import train
from linfold.errors import InputError, ScratchError
from tests.core.building import UNIT_RIDGE, classification, counted, error, rows_of, theta, whole

RECIPES = {
    "linear": Recipe(),
    "poisson": Recipe("glm", family="poisson"),
    "log-linear": Recipe("log-linear"),
    "lda": Recipe("lda"),
    "softmax": Recipe("logistic", UNIT_RIDGE),
    "ecoc": Recipe("logistic", UNIT_RIDGE, multiclass="ecoc", rebalance=Rebalance("smote")),
    "anomaly": Recipe("anomaly", normal=1),
}


def rows_for(name, partition_rows=None):
    x, y = classification(300, classes=3)
    return rows_of(x, y + 1, partition_rows, classes=name not in ("linear", "poisson", "log-linear"))


@pytest.mark.parametrize("name", RECIPES)
def test_every_scheduler_gives_the_same_model(name, client):
    fits = [theta(train(rows_for(name, 100), RECIPES[name]))]
    for scheduler in ("threads", "sync"):
        with dask.config.set(scheduler=scheduler):
            fits.append(theta(train(rows_for(name, 100), RECIPES[name])))
    assert max(error(other, fits[0]) for other in fits[1:]) < 1e-12


@pytest.mark.parametrize("name", RECIPES)
def test_empty_and_one_row_partitions_give_the_same_fit(name):
    rows = rows_for(name, 1)
    empty = (Partition.of(), Partition.of(whole(rows)[:0]))
    padded = replace(
        rows, partitions=empty + rows.partitions, cell_counts=np.pad(rows.cell_counts, ((2, 0), (0, 0), (0, 0)))
    )
    assert error(theta(train(padded, RECIPES[name])), theta(train(rows_for(name), RECIPES[name]))) < 1e-10


@pytest.mark.parametrize("name", RECIPES)
def test_a_saved_model_predicts_the_same(name, tmp_path):
    rows = rows_for(name)
    predictor = train(rows, RECIPES[name]).predictor
    Model(Encoder.plain(rows.design), predictor, {"seed": 3}).save(tmp_path / "a.model")
    loaded = Model.load(tmp_path / "a.model")
    np.testing.assert_equal(loaded.predictor.predict(whole(rows)), predictor.predict(whole(rows)))
    assert loaded.about == {"seed": 3}
    assert [path.name for path in tmp_path.iterdir()] == ["a.model"]


@pytest.mark.parametrize("content", [b"", b"a,b\n1,2\n", b"PK\x03\x04 cut short"])
def test_other_files_are_not_models(content, tmp_path):
    (tmp_path / "a.model").write_bytes(content)
    with pytest.raises(InputError, match="not a linfold model"):
        Model.load(tmp_path / "a.model")


def recording(reads, index):
    reads.append(index)
    return [np.full(1000, index), np.full(1000, 0.5)]


@pytest.mark.parametrize("memory", ["1GB", "40kB", "1kB"])
def test_cache_reads_once_and_leaves_no_file(memory, tmp_path):
    reads = []
    with engine.limits(memory, str(tmp_path)), Meter().running() as meter:
        cached = engine.cache([Partition(partial(recording, reads, index)) for index in range(6)])
        assert [engine.fold(cached, np.sum, "sum") for _ in range(3)] == [18_000] * 3
    assert sorted(reads) == list(range(6))
    assert meter.passes == 3
    assert not list(tmp_path.iterdir())


def thirds(index):
    return [np.full(3, (index + 1) / 3), np.full(3, 1e8 / (index + 1))]


def test_a_cluster_bundles_partitions_and_rounds_as_threads_do(client):
    count = 16 * engine.parallelism() + 2
    partitions = [Partition(partial(thirds, index)) for index in range(count)]
    with dask.config.set(scheduler="threads"):
        wanted = [engine.fold(partitions[first:], np.sum, None) for first in (0, 1)]
    held = engine.cache(partitions)
    with get_task_stream() as stream:
        assert engine.fold(held, np.sum, None) == wanted[0]
    assert 0 < sum(task["key"][0].startswith("summarize") for task in stream.data) <= count // 4 + 1
    assert engine.fold(held[1:], np.sum, None) == wanted[1]
    assert engine.each(held, lambda items: next(iter(items))[0], None) == [(i + 1) / 3 for i in range(count)]
    spilled = pickle.loads(pickle.dumps(held[2].inputs[0].compute()))
    np.testing.assert_equal(list(held[2].read(spilled)), thirds(2))


@pytest.mark.parametrize("count", [1, 2, 3, 7, 37, 70])
def test_a_sum_rounds_alike_however_partitions_are_grouped(count, client):
    partitions = [Partition(partial(thirds, index) if index % 5 != 3 else list) for index in range(count)]
    with dask.config.set(scheduler="sync"):
        wanted = engine.fold(partitions, np.sum, None)
    assert wanted == pytest.approx(sum(np.sum(thirds(index)) for index in range(count) if index % 5 != 3), rel=1e-14)
    assert engine.fold(partitions, np.sum, None) == engine.fold(engine.cache(partitions), np.sum, None) == wanted


def test_a_worker_that_joins_late_takes_its_share_of_the_cached_rows(client):
    early, late = client.nthreads()
    with dask.annotate(workers=[early]):
        held = engine.cache([Partition(partial(thirds, index)) for index in range(32)])
        wanted = engine.fold(held, np.sum, None)
    for _ in range(3):
        with get_task_stream() as stream:
            assert engine.fold(held, np.sum, "sum") == wanted
        workers = [task["worker"] for task in stream.data if task["key"][0].startswith("summarize")]
        assert 0.3 < workers.count(late) / len(workers) < 0.7


@pytest.mark.parametrize(("classes", "multiclass"), [(2, None), (3, None), (9, "ovo")])
def test_a_cluster_fits_the_samples_on_its_workers(classes, multiclass, client, monkeypatch):
    x, y = classification(250_000, 4, classes)
    rows = rows_of(x, y, 20_000, classes=True, weight=1 + np.arange(len(y)) % 3.0)
    recipe = Recipe("logistic", UNIT_RIDGE, **({"multiclass": multiclass} if multiclass else {}))
    with dask.config.set(scheduler="threads"):
        wanted, passes = counted(rows, recipe)
    monkeypatch.setattr(Differentiator, "_add", None)  # in the driver alone
    found, cluster_passes = counted(rows, recipe)
    assert error(theta(found), theta(wanted)) < 1e-7
    assert cluster_passes == passes


def refusing(index):
    if index in (5, 6, 11, 30):
        raise InputError(f"Partition {index} is bad.")
    return thirds(index)


def test_the_first_bad_partition_is_cited_though_a_cluster_holds_them(client):
    held = engine.cache([Partition(partial(refusing, index)) for index in range(16 * engine.parallelism())])
    with pytest.raises(InputError, match="Partition 5 "):
        engine.fold(engine.cache([replace(p, in_memory=False) for p in held]), np.sum, None)


def test_unusable_scratch_is_a_clear_error(tmp_path):
    with engine.limits("1kB", str(tmp_path / "absent")), pytest.raises(ScratchError, match="absent"):
        engine.fold(engine.cache([Partition(partial(recording, [], 0))]), np.sum, "sum")


def test_blas_has_one_thread_in_every_task_and_its_own_again_after():
    def threads(_):
        return {library.num_threads for library in ThreadpoolController().select(user_api="blas").lib_controllers}

    with threadpool_limits(2, "blas"):
        for _ in range(3):
            assert engine.each([Partition.of(number) for number in range(6)], threads, None) == [{1}] * 6
            assert threads(None) == {2}
