"""Text as people and spreadsheets save it gives the clean file's rows, or a message that names the cause."""

import bz2
import csv
import gzip
import io
import lzma
import zipfile

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from linfold import InputError
from linfold.core import engine
from linfold.core.data.split import Split
from linfold.datasets.io.formats import lines
from linfold.datasets.io.table import open_table
from tests.datasets.support import assert_same_rows, load, people

PEOPLE = people()
CLEAN = PEOPLE.to_csv(index=False)
HEADER, BODY = CLEAN.split("\n", 1)
EUROPEAN = PEOPLE.to_csv(index=False, sep=";", decimal=",")


def zipped(data):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("data.csv", data)
    return buffer.getvalue()


SAVED = {
    "decimal commas": EUROPEAN,
    "quoted decimal commas": PEOPLE.to_csv(index=False, decimal=","),
    "thousands": PEOPLE.assign(income=PEOPLE.income.map("{:,.2f}".format)).to_csv(index=False),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "spaces": PEOPLE.to_csv(index=False, sep=" "),
    "aligned": PEOPLE.assign(city='"' + PEOPLE.city + '"').to_string(index=False),
    "all quoted": PEOPLE.to_csv(index=False, quoting=csv.QUOTE_ALL),
    "byte order mark": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "cp1252": EUROPEAN.encode("cp1252"),
    "decomposed accents": CLEAN.replace("ç", "c\u0327"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.rstrip(),
    "titles": "Report on y, by city\nExported 2026-01-01\n\n" + CLEAN,
    "padded titles": "Report,,,\ntarget,y,,\n,,,\n" + CLEAN,
    "separator hint": "sep=;\n" + EUROPEAN,
    "blank rows": CLEAN.replace("no\n", "no\n\n  \n,,,\n"),
    "padding": CLEAN.replace(",", " , "),
    "padded quotes": PEOPLE.to_csv(index=False, quoting=csv.QUOTE_NONNUMERIC).replace(",", ", "),
    "delimiter after each row": HEADER + "\n" + BODY.replace("\n", ",\n"),
    "delimiter after the header": HEADER + ",\n" + BODY,
    "index of pandas": PEOPLE.to_csv(),
    "target in capitals": HEADER.replace(",y", ",Y") + "\n" + BODY,
    "empty column": PEOPLE.assign(remarks="").to_csv(index=False),
    "json lines": PEOPLE.to_json(orient="records", lines=True),
}


@pytest.mark.parametrize("style", SAVED)
def test_any_style_gives_the_clean_rows(write, style):
    loaded = load(write(SAVED[style]))
    assert_same_rows(loaded, PEOPLE)
    assert loaded.dataset.counts == {"read": 60, "train": 60, "test": 0, "dropped": 0}


@pytest.mark.parametrize(
    ("suffix", "compress"),
    [
        ("gz", gzip.compress),
        ("bz2", bz2.compress),
        ("xz", lzma.compress),
        ("zip", zipped),
        ("zst", lambda data: pa.compress(data, "zstd", asbytes=True)),
    ],
)
def test_compressed_files_are_read_whole_or_not_at_all(write, suffix, compress):
    packed = compress(CLEAN.encode())
    assert_same_rows(load(write(packed, f"data.csv.{suffix}")), PEOPLE)
    with pytest.raises(InputError, match=rf"cut\.csv\.{suffix} is cut short"):
        load(write(packed[:-20], f"cut.csv.{suffix}"))


def test_a_file_without_a_header_takes_names(write):
    path = write(BODY)
    assert_same_rows(load(path, columns=list(PEOPLE)), PEOPLE)
    assert_same_rows(load(write(CLEAN, "named.csv"), columns=list(PEOPLE)), PEOPLE)
    assert_same_rows(load(write("a,b,c,d\n" + BODY, "renamed.csv"), columns=list(PEOPLE), skip_rows=1), PEOPLE)
    with pytest.raises(InputError, match=r"no header that names 'y'.*columns="):
        load(path)
    with pytest.raises(InputError, match="columns= gives 2 names"):
        load(path, columns=["a", "y"])


def test_a_value_is_not_taken_for_the_header(write):
    with pytest.raises(InputError, match="has no column 'yes'"):
        load(write(CLEAN), target="yes")


@pytest.mark.parametrize(("last", "value"), [("1.5", 1.5), ("", 4999.5), ("NA", 4999.5), (" ? ", 4999.5)])
def test_integers_then_a_fraction_or_a_gap_are_numbers(write, last, value):
    body = "".join(f"{i},{i % 7}\n" for i in range(10_000))
    assert load(write(f"x,y\n{body}{last},1\n")).frame.x.tolist() == [*range(10_000), value]


def test_a_column_that_starts_blank_may_turn_out_to_be_text(write):
    loaded = load(write("x,note,y\n" + "1,,2\n" * 10_050 + "2,late,3\n"))
    assert loaded.dataset.rows.design.categorical[0].levels == ("late", "(missing)")


@pytest.mark.parametrize("cell", ["oops", '"1.234,5"', "#DIV/0!", "12 kg", "inf"])
def test_a_stray_cell_is_named(write, cut_into, cell):
    cut_into(300)
    rows = [f"{i}.5,{i}\n" for i in range(200)]
    rows[150] = f"{cell},1\n"
    with pytest.raises(InputError) as error:
        load(write("x,y\n" + "".join(rows)))
    assert f"data.csv, row 151, column 'x': {cell.strip(chr(34))!r}" in str(error.value)


def test_numbers_after_many_rows_of_a_word_never_become_levels(write):
    path = write("x,y\n" + "pending,1\n" * 10_050 + "".join(f"{i}.5,2\n" for i in range(100)))
    with pytest.raises(InputError, match="row 1, column 'x': 'pending' is not a number"):
        load(path)
    assert load(path, na_values="pending").frame.x.mean() == 50


def test_totals_are_noticed_in_a_column_that_is_not_used(write):
    with pytest.raises(InputError, match="row of totals"):
        load(write("id,x,y\n" + "1,2,3\n" * 9 + "Total,18,27\n"), drop="id")


@pytest.mark.parametrize("spelling", ["Yes", "yes.", "ｙｅｓ"])
def test_labels_that_differ_only_in_spelling_are_pointed_out(write, spelling):
    assert (
        "both {!r} and {!r}".format(*sorted([spelling, "yes"])) in load(write(CLEAN.replace("yes", spelling, 1))).notes
    )


@pytest.mark.parametrize(("cells", "mark", "values"), [("1,234;12", ",", [1.234, 12]), ("1.234;12", ",", [1234, 12])])
def test_a_thousand_or_a_fraction_needs_the_decimal_mark(write, cells, mark, values):
    path = write("x;y\n" + "".join(f"{cell};1\n" for cell in cells.split(";")))
    with pytest.raises(InputError, match="--decimal"):
        load(path)
    assert load(path, decimal=mark).frame.x.tolist() == values


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("1,2,Paris\n", "line 32 has 3 fields, not 4"),
        ("1,2,Paris,no,5\n", "line 32 has 5 fields, not 4"),
        ('1,2,Paris,"no\n', "line 32: a quote is not closed"),
        ('1,2,Paris,"no\n3,4,Paris,"no"\n', "line 32: a quote is not closed"),
    ],
)
@pytest.mark.parametrize("size", [100, 10**6])
def test_a_broken_line_is_named(write, cut_into, size, line, message):
    cut_into(size)
    rows = CLEAN.splitlines(keepends=True)
    with pytest.raises(InputError, match=rf"data\.csv, {message}"):
        load(write("".join([*rows[:31], line, *rows[31:]])))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN + "150000,2900,Total,\n", "row of totals"),
        (HEADER + "\n", "no rows"),
        ("", "is empty"),
        ("x,x,y\n1,2,3\n", "2 columns named 'x'"),
        ("x,Y,Y\na,b,c\n", "Did you mean 'Y'"),
        (b"PK\x03\x04 and so on", "workbook"),
        ('[{"x": 1, "y": 2}]', "one JSON array"),
        ('{"x": 1, "y": 2}\n{"x": 1, "y"', "line 2 is not valid JSON Lines"),
        ("1 1:2\n-1 2:3 4\n", "line 2 is not a label followed by index:value"),
        ("1 1:2\n\n-1 2:3 2:4\n", "line 3 gives an index twice"),
    ],
)
def test_unusable_files_are_explained(write, content, message):
    with pytest.raises(InputError, match=message):
        load(write(content))


