"""The main workloads."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
from sklearn import discriminant_analysis, linear_model, multiclass
from sklearn.neighbors import NearestNeighbors

import linfold
from benchmarks import peers
from benchmarks.data import REAL, columns_theta, real, synthetic, theta
from benchmarks.harness import Benchmark, Peer, share_differing
from linfold.core.block import Block
from linfold.core.data.rows import Rows
from linfold.core.design.design_info import DesignInfo, number_terms
from linfold.core.sampling.comparison import Distance
from linfold.core.sampling.neighbours import Chunks, with_positions

TALL, MANY_CLASSES = (2_000_000, 100), (450_000, 56, "classes", 24)
SMALL_FITS = 2000
WITH_MANY_CLASSES = 1e-7
"""The first of scikit-learn's tolerances to try there. 1e-6 leaves its coefficients off by 4e-6 or more."""


def least_squares() -> Iterator[Benchmark]:
    x, y = synthetic(*TALL)

    def bare_gram():
        x.T @ x
        return answer

    answer = theta(linfold.LinearRegression().fit(x, y))
    yield Benchmark(
        "Least squares, 2M × 100",
        lambda: theta(linfold.LinearRegression().fit(x, y)),
        [
            Peer("scikit-learn `Ridge`", [lambda: theta(linear_model.Ridge(0, solver="cholesky").fit(x, y))]),
            Peer("bare XᵀX, no fit", [bare_gram]),
        ],
        1e-10,
    )
    lasso = peers.ladder(lambda tol: theta(linear_model.LassoCV(tol=tol).fit(x, y)), 1e-8, 1e-11)
    yield Benchmark(
        "Lasso, 5 folds × 100 penalties", lambda: theta(linfold.LassoCV().fit(x, y)), [Peer("scikit-learn", lasso)]
    )


def logistic() -> Iterator[Benchmark]:
    x, y = synthetic(1_800_000, 110, "classes")
    yield Benchmark(
        "Logistic, 1.8M × 110",
        lambda: theta(linfold.LogisticRegression().fit(x, y)),
        [*peers.logistic_peers(lambda model: theta(model.fit(x, y))), peers.intel_logistic(x, y)],
    )


def lda() -> Iterator[Benchmark]:
    x, y = synthetic(*TALL, "classes", 10)
    outside = discriminant_analysis.LinearDiscriminantAnalysis(solver="lsqr")
    yield Benchmark(
        "LDA, 2M × 100, 10 classes",
        lambda: theta(linfold.LinearDiscriminantAnalysis(solver="lsqr").fit(x, y)),
        [Peer("scikit-learn", [lambda: theta(outside.fit(x, y))])],
        1e-10,
    )


def poisson() -> Iterator[Benchmark]:
    if not REAL.is_dir():
        return
    frame = pd.concat([real("freMTPL2freq.csv.gz")] * 4, ignore_index=True)
    y, offset = frame.ClaimNb.to_numpy(), np.log(frame.Exposure.to_numpy())
    banded = {
        "VehPower": frame.VehPower,
        "VehAge": frame.VehAge.clip(upper=20),
        "DrivAge": frame.DrivAge.clip(upper=75),
    }
    levels = {name: pd.Categorical.from_codes(*_padded(values)) for name, values in banded.items()}
    x = frame[["BonusMalus"]].assign(Density=np.log(frame.Density), **frame.select_dtypes("category"), **levels)
    width = 2 + sum(len(x[name].cat.categories) for name in x.select_dtypes("category"))
    yield Benchmark(
        f"Poisson, freMTPL2 × 4, {width} columns",
        lambda: theta(linfold.GLM("poisson", alpha=1e-6).fit(x, y, offset=offset)),
        [peers.glum(x, y, {"offset": offset}, family="poisson", alpha=1e-6, l1_ratio=0)],
    )


def _padded(values: pd.Series) -> tuple[np.ndarray, list[str]]:
    codes, levels = pd.factorize(values, sort=True)
    return codes, [f"{level:03}" for level in levels]


