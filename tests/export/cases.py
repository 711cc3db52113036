"""Models that have every kind of term, reading and decision rule between them, and new rows to try them on."""

import warnings
from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd

import linfold
from linfold.flows.trained_model import TrainedModel

CITIES = ["Oslo", "oslo", "O'Fallon\\", "'); DROP TABLE data; --", "=1+1", "Orléans", "好瓜", "007"]
ODD = 'odd "name"; --'


def rows(count, seed):
    return _rows(count, seed).copy()


@cache
def _rows(count, seed):
    rng = np.random.default_rng(seed)
    x, z = rng.normal(size=(2, count))
    moments = pd.Timestamp("1968-02-20") + pd.to_timedelta(rng.integers(0, 60 * 365 * 48, count) * 1800, "s")
    frame = pd.DataFrame(
        {
            "x": x,
            "z": np.where(rng.random(count) < 0.1, np.nan, z),
            ODD: rng.normal(size=count).astype(np.float32),
            "size": 10.0 ** rng.integers(0, 5, count),
            "age": rng.integers(18, 40, count),
            "flag": rng.random(count) < 0.4,
            "city": pd.Series(rng.choice(CITIES, count)).mask(rng.random(count) < 0.1),
            "brand": rng.choice(list("abcde"), count, p=[0.4, 0.3, 0.26, 0.02, 0.02]),
            "grade": pd.Series(rng.choice(["low", "mid", "high"], count)).mask(rng.random(count) < 0.1),
            "dose": rng.choice(np.float32([0.1, 0.25, 7]), count),
            "account": rng.choice([2**60, 2**60 + 1, 5], count),
            "when": moments.as_unit("us"),
            "zoned": moments.as_unit("us").tz_localize("UTC"),
            "date": moments.date,
            "clock": moments.time,
            "opened": rng.choice(["2026-01-31", "2026-02-28"], count),
            "years": rng.uniform(0.2, 1, count),
        }
    )
    signal = x + np.sin(2 * z) + (frame["city"] == "Oslo") + (frame["brand"] == "b") * x
    noisy = signal + rng.normal(size=count)
    return frame.assign(
        y=noisy,
        positive=np.exp(noisy / 8),
        claims=rng.poisson(frame["years"] * np.exp(signal / 3)),
        bought=np.where(noisy > 0.5, "yes", "no'"),
        left=noisy + z > 0,
        kind=np.array(list("pqrst"))[np.digitize(noisy + z, [-1.5, -0.3, 0.6, 1.8])],
    )


@cache
def new_rows():
    """With unseen, padded and decomposed levels, new gaps, and values far beyond those of training."""
    frame = rows(60, 1)
    frame.loc[:5, "city"] = ["Lima", "  Oslo ", "Orle\u0301ans", "", "OSLO", "7"]
    frame.loc[4:7, "brand"] = ["z", None, "d", "e"]
    frame.loc[8:11, "x"] = [np.nan, 40, -40, 0]
    frame.loc[12:13, "dose"] = np.float32([0.3, np.nan])
    frame.loc[14:15, ["account", "opened"]] = [[2**60 + 2, "2026-03-31"], [6, None]]
    frame.loc[16, ["when", "zoned", "date", "clock"]] = None
    frame.loc[17, ["when", "age"]] = [pd.Timestamp("2000-02-29 23:59:59.999999"), 21]
    return frame


def fitted(estimator, formula=None, **options):
    return estimator.fit(linfold.read(rows(500, 0), formula=formula, **options)).model_


def with_rule(model, **changes):
    return replace(model, predictor=replace(model.predictor, rule=replace(model.predictor.rule, **changes)))


def linear(formula, **options):
    return lambda: fitted(linfold.LinearRegression(), formula, **options)


def glm(family, link, formula, **options):
    return lambda: fitted(linfold.GLM(family, link=link), formula, **options)


def changed(name, **changes):
    return lambda: with_rule(model(name).model, **changes)


