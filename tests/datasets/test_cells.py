"""Cells are read as the numbers, times and levels that were meant, in training and by the model afterwards."""

import datetime as dt

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import feather

import linfold
from linfold import InputError
from linfold.core.design.encoder import ReadOptions
from linfold.core.prediction.model import Model
from linfold.datasets.cells.notation import Notation
from linfold.datasets.cells.numbers import to_numbers
from linfold.datasets.cells.times import to_days
from linfold.datasets.io.table import open_for
from linfold.datasets.predictions import predict_frame, write_predictions
from linfold.datasets.prepare import labelled_rows
from linfold.datasets.schema import kinds
from tests.datasets.support import load

KM = np.arange(30) * 2917 + 1500
GERMAN = "km;cost\n" + "".join(f"{km:,};{km / 10:,.2f}\n" for km in KM).translate(str.maketrans(",.", ".,"))
ENGLISH = "km,cost\n" + "".join(f'"{km:,}","{km / 10:,.2f}"\n' for km in KM)


@pytest.fixture
def predicted(write, tmp_path):
    """Predictions for some text, by a model that has been through its file."""

    def predicted(model, text, encoding="utf-8", **options):
        model.save(tmp_path / "model")
        model = Model.load(tmp_path / "model")
        table = open_for(model.encoder, write(text, "new.csv", encoding), ReadOptions(**options))
        return predict_frame(model, table).prediction.tolist()

    return predicted


@pytest.mark.parametrize(
    ("trained", "new", "km"),
    [
        (GERMAN, "km;doors\n12.500;3\n", 12500),
        (GERMAN, "km\n12.500\n", 12500),
        (GERMAN, "km\tdoors\n12,500\t3\n", 12.5),
        (GERMAN, "km,doors\n12.500,3.5\n", 12.5),
        (GERMAN, "km;doors\n950;3,5\n", 950),
        (ENGLISH, 'km\n"12,500"\n', 12500),
        (ENGLISH, "km,doors\n12.500,3\n", 12.5),
        (ENGLISH, "km;doors\n12,500;3,5\n", 12.5),
    ],
)
def test_a_files_own_notation_comes_before_the_models(write, predicted, trained, new, km):
    assert predicted(load(write(trained), "cost").model(), new) == pytest.approx([km / 10])


def test_a_notation_of_another_origin_is_not_guessed(write, predicted):
    for data in (write(ENGLISH), pd.DataFrame({"km": KM, "cost": KM / 10})):
        model = load(data, "cost").model()
        with pytest.raises(InputError, match=r"'12\.500' could be a fraction or in the thousands"):
            predicted(model, "km;doors\n12.500;3\n")
        assert predicted(model, "km;doors\n12.500;3\n", decimal=",") == pytest.approx([1250])


def test_the_notation_reaches_every_reader_of_new_rows(write):
    path, new = write(GERMAN), write("km;cost\n12.500;1.250\n", "more/new.csv")
    model = linfold.LinearRegression().fit(linfold.read(path, "cost"))
    assert model.predict(linfold.read(new, "cost")).compute() == pytest.approx([1250])
    assert model.predict(pd.DataFrame({"km": ["12.500"]})) == pytest.approx([1250])
    assert model.predict(pd.DataFrame({"km": ["12.5"]})) == pytest.approx([1.25])
    assert labelled_rows(open_for(model.model_.encoder, new), model.model_).rows.fold(lambda b: b.target, "") == 1250
    assert load(path, "cost", test=new).frame.iloc[-1].tolist() == [12500, 1250]
    assert load([path, new], "cost").frame.iloc[-1].tolist() == [12500, 1250]


def test_the_model_lends_its_encoding_and_missing_values(write, predicted):
    text = "city,x,y\n" + "Plzeň,1,10\nČáslav,2,20\nPlzeň,3,10\nČáslav,5,20\nČáslav,-9,20\n"
    model = load(write(text, encoding="cp1250"), encoding="cp1250", na_values="-9").model()
    for encoding in ("cp1250", "utf-8"):
        assert predicted(model, "city,x\nČáslav,-9\nPlzeň,gap\n", encoding, na_values=["gap"])[0] == pytest.approx(20)


VALUES = np.array([1200, 3, 45.5, 250_000, 0, 7.25] * 2)


