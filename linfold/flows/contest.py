"""The stages from loading to scoring, for every candidate of a job."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypeVar

from linfold.core.data.rows import Rows
from linfold.core.design.design_info import DesignInfo
from linfold.core.optimize.curvature import WIDEST_HESSIAN
from linfold.core.recipe import Rebalance, Recipe
from linfold.core.sampling.rebalance import Rebalanced, rebalance
from linfold.core.selection.metrics import HIGHER_IS_BETTER
from linfold.core.selection.scoring import score_and_sample
from linfold.core.training import Fit, fit_all
from linfold.datasets.prepare import Dataset, level_notes
from linfold.errors import InputError, LinfoldError
from linfold.flows import evidence
from linfold.flows.candidates import Candidate
from linfold.flows.incremental import only_new_files, why_all_files
from linfold.flows.loading import Loaded, load, row_signatures, split
from linfold.flows.plan import recipe_of
from linfold.flows.run import Run
from linfold.flows.state import State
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
    scored: Rows
    new_files: tuple[str, ...] | None
    """The locations of those that were scored, where an incremental run has left others unread."""

    @property
    def tags(self) -> dict[str, str]:
        """What makes runs comparable."""
        rows = {ROWS_TAG.format(part): signature for part, signature in self.signatures.items()}
        return rows | {METRIC_TAG: self.loaded.metric}


def hold_contest(run: Run, state: State, thorough: bool) -> Contest:
    job = run.job
    loaded = run.stage("load", load, job, state, thorough)
    run.log(evidence.of_data(loaded.table, loaded.test))
    if not job.model:
        run.note(f"No --model is given, so the model is {loaded.candidates[0].model}.")
    dataset = run.stage("split", split, job, loaded)
    run.note(*dataset.notes, *level_notes(loaded.schema, dataset))
    run.log(evidence.of_split(job, loaded.candidates, dataset))
    recipes = {candidate: recipe_of(job, candidate, dataset.rows.design) for candidate in loaded.candidates}
    if job.robust:
        _check_robust(recipes.values(), dataset.rows.design)
    resampled, unsampled = run.stage("resample", _resample, dataset.rows, recipes)
    fits, unfitted = run.stage("fit", _fit, resampled, recipes)
    scored, signatures, new_files = dataset.rows, row_signatures(job, loaded, dataset), None
    if job.incremental and (why := why_all_files(run, loaded, next(iter(fits.values())))):
        run.note(f"Read every file, since {why}.")
    elif job.incremental:
        dataset, scored, signatures, new_files = only_new_files(run, loaded, dataset, signatures)
    if resumed := dict.fromkeys(state.cache.resumed):
        run.note(f"Resumed a run that did not end, with its {', '.join(resumed)}.")
    trials = run.stage("evaluate", _evaluate, scored, fits, loaded.metric)
    return Contest(loaded, dataset, trials, unsampled + unfitted, signatures, scored, new_files)


def _check_robust(recipes: Iterable[Recipe], design: DesignInfo) -> None:
    """Before the fit, which may take hours."""
    is_plain = any(recipe.rebalance.method == "none" and recipe.priors is None for recipe in recipes)
    if not is_plain or design.width >= WIDEST_HESSIAN:
        raise InputError(
            f"--robust needs a fit without --resample or --priors, on fewer than {WIDEST_HESSIAN:,} terms; this job "
            f"has {design.is_shown.sum():,}. Leave it out."
        )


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
        if len(failures) == len(outcomes):
            raise failure.error
    return {candidate: one for candidate, one in outcomes.items() if not isinstance(one, LinfoldError)}, failures


def _evaluate(rows: Rows, fits: dict[Candidate, Fit], metric: str) -> list[Trial]:
    """One pass scores them all. Test rows have no say in the order."""
    if not rows.counts.any():
        return [Trial(candidate, fit, {}) for candidate, fit in fits.items()]
    predictors, validators = zip(*((fit.predictor, fit.validators) for fit in fits.values()), strict=True)
    scores, sample = score_and_sample(rows, predictors, validators)
    trials = [Trial(candidate, fit, own, sample) for (candidate, fit), own in zip(fits.items(), scores, strict=True)]
    if len(trials) == 1:
        return trials
    key = f"cv_{metric}"
    if not any(key in trial.metrics for trial in trials):
        names = ", ".join(name.removeprefix("cv_") for name in trials[0].metrics if name.startswith("cv_"))
        raise InputError(f"--metric {metric} does not apply to these models. Use one of: {names}.")
    sign = -1 if HIGHER_IS_BETTER[metric] else 1
    return sorted(trials, key=lambda trial: (key not in trial.metrics, sign * trial.metrics.get(key, 0)))
