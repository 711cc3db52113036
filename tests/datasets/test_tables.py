"""Delta Lake tables, and databases that are files. PostgreSQL is in tests/operations."""

import json
import sqlite3
import sys
from contextlib import closing

import deltalake
import duckdb
import pandas as pd
import pytest

import linfold
from linfold import InputError
from linfold.datasets.io.databases.snapshot import one_snapshot
from tests.datasets.support import assert_same_rows, column_of, load, people

PEOPLE = people().sort_values("income", ignore_index=True)


def commit(table, *actions):
    version = deltalake.DeltaTable(table).version() + 1
    (table / "_delta_log" / f"{version:020}.json").write_text("\n".join(map(json.dumps, actions)))


def test_a_delta_table_is_its_live_rows(tmp_path, bucket):
    rows = PEOPLE.assign(city=PEOPLE.city.replace({"Paris": "007", "New York": "a b/%=c"}))
    rows.loc[:3, "city"] = None
    deltalake.write_deltalake(tmp_path, rows[:40], partition_by=["city"])
    first = linfold.read(tmp_path).table.fingerprint
    deltalake.DeltaTable(tmp_path).delete("age < 30")
    deltalake.DeltaTable(tmp_path).create_checkpoint()
    (tmp_path / "_delta_log" / f"{0:020}.json").unlink()
    deltalake.write_deltalake(tmp_path, rows[40:].assign(bonus=1.5), mode="append", schema_mode="merge")
    expected = deltalake.DeltaTable(tmp_path).to_pyarrow_dataset().to_table().sort_by("income").to_pandas()
    assert 20 < len(expected) < 60
    bucket.put(str(tmp_path), "loans/table", recursive=True)
    for place in (tmp_path, "s3://someone:s3cr/et@loans/table/"):
        reading = linfold.read(place)
        found = pd.DataFrame({name: column_of(reading, name) for name in reading.table.columns})
        pd.testing.assert_frame_equal(found.sort_values("income", ignore_index=True), expected, check_dtype=False)
        assert "version 2" in load(place).notes and "s3cr" not in repr(reading.table)
    second = linfold.read(tmp_path).table.fingerprint
    commit(tmp_path, {"commitInfo": {}})
    assert len({first, second, linfold.read(tmp_path).table.fingerprint}) == 3


def test_what_a_delta_table_asks_and_we_cannot_do_is_refused(tmp_path):
    for name in ("vectors", "clone", "feature"):
        deltalake.write_deltalake(tmp_path / name, PEOPLE, configuration={"delta.enableDeletionVectors": "true"})
    assert_same_rows(load(tmp_path / "vectors"), PEOPLE)

    def action(table, kind):
        lines = (tmp_path / table / "_delta_log" / f"{0:020}.json").read_text().splitlines()
        return next(found[kind] for found in map(json.loads, lines) if kind in found)

    vector = {"storageType": "u", "pathOrInlineDv": "vBn[lx{q8@P<9BNH/isA", "offset": 1}
    added = action("vectors", "add")
    vector |= {"sizeInBytes": 36, "cardinality": 2}
    commit(tmp_path / "vectors", {"remove": added}, {"add": added | {"deletionVector": vector}})
    commit(tmp_path / "clone", {"add": added | {"path": (tmp_path / "vectors" / added["path"]).as_uri()}})
    protocol = action("feature", "protocol")
    features = {key: [*protocol[key], "variantType"] for key in ("readerFeatures", "writerFeatures")}
    commit(tmp_path / "feature", {"protocol": protocol | features})
    deltalake.write_deltalake(tmp_path / "named", PEOPLE, configuration={"delta.columnMapping.mode": "name"})
    messages = {"vectors": "deletion vectors", "clone": "outside", "named": "column mapping", "feature": "variantType"}
    for name, message in messages.items():
        with pytest.raises(InputError, match=message):
            linfold.read(tmp_path / name)


