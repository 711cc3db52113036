"""What identifies a row is not fitted as a measurement, and what measures it is not mistaken for an id."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import linfold
from linfold.core.data.split import Split
from linfold.core.summaries.distinct import Distinct
from linfold.datasets.cells import identifiers
from linfold.datasets.prepare import level_notes, prepare
from linfold.datasets.schema import kinds, profile
from linfold.datasets.schema.inference import infer_schema
from tests.datasets.support import load

RANDOM = np.random.default_rng(0)
NOISE = pd.DataFrame({"x": RANDOM.normal(size=400), "y": np.repeat(["no", "yes"], 200)})
MIXED = NOISE.sample(frac=1, random_state=0)
STORED = {
    "pandas": (lambda path: MIXED.to_parquet(path), "__index_level_0__"),
    "dask": (lambda path: dd.from_pandas(NOISE, 4).to_parquet(path), "__null_dask_index__"),
    "feather": (lambda path: MIXED.to_feather(path), "__index_level_0__"),
    "named": (lambda path: MIXED.rename_axis("applied").to_parquet(path), "applied"),
    "rewritten": (lambda path: pl.from_arrow(pa.table(MIXED)).write_parquet(path), "__index_level_0__"),
    "text": (lambda path: MIXED.to_csv(path), "(column 1)"),
}


@pytest.mark.parametrize("kind", STORED)
def test_a_stored_index_is_a_feature_only_when_named(tmp_path, kind):
    write, name = STORED[kind]
    write(path := tmp_path / "data")
    loaded = load(path)
    assert loaded.dataset.encoder.features == ("x",)
    assert f"Left out {name!r}" in loaded.notes
    assert "--features" in loaded.notes
    assert sorted(load(path, features=["x", name]).frame[name]) == list(range(400))


def test_the_index_of_an_arrow_table_is_no_feature_of_fit():
    assert list(linfold.LinearRegression().fit(pa.table(MIXED[["x"]]), MIXED.x).terms_) == ["x"]


@pytest.mark.parametrize("form", ["csv", "parquet"])
@pytest.mark.parametrize(
    "name",
    [
        "Unnamed: 0",
        "id",
        "Id",
        "ID",
        "IDpol",
        "PassengerId",
        "customer_id",
        "userid",
        "id_client",
        "Loan ID",
        "编号",
        "序号",
        "index",
        "No.",
        "RowNumber",
        "S.No",
        "invoice_no",
        "rownames",
        "...1",
        "X",
        "X.1",
        "SK_ID_CURR",
        "patient_nbr",
        "Sample code number",
        "OBJECTID_1",
        "FID",
        "SEQN",
        "Unnamed: 0_x",
        "Unnamed..0",
    ],
)
def test_row_numbers_and_ids_are_left_out(tmp_path, form, name):
    frame = NOISE.assign(**{name: np.arange(400.0) + (1 if name == "X" else 5000)})
    getattr(frame, f"to_{form}")(path := tmp_path / "data", index=False)
    loaded = load(path)
    assert loaded.dataset.encoder.features == ("x",)
    assert f"Left out {name!r}" in loaded.notes
    assert load(path, features=[name]).frame[name].tolist() == frame[name].tolist()


@pytest.mark.parametrize(
    ("name", "values"),
    [
        *((name, np.arange(400)) for name in ("year", "t", "x1", "paid", "humid", "atomic_number", "id_count", "idle")),
        ("index", RANDOM.integers(0, 12, 400)),
        ("NO", RANDOM.random(400)),
        ("pipe_id", RANDOM.random(400)),
        ("X", RANDOM.permutation(400)),
        ("X.1", RANDOM.random(400)),
        ("ID_mm", RANDOM.integers(10, 900, 400)),
        ("number", RANDOM.integers(0, 10**6, 400)),
        ("sales_to_date", RANDOM.integers(20_000, 60_000, 400)),
    ],
)
def test_measurements_stay(name, values):
    assert load(NOISE.assign(**{name: values})).dataset.rows.design.dense == ("x", name)


def test_dates_that_a_spreadsheet_saved_as_numbers_are_dates():
    loaded = load(NOISE.assign(order_date=46_000 + np.arange(400) % 9, day=np.arange(400) % 31))
    assert loaded.dataset.encoder.features == ("x", "day")


def test_every_column_of_x_stays():
    X = pd.DataFrame({"id": np.arange(400), "x": NOISE.x, "note": "a"})
    assert linfold.LinearRegression().fit(X, 2.0 * X.id).coef_[0] == pytest.approx(2)


@pytest.mark.parametrize(
    ("name", "target", "left_out"),
    [
        ("real/freMTPL2freq.csv.gz", "ClaimNb", "IDpol"),
        ("real/glass.csv", "Type", "Id"),
        ("textbook/watermelon_3.0.csv", "好瓜", "编号"),
        ("nist/Wampler1.csv", "y", None),
        ("nist/Longley.csv", "y", None),
    ],
)
def test_real_ids(shared, name, target, left_out):
    reading = linfold.read(shared / name, target)
    features = infer_schema(reading.table, reading.roles).profiled.parser.encoder.features
    assert set(reading.table.columns) - {target, *features} == {left_out} - {None}


def test_a_numeric_id_with_few_values_is_levels():
    store = np.arange(400) % 5
    frame = pd.DataFrame({"store_id": store, "y": np.array([3.0, 9, 1, 7, 2])[store]})
    model = linfold.LinearRegression().fit(linfold.read(frame, "y"))
    assert model.predict(frame) == pytest.approx(frame.y)


@pytest.fixture
def short_sample(monkeypatch):
    monkeypatch.setattr(kinds, "SAMPLE_ROWS", 50)


@pytest.mark.parametrize("form", ["csv", "parquet"])
@pytest.mark.parametrize("is_sorted", [False, True])
def test_identifiers_are_judged_on_all_rows(tmp_path, short_sample, cut_into, form, is_sorted):
    cut_into(4000, rows=100)
    users = np.sort(np.arange(2400) % 300) if is_sorted else np.arange(2400) % 300
    frame = pd.DataFrame({"user": [f"u{user}" for user in users], "y": np.sin(users)})
    frame["ticket"] = [f"t{0 if row < 50 and is_sorted else row}" for row in range(2400)]
    getattr(frame, f"to_{form}")(path := tmp_path / "data", index=False)
    model = linfold.LinearRegression().fit(linfold.read(path, "y"))
    assert model.predict(frame) == pytest.approx(frame.y, abs=1e-9)
    assert "Left out 'ticket'" in model.notes_[0]


def test_ids_past_the_limit_of_levels_are_left_out(short_sample, monkeypatch):
    for module in (profile, identifiers):
        monkeypatch.setattr(module, "MOST_LEVELS", 100)
    frame = NOISE.assign(user_id=np.arange(400) // 2, name=[f"n{row % 200}" for row in range(400)])
    loaded = load(frame)
    assert loaded.dataset.encoder.features == ("x",)
    assert "'name': over 100 different values" in loaded.notes


def test_a_run_lists_its_levels_and_suggests_a_group():
    def notes(split, **roles):
        frame = NOISE.assign(patient=[f"p{row % 40}" for row in range(400)], ward=["a", "b", "c", "d"] * 100)
        reading = linfold.read(frame, "y", **roles)
        found = infer_schema(reading.table, reading.roles)
        return " ".join(level_notes(found, prepare(found, split, as_classes=True)))

    assert notes(Split()) == "Levels: 'patient' 40, 'ward' 4."
    assert "--group patient" in notes(Split(0.2))
    assert "--group ward" not in notes(Split(0.2))
    assert notes(Split(0.2), group="patient") == "Levels: 'ward' 4."


def test_many_distinct_values_are_counted_closely():
    cells = pa.array(np.arange(600_000) % 200_000).cast(pa.string())
    assert Distinct.of(cells).count == pytest.approx(200_000, rel=0.025)
