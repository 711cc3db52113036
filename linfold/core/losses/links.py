"""How a generalised linear model's predictor becomes a mean."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.special import logit, ndtr, ndtri

from linfold.core.jit import kernel
from linfold.core.recipe import LinkName
from linfold.core.types import Floats


class Mean(NamedTuple):
    value: Floats
    slope: Floats
    """dμ/dη"""
    bend: Floats | float
    """d²μ/dη² over dμ/dη"""
    complement: Floats | None = None
    """1 − μ, where subtracting would lose its digits."""


class Link(NamedTuple):
    predictor: Callable[[Floats], Floats]
    mean: Callable[[Floats], Mean]


def _log(eta: Floats) -> Mean:
    mean = np.exp(eta)
    return Mean(mean, mean, 1.0)


def _logit(eta: Floats) -> Mean:
    complement, mean = np.moveaxis(logit_sides(eta.ravel()).reshape(*eta.shape, 2), -1, 0)
    return Mean(mean, mean * complement, complement - mean, complement)


def logit_sides(eta: Floats) -> Floats:
    """(rows, 2): 1 − μ and μ, each to its last digit, from one exponential."""
    return _sides(eta, np.exp(-np.abs(eta)))


@kernel
def _sides(eta: Floats, odds: Floats) -> Floats:
    sides = np.empty((len(eta), 2))
    for i in range(len(eta)):
        likelier = 1.0 / (1.0 + odds[i])
        sides[i, 0] = likelier * (odds[i] if eta[i] > 0 else 1.0)
        sides[i, 1] = likelier * (1.0 if eta[i] > 0 else odds[i])
    return sides


def _probit(eta: Floats) -> Mean:
    return Mean(ndtr(eta), np.exp(-(eta**2) / 2) / np.sqrt(2 * np.pi), -eta, ndtr(-eta))


def _cloglog(eta: Floats) -> Mean:
    hazard = np.exp(np.minimum(eta, 700))
    survival = np.exp(-hazard)
    return Mean(-np.expm1(-hazard), hazard * survival, 1 - hazard, survival)


LINKS: dict[LinkName, Link] = {
    "identity": Link(np.asarray, lambda eta: Mean(eta, np.ones_like(eta), 0.0)),
    "log": Link(np.log, _log),
    "logit": Link(logit, _logit),
    "probit": Link(ndtri, _probit),
    "cloglog": Link(lambda mean: np.log(-np.log1p(-mean)), _cloglog),
    "inverse": Link(np.reciprocal, lambda eta: Mean(1 / eta, -1 / eta**2, -2 / eta)),
}
