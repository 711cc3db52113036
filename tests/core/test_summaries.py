"""Every summary obeys the same laws: any cut of the rows, merged in any grouping, gives the whole."""

from dataclasses import replace
from functools import reduce
from itertools import pairwise
from operator import add

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse import random_array

from linfold.core.data.problems import Problems
from linfold.core.linalg.tile import symmetric
from linfold.core.losses.logistic import Logistic
from linfold.core.sampling.neighbours import Leaves, Metric, search
from linfold.core.selection.ranking import BinnedRanking, ExactRanking
from linfold.core.summaries.derivatives import Differentiator, HessianPrecision, HessianStructure
from linfold.core.summaries.moments import Moments
from linfold.core.summaries.residuals import Residuals
from linfold.core.summaries.triangle import Triangle
from tests.core.building import block_of, classification

ROWS = 40
RANDOM = np.random.default_rng(0)
X, Y = classification(ROWS, 3, classes=3)
LEVELS = pd.DataFrame({"a": RANDOM.choice(list("pqr"), ROWS)})
SPARSE = random_array((ROWS, 4), density=0.4, format="csr", rng=RANDOM)
BLOCK, LAYOUT = block_of(X, np.sort(Y), classes=True, levels=LEVELS, sparse=SPARSE, weight=RANDOM.uniform(0.5, 2, ROWS))
DESIGN = np.hstack([X, np.eye(4)[BLOCK.codes[:, 0]], SPARSE.toarray()])
COEF = RANDOM.normal(size=(1, 1 + LAYOUT.width))
METRIC = Metric(np.zeros(7), np.ones(7), 1.0, (4,))
QUERIES = Leaves.of(replace(BLOCK, ordinal=np.arange(ROWS)), METRIC)


def moments(block):
    return Moments.of(block, LAYOUT, np.arange(len(block)), block.weight, block.labels, 3)


def derivatives(block):
    problems = Problems.single(np.ones((2, 3)), np.array([0, 1, 1]))
    structure = HessianStructure(LAYOUT, Logistic(), np.zeros(LAYOUT.width), 1 + LAYOUT.width, False)
    return Differentiator(structure, problems, COEF[None], np.array([HessianPrecision.DOUBLE]))(block)


def ranking(kind):
    return lambda block: kind.of(1 / (1 + np.exp(block.dense[:, :1])), block.labels[:, None] > 0, block.weight)


# How to summarise a block, how to present the summary, and whether a block may be empty.
SUMMARIES = {
    "moments": (moments, lambda s: [s.weight, s.mean, s.scatter], True),
    "triangle": (
        lambda b: Triangle.of(b, LAYOUT, b.weight, np.zeros(LAYOUT.width), b.weight[:, None]),
        lambda s: [s.upper.T @ s.upper],
        True,
    ),
    "residuals": (lambda b: Residuals.of(b, LAYOUT, b.weight, b.dense[:, :1], COEF), lambda s: [s.sums.sum(2)], True),
    "derivatives": (derivatives, lambda s: [s.loss, s.gradient, symmetric(s.hessian.columns)], True),
    "exact ranking": (ranking(ExactRanking), lambda s: s.curve(0), True),
    "binned ranking": (ranking(BinnedRanking), lambda s: s.curve(0), False),
    "nearest": (
        lambda b: search(QUERIES, Leaves.of(replace(b, ordinal=b.records), METRIC), METRIC, 3),
        lambda s: [s.distances, s.rows],
        False,
    ),
}


@pytest.mark.parametrize("name", SUMMARIES)
@given(cuts=st.lists(st.integers(0, ROWS), max_size=6), pivot=st.integers(0, 6))
def test_merging_pieces_gives_the_whole(name, cuts, pivot):
    summarize, present, takes_empty = SUMMARIES[name]
    bounds = [(a, b) for a, b in pairwise([0, *sorted(cuts), ROWS]) if takes_empty or b > a]
    pieces = [summarize(BLOCK[a:b]) for a, b in bounds]
    groups = [reduce(add, group) for group in (pieces[pivot:], pieces[:pivot]) if group]
    for found, expected in zip(present(reduce(add, groups)), present(summarize(BLOCK)), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-11, atol=1e-11)


def test_moments_equal_the_expanded_design():
    found, weight = moments(BLOCK), BLOCK.weight
    means = np.array([np.average(DESIGN[BLOCK.labels == k], 0, weight[BLOCK.labels == k]) for k in range(3)])
    centred = DESIGN - means[BLOCK.labels]
    np.testing.assert_allclose(found.mean, means, atol=1e-14)
    np.testing.assert_allclose(found.scatter, centred.T * weight @ centred, atol=1e-12)
    np.testing.assert_allclose(
        found.pooled().scatter, np.cov(DESIGN.T, aweights=weight, ddof=0) * weight.sum(), atol=1e-12
    )


def test_residuals_keep_what_float64_cancels():
    block, design = block_of([[1e16], [1.0], [-1e16]])
    sums = Residuals.of(block, design, np.ones(3), np.ones((3, 1)), np.zeros((1, 2)))
    assert sums.centred(np.zeros(1))[0].tolist() == [3, 1]
