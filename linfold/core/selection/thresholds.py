"""Where to cut probabilities and distances."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import chain
from operator import add

import numpy as np

from linfold.core.block import Block
from linfold.core.data.problems import Problems
from linfold.core.data.rows import Rows
from linfold.core.engine.keyed import Keyed
from linfold.core.prediction.predictor import Predictor
from linfold.core.selection.metrics import ClassScores
from linfold.core.selection.ranking import Curve, Ranking, ranking_for
from linfold.core.selection.scoring import ScoreRequest, score_requests
from linfold.core.types import Floats

TUNABLE: dict[str, Callable[[Curve], Floats]] = {
    "f1": lambda c: c.true / (c.true + c.false + c.true[-1]),
    "accuracy": lambda c: c.true - c.false,
    "balanced_accuracy": lambda c: c.true / c.true[-1] - c.false / c.false[-1],
}
"""Each rises and falls with its metric."""


def tuned_thresholds(rows: Rows, validators: Sequence[Sequence[Predictor]], metric: str) -> list[Floats]:
    """For each validation, then for the final fit, from one pass. `validators[i]` are those at fit i's penalty.

    A fit's threshold is tuned on the held-out predictions of the folds that it trained on, or if none of them
    validates, on its own predictions for them. So no row scores a threshold that it tuned.
    """
    split = rows.split
    trained = [folds for folds, _ in split.validations] + [tuple(range(split.folds))]
    tuning: list[Sequence[tuple[Predictor, tuple[int, ...]]]] = []
    for index, (folds, fits) in enumerate(zip(trained, validators, strict=True)):
        held_out = [(fit, (fold,)) for fit, (_, fold) in zip(fits, split.validations, strict=True) if fold in folds]
        tuning.append(held_out if held_out else [(fits[index], folds)])
    distinct = {pair: key for key, pair in enumerate(dict.fromkeys(chain(*tuning)))}
    pooled = int(rows.counts[: split.folds].sum()) if len(split.validations) > 1 else 0
    found = score_requests(rows, [ScoreRequest(key, *pair) for pair, key in distinct.items()], pooled=pooled)
    scores = ([found[distinct[pair]] for pair in pairs if distinct[pair] in found] for pairs in tuning)
    halves = np.full(len(validators[0][0].intercept), 0.5)
    return [_best_thresholds(reduce(add, tuned_on), metric) if tuned_on else halves for tuned_on in scores]


def _best_thresholds(scores: ClassScores, metric: str) -> Floats:
    """The best threshold for each question; ½ where the validation rows have only one answer."""
    curves = scores.ranked()
    best = {question: curve.thresholds[TUNABLE[metric](curve).argmax()] for question, curve in curves.items()}
    return np.array([best.get(question, 0.5) for question in scores.focus])


def distance_thresholds(rows: Rows, problems: Problems, predictors: list[Predictor], share: float) -> list[float]:
    """For each anomaly detector, the squared distance that `share` of its own training rows exceed. One pass."""
    ranking = ranking_for(int(rows.counts.sum()))
    rankings = problems.within(rows).fold(partial(_rank_distances, problems, predictors, ranking), "distances")
    thresholds = []
    for index, predictor in enumerate(predictors):
        curve = rankings[index].curve(0)
        flagged = np.searchsorted(curve.false, share * curve.false[-1] * (1 + 1e-12), side="right")
        cut = curve.thresholds[flagged - 1] if flagged else (1 + curve.thresholds[0]) / 2
        thresholds.append(float(len(predictor.intercept) * cut / (1 - cut)))
    return thresholds


def _rank_distances(
    problems: Problems, predictors: list[Predictor], ranking: type[Ranking], block: Block
) -> Keyed[int, Ranking]:
    rankings: Keyed[int, Ranking] = Keyed()
    for index, predictor in enumerate(predictors):
        weights = problems.row_weights(index, block)
        if len(rows := np.flatnonzero(weights)):
            distance = predictor.predict(block[rows]).score
            assert distance is not None
            squashed = (distance / (distance + len(predictor.intercept)))[:, None]
            rankings[index] = ranking.of(squashed, np.zeros(squashed.shape, bool), weights[rows])
    return rankings
