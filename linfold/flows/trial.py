"""What became of one candidate."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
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
        """`fit` with the features' true means and variances, for drift: resampling and codes weigh classes anew."""
        overview, trained = self.overview, self.fit.plan.rebalanced.before.sum()
        is_reweighted = (
            fit.recipe.rebalance.method != "none" or fit.recipe.class_weight or fit.predictor.code is not None
        )
        if not is_reweighted or overview is None or overview.columns is None or overview.training_rows != trained:
            return fit
        mean, variance = overview.columns.mean, overview.columns.variance
        return replace(fit, predictor=replace(fit.predictor, feature_mean=mean, feature_variance=variance))


@dataclass(frozen=True)
class Failure:
    candidate: Candidate
    error: LinfoldError


def metrics_of(scores: Mapping[str, Scores]) -> Metrics:
    """Named by part, without those that the rows leave undefined."""
    parts = [part for part in ("train", "cv", "test") if part in scores]
    values = {f"{part}_{name}": value for part in parts for name, value in scores[part].metrics().items()}
    return {name: float(value) for name, value in values.items() if math.isfinite(value)}
