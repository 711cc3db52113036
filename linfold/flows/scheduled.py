"""The flow that a schedule starts: one attempt at the job, and more after transient faults."""

import traceback
from datetime import UTC
from typing import Annotated, Self

from prefect import flow, get_run_logger, task
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas.objects import State
from prefect.runtime import flow_run
from pydantic import BaseModel, ConfigDict, Field, model_validator

from linfold import __version__
from linfold.core.prediction.explanation import MOST_REASONS
from linfold.core.prediction.intervals import IntervalFor
from linfold.errors import LinfoldError, TransientError, UnpublishedError
from linfold.flows import launch
from linfold.flows.predict import predict
from linfold.flows.registry.delivery import final_state, publish_kept, waiting_runs
from linfold.flows.results import Registration
from linfold.flows.runtime.redaction import Redactor
from linfold.flows.runtime.run import UNSTORED
from linfold.flows.tracking.flow_runs import SCHEDULE_FLOW, as_state
from linfold.job import EVALUATING, PREDICTING, RESOURCES, Job, Location, Names

TIME_FORMAT = "%Y%m%dT%H%M%SZ"
_OUTPUT_OPTIONS = ("keep", "partition_by", "explain", "interval", "interval_for")
_TRANSIENT = (TransientError, ConnectionError, TimeoutError)


class Routine(BaseModel):
    """What each run does: train, unless it names a model to use. Globs and aliases are resolved by the run."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, hide_input_in_errors=True)

    job: Job
    evaluate: Location | None = None
    predict: Location | None = None
    out: Location | None = None
    keep: Names = ()
    partition_by: Names = ()
    explain: Annotated[int, Field(ge=1, le=MOST_REASONS)] | None = None
    interval: Annotated[float, Field(gt=0, lt=1)] | None = None
    interval_for: IntervalFor | None = None
    retries: Annotated[int, Field(ge=0, le=20)] = 3
    retry_delay: Annotated[float, Field(ge=0)] = 60

    @property
    def command(self) -> str:
        return "evaluate" if self.evaluate else "predict" if self.predict else "train"

    @model_validator(mode="after")
    def _check_options_apply(self) -> Self:
        if self.evaluate and self.predict:
            raise ValueError("--evaluate and --predict cannot be used together. Make a schedule for each.")
        if bool(self.predict) != bool(self.out):
            raise ValueError("--predict and --out need each other.")
        if not self.predict and (given := [name for name in _OUTPUT_OPTIONS if getattr(self, name)]):
            raise ValueError(f"--{given[0].replace('_', '-')} needs --predict and --out.")
        if self.interval_for and not self.interval:
            raise ValueError("--interval-for needs a level, such as --interval 0.95.")
        applying = {"evaluate": EVALUATING, "predict": PREDICTING}.get(self.command, Job.model_fields.keys() - {"by"})
        if idle := self.job.model_dump(exclude_defaults=True).keys() - {"data", *applying}:
            raise ValueError(f"The job's key {min(idle)!r} does not apply to --{self.command}. Remove it.")
        return self


@flow(name=SCHEDULE_FLOW, version=__version__, **UNSTORED)
def scheduled_flow(routine: Routine) -> State[None]:
    """Each attempt to train or evaluate is a subflow, with an MLflow run of its own."""
    time = flow_run.scheduled_start_time.astimezone(UTC).strftime(TIME_FORMAT)
    redactor = Redactor(routine.job)
    trained: list[str] = []
    registrations: list[Registration | None] = [None]

    @task(
        name=routine.command,
        retries=routine.retries,
        retry_delay_seconds=[routine.retry_delay * 2**count for count in range(routine.retries)],
        retry_condition_fn=_is_transient,
        cache_policy=NO_CACHE,
        **UNSTORED,
    )
    def attempt() -> None:
        try:
            registrations.append(_publish(routine, trained[0]) if trained else _perform(routine, time))
        except Exception as error:
            if isinstance(error, UnpublishedError):
                trained.append(error.run_id)
            traceback.print_exception(redactor.concealed(error), limit=0 if isinstance(error, LinfoldError) else None)
            is_transient = isinstance(error, _TRANSIENT) or bool(trained)
            raise (TransientError if is_transient else LinfoldError)(redactor.stored(error)) from None

    attempt()
    return as_state(final_state(registrations[-1]))


def _publish(routine: Routine, run_id: str) -> Registration | None:
    if run_id not in waiting_runs():  # its owner was quicker
        return None
    published = publish_kept([run_id], **{name: getattr(routine.job, name) for name in RESOURCES})
    return published[0].registration if published else None


def _perform(routine: Routine, time: str) -> Registration | None:
    if routine.evaluate:
        launch.evaluate(routine.evaluate, routine.job)
    elif routine.predict:
        out = str(routine.out).replace("{time}", time)
        options = {name: getattr(routine, name) for name in _OUTPUT_OPTIONS}
        written = predict(routine.predict, routine.job, out, project=False, **options)
        for note in (*written.notes, f"Wrote {written.rows:,} predictions to {out}"):
            get_run_logger().info("%s", note)
    else:
        return launch.train(routine.job).registration
    return None


def _is_transient(_task: object, _run: object, state: State) -> bool:
    return isinstance(state.result(raise_on_failure=False), TransientError)
