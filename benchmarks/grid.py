"""Shapes, types and real files that nothing was tuned to, beside scikit-learn."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from sklearn import discriminant_analysis, linear_model

import linfold
from benchmarks import peers
from benchmarks.data import REAL, ordered_levels, real, synthetic, theta
from benchmarks.harness import Benchmark, Peer, share_differing
from benchmarks.script import with_one_hot


def ridge(name: str, x, y, tolerance: float = 2e-6) -> Benchmark:
    def outside():
        return theta(linear_model.Ridge(solver="cholesky").fit(x, y))

    return Benchmark(
        f"Ridge, {name}", lambda: theta(linfold.Ridge().fit(x, y)), [Peer("scikit-learn", [outside])], tolerance
    )


def logistic(name: str, x, y, tolerance: float = 2e-6, solvers=("newton-cholesky",)) -> Benchmark:
    def centred(model):
        """A softmax's intercepts matter only by their differences."""
        found = theta(model)
        return found - found.mean(axis=0) * (len(found) > 1)

    def fit(model):
        with_one_hot(model, x).fit(x, y)
        return centred(model)

    outside = peers.logistic_peers(fit, solvers=solvers)
    return Benchmark(f"Logistic, {name}", lambda: centred(linfold.LogisticRegression().fit(x, y)), outside, tolerance)


def lda(name: str, x, y) -> Benchmark:
    outside = discriminant_analysis.LinearDiscriminantAnalysis(solver="lsqr")
    peer = Peer("scikit-learn", [lambda: theta(outside.fit(x, y))])
    return Benchmark(f"LDA, {name}", lambda: theta(linfold.LinearDiscriminantAnalysis(solver="lsqr").fit(x, y)), [peer])


def shapes() -> Iterator[Benchmark]:
    for rows, columns in ((20_000, 20), (20_000_000, 5), (200_000, 400), (20_000, 2000)):
        x, y = synthetic(rows, columns, "classes")
        name = f"{rows:,} × {columns:,}"
        yield ridge(name, x, y + x[:, 0])
        yield logistic(name, x, y)


def types() -> Iterator[Benchmark]:
    x, y = synthetic(1_000_000, 40, "classes")
    for name, features, tolerance in (
        ("float32 (the peer to 1e-3)", x.astype(np.float32), 1e-3),
        ("column-major", np.asfortranarray(x), 2e-6),
        ("pandas", pd.DataFrame(x).add_prefix("x"), 2e-6),
    ):
        yield ridge(f"1M × 40, {name}", features, y + x[:, 0], tolerance)
        yield logistic(f"1M × 40, {name}", features, y, tolerance)


def classes() -> Iterator[Benchmark]:
    yield logistic("1M × 30, 3 classes", *synthetic(1_000_000, 30, "classes", 3))
    yield logistic("1M × 30, one row in 1,000 rare", *synthetic(1_000_000, 30, "classes", 2, 1000))
    x, y = synthetic(100_000, 30, "classes", 200)
    yield logistic("100k × 30, 200 classes", x, y, solvers=["newton-cg"])
    yield lda("100k × 30, 200 classes", x, y)
    x, y = synthetic(2_000_000, 30, "classes", 10)
    ours = linfold.LinearDiscriminantAnalysis().fit(x, y)
    outside = discriminant_analysis.LinearDiscriminantAnalysis(solver="lsqr").fit(x, y)
    name = "2M × 30, 10 classes"
    peer = Peer("scikit-learn", [lambda: outside.predict(x)])
    yield Benchmark(f"`predict`, {name}", lambda: ours.predict(x), [peer], 1e-5, share_differing)
    peer = Peer("scikit-learn", [lambda: outside.predict_proba(x)])
    yield Benchmark(f"`predict_proba`, {name}", lambda: ours.predict_proba(x), [peer])


def files() -> Iterator[Benchmark]:
    for name, target, options in (
        ("bank-full.csv.gz", "y", {"sep": ";"}),
        ("letter.csv", "letter", {}),
        ("shuttle_train.csv.gz", "class", {}),
    ) * REAL.is_dir():
        frame = real(name, **options)
        y, numbers = frame.pop(target).to_numpy(), frame.select_dtypes("number").astype(float)
        yield logistic(name.split(".")[0], numbers.join(ordered_levels(frame.select_dtypes("category"))), y)


WORKLOADS = [shapes, types, classes, files]