@pytest.fixture(params=["sqlite", "duckdb"])
def database(request, tmp_path):
    """Its URL, and a function that runs SQL in it."""
    path = tmp_path / "a b#.db"

    def run(sql):
        with closing(
            sqlite3.connect(path, autocommit=True) if request.param == "sqlite" else duckdb.connect(path)
        ) as db:
            db.execute(sql)

    run('CREATE TABLE "my ""loans""; --" (income DOUBLE, age INTEGER, city TEXT, y TEXT)')
    run(f'INSERT INTO "my ""loans""; --" VALUES {", ".join(map(str, PEOPLE.itertuples(False, None)))}')
    run('CREATE VIEW loans AS SELECT * FROM "my ""loans""; --"')
    return f"{request.param}:///{path}", run


def test_a_table_or_query_is_read_from_one_snapshot(database, cut_into):
    cut_into(1000)
    url, run = database
    assert_same_rows(load(url, table='my "loans"; --'), PEOPLE)
    assert_same_rows(load(url, query="SELECT age, y FROM loans ORDER BY income LIMIT 9;"), PEOPLE[["age", "y"]][:9])
    with one_snapshot():
        before = linfold.read(url, table="main.loans").table.fingerprint
        run("""UPDATE "my ""loans""; --" SET age = 0""")
        assert column_of(linfold.read(url, table="main.loans"), "age") == PEOPLE.age.tolist()
    assert linfold.read(url, table="main.loans").table.fingerprint != before


def test_only_the_columns_in_use_are_kept_but_all_are_in_the_fingerprint(database):
    url, run = database

    def fingerprint(feature):
        reading = linfold.read(url, "y", table="loans", features=feature)
        linfold.LinearDiscriminantAnalysis().fit(reading)
        assert reading.table.sources[0].kept.columns == {feature, "y"}
        return reading.table.fingerprint

    assert (before := fingerprint("age")) == fingerprint("income")
    run("""UPDATE "my ""loans""; --" SET city = 'Oslo' WHERE age = (SELECT max(age) FROM loans)""")
    assert fingerprint("age") != before


def test_wrong_uses_of_a_database_change_nothing(database, tmp_path):
    url, _ = database
    for data, options, message in (
        (url, {}, "either table=? or query="),
        (url, {"table": "absent"}, "absent"),
        (url, {"query": 'DELETE FROM "my ""loans""; --"'}, "Cannot read"),
        (url + "x", {"table": "loans"}, "no database at"),
        ([url, url], {"table": "loans"}, "together"),
        (url.partition(":///")[2], {}, f"Name it as {url[:9]}"),
        (PEOPLE, {"table": "loans"}, "need a database"),
    ):
        with pytest.raises(InputError, match=message):
            linfold.read(data, **options)
    assert_same_rows(load(url, table="loans"), PEOPLE)
    assert len(list(tmp_path.iterdir())) == 1


def test_a_column_of_sqlite_takes_the_type_that_holds_all_its_cells(tmp_path):
    with closing(sqlite3.connect(tmp_path / "a.db", autocommit=True)) as connection:
        connection.execute("CREATE TABLE t (a, b, c)")
        connection.execute("INSERT INTO t VALUES (1, 1, NULL), ('', 2, NULL), (2.5, 'x', 9007199254740993)")
    reading = linfold.read(f"sqlite:///{tmp_path}/a.db", table="t")
    assert [column_of(reading, name) for name in "abc"] == [[1, None, 2.5], ["1", "2", "x"], [None, None, 2**53 + 1]]


def test_a_missing_driver_names_its_extra(tmp_path, monkeypatch):
    deltalake.write_deltalake(tmp_path, PEOPLE)
    for module in ("deltalake", "adbc_driver_postgresql"):
        monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(InputError, match=r"pip install 'linfold\[delta\]'"):
        linfold.read(tmp_path)
    with pytest.raises(InputError, match=r"://\*\*\*@.*pip install 'linfold\[postgres\]'"):
        linfold.read(f"postgresql://me:opensesame@/lake?host={tmp_path}", table="t")
