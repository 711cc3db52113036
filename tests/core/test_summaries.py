"""Every summary obeys the same laws: any cut of the rows, merged in any grouping, gives the whole."""

from dataclasses import astuple, replace
from functools import reduce
from itertools import pairwise
from operator import add

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.sparse import random_array

from linfold.core.data.problems import Problems
from linfold.core.data.sample import Sample
from linfold.core.design.absorbed import AbsorbedTerms
from linfold.core.design.frame import Coded
from linfold.core.inference import fit_statistics
from linfold.core.linalg.tile import symmetric
from linfold.core.losses.glm import GLMLoss
from linfold.core.losses.logistic import Logistic
from linfold.core.prediction.predictor import Predictor
from linfold.core.prediction.rules import Anomaly, Classification, Regression
from linfold.core.sampling.comparison import Distance
from linfold.core.sampling.neighbours import Leaves, search
from linfold.core.selection.ranking import BinnedRanking, ExactRanking
from linfold.core.selection.scoring import score_block
from linfold.core.summaries import distinct, histogram
from linfold.core.summaries.by_key import SumsByKey
from linfold.core.summaries.derivatives import Differentiator, HessianPrecision, HessianStructure
from linfold.core.summaries.distinct import Distinct
from linfold.core.summaries.histogram import Histogram
from linfold.core.summaries.level_counts import LevelCounts
from linfold.core.summaries.levels import LevelSummarizer, _roots
from linfold.core.summaries.moments import Moments
from linfold.core.summaries.pools import Pools
from linfold.core.summaries.residuals import Residuals
from linfold.core.summaries.triangle import RFactor
from tests.core.building import block_of, classification

ROWS, KEPT = 40, 8
RANDOM = np.random.default_rng(0)
X, Y = classification(ROWS, 3, classes=3)
LEVELS = pd.DataFrame({"a": RANDOM.choice(list("pqr"), ROWS)})
SPARSE = random_array((ROWS, 4), density=0.4, format="csr", rng=RANDOM)
BLOCK, INFO = block_of(X, np.sort(Y), classes=True, levels=LEVELS, sparse=SPARSE, weight=RANDOM.uniform(0.5, 2, ROWS))
TWO_TERMS = replace(INFO, terms=(*INFO.terms[:4], INFO.terms[3].changed(of="b"), INFO.terms[4]))
DESIGN = np.hstack([X, np.eye(4)[BLOCK.codes[:, 0]], SPARSE.toarray()])
COEF = RANDOM.normal(size=(1, 1 + INFO.width))
CENTRE = np.zeros(INFO.width)
PROBLEMS = Problems.single(np.ones((2, 3)), np.array([0, 1, 1]))
METRIC = Distance(np.zeros(7), np.ones(7), 1.0, (4,))
QUERIES = Leaves.of(replace(BLOCK, ordinal=np.arange(ROWS)), METRIC)


def moments(block):
    return Moments.of(block, INFO, np.arange(len(block)), block.weight, block.labels, 3)


def derivatives(block):
    structure = HessianStructure(INFO, Logistic(), CENTRE, 1 + INFO.width, False, with_roots=True)
    return Differentiator(structure, PROBLEMS).at(COEF[None], np.array([HessianPrecision.DOUBLE]))(block)


def likelihood(block):
    loss = GLMLoss("binomial", "logit")
    return fit_statistics._sums(INFO, PROBLEMS, loss, COEF[0], CENTRE, 0.0, True, False, block)


def ranking(kind):
    return lambda block: kind.of(1 / (1 + np.exp(block.dense[:, :1])), block.labels[:, None] > 0, block.weight)


def scores(rule):
    coef = np.random.default_rng(1).normal(size=(INFO.width, 1 if isinstance(rule, Regression) else 3))
    predictor = Predictor(INFO, coef, coef[0], rule, CENTRE == 0, CENTRE, CENTRE)
    return lambda block: score_block(predictor, replace(block, target=block.dense[:, :1]), ExactRanking, True)


def metrics(summary):
    return [summary.rows, *summary.metrics().values()]


def sketch(values):
    """Of a slice of an array, whose text does not start its buffer."""
    return Distinct.of(pa.array(["skipped", *map(str, values)])[1:])


