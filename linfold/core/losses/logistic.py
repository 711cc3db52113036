"""The losses of binary and softmax logistic regression, each fused into one loop."""

from dataclasses import dataclass

import numpy as np
from scipy.special import logit

from linfold.core.block import Block
from linfold.core.data.checks import check_targets
from linfold.core.design.design_info import DesignInfo
from linfold.core.jit import kernel
from linfold.core.losses.elementary import exp_of_negative, log1p_of_fraction, log1p_of_positive
from linfold.core.losses.loss import Terms
from linfold.core.types import Floats


@dataclass(frozen=True)
class Logistic:
    """log(1 + exp(η)) − y η, for y of 0 or 1."""

    outputs = 1
    has_exact_curvature = True
    can_separate = True
    bounds = (-np.inf, np.inf)

    def terms(self, predictor: Floats, target: Floats, weight: Floats) -> Terms:
        terms = np.empty((3, *predictor.shape))
        _logistic(predictor.ravel(), target.ravel(), weight.ravel(), *terms.reshape(3, -1))
        return Terms(*terms)

    def start(self, mean: Floats) -> Floats:
        return logit(mean)  # type: ignore[no-any-return]

    def check(self, block: Block, design: DesignInfo) -> None:
        check_targets(block, design, lambda y: (y == 0) | (y == 1), "each label must be 0 or 1")


@dataclass(frozen=True)
class Softmax:
    """log Σₖ exp(ηₖ) − η_y. Its `curvature` is the diagonal; `couplings` gives the rest."""

    outputs: int
    has_exact_curvature = True
    can_separate = True
    bounds = (-np.inf, np.inf)

    def terms(self, predictor: Floats, target: Floats, weight: Floats) -> Terms:
        """Leaves the class probabilities in `predictor`."""
        terms = Terms(np.empty(target.shape), np.empty(predictor.shape), np.empty(predictor.shape))
        scores, slope, curvature = (a.reshape(-1, self.outputs) for a in (predictor, *terms[1:]))
        _softmax(scores, target.ravel(), weight.ravel(), terms.value.ravel(), slope, curvature)
        return terms

    def couplings(self, probabilities: Floats, weight: Floats) -> Floats:
        """w pₖ pₗ for each pair l < k. The Hessian in η is the Laplacian of the graph with these edges."""
        pairs = np.empty((weight.size, self.outputs * (self.outputs - 1) // 2))
        _couplings(probabilities.reshape(-1, self.outputs), weight.ravel(), pairs)
        return pairs.reshape(len(weight), -1)

    def start(self, mean: Floats) -> Floats:
        return np.log(mean) - np.log(mean).mean()  # type: ignore[no-any-return]

    def check(self, block: Block, design: DesignInfo) -> None:
        """Class codes are in range by construction."""


@kernel
def _logistic(
    predictor: Floats, target: Floats, weight: Floats, value: Floats, slope: Floats, curvature: Floats
) -> None:
    # Short loops overlap their iterations better than one long chain of dependent operations.
    for i in range(len(predictor)):
        curvature[i] = exp_of_negative(-abs(predictor[i]))
    for i in range(len(predictor)):
        value[i] = log1p_of_fraction(curvature[i])
    for i in range(len(predictor)):
        sign, small = 1.0 - 2.0 * target[i], curvature[i]
        error = sign * predictor[i]  # positive where the row is on the wrong side
        likelier = 1.0 / (1.0 + small)
        value[i] = weight[i] * (value[i] + (error if error > 0 else 0.0))
        slope[i] = weight[i] * sign * likelier * (1.0 if error > 0 else small)
        curvature[i] = weight[i] * small * likelier * likelier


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
def _softmax(scores: Floats, target: Floats, weight: Floats, value: Floats, slope: Floats, curvature: Floats) -> None:
    """The row's own class is kept apart from the `rest`, which so keeps its digits when the row is predicted well."""
    rows, classes = scores.shape
    labels, own, rest = target.astype(np.uint32), np.empty(rows), np.empty(rows)
    for i in range(rows):
        value[i] = scores[i, labels[i]]
    tops = exp_of_gaps(scores)
    for i in range(rows):
        own[i], scores[i, labels[i]] = scores[i, labels[i]], 0.0
    for i in range(rows):
        total = 0.0
        for k in range(classes):
            total += scores[i, k]
        rest[i] = total
    for i in range(rows):
        excess = rest[i] if own[i] == 1 else max(own[i] + rest[i] - 1, 0.0)
        value[i] = weight[i] * (max(tops[i] - value[i], 0.0) + log1p_of_positive(excess))
    for i in range(rows):
        label, factor, scale = labels[i], weight[i], 1.0 / (own[i] + rest[i])
        for k in range(classes):
            share = scores[i, k] * scale
            scores[i, k], slope[i, k], curvature[i, k] = share, factor * share, factor * share * abs(1.0 - share)
        scores[i, label], slope[i, label] = own[i] * scale, -factor * rest[i] * scale
        curvature[i, label] = factor * own[i] * rest[i] * scale * scale


@kernel
def _couplings(probabilities: Floats, weight: Floats, pairs: Floats) -> None:
    for i in range(len(probabilities)):
        at = np.uint64(0)
        for k in range(probabilities.shape[1]):
            factor = weight[i] * probabilities[i, k]
            for other in range(np.uint64(k)):
                pairs[i, at + other] = factor * probabilities[i, other]
            at += np.uint64(k)