@pytest.mark.parametrize("form", ["csv", "frame"])
@pytest.mark.parametrize(
    "pattern",
    [
        "{}%",
        "${:,.2f}",
        "₹{:,g}",
        "R$ {}",
        " {} months",
        "{} €",
        "USD {}",
        "{}kg",
        "{} sq ft",
        "{} km/h",
        "${}/mo",
        "{} years old",
        '{}"',
    ],
)
def test_a_column_with_one_unit_is_numbers(write, predicted, form, pattern):
    frame = pd.DataFrame({"x": [pattern.format(value) for value in VALUES], "y": 2 * VALUES})
    loaded = load(write(frame.to_csv(index=False)) if form == "csv" else frame)
    assert loaded.frame.x.tolist() == VALUES.tolist()
    assert "Read 'x' as numbers" in loaded.notes
    model = loaded.model()
    assert predicted(model, frame[:1].to_csv(index=False)) == predicted(model, "x\n1200\n") == pytest.approx([2400])
    with pytest.raises(InputError, match="row 1, column 'x': '5 £'"):
        predicted(model, "x\n5 £\n")


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["-$3.50", "$-2", "($1,200.00)", "$0.10"], [-3.5, -2, -1200, 0.1]),
        (["₹1,200", "₹950", "₹1,20,000"], [1200, 950, 120_000]),
        (["1.234,50 €", "12,00 €", "−3,10 €"], [1234.5, 12, -3.1]),
        (["1 year", "2 years", "0", "10 Years"], [1, 2, 0, 10]),
        (["$(600.00)", " $ -   ", "$ 1,200.50 "], [-600, 0, 1200.5]),
        (["12,5 kg", "3 kg"], [12.5, 3]),
    ],
)
def test_amounts_as_people_write_them(write, cells, values):
    frame = pd.DataFrame({"x": cells, "y": range(len(cells))})
    assert load(write(frame.to_csv(index=False))).frame.x.tolist() == values


def test_targets_weights_and_exposures_have_units_too(write):
    block = load(write("x,w,e,y\n1,50%,6 months,$3.50\n2,25%,12 months,$4\n"), weight="w", exposure="e").block
    assert (block.weight.tolist(), block.exposure.tolist(), block.target.tolist()) == ([50, 25], [6, 12], [[3.5], [4]])
    assert load(write("x,y\n1,36 months\n2,60 months\n")).dataset.rows.design.classes == ("36 months", "60 months")


@pytest.mark.parametrize(
    "units",
    [
        (" kmpl", " km/kg"),
        ("%", ""),
        ("€", "$"),
        (".5K", ".5M"),
        (" m", " M"),
        ("K", "M"),
        (" mW", " MW"),
        (" Mb", " MB"),
    ],
)
def test_mixed_units_are_an_error(write, units):
    path = write("x,y\n" + "".join(f"{row + 1}{units[row % 9 == 8]},1\n" for row in range(60)))
    with pytest.raises(InputError, match=r"row 9, column 'x'.*is not in .*one unit.*--categorical"):
        load(path)
    assert load(path, categorical="x").frame.x[0] == f"1{units[0]}"


@pytest.mark.parametrize(
    "levels",
    [
        [f"{code}xx" for code in range(100, 130)],
        [f"{row}{seat}" for row in range(1, 11) for seat in "ABC"],
        ["1st", "2nd", "3rd"],
        ["3G", "4G", "5G"],
        ["2WD", "4WD"],
        ["1 week", "2 weeks", "1 month"],
        ["< 1 year", "2 years", "10+ years"],
        ["Q1", "Q2"],
        ["RM1", "RM2", "RM3"],
        [f"{row}A" for row in range(1, 31)],
        ["70:30", "50:50", "80:20"],
        ["1:10", "1:20", "1:50"],
    ],
    ids=lambda levels: levels[0],
)
def test_labels_that_look_like_quantities_are_levels(write, levels):
    frame = pd.DataFrame({"x": levels * 3, "y": 1})
    assert load(write(frame.to_csv(index=False))).frame.x.tolist() == frame.x.tolist()


@pytest.mark.parametrize("spelling", ["%H:%M", "%H:%M:%S", "%-I:%M %p", None])
def test_times_of_day_are_times(write, predicted, spelling):
    minutes = np.array([0, 30, 725, 788, 1439] * 4)
    times = [dt.time(*divmod(int(minute), 60)) for minute in minutes]
    frame = pd.DataFrame({"at": [t.strftime(spelling) for t in times] if spelling else times, "x": 1, "y": minutes})
    data = write(frame.to_csv(index=False)) if spelling else frame
    assert "Left out 'at': dates or times" in load(data).notes
    assert load(data, features="at").frame["at"].tolist() == pytest.approx(minutes / 1440)
    for roles in ({"features": "at"}, {"categorical": "at", "drop": "x"}):
        assert predicted(load(data, **roles).model(), "at\n13:08\n") == pytest.approx([788])


def test_dates_are_the_same_levels_in_every_format(predicted):
    frame = pd.DataFrame({"day": pd.to_datetime(["2026-01-01", "2026-02-01"] * 2), "y": [1.0, 5] * 2})
    assert predicted(load(frame, categorical="day").model(), "day\n2026-02-01\n") == pytest.approx([5])


