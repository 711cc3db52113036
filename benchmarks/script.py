"""What a user of pandas and scikit-learn would run in place of the command. It tracks nothing."""

import sys
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
from sklearn import metrics
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder


def read(path: str):
    if path.endswith(".svm"):
        from sklearn.datasets import load_svmlight_file

        return load_svmlight_file(path)
    frame = pd.read_parquet(path) if path.endswith(".parquet") else pd.read_csv(path, engine="pyarrow")
    return frame.drop(columns="y"), frame["y"].to_numpy()


def with_one_hot(model, x):
    """What scikit-learn needs for a frame with levels; it is part of its time."""
    if not isinstance(x, pd.DataFrame) or x.select_dtypes(exclude="number").empty:
        return model
    numbers, levels = make_column_selector(dtype_include="number"), make_column_selector(dtype_exclude="number")
    return make_pipeline(make_column_transformer(("passthrough", numbers), (OneHotEncoder(), levels)), model)


def fit(solver: str, tolerance: float, x, y):
    logistic = LogisticRegression(solver=solver, tol=tolerance, max_iter=5000)
    return with_one_hot(Ridge(solver=solver) if solver == "cholesky" else logistic, x).fit(x, y)


def predict(model, x) -> np.ndarray:
    return model.predict_proba(x) if hasattr(model, "predict_proba") else model.predict(x)


def evaluate(model, x, y) -> dict[str, float]:
    """The main ones among the scores that the command reports."""
    found = predict(model, x)
    if found.ndim == 1:
        return {"rmse": metrics.root_mean_squared_error(y, found), "r2": metrics.r2_score(y, found)}
    ranked = found[:, 1] if found.shape[1] == 2 else found
    return {
        "log_loss": metrics.log_loss(y, found),
        "balanced_accuracy": metrics.balanced_accuracy_score(y, model.classes_[found.argmax(axis=1)]),
        "roc_auc": metrics.roc_auc_score(y, ranked, multi_class="ovr"),
    }


def main(task: str, path: str, stored: str, *rest: str) -> None:
    x, y = read(path)
    model = fit(rest[0], float(rest[1]), x, y) if task == "fit" else joblib.load(stored)
    if task == "fit":
        joblib.dump(model, stored)
    if task == "predict":
        pd.DataFrame(predict(model, x)).add_prefix("p").to_parquet(Path(rest[0]))
    else:
        print(evaluate(model, x, y))


if __name__ == "__main__":
    main(*sys.argv[1:])
