"""Every call that linfold makes to MLflow. It runs in the recorder's process."""

import math
import os
import tempfile
import time
import warnings
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path

import mlflow
from filelock import FileLock
from mlflow.entities import LoggedModelOutput, Metric, Param, RunTag
from mlflow.exceptions import MlflowException
from mlflow.models import Model, ModelSignature
from mlflow.types import ColSpec, Schema
from mlflow.types.schema import AnyType

from linfold import __version__
from linfold.credentials import conceal
from linfold.errors import InputError
from linfold.flows.home import LOOPBACK, embedded_tracking_uri, home
from linfold.flows.tracking.records import CHAMPION, MLFLOW_UI_PORT, MODEL_FILE, Entry, PastRun, Status

LOADER = "linfold.flows.tracking.pyfunc"

# An example would copy the user's rows into the model.
warnings.filterwarnings("ignore", ".*An input example was not provided")


class Store:
    def __init__(self, uri: str) -> None:
        self.uri = uri
        self.open_runs: set[str] = set()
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
        return str(run.info.run_id)

    def _experiment_id(self, name: str) -> str:
        with self.lock:
            experiment = self.client.get_experiment_by_name(name)
            if experiment is None:
                is_embedded = self.uri == embedded_tracking_uri()
                return self.client.create_experiment(name, (home() / "artifacts").as_uri() if is_embedded else None)
        if experiment.lifecycle_stage == "deleted":
            raise InputError(f"The experiment {name!r} was deleted. Restore it, or give another --experiment.")
        return str(experiment.experiment_id)

    def run_url(self, run_id: str) -> str:
        site = conceal(self.uri) if self.uri.startswith("http") else f"http://{LOOPBACK}:{MLFLOW_UI_PORT}"
        return f"{site.rstrip('/')}/#/experiments/{self.client.get_run(run_id).info.experiment_id}/runs/{run_id}"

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
                for name, content in entry.files.items():
                    Path(folder, name).write_bytes(content.encode() if isinstance(content, str) else content)
                self.client.log_artifacts(run_id, folder)

    def end_run(self, run_id: str, status: Status) -> None:
        self.client.set_terminated(run_id, status)
        self.open_runs.discard(run_id)

    def end_open_runs(self) -> None:
        for run_id in list(self.open_runs):
            self.end_run(run_id, "KILLED")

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
            if error.get_http_status_code() >= 500 and "API request" in error.message:
                raise
            raise InputError(conceal(f"MLflow at {self.uri} has no model {uri}: {error.message}")) from None
        if not path.exists():
            raise InputError(conceal(f"{uri} is not a linfold model."))
        return path

    def register(self, name: str, model_uri: str, run_id: str) -> int:
        """Add a version to the registered model, and return its number."""
        with self.lock:
            try:
                self.client.create_registered_model(name)
            except MlflowException as error:
                if error.error_code != "RESOURCE_ALREADY_EXISTS":
                    raise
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
