"""Reading from a real PostgreSQL."""

from contextlib import closing
from datetime import UTC, date, datetime
from urllib.parse import quote

import numpy as np
import psycopg2
import pytest

import linfold
from linfold import InputError
from linfold.datasets.io.databases import drivers
from linfold.errors import UnavailableError
from tests.datasets.support import column_of, load
from tests.operations.stack import SECRETS, Stack
from tests.operations.support import Machine, free_ports

ROWS = 3000
TABLE = 'Risk."my.""loans""; --"'
_CREATE = f"""
    CREATE SCHEMA "Risk";
    CREATE TYPE grade AS ENUM ('b', 'a');
    CREATE TABLE "Risk"."my.""loans""; --" AS SELECT
        n, (n % 7 * 100)::numeric(10, 0) AS amount, (n / 10.0)::real AS rate, DATE '2026-01-01' + n / 100 AS dt,
        TIMESTAMPTZ '2026-01-01 00:00Z' + n * INTERVAL '1 hour' AS seen, md5(n::text)::uuid AS id, n % 2 = 0 AS even,
        (ARRAY['a', 'b'])[n % 2 + 1]::grade AS grade, (ARRAY['O''Fallon', 'é', NULL])[n % 3 + 1] AS "City %",
        '{{}}'::jsonb AS extra, sin(n) + n % 7 AS y, (n * 2.5)::money AS fee
    FROM generate_series(0, {ROWS - 1}) AS n;
    CREATE VIEW loans AS SELECT * FROM "Risk"."my.""loans""; --";
    CREATE SEQUENCE counter;
    ALTER DATABASE postgres SET timezone = 'Asia/Tokyo'
"""


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    with Machine(tmp_path_factory.mktemp("postgres")) as machine, (stack := Stack(machine)).postgres():
        run(stack.database_url, _CREATE)
        yield stack.database_url


def run(url, sql):
    with closing(psycopg2.connect(url)) as connection, connection, connection.cursor() as cursor:
        cursor.execute(sql)
        return cursor.fetchall() if cursor.description else None


def test_each_type_arrives_as_what_it_is(url):
    reading = linfold.read(url.replace("postgresql", "postgresql+psycopg2"), table=TABLE, where="n = 1")
    found = {name: column_of(reading, name)[0] for name in reading.table.columns}
    assert found == {
        "n": 1,
        "amount": 100.0,
        "rate": np.float32(0.1),
        "dt": date(2026, 1, 1),
        "seen": datetime(2026, 1, 1, 1, tzinfo=UTC),
        "id": "c4ca4238-a0b9-2382-0dcc-509a6f75849b",
        "even": False,
        "grade": "b",
        "City %": "é",
        "extra": "{}",
        "fee": 2.5,
        "y": pytest.approx(np.sin(1) + 1),
    }
    model = linfold.LinearRegression().fit(linfold.read(url, "y", table="loans", features=["amount"]))
    [expected] = run(url, "SELECT regr_slope(y, amount), regr_intercept(y, amount) FROM loans")
    np.testing.assert_allclose([*model.coef_, model.intercept_], expected, atol=1e-10)


@pytest.mark.parametrize(
    ("where", "sent"),
    [
        ("dt >= DATE '2026-01-31' - 2 AND amount > 100", 200),
        ("seen < TIMESTAMP '2026-01-02 06:00' AND \"City %\" IN ('O''Fallon', 'x')", 10),
        ("n BETWEEN 10 AND 19 AND grade = 'a'", 5),
        ("n < 5 OR even AND id::text LIKE 'a%'", ROWS),
        ("grade IN ('a', 'c')", ROWS / 2),
    ],
)
def test_the_database_sends_only_rows_that_may_match(url, where, sent):
    reading = linfold.read(url, table="loans", where=where)
    expected = run(url, f"SET timezone = 'UTC'; SELECT n FROM loans WHERE {where.replace('grade', 'grade::text')}")
    assert expected and column_of(reading, "n") == [n for (n,) in expected]
    assert sum(reading.table.sources[0].kept.rows) == sent


def test_the_database_sends_only_the_columns_in_use(url):
    """A column of numbers that are too long is refused as soon as it arrives."""
    fingerprints = set()
    for feature, unused in (("n", 20), ("rate", 20), ("n", 21)):
        query = f"SELECT *, round(10::numeric ^ {unused}) AS unused FROM loans"
        reading = linfold.read(url, "y", query=query, features=feature)
        linfold.LinearRegression().fit(reading)
        fingerprints.add(reading.table.fingerprint)
    assert len(fingerprints) == 2


def test_every_pass_meets_the_rows_of_one_moment(url, monkeypatch):
    monkeypatch.setattr(drivers, "BLOCK_BYTES", 4000)
    run(url, "CREATE TABLE changing AS SELECT n AS x, y FROM loans")
    reading = linfold.read(url, "y", table="changing")
    batches = reading.table.sources[0].driver.batches

    def while_it_changes(*arguments):
        for batch in batches(*arguments):
            run(url, "UPDATE changing SET x = -x WHERE x = (SELECT max(x) FROM changing)")
            yield batch

    reading.table.sources[0].driver.batches = while_it_changes
    assert column_of(reading, "x") == column_of(reading, "x") == list(range(ROWS))
    assert len(reading.table.scan(["x"])) > 5 and load(url, table="changing").frame.x.min() < 0


def test_failures_are_named_without_the_password(url):
    password, [closed] = quote(SECRETS["POSTGRES_PASSWORD"], safe=""), free_ports(1)
    for data, options, kind, message in (
        (url, {"table": "absent"}, InputError, "does not exist"),
        (url, {"table": "loans; DROP VIEW loans"}, InputError, "does not exist"),
        (url, {"query": "SELECT nextval('counter') AS x, 1 AS y"}, InputError, "read-only"),
        (url, {"query": "SELECT 10::numeric ^ 20 AS x, round(10::numeric ^ 20) AS y"}, InputError, "too long"),
        (url, {"table": "loans", "where": "n < 0"}, InputError, "No row"),
        (url.replace(password, password + "x"), {"table": "loans"}, InputError, "authentication failed"),
        (f"{url.rpartition(':')[0]}:{closed}/postgres", {"table": "loans"}, UnavailableError, "refused"),
    ):
        with pytest.raises(kind, match=message) as error:
            load(data, **options)
        assert "p%40ss" not in str(error.value) and "p@ss" not in str(error.value)
