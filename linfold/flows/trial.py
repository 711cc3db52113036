"""What became of one candidate."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from linfold.core.block import Block
from linfold.core.selection.scoring import Scores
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
    sample: Block | None = None
    """Some of the scored rows, for plots."""

    @cached_property
    def metrics(self) -> Metrics:
        return metrics_of(self.scores)

    @property
    def notes(self) -> list[str]:
        return [*self.fit.plan.rebalanced.notes, *self.fit.notes]


@dataclass(frozen=True)
class Failure:
    candidate: Candidate
    error: LinfoldError


def metrics_of(scores: Mapping[str, Scores]) -> Metrics:
    """Named by part, without those that the rows leave undefined."""
    parts = [part for part in ("train", "cv", "test") if part in scores]
    values = {f"{part}_{name}": value for part in parts for name, value in scores[part].metrics().items()}
    return {name: float(value) for name, value in values.items() if math.isfinite(value)}
