"""One pass scores any number of models on the training, validation and test rows."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from operator import or_
from typing import Any

import numpy as np

from linfold.core.block import BLOCK_BYTES, Block
from linfold.core.checks import check_roles
from linfold.core.jit import kernel
from linfold.core.layout import Layout
from linfold.core.linalg.loops import sort_by_group
from linfold.core.linalg.tile import tiles
from linfold.core.losses.links import Mean
from linfold.core.model.predictor import Predictor
from linfold.core.model.rules import Anomaly, Classification, Prediction, Regression
from linfold.core.rows import Rows
from linfold.core.selection.metrics import ClassScores, FlagScores, RegressionScores, Scores
from linfold.core.selection.overview import Onlooker, Overview
from linfold.core.selection.ranking import Ranking, ranking_for
from linfold.core.summaries.keyed import Keyed
from linfold.core.summaries.moments import Moments
from linfold.core.types import Floats, Ints, Mask
from linfold.errors import InputError

SMALLEST_PROBABILITY = float(np.finfo(np.float64).eps)


@dataclass(frozen=True, eq=False)
class Exam:
    """Scores `predictor` on some parts. Exams with the same key add up."""

    key: Any
    predictor: Predictor
    parts: tuple[int, ...]
    probabilities: bool = True
    """Without them only the decisions are scored, which is several times quicker."""


def score(
    rows: Rows, predictors: Sequence[Predictor], validators: Sequence[Mapping[int, Predictor]] = ()
) -> list[dict[str, Scores]]:
    """Each predictor's "train", "test" and, given its fits by validation fold, "cv" scores, where there are rows."""
    return _by_predictor(examine(rows, _exams(rows, predictors, validators)), len(predictors))


def score_and_sample(
    rows: Rows, predictors: Sequence[Predictor], validators: Sequence[Mapping[int, Predictor]] = ()
) -> tuple[list[dict[str, Scores]], Overview]:
    """`score`, and from the same pass an overview of the rows."""
    onlooker = Onlooker(rows)
    found = examine(rows.numbered(), _exams(rows, predictors, validators), onlooker)
    return _by_predictor(found, len(predictors)), onlooker.overview(found)


def _exams(rows: Rows, predictors: Sequence[Predictor], validators: Sequence[Mapping[int, Predictor]]) -> list[Exam]:
    split, exams = rows.split, []
    for index, predictor in enumerate(predictors):
        exams.append(Exam((index, "train"), predictor, tuple(range(split.folds))))
        exams += validation_exams((index, "cv"), validators[index]) if validators else []
        exams.append(Exam((index, "test"), predictor, (split.test,)))
    return exams


def _by_predictor(found: Keyed[Any, Any], count: int) -> list[dict[str, Scores]]:
    return [{name: found[i, name] for name in ("train", "cv", "test") if (i, name) in found} for i in range(count)]


def tested(scores: Mapping[str, Scores]) -> Scores:
    if "test" not in scores:
        raise InputError("No row has a weight above zero, so there is nothing to score: check the weights.")
    return scores["test"]


def validation_exams(key: Any, validators: Mapping[int, Predictor]) -> list[Exam]:
    return [Exam(key, predictor, (fold,)) for fold, predictor in validators.items()]


def examine(rows: Rows, exams: Sequence[Exam], onlooker: Onlooker | None = None) -> Keyed[Any, Any]:
    sizes, layout = dict.fromkeys((exam.key for exam in exams), 0), rows.layout
    for exam in exams:
        sizes[exam.key] += int(rows.counts[list(exam.parts)].sum())
    columns = len(layout.classes) if len(layout.classes) > 2 else max(len(layout.targets), 1)
    rankings = {key: ranking_for(size * columns) for key, size in sizes.items()}
    return rows.fold(partial(_examine, exams, rankings, onlooker), "scores")