def level_sums(block):
    block, design = replace(block, codes=np.c_[block.codes, block.records // 9 % 4].astype(np.int32)), TWO_TERMS
    terms, theta = (
        AbsorbedTerms.of(design, [3, 4], np.ones(1 + design.width, bool)),
        np.linspace(0, 1, 1 + design.width),
    )
    return LevelSummarizer(design, terms, PROBLEMS, Logistic(), 0 * theta[1:], theta).hessian(400, True, True, block)


def level_totals(sums):
    codes, weights = map(np.concatenate, zip(*sums.table.pieces, strict=True))
    table, (forest,) = np.bincount(codes @ [8, 1], weights, 64), sums.profile.forests
    return [sums.loss, sums.gradient, sums.gram, sums.by_level, table, sums.profile.counts, _roots(forest)]


# How to summarise a block, how to present the summary, and whether a block may be empty.
SUMMARIES = {
    "moments": (moments, lambda s: [s.weight, s.mean, s.scatter, s.count, s.log_weight], True),
    "keyed diagonal moments": (
        Pools(Problems.single(np.ones((2, 3))), INFO, diagonal=True).summarize,
        lambda s: [s[0, 0].weight, s[0, 0].mean, s[0, 0].scatter],
        True,
    ),
    "triangle": (
        lambda b: RFactor.of(b, INFO, b.weight, CENTRE, b.weight[:, None]),
        lambda s: [s.upper.T @ s.upper],
        True,
    ),
    "residuals": (lambda b: Residuals.of(b, INFO, b.weight, b.dense[:, :1], COEF), lambda s: [s.sums.sum(2)], True),
    "derivatives": (
        derivatives,
        lambda s: [s.loss, s.gradient, symmetric(s.hessian.columns), s.hessian.roots.mT @ s.hessian.roots],
        True,
    ),
    "likelihood": (likelihood, lambda s: [symmetric(s.information.columns), symmetric(s.meat.columns), s.totals], True),
    "exact ranking": (ranking(ExactRanking), lambda s: s.curve(0), True),
    "binned ranking": (ranking(BinnedRanking), lambda s: s.curve(0), False),
    "regression scores": (scores(Regression()), metrics, False),
    "class scores": (scores(Classification(None)), metrics, False),
    "flag scores": (scores(Anomaly(10.0)), metrics, False),
    "nearest": (
        lambda b: search(QUERIES, Leaves.of(replace(b, ordinal=b.records), METRIC), METRIC, 3),
        lambda s: [s.distances, s.rows],
        False,
    ),
    "sample": (
        lambda b: Sample.of(replace(b, ordinal=b.records), np.full((2, 3), 0.5)),
        lambda s: [s.as_block().ordinal, s.as_block().dense],
        True,
    ),
    "sums by key": (
        lambda b: SumsByKey.of((b.records % 7).astype(np.uint64), b.dense, b.sparse, pa.array(b.records % 7)),
        lambda s: [s.keys, s.dense, s.sparse.toarray(), s.names.to_numpy()],
        True,
    ),
    "level sums": (level_sums, level_totals, True),
    "level counts": (
        lambda b: LevelCounts.of({"a": Coded(b.codes[:, 0] - 1, pa.array(["q", "r"]))}, "p"),
        lambda s: [[s["a"][level] for level in "pqr"]],
        True,
    ),
    "exact distinct": (lambda b: sketch(b.labels), lambda s: [s.hashes, s.rows], True),
    "estimated distinct": (lambda b: sketch(b.records % 30), lambda s: [s.hashes, s.rows], True),
    "exact histogram": (lambda b: Histogram.of(b.labels / 3), lambda h: astuple(h)[:3], True),
    "rounded histogram": (
        lambda b: Histogram.of(b.dense[:, 0] * 10.0 ** (3 * b.labels)),
        lambda h: astuple(h)[:3],
        True,
    ),
}


@pytest.fixture(scope="module", autouse=True)
def small_sketches():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(distinct, "KEPT_HASHES", KEPT)
        patch.setattr(histogram, "MOST_VALUES", KEPT)
        yield


@pytest.mark.parametrize("name", SUMMARIES)
@settings(max_examples=20)
@given(cuts=st.lists(st.integers(0, ROWS), max_size=6), pivot=st.integers(0, 6))
def test_merging_pieces_in_any_grouping_gives_the_whole(name, cuts, pivot):
    summarize, present, takes_empty = SUMMARIES[name]
    bounds = [(a, b) for a, b in pairwise([0, *sorted(cuts), ROWS]) if takes_empty or b > a]
    pieces, whole = [summarize(BLOCK[a:b]) for a, b in bounds], present(summarize(BLOCK))
    halves = [reduce(add, half) for half in (pieces[:pivot], pieces[pivot:]) if half]
    merges = [reduce(add, pieces), reduce(lambda later, piece: piece + later, pieces[::-1]), reduce(add, halves)]
    if name != "sample":  # which keeps the order of its rows
        merges.append(reduce(add, halves[::-1]))
    for merged in merges:
        for found, expected in zip(present(merged), whole, strict=True):
            np.testing.assert_allclose(found, expected, rtol=1e-11, atol=1e-11)


def test_sketches_are_exact_until_full_and_then_bounded():
    assert sketch(["", "a", "ab", "a", ""]).count == 3
    assert Histogram.of(np.array([0.3, -1, 0.3])).rows.tolist() == [1, 2]
    assert len(sketch(range(ROWS)).hashes) == KEPT
    assert len(Histogram.of(X[:, 0]).values) <= KEPT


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
