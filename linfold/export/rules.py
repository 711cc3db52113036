"""The decision rules of `linfold.core.prediction`, as nodes."""

from collections.abc import Callable, Sequence
from math import inf, log, nan

import numpy as np

from linfold.core.design.symbolic import Node, apply, choose, greatest, label, least, total
from linfold.core.prediction.decoding import COUPLING_ROUNDS, TIE_BREAK, Decoder
from linfold.core.prediction.model import Model
from linfold.core.prediction.rules import Anomaly, Classification, MultiLabel, Regression
from linfold.core.recipe import Decoding, LinkName
from linfold.errors import InputError
from linfold.export.functions import LARGEST, exp, log1p, logistic, normal, one_minus_exp

MOST_CODE_ENTRIES = 10_000

type Outcomes = tuple[Node, Node]
"""Something of a code column's −1 outcome, and of its +1 outcome."""


def outputs_of(model: Model, predictors: list[Node]) -> list[Node]:
    """In the order of `prediction_schema`."""
    targets = model.encoder.targets
    match model.predictor.rule:
        case Regression(link=link, smearing=smearing):
            factors = np.broadcast_to(1.0 if smearing is None else smearing, len(predictors))
            return [_LINKS[link](eta)[1] * factor for eta, factor in zip(predictors, factors, strict=True)]
        case Anomaly(threshold=threshold):
            score = total(coordinate * coordinate for coordinate in predictors)
            return [label(choose(score > threshold, 1, 0), (False, True)), score]
        case MultiLabel(thresholds=thresholds):
            shares = [logistic(eta)[1] for eta in predictors]
            chosen = [eta > 0 if thresholds is None else shares[k] >= thresholds[k] for k, eta in enumerate(predictors)]
            return [*(label(choose(c, 1, 0), t.labels) for c, t in zip(chosen, targets, strict=True)), *shares]
        case Classification() as rule:
            shares = _probabilities(rule, predictors) if rule.link else []
            return [label(_decision(rule, predictors, shares), targets[0].labels), *shares]


def _with_complement(mean: Node) -> Outcomes:
    return 1 - mean, mean


def _cloglog(eta: Node) -> Outcomes:
    hazard = exp(least(eta, 700))
    return exp(-hazard), one_minus_exp(hazard)


_LINKS: dict[LinkName, Callable[[Node], Outcomes]] = {
    "identity": _with_complement,
    # PostgreSQL takes an overflow for an error, which would cost every other row its score.
    "log": lambda eta: _with_complement(choose(eta > log(LARGEST), inf, exp(eta))),
    "inverse": lambda eta: _with_complement(1 / choose(eta.equals(0), nan, eta)),
    "logit": logistic,
    "probit": normal,
    "cloglog": _cloglog,
}


def _decision(rule: Classification, predictors: list[Node], shares: list[Node]) -> Node:
    if shares and rule.costs is not None:
        return _first_largest([-total(map(Node.__mul__, shares, costs)) for costs in rule.costs.T])
    bias = np.broadcast_to(0.0 if rule.bias is None else rule.bias, len(predictors))
    if rule.code is not None and rule.is_binary:
        positive = int(rule.code[1, 0] > 0)
        if shares and rule.thresholds is not None:
            chosen = shares[positive] >= rule.thresholds[0]
        else:
            chosen = predictors[0] > -bias[0]
        return choose(chosen, positive, 1 - positive)
    biased = list(map(Node.__add__, predictors, bias))
    if rule.code is None or rule.decoder.is_one_vs_rest:
        return _first_largest(biased)
    return _first_largest(_scores(rule.decoder, biased, rule.decoding))


def _first_largest(scores: list[Node]) -> Node:
    best = greatest(*scores)
    return choose(*(part for k, score in enumerate(scores[:-1]) for part in (score.equals(best), k)), len(scores) - 1)


