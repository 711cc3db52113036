"""Runs the flows from Python. MLflow is set loading first, so that Prefect loads beside it."""

from functools import partial

from linfold.credentials import conceal
from linfold.flows.results import EvaluationResult, TrainingResult
from linfold.flows.tracking.recorder import open_store
from linfold.job import Job


def train(job: Job) -> TrainingResult:
    """Train as `linfold train` does: one Prefect flow run, recorded as one MLflow run."""
    open_store()
    from linfold.flows.runtime.run import tracked
    from linfold.flows.train import flow

    return tracked("train", _at_present(job), job.options(), flow.train)


def evaluate(model: str, job: Job) -> EvaluationResult:
    """Score a saved or tracked model on the job's data, as `linfold evaluate` does."""
    open_store()
    from linfold.flows.evaluate import evaluate
    from linfold.flows.runtime.run import tracked

    location = str(model)
    given = {name: value for name, value in job.options().items() if name in job.model_fields_set}
    params = given | {"model": conceal(location)}
    return tracked("evaluate", _at_present(job), params, partial(evaluate, location), [location])


def _at_present(job: Job) -> Job:
    """A run has one date throughout, and its stored job selects the same rows on any later day."""
    if job.where is None:
        return job
    from linfold.datasets.io.where.condition import at_present

    return job.model_copy(update={"where": at_present(job.where)})
