"""One table, written in every format, gives one model, and each model predicts from every format."""

import csv
import datetime as dt
from contextlib import nullcontext

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import statsmodels.api as sm

import linfold
from linfold.core.data.split import Split
from linfold.core.prediction.model import Model
from linfold.datasets.io.table import open_for
from linfold.datasets.predictions import predict_frame
from tests.datasets.support import load

NUMBERS, LEVELS = ["amount", "count", "member"], ["city", "zone", "flag", "day"]


def generated(seed):
    """A table with every kind of column, and options that cross them with weights, gaps and a split."""
    random = np.random.default_rng(seed)
    rows = int(random.integers(150, 250))
    frame = pd.DataFrame(
        {
            "customer_id": random.permutation(rows) + 1000,
            "amount": (random.lognormal(0, 1, rows) * 10.0 ** random.integers(1, 5)).round(2),
            "count": pd.array(random.integers(-2000, 9000, rows), "Int64"),
            "member": random.random(rows) < 0.4,
            "city": random.choice(["NA", "None", "007", "São Paulo", 'a "b", c; d', "好"], rows),
            "zone": pd.array(random.choice([3, 10, 200], rows), "Int64"),
            "flag": random.random(rows) < 0.5,
            "day": random.choice([dt.date(2026, 1, 1), dt.date(2026, 2, 1)], rows),
            "seen": [dt.time(row % 24, row % 60) for row in range(rows)],
            "w": random.integers(1, 4, rows),
            "household": random.integers(0, 30, rows),
        }
    )
    effects = sum(random.normal(size=9)[pd.factorize(frame[name])[0]] for name in LEVELS)
    frame["y"] = (effects + frame.amount / frame.amount.std() + random.normal(size=rows)).round(4)
    for name in ("city", *random.choice(["amount", "count", "zone"], 2, replace=False)):
        frame[name] = frame[name].mask(random.random(rows) < 0.1)
    options = {"categorical": ["zone", "flag", "day"], "group": "household", "missing": ["impute", "drop"][seed % 2]}
    return frame, options | ({"weight": "w"} if seed % 3 else {"drop": "w"})


def as_text(frame, number, **changes):
    return frame.assign(**{n: frame[n].map(number, na_action="ignore") for n in ("amount", "count", "y")}, **changes)


def german(value):
    return f"{value:,}".translate(str.maketrans(",.", ".,"))


def joined(frame, path):
    path.write_text(frame[:70].to_csv(index=False) + frame[70:].to_csv(index=False), "utf-8")


def folder(frame, path):
    path.mkdir()
    frame[:50].to_parquet(path / "1.parquet")
    frame[50:90].iloc[:, ::-1].to_csv(path / "2.csv", index=False)
    frame[90:].assign(further=1).reset_index(drop=True).to_feather(path / "10.feather")


FILES = {
    "csv": lambda frame, path: frame.to_csv(path, index=False),
    "csv.gz": lambda frame, path: frame.to_csv(path, quoting=csv.QUOTE_ALL),
    "utf-16.tsv": lambda frame, path: frame.to_csv(path, sep="\t", index=False, encoding="utf-16"),
    "german.csv": lambda frame, path: as_text(frame, german).to_csv(path, sep=";", index=False),
    "floats.csv": lambda frame, path: as_text(frame, "{:,}".format, zone=frame.zone.astype(float)).to_csv(path),
    "r.txt": lambda frame, path: frame.to_csv(path, sep="\t", index_label=False),
    "joined.csv": joined,
    "jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True, date_format="iso"),
    "xlsx": lambda frame, path: frame.to_excel(path, index=False),
    "parquet": lambda frame, path: frame.set_axis(frame.index[::-1].tolist()).to_parquet(path, row_group_size=40),
    "categories.parquet": lambda frame, path: frame.astype(dict.fromkeys(LEVELS, "category")).to_parquet(path),
    "polars.feather": lambda frame, path: pl.from_pandas(frame).write_ipc(path),
    "folder": folder,
}
FRAMES = {
    "pandas": lambda frame: frame,
    "categories": lambda frame: frame.astype(dict.fromkeys(LEVELS, "category")),
    "objects": lambda frame: frame.astype(object),
    "polars": pl.from_pandas,
    "arrow": pa.table,
    "dask": lambda frame: dd.from_pandas(frame, 3),
}


def every_format(frame, folder):
    for name, write in FILES.items():
        write(frame, folder / f"data.{name}")
    return {name: folder / f"data.{name}" for name in FILES} | {name: wrap(frame) for name, wrap in FRAMES.items()}


def reference(frame, options, trains):
    """Weighted least squares by statsmodels, for the rows that are complete."""
    weight = frame.w if "weight" in options else pd.Series(1, frame.index)
    design = pd.get_dummies(frame[LEVELS].astype(object), dummy_na=True).astype(float)
    for name in NUMBERS:
        values = frame[name].astype(float)
        design[name], design[f"{name} is missing"] = values.fillna(0) / values.std(), values.isna() * 1.0
    return sm.WLS(frame.y[trains], design[trains], weight[trains]).fit().predict(design).to_numpy()


@pytest.mark.filterwarnings("ignore:.*unseen in training", "ignore:.*rank-deficient")
@pytest.mark.parametrize(("seed", "on_cluster"), [(0, False), (1, False), (2, True)])
def test_every_format_gives_one_model_that_reads_every_format(request, tmp_path, seed, on_cluster):
    frame, options = generated(seed)
    formats, is_complete = every_format(frame, tmp_path), frame.notna().all(axis=1).to_numpy()
    with request.getfixturevalue("client").as_current() if on_cluster else nullcontext():
        loaded = {name: load(data, split=Split(0.25), **options) for name, data in formats.items()}
        models = {name: own.model() for name, own in loaded.items()}
    plain, trains = loaded["pandas"], np.zeros(len(frame), bool)
    trains[plain.block.records[plain.block.part == 0]] = True
    wanted = predict_frame(models["pandas"], frame).prediction.to_numpy()
    assert wanted[is_complete] == pytest.approx(reference(frame, options, trains)[is_complete], abs=1e-8)

    for index, (name, model) in enumerate(models.items()):
        assert loaded[name].dataset.counts == plain.dataset.counts, name
        assert model.predictor.design.slot_names == models["pandas"].predictor.design.slot_names, name
        model.save(tmp_path / "model")
        model = Model.load(tmp_path / "model")
        for other in list(formats)[(index + seed) % 3 :: 3]:  # the three seeds cover every pair
            found = predict_frame(model, open_for(model.encoder, formats[other])).prediction.to_numpy()
            assert found == pytest.approx(wanted, abs=1e-8), (name, other)
    assert plain.dataset.counts["read"] == len(frame)


def test_estimators_read_every_format_alike(tmp_path):
    frame, options = generated(4)
    frame["y"], options = 1 * (frame.y > frame.y.median()), options | {"group": None}
    formats = every_format(frame, tmp_path)
    readings = [linfold.read(data, "y", **options) for data in formats.values()]
    models = [linfold.LogisticRegression().fit(reading) for reading in readings]
    wanted = models[0].predict_proba(frame)
    for name, model, reading in zip(formats, models, readings[::-1], strict=True):
        assert model.predict_proba(reading).compute() == pytest.approx(wanted, abs=1e-6), name
