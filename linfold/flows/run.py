"""One flow run and its MLflow run: stages, notes, links and how both end."""

from __future__ import annotations

import json
import logging
import platform
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from copy import copy
from importlib.metadata import version
from typing import Any, ParamSpec, TypeVar, cast

from prefect import get_client, get_run_logger, task
from prefect.artifacts import create_link_artifact
from prefect.cache_policies import NO_CACHE
from prefect.context import FlowRunContext
from prefect.runtime import flow_run
from prefect.settings import get_current_settings

from linfold import __version__
from linfold.core.engine import Meter
from linfold.credentials import MASK, conceal, secrets_in
from linfold.errors import LinfoldError, UnavailableError
from linfold.flows.cluster import resources, watching
from linfold.flows.servers.crashes import mark_crashed
from linfold.flows.tracking.recorder import guard, open_store
from linfold.flows.tracking.records import FLOW_RUN_TAG, PARENT_TAG, Entry, Status, as_params
from linfold.job import Job

P = ParamSpec("P")
R = TypeVar("R")

UNSTORED: dict[str, Any] = {"persist_result": False, "result_serializer": "json"}
"""For flows and tasks. Prefect stores a failure even when it stores no results, by default as a pickle."""

_LIBRARIES = ("dask", "mlflow", "numba", "numpy", "pandas", "prefect", "pyarrow", "scipy")
_terminal = logging.getLogger("linfold")


@task(cache_policy=NO_CACHE, **UNSTORED)
def _stage(work: Callable[[], None]) -> None:
    """Inputs and outputs travel in a closure, since Prefect would walk through every partition of them."""
    work()


def _connection() -> dict[str, Any]:
    api = get_current_settings().api
    secrets = {"auth_string": api.auth_string, "api_key": api.key}
    return {"api": api.url} | {name: secret.get_secret_value() for name, secret in secrets.items() if secret}


class Run:
    def __init__(self, job: Job, command: str, locations: Sequence[str] = ()) -> None:
        self.job = job
        self.store = open_store()
        self.meter = Meter()
        self.notes: list[str] = []
        self.seconds: dict[str, float] = {}
        self.unlogged = Entry()
        """What MLflow has yet to take. An outage does not stop the work."""
        self.is_cut_off = False
        self._secrets = [secret for location in (*job.locations, *locations) for secret in secrets_in(location)]
        self.flow_run_id = str(flow_run.id)
        self._tags = {
            FLOW_RUN_TAG: self.flow_run_id,
            "prefect.flow_run_url": conceal(str(flow_run.ui_url)),
            "mlflow.source.name": f"linfold {command}",
        }
        guard(self.flow_run_id, _connection())
        for abandoned in self.store.end_abandoned_runs():
            with get_client(sync_client=True) as client:
                mark_crashed(client, abandoned)
        self.id = self.store.start_run(job.experiment, str(flow_run.name), self._tags)

    @contextmanager
    def active(self, params: Mapping[str, Any]) -> Iterator[Run]:
        """The body of the flow, with the job's resources."""
        with self._ending(self.id):
            try:
                self._link()
                versions = {"linfold": __version__, "python": platform.python_version()}
                versions |= {name: version(name) for name in _LIBRARIES}
                self.log(Entry(as_params(params), files={"versions.json": json.dumps(versions, indent=2)}))
                with self._concealing(), resources(self.job), self.meter.running():
                    yield self
            finally:
                self.log(self.closing_entry())
            self.flush()

    def closing_entry(self) -> Entry:
        timings = {f"seconds_{name}": seconds for name, seconds in self.seconds.items()}
        files = {"passes.txt": self.meter.purposes, "notes.txt": self.notes}
        texts = {name: "\n".join([*lines, ""]) for name, lines in files.items() if lines}
        return Entry(metrics={"passes": self.meter.passes, **timings}, files=texts)

    @contextmanager
    def child(self, name: str) -> Iterator[str]:
        run_id = self.store.start_run(self.job.experiment, name, self._tags | {PARENT_TAG: self.id})
        with self._ending(run_id):
            yield run_id

    def stage(self, name: str, work: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
        """`work` as a timed Prefect task. Tasks whose names share a first word share a timing."""
        results: list[R] = []

        def attempt() -> None:
            with self._concealing(), watching():
                results.append(work(*args, **kwargs))

        started = time.perf_counter()
        try:
            _stage.with_options(name=name, task_run_name=name)(attempt)
        finally:
            kind = name.split()[0]
            self.seconds[kind] = self.seconds.get(kind, 0) + time.perf_counter() - started
        return results[0]

    def log(self, entry: Entry) -> None:
        self.unlogged += entry
        if not self.is_cut_off:  # each further attempt would wait out the client's retries
            with self.despite_outage():
                self.flush()

    def flush(self) -> None:
        if self.unlogged != Entry():
            self.store.log(self.id, self.unlogged)
        self.unlogged, self.is_cut_off = Entry(), False

    @contextmanager
    def despite_outage(self) -> Iterator[None]:
        """For records that are not worth a model."""
        try:
            yield
        except UnavailableError:
            self.is_cut_off = True
            self.note("MLflow does not answer. The work goes on.")

    def note(self, *notes: str) -> None:
        """Tell the terminal, Prefect and MLflow, once."""
        for note in map(self._conceal, notes):
            if note not in self.notes:
                self.notes.append(note)
                _terminal.info("%s", note)
                get_run_logger().info("%s", note)

    def _link(self) -> None:
        context = cast(FlowRunContext, FlowRunContext.get())
        assert context.flow_run is not None
        context.client.update_flow_run(context.flow_run.id, tags=[*context.flow_run.tags, f"mlflow:{self.id}"])
        create_link_artifact(self.store.run_url(self.id), f"MLflow run {self.id}", key="mlflow-run")

    @contextmanager
    def _ending(self, run_id: str) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            status: Status = "FAILED" if isinstance(error, Exception) else "KILLED"
            with suppress(LinfoldError):  # the first failure is the one to report
                reason = self._conceal(str(error) or "Interrupted")
                self.store.end_run(run_id, status, Entry(tags={"linfold.error": reason}))
            raise
        self.store.end_run(run_id, "FINISHED")

    @contextmanager
    def _concealing(self) -> Iterator[None]:
        """Prefect logs whole tracebacks, so an error that cites a credential is replaced first."""
        try:
            yield
        except Exception as error:
            shown = "".join(traceback.format_exception(error))
            if not any(secret in shown for secret in self._secrets):
                raise
            concealed = copy(error) if isinstance(error, LinfoldError) else LinfoldError()
            concealed.args = (self._conceal(str(error)),)
            raise concealed from None

    def _conceal(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, MASK)
        return conceal(text)
