"""What became of one candidate."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from linfold.core.selection.metrics import Scores
from linfold.core.selection.overview import Overview
from linfold.core.training import Fit
from linfold.errors import LinfoldError
from linfold.flows.candidates import Candidate
from linfold.flows.results import Metrics


@dataclass(frozen=True)
class Trial:
    candidate: Candidate
    fit: Fit
    scores: Mapping[str, Scores]
    """By part: train, and cv and test where there are such rows."""
    overview: Overview | None = None
    """Of the scored rows."""

    @cached_property
    def metrics(self) -> Metrics:
        return metrics_of(self.scores)

    @property
    def notes(self) -> list[str]:
        return [*self.fit.plan.rebalanced.notes, *self.fit.notes]

    def described(self, fit: Fit) -> Fit:
        """`fit` with the features' true means and variances: from the scoring pass, where that read all the rows."""
        overview, rows = self.overview, fit.plan.rebalanced.rows
        is_whole = overview is not None and overview.training_rows >= rows.counts[: rows.split.folds].sum()
        return fit.with_original_columns(overview.columns if overview and is_whole else None)


@dataclass(frozen=True)
class Failure:
    candidate: Candidate
    error: LinfoldError


def metrics_of(scores: Mapping[str, Scores]) -> Metrics:
    """Named by part, without those that the rows leave undefined."""
    parts = [part for part in ("train", "cv", "test") if part in scores]
    values = {f"{part}_{name}": value for part in parts for name, value in scores[part].metrics().items()}
    return {name: float(value) for name, value in values.items() if math.isfinite(value)}
