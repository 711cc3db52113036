"""Roles, levels, missing values and splits, and that only training rows shape the encoding."""

from fractions import Fraction

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from linfold import InputError
from linfold.core.block import BLOCK_BYTES
from linfold.core.data.split import Split
from linfold.core.design.encoder import Encoder
from linfold.datasets.io.table import open_for, open_table
from linfold.datasets.learning import find_label
from linfold.datasets.prepare import labelled_rows
from linfold.datasets.schema.inference import infer_schema
from linfold.datasets.schema.roles import Roles
from tests.datasets.support import assert_same_rows, load, people

PEOPLE = people()
GAPPY = PEOPLE.assign(income=PEOPLE.income.mask(PEOPLE.index % 4 == 0), city=PEOPLE.city.mask(PEOPLE.index == 1))


def test_identifiers_and_times_are_left_out_unless_named(write):
    days = pd.date_range("1970-01-01", periods=60, freq="12h")
    frame = PEOPLE.assign(id=[f"c-{i}" for i in range(60)], at=days, day=days.strftime("%d/%m/%Y"))
    for data in (frame, write(frame.to_csv(index=False))):
        loaded = load(data)
        assert_same_rows(loaded, PEOPLE)
        assert "Left out 'id'" in loaded.notes
        assert "Left out 'at', 'day'" in loaded.notes
        named = load(data, features=["id", "at"]).frame
        assert (named["at"].tolist(), named.id.tolist()) == (list(np.arange(60) / 2), frame.id.tolist())
        with pytest.raises(InputError, match="'01/01/1970' is not a date with the year first"):
            load(data, time="day")


def test_numeric_levels_match_by_value_and_sort_as_numbers(write):
    loaded = load(write("zone,y\n10,1\n2.0,2\n002,3\n,4\n2.50,5\n"), categorical="zone")
    assert loaded.dataset.rows.design.categorical[0].levels == ("2", "2.5", "10", "(missing)")
    assert loaded.frame.zone.tolist() == ["10", "2", "2", "(missing)", "2.5"]


def test_the_bins_of_pandas_are_levels():
    frame = pd.DataFrame({"x": pd.cut([1, 5, 9], [0, 4, 10]), "y": [1, 2, 3]})
    assert load(frame).frame.x.tolist() == ["(0, 4]", "(4, 10]", "(4, 10]"]


def test_booleans_and_ordered_levels_are_numbers(write):
    path = write("size,member,y\nM,TRUE,1\nL,false,2\nS,True,3\n")
    frame = load(path, ordinal={"size": ["S", "M", "L"]}).frame
    assert (frame["size"].tolist(), frame.member.tolist()) == ([1, 2, 0], [1, 0, 1])
    with pytest.raises(InputError, match="row 2, column 'size': 'L' is not one of the ordered levels S, M"):
        load(path, ordinal={"size": ["S", "M"]})


def test_wide_columns_of_levels_go_last():
    rows = np.arange(1200)
    frame = pd.DataFrame({"widest": rows % 400, "wide": rows % 300, "b": rows % 9, "a": rows % 2, "y": rows})
    loaded = load(frame, categorical=["a", "b", "wide", "widest"])
    assert [column.name for column in loaded.dataset.rows.design.categorical] == ["b", "a", "wide", "widest"]
    assert_same_rows(loaded, frame.astype(dict.fromkeys(["a", "b", "wide", "widest"], str)))


@pytest.mark.parametrize("form", ["csv", "parquet", "parquet with NaN"])
def test_gaps_get_the_weighted_mean_of_training_rows(tmp_path, cut_into, form):
    cut_into(400)
    frame, path = GAPPY.assign(w=np.arange(60)), tmp_path / "data"
    if form == "csv":
        frame.to_csv(path, index=False)
    else:
        table = pa.table(frame)
        pq.write_table(table if form == "parquet" else table.set_column(0, "income", [frame.income.values]), path, 9)
    loaded = load(path, split=Split(0.3), weight="w")
    known = frame[(loaded.block.part == 0) & frame.income.notna()]
    mean = np.average(known.income, weights=known.w)
    assert loaded.frame.income.tolist() == pytest.approx(frame.income.fillna(mean).tolist(), rel=1e-14)
    assert loaded.frame["income=(missing)"].tolist() == frame.income.isna().tolist()


def test_gaps_can_be_dropped_or_refused(write):
    path = write(GAPPY.assign(y=GAPPY.y.mask(GAPPY.index == 2)).to_csv(index=False))
    loaded = load(path, missing="drop")
    kept = GAPPY.drop(index=2).dropna()
    assert_same_rows(loaded, kept.reset_index(drop=True))
    assert loaded.block.records.tolist() == kept.index.tolist()
    assert loaded.dataset.counts == {"read": 60, "train": 43, "test": 0, "dropped": 17}
    with pytest.raises(InputError, match="row 1, column 'income': the value is missing"):
        load(path, missing="error")