PLAIN = "x + z + city"
CASES = {
    "columns": linear(
        None,
        target="y",
        features=["x", "z", ODD, "flag", "city", "brand", "grade", "dose", "account", "opened"],
        categorical=["dose", "account", "opened"],
        ordinal={"grade": ["low", "mid", "high"]},
        min_level_count=20,
        weight="years",
    ),
    "degree": linear(None, target="y", features=["x", "z", "age", "brand"], degree=3, na_values=["21", "c"]),
    "expressions": linear(
        "y ~ log(size) + sqrt(age) + exp(z) + abs(z) + min(x, z, 1) + max(x, 0) + I(age / size - 2 * z) + log1p(years)"
        " + I(age^-0.5) + I((z > 0) & (x <= 1) | (age == 21)) + I(age != 30) + I(z < 1)"
        " + I(age >= 25) + I(city == 'Oslo')"
        " + cut(log10(size), [1, 3]) + cut(z, [-1, 0.5]) + poly(x, 3) + C(age) + I(age / 2)"
    ),
    "times": linear(
        "y ~ when + year(when) + C(month(date)) + day(when) + C(weekday(zoned)) + hour(zoned) + hour(when) + clock"
    ),
    "interactions": linear("y ~ city * brand + brand:x + z:x + flag:z + cut(age, [21, 30]):brand"),
    "smooths": linear("y ~ s(z) + s(age, increasing=True) + s(x, z) + s(city) + s(x, brand)"),
    "fixed effects": linear("y ~ x | brand + city:flag", categorical="flag"),
    "no effects": lambda: fitted(linfold.Lasso(alpha=100), "y ~ city + brand"),
    "pooled": linear("y ~ x + brand + city:x", max_levels=3),
    "targets": linear(None, target=["y", "positive"], features=["x", "city"]),
    "log-linear": lambda: fitted(linfold.LogLinearRegression(), f"positive ~ {PLAIN}"),
    "exposure": glm("poisson", "log", f"claims ~ {PLAIN}", exposure="years"),
    "offset": glm("poisson", "log", f"claims ~ {PLAIN} + offset(log(years))"),
    "inverse": glm("gamma", "inverse", f"positive ~ {PLAIN}"),
    "logistic": lambda: fitted(linfold.LogisticRegression(), f"bought ~ {PLAIN}"),
    "threshold": changed("logistic", thresholds=np.array([0.23])),
    "first class positive": changed("logistic", code=np.array([[1], [-1]]), bias=np.array([0.7])),
    "probit": changed("logistic", link="probit"),
    "cloglog": changed("logistic", link="cloglog"),
    "no probabilities": changed("logistic", link=None),
    "labels": lambda: fitted(
        linfold.OneVsRestClassifier(linfold.LogisticRegression()), target=["bought", "left"], features=["x", "z"]
    ),
    "label thresholds": changed("labels", thresholds=np.array([0.2, 0.7])),
    "softmax": lambda: fitted(linfold.LogisticRegression(), f"kind ~ {PLAIN}"),
    "costs": changed("softmax", costs=np.abs(np.subtract.outer(range(5), range(5))) * np.arange(1.0, 6)),
    "lda": lambda: fitted(linfold.LinearDiscriminantAnalysis(), "age ~ x + z"),
    "ovr": lambda: fitted(linfold.OneVsRestClassifier(linfold.LogisticRegression()), f"kind ~ {PLAIN}"),
    "ovo": lambda: fitted(linfold.OneVsOneClassifier(linfold.LogisticRegression()), f"kind ~ {PLAIN}"),
    "ovo by votes": changed("ovo", decoding="hamming", bias=np.linspace(-2, 2, 10)),
    "ovo by loss": changed("ovo", decoding="loss"),
    "ovo by distance": changed("ovo", decoding="euclidean"),
    "ecoc": lambda: fitted(linfold.OutputCodeClassifier(linfold.LogisticRegression(), code_size=1.6), "kind ~ x + z"),
    "anomaly": lambda: fitted(linfold.GaussianAnomalyDetector(), features=["x", "z", "age"]),
}


UNEXPORTABLE = {"hashed": linear("y ~ x + city + account", hash={"city": 5, "account": 7})}


@cache
def model(name):
    return TrainedModel((CASES | UNEXPORTABLE)[name]())


def predicted(loaded, frame):
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        return loaded.predict_frame(frame)


def assert_same(found, expected):
    assert list(found.columns) == list(expected.columns)
    for name, cells in expected.items():
        if cells.dtype == float:
            is_share = name.startswith("probability")
            np.testing.assert_allclose(found[name], cells, rtol=1e-9, atol=1e-140 if is_share else 1e-10, err_msg=name)
        else:
            assert found[name].tolist() == cells.tolist(), name