def _probabilities(rule: Classification, predictors: list[Node]) -> list[Node]:
    assert rule.link is not None
    if rule.code is None:
        best = greatest(*predictors)
        return _normalised([_small(eta - best) for eta in predictors])
    if rule.is_binary:
        outcomes = _LINKS[rule.link](predictors[0])[:: rule.code[1, 0]]
        return [least(greatest(p, 0), 1) if rule.link in ("identity", "log", "inverse") else p for p in outcomes]
    decoder = rule.decoder
    if decoder.is_one_vs_rest:
        return _normalised([logistic(greatest(eta, -700))[1] for eta in predictors])
    smalls = [_small(-abs(eta)) for eta in predictors]
    odds = [(choose(e > 0, 1 / s, s), choose(e > 0, s, 1 / s)) for e, s in zip(predictors, smalls, strict=True)]
    against = zip(_by_class(decoder, odds), decoder.meetings, strict=True)
    shares = _normalised([1 / (summed / meetings + 1) for summed, meetings in against])
    if np.count_nonzero(decoder.code) > 2 * decoder.code.shape[1]:
        wins = [_with_complement(logistic(greatest(eta, -345))[1]) for eta in predictors]
        for _ in range(COUPLING_ROUNDS):
            shares = _bradley_terry_round(decoder, wins, shares)
    return shares


def _small(exponent: Node) -> Node:
    """Floored as `exp_of_negative` is, so that products and reciprocals stay within range."""
    return apply("exp", greatest(exponent, -345))


def _normalised(shares: list[Node]) -> list[Node]:
    whole = total(shares)
    return [share / whole for share in shares]


def _by_class(decoder: Decoder, costs: Sequence[Outcomes]) -> list[Node]:
    """For each class, the sum over its own columns of the cost of its outcome there."""
    if (entries := np.count_nonzero(decoder.code)) > MOST_CODE_ENTRIES:
        raise InputError(
            f"The code matrix has {entries:,} entries other than 0, and the limit for export is {MOST_CODE_ENTRIES:,}."
        )
    return [total(costs[j][int(word[j] > 0)] for j in np.flatnonzero(word).tolist()) for word in decoder.code]


def _scores(decoder: Decoder, margins: list[Node], decoding: Decoding) -> list[Node]:
    unused = decoder.code.shape[1] - decoder.used
    if decoding == "hamming":
        distances = _by_class(decoder, [(choose(margin > 0, 1, 0), choose(margin > 0, 0, 1)) for margin in margins])
        summed = _by_class(decoder, [(-margin, margin) for margin in margins])
        return [s / (TIE_BREAK * (abs(s) + 1)) - (d + n / 2) for d, n, s in zip(distances, unused, summed, strict=True)]
    smalls = [(margin, _small(-abs(margin))) for margin in margins]
    if decoding == "euclidean":
        wins = [choose(margin > 0, 1, small) / (small + 1) for margin, small in smalls]
        distances = _by_class(decoder, [(4 * win**2, 4 * (1 - win) ** 2) for win in wins])
        return [-(distance + count) for distance, count in zip(distances, unused, strict=True)]
    commons = [(margin, log1p(small)) for margin, small in smalls]
    losses = _by_class(decoder, [(common + greatest(m, 0), common + greatest(-m, 0)) for m, common in commons])
    return [-(loss / count) for loss, count in zip(losses, decoder.used, strict=True)]


def _bradley_terry_round(decoder: Decoder, wins: list[Outcomes], shares: list[Node]) -> list[Node]:
    sides = [
        [total(shares[k] for k in np.flatnonzero(column == sign)) + 1e-300 for sign in (-1, 1)]
        for column in decoder.code.T
    ]
    gains = _by_class(decoder, [(win[0] / side[0], win[1] / side[1]) for win, side in zip(wins, sides, strict=True)])
    losses = _by_class(decoder, [(loss, loss) for loss in (1 / (minus + plus) for minus, plus in sides)])
    # The floor on a gain moves no share above its own floor, and keeps PostgreSQL from an underflow.
    steps = zip(shares, gains, losses, strict=True)
    improved = _normalised([share * greatest(gain / loss, 1e-160) for share, gain, loss in steps])
    return [greatest(share, 1e-150) for share in improved]
