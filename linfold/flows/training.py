"""The training flow: load, split, resample, fit, evaluate, publish."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from functools import partial

from linfold.core.search import ScoredFit
from linfold.datasets.schema.inference import retrying
from linfold.errors import LinfoldError
from linfold.flows import evidence, report
from linfold.flows.candidates import Candidate
from linfold.flows.contest import Contest, hold_contest
from linfold.flows.delivery import ChildRun
from linfold.flows.publishing import model_of, publish
from linfold.flows.results import Training
from linfold.flows.run import Run
from linfold.flows.state import state_of
from linfold.flows.tracking.records import ERROR_TAG, Entry, as_params


def train(run: Run) -> Training:
    with state_of(run.job) as state:
        run.log(evidence.of_job(run.job))
        contest = retrying(partial(hold_contest, run, state))
        children = _child_runs(run, contest) if len(contest.loaded.candidates) > 1 else []
        result = run.stage("publish", publish, run, contest, children)
    return replace(result, passes=run.meter.passes)


def _child_runs(run: Run, contest: Contest) -> list[ChildRun]:
    """A Prefect task for each candidate, which fails if it did. MLflow gets their runs with the winner."""
    children: list[ChildRun] = []

    def record(candidate: Candidate, outcome: ScoredFit[Candidate] | LinfoldError) -> None:
        job, dataset = candidate.alone(run.job), contest.dataset
        entry = Entry(as_params(job.options()), run.tags | contest.tags) + evidence.of_split(job, [candidate], dataset)
        if isinstance(outcome, LinfoldError):
            reason = run.redactor.stored(outcome)
            children.append(ChildRun(candidate.name, entry + Entry(tags={ERROR_TAG: reason}), None))
            run.note(f"Candidate {candidate.name} failed: {reason}")
            raise outcome
        entry += evidence.of_trial(outcome) + report.of_candidate(job, dataset, outcome).entry()
        children.append(ChildRun(candidate.name, entry, model_of(dataset, outcome.with_original_columns(), None)))

    for trial in contest.trials:
        run.stage(f"candidate {trial.candidate.name}", record, trial.candidate, trial)
    for candidate, error in contest.failures.items():
        with suppress(type(error)):
            run.stage(f"candidate {candidate.name}", record, candidate, error)
    return children
