"""One pass scores any number of models on the training, validation and test rows."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from operator import or_
from typing import Any

import numpy as np

from linfold.core.block import BLOCK_BYTES, Block
from linfold.core.data.checks import check_roles
from linfold.core.data.problems import Problems
from linfold.core.data.rows import Rows
from linfold.core.data.sample import Sample
from linfold.core.design.design_info import DesignInfo, number_terms
from linfold.core.engine.keyed import Keyed
from linfold.core.jit import kernel
from linfold.core.linalg.loops import sort_by_group
from linfold.core.linalg.tile import tiles
from linfold.core.losses.families import COUNT_FAMILIES, TINY
from linfold.core.losses.links import Mean
from linfold.core.prediction.predictor import Predictor
from linfold.core.prediction.rules import Anomaly, Classification, Prediction, Regression
from linfold.core.selection.breakdown import Breakdown, BreakdownSummary
from linfold.core.selection.metrics import PARTS, ClassScores, FlagScores, RegressionScores, Scores
from linfold.core.selection.ranking import Ranking, ranking_for
from linfold.core.selection.stability import sampling_rates
from linfold.core.summaries.columns import ColumnStats
from linfold.core.summaries.moments import Moments
from linfold.core.summaries.pools import Pools
from linfold.core.types import Floats, Ints, Mask
from linfold.errors import InputError

SAMPLED_ROWS = 1500
BREAKDOWN_ROWS, BREAKDOWN_VALUES = 300_000, 30_000_000
"""Past so many rows, or numbers in them, breakdowns are of a sample."""
SMALLEST_PROBABILITY = float(np.finfo(np.float64).eps)


@dataclass(frozen=True, eq=False)
class ScoreRequest:
    """Scores `predictor` on some parts. Requests with the same key add up."""

    key: Any
    predictor: Predictor
    parts: tuple[int, ...]
    probabilities: bool = True
    """Without them only the final decisions are scored, which is several times quicker."""


def score(
    rows: Rows,
    predictors: Sequence[Predictor],
    validators: Sequence[Mapping[int, Predictor]] = (),
    also: Callable[[Block], Any] | None = None,
) -> tuple[list[dict[str, Scores]], Overview]:
    """Each predictor's scores by part, where there are rows, and from the same pass an overview of the rows.

    The parts are "train", "test" and, given the predictor's fits by validation fold, "cv".
    """
    split, summary, requests = rows.split, OverviewSummary(rows, predictors, also), []
    for index, predictor in enumerate(predictors):
        by_fold = validators[index] if validators else {}
        requests.append(ScoreRequest((index, "train"), predictor, tuple(range(split.folds))))
        requests += [ScoreRequest((index, "cv"), validator, (fold,)) for fold, validator in by_fold.items()]
        requests.append(ScoreRequest((index, "test"), predictor, (split.test,)))
    found = score_requests(rows.numbered(), requests, summary)
    scores = [{part: found[i, part] for part in PARTS if (i, part) in found} for i in range(len(predictors))]
    return scores, summary.overview(found)


def tested(scores: Mapping[str, Scores]) -> Scores:
    if "test" not in scores:
        raise InputError("No row has a weight above zero, so there is nothing to score: check the weights.")
    return scores["test"]


def score_requests(
    rows: Rows, requests: Sequence[ScoreRequest], overview: OverviewSummary | None = None, pooled: int = 0
) -> Keyed[Any, Any]:
    """Where the caller will add up the scores of several keys, `pooled` bounds the rows in such a sum."""
    sizes, design = dict.fromkeys((request.key for request in requests), 0), rows.design
    for request in requests:
        sizes[request.key] += int(rows.counts[list(request.parts)].sum())
    columns = len(design.classes) if len(design.classes) > 2 else max(len(design.targets), 1)
    rankings = {key: ranking_for((pooled or size) * columns) for key, size in sizes.items()}
    return rows.fold(partial(_score_requests, requests, rankings, overview), "scores")


def _score_requests(
    requests: Sequence[ScoreRequest], rankings: dict[Any, type[Ranking]], overview: OverviewSummary | None, block: Block
) -> Keyed[Any, Any]:
    design = requests[0].predictor.design
    check_roles(block, design)
    total: Keyed[Any, Any] = overview.summarize(block) if overview else Keyed()
    step = max(BLOCK_BYTES // (16 * max(design.strata, len(design.targets), len(design.dense) // 2)), 256)
    for parts in dict.fromkeys(request.parts for request in requests):
        for piece in _pieces(block, parts, step):
            for request in requests:
                if request.parts == parts:
                    scores = score_block(request.predictor, piece, rankings[request.key], request.probabilities)
                    total += Keyed({request.key: scores})
    return total


def _pieces(block: Block, parts: tuple[int, ...], step: int) -> Iterator[Block]:
    """The rows of these parts that have weight, `step` at a time."""
    part = np.zeros(len(block), np.int32) if block.part is None else block.part
    chosen = reduce(or_, (part == wanted for wanted in parts))
    if block.weight is not None:
        chosen &= block.weight > 0
    if chosen.all():
        return (block[start : start + step] for start in range(0, len(block), step))
    rows = np.flatnonzero(chosen)
    return (block[rows[start : start + step]] for start in range(0, len(rows), step))


@dataclass(frozen=True, eq=False)
class Overview:
    """What the scoring pass learns for reports, beside the scores."""

    sample: Block
    """For plots. It is even, except that a rare class gets enough rows to be seen."""
    columns: ColumnStats | None
    """Of the training rows as they are, which a reweighted fit never sees; if none train, of the rest."""
    training_rows: int
    breakdowns: Mapping[Predictor, Mapping[str, Breakdown]]
    """For "train" and "test", where there are such rows."""
    training_sample: Block
    """A larger and even one, for the distributions that a model carries."""
    also: Any
    """The sum of any further summary that the caller gave."""


class OverviewSummary:
    """Summarises numbered blocks for an `Overview`."""

    def __init__(self, rows: Rows, predictors: Sequence[Predictor], also: Callable[[Block], Any] | None) -> None:
        self.also, self.training_rates = also, sampling_rates(rows)
        design, counts = rows.design, rows.counts
        size = min(SAMPLED_ROWS, BLOCK_BYTES // (8 * len(design.dense) + 1))
        least = size / (4 * design.strata) / np.maximum(counts.sum(axis=0), 1)
        self.rates = np.full(counts.shape, size / max(int(counts.sum()), 1)).clip(min=least).clip(max=1)
        trains = np.ones(counts.shape) * (np.arange(len(counts)) < rows.split.folds)[:, None]
        self.training_rows = int(np.sum(counts * trains))
        described = Problems.single(trains if self.training_rows else 1 - trains)
        is_needed = design.classes or rows.has_exposure or not self.training_rows
        self.pools = Pools(described, design, diagonal=True) if is_needed else None
        self.breakdowns = [BreakdownSummary(predictor, counts.sum(axis=0)) for predictor in predictors]
        values = sum(len(design.dense) + 10 * len(predictor.intercept) for predictor in predictors)
        most, tested = (
            min(BREAKDOWN_ROWS / len(predictors) ** 0.5, BREAKDOWN_VALUES / values),
            np.sum(counts * (1 - trains)),
        )
        # Beside test rows, the training rows only show where they lie, for which fewer will do.
        parts = {"train": (trains, most / 10 if tested else most), "test": (1 - trains, most)}
        self.part_rates = {
            part: cells * min(size / total, 1)
            for part, (cells, size) in parts.items()
            if (total := np.sum(counts * cells))
        }

    def summarize(self, block: Block) -> Keyed[Any, Any]:
        moments = {"moments": self.pools.summarize(block)} if self.pools else {}
        found: Keyed[Any, Any] = Keyed({"sample": Sample.of(block, self.rates), **moments})
        found |= {
            "training sample": Sample.of(block, self.training_rates),
            "also": self.also(block) if self.also else 0,
        }
        for part, rates in self.part_rates.items():
            [rows] = Sample.of(block, rates).blocks
            if len(rows := rows if rows.weight is None else rows[np.flatnonzero(rows.weight > 0)]):
                found |= {("breakdown", at, part): summary(rows) for at, summary in enumerate(self.breakdowns)}
        return found

    def overview(self, found: Keyed[Any, Any]) -> Overview:
        totals = self.pools.totals(found["moments"], 0) if self.pools else None
        breakdowns = {
            summary.predictor: {part: found[key] for part in PARTS if (key := ("breakdown", at, part)) in found}
            for at, summary in enumerate(self.breakdowns)
        }
        sample, training_sample = found["sample"].as_block(), found["training sample"].as_block()
        columns = totals.columns if totals else None
        return Overview(sample, columns, self.training_rows, breakdowns, training_sample, found["also"])


def score_block(predictor: Predictor, block: Block, ranking: type[Ranking], probabilities: bool) -> Scores:
    rule, prediction = predictor.rule, predictor.predict(block, probabilities)
    weights = np.ones(len(block)) if block.weight is None else block.weight
    size = (len(block), float(weights.sum()))
    if isinstance(rule, Regression):
        return _regression_scores(predictor, block, prediction.value, weights, ranking if probabilities else None)
    if isinstance(rule, Classification):
        scores = _class_scores(block, prediction, weights, predictor.design, ranking)
        if predictor.code is None or not probabilities:
            return scores
        return replace(scores, column_outcomes=_column_outcomes(predictor, rule, block, weights))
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


def _regression_scores(
    predictor: Predictor, block: Block, mean: Floats, weights: Floats, ranking: type[Ranking] | None
) -> RegressionScores:
    rule, totals = predictor.rule, block.target
    assert totals is not None and isinstance(rule, Regression)
    errors, design = np.abs(totals - mean), DesignInfo(number_terms(predictor.design.targets))
    targets = Moments.of(Block(totals), design, np.arange(len(block)), block.weight, diagonal=True)
    sums = len(block), float(weights.sum()), weights @ errors**2, weights @ errors
    is_single, ranked, pearson = totals.shape[1] == 1, None, None
    if ranking and is_single and rule.family != "gaussian":
        exposure = predictor.exposure(block)
        rates = (mean[:, 0] / exposure).clip(0, 1e15)
        order, is_total = np.tile(rates / (1 + rates), 2)[:, None], np.arange(2 * len(block))[:, None] < len(block)
        ranked = ranking.of(order, is_total, np.r_[weights * totals[:, 0], weights * exposure])
    # The deviance of a binomial total is its trials times that of its share.
    if predictor.is_rate and rule.family == "binomial" and block.exposure is not None:
        mean, weights, block = mean / block.exposure[:, None], weights * block.exposure, block.as_rates()
    assert block.target is not None
    rule.loss.check(block, predictor.design)
    with np.errstate(all="ignore"):
        deviance = 2 * weights @ rule.loss.family.half_deviance(block.target, fitted := Mean(mean, mean, 0.0))
        if is_single and rule.family in COUNT_FAMILIES:
            variance = np.maximum(rule.loss.family.variance(fitted)[0], TINY)
            pearson = float(weights @ ((block.target - mean) ** 2 / variance)[:, 0])
    return RegressionScores(*sums, deviance, targets, pearson, ranked)


def _log_loss(probabilities: Floats) -> Floats:
    return -np.log(np.maximum(probabilities, SMALLEST_PROBABILITY))


def _label_scores(truth: Mask, given: Mask, weights: Floats, ranking: Ranking) -> ClassScores:
    outcomes = np.array([[weights @ (t & g) for g in (~given, given)] for t in (~truth, truth)]).transpose(2, 0, 1)
    correct = float(weights @ (truth == given).all(axis=1))
    focus = list(range(truth.shape[1]))
    return ClassScores(len(truth), float(weights.sum()), outcomes, correct, focus, ranking=ranking)


def _class_scores(
    block: Block, prediction: Prediction, weights: Floats, design: DesignInfo, ranking: type[Ranking]
) -> ClassScores:
    assert block.labels is not None
    classes, labels, total = design.strata, block.labels, float(weights.sum())
    confusion = np.zeros((classes, classes))
    _add_confusion(labels, prediction.value, weights, confusion)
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
def _add_confusion(labels: Ints, predicted: Ints, weights: Floats, confusion: Floats) -> None:
    for row in range(len(labels)):
        confusion[labels[row], predicted[row]] += weights[row]


@kernel
def _misses(shares: Floats, labels: Ints, weights: Floats) -> tuple[Floats, float]:
    """The probability of each row's own class, and the weighted sum of all the probabilities' squared errors."""
    of_truth, squares = np.empty(len(labels)), 0.0
    for row, label in enumerate(labels):
        of_truth[row] = shares[row, label]
        for other in range(shares.shape[1]):
            error = shares[row, other] - (other == label)
            squares += weights[row] * error * error
    return of_truth, squares


def _column_outcomes(predictor: Predictor, rule: Classification, block: Block, weights: Floats) -> Floats:
    """How each code column does on the rows of its own classes."""
    code = rule.code
    assert code is not None and block.labels is not None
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
