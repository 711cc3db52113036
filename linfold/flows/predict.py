"""Opens saved and tracked models, and predicts with them. Neither Prefect nor MLflow is imported."""

import tempfile
from pathlib import Path

from linfold.core.design.encoder import ReadOptions
from linfold.core.prediction.intervals import IntervalFor
from linfold.core.prediction.model import Model
from linfold.datasets.io.folders import check_outside, is_folder
from linfold.datasets.io.selection import Selection
from linfold.datasets.io.table import Table, open_for
from linfold.datasets.predictions import Written, write_predictions
from linfold.flows.runtime.cluster import require_visible, resources, watching
from linfold.flows.tracking.recorder import open_store
from linfold.job import Job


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
    """The condition holds for test data too."""
    return Selection(job.where, *(job.test_table, job.test_query) if is_test else (job.table, job.query))


def table_for(model: Model, job: Job) -> Table:
    table = open_for(model.encoder, list(job.data), read_options(job), job.target_file, selection_of(job))
    require_visible(table)
    return table


def predict(
    location: str,
    job: Job,
    out: str,
    keep: tuple[str, ...],
    project: bool,
    partition_by: tuple[str, ...] = (),
    explain: int | None = None,
    interval: float | None = None,
    interval_for: IntervalFor | None = None,
) -> Written:
    if is_folder(out):
        check_outside(out, job.data)
    model = open_model(location).with_interval(interval, interval_for)
    with resources(job), watching():
        return write_predictions(model, table_for(model, job), out, keep, project, partition_by, explain)