def _examine(
    exams: Sequence[Exam], rankings: dict[Any, type[Ranking]], onlooker: Onlooker | None, block: Block
) -> Keyed[Any, Any]:
    layout = exams[0].predictor.layout
    check_roles(block, layout)
    total: Keyed[Any, Any] = onlooker.summarize(block) if onlooker else Keyed()
    step = max(BLOCK_BYTES // (16 * max(layout.strata, len(layout.targets), len(layout.dense) // 2)), 256)
    for parts in dict.fromkeys(exam.parts for exam in exams):
        for piece in _pieces(block, parts, step):
            for exam in exams:
                if exam.parts == parts:
                    total += Keyed({exam.key: _scores(exam, piece, rankings[exam.key])})
    return total


def _pieces(block: Block, parts: tuple[int, ...], step: int) -> Iterator[Block]:
    """The rows of these parts that have weight, `step` at a time."""
    part = np.zeros(len(block), np.int32) if block.part is None else block.part
    chosen = reduce(or_, (part == own for own in parts))
    if block.weight is not None:
        chosen &= block.weight > 0
    if chosen.all():
        return (block[start : start + step] for start in range(0, len(block), step))
    rows = np.flatnonzero(chosen)
    return (block[rows[start : start + step]] for start in range(0, len(rows), step))


def _scores(exam: Exam, block: Block, ranking: type[Ranking]) -> Scores:
    predictor = exam.predictor
    rule, prediction = predictor.rule, predictor.predict(block, exam.probabilities)
    weights = np.ones(len(block)) if block.weight is None else block.weight
    size = (len(block), float(weights.sum()))
    if isinstance(rule, Regression):
        assert block.target is not None
        rule.loss.check(block, predictor.layout)
        errors = np.abs(block.target - prediction.value)
        with np.errstate(all="ignore"):
            deviance = 2 * rule.loss.family.half_deviance(block.target, Mean(prediction.value, errors, 0.0))
        layout = Layout(dense=predictor.layout.targets)
        targets = Moments.of(Block(block.target), layout, np.arange(len(block)), block.weight, diagonal=True)
        return RegressionScores(*size, weights @ errors**2, weights @ errors, weights @ deviance, targets)
    if isinstance(rule, Classification):
        scores = _class_scores(block, prediction, weights, predictor.layout, ranking)
        if predictor.code is None or not exam.probabilities:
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
    return replace(scores, log_loss=weights @ log_loss, brier=weights @ np.mean((shares - truth) ** 2, axis=1))


def _log_loss(probabilities: Floats) -> Floats:
    return -np.log(np.maximum(probabilities, SMALLEST_PROBABILITY))


def _label_scores(truth: Mask, given: Mask, weights: Floats, ranking: Ranking) -> ClassScores:
    outcomes = np.array([[weights @ (t & g) for g in (~given, given)] for t in (~truth, truth)]).transpose(2, 0, 1)
    correct = float(weights @ (truth == given).all(axis=1))
    return ClassScores(
        len(truth), float(weights.sum()), outcomes, correct, list(range(truth.shape[1])), ranking=ranking
    )


def _class_scores(
    block: Block, prediction: Prediction, weights: Floats, layout: Layout, ranking: type[Ranking]
) -> ClassScores:
    assert block.labels is not None
    classes, labels, total = layout.strata, block.labels, float(weights.sum())
    confusion = _confusion(labels, prediction.value, weights, classes)
    found, actual, claimed = confusion.diagonal(), confusion.sum(axis=1), confusion.sum(axis=0)
    outcomes = np.array([[total - actual - claimed + found, claimed - found], [actual - found, found]])
    focus = [layout.positive] if classes == 2 else list(range(classes))
    scores = ClassScores(len(block), total, outcomes.transpose(2, 0, 1), float(found.sum()), focus, confusion)
    if (shares := prediction.probabilities) is None:
        return scores
    own, squares = _misses(shares, labels, weights)
    ranked = ranking.of(shares[:, focus] if classes == 2 else shares, labels[:, None] == focus, weights)
    return replace(scores, log_loss=float(weights @ _log_loss(own)), brier=squares / classes, ranking=ranked)


@kernel
def _confusion(labels: Ints, predicted: Ints, weights: Floats, classes: int) -> Floats:
    confusion = np.zeros((classes, classes))
    for row in range(len(labels)):
        confusion[labels[row], predicted[row]] += weights[row]
    return confusion


@kernel
def _misses(shares: Floats, labels: Ints, weights: Floats) -> tuple[Floats, float]:
    """The probability of each row's own class, and the weighted sum of all the probabilities' squared errors."""
    own, squares = np.empty(len(labels)), 0.0
    for row, label in enumerate(labels):
        own[row] = shares[row, label]
        for other in range(shares.shape[1]):
            squares += weights[row] * (shares[row, other] - (other == label)) ** 2
    return own, squares


def _columns(predictor: Predictor, block: Block, weights: Floats) -> Floats:
    """How each code column does on the rows of its own classes."""
    code, rule = predictor.code, predictor.rule
    assert code is not None and block.labels is not None and isinstance(rule, Classification)
    outcomes = np.zeros((code.shape[1], 2))
    intercept = predictor.intercept + (0 if rule.bias is None else rule.bias)
    order, starts = sort_by_group(block.labels, np.arange(len(code)), len(code))
    for word, start, end in zip(code, starts[:-1], starts[1:], strict=True):
        own = np.flatnonzero(word)
        coef = np.ascontiguousarray(predictor.coef[:, own])
        for tile in tiles(block, predictor.layout, order[start:end], outputs=len(own)):
            offset = 0 if block.offset is None else block.offset[tile.rows, None]
            right = weights[tile.rows] @ ((tile.times(coef) + intercept[own] + offset > 0) == (word[own] > 0))
            outcomes[own] += np.column_stack([weights[tile.rows].sum() - right, right])
    return outcomes
