"""Columns with more values than can be listed: hashed, or pooled in bounded memory."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import linfold as lf
from linfold.core import engine
from linfold.core.data.split import Split
from linfold.datasets import pooling
from linfold.datasets.cells import identifiers
from linfold.datasets.prepare import labelled_rows, prepare
from linfold.datasets.schema import profile
from linfold.datasets.schema.inference import infer_schema


def slot(text, slots):
    """FNV-1a and SplitMix64, from their definitions."""
    bits, mask = 0xCBF29CE484222325, 2**64 - 1
    for byte in text.encode():
        bits = (bits ^ byte) * 0x100000001B3 & mask
    bits = bits + 0x9E3779B97F4A7C15 & mask
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 & mask
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB & mask
    return (bits ^ bits >> 31) % slots


@pytest.fixture(scope="module")
def clicks():
    rng = np.random.default_rng(2)
    number = rng.zipf(1.3, 4000) % 5000
    frame = pd.DataFrame({"site": [f"é{at}" for at in number], "ad": number % 700, "x": rng.normal(size=4000)})
    frame["site"] = frame.site.mask(frame.index % 50 == 0)
    return frame.assign(w=rng.uniform(1, 2, 4000), y=np.sin(number) + frame.x + rng.normal(size=4000))


@pytest.fixture
def few_levels(monkeypatch):
    def lower():
        for module in (profile, identifiers, pooling):
            monkeypatch.setattr(module, "MOST_LEVELS", 200)

    return lower


@pytest.mark.parametrize("formula", ["y ~ x + site + ad", "y ~ x * site + ad", "y ~ x + s(site) + ad"])
def test_a_hashed_column_is_the_levels_of_its_hashes(clicks, formula, few_levels, tmp_path):
    few_levels()
    sites, ads = [slot(site, 16) for site in clicks.site.fillna("(missing)")], [slot(str(ad), 8) for ad in clicks.ad]
    by_hand = clicks.assign(site=sites, ad=ads)
    expected = lf.LinearRegression().fit(lf.read(by_hand, formula=formula, categorical=["site", "ad"], weight="w"))
    model = lf.LinearRegression().fit(lf.read(clicks, formula=formula, hash={"site": 16, "ad": 8}, weight="w"))
    assert_allclose(model.coef_, expected.coef_, atol=1e-6)
    assert "site=#15" in model.terms_
    model.save(tmp_path / "model")
    assert "#" not in lf.load(tmp_path / "model").model.encoder.model_dump_json()
    assert_allclose(lf.load(tmp_path / "model").predict(clicks), expected.predict(by_hand), atol=1e-6)
    assert_allclose(lf.load(tmp_path / "model").predict(clicks[:2]), expected.predict(by_hand[:2]), atol=1e-6)
    for suffix in ("sql", "onnx", "csv"):
        with pytest.raises(lf.InputError, match=r"cannot express the term '(site|ad)'"):
            lf.load(tmp_path / "model").export(tmp_path / f"model.{suffix}")


def test_every_format_hashes_alike(clicks, tmp_path, client):
    clicks = clicks.assign(site=clicks.site.mask(clicks.index % 31 == 0, "NA"))
    clicks.assign(ad=clicks.ad.map("{:04}".format)).to_csv(tmp_path / "a.csv", index=False)
    clicks.assign(ad=clicks.ad.map("{:04}".format)).to_parquet(tmp_path / "b.parquet")
    clicks.astype({"ad": float, "site": "category"}).to_parquet(tmp_path / "c.parquet")
    clicks.to_json(tmp_path / "d.jsonl", orient="records", lines=True, double_precision=15)
    expected = lf.Ridge().fit(lf.read(clicks, "y", hash={"site": 64, "ad": 32}))
    for path in tmp_path.iterdir():
        rows = lf.read(path, "y", hash={"site": 64, "ad": 32})
        assert_allclose(lf.Ridge().fit(rows).coef_, expected.coef_, atol=1e-9)
        assert_allclose(np.asarray(expected.predict(rows)), expected.predict(clicks), atol=1e-9)


def test_hashing_with_automatic_terms_batches_and_empty_slots(clicks):
    def rows(frame, **options):
        return lf.read(frame, "y", drop="ad", hash={"site": 512}, **options)

    whole = lf.LinearRegression().fit(rows(clicks))
    batches = lf.LinearRegression().partial_fit(rows(clicks[:2000])).partial_fit(rows(clicks[2000:]))
    assert_allclose(batches.coef_, whole.coef_, atol=1e-8)
    assert lf.LinearRegression().fit(rows(clicks, terms="pairs")).score(clicks, clicks.y) > 0.5
    used = {slot(site, 512) for site in clicks.site.fillna("(missing)")}
    new = next(name for name in map("new{}".format, range(999)) if slot(name, 512) not in used)
    assert whole.predict(clicks.assign(site=new)).mean() == pytest.approx(clicks.y.mean())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"hash": {"site": 1}}, "2 to 16,777,216"),
        ({"hash": "site"}, "for each column"),
        ({"hash": {"y": 4}}, "is the target"),
        ({"hash": {"site": 4}, "features": ["x"]}, "not a feature"),
        ({"hash": {"site": 4}, "base": {"site": "a"}}, "is hashed"),
        ({"categorical": "site"}, "over 200 levels, the limit. Pool them"),
        ({"min_level_count": 1}, "after pooling"),
    ],
)
def test_refusals(clicks, few_levels, options, message):
    few_levels()
    with pytest.raises(lf.InputError, match=message):
        lf.LinearRegression().fit(lf.read(clicks, "y", **options))


def dataset_of(data, **options):
    reading = lf.read(data, "y", **options)
    return prepare(infer_schema(reading.table, reading.roles), Split(0.3), as_classes=False)


@pytest.mark.parametrize(
    "options", [{"max_levels": 90}, {"min_level_count": 4}, {"max_levels": 20, "min_level_count": 2}]
)
@pytest.mark.parametrize("memory", [None, 100_000])
def test_pooling_past_the_limit_keeps_the_same_levels(clicks, few_levels, tmp_path, options, memory):
    for at in range(7):
        clicks[at::7].to_parquet(tmp_path / f"{at}.parquet")
    expected = dataset_of(tmp_path, **options)
    few_levels()
    with engine.limits(memory):
        found = dataset_of(tmp_path, **options)
    (term,), (listed,) = found.rows.design.categorical, expected.rows.design.categorical
    assert term.pools_unseen and not listed.pools_unseen
    assert term.levels == listed.levels
    assert [note for note in found.notes if "Pooled" in note] == [note for note in expected.notes if "Pooled" in note]


def test_a_pooled_model_is_the_same_and_pools_new_values(clicks, few_levels, tmp_path):
    rows = lf.read(clicks, formula="y ~ x * site", max_levels=30, weight="w")
    expected = lf.LinearRegression().fit(rows)
    few_levels()
    (model := lf.LinearRegression().fit(rows)).save(tmp_path / "model")
    assert_allclose(model.summary(), expected.summary(), atol=1e-9)
    rare = clicks[clicks.site == clicks.site.value_counts().index[-1]]
    assert_allclose(lf.load(tmp_path / "model").predict(rare.assign(site="new")), expected.predict(rare))
    assert labelled_rows(rows.table, expected.model_).counts["test"] == len(clicks)
