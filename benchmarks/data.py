"""The inputs of the benchmarks."""

from pathlib import Path

import numpy as np
import pandas as pd

from linfold.datasets.io.synthetic import Synthetic

REAL = Path(__file__).resolve().parents[2] / "shared" / "data" / "real"


def synthetic(rows: int, columns: int, task: str = "regression", classes: int = 2, imbalance: float = 1.0):
    """Row-major features with correlation 0.7^|i−j|, and their target."""
    x, targets, start = np.empty((rows, columns)), [], 0
    for features, target in Synthetic(columns, task, classes, imbalance).blocks(0, rows):
        x[start : start + len(target)] = features
        targets.append(target)
        start += len(target)
    return x, np.concatenate(targets)


def real(name: str, **options) -> pd.DataFrame:
    """A public data set, with its text columns as categories."""
    frame = pd.read_csv(REAL / name, **options)
    return frame.astype(dict.fromkeys(frame.select_dtypes(exclude="number"), "category"))


def ordered_levels(frame: pd.DataFrame) -> pd.DataFrame:
    """Only the levels that occur, so that every library gives them the same coefficients in the same order."""
    return frame.astype(str).astype("category")


def theta(model) -> np.ndarray:
    """Intercepts and coefficients, one row per fitted vector."""
    return np.column_stack([np.atleast_1d(model.intercept_), np.atleast_2d(model.coef_)])


def columns_theta(model) -> np.ndarray:
    return np.vstack([theta(column) for column in model.estimators_])
