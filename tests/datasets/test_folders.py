"""Predictions written as a folder, or to a URL: whole, or with the older result left as it was."""

import io

import fsspec
import numpy as np
import pandas as pd
import pyarrow.dataset as ds
import pytest

import linfold
from linfold import InputError
from linfold.datasets.io import folders
from linfold.datasets.io.writers import Destination
from linfold.datasets.predictions import predict_frame, write_predictions
from linfold.errors import LinfoldError
from tests.datasets.support import column_of, load, people

ROWS = people(200).assign(shop=["a/b c", "..", None, "é=%"] * 50, row=range(200))


@pytest.fixture(scope="module")
def model():
    return load(people()).model()


@pytest.fixture(params=["local", "s3"])
def place(request, tmp_path):
    """The URL of a folder that does not exist yet, its file system and its path there."""
    if request.param == "s3":
        return "s3://someone:s3cr/et@loans/run[1]/scores/", request.getfixturevalue("bucket"), "loans/run[1]/scores"
    return f"{tmp_path}/new/scores/", fsspec.filesystem("file"), f"{tmp_path}/new/scores"


def contents(system, path):
    system.invalidate_cache()
    return {name: system.cat_file(name) for name in system.find(path.rpartition("/")[0])}


def read_back(system, path):
    system.invalidate_cache()
    return ds.dataset(path, filesystem=system, partitioning="hive").to_table().to_pandas().set_index("row").sort_index()


def test_a_folder_replaces_the_older_one_whole(model, place, cut_into):
    cut_into(5000, rows=50)
    (out, system, path), table = place, linfold.read(ROWS).table
    write_predictions(model, table, out, ["row"], partition_by=["city"])
    assert write_predictions(model, table, out, ["row"], partition_by=["shop", "prediction"]).rows == 200
    expected = predict_frame(model, ROWS, ["row", "shop"]).set_index("row")
    pd.testing.assert_frame_equal(read_back(system, path), expected, check_like=True, check_dtype=False)
    assert [name for name in contents(system, path) if not name.endswith(".parquet")] == [f"{path}/_SUCCESS"]

    write_predictions(model, linfold.read(ROWS, where="age < 0").table, out, ["row"])
    assert read_back(system, path).shape == (0, 3)


def test_the_older_result_survives_a_failure(model, place, cut_into, monkeypatch):
    cut_into(5000, rows=50)
    out, system, path = place
    write_predictions(model, linfold.read(ROWS).table, out, ["row"])
    before = contents(system, path)
    with pytest.raises(InputError, match="row 200"):
        write_predictions(model, linfold.read(ROWS.assign(income=[*ROWS.income[:-1], np.inf])).table, out)
    # A task that is still running may leave a hidden draft, which the next run removes.
    assert {name: data for name, data in contents(system, path).items() if "-draft-" not in name} == before

    def failing(destination, source, target, move=Destination.move):
        system.invalidate_cache()
        assert not system.exists(f"{path}/_SUCCESS")
        if "part-000001" in target:
            with pytest.raises(InputError, match="being replaced"):
                linfold.read(out)
            raise OSError("the disk is full")
        move(destination, source, target)

    monkeypatch.setattr(Destination, "move", failing)
    monkeypatch.setattr("os.path.ismount", lambda _: True)
    with pytest.raises(LinfoldError, match=r"Cannot write (?!.*s3cr).*the disk is full"):
        write_predictions(model, linfold.read(ROWS).table, out)
    assert contents(system, path) == before


def test_the_next_run_clears_up_after_one_that_was_killed(model, tmp_path):
    out = f"{tmp_path}/scores/"
    write_predictions(model, linfold.read(ROWS).table, out, ["row"])
    (tmp_path / "scores").rename(tmp_path / ".scores_linfold-draft-0.older")
    (tmp_path / ".scores_linfold-draft-0").mkdir()
    with pytest.raises(InputError, match="infinite"):
        write_predictions(model, linfold.read(ROWS.assign(income=np.inf)).table, out)
    assert [path.name for path in tmp_path.iterdir()] == ["scores"] and len(pd.read_parquet(out)) == 200


def test_workers_write_a_few_rows_at_a_time_in_order(model, tmp_path, cut_into, monkeypatch, request):
    cut_into(3000)
    ROWS.to_parquet(tmp_path / "rows.parquet", row_group_size=50)
    monkeypatch.setattr(folders, "HELD_BYTES", 500)
    for name in ("threads", "cluster"):
        if name == "cluster":
            request.getfixturevalue("client")
        write_predictions(model, linfold.read(tmp_path / "rows.parquet").table, f"{tmp_path}/{name}/", ["row"])
        assert column_of(linfold.read(tmp_path / name), "row") == list(range(200))
    assert len(list(tmp_path.glob("threads/*.parquet"))) > len(list(tmp_path.glob("cluster/*.parquet"))) == 4


def test_a_file_may_be_a_url(model, bucket):
    out = "s3://someone:s3cr/et@loans/scores.csv"
    write_predictions(model, linfold.read(ROWS).table, out)
    with pytest.raises(InputError, match="infinite"):
        write_predictions(model, linfold.read(ROWS.assign(income=np.inf)).table, out)
    [content] = contents(bucket, "loans/").values()
    pd.testing.assert_frame_equal(pd.read_csv(io.BytesIO(content)), predict_frame(model, ROWS), check_dtype=False)
    with pytest.raises(InputError, match=r"Cannot write s3://\*\*\*@absent"):
        write_predictions(model, linfold.read(ROWS).table, out.replace("loans", "absent"))


@pytest.mark.parametrize(
    ("out", "keys", "message"),
    [
        ("data/", [], "holds the input"),
        ("data/day=1/rows.csv", [], "also the input"),
        ("notes/", [], "not predictions, such as mine.parquet"),
        ("notes/mine.parquet/", [], "is a file"),
        ("scores.parquet", ["city"], "needs a folder"),
        ("scores/", ["town"], "no column 'town'"),
    ],
)
def test_nothing_but_predictions_is_replaced(model, write, tmp_path, out, keys, message):
    kept = [write(ROWS.to_csv(), name) for name in ("data/day=1/rows.csv", "data/day=2/rows.csv", "notes/mine.parquet")]
    with pytest.raises(InputError, match=message):
        write_predictions(
            model, linfold.read(tmp_path / "data", where="day = 2").table, f"{tmp_path}/{out}", (), False, keys
        )
    assert sorted(path for path in tmp_path.rglob("*") if path.is_file()) == kept


def test_a_folder_of_predictions_stays_out_of_the_data(tmp_path):
    with pytest.raises(InputError, match="within the input"):
        folders.check_outside(f"{tmp_path}/loans/scores/", ["sample:iris", f"{tmp_path}/loans/"])
    for beside in ("loans-scores/", "loans/_scores/"):
        folders.check_outside(f"{tmp_path}/{beside}", [f"{tmp_path}/loans"])