def test_the_dots_of_stata_are_missing(write):
    path = write("x,y\n1.5,1\n.,2\n.a,3\n2.5,4\n")
    assert load(path).frame.x.tolist() == [1.5, 2, 2, 2.5]
    assert load(path, categorical="x").frame.x.tolist() == ["1.5", "(missing)", "(missing)", "2.5"]


@pytest.mark.parametrize("kind", ["float16", "float32", "float64", "widened", "csv"])
@pytest.mark.parametrize("code", ["-999.9", "1e20", "9.96921e+36", "-9999"])
def test_a_missing_value_code_is_found_in_any_float(write, kind, code):
    if kind == "float16" and abs(float(code)) > 65504:
        pytest.skip("float16 cannot hold it")
    x = np.array([1, float(code), 3])
    frame = pd.DataFrame({"x": x, "y": [1, 2, 3]})
    if kind != "csv":
        frame["x"] = x.astype("float32").astype(float) if kind == "widened" else x.astype(kind)
    loaded = load(write(frame.to_csv(index=False)) if kind == "csv" else frame, na_values=code)
    assert loaded.frame.x.tolist() == [1, 2, 3]


def test_a_missing_value_code_among_dates_and_numeric_levels(write):
    frame = pd.DataFrame({"end": [dt.date(1970, 1, 2), dt.date(9999, 12, 31), dt.date(1970, 1, 4)], "y": [1, 2, 3]})
    assert load(frame, features="end", na_values="9999-12-31").frame.end.tolist() == [1, 2, 3]
    assert load(write("z,y\n1.0,1\n-9.0,2\n"), categorical="z", na_values="-9").frame.z.tolist() == ["1", "(missing)"]


@pytest.mark.parametrize("missing", ["impute", "drop"])
@pytest.mark.parametrize("word", ["NA", "N/A"])
def test_na_beside_blanks_is_a_level(write, predicted, monkeypatch, cut_into, word, missing):
    monkeypatch.setattr(kinds, "SAMPLE_ROWS", 5)
    cut_into(50)
    loaded = load(write("region,y\n" + f"{word},10\nEU,1\n" * 20 + ",-2\n"), missing=missing)
    assert loaded.dataset.rows.design.categorical[0].levels == ("EU", word, "(missing)")[: 2 + (missing == "impute")]
    assert predicted(loaded.model(), f"region\n{word}\n") == pytest.approx([10])
    assert "--na-values" in loaded.notes


def test_na_is_missing_without_blanks_or_when_named(write):
    assert load(write("c,y\nNA,1\nEU,2\n,\n")).frame.c.tolist() == ["(missing)", "EU"]
    assert load(write("c,y\nNA,1\nEU,2\n,3\n"), na_values="NA").frame.c.tolist() == ["(missing)", "EU", "(missing)"]
    assert load(write("x,y\n1,NA\n2,EU\n3,\n")).frame.y.tolist() == ["NA", "EU"]


def test_a_row_of_missing_values_is_counted(write):
    assert load(write("name,x,y\na,1,1\nb,,\n,NA,NA\n,,\nc,2,2\n"), drop="name").dataset.counts["read"] == 4


@pytest.mark.parametrize(
    ("levels", "text"),
    [
        ([False, True], "True"),
        ([False, True], "1"),
        (["False", "True"], "true"),
        ([10, 3], "3.0"),
        ([1.0, 2.5], "2.50"),
    ],
)
def test_categories_are_one_level_in_every_format(predicted, levels, text):
    frame = pd.DataFrame({"kind": pd.Categorical(levels * 2), "y": [1.0, 5] * 2})
    assert predicted(load(frame).model(), f"kind\n{text}\n") == pytest.approx([5])


def test_unseen_levels_give_a_warning(tmp_path):
    frame = pd.DataFrame({"city": ["a", "b"] * 2, "y": [1.0, 5] * 2})
    model, new = linfold.LinearRegression().fit(frame[["city"]], frame.y), frame.assign(city="c")
    model.save(tmp_path / "model")
    for use in (
        model.predict,
        linfold.load(tmp_path / "model").predict,
        lambda new: model.score(linfold.read(new, "y")),
    ):
        with pytest.warns(UserWarning, match="'city' has levels unseen in training"):
            use(new)


