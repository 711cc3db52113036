"""The training flow: load, split, resample, fit, evaluate, publish."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

from prefect import flow

from linfold import __version__
from linfold.core.recipe import Rebalance, Recipe
from linfold.core.rows import Rows
from linfold.core.sampling.rebalance import Rebalanced, rebalance
from linfold.core.selection.scoring import HIGHER_IS_BETTER, score
from linfold.core.training import Fit, fit_all, refit
from linfold.datasets.prepare import Dataset
from linfold.datasets.profile import HiddenMissing, retrying
from linfold.errors import InputError, LinfoldError
from linfold.flows import evidence
from linfold.flows.candidates import Candidate
from linfold.flows.loading import Loaded, load, row_signatures, split
from linfold.flows.plan import recipe_of
from linfold.flows.publishing import log_model, model_of, register
from linfold.flows.results import Standing, Training
from linfold.flows.run import UNSTORED, Run
from linfold.flows.tracking.records import METRIC_TAG, ROWS_TAG, Entry, as_params
from linfold.flows.trial import Failure, Trial
from linfold.job import Job

T = TypeVar("T")


@flow(name="linfold-train", version=__version__, **UNSTORED)
def train_flow(job: Job) -> Training:
    run = Run(job, "train")
    with run.active(job.options()):
        run.log(evidence.of_job(job))
        contest = retrying(partial(_contest, run))
        standings = _stand(run, contest) if len(contest.loaded.candidates) > 1 else None
        result = run.stage("publish", _publish, run, contest, standings)
    return replace(result, passes=run.meter.passes, seconds=run.seconds)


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


def _contest(run: Run, thorough: bool) -> Contest:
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


def _stand(run: Run, contest: Contest) -> list[Standing]:
    """A Prefect task and an MLflow child run for each candidate, which fail if it did."""
    standings: list[Standing] = []

    def record(outcome: Trial | Failure) -> None:
        candidate, dataset = outcome.candidate, contest.dataset
        with run.child(candidate.name) as run_id:
            job = candidate.alone(run.job)
            run.store.log(run_id, Entry(as_params(job.options()), contest.tags))
            run.store.log(run_id, evidence.of_split(job, [candidate], dataset))
            if isinstance(outcome, Failure):
                standings.append(Standing(candidate.name, run_id, error=str(outcome.error)))
                run.note(f"Candidate {candidate.name} failed: {outcome.error}")
                raise outcome.error
            run.store.log(run_id, evidence.of_trial(outcome))
            uri = log_model(run, run_id, model_of(dataset, outcome.fit, None))
            standings.append(Standing(candidate.name, run_id, outcome.metrics, uri))

    for trial in contest.trials:
        run.stage(f"candidate {trial.candidate.name}", record, trial)
    for failure in contest.failures:
        with suppress(type(failure.error)):
            run.stage(f"candidate {failure.candidate.name}", record, failure)
    run.log(evidence.of_standings(standings))
    return standings


def _publish(run: Run, contest: Contest, standings: list[Standing] | None) -> Training:
    job, dataset, winner = run.job, contest.dataset, contest.trials[0]
    run.note(*winner.notes)
    run.log(Entry(tags=contest.tags | {"linfold.model": winner.candidate.name}))
    run.log(evidence.of_trial(winner))
    fit = refit(dataset.rows, winner.fit) if job.refit else winner.fit
    if fit.failure:
        raise fit.failure
    held_out = None if job.test else contest.signatures["test"]  # a test file may repeat training rows
    model = model_of(dataset, fit, None if job.refit else held_out)
    if job.save:
        model.save(job.save)  # first, so that no fault of a server can lose it
    model_uri = log_model(run, run.id, model)
    run.log(evidence.of_coefficients(fit, job.robust))
    challenger = model_of(dataset, winner.fit, held_out)
    intercept, coefficients = fit.predictor.named_coefficients() or (None, None)
    return Training(
        run_id=run.id,
        flow_run_id=run.flow_run_id,
        model=winner.candidate.name,
        model_uri=model_uri,
        rows=dict(dataset.counts),
        passes=run.meter.passes,
        metrics=winner.metrics,
        metric=contest.loaded.metric,
        alpha=fit.alpha if fit.path else None,
        intercept=intercept,
        coefficients=coefficients,
        candidates=standings,
        registration=register(run, dataset, challenger, contest.loaded.metric, model_uri) if job.register else None,
        seconds=run.seconds,
        notes=run.notes,
    )
