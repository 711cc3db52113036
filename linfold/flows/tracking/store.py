"""Every call that linfold makes to MLflow. It runs in the recorder's process."""

import math
import os
import re
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property
from itertools import starmap
from pathlib import Path
from typing import Any

import mlflow
import requests
from filelock import FileLock
from mlflow.entities import LoggedModelOutput, Metric, Param, RunTag
from mlflow.exceptions import MlflowException
from mlflow.models import Model, ModelSignature
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository
from mlflow.utils.file_utils import local_file_uri_to_path
from sqlalchemy import make_url
from sqlalchemy.exc import OperationalError

from linfold.credentials import conceal
from linfold.errors import InputError
from linfold.flows.home import LOOPBACK, MLFLOW_UI_PORT, home
from linfold.flows.tracking.model_folder import DATA, write_model_folder
from linfold.flows.tracking.open_runs import KILLED, OpenRuns, postpone
from linfold.flows.tracking.records import ERROR_TAG, FLOW_RUN_TAG, PARENT_TAG, Entry, PastRun, RunEnd

CHAMPION = "champion"
_OUTAGES = (requests.ConnectionError, requests.Timeout, requests.exceptions.RetryError, OperationalError)
# MLflow keeps an answer's status, and the cause of a failed download, only in its message.
_STATUS = r"(?:error code|too many|Error\(.) ?(?:{0})\b|\b(?:{0}) (?:Client|Server) Error"
_BUSY = re.compile(_STATUS.format("408|429|502|503|504") + "|Max retries exceeded|timed out|TEMPORARILY_UNAVAILABLE")
_REFUSED = re.compile(_STATUS.format("401|403|500"))
_IN_A_WORKERS_FOLDER = re.compile(r"/tmp\w+prefect/mlruns/")


def is_outage(error: BaseException | None) -> bool:
    """Whether the server, or its database, is silent or busy. MLflow wraps the cause in errors of its own."""
    if error is None:
        return False
    is_busy = isinstance(error, MlflowException) and bool(_BUSY.search(error.message))
    return is_busy or isinstance(error, _OUTAGES) or is_outage(error.__cause__ or error.__context__)


@contextmanager
def _ignoring(code: str) -> Iterator[None]:
    try:
        yield
    except MlflowException as error:
        if error.error_code != code:
            raise


