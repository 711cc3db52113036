"""The peers' quickest routes to an answer as accurate as linfold's."""

import os
from collections.abc import Callable
from functools import cache, partial

import numpy as np
from sklearn import linear_model

from benchmarks.data import theta
from benchmarks.harness import Peer


def ladder(run: Callable[[float], object], *tolerances: float) -> list[Callable[[], object]]:
    return [partial(run, tolerance) for tolerance in tolerances]


def logistic(solver: str, tolerance: float, **options):
    return linear_model.LogisticRegression(solver=solver, tol=tolerance, max_iter=5000, **options)


def logistic_peers(fit: Callable, solvers=("newton-cholesky",)) -> list[Peer]:
    """`fit` takes an unfitted model. L-BFGS is left out: it stops on the loss's rounding before 1e-6."""
    return [
        Peer(f"scikit-learn {solver}", ladder(lambda tol, s=solver: fit(logistic(s, tol)), 1e-6, 1e-8, 1e-10))
        for solver in solvers
    ]


def intel_logistic(x, y) -> Peer:
    def run(tolerance: float):
        from sklearnex.linear_model import LogisticRegression

        return theta(LogisticRegression(solver="newton-cg", tol=tolerance, max_iter=5000).fit(x, y))

    return Peer("Intel extension", ladder(run, 1e-6, 1e-8, 1e-10))


def glum(x, y, fit_options: dict | None = None, **options) -> Peer:
    def run(tolerance: float):
        from glum import GeneralizedLinearRegressor

        model = GeneralizedLinearRegressor(gradient_tol=tolerance, max_iter=500, **options)
        return theta(model.fit(x, y, **(fit_options or {})))

    return Peer("glum", ladder(run, 1e-5, 1e-7, 1e-9, 1e-11))


def dask_ml(path, classify: bool, tolerance: float):
    import dask.dataframe as dd
    from dask_ml.linear_model import LinearRegression, LogisticRegression

    frame = dd.read_parquet(path).persist()  # or fused partitions would not match their lengths
    x, y = (part.to_dask_array(lengths=True).persist() for part in (frame.drop(columns="y"), frame["y"]))
    return theta((LogisticRegression if classify else LinearRegression)(solver="newton", tol=tolerance).fit(x, y))


@cache
def _spark():
    from pyspark.sql import SparkSession

    os.environ["SPARK_LOCAL_IP"] = "127.0.0.1"
    builder = SparkSession.builder.master("local[*]").config("spark.driver.memory", "8g")
    for key in ("host", "bindAddress"):
        builder = builder.config(f"spark.driver.{key}", "127.0.0.1")
    session = builder.config("spark.ui.enabled", "false").config("spark.ui.showConsoleProgress", "false").getOrCreate()
    session.sparkContext.setLogLevel("ERROR")
    return session


def spark_peer(path, classify: bool) -> Peer:
    def run(tolerance: float):
        from pyspark.ml import classification, feature, regression

        frame = _spark().read.parquet(str(path))
        frame = feature.VectorAssembler(inputCols=frame.columns[:-1], outputCol="features").transform(frame)
        kind = classification.LogisticRegression if classify else regression.LinearRegression
        model = kind(labelCol="y", tol=tolerance, maxIter=1000).fit(frame)
        return np.r_[model.intercept, model.coefficients.toArray()][None]

    try:
        _spark()  # starting Java is not part of the time
    except ImportError, RuntimeError:
        return Peer("Spark (needs pyspark and Java)", [partial(__import__, "pyspark.absent")])
    return Peer("Spark", ladder(run, 1e-13))
