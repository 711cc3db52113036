"""Opens saved and tracked models, and predicts with them. Neither Prefect nor MLflow is imported."""

import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from linfold.core.design.encoder import ReadOptions
from linfold.core.prediction.model import Model
from linfold.core.types import Array
from linfold.datasets.io.databases import is_database
from linfold.datasets.io.selection import Selection
from linfold.datasets.io.table import Table, open_for
from linfold.datasets.predictions import Written, predict_frame, write_predictions
from linfold.errors import InputError
from linfold.flows.runtime.cluster import require_visible, resources, watching
from linfold.flows.tracking.recorder import open_store
from linfold.job import Job
from linfold.keywords import Keywords


def open_model(location: str | Path) -> Model:
    """The model in a file that `--save` wrote, or behind an MLflow URI."""
    if not (":/" in str(location) or Path(location, "MLmodel").exists()):
        return Model.load(location)
    with tempfile.TemporaryDirectory() as folder:
        source = str(location) if ":/" in str(location) else str(Path(location).absolute())
        return Model.load(open_store().download_model(source, folder))


def read_options(job: Job) -> ReadOptions:
    return ReadOptions(**{name: getattr(job, name) for name in ReadOptions.model_fields})


def selection_of(job: Job, is_test: bool = False) -> Selection:
    """The condition holds for test data too, which is never a database."""
    if is_test and any(map(is_database, job.test or ())):
        raise InputError("--test takes files. To test on a database's latest rows, give --time.")
    return Selection(job.where) if is_test else Selection(job.where, job.table, job.query)


def table_for(model: Model, job: Job) -> Table:
    table = open_for(model.encoder, list(job.data), read_options(job), job.target_file, selection_of(job))
    require_visible(table)
    return table


def predict(
    location: str, job: Job, out: str, keep: tuple[str, ...], project: bool, partition_by: tuple[str, ...] = ()
) -> Written:
    model = open_model(location)
    with resources(job), watching():
        return write_predictions(model, table_for(model, job), out, keep, project, partition_by)


def load(location: str | Path) -> TrainedModel:
    """The model in a file that `--save` wrote, or behind an MLflow URI such as `models:/name@champion`."""
    with Keywords(paths=[str(location)]).in_errors():
        return TrainedModel(open_model(location))


@dataclass(frozen=True)
class TrainedModel:
    """Takes raw rows, as a pandas, Polars or Arrow table, or as an array whose columns are x0, x1, ..."""

    model: Model

    @property
    def classes_(self) -> Array:
        classes = self.model.encoder.design.classes
        return np.array(classes, object if classes and isinstance(classes[0], str) else None)

    def predict_frame(self, rows: Any, project: bool = False) -> pd.DataFrame:
        """The columns that `linfold predict` writes."""
        frame = pd.DataFrame(rows).add_prefix("x") if isinstance(rows, np.ndarray) else rows
        with Keywords().in_errors():
            return predict_frame(self.model, frame, project=project)

    def predict(self, rows: Any) -> Array:
        """One label or number for each row, or a column of them for each target."""
        columns = self._columns(rows, "prediction")
        return columns[:, 0] if columns.shape[1] == 1 else columns

    def predict_proba(self, rows: Any) -> Array:
        """A column for each of `classes_`, or for each of several labels."""
        if not self.model.predictor.has_probabilities:
            raise InputError("This model gives no probabilities.")
        return self._columns(rows, "probability_")

    def _columns(self, rows: Any, prefix: str) -> Array:
        frame = self.predict_frame(rows)
        return np.asarray(frame.loc[:, frame.columns.str.startswith(prefix)])