class Store:
    def __init__(self, uri: str) -> None:
        self.uri = uri
        self.open_runs = OpenRuns(uri)
        self.experiment_ids: dict[str, str] = {}
        """By run, so that a link can be made while MLflow is down."""
        self.artifact_uris: dict[str, str] = {}
        self.guarded: dict[str, dict[str, Any] | None] = {}
        self.lock = FileLock(home() / "mlflow.lock")
        mlflow.set_tracking_uri(uri)

    @cached_property
    def client(self) -> mlflow.MlflowClient:
        with self.lock:  # processes that create one store at the same time ruin it
            return mlflow.MlflowClient()

    def open(self) -> None:
        """Connect now, creating the store if there is none."""
        self.client  # noqa: B018

    def guard(self, flow_run_id: str, connection: dict[str, Any] | None) -> None:
        """Have a flow run marked, by a Prefect client of these arguments, if its process ends first. None lifts it."""
        self.guarded[flow_run_id] = connection

    def start_run(self, experiment: str, name: str, tags: Mapping[str, str]) -> str:
        run = self.client.create_run(self._experiment_id(experiment), tags=dict(tags), run_name=name)
        self.open_runs.add(run.info.run_id)
        return self._noted(run).run_id

    def _noted(self, run: Any) -> PastRun:
        info, data, models = run.info, run.data, run.outputs.model_outputs if run.outputs else ()
        self.experiment_ids[info.run_id], self.artifact_uris[info.run_id] = info.experiment_id, info.artifact_uri
        uri = f"models:/{models[0].model_id}" if models else None
        return PastRun(info.run_id, info.run_name, data.params, data.tags, data.metrics, uri)

    def start_child(self, parent_id: str, name: str) -> str:
        """Or find it, if an earlier attempt got that far."""
        experiment_id = self.client.get_run(parent_id).info.experiment_id
        for run in self.client.search_runs([experiment_id], f"tags.`{PARENT_TAG}` = '{parent_id}'"):
            if run.info.run_name == name:
                return str(run.info.run_id)
        return str(self.client.create_run(experiment_id, tags={PARENT_TAG: parent_id}, run_name=name).info.run_id)

    def _experiment_id(self, name: str) -> str:
        with self.lock:
            if self.client.get_experiment_by_name(name) is None:
                with _ignoring("RESOURCE_ALREADY_EXISTS"):  # another host was quicker
                    return self.client.create_experiment(name, self._artifact_location())
            experiment = self.client.get_experiment_by_name(name)
        if experiment is None or experiment.lifecycle_stage == "deleted":
            raise InputError(f"The experiment {name!r} was deleted. Restore it, or give another --experiment.")
        if _IN_A_WORKERS_FOLDER.search(experiment.artifact_location):  # MLflow's default, or an earlier release's
            raise InputError(
                f"The experiment {name!r} keeps its files in {experiment.artifact_location}, a temporary folder of a "
                "Prefect worker. Rename it in MLflow, or give another --experiment."
            )
        return str(experiment.experiment_id)

    def _artifact_location(self) -> str | None:
        """A server chooses its own. For a database MLflow would take the working folder, which a work pool deletes."""
        scheme = re.split("[+:]", self.uri)[0]
        if scheme == "sqlite":
            return (Path(str(make_url(self.uri).database)).absolute().parent / "artifacts").as_uri()
        return (home() / "artifacts").as_uri() if scheme in ("postgresql", "mysql", "mssql") else None

    def run_url(self, run_id: str, page: str = "?workflowType=machine_learning") -> str:
        """Without a workflow type, MLflow opens a run in its view for generative models."""
        site = conceal(self.uri) if self.uri.startswith("http") else f"http://{LOOPBACK}:{MLFLOW_UI_PORT}"
        site = os.environ.get("LINFOLD_MLFLOW_UI_URL") or site
        return f"{site.rstrip('/')}/#/experiments/{self.experiment_ids[run_id]}/runs/{run_id}{page}"

    def artifact_location(self, run_id: str, file: str) -> str:
        """Its path if it is on this machine, and otherwise its page."""
        uri = self.artifact_uris[run_id]
        is_local = uri.startswith(("file:", "/")) and not self.uri.startswith("http")
        return str(Path(local_file_uri_to_path(uri), file)) if is_local else self.run_url(run_id, f"/artifacts/{file}")

    def find_run(self, start: str) -> PastRun:
        """By its id, or by the first hexadecimal digits of it."""
        experiments = [experiment.experiment_id for experiment in self.client.search_experiments()]
        condition = f"attributes.run_id = '{start}'" if len(start) == 32 else f"attributes.run_id LIKE '{start}%'"
        if len(found := self.client.search_runs(experiments, condition, max_results=2)) > 1:
            raise InputError(f"The ids of several runs begin with {start}. Give more of it.")
        if not found:
            raise InputError(conceal(f"MLflow at {self.uri} has no run {start}. `linfold compare` lists runs."))
        return self._noted(self.client.get_run(found[0].info.run_id))

    def run_of_model(self, uri: str) -> PastRun | None:
        """None if it is no longer there."""
        with suppress(InputError):
            if run_id := mlflow.models.get_model_info(uri).run_id:
                return self.find_run(run_id)
        return None

    def run_file(self, run_id: str, file: str) -> bytes:
        if file not in (artifact.path for artifact in self.client.list_artifacts(self.find_run(run_id).run_id)):
            raise InputError(f"Run {run_id} has no {file}.")
        with tempfile.TemporaryDirectory() as folder:
            return Path(self.client.download_artifacts(run_id, file, folder)).read_bytes()

    def log(self, run_id: str, entry: Entry) -> None:
        now = int(1000 * time.time())
        series = {name: [value] for name, value in entry.metrics.items()} | dict(entry.series)
        metrics = [
            Metric(name, value, now, step)
            for name, values in series.items()
            for step, value in enumerate(map(float, values))
            if math.isfinite(value)  # MLflow would store infinity as the largest float
        ]
        params, tags = starmap(Param, entry.params.items()), starmap(RunTag, entry.tags.items())
        self.client.log_batch(run_id, metrics, list(params), list(tags))
        if entry.files:
            with tempfile.TemporaryDirectory() as folder:
                entry.write_files(Path(folder))
                self.client.log_artifacts(run_id, folder)

    def end_run(self, run_id: str, ending: RunEnd) -> None:
        """If MLflow does not take the ending, it is kept for a later run to send."""
        try:
            self._end(run_id, ending)
        except Exception:
            self.open_runs.postpone(run_id, ending)
            raise
        self.open_runs.remove(run_id)

    def _end(self, run_id: str, ending: RunEnd) -> None:
        self.log(run_id, ending.entry)
        if ending.version:
            name, version = ending.version
            for key, value in ending.entry.tags.items():
                if key.startswith("promotion."):
                    self.client.set_model_version_tag(name, str(version), key, value)
        may_have_failed = ending.status == "FINISHED" and run_id not in self.open_runs.held
        if may_have_failed and ERROR_TAG in self.client.get_run(run_id).data.tags:
            self.client.delete_tag(run_id, ERROR_TAG)
        self.client.set_terminated(run_id, ending.status)

    def end_open_runs(self) -> None:
        for run_id in list(self.open_runs.held):
            self.end_run(run_id, RunEnd("KILLED"))

    def end_abandoned_runs(self) -> None:
        """End the runs that earlier processes could not. Prefect is to hear of those that were killed."""
        for run_id, ending in self.open_runs.abandoned().items():
            with _ignoring("RESOURCE_DOES_NOT_EXIST"), _ignoring("INVALID_PARAMETER_VALUE"):  # or it was deleted
                run = self.client.get_run(run_id)
                if ending is None:
                    postpone(run.data.tags[FLOW_RUN_TAG], KILLED)
                if run.info.status == "RUNNING" or (ending and ending.status == "FINISHED"):
                    self._end(run_id, ending or RunEnd("KILLED"))
            self.open_runs.remove(run_id)

    def log_model(self, run_id: str, content: bytes, signature: dict[str, str] | None) -> str:
        """Wrap a model file as a pyfunc model, unless the run has one already, and return its URI."""
        run = self.client.get_run(run_id)
        if run.outputs and run.outputs.model_outputs:
            return f"models:/{run.outputs.model_outputs[0].model_id}"
        logged = self.client.create_logged_model(run.info.experiment_id, "model", run_id)
        with tempfile.TemporaryDirectory() as folder:
            model = Model(logged.artifact_location, run_id, model_id=logged.model_id)
            model.signature = ModelSignature.from_dict(signature) if signature else None
            write_model_folder(Path(folder), model, content)
            self.client.log_model_artifacts(logged.model_id, folder)
        self.client.finalize_logged_model(logged.model_id, "READY")
        self.client.log_outputs(run_id, [LoggedModelOutput(logged.model_id, step=0)])
        return str(logged.model_uri)

    def download_model(self, uri: str, folder: str) -> Path:
        """The model file of an MLflow model."""
        self.open()
        try:
            path = Path(mlflow.artifacts.download_artifacts(uri, dst_path=folder), DATA)
        except MlflowException as error:
            if is_outage(error) or _REFUSED.search(error.message):
                raise
            raise InputError(conceal(f"MLflow at {self.uri} has no model {uri}: {error.message}")) from None
        if not path.exists():
            raise InputError(conceal(f"{uri} is not a linfold model."))
        return path

    def download_version(self, name: str, version: int, folder: str) -> Path:
        """The model file of a registered version. Only a listing without it counts as its absence."""
        files = get_artifact_repository(self.client.get_model_version_download_uri(name, str(version)))
        if DATA not in (file.path for file in files.list_artifacts("data")):
            raise InputError(conceal(f"There is no linfold model at {files.artifact_uri}."))
        return Path(files.download_artifacts(DATA, folder))

    def register(self, name: str, model_uri: str, run_id: str) -> int:
        """Add a version to the registered model, unless the run has one already, and return its number."""
        with self.lock:
            with _ignoring("RESOURCE_ALREADY_EXISTS"):
                self.client.create_registered_model(name)
            for version in self.client.search_model_versions(f"run_id = '{run_id}'"):
                if version.name == name:
                    return int(version.version)
            model_id = model_uri.removeprefix("models:/")
            return int(self.client.create_model_version(name, model_uri, run_id, model_id=model_id).version)

    def champion(self, name: str) -> int | None:
        version = self.client.get_registered_model(name).aliases.get(CHAMPION)
        return None if version is None else int(version)

    def set_champion(self, name: str, version: int, incumbent: int | None) -> bool:
        """Move the alias, unless another run has moved it since `incumbent` was read."""
        with self.lock:
            if self.champion(name) != incumbent:
                return False
            self.client.set_registered_model_alias(name, CHAMPION, str(version))
            return True

    def version_file(self, name: str, version: int, file: str) -> bytes:
        """An artifact of the run that made a registered version."""
        run_id = self.client.get_model_version(name, str(version)).run_id
        if not run_id or file not in (artifact.path for artifact in self.client.list_artifacts(run_id)):
            raise InputError(f"It was not registered by linfold, so it has no {file}.")
        with tempfile.TemporaryDirectory() as folder:
            return Path(self.client.download_artifacts(run_id, file, folder)).read_bytes()

    def version_metrics(self, name: str, version: int) -> dict[str, float]:
        """Of the run that made a registered version, if it is still there."""
        if run_id := self.client.get_model_version(name, str(version)).run_id:
            with _ignoring("RESOURCE_DOES_NOT_EXIST"):
                return dict(self.client.get_run(run_id).data.metrics)
        return {}

    def finished_runs(self, experiment: str) -> list[PastRun]:
        found = self.client.get_experiment_by_name(experiment)
        if found is None:
            names = ", ".join(sorted(other.name for other in self.client.search_experiments()))
            raise InputError(f"There is no experiment {experiment!r}. Give --experiment one of: {names}.")
        runs: list[PastRun] = []
        token = None
        while True:
            page = self.client.search_runs([found.experiment_id], "status = 'FINISHED'", page_token=token)
            runs += map(self._noted, page)
            if not (token := page.token):
                return runs
