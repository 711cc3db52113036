"""Summaries of how well predictions match targets. Metrics over several classes or targets are macro-averaged."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, Self

import numpy as np

from linfold.core.selection.ranking import Curve, Ranking
from linfold.core.summaries.moments import Moments
from linfold.core.types import Array, Floats

PARTS = ("train", "cv", "test")
HIGHER_IS_BETTER = {
    **dict.fromkeys(["rmse", "mae", "deviance", "log_loss", "brier", "hamming_loss", "flagged"], False),
    **dict.fromkeys(["r2", "accuracy", "balanced_accuracy", "f1", "precision", "recall", "micro_f1"], True),
    **dict.fromkeys(["roc_auc", "average_precision", "gini"], True),
}
NEED_PROBABILITIES = ("deviance", "log_loss", "brier", "roc_auc", "average_precision", "gini")


@dataclass(frozen=True, eq=False)
class _Sums:
    rows: int
    weight: float

    def __add__(self, other: Self) -> Self:
        def merged(name: str) -> Any:
            value = getattr(self, name)
            return value if value is None or name == "focus" else value + getattr(other, name)

        return type(self)(*(merged(field.name) for field in fields(self)))


@dataclass(frozen=True, eq=False)
class RegressionScores(_Sums):
    squares: Floats
    absolutes: Floats
    deviance: Floats
    targets: Moments
    pearson: float | None = None
    """Pearson's χ², of counts."""
    ranking: Ranking | None = None
    """Of a GLM, by predicted rate. The target's totals stand for the positive rows, and exposure for the others."""

    def dispersion(self, rank: float) -> float | None:
        """Of the training rows of a fit with so many degrees of freedom."""
        return None if self.pearson is None or self.rows <= rank else self.pearson / (self.rows - rank)

    @cached_property
    def lorenz(self) -> Curve | None:
        curve = self.ranking.curve(0) if self.ranking else None
        return curve if curve and curve.is_defined else None

    def metrics(self) -> dict[str, float]:
        spread = self.targets.variance * self.weight
        unexplained = np.divide(self.squares, spread, out=(self.squares > 0).astype(float), where=spread > 0)
        errors = {
            "rmse": float(np.sqrt(self.squares / self.weight).mean()),
            "mae": float(self.absolutes.mean() / self.weight),
            "r2": float(1 - unexplained.mean()),
        }
        deviance = {"deviance": float(self.deviance.mean() / self.weight)}
        return deviance | {"gini": self.lorenz.gini} | errors if self.lorenz else errors | deviance


@dataclass(frozen=True, eq=False)
class ClassScores(_Sums):
    """For classes, for several labels and for anomalies. Each is a set of yes-or-no questions."""

    outcomes: Floats
    """(questions, 2, 2): the weight of rows by the true answer and the given one."""
    correct: float
    """The weight of rows with every answer right."""
    focus: list[int]
    """The questions that precision, recall and ranking are averaged over: of two classes, the positive."""
    confusion: Floats | None = None
    """(true class, predicted class)"""
    log_loss: float | None = None
    brier: float | None = None
    ranking: Ranking | None = None
    """With one column for each question in `focus`."""
    column_outcomes: Floats | None = None
    """(code columns, 2): the weight of a column's own rows that it gets wrong, and right."""

    def metrics(self) -> dict[str, float]:
        (rejected, alarms), (missed, found) = self.outcomes.transpose(1, 2, 0)
        actual, claimed, focus = found + missed, found + alarms, np.array(self.focus)
        focus = focus[(actual + claimed)[focus] > 0] if len(focus) > 1 else focus
        recall = safe_ratio(found, actual)
        metrics = {
            "accuracy": self.correct / self.weight,
            "f1": _mean(safe_ratio(2 * found, actual + claimed)[focus]),
            "precision": _mean(safe_ratio(found, claimed)[focus]),
            "recall": _mean(recall[focus]),
        }
        if self.confusion is not None:
            metrics["balanced_accuracy"] = _mean(recall[actual > 0])
        else:
            metrics["balanced_accuracy"] = _mean(recall + safe_ratio(rejected, rejected + alarms)) / 2
            metrics["hamming_loss"] = _mean(alarms + missed) / self.weight
            metrics["micro_f1"] = float(safe_ratio(2 * found.sum(), (actual + claimed).sum()))
        if self.log_loss is not None and self.brier is not None:
            loss = self.log_loss / self.weight
            metrics |= {"log_loss": loss, "deviance": 2 * loss, "brier": self.brier / self.weight}
        if curves := list(self.ranked().values()):
            metrics["roc_auc"] = _mean([curve.roc_auc for curve in curves])
            metrics["average_precision"] = _mean([curve.average_precision for curve in curves])
        return {name: float(value) for name, value in metrics.items()}

    def ranked(self) -> dict[int, Curve]:
        """The curve of each class or label that has both positive and negative rows."""
        if self.ranking is None:
            return {}
        curves = {question: self.ranking.curve(column) for column, question in enumerate(self.focus)}
        return {question: curve for question, curve in curves.items() if curve.is_defined}

    @property
    def column_accuracy(self) -> Floats | None:
        outcomes = self.column_outcomes
        return None if outcomes is None else safe_ratio(outcomes[:, 1], outcomes.sum(axis=1))


@dataclass(frozen=True, eq=False)
class FlagScores(_Sums):
    """An anomaly detector on rows without labels."""

    flagged: float

    def metrics(self) -> dict[str, float]:
        return {"flagged": self.flagged / self.weight}


Scores = RegressionScores | ClassScores | FlagScores


def metrics_of(scores: Mapping[str, Scores]) -> dict[str, float]:
    """Named by part, as in `test_rmse`, without those that the rows leave undefined."""
    values = {f"{part}_{name}": value for part in scores for name, value in scores[part].metrics().items()}
    return {name: float(value) for name, value in values.items() if np.isfinite(value)}


def safe_ratio(part: Array, whole: Array) -> Floats:
    return np.asarray(part / np.where(whole > 0, whole, 1))


def _mean(values: Any) -> float:
    return float(np.mean(values)) if len(values) else 0.0
