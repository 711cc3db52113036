"""Every kind of source gives the same rows, wherever it is read."""

import io
import os
import pickle
import shutil
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from itertools import pairwise
from threading import Thread

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import s3fs
import zarr
from pyarrow import feather

import linfold
from linfold import InputError
from linfold.core import engine
from linfold.core.data.split import Split
from linfold.core.design.terms import MISSING_LEVEL
from linfold.datasets.io.formats import parquet
from linfold.datasets.io.synthetic import Synthetic
from linfold.datasets.io.table import frame_table, open_table
from linfold.datasets.prepare import prepare
from linfold.datasets.schema.inference import infer_schema
from linfold.datasets.schema.roles import Roles
from linfold.errors import ChangedError
from tests.datasets.support import Loaded, assert_same_rows, load, people

PEOPLE = people()


def write_stream(frame, path):
    with pa.ipc.new_stream(path, pa.Schema.from_pandas(frame)) as writer:
        writer.write_table(pa.table(frame), 9)


FILES = {
    "csv": lambda frame, path: frame.to_csv(path, index=False),
    "parquet": lambda frame, path: frame.set_axis(frame.index[::-1].tolist()).to_parquet(path, row_group_size=11),
    "feather": lambda frame, path: frame.to_feather(path, chunksize=11),
    "polars feather": lambda frame, path: pl.from_pandas(frame).write_ipc(path),
    "stream": write_stream,
    "jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True),
}
FRAMES = {
    "pandas": lambda frame: frame,
    "categories": lambda frame: frame.astype(
        {"city": pd.CategoricalDtype(["Rome", *sorted(set(frame.city))]), "y": "category"}
    ),
    "nullable": lambda frame: frame.convert_dtypes(),
    "objects": lambda frame: frame.astype(object),
    "polars": pl.from_pandas,
    "polars categories": lambda frame: pl.from_pandas(frame).cast({"city": pl.Categorical}),
    "arrow": pa.table,
    "dask": lambda frame: dd.from_pandas(frame, npartitions=4),
    "dask with gaps": lambda frame: dd.concat([dd.from_pandas(part, 1) for part in (frame[:1], frame[:0], frame[1:])]),
}


@pytest.mark.parametrize("kind", FILES)
def test_files(tmp_path, cut_into, kind):
    cut_into(400)
    FILES[kind](PEOPLE, tmp_path / "data")
    loaded = load(tmp_path / "data", split=Split(0.25))
    assert_same_rows(loaded, PEOPLE)
    assert loaded.block.records.tolist() == list(range(60))
    assert pickle.loads(pickle.dumps(loaded.dataset.rows)).fold(len, "count") == 60


def test_row_groups_of_any_sizes(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "batch_rows", lambda columns: 4)
    table = pa.table(PEOPLE)
    with pq.ParquetWriter(tmp_path / "data", table.schema) as writer:
        for start, end in pairwise([0, 0, 1, 3, 3, 14, 14, 43, 45, 60, 60]):
            writer.write_table(table[start:end])
    loaded = load(tmp_path / "data")
    assert_same_rows(loaded, PEOPLE)
    assert max(map(len, loaded.blocks)) < 12


@pytest.mark.parametrize("kind", FRAMES)
def test_frames(cut_into, kind):
    cut_into(400)
    loaded = load(FRAMES[kind](PEOPLE))
    assert_same_rows(loaded, PEOPLE)
    assert loaded.dataset.rows.design.categorical[0].levels == ("Besançon", "New York", "Paris")


@pytest.mark.parametrize("wrap", [lambda frame: frame, partial(dd.from_pandas, npartitions=3)], ids=["pandas", "dask"])
@pytest.mark.parametrize(
    "levels",
    [
        ["b", "a"],
        [3, 1],
        [2.5, 1.0],
        [True, False],
        pd.interval_range(0, 2),
        pd.period_range("2026-01", "2026-02", freq="M"),
    ],
    ids=["text", "integers", "floats", "booleans", "bins", "months"],
)
@pytest.mark.parametrize("ordered", [False, True])
def test_categories_of_any_type_are_their_text(wrap, levels, ordered):
    codes = np.arange(60) % 3 - 1
    frame = pd.DataFrame({"kind": pd.Categorical.from_codes(codes, levels, ordered), "y": np.arange(60.0)})
    spelled = [str(level).lower().removesuffix(".0") for level in levels]
    assert load(wrap(frame)).frame.kind.tolist() == np.array([*spelled, MISSING_LEVEL])[codes].tolist()


