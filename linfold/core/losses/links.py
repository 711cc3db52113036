"""How a generalised linear model's predictor becomes a mean."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.special import erfcx, expit, log_expit, log_ndtr, logit, ndtr, ndtri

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

    @property
    def one_minus(self) -> Floats:
        return 1 - self.value if self.complement is None else self.complement


class Link(NamedTuple):
    predictor: Callable[[Floats], Floats]
    mean: Callable[[Floats], Mean]


def _log(eta: Floats) -> Mean:
    mean = np.exp(eta)
    return Mean(mean, mean, 1.0)


def _logit(eta: Floats) -> Mean:
    complement, mean = np.moveaxis(logit_probabilities(eta.ravel()).reshape(*eta.shape, 2), -1, 0)
    return Mean(mean, mean * complement, complement - mean, complement)


def logit_probabilities(eta: Floats) -> Floats:
    """(rows, 2): 1 − μ and μ, each to its last digit, from one exponential."""
    return _outcome_probabilities(eta, np.exp(-np.abs(eta)))


@kernel
def _outcome_probabilities(eta: Floats, odds: Floats) -> Floats:
    outcomes = np.empty((len(eta), 2))
    for i in range(len(eta)):
        likelier = 1.0 / (1.0 + odds[i])
        outcomes[i, 0] = likelier * (odds[i] if eta[i] > 0 else 1.0)
        outcomes[i, 1] = likelier * (1.0 if eta[i] > 0 else odds[i])
    return outcomes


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


NegativeLog = tuple[Floats, Floats, Floats]
"""Minus the logarithm of a probability, and its first two derivatives in η."""


def _logit_success(eta: Floats) -> NegativeLog:
    return -log_expit(eta), -expit(-eta), expit(eta) * expit(-eta)


def _probit_success(eta: Floats) -> NegativeLog:
    mills = np.sqrt(2 / np.pi) / erfcx(-eta / np.sqrt(2))
    return -log_ndtr(eta), -mills, np.where(eta < -1e4, 1.0, mills * (mills + eta))


def _mirrored(success: Callable[[Floats], NegativeLog], eta: Floats) -> tuple[NegativeLog, NegativeLog]:
    value, slope, curvature = success(-eta)
    return success(eta), (value, -slope, curvature)


def _cloglog_losses(eta: Floats) -> tuple[NegativeLog, NegativeLog]:
    hazard = np.exp(np.clip(eta, -300, 600))
    ratio = hazard / np.expm1(hazard)
    value = np.where(hazard > 1, -np.log1p(-np.exp(-hazard)), -np.log(-np.expm1(-hazard)) + np.maximum(-300 - eta, 0))
    return (value, -ratio, ratio * np.where(hazard < 1e-6, hazard / 2, hazard - 1 + ratio)), (hazard, hazard, hazard)


def _log_losses(eta: Floats) -> tuple[NegativeLog, NegativeLog]:
    odds = 1 / np.expm1(np.maximum(-eta, 0))
    return (-eta, -np.ones_like(eta), np.zeros_like(eta)), (np.log1p(odds), odds, odds * (1 + odds))


BINOMIAL_LOSSES: dict[LinkName, Callable[[Floats], tuple[NegativeLog, NegativeLog]]] = {
    "logit": partial(_mirrored, _logit_success),
    "probit": partial(_mirrored, _probit_success),
    "cloglog": _cloglog_losses,
    "log": _log_losses,
}
"""Of a success and of a failure. They stay exact in the tails, where the probabilities themselves underflow."""
