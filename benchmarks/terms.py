"""Test deviance and time of automatic terms, beside mgcv's `bam`, EBM and LightGBM.

Every fifth row is a test row. Times are of the fit alone, from a data frame. mgcv needs `Rscript` with that package.
"""

import argparse
import os
import shutil
import subprocess
from collections.abc import Callable
from functools import partial
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
from sklearn.metrics import log_loss, mean_poisson_deviance

import linfold
from benchmarks.data import REAL
from benchmarks.harness import measured, once

Fitted = tuple[float, np.ndarray]
"""Seconds, and the predicted mean of each test row."""

EXPOSURE = "Exposure"
BAM = """
suppressMessages(library(mgcv)); folder <- commandArgs(TRUE)[1]
rows <- read.csv(file.path(folder, "rows.csv"), stringsAsFactors = TRUE); train <- rows[rows$test == 0, ]
term <- function(name, n = length(unique(train[[name]])))
    if (is.factor(train[[name]])) sprintf("s(%s, bs='re')", name) else
    if (n > 3) sprintf("s(%s, k=%d, bs='cr')", name, min(20, n - 1)) else name
terms <- sapply(setdiff(names(rows), c("y", "test", "Exposure")), term); counts <- "Exposure" %in% names(rows)
formula <- reformulate(c(terms, if (counts) "offset(log(Exposure))"), "y")
fit <- function() bam(formula, if (counts) poisson() else binomial(), train, discrete = TRUE, nthreads = THREADS,
    drop.unused.levels = FALSE)
invisible(bam(y ~ 1 + s(x), data = data.frame(x = 1:99, y = sin(1:99)), discrete = TRUE))
seconds <- system.time(model <- fit())[["elapsed"]]
writeLines(format(c(seconds, predict(model, rows[rows$test == 1, ], type = "response")), digits = 12))
"""


def adult() -> pd.DataFrame:
    frame = pd.concat([pd.read_csv(REAL / f"adult_{part}.csv.gz") for part in ("train", "test")])
    return frame.assign(y=frame.pop("income").str.startswith(">"))


def bank() -> pd.DataFrame:
    frame = pd.read_csv(REAL / "bank-full.csv.gz", sep=";")
    return frame.assign(y=frame.y == "yes")


def mammography() -> pd.DataFrame:
    frame = pd.read_csv(REAL / "mammography.csv")
    return frame.assign(y=frame.pop("class") == 1)


def freMTPL2() -> pd.DataFrame:
    frame = pd.read_csv(REAL / "freMTPL2freq.csv.gz").drop(columns="IDpol")
    return frame.assign(y=frame.pop("ClaimNb").clip(upper=4), Exposure=frame.Exposure.clip(upper=1))


def flights() -> pd.DataFrame:
    frame = pd.read_csv(REAL / "flights.csv.gz").dropna(subset="arr_delay")
    columns = ["month", "day", "sched_dep_time", "sched_arr_time", "distance", "carrier", "origin", "dest"]
    return frame[columns].assign(y=frame.arr_delay > 15)


def ours(terms: str, train: pd.DataFrame, test: pd.DataFrame) -> Fitted:
    if EXPOSURE in train:
        seconds, model = measured(
            lambda: linfold.GLM("poisson").fit(linfold.read(train, "y", exposure=EXPOSURE, terms=terms))
        )
        return seconds, model.predict(test)
    seconds, model = measured(lambda: linfold.LogisticRegression().fit(linfold.read(train, "y", terms=terms)))
    return seconds, model.predict_proba(test)[:, 1]


def bam(train: pd.DataFrame, test: pd.DataFrame) -> Fitted:
    if not shutil.which("Rscript"):
        raise ImportError(name="Rscript")
    with TemporaryDirectory() as folder:
        pd.concat([train.assign(test=0), test.assign(test=1)]).to_csv(f"{folder}/rows.csv", index=False)
        command = ["Rscript", "-e", BAM.replace("THREADS", str(os.cpu_count())).replace("\n    ", " "), folder]
        seconds, *means = map(float, subprocess.run(command, capture_output=True, check=True).stdout.split())
    return seconds, np.array(means)


def lightgbm(train: pd.DataFrame, test: pd.DataFrame) -> Fitted:
    """Its defaults, with early stopping on an eighth of the training rows."""
    import lightgbm

    def rows(frame: pd.DataFrame) -> lightgbm.Dataset:
        offset = np.log(frame[EXPOSURE]) + base if EXPOSURE in frame else None
        return lightgbm.Dataset(_features(frame), frame.y, init_score=offset)

    base, stops = (
        np.log(train.y.sum() / train[EXPOSURE].sum()) if EXPOSURE in train else 0,
        np.arange(len(train)) % 8 == 7,
    )
    settings = {"objective": "poisson" if EXPOSURE in train else "binary", "verbose": -1}
    stopping = partial(lightgbm.early_stopping, 50, verbose=False)
    seconds, model = once(
        lambda: lightgbm.train(settings, rows(train[~stops]), 5000, [rows(train[stops])], callbacks=[stopping()])
    )
    return seconds, model.predict(_features(test)) * np.exp(base) * test.get(EXPOSURE, 1)


def ebm(train: pd.DataFrame, test: pd.DataFrame) -> Fitted:
    from interpret.glassbox import ExplainableBoostingClassifier

    seconds, model = once(lambda: ExplainableBoostingClassifier(outer_bags=2, n_jobs=-1).fit(_features(train), train.y))
    return seconds, model.predict_proba(_features(test))[:, 1]


def _features(frame: pd.DataFrame) -> pd.DataFrame:
    return frame.drop(columns=["y", EXPOSURE], errors="ignore")


DATA = {load.__name__: load for load in (adult, bank, mammography, freMTPL2, flights)}
MODELS: dict[str, Callable[[pd.DataFrame, pd.DataFrame], Fitted]] = {
    **{terms: partial(ours, terms) for terms in ("linear", "smooth", "pairs")},
    "mgcv": bam,
    "EBM": ebm,
    "LightGBM": lightgbm,
}
EBM_ROWS = 100_000
"""On more, it takes many minutes."""


def cell(model: str, train: pd.DataFrame, test: pd.DataFrame) -> str:
    if model == "EBM" and len(train) > EBM_ROWS:
        return "not run"
    try:
        seconds, means = MODELS[model](train, test)
    except ImportError as error:
        return f"not installed: {error.name}"
    deviance = mean_poisson_deviance(test.y, means) if EXPOSURE in test else 2 * log_loss(test.y, means)
    return f"{deviance:.4f} ({seconds:.2g})"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.terms", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"some of {', '.join([*DATA, *MODELS])}")
    names = parser.parse_args().names
    models = [name for name in MODELS if name in names] or list(MODELS)
    print(f"| Data | {' | '.join(models)} |\n|---|{'--:|' * len(models)}")
    for name in [name for name in DATA if name in names] or DATA:
        frame = DATA[name]().astype({"y": int})
        frame = frame.astype(dict.fromkeys(frame.select_dtypes("str"), "category"))
        is_test = np.arange(len(frame)) % 5 == 4
        print(
            f"| {name} | {' | '.join(cell(model, frame[~is_test], frame[is_test]) for model in models)} |", flush=True
        )


if __name__ == "__main__":
    main()
