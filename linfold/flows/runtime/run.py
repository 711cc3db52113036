"""One flow run and its MLflow run: stages, notes, links and how both end."""

import json
import logging
import platform
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from importlib.metadata import version
from typing import Any

import httpx
from prefect import Flow, get_client, get_run_logger, task
from prefect.artifacts import create_link_artifact, create_markdown_artifact
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas.objects import State
from prefect.context import FlowRunContext
from prefect.exceptions import Abort
from prefect.runtime import flow_run
from prefect.settings import get_current_settings
from prefect.states import Completed, Failed

from linfold import __version__
from linfold.core.engine import Meter
from linfold.credentials import conceal
from linfold.datasets.io.databases.snapshot import one_snapshot
from linfold.datasets.schema.parser import HiddenMissing
from linfold.errors import LinfoldError
from linfold.flows.runtime.cluster import resources, watching
from linfold.flows.runtime.redaction import Redactor
from linfold.flows.servers.connect import explaining, prefect_answers, prefect_server, stop_sending
from linfold.flows.tracking.flow_runs import as_state, end_postponed
from linfold.flows.tracking.open_runs import FinalState, postpone
from linfold.flows.tracking.recorder import open_store
from linfold.flows.tracking.records import ERROR_TAG, FLOW_RUN_TAG, Entry, RunEnd, as_params
from linfold.job import Job

UNSTORED: dict[str, Any] = {"persist_result": False, "result_serializer": "json"}
"""For flows and tasks. Prefect stores a failure even when it stores no results, by default as a pickle."""
LISTED_VALUES = 20
"""Of an option, among a flow run's parameters, which Prefect limits to 512 kB."""

_LIBRARIES = ("dask", "mlflow", "numba", "numpy", "pandas", "prefect", "pyarrow", "scipy")
_terminal = logging.getLogger("linfold")
_progress = logging.getLogger("linfold.progress")


def tracked[R](
    command: str, job: Job, params: Mapping[str, Any], work: Callable[[Run], R], locations: Sequence[str] = ()
) -> R:
    """`work` as one Prefect flow run, recorded as one MLflow run.

    Its result or error passes beside Prefect, which gets only a final state. So Prefect stores no message that
    quotes the data, and a server that is lost meanwhile changes nothing about the outcome.
    """
    redactor, results = Redactor(job, locations), list[R]()
    start = partial(Run, job, command, redactor)
    errors: list[Exception] = []
    endings: list[tuple[str, FinalState]] = []

    def perform(job: dict[str, Any]) -> State[None]:
        try:
            run = start()
            with run.active(params):
                results.append(work(run))
            final = run.final_state
        except Exception as error:
            errors.append(redactor.concealed(error))
            final = FinalState("FAILED", redactor.stored(error))
            get_run_logger().error("%s", final.message)
        endings.append((str(flow_run.id), final))
        if not prefect_answers():
            stop_sending()
            raise Abort  # which Prefect lets pass without calling its server
        return as_state(final)

    as_flow = _JsonFlow(perform, name=f"linfold-{command}", version=__version__, **UNSTORED)
    with prefect_server(), explaining():
        try:
            as_flow({name: _abridged(value) for name, value in params.items()}, return_state=True)
        except Abort, httpx.HTTPError:
            if not endings:
                raise
            postpone(*endings[0])
            _terminal.info("Prefect does not answer. The next run will tell it how this one ended.")
        open_store().guard(endings[0][0], None)
    if errors:
        raise errors[0]
    return results[0]


class _JsonFlow(Flow[..., State[None]]):
    def serialize_parameters(self, parameters: dict[str, Any]) -> dict[str, Any]:
        """Ours are JSON already. Prefect would import FastAPI to encode them."""
        return parameters


def _abridged(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _abridged(item) for key, item in list(value.items())[:LISTED_VALUES]}
    if isinstance(value, list) and len(value) > LISTED_VALUES:
        return [*value[:LISTED_VALUES], f"and {len(value) - LISTED_VALUES:,} more"]
    return value


@task(cache_policy=NO_CACHE, **UNSTORED)
def _stage(work: Callable[[], State[None] | None]) -> State[None] | None:
    """Inputs and outputs travel in a closure, since Prefect would walk through every partition of them."""
    return work()


def _connection() -> dict[str, Any]:
    api = get_current_settings().api
    secrets = {"auth_string": api.auth_string, "api_key": api.key}
    return {"api": api.url} | {name: secret.get_secret_value() for name, secret in secrets.items() if secret}