def test_further_spellings_of_missing(write):
    frame = pd.DataFrame({"x": [1, -999, 3], "c": ["a", "unknown", "a"], "y": [1, 2, 3]})
    for data in (frame, write(frame.to_csv(index=False))):
        assert load(data, na_values=["-999", "unknown"]).frame.iloc[1].tolist() == [2, 1, "(missing)", 2]


def test_na_is_a_label_where_the_source_or_the_user_says_so(write):
    frame = pd.DataFrame({"x": [1, 2, 3], "y": ["EU", "NA", "AS"]})
    path = write(frame.to_csv(index=False))
    assert "Dropped 1 row" in load(path).notes
    assert load(frame).frame.y.tolist() == load(path, categorical="y").frame.y.tolist() == ["EU", "NA", "AS"]


def test_levels_and_pools_come_from_training_rows():
    cities = np.repeat([f"c{i:02}" for i in range(30)], np.arange(30) // 6 + 1)
    frame = pd.DataFrame({"city": cities, "y": np.arange(len(cities))})
    loaded = load(frame, split=Split(0.5))
    counts = frame.city[loaded.block.part == 0].value_counts()
    assert loaded.dataset.rows.design.categorical[0].levels == tuple(sorted(counts.index)) != tuple(np.unique(cities))
    assert f"'city' to {(~frame.city.isin(counts.index)).sum()} rows with a level unseen" in loaded.notes

    pooled = load(frame, split=Split(0.5), min_level_count=2).frame.city
    rows = frame.city.map(counts).fillna(0)
    assert pooled.tolist() == np.select([rows >= 2, rows == 1], [cities, "(other)"], "(unseen)").tolist()
    assert load(frame, max_levels=2).dataset.rows.design.categorical[0].levels == ("c24", "c25", "(other)")


def test_a_plain_table_takes_one_profile_and_parquet_skips_its_numbers(tmp_path):
    frame, path = people(400), tmp_path / "data.parquet"
    frame.to_csv(tmp_path / "data.csv", index=False)
    assert load(tmp_path / "data.csv", split=Split(0.2, cv=5)).passes == ["profile"]

    frame.assign(income=np.inf).to_parquet(path)
    assert infer_schema(open_table(path), Roles(["y"])).targets[0].labels == ("no", "yes")
    with pytest.raises(InputError, match="row 1, column 'income': 'inf' is infinite"):
        load(path)


def test_weights_offsets_and_exposure():
    frame = pd.DataFrame({"x": [1, 2], "w": [0, 2], "o": [1.0, -1], "e": [1, np.e], "y": [0, 3]})
    block = load(frame, weight="w", offset="o", exposure="e").block
    assert (block.dense.tolist(), block.weight.tolist(), block.offset.tolist()) == ([[1], [2]], [0, 2], [1, -1])
    assert block.exposure.tolist() == [1, np.e]
    for roles, message in (
        ({"weight": "o"}, "row 2, column 'o': '-1.0' is negative"),
        ({"exposure": "w"}, "row 1, column 'w': '0' is not positive"),
        ({"offset": "gap"}, "row 2, column 'gap': the value is missing, and only features are imputed"),
    ):
        with pytest.raises(InputError, match=message):
            load(frame.assign(gap=[1, None]), **roles)


def test_polynomial_terms():
    from sklearn.preprocessing import PolynomialFeatures

    reference = PolynomialFeatures(3, include_bias=False).fit(PEOPLE[["income", "age"]])
    loaded = load(PEOPLE, degree=3)
    assert loaded.dataset.rows.design.dense == tuple(n.replace(" ", "*") for n in reference.get_feature_names_out())
    assert loaded.block.dense == pytest.approx(reference.transform(PEOPLE[["income", "age"]]), rel=1e-15)
    tenth = load(PEOPLE, features="income", degree=10).frame["income^10"]
    assert tenth.tolist() == pytest.approx([float(Fraction(x) ** 10) for x in PEOPLE.income], rel=2.3e-16)


@pytest.mark.parametrize(
    ("labels", "positive"),
    [
        (["no", "yes", "yes"], "yes"),
        ([-1, 1, 1], 1),
        ([False, True, True], True),
        ([0, 2, 2], 0),
        (["fraud", "ok", "ok"], "fraud"),
    ],
)
def test_the_positive_label_is_the_true_like_or_the_rarer_one(labels, positive):
    frame = pd.DataFrame({"x": [1, 2, 3], "y": labels})
    design = load(frame, classes=True).dataset.rows.design
    assert design.classes[design.positive] == positive
    assert load(frame, classes=True, positive=str(labels[0])).dataset.rows.design.positive == 0
    with pytest.raises(InputError, match="no label '7'"):
        find_label(design.classes, "7")


def test_several_targets():
    frame = pd.DataFrame({"x": [1, 2, 3], "a": ["no", "yes", "yes"], "b": [5, 7, 7], "c": [0.5, 1, 2]})
    labelled = load(frame, ["a", "b"])
    assert labelled.block.target.tolist() == [[0, 1], [1, 0], [1, 0]]
    assert [target.labels for target in labelled.dataset.encoder.targets] == [("no", "yes"), (7, 5)]
    assert load(frame, ["c", "b"]).block.target.tolist() == [[0.5, 5], [1, 7], [2, 7]]


def test_a_class_that_chance_would_keep_from_training_is_not_split():
    frame = pd.DataFrame({"x": np.arange(40), "y": [*"abcdefghij", *"z" * 30]})
    rows = load(frame, split=Split(0.5)).dataset.rows
    assert rows.split.unsplit
    assert rows.counts.tolist() == [[1] * 10 + [15], [0] * 10 + [15]]


def test_a_group_stays_on_one_side_in_any_file(tmp_path):
    frame = people(300).assign(customer=np.arange(300) % 50)
    frame[:150].to_parquet(tmp_path / "a.parquet")
    frame[150:].astype({"customer": float}).to_csv(tmp_path / "b.csv", index=False)
    parts = pd.Series(load(tmp_path, split=Split(0.3, cv=2), group="customer").block.part)
    assert set(parts) == {0, 1, 2}
    assert (parts.groupby(frame.customer).nunique() == 1).all()
    with pytest.raises(InputError, match="'customer' has too few different values"):
        load(frame.assign(customer=1), split=Split(0.3), group="customer")


@pytest.mark.parametrize("spelling", [None, "%Y-%m-%d", "%Y/%m/%d %H:%M", "%Y-%m-%dT%H:%M:%S.%f+01:00", "%Y%m%d"])
def test_the_latest_rows_are_held_out(write, cut_into, spelling):
    cut_into(500)
    order = np.random.default_rng(0).permutation(60)
    frame = PEOPLE.assign(at=pd.date_range("2026-01-01", periods=60)[order])
    data = frame if spelling is None else write(frame.to_csv(index=False, date_format=spelling))
    assert load(data, split=Split(0.25, cv=2, by_time=True), time="at").block.part.tolist() == list(order // 15)


def test_separate_test_data_is_encoded_like_the_training_data():
    test = pd.DataFrame({"y": ["no", "yes"], "city": ["Rome", "Paris"], "age": [None, 30], "income": [1, 2]})
    loaded = load(PEOPLE, split=Split(0.2), test=test)
    assert loaded.block.part.tolist() == [0] * 60 + [1] * 2
    assert loaded.frame.iloc[60].tolist() == [1, pytest.approx(PEOPLE.age.mean()), "(unseen)", "no"]
    with pytest.raises(InputError, match="labels in 'y' that training never saw: 'maybe'"):
        load(PEOPLE, test=test.assign(y="maybe"))

    model = load(PEOPLE).model()
    later = labelled_rows(open_for(model.encoder, test), model)
    assert later.counts == {"read": 2, "train": 0, "test": 2, "dropped": 0}
    assert later.rows.fold(lambda block: block.dense[:, 1].sum(), "sum") == pytest.approx(PEOPLE.age.mean() + 30)


@pytest.mark.parametrize(
    ("roles", "message"),
    [
        ({"features": ["age", "y"]}, "both the target and a feature"),
        ({"drop": "agee"}, "Did you mean 'age'"),
        ({"features": "age", "categorical": "city"}, "'city' is not a feature"),
        ({"drop": ["age", "income", "city"]}, "no feature columns"),
        ({"degree": 500}, "limit is 100,000"),
        ({"drop": "city", "max_levels": 3}, "no levels to pool"),
        ({"classes": False}, "holds text"),
        ({"target": "income", "classes": True}, "over 1,000 different values"),
        ({"target": "city", "positive": "Paris"}, "two classes"),
    ],
)
def test_roles_that_cannot_apply(roles, message):
    with pytest.raises(InputError, match=message):
        load(people(1200), **roles)


@pytest.mark.parametrize("labels", [[True, False], [1, 2], [1.0, 2.0], ["1", "2"]])
def test_an_encoder_survives_json(labels):
    encoder = load(GAPPY.assign(y=labels * 30), classes=True, degree=2, max_levels=2).dataset.encoder
    restored = Encoder.model_validate_json(encoder.model_dump_json())
    assert restored.design == encoder.design
    assert {type(label) for label in restored.design.classes} == {type(labels[0])}


def test_products_do_not_swell_a_block():
    frame = pd.DataFrame(np.random.default_rng(0).random((5000, 13))).add_prefix("x").rename(columns={"x12": "y"})
    loaded = load(frame, degree=4)
    assert max(block.dense.nbytes for block in loaded.blocks) < 1.1 * BLOCK_BYTES
    assert np.array_equal(loaded.block.records, np.arange(5000))
    assert np.array_equal(loaded.frame["x0*x1"], frame.x0 * frame.x1)
