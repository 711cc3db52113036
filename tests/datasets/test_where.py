"""`where` keeps the rows that SQLite would, from every kind of source, and opens little else."""

import sqlite3
from contextlib import closing
from datetime import UTC, datetime, timedelta

import deltalake
import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import linfold
from linfold import InputError
from linfold.datasets.io.selection import Selection
from linfold.datasets.io.table import open_for
from linfold.datasets.predictions import predict_frame
from tests.datasets.support import column_of, load


@pytest.fixture(scope="module")
def rows():
    random, count = np.random.default_rng(0), 120
    frame = pd.DataFrame(
        {
            "row": np.arange(count),
            "dt": (pd.Timestamp("2026-01-28") + pd.to_timedelta(np.arange(count) // 20, "D")).date,
            "shop": np.repeat([9, 10], count // 2),
            "n": pd.array(np.arange(count) // 7, "Int64"),
            "x": np.sort(random.normal(size=count)).round(3),
            "city": np.sort(random.choice(["Lyon", "Nice", "O'Fallon", "Paris"], count)).astype(object),
            "y": random.normal(size=count),
        }
    )
    for name in ("n", "x", "city"):
        frame.loc[[*random.choice(count, 5), *range(40, 50)], name] = None
    return frame


@pytest.fixture(scope="module")
def stores(rows, tmp_path_factory):
    folder, table = tmp_path_factory.mktemp("stores"), pa.Table.from_pandas(rows, preserve_index=False)
    with_nan = table.set_column(4, "x", pa.array(rows.x.to_numpy(), from_pandas=False))
    pq.write_table(with_nan, folder / "rows.parquet", row_group_size=5)
    pq.write_to_dataset(table, folder / "hive", ["shop", "dt"], row_group_size=10)
    rows.to_csv(folder / "rows.csv", index=False, sep=";", decimal=",", na_rep="NA")
    deltalake.write_deltalake(folder / "delta", table, partition_by=["dt"])
    with closing(sqlite3.connect(folder / "rows.db")) as connection:
        rows.astype({"dt": str}).to_sql("t", connection, index=False)
    with duckdb.connect(folder / "rows.duckdb") as connection:
        connection.from_arrow(table).create("t")
    found = {name: (folder / name, {}) for name in ("rows.parquet", "hive", "rows.csv", "delta")}
    databases = {"sqlite": f"sqlite:///{folder}/rows.db", "duckdb": f"duckdb:///{folder}/rows.duckdb"}
    return found | {"frame": (rows, {})} | {name: (url, {"table": "t"}) for name, url in databases.items()}


def condition(random, depth=2):
    if depth and random.random() < 0.7:
        left, right = condition(random, depth - 1), condition(random, depth - 1)
        return f"{random.choice(['', '', 'NOT '])}({left} {random.choice(['AND', 'OR'])} {right})"
    values = {
        "dt": ["'2026-01-29'", "'2026-01-31'", "'2026-02-01'"],
        "shop": ["9", "10"],
        "n": ["2", "6", "10", "12.5"],
        "x": ["-0.5", "0", "0.75"],
        "city": ["'Nice'", "'O''Fallon'", "'P'"],
    }
    name, operator = random.choice(list(values)), random.choice(["<", "<=", "=", "<>", ">=", ">"])
    (a, b), negation = random.choice(values[name], 2), random.choice(["", "NOT "])
    forms = [f"{name} {operator} {a}", f"{a} {operator} {name}", f"{name} {negation}BETWEEN {a} AND {b}"]
    forms += [f"{name} {negation}IN ({a}, {b})", f"{name} IS {negation}NULL", f"n {operator} shop", "x * 10 > n"]
    return str(random.choice([*forms, f"city {negation}LIKE '%i%'"]))


@pytest.mark.parametrize("store", ["rows.parquet", "hive", "rows.csv", "delta", "frame", "sqlite", "duckdb"])
def test_random_conditions_keep_the_rows_that_sqlite_does(stores, store):
    (data, options), random = stores[store], np.random.default_rng(list(store.encode()))
    with closing(sqlite3.connect(stores["sqlite"][0].removeprefix("sqlite:///"))) as oracle:
        for where in (condition(random) for _ in range(40 if store == "rows.parquet" else 8)):
            expected = [row for (row,) in oracle.execute(f"SELECT row FROM t WHERE {where}")]
            found = column_of(linfold.read(data, where=where, **options), "row")
            assert sorted(map(int, found)) == expected, where


@pytest.mark.parametrize("store", ["rows.parquet", "hive", "rows.csv", "delta", "frame", "sqlite", "duckdb"])
def test_a_fit_is_that_of_the_rows_that_match(rows, stores, store):
    (data, options), where = stores[store], "dt > DATE '2026-02-01' - 3 AND year(dt) = 2026 AND n <> 12"
    roles = {"target": "y", "features": ["x", "city"], "weight": "shop"}
    matching = rows[(rows.row >= 40) & (rows.n != 12).fillna(False)]
    expected = linfold.LinearRegression().fit(linfold.read(matching, **roles))
    model = linfold.LinearRegression().fit(linfold.read(data, where=where, **roles, **options))
    np.testing.assert_allclose(model.predict(matching), expected.predict(matching), atol=1e-10)


def test_a_cluster_filters_files_and_holds_a_snapshot(rows, stores, client):
    for data, options in (stores["rows.csv"], stores["delta"], stores["duckdb"]):
        loaded = load(data, where="x > 0 AND dt < '2026-02-02'", features=["x"], **options)
        assert loaded.frame.x.tolist() == rows.x[(rows.x > 0) & (rows.row < 100)].tolist()


def test_what_cannot_match_is_not_read(stores, write, tmp_path):
    today = datetime.now(UTC).date()
    for age in range(4):
        write("x,y\n1,2\n3,5\n" if age < 2 else b"PAR1 damaged", f"days/dt={today - timedelta(age)}/a")
    for where in ("dt >= current_date - 1", "dt::date > now() - INTERVAL 2 DAY"):
        assert len(load(tmp_path / "days", where=where).frame) == 4
    assert (
        f"dt >= CAST('{today - timedelta(1)}' AS DATE), which skips 2 files"
        in load(tmp_path / "days", where="dt >= current_date - 1").notes
    )
    table = linfold.read(stores["rows.parquet"][0], where="row BETWEEN 20 AND 29 OR row IN (100, 101)").table
    assert sum(piece.nbytes for piece in table.scan(["y"])) == 15 * table.sources[0].row_bytes


def test_a_stored_column_counts_before_its_folder(tmp_path):
    for day in (1, 2):
        (folder := tmp_path / f"t=2026-01-0{day}").mkdir()
        pd.DataFrame({"t": [pd.Timestamp(2026, 1, day, 18)], "y": day}).to_parquet(folder / "a.parquet")
    assert column_of(linfold.read(tmp_path, where="t > TIMESTAMP '2026-01-01 12:00'"), "y") == [1, 2]


def test_a_file_within_the_window_keeps_its_version_as_it_slides(stores):
    def versions(where):
        table = linfold.read(stores["hive"][0], where=where).table
        return table.fingerprint, {table.version(source) for source in table.sources}

    (first, old), (second, new) = (versions(f"dt >= '2026-01-{day}' AND y > 0") for day in (29, 30))
    assert first != second and new < old
    assert old.isdisjoint(versions("dt >= '2026-01-29' AND y > 1")[1])


@pytest.mark.parametrize(
    ("where", "expected"),
    [
        ("zip = '007'", "a"),
        ("zip = 7", "ab"),
        ("country = 'NA'", "a"),
        ("country IS NULL", "ac"),
        ("price > 10", "b"),
        ("id = 9007199254740993", "b"),
        ("is_new", "ac"),
        ("abs(zip) < 9 AND NOT is_new", "b"),
        ("\"start time\" >= '10:00' AND lower(\"Name\") <> 'c'", "b"),
    ],
)
def test_text_is_read_as_the_condition_uses_it(write, where, expected):
    path = write(
        "Name,zip,country,price,id,is_new,start time\na,007,NA,$9.50,9007199254740992,True,9:30\n"
        "b,7,FR,$12.00,9007199254740993,False,10:15\nc,10,,,1,True,11:00\n"
    )
    assert "".join(column_of(linfold.read(path, "zip", where=where), "Name")) == expected


def test_arrays_and_sparse_rows_stay_with_their_labels(write, tmp_path):
    np.save(tmp_path / "x.npy", np.arange(12.0).reshape(6, 2))
    np.save(tmp_path / "y.npy", np.arange(6.0))
    frame = load(tmp_path / "x.npy", target_file=tmp_path / "y.npy", where="x1 > 3 AND y <> 4").frame
    assert frame.to_numpy().tolist() == [[4, 5, 2], [6, 7, 3], [10, 11, 5]]
    block = load(write("1 1:10\n2 1:20\n3 1:30\n", "a.svm"), where="y <> 2").block
    assert block.sparse.toarray().tolist() == [[10], [30]]


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ("x > (SELECT max(x) FROM 'other.csv')", "cannot use"),
        ("x IN other", "cannot use"),
        ("x > 0; DROP TABLE t", "cannot use"),
        ("getenv('HOME') = ''", "cannot use"),
        ("random() < 0.5", "cannot use"),
        ("x > avg(x) OVER ()", "cannot use"),
        ("x > 0) OR (1", "cannot be read"),
        ("", "takes text"),
        ("t.x > 0", "double quotes"),
        ("X > 0", "no column 'X'. Did you mean 'x'"),
        ("x + 1", "neither true nor false"),
        ("x > 9", "No row of the data meets --where x > 9"),
        ("city > 3", r"row 1, column 'city'.*'Lyon'"),
        ("x > 1", r"row 3, column 'y'"),
    ],
)
def test_wrong_conditions_are_named(write, where, message):
    with pytest.raises(InputError, match=message):
        load(write("x,city,y\n1,Lyon,1\n2,Nice,2\n3,Nice,inf\n"), where=where)


def test_text_matches_however_it_is_spelled(write):
    path = write("dt,city,y\n2026/01/31,Besanc\u0327on ,1\n2026-01-31 00:00,Besançon,2\n2026-02-01,,3\n")
    for where in ("dt = '2026-01-31'", "city = 'Besançon'", "city <> ''"):
        assert column_of(linfold.read(path, "y", where=where), "y") == ["1", "2"]


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_an_error_cites_the_row_of_the_file(suffix, tmp_path, cut_into):
    cut_into(400)
    frame = pd.DataFrame({"row": range(300), "x": np.arange(300) % 7, "y": np.where(np.arange(300) == 284, -1, 2)})
    frame.to_csv(tmp_path / "a.csv", index=False)
    frame.to_parquet(tmp_path / "a.parquet", row_group_size=10)
    where = "(row BETWEEN 35 AND 52 OR row > 203) AND x <> 3 AND row // 50 <> 4"
    with pytest.raises(InputError, match="in row 285 of"):
        linfold.GLM("poisson").fit(linfold.read(tmp_path / f"a.{suffix}", "y", features="x", where=where))


def test_new_rows_have_the_missing_values_of_the_model(write):
    path = write("x,y\n1,2\n-999,3\n2,5\n4,4\n")
    encoder = load(path, na_values="-999").model().encoder
    table = open_for(encoder, path, selection=Selection("x < 3"))
    assert predict_frame(load(path).model(), table, ["x"]).x.tolist() == ["1", "2"]


def test_a_column_of_zeros_and_ones_is_a_condition():
    frame = pd.DataFrame({"row": range(3), "is_open": pd.array([1, 0, None], "Int64")})
    assert [column_of(linfold.read(frame, where=w), "row") for w in ("is_open", "NOT is_open")] == [[0], [1]]


def test_whole_numbers_divide_alike_in_text_and_in_parquet(stores):
    for store in ("rows.csv", "rows.parquet"):
        found = column_of(linfold.read(stores[store][0], where="(row - 60) // 5 // 2 = -1"), "row")
        assert list(map(int, found)) == list(range(41, 51))