class Run:
    def __init__(self, job: Job, command: str, redactor: Redactor) -> None:
        self.job, self.redactor = job, redactor
        self.store = open_store()
        self.meter = Meter()
        self.notes: list[str] = []
        self.seconds: dict[str, float] = {}
        self.unlogged = Entry()
        """What MLflow has yet to take. An outage does not stop the work."""
        self.version: tuple[str, int] | None = None
        """The registered version, once the model is delivered."""
        self.is_delivered = False
        """From then on the registry may have changed, so that no fault of a server may fail the run."""
        self.until_ended = ExitStack()
        self.final_state = FinalState("COMPLETED")
        self.flow_run_id = str(flow_run.id)
        self.tags = {
            FLOW_RUN_TAG: self.flow_run_id,
            "prefect.flow_run_url": conceal(str(flow_run.ui_url)),
            "mlflow.source.name": f"linfold {command}",
        }
        self._is_cut_off = False
        self.store.guard(self.flow_run_id, _connection())
        self.store.end_abandoned_runs()
        self.id = self.store.start_run(job.experiment, str(flow_run.name), self.tags)

    @contextmanager
    def active(self, params: Mapping[str, Any]) -> Iterator[Run]:
        """The body of the flow, with the job's resources."""
        with self.until_ended, self._ending():
            self._tell_prefect(self._link)
            versions = {"linfold": __version__, "python": platform.python_version()}
            versions |= {name: version(name) for name in _LIBRARIES}
            self.log(Entry(as_params(params), files={"versions.json": json.dumps(versions, indent=2)}))
            with resources(self.job), one_snapshot(), self.meter.running():
                yield self

    def closing_entry(self) -> Entry:
        timings = {f"seconds_{name}": seconds for name, seconds in self.seconds.items()}
        files = {"passes.txt": self.meter.purposes, "notes.txt": self.notes}
        texts = {name: "\n".join([*lines, ""]) for name, lines in files.items() if lines}
        return Entry(metrics={"passes": self.meter.passes, **timings}, files=texts)

    def stage[**P, R](self, name: str, work: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
        """`work` as a timed Prefect task. Tasks whose names share a first word share a timing."""
        results: list[R] = []
        errors: list[Exception] = []

        def attempt() -> State[None] | None:
            try:
                with watching():
                    results.append(work(*args, **kwargs))
            except HiddenMissing as error:
                errors.append(error)
                return Completed(name="Restarted", message="A NaN turned up, so every column is profiled.")
            except Exception as error:
                if not (results and self.is_delivered):  # a cluster that is lost by then has done its work
                    errors.append(error)
                    return Failed(message=self.redactor.stored(error))
            return None

        started = time.perf_counter()
        try:
            _stage.with_options(name=name, task_run_name=name)(attempt, return_state=True)
        finally:
            kind, seconds = name.split()[0], time.perf_counter() - started
            self.seconds[kind] = self.seconds.get(kind, 0) + seconds
        if errors:
            raise errors[0]
        _progress.info("%s: done in %.1f s", name, seconds)
        return results[0]

    def defer(self, entry: Entry) -> None:
        """Record this with whatever is next sent to MLflow."""
        self.unlogged += entry

    def log(self, entry: Entry) -> None:
        """Record this now if MLflow answers, and otherwise at the end."""
        self.defer(entry)
        if self._is_cut_off:  # each further attempt would wait out the client's retries
            return
        try:
            self.store.log(self.id, self.unlogged)
            self.unlogged = Entry()
        except LinfoldError:
            self._is_cut_off = True
            self.note("MLflow does not take this run's records. The work goes on.")

    def note(self, *notes: str) -> None:
        """Tell the terminal, Prefect and MLflow, once."""
        for note in map(self.redactor.conceal, notes):
            if note not in self.notes:
                self.notes.append(note)
                _terminal.info("%s", note)
                get_run_logger().info("%s", note)

    def summarize(self, markdown: str) -> None:
        """For the flow run's page."""
        self._tell_prefect(lambda: create_markdown_artifact(markdown, key="report"))

    def _tell_prefect(self, call: Callable[[], object]) -> None:
        """For records that are not worth a model, nor a wait."""
        with suppress(httpx.HTTPError):
            if prefect_answers():
                call()

    def _link(self) -> None:
        context = FlowRunContext.get()
        assert context is not None and context.flow_run is not None
        context.client.update_flow_run(context.flow_run.id, tags=[*context.flow_run.tags, f"mlflow:{self.id}"])
        create_link_artifact(self.store.run_url(self.id), f"MLflow run {self.id}", key="mlflow-run")
        with get_client(sync_client=True) as client:
            end_postponed(client)

    @contextmanager
    def _ending(self) -> Iterator[None]:
        """An ending that MLflow does not take is kept, and the next run sends it."""
        try:
            yield
        except BaseException as error:
            entry = self.unlogged + self.closing_entry() + Entry(tags={ERROR_TAG: self.redactor.stored(error)})
            with suppress(LinfoldError):  # the first failure is the one to report
                self.store.end_run(self.id, RunEnd("FAILED" if isinstance(error, Exception) else "KILLED", entry))
            raise
        try:
            self.store.end_run(self.id, RunEnd("FINISHED", self.unlogged + self.closing_entry(), self.version))
        except LinfoldError:
            self.note("MLflow did not take this run's last records. The next run, or `linfold publish`, sends them.")