@pytest.mark.parametrize(
    "cells",
    [
        pa.array([dt.datetime(9999, 12, 31), dt.datetime(1, 1, 1), dt.datetime(2026, 1, 1)], pa.timestamp("us")),
        pa.array(["a", "b", "=a"], pa.string_view()),
        pa.DictionaryArray.from_arrays([1, 0, 1], pa.array(["a", "b"], pa.string_view())),
    ],
    ids=["int96", "view", "dictionary of views"],
)
def test_kept_columns_keep_their_values(tmp_path, cells):
    table, path = pa.table({"x": [1.0, 2, 4], "kept": cells, "y": [1.0, 2, 4]}), tmp_path / "data"
    if pa.types.is_timestamp(cells.type):
        pq.write_table(table, path, use_deprecated_int96_timestamps=True, store_schema=False)
    else:
        feather.write_feather(table, path)
    model = load(path, features="x").model()
    for out in ("out.csv", "out.parquet"):
        write_predictions(model, open_for(model.encoder, path), tmp_path / out, ["kept"])
    assert pq.read_table(tmp_path / "out.parquet")["kept"].to_pylist() == cells.to_pylist()


def test_a_column_that_the_model_does_not_read_cannot_overrule_its_notation(write, predicted):
    model = load(write(GERMAN), "cost").model()
    with pytest.raises(InputError, match="could be a fraction or in the thousands"):
        predicted(model, "km;version\n12.500;1.2\n")
    assert predicted(model, "km;version\n12.500;1.2\n3.5;2\n") == pytest.approx([1.25, 0.35])


def test_amounts_that_may_have_another_notation_than_their_file_are_refused(write):
    path = write("price,y\n2.850 €,1.5\n950 €,2.25\n")
    with pytest.raises(InputError, match="'price' could set thousands apart"):
        load(path)
    assert load(path, decimal=".").frame.price.tolist() == [2.85, 950]


@pytest.mark.parametrize(
    ("first", "later", "values"),
    [
        ("", "13%", [13, 13]),
        ("0", "855 kg", [0, 855]),
        ("36 months", "lifetime", ["36 months", "lifetime"]),
        ("", "B2", ["(missing)", "B2"]),
        ("", "13:08", None),
    ],
)
def test_the_first_rows_do_not_decide_alone(write, monkeypatch, first, later, values):
    monkeypatch.setattr(kinds, "SAMPLE_ROWS", 10)
    loaded = load(write("x,z,y\n" + f"{first},1,1\n" * 30 + f"{later},2,2\n" * 30))
    assert (loaded.frame.x[[0, 59]].tolist() if "x" in loaded.frame else None) == values


def test_times_of_day_may_be_classes_and_long_durations_levels(write):
    assert load(write("x,y\n1,09:00\n2,14:00\n")).dataset.rows.design.classes == ("09:00", "14:00")
    assert load(write("x,y\n25:00:00,1\n1:00:00,2\n"), categorical="x").frame.x.tolist() == ["25:00:00", "01:00"]


def test_a_missing_value_code_with_a_thousands_mark(write):
    assert load(write('x,y\n1,1.5\n"1,000",2\n3,3\n'), na_values="1,000").frame.x.tolist() == [1, 2, 3]


@pytest.mark.parametrize("kind", [pa.string(), pa.large_string(), pa.string_view()])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"row_group_size": 70},
        {"use_dictionary": False},
        {"use_dictionary": False, "column_encoding": {"town": "DELTA_BYTE_ARRAY"}},
    ],
)
def test_text_in_parquet_means_the_same_however_it_is_stored(tmp_path, kind, options):
    towns, prices = ["Ayr"] * 150 + [None] * 50 + ["Bath", " Ayr"] * 50, ["1,5", "2,25", "10"] * 100
    rows = pa.table({"town": pa.array(towns, kind), "price": pa.array(prices, kind), "y": np.arange(300.0)})
    pq.write_table(rows, tmp_path / "rows.parquet", **options)
    found = load(tmp_path / "rows.parquet").frame
    assert found.price.tolist() == [1.5, 2.25, 10] * 100
    assert found.town.tolist() == [(town or "(missing)").strip() for town in towns]


@pytest.mark.parametrize("cell", ["2026-01-31", "2026-01-31 14", "2026-01-31T14:05:09.25", "2026-01-31 14:05+02:00"])
@pytest.mark.parametrize("others", [[], ["2026/02/01"]])
def test_a_time_is_read_alike_beside_any_other_spelling(cell, others):
    days = to_days(pa.array([cell, *others]), ())[0].as_py()
    assert days == pytest.approx(pd.Timestamp(cell).timestamp() / 86_400, rel=1e-14)


@pytest.mark.parametrize(("other", "value"), [("7", 7), ("NA", None), ("1.200", 1200), ("1 200,5", 1200.5)])
def test_a_decimal_comma_is_read_alike_beside_any_other_spelling(other, value):
    found = to_numbers(pa.array(["-1,25", "1,234", ",5e3", other]), Notation.named(","), ())
    assert found.to_pylist() == [-1.25, 1.234, 500, value]
