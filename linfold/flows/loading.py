"""The first two stages of training: what the data holds, and which rows go where."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

from linfold.core.selection.metrics import HIGHER_IS_BETTER
from linfold.core.storage.cache import digest
from linfold.datasets.io.files import File
from linfold.datasets.io.table import Table, open_table
from linfold.datasets.prepare import Dataset, prepare
from linfold.datasets.schema.inference import Schema, infer_schema
from linfold.errors import InputError
from linfold.flows.candidates import Candidate, candidates_of
from linfold.flows.cluster import require_visible
from linfold.flows.models import read_options
from linfold.flows.plan import metric_of, roles_of, split_of
from linfold.flows.requirements import check_names
from linfold.flows.state import State
from linfold.job import Job


@dataclass(frozen=True)
class Loaded:
    table: Table
    test: Table | None
    schema: Schema
    candidates: list[Candidate]
    metric: str
    state: State


def load(job: Job, state: State, thorough: bool) -> Loaded:
    if job.metric and job.metric not in HIGHER_IS_BETTER:
        raise InputError(f"--metric {job.metric} is unknown. Use one of: {', '.join(HIGHER_IS_BETTER)}.")
    check_names(job.require or ())
    table = open_table(list(job.data), read_options(job), job.target, job.target_file, job.features or ())
    test = open_table(list(job.test), read_options(job), job.target, features=job.features or ()) if job.test else None
    if job.save:
        _check_destination(Path(job.save), [*table.files, *(test.files if test else ())])
    for own in filter(None, (table, test)):
        require_visible(own)
    # A NaN that only the fit came upon would change the profile of every file.
    found = infer_schema(state.open(table, test), roles_of(job), thorough or job.incremental, state.cache)
    candidates = candidates_of(job, found.targets)
    _check_metric(job.metric, candidates[0])
    return Loaded(table, test, found, candidates, metric_of(job, candidates), state)


def _check_metric(metric: str | None, candidate: Candidate) -> None:
    """Or the first model would become a champion that no other could be compared with."""
    if metric in (None, "deviance") or candidate.spec.target == "optional":
        return
    if (metric in ("rmse", "mae", "r2")) == candidate.on_classes:
        usual = "balanced_accuracy, f1, roc_auc or log_loss" if candidate.on_classes else "rmse, mae, r2 or deviance"
        raise InputError(f"--metric {metric} does not apply to these models. Use one such as {usual}.")


def _check_destination(path: Path, inputs: list[File]) -> None:
    if path.is_dir() or not os.access(path.parent, os.W_OK) or not path.parent.is_dir():
        raise InputError(f"--save {path} must name a file in a folder that exists and can be written.")
    if path.exists() and any(file.is_local and path.samefile(file.path) for file in inputs):
        raise InputError(f"--save {path} would overwrite the data. Name another file.")


def split(job: Job, loaded: Loaded) -> Dataset:
    candidates = loaded.candidates
    dataset = prepare(loaded.schema, split_of(job, candidates), candidates[0].on_classes, loaded.test)
    return replace(dataset, rows=dataset.rows.cached()) if len(candidates) > 1 else dataset


def row_signatures(job: Job, loaded: Loaded, dataset: Dataset) -> dict[str, str]:
    """A digest of all that decides which rows are in train, cv and test."""
    encoder, parts = dataset.encoder, dataset.rows.split
    dropping = (encoder.inputs, encoder.weight) if job.missing == "drop" else ()
    reading = (encoder.targets, read_options(job), dropping)
    dealing = (loaded.table.fingerprint, parts.test_size, parts.seed, parts.unsplit, job.group, job.time)
    return {
        "train": digest([reading, dealing]),
        "cv": digest([reading, dealing, parts.validations]),
        "test": digest([reading, loaded.test.fingerprint if loaded.test else dealing]),
    }
