"""How one model's predictions for one block compare with its targets."""

from dataclasses import replace

import numpy as np

from linfold.core.block import Block
from linfold.core.design.design_info import DesignInfo, number_terms
from linfold.core.jit import kernel
from linfold.core.linalg.loops import sort_by_group
from linfold.core.linalg.tile import tiles
from linfold.core.losses.links import Mean
from linfold.core.prediction.predictor import Predictor
from linfold.core.prediction.rules import Anomaly, Classification, Prediction, Regression
from linfold.core.selection.metrics import ClassScores, FlagScores, RegressionScores, Scores
from linfold.core.selection.ranking import Ranking
from linfold.core.summaries.moments import Moments
from linfold.core.types import Floats, Ints, Mask

SMALLEST_PROBABILITY = float(np.finfo(np.float64).eps)


def score_block(predictor: Predictor, block: Block, ranking: type[Ranking], probabilities: bool) -> Scores:
    rule, prediction = predictor.rule, predictor.predict(block, probabilities)
    weights = np.ones(len(block)) if block.weight is None else block.weight
    size = (len(block), float(weights.sum()))
    if isinstance(rule, Regression):
        assert block.target is not None
        errors = np.abs(block.target - prediction.value)
        deviance = _deviance(predictor, rule, block, prediction.value)
        design = DesignInfo(number_terms(predictor.design.targets))
        targets = Moments.of(Block(block.target), design, np.arange(len(block)), block.weight, diagonal=True)
        return RegressionScores(*size, weights @ errors**2, weights @ errors, weights @ deviance, targets)
    if isinstance(rule, Classification):
        scores = _class_scores(block, prediction, weights, predictor.design, ranking)
        if predictor.code is None or not probabilities:
            return scores
        return replace(scores, column_outcomes=_columns(predictor, block, weights))
    if isinstance(rule, Anomaly):
        if block.labels is None or rule.normal is None:
            return FlagScores(*size, float(weights @ prediction.value))
        assert prediction.score is not None
        truth = (block.labels != rule.normal)[:, None]
        oddness = prediction.score / (prediction.score + rule.threshold)
        return _label_scores(truth, prediction.value[:, None], weights, ranking.of(oddness[:, None], truth, weights))
    assert block.target is not None and prediction.probabilities is not None
    truth, shares = block.target > 0, prediction.probabilities
    scores = _label_scores(truth, prediction.value > 0, weights, ranking.of(shares, truth, weights))
    log_loss = _log_loss(np.where(truth, shares, 1 - shares)).mean(axis=1)
    brier = np.mean((shares - truth) ** 2, axis=1)
    return replace(scores, log_loss=float(weights @ log_loss), brier=float(weights @ brier))


def _deviance(predictor: Predictor, rule: Regression, block: Block, mean: Floats) -> Floats:
    """Of each row's total. That of a binomial one is its trials times the deviance of its share."""
    trials: Floats | float = 1.0
    if predictor.is_rate and rule.family == "binomial" and block.exposure is not None:
        trials = block.exposure[:, None]
        block, mean = block.as_rates(), mean / trials
    assert block.target is not None
    rule.loss.check(block, predictor.design)
    with np.errstate(all="ignore"):
        return 2 * trials * rule.loss.family.half_deviance(block.target, Mean(mean, mean, 0.0))


def _log_loss(probabilities: Floats) -> Floats:
    return -np.log(np.maximum(probabilities, SMALLEST_PROBABILITY))


def _label_scores(truth: Mask, given: Mask, weights: Floats, ranking: Ranking) -> ClassScores:
    outcomes = np.array([[weights @ (t & g) for g in (~given, given)] for t in (~truth, truth)]).transpose(2, 0, 1)
    correct = float(weights @ (truth == given).all(axis=1))
    return ClassScores(
        len(truth), float(weights.sum()), outcomes, correct, list(range(truth.shape[1])), ranking=ranking
    )


def _class_scores(
    block: Block, prediction: Prediction, weights: Floats, design: DesignInfo, ranking: type[Ranking]
) -> ClassScores:
    assert block.labels is not None
    classes, labels, total = design.strata, block.labels, float(weights.sum())
    confusion = _confusion(labels, prediction.value, weights, classes)
    found, actual, claimed = confusion.diagonal(), confusion.sum(axis=1), confusion.sum(axis=0)
    outcomes = np.array([[total - actual - claimed + found, claimed - found], [actual - found, found]])
    focus = [design.positive] if classes == 2 else list(range(classes))
    scores = ClassScores(len(block), total, outcomes.transpose(2, 0, 1), float(found.sum()), focus, confusion)
    if (shares := prediction.probabilities) is None:
        return scores
    of_truth, squares = _misses(shares, labels, weights)
    ranked = ranking.of(shares[:, focus] if classes == 2 else shares, labels[:, None] == focus, weights)
    return replace(scores, log_loss=float(weights @ _log_loss(of_truth)), brier=squares / classes, ranking=ranked)


@kernel
def _confusion(labels: Ints, predicted: Ints, weights: Floats, classes: int) -> Floats:
    confusion = np.zeros((classes, classes))
    for row in range(len(labels)):
        confusion[labels[row], predicted[row]] += weights[row]
    return confusion


@kernel
def _misses(shares: Floats, labels: Ints, weights: Floats) -> tuple[Floats, float]:
    """The probability of each row's own class, and the weighted sum of all the probabilities' squared errors."""
    of_truth, squares = np.empty(len(labels)), 0.0
    for row, label in enumerate(labels):
        of_truth[row] = shares[row, label]
        for other in range(shares.shape[1]):
            squares += weights[row] * (shares[row, other] - (other == label)) ** 2
    return of_truth, squares


def _columns(predictor: Predictor, block: Block, weights: Floats) -> Floats:
    """How each code column does on the rows of its own classes."""
    code, rule = predictor.code, predictor.rule
    assert code is not None and block.labels is not None and isinstance(rule, Classification)
    outcomes = np.zeros((code.shape[1], 2))
    intercept = predictor.intercept + (0 if rule.bias is None else rule.bias)
    offsets = predictor.offset(block)
    order, starts = sort_by_group(block.labels, np.arange(len(code)), len(code))
    for word, start, end in zip(code, starts[:-1], starts[1:], strict=True):
        columns = np.flatnonzero(word)
        coef = np.ascontiguousarray(predictor.coef[:, columns])
        for tile in tiles(block, predictor.design, order[start:end], outputs=len(columns)):
            offset = 0 if offsets is None else offsets[tile.rows, None]
            right = weights[tile.rows] @ ((tile.times(coef) + intercept[columns] + offset > 0) == (word[columns] > 0))
            outcomes[columns] += np.column_stack([weights[tile.rows].sum() - right, right])
    return outcomes
