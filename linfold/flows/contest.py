"""The stages from loading to scoring, for every candidate of a job."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeVar

from linfold.core.recipe import Rebalance, Recipe
from linfold.core.rows import Rows
from linfold.core.sampling.rebalance import Rebalanced, rebalance
from linfold.core.selection.scoring import HIGHER_IS_BETTER, score
from linfold.core.training import Fit, fit_all
from linfold.datasets.prepare import Dataset
from linfold.datasets.profile import HiddenMissing
from linfold.errors import InputError, LinfoldError
from linfold.flows import evidence
from linfold.flows.candidates import Candidate
from linfold.flows.loading import Loaded, load, row_signatures, split
from linfold.flows.plan import recipe_of
from linfold.flows.run import Run
from linfold.flows.tracking.records import METRIC_TAG, ROWS_TAG
from linfold.flows.trial import Failure, Trial

T = TypeVar("T")


@dataclass(frozen=True)
class Contest:
    """Every candidate, fitted and scored on one split. A job with one model is a contest of one."""

    loaded: Loaded
    dataset: Dataset
    trials: list[Trial]
    """Best first."""
    failures: list[Failure]
    signatures: dict[str, str]

    @property
    def tags(self) -> dict[str, str]:
        """What makes runs comparable."""
        rows = {ROWS_TAG.format(part): signature for part, signature in self.signatures.items()}
        return rows | {METRIC_TAG: self.loaded.metric}


def hold_contest(run: Run, thorough: bool) -> Contest:
    job = run.job
    loaded = run.stage("load", load, job, thorough)
    run.log(evidence.of_data(loaded.table, loaded.test))
    if not job.model:
        run.note(f"No --model is given, so the model is {loaded.candidates[0].model}.")
    dataset = run.stage("split", split, job, loaded)
    run.note(*dataset.notes)
    run.log(evidence.of_split(job, loaded.candidates, dataset))
    recipes = {candidate: recipe_of(job, candidate, dataset.rows.layout) for candidate in loaded.candidates}
    resampled, unsampled = run.stage("resample", _resample, dataset.rows, recipes)
    fits, unfitted = run.stage("fit", _fit, resampled, recipes)
    trials = run.stage("evaluate", _evaluate, dataset.rows, fits, loaded.metric)
    return Contest(loaded, dataset, trials, unsampled + unfitted, row_signatures(job, loaded, dataset))


def _resample(rows: Rows, recipes: dict[Candidate, Recipe]) -> tuple[dict[Candidate, Rebalanced], list[Failure]]:
    """Once for each method, however many candidates use it."""
    done: dict[Rebalance, Rebalanced | LinfoldError] = {}
    for recipe in recipes.values():
        if recipe.rebalance not in done:
            try:
                done[recipe.rebalance] = rebalance(rows, recipe)
            except LinfoldError as error:
                done[recipe.rebalance] = error
    return _survivors({candidate: done[recipe.rebalance] for candidate, recipe in recipes.items()})


def _fit(
    resampled: dict[Candidate, Rebalanced], recipes: dict[Candidate, Recipe]
) -> tuple[dict[Candidate, Fit], list[Failure]]:
    """All candidates together, so that they share passes and summaries."""
    outcomes = fit_all([(rows, recipes[candidate]) for candidate, rows in resampled.items()])
    judged = (outcome.failure or outcome if isinstance(outcome, Fit) else outcome for outcome in outcomes)
    return _survivors(dict(zip(resampled, judged, strict=True)))


def _survivors(outcomes: dict[Candidate, T | LinfoldError]) -> tuple[dict[Candidate, T], list[Failure]]:
    """The run goes on while any candidate does."""
    failures = [Failure(candidate, error) for candidate, error in outcomes.items() if isinstance(error, LinfoldError)]
    for failure in failures:
        if len(failures) == len(outcomes) or isinstance(failure.error, HiddenMissing):
            raise failure.error
    return {candidate: one for candidate, one in outcomes.items() if not isinstance(one, LinfoldError)}, failures


def _evaluate(rows: Rows, fits: dict[Candidate, Fit], metric: str) -> list[Trial]:
    """One pass scores them all. Test rows have no say in the order."""
    scores = score(rows, [fit.predictor for fit in fits.values()], [fit.validators for fit in fits.values()])
    trials = list(map(Trial, fits, fits.values(), scores))
    if len(trials) == 1:
        return trials
    key = f"cv_{metric}"
    if not any(key in trial.metrics for trial in trials):
        names = ", ".join(name.removeprefix("cv_") for name in trials[0].metrics if name.startswith("cv_"))
        raise InputError(f"--metric {metric} does not apply to these models. Use one of: {names}.")
    sign = -1 if HIGHER_IS_BETTER[metric] else 1
    return sorted(trials, key=lambda trial: (key not in trial.metrics, sign * trial.metrics.get(key, 0)))