@pytest.mark.parametrize("other", ["float32", "float16", "int8", "int32", "uint32", "int64", "bool"])
def test_narrow_types_side_by_side_lose_no_digit(tmp_path, other):
    numbers = np.random.default_rng(0).random(60)
    largest = np.iinfo(other).max >> 10 * (other == "int64") if "int" in other else 2
    frame = pd.DataFrame({"a": numbers.astype(np.float32), "b": (numbers * largest).astype(other), "y": numbers})
    frame.to_parquet(tmp_path / "data.parquet")
    assert_same_rows(load(tmp_path / "data.parquet"), frame.astype(float))


@pytest.mark.parametrize("frame", ["pandas", "polars", "dask"])
@pytest.mark.parametrize("labels", [np.asarray, pd.Series, lambda y: dd.from_pandas(y, npartitions=7)])
def test_labels_beside_a_frame_match_by_position(frame, labels):
    if frame != "dask" and isinstance(labels(PEOPLE.y), dd.Series):
        labels = pl.Series
    features = FRAMES[frame](PEOPLE.drop(columns="y"))
    weights = da.arange(60, chunks=25) if frame == "dask" else np.arange(60)
    table = frame_table(features, {"y": labels(PEOPLE.y), "w": weights})
    dataset = prepare(infer_schema(table, Roles(["y"], weight="w")), Split(), as_classes=True)
    loaded = Loaded(dataset, list(engine.stream(dataset.rows.partitions, None)), [])
    assert_same_rows(loaded, PEOPLE)
    assert loaded.block.weight.tolist() == list(range(60))
    with pytest.raises(InputError, match="y has 59 rows and X has 60"):
        frame_table(features, {"y": labels(PEOPLE.y[1:])})


@pytest.mark.parametrize("layout", ["C", "F", ">f4", "int16", "zarr"])
def test_arrays_with_a_target_file(tmp_path, cut_into, layout):
    cut_into(500)
    x = np.arange(180.0).reshape(60, 3)
    if layout == "zarr":
        zarr.create_array(tmp_path / "x.npy", data=x, chunks=(8, 2))
    else:
        np.save(tmp_path / "x.npy", np.asarray(x, order=layout) if layout in "CF" else x.astype(layout))
    np.save(tmp_path / "y.npy", PEOPLE.y.to_numpy(str))
    expected = pd.DataFrame(x, columns=["x0", "x1", "x2"]).assign(y=PEOPLE.y)
    assert_same_rows(load(tmp_path, None, target_file=tmp_path / "y.npy"), expected)
    chosen = load(tmp_path / "x.npy", target_file=tmp_path / "y.npy", drop="x1")
    assert_same_rows(chosen, expected.drop(columns="x1"))


def test_arrays_that_cannot_be_used(tmp_path):
    x, y = tmp_path / "x.npy", tmp_path / "y.npy"
    np.save(x, np.ones((5, 2)))
    np.save(y, np.ones(4))
    with pytest.raises(InputError, match="target_file="):
        load(x)
    with pytest.raises(InputError, match="4 labels for 5 rows"):
        load(x, target_file=y)
    np.save(y, np.array([{}] * 5))
    with pytest.raises(InputError, match="array of object"):
        load(x, target_file=y)
    x.write_bytes(x.read_bytes()[:-8])
    with pytest.raises(InputError, match=r"x\.npy is cut short"):
        load(x)


def test_files_are_matched_by_name_and_merged_by_value(tmp_path):
    pq.write_table(pa.table({"a": [1, 2], "b": pa.nulls(2), "c": pa.nulls(2), "y": [1, 2]}), tmp_path / "1.parquet")
    pq.write_table(pa.table({"y": [3.5], "c": ["u"], "b": [4.0], "a": [2.5]}), tmp_path / "2.parquet")
    (tmp_path / "3.csv").write_text("b,y,a,c\n6,4,7,u\n")
    expected = {"a": [1, 2, 2.5, 7], "b": [5, 5, 4, 6], "b=(missing)": [1, 1, 0, 0], "y": [1, 2, 3.5, 4]}
    expected = pd.DataFrame(expected).assign(c=["(missing)", "(missing)", "u", "u"])
    assert_same_rows(load(tmp_path), expected)
    assert load(tmp_path / "*.parquet").frame.b.tolist() == [4, 4, 4]
    (tmp_path / "4.csv").write_text("a,c,y\n1,u,2\n")
    with pytest.raises(InputError, match=r"4\.csv has no column 'b'"):
        load(tmp_path)


def test_hive_keys_are_columns_and_markers_are_ignored(tmp_path, write):
    PEOPLE.assign(day="2026-01-01").to_parquet(tmp_path, partition_cols=["day", "city"])
    for name in ("_SUCCESS", ".hidden", "_temporary/0/part.csv", "day=2026-01-01/.part.crc", "empty.csv"):
        write("" if "empty" in name else "junk", name)
    by_city = PEOPLE.sort_values("city", kind="stable", ignore_index=True)
    for data in (tmp_path, tmp_path / "*/*/*.parquet", sorted(tmp_path.glob("*/*/*.parquet"), reverse=True)):
        loaded = load(data)
        assert_same_rows(loaded, by_city)
        assert "/day=2026-01-01/city=New%20York/" in loaded.blocks[1].source
    assert set(load(tmp_path, categorical="day").frame.day) == {"2026-01-01"}


