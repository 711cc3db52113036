"""What statsmodels, scikit-learn and glum make of a problem. Any point of theirs bounds the optimum from above.

They are judged by the objective alone, since each has defaults that stop short of the optimum or change it.
"""

import warnings
from contextlib import suppress

import numpy as np
import statsmodels.api as sm
from glum import GeneralizedLinearRegressor
from sklearn.linear_model import LassoLars, LogisticRegression

FAMILIES = {
    "gaussian": lambda link, _: sm.families.Gaussian(link),
    "binomial": lambda link, _: sm.families.Binomial(link),
    "poisson": lambda link, _: sm.families.Poisson(link),
    "gamma": lambda link, _: sm.families.Gamma(link),
    "inverse-gaussian": lambda link, _: sm.families.InverseGaussian(link),
    "tweedie": lambda link, power: sm.families.Tweedie(link, var_power=power),
    "negative-binomial": lambda link, power: sm.families.NegativeBinomial(link, alpha=power),
}
LINKS = {"identity": "Identity", "log": "Log", "logit": "Logit", "probit": "Probit", "cloglog": "CLogLog"}
LINKS |= {"inverse": "InversePower"}
GLUM_FAMILIES = {("gaussian", "identity"), ("binomial", "logit"), ("poisson", "log"), ("gamma", "log")}


def rivals(problem):
    """Coefficients by name of peer. Huge codes defeat them all, so they also fit the rows without any."""
    ordinary = ~np.isin(np.abs(problem.x), [9999999, 999999999, 1e20, np.float32(1e20), 1e9]).any(axis=1)
    found = {}
    for label, rows in {"": slice(None), **({} if ordinary.all() else {" on ordinary rows": ordinary})}.items():
        peer = _peer_for(problem)
        # A peer that fails has no answer to compare with.
        with warnings.catch_warnings(action="ignore"), suppress(Exception):
            coef = peer(problem, problem.x[rows, 1:], problem.y[rows], problem.weight[rows], problem.offset[rows])
            found[peer.__name__ + label] = coef.reshape(problem.outputs, problem.x.shape[1])
    return found


def _peer_for(problem):
    case = problem.case
    if problem.outputs > 1:
        return scikit_learn
    if case.model == "linear" and case.l1_ratio == 1 and case.weight is None:
        return lars
    return glum if problem.alpha and (case.family, case.link) in GLUM_FAMILIES else statsmodels


def statsmodels(problem, x, y, weight, offset):
    case = problem.case
    family = FAMILIES[case.family](getattr(sm.families.links, LINKS[case.link])(), case.power)
    design = np.column_stack([np.ones((len(x), int(case.intercept))), x])
    params = sm.GLM(y, design, family, offset=offset, var_weights=weight * len(y)).fit(maxiter=20, tol=1e-12).params
    return params if case.intercept else np.r_[0, params]


def glum(problem, x, y, weight, offset):
    case = problem.case
    options = {"alpha": problem.alpha, "l1_ratio": case.l1_ratio, "fit_intercept": case.intercept}
    model = GeneralizedLinearRegressor(
        family=case.family, gradient_tol=1e-9, max_iter=15, max_inner_iter=200, **options
    )
    return _coefficients(model.fit(x, y, weight, offset))


def lars(problem, x, y, weight, offset):
    return _coefficients(LassoLars(problem.alpha, fit_intercept=problem.case.intercept).fit(x, y))


def scikit_learn(problem, x, y, weight, offset):
    options = {"C": 1 / problem.alpha if problem.alpha else np.inf, "fit_intercept": problem.case.intercept}
    return _coefficients(
        LogisticRegression(solver="newton-cholesky", tol=1e-10, max_iter=20, **options).fit(x, y, weight)
    )


def _coefficients(model):
    slopes = np.atleast_2d(model.coef_)
    return np.column_stack([np.broadcast_to(model.intercept_, len(slopes)), slopes])