def test_an_accent_past_the_first_megabyte_asks_for_the_encoding(write):
    path = write("x,city,y\n" + "1,Paris,2\n" * 110_000 + "2,Köln,3\n", encoding="cp1252")
    with pytest.raises(InputError, match="--encoding"):
        load(path)
    assert load(path, encoding="cp1252").dataset.rows.design.categorical[0].levels == ("Köln", "Paris")


@given(st.lists(st.text('a,"\n\r', max_size=6), min_size=1, max_size=25), st.integers(5, 60), st.booleans())
@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=60)
def test_byte_ranges_respect_quoted_line_breaks(write, cut_into, cells, size, quote_all):
    cut_into(size)
    text = io.StringIO()
    rows = [["note", "y", "more"], *([cell, index, cell[::-1]] for index, cell in enumerate(cells))]
    csv.writer(text, quoting=csv.QUOTE_ALL if quote_all else csv.QUOTE_MINIMAL).writerows(rows)
    pieces = open_table(write(text.getvalue()), target=["y"]).scan(["note"])
    assert [cell for piece in pieces for batch in piece.read_here() for cell in batch["note"].to_pylist()] == cells


@pytest.mark.parametrize("name", ["data.csv", "data.csv.gz"])
def test_partitions_change_neither_rows_nor_split(tmp_path, cut_into, monkeypatch, name):
    frame = people(400).assign(city=lambda f: f.city.str.replace(" ", ",\n")).sort_values("y")
    frame.to_csv(tmp_path / name, index=False)
    whole = load(tmp_path / name, split=Split(0.2, cv=3))
    cut_into(700)
    monkeypatch.setattr(lines, "CHUNK_BYTES", 250)
    cut = load(tmp_path / name, split=Split(0.2, cv=3))
    assert len(cut.blocks) > 30
    assert_same_rows(cut, frame.reset_index(drop=True))
    assert cut.block.part.tolist() == whole.block.part.tolist()
    assert cut.block.records.tolist() == list(range(400))


