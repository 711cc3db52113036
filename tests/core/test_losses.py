"""Derivatives against finite differences, and the vectorised functions against the C library's."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

from linfold.core.data.problems import Problems
from linfold.core.losses.elementary import exp_of_negative, log1p_of_fraction, log1p_of_positive
from linfold.core.losses.glm import GLMLoss
from linfold.core.losses.links import logit_probabilities
from linfold.core.losses.logistic import Logistic, Softmax
from linfold.core.optimize.hessian import _assemble_softmax
from linfold.core.summaries.derivatives import Differentiator, HessianPrecision, HessianStructure
from tests.core.building import block_of, classification

GLMS = [
    *(GLMLoss("binomial", link) for link in ("logit", "probit", "cloglog")),
    *(GLMLoss(name, "log") for name in ("poisson", "gamma", "tweedie", "negative-binomial", "inverse-gaussian")),
    *(GLMLoss(name, "inverse") for name in ("gamma", "inverse-gaussian")),
    *(GLMLoss(name, "identity") for name in ("gaussian", "poisson")),
]


@pytest.mark.parametrize("loss", [Logistic(), *GLMS], ids=str)
def test_slope_and_curvature_are_the_derivatives(loss):
    random = np.random.default_rng(0)
    eta, weight, y = random.uniform(0.2, 2, (3, 50, 1))
    y = (y > 1) * 1.0 if isinstance(loss, Logistic) else y / 2
    below, at, above = (loss.derivatives(eta + step, y, weight) for step in (-1e-6, 0, 1e-6))
    np.testing.assert_allclose((above.loss - below.loss) / 2e-6, at.gradient, rtol=1e-5, atol=1e-8)
    if loss.has_exact_hessian:
        np.testing.assert_allclose((above.gradient - below.gradient) / 2e-6, at.hessian, rtol=1e-5, atol=1e-8)


def test_softmax_gradient_and_hessian_are_the_derivatives():
    x, y = classification(80, 2, classes=5)
    block, design = block_of(x, y, classes=True, levels=pd.DataFrame({"a": np.arange(80) % 2}))
    structure = HessianStructure(design, Softmax(5), np.zeros(5), 6, True)
    problems = Problems.single(np.ones((2, 5)), np.arange(5))
    point, direction = np.random.default_rng(0).normal(size=(2, 1, 5, 6))
    direction -= direction.mean(axis=1)
    below, at, above = (
        Differentiator(structure, problems).at(point + step * direction, np.array([HessianPrecision.DOUBLE]))(block)
        for step in (-1e-6, 0, 1e-6)
    )
    hessian = _assemble_softmax(at.hessian, structure, has_l1=False).columns[0]
    assert (above.loss - below.loss) / 2e-6 == pytest.approx(np.sum(at.gradient * direction), rel=1e-7)
    np.testing.assert_allclose((above.gradient - below.gradient).ravel() / 2e-6, hessian @ direction.ravel(), atol=1e-6)


def test_the_fused_poisson_loss_is_the_general_one():
    eta, weight = np.random.default_rng(0).normal(size=(2, 60, 2)) * [[[9]], [[1]]]
    y = np.resize([0, 1, 2, 0.3, 700, 1e-9, 3e12], eta.shape)
    fused, general = (
        GLMLoss(name, "log", p).derivatives(eta, y, weight**2) for name, p in (("poisson", None), ("tweedie", 1))
    )
    np.testing.assert_allclose(fused, general, rtol=1e-11)


def test_both_sides_of_the_logit_keep_their_digits():
    eta = np.r_[-np.geomspace(1e-9, 700, 200), 0, np.geomspace(1e-9, 700, 200), -np.inf, np.inf]
    np.testing.assert_allclose(logit_probabilities(eta), expit(np.c_[-eta, eta]), rtol=1e-15)


def test_elementary_functions_are_good_to_a_few_ulps():
    for x in -np.geomspace(1e-12, 340, 2000):
        assert exp_of_negative(x) == pytest.approx(np.exp(x), rel=1e-15, abs=0)
        assert log1p_of_fraction(np.exp(x)) == pytest.approx(np.log1p(np.exp(x)), rel=1e-15, abs=0)
        assert log1p_of_positive(-x) == pytest.approx(np.log1p(-x), rel=1e-15, abs=0)
