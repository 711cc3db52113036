import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.multiclass import OneVsOneClassifier

import linfold
from linfold.core.linalg.tile import MANY_GRAMS, SEVERAL_GRAMS, Grams, Tile
from linfold.core.optimize.batched_newton import BatchedNewton
from tests.core.building import classification, error, reference_theta


@pytest.mark.parametrize("count", [1, SEVERAL_GRAMS, 7, MANY_GRAMS])
@pytest.mark.parametrize(("rows", "columns"), [(1, 1), (5, 2), (769, 7), (1000, 12)])
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-5), (np.float64, 1e-13)])
def test_each_way_to_form_weighted_grams_agrees_with_the_definition(count, rows, columns, dtype, tolerance):
    random = np.random.default_rng(0)
    x, weights, grams = (
        random.normal(size=(rows, columns)),
        random.random((rows, count)),
        Grams.zeros(count, columns, columns),
    )
    Tile(slice(None), x, None).add_grams(weights, grams, dtype)
    assert error(np.tril(grams.columns), np.tril(np.einsum("im,ij,ik->mjk", weights, x, x))) < tolerance


@pytest.fixture
def ends(monkeypatch):
    found, original = [], BatchedNewton.ends
    monkeypatch.setattr(BatchedNewton, "ends", lambda self: found.append(original(self)) or found[-1])
    return found


@pytest.mark.parametrize("rows", [900, 120_000])
def test_a_fan_out_is_started_together_and_ends_at_each_optimum(rows, ends):
    x, y = classification(rows, 4, 5)
    x = np.column_stack([x * [1, 1e3, 1e-3, 1] + 5, np.ones(rows), x[:, 0] + 5])
    ours = linfold.OneVsOneClassifier(linfold.LogisticRegression()).fit(x, y)
    theirs = OneVsOneClassifier(LogisticRegression(solver="newton-cholesky", tol=1e-13)).fit(x, y)
    assert len(ends[-1]) == 10 and all(ends[-1])
    for found, wanted in zip(ours.estimators_, theirs.estimators_, strict=True):
        assert error(reference_theta(found), reference_theta(wanted)) < 1e-6


def test_a_problem_that_plain_steps_cannot_finish_leaves_the_others_their_start(ends):
    x, y = classification(600, 3, 3)
    x[y == 2, 0] += 100
    with pytest.warns(match="Perfect separation"):
        ours = linfold.OneVsOneClassifier(linfold.LogisticRegression(C=np.inf)).fit(x, y)
    assert [end is not None for end in ends[-1]] == [True, False, False]
    wanted = LogisticRegression(C=np.inf, solver="newton-cholesky", tol=1e-13).fit(x[y < 2], y[y < 2])
    assert error(reference_theta(ours.estimators_[0]), reference_theta(wanted)) < 1e-6


def test_every_pass_of_a_small_fit_is_counted_and_has_its_loss():
    model = linfold.LogisticRegression().fit(*classification())
    assert model.passes_ == 1 + model.n_iter_[0] > 3
