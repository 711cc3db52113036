"""One model, however an estimator's rows are stored or batched."""

from contextlib import nullcontext

import numpy as np
import pandas as pd
import pytest
from distributed import Client
from scipy.sparse import csr_array
from sklearn.base import clone

import linfold as lf
from tests.parity.cases import answers, assert_same, generate


@pytest.fixture
def scheduler_of(request):
    """Two worker processes, one time in four."""
    return lambda case: Client(request.getfixturevalue("dask_cluster")) if case.chance(0.25) else nullcontext()


def test_dense_equals_sparse(case_seed, scheduler_of):
    """The sparse matrix has a column for each level."""
    case = generate(case_seed, gaps=False)
    rows, frame = case.rows, case.rows[case.roles["features"]]
    frame = frame.astype(dict.fromkeys(case.roles.get("categorical", ()), "category"))
    X = pd.get_dummies(frame).to_numpy(float)
    y = rows[case.roles["target"]].to_numpy() if "target" in case.roles else None
    y = y / rows.exposure if "exposure" in rows else y  # arrays have no exposure
    offset = {"offset": rows.offset.to_numpy()} if "offset" in rows and isinstance(case.estimator, lf.GLM) else {}
    dense, sparse = (clone(case.estimator) for _ in range(2))
    dense.fit(frame, y, rows.get("weight"), **offset)
    with scheduler_of(case):
        sparse.fit(csr_array(X), y, rows.get("weight"), **offset)
    for stored in (X, csr_array(X)):
        assert_same(answers(sparse, stored, **offset), answers(dense, frame, **offset))


def test_batches_equal_one_fit(case_seed, scheduler_of):
    case = generate(case_seed, ("linear", "lda", "log-linear", "anomaly"), gaps=False)
    estimator = getattr(case.estimator, "estimator", case.estimator)
    if isinstance(estimator, lf.LinearDiscriminantAnalysis):
        case.roles["target"] = "y"
    case.roles["degree"] = case.pick(1, 1, 2) if case.rows.a.mean() < 100 else 1
    # Sorted, so that classes and levels first appear in later batches.
    rows = case.rows.sort_values(case.pick(*(name for name in ("t", "g", "y") if name in case.rows)))
    whole, batches = clone(estimator).fit(lf.read(rows, **case.roles)), clone(estimator)
    with scheduler_of(case):
        for own in np.array_split(np.arange(len(rows)), case.pick(2, 5)):
            batches.partial_fit(lf.read(rows.iloc[own], **case.roles))
    assert batches.terms_.tolist() == whole.terms_.tolist()
    for name in vars(whole).keys() & {"smearing_", "threshold_"}:  # which batches take from normal theory
        setattr(batches, name, getattr(whole, name))
    assert_same(answers(batches, case.new), answers(whole, case.new), 1e-7)


def test_a_cluster_counts_the_rows_of_a_frame_without_a_target(client):
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(50, 2)), columns=["a", "b"])
    assert lf.GaussianAnomalyDetector().fit(lf.read(frame)).location_ == pytest.approx(frame.mean().to_numpy())
