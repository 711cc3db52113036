"""The losses of binary and softmax logistic regression, each fused into one loop."""

from dataclasses import dataclass

import numpy as np
from scipy.special import logit

from linfold.core.block import Block
from linfold.core.data.checks import check_targets
from linfold.core.design.design_info import DesignInfo
from linfold.core.jit import kernel
from linfold.core.losses.elementary import exp_of_negative, log1p_of_fraction, log1p_of_positive
from linfold.core.losses.loss import Loss, RowDerivatives
from linfold.core.types import Floats


@dataclass(frozen=True)
class Logistic(Loss):
    """log(1 + exp(η)) − y η, for y of 0 or 1."""

    def derivatives(self, predictor: Floats, target: Floats, weight: Floats) -> RowDerivatives:
        derivatives = np.empty((3, *predictor.shape))
        _logistic(predictor.ravel(), target.ravel(), weight.ravel(), *derivatives.reshape(3, -1))
        return RowDerivatives(*derivatives)

    def fit_intercept_only(self, mean: Floats) -> Floats:
        return logit(mean)  # type: ignore[no-any-return]

    def check(self, block: Block, design: DesignInfo) -> None:
        check_targets(block, design, lambda y: (y == 0) | (y == 1), "each label must be 0 or 1")


@dataclass(frozen=True)
class Softmax(Loss):
    """log Σₖ exp(ηₖ) − η_y. Its `hessian` is the diagonal; `couplings` gives the rest."""

    outputs: int

    def derivatives(self, predictor: Floats, target: Floats, weight: Floats) -> RowDerivatives:
        """Leaves the class probabilities in `predictor`."""
        derivatives = RowDerivatives(np.empty(target.shape), np.empty(predictor.shape), np.empty(predictor.shape))
        scores, gradient, hessian = (a.reshape(-1, self.outputs) for a in (predictor, *derivatives[1:]))
        _softmax(scores, target.ravel(), weight.ravel(), derivatives.loss.ravel(), gradient, hessian)
        return derivatives

    def couplings(self, probabilities: Floats, weight: Floats) -> Floats:
        """w pₖ pₗ for each pair l < k. The Hessian in η is the Laplacian of the graph with these edges."""
        pairs = np.empty((weight.size, self.outputs * (self.outputs - 1) // 2))
        _couplings(probabilities.reshape(-1, self.outputs), weight.ravel(), pairs)
        return pairs.reshape(len(weight), -1)

    def fit_intercept_only(self, mean: Floats) -> Floats:
        return np.log(mean) - np.log(mean).mean()


@kernel
def _logistic(
    predictor: Floats, target: Floats, weight: Floats, loss: Floats, gradient: Floats, hessian: Floats
) -> None:
    # Short loops overlap their iterations better than one long chain of dependent operations.
    for i in range(len(predictor)):
        hessian[i] = exp_of_negative(-abs(predictor[i]))
    for i in range(len(predictor)):
        loss[i] = log1p_of_fraction(hessian[i])
    for i in range(len(predictor)):
        sign, small = 1.0 - 2.0 * target[i], hessian[i]
        error = sign * predictor[i]  # positive where the row is on the wrong side
        likelier = 1.0 / (1.0 + small)
        loss[i] = weight[i] * (loss[i] + (error if error > 0 else 0.0))
        gradient[i] = weight[i] * sign * likelier * (1.0 if error > 0 else small)
        hessian[i] = weight[i] * small * likelier * likelier


@kernel
def exp_of_gaps(scores: Floats) -> Floats:
    """Replace each score by the exponential of its gap to its row's largest, and return those largest."""
    tops = np.empty(len(scores))
    for i in range(len(scores)):
        top = scores[i, 0]
        for k in range(scores.shape[1]):
            top = scores[i, k] if scores[i, k] > top else top
        for k in range(scores.shape[1]):
            scores[i, k] -= top
        tops[i] = top
    flat = scores.reshape(-1)
    for at in range(len(flat)):
        flat[at] = exp_of_negative(flat[at])
    return tops


@kernel
def _softmax(scores: Floats, target: Floats, weight: Floats, loss: Floats, gradient: Floats, hessian: Floats) -> None:
    """The `observed` class is summed apart from the `rest`, so that a well predicted row keeps its digits."""
    rows, classes = scores.shape
    labels, observed, rest = target.astype(np.uint32), np.empty(rows), np.empty(rows)
    for i in range(rows):
        loss[i] = scores[i, labels[i]]
    tops = exp_of_gaps(scores)
    for i in range(rows):
        observed[i], scores[i, labels[i]] = scores[i, labels[i]], 0.0
    for i in range(rows):
        total = 0.0
        for k in range(classes):
            total += scores[i, k]
        rest[i] = total
    for i in range(rows):
        excess = rest[i] if observed[i] == 1 else max(observed[i] + rest[i] - 1, 0.0)
        loss[i] = weight[i] * (max(tops[i] - loss[i], 0.0) + log1p_of_positive(excess))
    for i in range(rows):
        label, factor, scale = labels[i], weight[i], 1.0 / (observed[i] + rest[i])
        for k in range(classes):
            share = scores[i, k] * scale
            scores[i, k], gradient[i, k], hessian[i, k] = share, factor * share, factor * share * abs(1.0 - share)
        scores[i, label], gradient[i, label] = observed[i] * scale, -factor * rest[i] * scale
        hessian[i, label] = factor * observed[i] * rest[i] * scale * scale


@kernel
def _couplings(probabilities: Floats, weight: Floats, pairs: Floats) -> None:
    for i in range(len(probabilities)):
        at = np.uint64(0)
        for k in range(probabilities.shape[1]):
            factor = weight[i] * probabilities[i, k]
            for other in range(np.uint64(k)):
                pairs[i, at + other] = factor * probabilities[i, other]
            at += np.uint64(k)
