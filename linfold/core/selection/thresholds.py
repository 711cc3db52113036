"""Where to cut probabilities and distances."""

from collections.abc import Callable
from functools import partial

import numpy as np

from linfold.core.block import Block
from linfold.core.model.predictor import Predictor
from linfold.core.problems import Problems
from linfold.core.rows import Rows
from linfold.core.selection.metrics import ClassScores
from linfold.core.selection.ranking import Curve, Ranking, ranking_for
from linfold.core.summaries.keyed import Keyed
from linfold.core.types import Floats

TUNABLE: dict[str, Callable[[Curve], Floats]] = {
    "f1": lambda c: c.true / (c.true + c.false + c.true[-1]),
    "accuracy": lambda c: c.true - c.false,
    "balanced_accuracy": lambda c: c.true / c.true[-1] - c.false / c.false[-1],
}
"""Each rises and falls with its metric."""


def tuned_thresholds(scores: ClassScores, metric: str) -> Floats:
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