def test_adding_a_file_or_moving_the_folder_moves_no_row(tmp_path):
    (tmp_path / "old").mkdir()
    PEOPLE.to_csv(tmp_path / "old/b.csv", index=False)
    before, fingerprint = load(tmp_path / "old", split=Split(0.3)), open_table(tmp_path / "old").fingerprint
    folder = shutil.move(tmp_path / "old", tmp_path / "new")
    assert open_table(folder).fingerprint == fingerprint
    people(seed=1).assign(y="maybe").to_csv(folder / "a.csv", index=False)
    assert load(folder, split=Split(0.3)).block.part[60:].tolist() == before.block.part.tolist()
    assert open_table(folder).fingerprint != fingerprint


def test_labels_follow_arrays_in_the_order_given(tmp_path):
    for name, values in {"b": [1.0, 2.0], "a": [3.0], "y": [10.0, 20.0, 30.0]}.items():
        np.save(tmp_path / f"{name}.npy", values)
    frame = load([tmp_path / "b.npy", tmp_path / "a.npy"], target_file=tmp_path / "y.npy").frame
    assert dict(frame.values) == {1: 10, 2: 20, 3: 30}


@pytest.mark.parametrize("kind", ["csv", "parquet"])
@pytest.mark.parametrize(("change", "message"), [(os.remove, "is gone"), (partial(os.truncate, length=900), "changed")])
def test_a_file_may_not_change_once_it_is_listed(tmp_path, kind, change, message):
    FILES[kind](PEOPLE, tmp_path / kind)
    table = open_table(tmp_path / kind)
    change(tmp_path / kind)
    with pytest.raises(ChangedError, match=f"{kind} {message}"):
        list(table.scan(["age"])[0].read_here())


def test_a_text_file_that_grows_while_it_is_parsed(write):
    path = write(PEOPLE.to_csv(index=False))
    batches = iter(open_table(path).scan(["age"])[0].read_here())
    next(batches)
    write(pd.concat([PEOPLE, PEOPLE]).to_csv(index=False))
    with pytest.raises(ChangedError, match="changed during the run"):
        list(batches)


def test_a_damaged_zarr_chunk_is_named(tmp_path):
    zarr.create_array(tmp_path / "x.zarr", data=np.arange(60.0), chunks=(20,))
    np.save(tmp_path / "y.npy", np.arange(60.0))
    os.truncate(tmp_path / "x.zarr/c/1", 10)
    with pytest.raises(InputError, match=r"x\.zarr is cut short or damaged"):
        load(tmp_path / "x.zarr", target_file=tmp_path / "y.npy")


@pytest.mark.parametrize("is_file", [True, False])
def test_a_damaged_level_code_is_named(tmp_path, is_file):
    levels = pa.DictionaryArray.from_arrays([0, 1, 1 << 20], ["a", "b"], safe=False)
    feather.write_feather(table := pa.table({"kind": levels, "y": [1.0, 2, 3]}), tmp_path / "data.feather")
    with pytest.raises(InputError, match=r"column 'kind'.*cannot be used"):
        load(tmp_path / "data.feather" if is_file else table)


@pytest.mark.parametrize("unit", ["s", "ns"])
def test_times_are_the_same_levels_as_categories_or_not(unit):
    times = pd.to_datetime(["2026-01-01", "2026-02-01"] * 3).as_unit(unit).tz_localize("UTC")
    frame = pd.DataFrame({"month": times, "y": np.arange(6.0)})
    assert_same_rows(load(frame.astype({"month": "category"})), load(frame, categorical=["month"]).frame)


def test_missing_truncated_and_changing_files(tmp_path):
    path = tmp_path / "data.parquet"
    for absent in (path, tmp_path, tmp_path / "*.csv"):
        with pytest.raises(InputError, match="Check the path"):
            load(absent)
    PEOPLE.to_parquet(path)
    rows = load(path).dataset.rows
    os.utime(path, (1, 1))
    with pytest.raises(InputError, match=r"data\.parquet changed during the run"):
        rows.fold(len, "count")
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(InputError, match=r"data\.parquet is cut short"):
        load(path)


def test_workers_read_their_own_partitions(tmp_path, cut_into, client):
    cut_into(400)
    for kind in ("csv", "parquet"):
        FILES[kind](PEOPLE, tmp_path / kind)
    for data in (tmp_path / "csv", tmp_path / "parquet", PEOPLE, FRAMES["dask"](PEOPLE)):
        assert_same_rows(load(data, split=Split(0.2), min_level_count=2), PEOPLE)


