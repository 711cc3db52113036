"""Runs the flows from Python. MLflow is set loading first, so that Prefect loads beside it."""

from typing import TypeVar

from linfold.flows.results import Evaluation, Tracked, Training
from linfold.flows.tracking.recorder import guard, open_store
from linfold.job import Job

T = TypeVar("T", bound=Tracked)


def train(job: Job) -> Training:
    """Train as `linfold train` does: one Prefect flow run, recorded as one MLflow run."""
    open_store()
    from linfold.flows.servers.connect import prefect_server
    from linfold.flows.training import train_flow

    with prefect_server():
        return _ended(train_flow(job))


def evaluate(model: str, job: Job) -> Evaluation:
    """Score a saved or tracked model on the job's data, as `linfold evaluate` does."""
    open_store()
    from linfold.flows.evaluation import Scoring, evaluate_flow
    from linfold.flows.servers.connect import prefect_server

    with prefect_server():
        return _ended(evaluate_flow(Scoring(model=model, job=job)))


def _ended(result: T) -> T:
    guard(result.flow_run_id, None)  # spares the recorder loading Prefect to ask
    return result
