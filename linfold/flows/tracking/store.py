"""Every call that linfold makes to MLflow. It runs in the recorder's process."""

import math
import os
import tempfile
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

import mlflow
import requests
from filelock import FileLock
from mlflow.entities import LoggedModelOutput, Metric, Param, RunTag
from mlflow.exceptions import MlflowException
from mlflow.models import Model, ModelSignature
from mlflow.types import ColSpec, Schema
from mlflow.types.schema import AnyType
from sqlalchemy.exc import OperationalError

from linfold import __version__
from linfold.credentials import conceal
from linfold.errors import InputError
from linfold.flows.home import LOOPBACK, embedded_tracking_uri, home
from linfold.flows.tracking.open_runs import OpenRuns
from linfold.flows.tracking.records import CHAMPION, FLOW_RUN_TAG, MLFLOW_UI_PORT, MODEL_FILE, Entry, PastRun, Status

LOADER = "linfold.flows.tracking.pyfunc"
_OUTAGES = (requests.ConnectionError, requests.Timeout, requests.exceptions.RetryError, OperationalError)

# An example would copy the user's rows into the model.
warnings.filterwarnings("ignore", ".*An input example was not provided")


def is_outage(error: BaseException | None) -> bool:
    """Whether the server, or its database, gave no answer. MLflow wraps the cause in errors of its own."""
    if error is None:
        return False
    return isinstance(error, _OUTAGES) or is_outage(error.__cause__ or error.__context__)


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
        self.lock = FileLock(home() / "mlflow.lock")
        mlflow.set_tracking_uri(uri)

    @cached_property
    def client(self) -> mlflow.MlflowClient:
        with self.lock:  # processes that create one store at the same time ruin it
            return mlflow.MlflowClient()

    def open(self) -> None:
        """Connect now, creating the store if there is none."""
        self.client  # noqa: B018

    def start_run(self, experiment: str, name: str, tags: Mapping[str, str]) -> str:
        run = self.client.create_run(self._experiment_id(experiment), tags=dict(tags), run_name=name)
        self.open_runs.add(run.info.run_id)
        self.experiment_ids[run.info.run_id] = run.info.experiment_id
        return str(run.info.run_id)

    def _experiment_id(self, name: str) -> str:
        with self.lock:
            if self.client.get_experiment_by_name(name) is None:
                is_embedded = self.uri == embedded_tracking_uri()
                with _ignoring("RESOURCE_ALREADY_EXISTS"):  # another host was quicker
                    return self.client.create_experiment(name, (home() / "artifacts").as_uri() if is_embedded else None)
            experiment = self.client.get_experiment_by_name(name)
        if experiment is None or experiment.lifecycle_stage == "deleted":
            raise InputError(f"The experiment {name!r} was deleted. Restore it, or give another --experiment.")
        return str(experiment.experiment_id)

    def run_url(self, run_id: str, page: str = "?workflowType=machine_learning") -> str:
        """Without a workflow type, MLflow opens a run in its view for generative models."""
        site = conceal(self.uri) if self.uri.startswith("http") else f"http://{LOOPBACK}:{MLFLOW_UI_PORT}"
        return f"{site.rstrip('/')}/#/experiments/{self.experiment_ids[run_id]}/runs/{run_id}{page}"

    def log(self, run_id: str, entry: Entry) -> None:
        now = int(1000 * time.time())
        series = {name: [value] for name, value in entry.metrics.items()} | dict(entry.series)
        self.client.log_batch(
            run_id,
            [
                Metric(name, value, now, step)
                for name, values in series.items()
                for step, value in enumerate(map(float, values))
                if math.isfinite(value)  # MLflow would store infinity as the largest float
            ],
            [Param(*pair) for pair in entry.params.items()],
            [RunTag(*pair) for pair in entry.tags.items()],
        )
        if entry.files:
            with tempfile.TemporaryDirectory() as folder:
                entry.write_files(Path(folder))
                self.client.log_artifacts(run_id, folder)

    def end_run(self, run_id: str, status: Status, entry: Entry | None = None) -> None:
        try:
            if entry:
                self.log(run_id, entry)
            self.client.set_terminated(run_id, status)
            self.open_runs.remove(run_id)
        finally:
            self.open_runs.abandon(run_id)  # if MLflow is down, a later run ends it

    def end_open_runs(self) -> None:
        for run_id in list(self.open_runs.held):
            self.end_run(run_id, "KILLED")

    def end_abandoned_runs(self) -> list[str]:
        """Mark the runs that earlier processes could not end, and return the ids of their flow runs."""
        flow_runs = []
        for run_id in self.open_runs.abandoned():
            with _ignoring("RESOURCE_DOES_NOT_EXIST"):
                run = self.client.get_run(run_id)
                flow_runs.append(run.data.tags[FLOW_RUN_TAG])
                if (run.info.status, run.info.lifecycle_stage) == ("RUNNING", "active"):
                    self.client.set_terminated(run_id, "KILLED")
            self.open_runs.remove(run_id)
        return flow_runs

    def log_model(self, run_id: str, content: bytes, columns: Sequence[str]) -> str:
        """Wrap a model file as a pyfunc model, and return its URI."""
        logged = self.client.create_logged_model(self.client.get_run(run_id).info.experiment_id, "model", run_id)
        # Typed columns would reject integers for floats, nulls and categories, which the encoder reads.
        signature = ModelSignature(Schema([ColSpec(AnyType(), name) for name in columns])) if columns else None
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, MODEL_FILE).write_bytes(content)
            mlflow.pyfunc.save_model(
                Path(folder, "model"),
                loader_module=LOADER,
                data_path=os.path.join(folder, MODEL_FILE),
                mlflow_model=Model(logged.artifact_location, run_id, model_id=logged.model_id),
                signature=signature,
                pip_requirements=[f"linfold=={__version__}"],
            )
            self.client.log_model_artifacts(logged.model_id, os.path.join(folder, "model"))
        self.client.finalize_logged_model(logged.model_id, "READY")
        self.client.log_outputs(run_id, [LoggedModelOutput(logged.model_id, step=0)])
        return str(logged.model_uri)

    def download_model(self, uri: str, folder: str) -> Path:
        """The model file of an MLflow model."""
        self.open()
        try:
            path = Path(mlflow.artifacts.download_artifacts(uri, dst_path=folder), "data", MODEL_FILE)
        except MlflowException as error:
            if is_outage(error):
                raise
            raise InputError(conceal(f"MLflow at {self.uri} has no model {uri}: {error.message}")) from None
        if not path.exists():
            raise InputError(conceal(f"{uri} is not a linfold model."))
        return path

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

    def crown(self, name: str, version: int, incumbent: int | None) -> bool:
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

    def tag_version(self, name: str, version: int, tags: Mapping[str, str]) -> None:
        for key, value in tags.items():
            self.client.set_model_version_tag(name, str(version), key, value)

    def finished_runs(self, experiment: str) -> list[PastRun]:
        found = self.client.get_experiment_by_name(experiment)
        if found is None:
            names = ", ".join(sorted(other.name for other in self.client.search_experiments()))
            raise InputError(f"There is no experiment {experiment!r}. Give --experiment one of: {names}.")
        runs: list[PastRun] = []
        token = None
        while True:
            page = self.client.search_runs([found.experiment_id], "status = 'FINISHED'", page_token=token)
            runs += (PastRun(r.info.run_id, r.info.run_name, r.data.params, r.data.tags, r.data.metrics) for r in page)
            if not (token := page.token):
                return runs