def test_a_web_server_without_ranges(write, tmp_path, cut_into):
    cut_into(400)
    write(PEOPLE.to_csv(index=False))
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            loaded = load(f"http://127.0.0.1:{server.server_port}/data.csv?token=abc")
        finally:
            server.shutdown()
    assert_same_rows(loaded, PEOPLE)
    assert loaded.block.source.endswith("/data.csv?***")


def test_s3_with_credentials_that_never_show(bucket, cut_into):
    cut_into(1000)
    bucket.pipe("loans/all/a.parquet", PEOPLE[:20].to_parquet())
    bucket.pipe("loans/all/b.csv", PEOPLE[20:].to_csv(index=False).encode())
    bucket.pipe("loans/all/_SUCCESS", b"")
    url = "s3://someone:s3cr/et@loans/all"
    assert_same_rows(load(url), PEOPLE)
    np.save(saved := io.BytesIO(), PEOPLE.age)
    bucket.pipe("loans/y.npy", saved.getvalue())
    zarr.create_array("s3://loans/x.zarr", data=PEOPLE.income.values, storage_options=bucket.storage_options)
    arrays = load(url.replace("all", "x.zarr"), target_file=url.replace("all", "y.npy"))
    assert_same_rows(arrays, pd.DataFrame({"x0": PEOPLE.income, "y": PEOPLE.age}))
    parquet = load(f"{url}/*.parquet")
    assert [block.source for block in parquet.blocks[:1]] == ["s3://***@loans/all/a.parquet"]

    bucket.pipe("loans/all/a.parquet", PEOPLE[:21].to_parquet())
    shown = [repr(open_table(url).files)]
    for attempt, message in (
        (lambda: parquet.dataset.rows.fold(len, "count"), r"s3://\*\*\*@loans/all/a\.parquet changed"),
        (lambda: load(f"{url}/none.csv"), "no file"),
        (lambda: load(url, target="absent"), "has no"),
    ):
        with pytest.raises(InputError, match=message) as error:
            attempt()
        shown.append(str(error.value))
    assert "s3cr" not in " ".join(shown)


def test_the_sample_is_scikit_learns():
    from sklearn.datasets import load_digits

    block, digits = load("sample:digits", None, classes=True).block, load_digits()
    assert np.array_equal(block.dense, digits.data)
    assert np.array_equal(block.labels, digits.target)
    with pytest.raises(InputError, match="sample:iris"):
        load("sample:nothing")


@pytest.mark.parametrize(
    ("name", "settings"),
    [("a.csv", {}), ("a.csv.gz", {"files": 3}), ("a.parquet", {"row_group_rows": 40}), ("a.npy", {})],
)
def test_synthetic_rows_are_the_same_in_every_format(tmp_path, cut_into, name, settings):
    cut_into(10**6, rows=32)
    path = linfold.write_synthetic(tmp_path / name, 100, 3, **settings)
    block = load(path, target_file=tmp_path / "a.y.npy" if name == "a.npy" else None).block
    x, y = map(np.concatenate, zip(*Synthetic(3).blocks(0, 100), strict=True))
    assert np.array_equal(block.dense, x)
    assert np.array_equal(block.target[:, 0], y)


def test_synthetic_rows_follow_their_model():
    data = Synthetic(4)
    x, y = next(data.blocks(0, 100_000))
    assert np.cov(x.T) == pytest.approx(0.7 ** abs(np.subtract.outer(range(4), range(4))), abs=0.02)
    assert np.linalg.lstsq(x, y - 1)[0] == pytest.approx(data.coefficients, abs=0.02)
    _, labels = next(Synthetic(4, "classes", classes=3, imbalance=9).blocks(0, 100_000))
    assert np.bincount(labels) / 100_000 == pytest.approx(np.array([9, 3, 1]) / 13, abs=0.01)
    x, counts = next(Synthetic(4, "counts").blocks(0, 100_000))
    assert counts.mean() == pytest.approx(np.exp(x @ data.coefficients / 2).mean(), abs=0.02)


def test_only_the_wanted_columns_are_fetched(bucket, monkeypatch):
    frame = pd.DataFrame(np.random.default_rng(0).random((20_000, 20))).add_prefix("x")
    bucket.pipe("loans/wide.parquet", stored := frame.to_parquet())
    fetched, fetch = [], s3fs.S3File._fetch_range

    def counted(file, start, end):
        fetched.append(len(data := fetch(file, start, end)))
        return data

    monkeypatch.setattr(s3fs.S3File, "_fetch_range", counted)
    [piece] = open_table("s3://someone:s3cr/et@loans/wide.parquet").scan(["x0"])
    assert np.array_equal(np.concatenate([batch["x0"] for batch in piece.read_here()]), frame.x0)
    assert len(stored) / 25 < sum(fetched) < len(stored) / 10