def test_text_is_parsed_once_even_past_the_memory_limit(write, cut_into):
    cut_into(500)
    path = write(CLEAN)
    with engine.limits(memory=2000):
        rows = load(path).dataset.rows
    path.unlink()
    assert rows.fold(lambda block: block.dense[:, 1].sum(), "sum") == PEOPLE.age.sum()


@pytest.mark.parametrize("zero_based", [True, False])
def test_libsvm_matches_scikit_learn(tmp_path, cut_into, zero_based):
    from sklearn.datasets import dump_svmlight_file

    cut_into(200)
    random = np.random.default_rng(0)
    x, y = random.integers(-9, 9, (50, 8)) / 4 * (random.random((50, 8)) < 0.3), random.choice([-1, 1], 50)
    dump_svmlight_file(x, y, str(tmp_path / "data"), zero_based=zero_based, comment="a, b", query_id=y + 2)
    loaded = load(tmp_path / "data", target=None, classes=True)
    assert np.array_equal(loaded.block.sparse.toarray(), x)
    assert loaded.frame.y.tolist() == y.tolist()


@pytest.mark.parametrize(
    ("name", "target", "options", "rows", "numbers", "levels"),
    [
        ("real/bank-full.csv.gz", "y", {}, 45_211, 7, 9),
        ("real/winequality-red.csv", "quality", {}, 1_599, 11, 0),
        ("real/adult.data.gz", "y", {"columns": [*"abcdefghijklmn", "y"]}, 32_561, 6, 8),
        ("textbook/watermelon_3.0.csv", "好瓜", {}, 17, 2, 6),
        ("real/flights.csv.gz", "arr_delay", {}, 336_776, 13, 4),
        ("real/a9a.gz", None, {}, 32_561, 0, 0),
    ],
)
def test_real_files_need_only_their_target(shared, name, target, options, rows, numbers, levels):
    dataset = load(shared / name, target, **options).dataset
    assert dataset.counts["read"] == rows
    assert (len(dataset.encoder.numbers), len(dataset.encoder.categorical)) == (numbers, levels)


def test_real_numbers_match_pandas(shared):
    path = shared / "real/winequality-red.csv"
    assert_same_rows(load(path, "quality"), pd.read_csv(path, sep=";"))
