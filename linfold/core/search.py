"""The search over candidates, folds and penalties that jobs and cross-validating estimators share.

Each candidate is fitted on every fold at every penalty of its path, and has its threshold tuned, in shared passes.
`Search.rank` then compares whole candidates, and `Search.score_paths` each penalty of each candidate.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from linfold.core.data.rows import Rows
from linfold.core.recipe import Rebalance, Recipe
from linfold.core.sampling.rebalance import Rebalanced, rebalance
from linfold.core.selection.metrics import HIGHER_IS_BETTER, NEED_PROBABILITIES, RegressionScores, Scores, metrics_of
from linfold.core.selection.scoring import Overview, ScoreRequest, score, score_requests
from linfold.core.training import Fit, fit_all
from linfold.core.types import Floats
from linfold.errors import InputError, LinfoldError


@dataclass(frozen=True)
class ScoredFit[C]:
    candidate: C
    """Whatever the caller knows it by."""
    fit: Fit
    scores: Mapping[str, Scores]
    """By part: train, and cv and test where there are such rows."""
    overview: Overview | None = None

    @cached_property
    def metrics(self) -> dict[str, float]:
        return metrics_of(self.scores)

    @property
    def overdispersion(self) -> float | None:
        """How many times as much as Poisson or binomial counts the training rows vary about the fit."""
        scores = self.scores.get("train")
        return scores.dispersion(self.fit.rank) if isinstance(scores, RegressionScores) else None

    @property
    def notes(self) -> list[str]:
        return [*self.fit.plan.rebalanced.notes, *self.fit.notes]

    def with_original_columns(self) -> Fit:
        """The fit with the features' true means and variances: from the scoring pass, where that read all the rows."""
        overview, rows = self.overview, self.fit.plan.rebalanced.rows
        is_whole = overview is not None and overview.training_rows >= rows.counts[: rows.split.folds].sum()
        return self.fit.with_original_columns(overview.columns if overview and is_whole else None)


class Search[C]:
    """Call `resample`, then `fit`. A candidate that fails moves to `failures`, until none is left."""

    def __init__(self, rows: Rows, recipes: Mapping[C, Recipe]) -> None:
        self.rows, self.recipes = rows, dict(recipes)
        self.resampled: dict[Rebalance, Rebalanced] = {}
        self.fits: dict[C, Fit] = {}
        self.failures: dict[C, LinfoldError] = {}

    def resample(self) -> None:
        """Once for each method, however many candidates use it."""
        for method in dict.fromkeys(recipe.rebalance for recipe in self.recipes.values()):
            users = [candidate for candidate, recipe in self.recipes.items() if recipe.rebalance == method]
            try:
                self.resampled[method] = rebalance(self.rows, self.recipes[users[0]])
            except LinfoldError as error:
                self.failures |= dict.fromkeys(users, error)
        if not self.resampled:
            raise next(iter(self.failures.values()))

    def fit(self, keeps_unconverged: bool = False) -> None:
        """All candidates together, so that they share passes and summaries."""
        left = {candidate: recipe for candidate, recipe in self.recipes.items() if candidate not in self.failures}
        outcomes = fit_all([(self.resampled[recipe.rebalance], recipe) for recipe in left.values()])
        for candidate, outcome in zip(left, outcomes, strict=True):
            if isinstance(outcome, LinfoldError):
                self.failures[candidate] = outcome
            elif outcome.failure and not keeps_unconverged:
                self.failures[candidate] = outcome.failure
            else:
                self.fits[candidate] = outcome
        if not self.fits:
            raise self.failures[next(iter(left))]

    def rank(self, rows: Rows, metric: str) -> list[ScoredFit[C]]:
        """Best first, by the validation rows among `rows`. One pass scores them all."""
        if not rows.counts.any():
            return [ScoredFit(candidate, fit, {}) for candidate, fit in self.fits.items()]
        fits, key = self.fits.values(), f"cv_{metric}"
        scores, overview = score(rows, [fit.predictor for fit in fits], [fit.validators for fit in fits])
        scored = [ScoredFit(*found, overview) for found in zip(self.fits, fits, scores, strict=True)]
        if len(scored) > 1 and not any(key in one.metrics for one in scored):
            names = ", ".join(name.removeprefix("cv_") for name in scored[0].metrics if name.startswith("cv_"))
            raise InputError(f"--metric {metric} does not apply to these models. Use one of: {names}.")
        return sorted(scored, key=lambda one: (key not in one.metrics, -_sign(metric) * one.metrics.get(key, 0)))

    def score_paths(self, metric: str, over_all_classes: bool = False) -> Floats:
        """(folds, alphas, candidates) validation scores, signed so that higher is better. Alphas descend.

        A score that a fold lacks is NaN. Of two classes only the positive one counts, unless `over_all_classes`.
        """
        fits = list(self.fits.values())
        if metric == "deviance":  # which the solver has found already
            return np.stack([-2 * np.asarray(fit.solution.validation_loss) for fit in fits], axis=-1)
        requests = [
            ScoreRequest((number, fold, at), predictor, (fold,), metric in NEED_PROBABILITIES)
            for number, fit in enumerate(fits)
            for at in range(len(fit.solution.alphas))
            for fold, predictor in fit.at_penalty(at).validators.items()
        ]
        changes = {"focus": list(range(self.rows.design.strata)), "ranking": None} if over_all_classes else {}
        found = score_requests(fits[0].plan.rebalanced.rows, requests)
        values = {key: replace(scores, **changes).metrics().get(metric, np.nan) for key, scores in found.items()}
        table: Floats = _sign(metric) * np.array([values.get(request.key, np.nan) for request in requests])
        return table.reshape(len(fits), len(fits[0].solution.alphas), -1).T


def best_on_paths(scores: Floats) -> tuple[int, int]:
    """The places of the penalty and the candidate with the best mean in `score_paths`. The earlier wins a tie."""
    return divmod(int(scores.sum(axis=0).argmax()), int(scores.shape[2]))


def _sign(metric: str) -> int:
    return 1 if HIGHER_IS_BETTER[metric] else -1