def fan_out() -> Iterator[Benchmark]:
    x, y = synthetic(*MANY_CLASSES)
    outside = multiclass.OneVsOneClassifier(discriminant_analysis.LinearDiscriminantAnalysis(solver="lsqr"))
    yield Benchmark(
        "OvO LDA, 450k × 56, 24 classes",
        lambda: columns_theta(linfold.OneVsOneClassifier(linfold.LinearDiscriminantAnalysis()).fit(x, y)),
        [Peer("scikit-learn", [lambda: columns_theta(outside.fit(x, y))])],
        1e-10,
    )
    ours = linfold.OneVsOneClassifier(linfold.LogisticRegression())

    def one_vs_one(model):
        return columns_theta(outside.set_params(estimator=model).fit(x, y))

    yield Benchmark(
        "OvO logistic, same data",
        lambda: columns_theta(ours.fit(x, y)),
        peers.logistic_peers(one_vs_one, loosest=WITH_MANY_CLASSES),
    )
    yield Benchmark(
        "OvO predict, 100k of its rows",
        lambda: ours.predict(x[:100_000]),
        [Peer("scikit-learn", [lambda: outside.predict(x[:100_000])])],
        1e-4,
        share_differing,
    )
    coded = linfold.OutputCodeClassifier(linfold.LogisticRegression(), code="dense", code_size=1.5, random_state=0)

    def by_column(model):
        """scikit-learn's own loop, on the same code: its class cannot be given one."""
        return np.vstack([theta(model.fit(x, column[y])) for column in coded.code_book_.T])

    yield Benchmark(
        "ECOC logistic, 36 columns, same data",
        lambda: columns_theta(coded.fit(x, y)),
        peers.logistic_peers(by_column, loosest=WITH_MANY_CLASSES),
    )


def softmax() -> Iterator[Benchmark]:
    x, y = synthetic(*MANY_CLASSES)
    yield Benchmark(
        "Softmax, 450k × 56, 24 classes",
        lambda: theta(linfold.LogisticRegression().fit(x, y)),
        peers.logistic_peers(lambda model: theta(model.fit(x, y)), ["newton-cg"], WITH_MANY_CLASSES),
    )


def neighbours(rows: int = 100_000, columns: int = 30) -> Iterator[Benchmark]:
    x, _ = synthetic(rows, columns)

    def ours():
        table = with_positions(Rows.of(Block(x), DesignInfo(number_terms(map(str, range(columns))))))
        chunks, metric = Chunks.of(table, np.ones((2, 1), bool)), Distance(x.mean(axis=0), np.ones(columns), 1, ())
        return np.vstack([chunks.nearest(chunk, metric, 5, index).rows for index, chunk in enumerate(chunks)])

    def search():
        return NearestNeighbors(n_neighbors=6).fit(x).kneighbors(x, return_distance=False)[:, 1:]

    yield Benchmark(
        f"SMOTE's exact neighbours, {rows // 1000}k × {columns}",
        ours,
        [Peer("imbalanced-learn's search", [search])],
        1e-5,
        share_differing,
    )


def parquet() -> Iterator[Benchmark]:
    for name, task, model, on_java in (
        ("Least squares", "regression", linfold.LinearRegression(), peers.spark_least_squares),
        ("Logistic", "classes", linfold.LogisticRegression(C=np.inf), peers.h2o_logistic),
    ):
        with TemporaryDirectory() as folder:
            path = linfold.write_synthetic(Path(folder, "rows.parquet"), *TALL, task, files=16)
            dask_ml = peers.ladder(partial(peers.dask_ml, path, task == "classes"), 1e-4, 1e-8)
            with on_java(path) as peer:
                yield Benchmark(
                    f"{name} from Parquet, 2M × 100",
                    lambda model=model, path=path: theta(model.fit(linfold.read(path, target="y"))),
                    [Peer("dask-ml", dask_ml), peer],
                )


def small() -> Iterator[Benchmark]:
    (x, y), (_, labels) = synthetic(1000, 10), synthetic(1000, 10, "classes")
    for name, target, outside in (
        ("LinearRegression", y, linear_model.LinearRegression()),
        ("LinearDiscriminantAnalysis", labels, discriminant_analysis.LinearDiscriminantAnalysis()),
        ("LogisticRegression", labels, peers.logistic("newton-cholesky", 1e-8)),
    ):
        yield Benchmark(
            f"`{name}`, 1,000 × 10",
            lambda name=name, target=target: theta(getattr(linfold, name)().fit(x, target)),
            [Peer("scikit-learn", [lambda outside=outside, target=target: theta(outside.fit(x, target))])],
        )
    x, labels = synthetic(1000 * SMALL_FITS, 20, "classes")
    groups = list(zip(np.split(x, SMALL_FITS), np.split(labels, SMALL_FITS), strict=True))

    def fit_each(model):
        return np.vstack([theta(model.fit(*group)) for group in groups])

    name = f"{SMALL_FITS:,} logistic fits of 1,000 × 20"
    yield Benchmark(name, partial(fit_each, linfold.LogisticRegression()), peers.logistic_peers(fit_each, loosest=1e-7))


WORKLOADS = [least_squares, logistic, lda, poisson, fan_out, softmax, neighbours, parquet, small]
