"""Exported SQL and ONNX, run in real engines against `predict`."""

import csv
import io

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import sqlglot
from scipy.sparse import csr_array

import linfold
from linfold.cli import commands, options
from linfold.core.design import expression
from linfold.core.losses.links import LINKS
from linfold.export import functions, rules
from linfold.flows.trained_model import TrainedModel
from tests.export.cases import CASES, CITIES, assert_same, fitted, model, new_rows, predicted, rows


@pytest.mark.parametrize("name", CASES)
def test_an_export_gives_the_columns_of_predict(name, exported):
    assert_same(exported(model(name), new_rows()), predicted(model(name), new_rows()))


def test_every_function_and_link_has_a_graph():
    assert functions.FUNCTIONS.keys() == expression.FUNCTIONS.keys()
    assert rules._LINKS.keys() == LINKS.keys()


def test_many_levels_are_joined_and_rows_keep_their_order(exported):
    """Text is joined to its effects at once, and a number by way of its slot."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"shop": [f"s'{n}" for n in rng.permutation(2400) % 1200], "x": rng.normal(size=2400)})
    frame = frame.assign(till=rng.permutation(2400) % 1010, y=rng.normal(size=2400), w=frame["x"] ** 2)
    loaded = TrainedModel(linfold.Ridge().fit(linfold.read(frame, ["y", "w"], categorical=["shop", "till"])).model_)
    frame = frame[:100].assign(shop=frame["shop"].mask(frame.index % 7 == 0, "new"), till=frame["till"] + 100)
    assert_same(exported(loaded, frame), predicted(loaded, frame))


@pytest.mark.parametrize(
    ("name", "column", "cell", "reason"),
    [
        ("expressions", "size", -1.0, "has no finite value"),
        ("expressions", "size", 0.0, "has no finite value"),
        ("columns", "grade", "top", "ordered levels"),
        ("logistic", "x", np.inf, "finite number"),
        ("exposure", "years", 0.0, "not positive"),
        ("offset", "years", np.nan, "is missing"),
    ],
)
def test_a_row_that_predict_refuses_gets_no_score(name, column, cell, reason, exported, engine):
    frame = rows(3, 2)
    frame.loc[1, column] = cell
    with pytest.raises(linfold.InputError):
        model(name).predict_frame(frame)
    if engine == "onnx":
        with pytest.raises(Exception, match=f"Refused a row.*{reason}"):
            exported(model(name), frame)
    else:
        found = exported(model(name), frame)
        assert found.loc[1].isna().all()
        assert_same(found.drop(1), predicted(model(name), frame.drop(1)))


def test_a_model_that_fills_nothing_scores_no_row_with_a_gap(exported, engine):
    loaded, frame = TrainedModel(fitted(linfold.LinearRegression(), "y ~ x + brand", missing="error")), new_rows()
    assert_same(exported(loaded, frame[10:]), predicted(loaded, frame[10:]))
    if engine != "onnx":
        assert np.flatnonzero(exported(loaded, frame)["prediction"].isna()).tolist() == [5, 8]


def test_times_and_numbers_may_be_stored_as_text(exported, engine):
    frame = rows(4, 3).assign(
        when=["2026-01-31", "2026-01-31T14:05:00.000001", "NA", "1969-12-31 23:59"],
        zoned=["2026-01-31T23:30:00-05:00", "2026-01-31 00:30:00+02:00", "2026-01-31T23:30:00Z", None],
        clock=["14:05", "00:00:01.5", "", "23:59:59"],
    )
    assert_same(exported(model("times"), frame), predicted(model("times"), frame))
    if engine != "onnx":
        frame = frame.assign(x=["1.5", " 2 ", "NA", ""], city=["\tOslo\n", "Oslo\u00a0", "Orléans", "oslo"])
        assert_same(exported(model("logistic"), frame), predicted(model("logistic"), frame))


@pytest.mark.parametrize("engine", ["duckdb", "sqlite"])
def test_a_word_is_never_taken_for_a_number(exported):
    assert exported(model("logistic"), rows(2, 3).assign(x=["many", "1"]))["prediction"].isna().tolist() == [
        True,
        False,
    ]


@pytest.mark.parametrize("engine", ["sqlite"])
def test_sqlite_does_not_take_an_absent_column_for_text(exported):
    with pytest.raises(Exception, match="no such column"):
        exported(model("logistic"), rows(2, 3).drop(columns="city"))


@pytest.mark.parametrize("engine", ["duckdb", "postgres", "sqlite"])
def test_kept_columns_come_first(exported):
    frame = rows(5, 3)
    found = exported(model("exposure"), frame, keep=["age", "brand"])
    assert_same(found, frame[["age", "brand"]].join(predicted(model("exposure"), frame)))


@pytest.mark.parametrize("dialect", ["bigquery", "mysql", "snowflake", "spark", "trino", "tsql"])
def test_levels_stay_text_in_other_dialects(dialect, tmp_path):
    model("logistic").export(tmp_path / "m.sql", dialect, 'sales."a b"')
    [query] = sqlglot.parse((tmp_path / "m.sql").read_text(), dialect)
    assert set(CITIES) <= {node.name for node in query.find_all(sqlglot.exp.Literal, sqlglot.exp.National)}
    assert ("sales", "a b") in {(table.db, table.name) for table in query.find_all(sqlglot.exp.Table)}


def test_what_a_format_cannot_express_is_refused_by_name(tmp_path):
    frame = rows(50, 0).rename(columns={"x": "prediction"})
    clashing = TrainedModel(linfold.Ridge().fit(frame[["prediction"]], frame["y"]).model_)
    sparse = TrainedModel(linfold.Ridge().fit(csr_array(np.eye(5)), np.arange(5)).model_)
    for loaded, name, settings, words in [
        (sparse, "m.sql", {}, "sparse columns"),
        (sparse, "m.onnx", {}, "sparse columns"),
        *((model("hashed"), f"m.{suffix}", {}, "term '(city|account)'") for suffix in ("sql", "onnx", "csv")),
        (clashing, "m.onnx", {}, "column 'prediction'"),
        (model("anomaly"), "m.csv", {}, "anomaly score"),
        (model("times"), "m.sql", {"dialect": "spark"}, "holds times"),
        (model("logistic"), "m.sql", {"dialect": "excel"}, "unknown.*postgres"),
        (model("logistic"), "m.sql", {"table": "a..b"}, "table= takes"),
        (model("logistic"), "m.onnx", {"dialect": "sqlite"}, "only to SQL"),
        (model("logistic"), "m.pmml", {}, r"\.sql, \.onnx or \.csv"),
    ]:
        with pytest.raises(linfold.InputError, match=words):
            loaded.export(tmp_path / name, **settings)
    assert not list(tmp_path.iterdir())


def rating_table(loaded, tmp_path):
    loaded.export(tmp_path / "table.csv")
    return list(csv.DictReader(io.StringIO((tmp_path / "table.csv").read_text("utf-8-sig"))))


def test_the_rating_table_alone_prices_a_row(tmp_path):
    formula = "claims ~ s(age) + z + city + brand * cut(x, [0])"
    loaded = TrainedModel(fitted(linfold.GLM("poisson"), formula, exposure="years", min_level_count=20))
    lines, frame = rating_table(loaded, tmp_path), new_rows().drop(index=[1, 2, 3, 8])
    effects = {
        (n["term"], n["level"].removeprefix("'"), n["level_2"]): float(n["effect"]) for n in lines if n["effect"]
    }
    facts = {line["term"]: line["value"] for line in lines if line["value"]}
    assert (facts["(link)"], facts["(exposure)"]) == ("log", "years")
    knots = {float(level): effect for (term, level, _), effect in effects.items() if term == "s(age)"}

    def effect(term, level, other=""):
        level = "(missing)" if pd.isna(level) else level
        return effects.get((term, level, other), effects["city" if term == "city" else term, "(unseen)", other])

    def price(row):
        band, is_missing = "<0" if row.x < 0 else ">=0", np.isnan(row.z)
        eta = effects["(intercept)", "", ""] + np.interp(row.age, list(knots), list(knots.values()))
        eta += row.age * effects.get(("age", "(per unit)", ""), 0)
        eta += (float(facts["(fill of z)"]) if is_missing else row.z) * effects["z", "(per unit)", ""]
        eta += is_missing * effects["z=(missing)", "(missing)", ""] + effect("city", row.city)
        eta += effect("brand", row.brand) + effect("cut(x, [0])", band) + effect("brand:cut(x, [0])", row.brand, band)
        return row.years * np.exp(eta)

    np.testing.assert_allclose(list(map(price, frame.itertuples())), predicted(loaded, frame)["prediction"], rtol=1e-12)


def test_a_spreadsheet_takes_the_levels_of_a_rating_table_for_text(tmp_path):
    risky = ["=1+1", "@SUM(A1)", "-2+3", "+cmd", "007", "1-2", "1E5", "MARCH1", "TRUE", "'quoted", "1.50", "1" * 17]
    safe = ["Oslo", "7", "1.5", "Orléans"]
    frame = pd.DataFrame({"=g": (risky + safe) * 2, "y": np.arange(32.0)})
    lines = rating_table(TrainedModel(linfold.Ridge().fit(linfold.read(frame, "y", categorical="=g")).model_), tmp_path)
    levels = {line["level"] for line in lines if line["term"] == "'=g"}
    assert levels == {*safe, *(f"'{level}" for level in risky), "(unseen)"}


@pytest.mark.parametrize("name", [name for name in CASES if name != "anomaly"])
def test_a_rating_table_has_every_coefficient(name, tmp_path):
    lines = rating_table(model(name), tmp_path)
    effects = {float(cell) for line in lines for key, cell in line.items() if key.startswith("effect") and cell}
    assert {*np.ravel(model(name).coef_), *np.ravel(model(name).intercept_)} <= effects


def test_the_command_writes_sql(tmp_path, monkeypatch):
    model("logistic").model.save(saved := tmp_path / "m.npz")
    words = ["export", str(saved), "--out", str(tmp_path / "m.sql"), "--dialect", "postgres", "--from", "sales.orders"]
    command, given = options.parse([*words, "--keep", "id"])
    commands._COMMANDS[command](**given)
    query = sqlglot.parse_one((tmp_path / "m.sql").read_text(), "postgres")
    assert query.named_selects == ["id", "prediction", "probability_no'", "probability_yes"]
    assert '"sales"."orders"' in query.sql("postgres")


def test_cells_are_read_as_predict_reads_them_whatever_their_type(exported, engine):
    if engine == "onnx":
        pytest.skip("Its inputs have one type.")
    frame = rows(60, 0).assign(code=["1", "20", "2.5", "A", "NaN", None] * 10)
    loaded = TrainedModel(
        linfold.Ridge().fit(linfold.read(frame, formula="y ~ code + flag", categorical="code")).model_
    )
    for code in ([1.0, 20.0, 2.5, np.nan], ["1", "A", "NaN", ""]):
        new = pa.table({"code": code, "flag": ["True", "false", "TRUE", "False"]})
        assert_same(exported(loaded, new), predicted(loaded, new))


@pytest.mark.filterwarnings("ignore:overflow")
def test_a_mean_that_overflows_costs_no_other_row_its_score(exported):
    frame = rows(3, 2).assign(x=[1e5, -1e5, 1])
    found = exported(model("exposure"), frame)
    assert_same(found, predicted(model("exposure"), frame))
    assert found["prediction"].tolist()[:2] == [np.inf, 0]


@pytest.mark.parametrize(
    ("dialect", "names"), [("duckdb", ["x", "X"]), ("sqlite", ["x", "X"]), ("postgres", ["é" * 32 + "a", "é" * 32])]
)
def test_names_that_a_database_cannot_tell_apart_are_refused(dialect, names, tmp_path):
    frame = rows(30, 0)
    loaded = TrainedModel(linfold.Ridge().fit(frame[["x", "age"]].set_axis(names, axis=1), frame["y"]).model_)
    with pytest.raises(linfold.InputError, match=f"cannot tell column '{names[0]}' from '{names[1]}'"):
        loaded.export(tmp_path / "m.sql", dialect)
