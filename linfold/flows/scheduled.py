"""The flow that a schedule starts: one attempt at the job, and more after transient faults."""

from datetime import UTC
from typing import Annotated, Self

from prefect import flow, get_run_logger, task
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas.objects import State
from prefect.runtime import flow_run
from pydantic import BaseModel, ConfigDict, Field, model_validator

from linfold import __version__
from linfold.errors import TransientError, UnpublishedError
from linfold.flows import launch
from linfold.flows.delivery import publish_kept
from linfold.flows.models import predict
from linfold.flows.run import UNSTORED
from linfold.flows.servers.crashes import SCHEDULE_FLOW
from linfold.job import EVALUATING, PREDICTING, RESOURCES, Job, Location, Names

TIME_FORMAT = "%Y%m%dT%H%M%SZ"
_TRANSIENT = (TransientError, ConnectionError, TimeoutError)


class Routine(BaseModel):
    """What each run does: train, unless it names a model to use. Globs and aliases are resolved by the run."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, hide_input_in_errors=True)

    job: Job
    evaluate: Location | None = None
    predict: Location | None = None
    out: Location | None = None
    keep: Names = ()
    retries: Annotated[int, Field(ge=0, le=20)] = 3
    retry_delay: Annotated[float, Field(ge=0)] = 60

    @property
    def command(self) -> str:
        return "evaluate" if self.evaluate else "predict" if self.predict else "train"

    @model_validator(mode="after")
    def _check_options_apply(self) -> Self:
        if self.evaluate and self.predict:
            raise ValueError("--evaluate and --predict cannot be used together. Make a schedule for each.")
        if bool(self.predict) != bool(self.out) or (self.keep and not self.predict):
            raise ValueError("--predict and --out need each other, and --keep needs both.")
        applying = {"evaluate": EVALUATING, "predict": PREDICTING}.get(self.command, Job.model_fields.keys())
        if idle := self.job.model_dump(exclude_defaults=True).keys() - {"data", *applying}:
            raise ValueError(f"The job's key {min(idle)!r} does not apply to --{self.command}. Remove it.")
        return self


@flow(name=SCHEDULE_FLOW, version=__version__, **UNSTORED)
def scheduled_flow(routine: Routine) -> None:
    """Each attempt to train or evaluate is a subflow, with an MLflow run of its own."""
    time = flow_run.scheduled_start_time.astimezone(UTC).strftime(TIME_FORMAT)
    trained: list[str] = []

    @task(
        name=routine.command,
        retries=routine.retries,
        retry_delay_seconds=[routine.retry_delay * 2**count for count in range(routine.retries)],
        retry_condition_fn=_is_transient,
        cache_policy=NO_CACHE,
        **UNSTORED,
    )
    def attempt() -> None:
        if trained:
            publish_kept(trained, **{name: getattr(routine.job, name) for name in RESOURCES})
            return
        try:
            _perform(routine, time)
        except UnpublishedError as error:
            trained.append(error.run_id)
            raise

    attempt()


def _perform(routine: Routine, time: str) -> None:
    if routine.evaluate:
        launch.evaluate(routine.evaluate, routine.job)
    elif routine.predict:
        out = str(routine.out).replace("{time}", time)
        written = predict(routine.predict, routine.job, out, routine.keep, project=False)
        for note in (*written.notes, f"Wrote {written.rows:,} predictions to {out}"):
            get_run_logger().info("%s", note)
    else:
        launch.train(routine.job)


def _is_transient(_task: object, _run: object, state: State) -> bool:
    return isinstance(state.result(raise_on_failure=False), _TRANSIENT)
