"""Each case is right, or refused with its true cause."""

import re
from time import process_time
from typing import NamedTuple

import numpy as np

from tests.differential.cases import generate
from tests.differential.fitting import fit
from tests.differential.peers import rivals

RIGHT, REFUSED, WRONG, FALSELY_REFUSED = "right", "rightly refused", "silently wrong", "falsely refused"
CONVEX = {("gaussian", "identity"), ("poisson", "identity"), ("gamma", "inverse"), ("inverse-gaussian", "inverse")}
CONVEX |= {(family, "log") for family in ("poisson", "gamma", "tweedie", "negative-binomial")}


class Verdict(NamedTuple):
    kind: str
    reason: str
    case: object
    seconds: float
    """Of processor time, for the fit alone."""


def judge(seed):
    case, start = generate(seed), process_time()
    outcome = fit(case)
    seconds = process_time() - start
    with np.errstate(all="ignore"):
        if outcome.warnings:
            return Verdict(WRONG, outcome.warnings[0], case, seconds)
        if outcome.refusal:
            is_true = any(_is_true_cause(outcome.refusal, problem) for problem in outcome.problems)
            return Verdict(REFUSED if is_true else FALSELY_REFUSED, outcome.refusal, case, seconds)
        fault = next(filter(None, (_discriminant_faults if case.model == "lda" else _faults)(case, outcome)), None)
    return Verdict(WRONG if fault else RIGHT, fault or "", case, seconds)


def _is_true_cause(message, problem):
    mean = problem.weight @ problem.y
    if "Perfect separation" in message:
        return not problem.alpha and problem.is_completely_separated()
    if "keep every row's mean" in message:
        return not problem.is_feasible()
    if "link cannot reach" in message or "has one value only" in message:
        return np.ptp(problem.y) == 0 or mean <= 0
    if "lost in rounding" in message:  # two classes must tie in a column where no float64 is fine enough
        return problem.outputs > 1 and np.abs(problem.x).max() > 1e15
    if re.search("has no training row|only one class", message):
        return len(set(problem.y)) < len(set(problem.case.y))
    return False


def _faults(case, outcome):
    for problem, coef in zip(outcome.problems, outcome.coefs, strict=True):
        if violation := problem.violation(coef):
            yield f"{violation}, at alpha {problem.alpha:g}"
    if case.family == "binomial" or (case.family, case.link) in CONVEX:
        ours = problem.objective(coef)
        for name, theirs in rivals(problem).items():
            if (gap := ours - problem.objective(theirs)) > 1e-7 * problem.scale + problem.allowance(coef)[0]:
                yield f"{name} is better by {gap / problem.scale:.1e} of the null loss"
    is_flagged = "predicted perfectly" in outcome.notes
    if not case.alpha and case.link != "identity" and len(problem.y) <= 2000:
        is_separated = problem.separated_rows().any()
        # Rows may be predicted perfectly, to float64, at an optimum that is finite only in exact arithmetic.
        if is_separated != is_flagged and (is_separated or problem.rows(problem.inside(coef))[0].min() > 1e-6):
            yield f"separation is {'not flagged' if is_separated else 'flagged falsely'}"
        if is_separated and problem.is_completely_separated():
            yield "complete separation is not refused"
    has_plain_errors = outcome.errors is not None and not is_flagged and "edge" not in outcome.notes
    if has_plain_errors and (expected := problem.standard_errors(coef)) is not None:
        free = slice(1 - case.intercept, None)
        if not np.allclose(outcome.errors[free], expected[free], rtol=1e-3, atol=0):
            yield f"standard errors are {outcome.errors}, not {expected}"
    for held_out, own, reported in outcome.fold_losses:
        expected = held_out.objective(own)
        if np.isfinite(expected) and not abs(reported - expected) < 1e-5 * (expected + held_out.scale):
            yield f"a fold's validation loss is {reported}, not {expected}" if expected < 1e6 * held_out.scale else None


def _discriminant_faults(case, outcome):
    """The log odds of the training rows, from the SVD of the rows less their class means."""
    (problem,), (coef,) = outcome.problems, outcome.coefs
    x, y, weight = problem.centred(problem.weight)[:, 1:], problem.y, problem.weight
    priors = np.bincount(y, weight)
    means = np.eye(len(priors))[y].T * weight @ x / priors[:, None]
    within = (x - means[y]) * np.sqrt(weight)[:, None]
    norms = np.maximum(np.sqrt(weight @ x**2), 1e-300)
    _, values, right = np.linalg.svd(within / norms, full_matrices=False)
    if "any spread" in outcome.notes:  # a documented floor on the variance
        return
    smallest = values[values > 1e-11][-1]
    if smallest < 1e-5 and "pseudo-inverse" in outcome.notes:  # what the scatter cannot tell apart counts as aliased
        return
    whitening = (right.T / values / norms[:, None])[:, values > 1e-11]
    expected = x @ whitening @ (means @ whitening).T - np.sum((means @ whitening) ** 2, axis=1) / 2 + np.log(priors)
    found = problem.predictor(coef)
    found, expected = found if len(coef) == 1 else found[:, 1:] - found[:, :1], expected[:, 1:] - expected[:, :1]
    if (error := np.abs(found - expected).max() / np.abs(expected).max()) > 1e-6 + 1e-15 / smallest**2:
        yield f"the log odds are off by {error:.1e}"
