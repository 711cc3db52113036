"""The training flow: load, split, resample, fit, evaluate, publish."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from functools import partial

from prefect import flow

from linfold import __version__
from linfold.datasets.profile import retrying
from linfold.flows import evidence, report
from linfold.flows.contest import Contest, hold_contest
from linfold.flows.delivery import log_model
from linfold.flows.publishing import model_of, publish
from linfold.flows.results import Standing, Training
from linfold.flows.run import UNSTORED, Run
from linfold.flows.state import state_of
from linfold.flows.tracking.records import Entry, as_params
from linfold.flows.trial import Failure, Trial
from linfold.job import Job


@flow(name="linfold-train", version=__version__, **UNSTORED)
def train_flow(job: Job) -> Training:
    run = Run(job, "train")
    with run.active(job.options()), state_of(job) as state:
        run.log(evidence.of_job(job))
        contest = retrying(partial(hold_contest, run, state))
        standings = None
        with run.despite_outage():
            standings = _stand(run, contest) if len(contest.loaded.candidates) > 1 else None
        result = run.stage("publish", publish, run, contest, standings)
    return replace(result, passes=run.meter.passes, seconds=run.seconds)


def _stand(run: Run, contest: Contest) -> list[Standing]:
    """A Prefect task and an MLflow child run for each candidate, which fail if it did."""
    standings: list[Standing] = []

    def record(outcome: Trial | Failure) -> None:
        candidate, dataset = outcome.candidate, contest.dataset
        with run.child(candidate.name) as run_id:
            job = candidate.alone(run.job)
            entry = Entry(as_params(job.options()), contest.tags) + evidence.of_split(job, [candidate], dataset)
            if isinstance(outcome, Failure):
                run.store.log(run_id, entry)
                standings.append(Standing(candidate.name, run_id, error=str(outcome.error)))
                run.note(f"Candidate {candidate.name} failed: {outcome.error}")
                raise outcome.error
            entry += evidence.of_trial(outcome) + report.of_candidate(job, dataset, outcome).entry()
            run.store.log(run_id, entry)
            uri = log_model(run_id, model_of(dataset, outcome.described(outcome.fit), None))
            standings.append(Standing(candidate.name, run_id, outcome.metrics, uri))

    for trial in contest.trials:
        run.stage(f"candidate {trial.candidate.name}", record, trial)
    for failure in contest.failures:
        with suppress(type(failure.error)):
            run.stage(f"candidate {failure.candidate.name}", record, failure)
    run.log(evidence.of_standings(standings))
    return standings
