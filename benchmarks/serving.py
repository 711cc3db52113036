"""Times the prediction of one row by a loaded model, beside a scikit-learn pipeline with the same coefficients."""

import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import pandas as pd
from sklearn.compose import make_column_transformer
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import linfold
from benchmarks.harness import relative_error
from benchmarks.terms import flights

ROWS = 25
TARGET = 10


def tables() -> Iterator[tuple[str, pd.DataFrame]]:
    yield "flights", flights().astype({"y": float})
    rng = np.random.default_rng(0)
    for levels in (100, 445_000):
        frame = pd.DataFrame(rng.normal(size=(max(levels, 10_000), 6)), columns=[*"abcde", "y"])
        yield f"5 numbers, {levels:,} levels", frame.assign(shop=[f"shop {row % levels}" for row in frame.index])


def pipeline_like(model: Any, features: pd.DataFrame) -> Any:
    """It is given the coefficients, so that the answers can be compared."""
    text = list(features.select_dtypes("str"))
    encoder = OneHotEncoder(handle_unknown="ignore", feature_name_combiner="{}={}".format)
    columns = make_column_transformer((encoder, text), remainder="passthrough", verbose_feature_names_out=False)
    ridge, coef = Ridge(), dict(zip(model.terms_, model.coef_, strict=True))
    ridge.coef_ = np.array([coef[name] for name in columns.fit(features).get_feature_names_out()])
    ridge.intercept_ = model.intercept_
    return make_pipeline(columns, ridge)


def timed(predict: Callable[[Any], Any], rows: Sequence[Any]) -> tuple[float, list[float]]:
    """The median microseconds of processor time for a row, after one call that is not timed, and the answers."""
    predict(rows[0])
    times, answers = [], []
    for row in rows:
        start = time.process_time()
        answers.append(predict(row)[0])
        times.append(time.process_time() - start)
    return 1e6 * median(times), answers


def main() -> None:
    print("| Model | Row given as | linfold (µs) | Pipeline (µs) | Ratio | Target |\n|---|---|--:|--:|--:|---|")
    for name, frame in tables():
        features = frame.drop(columns="y")
        with tempfile.TemporaryDirectory() as folder:
            reading = linfold.read(frame, "y", categorical=list(features.select_dtypes("str")))
            linfold.Ridge().fit(reading).save(Path(folder, "model"))
            model = linfold.load(Path(folder, "model"))
        frames = [features.iloc[[row]] for row in np.linspace(0, len(frame) - 1, ROWS, dtype=int)]
        theirs, expected = timed(pipeline_like(model, features).predict, frames)
        for form, rows in {"dictionary": [row.to_dict("records")[0] for row in frames], "frame": frames}.items():
            ours, found = timed(model.predict, rows)
            ratio = f"{theirs / ours:.0f}×" if relative_error(found, expected) < 1e-9 else "none: the answers differ"
            verdict = f"{TARGET}×{' missed' * (theirs / ours < TARGET)}"
            print(f"| {name} | {form} | {ours:,.0f} | {theirs:,.0f} | {ratio} | {verdict} |", flush=True)


if __name__ == "__main__":
    main()
