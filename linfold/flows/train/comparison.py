"""The stages from loading to scoring, for every candidate of a job."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from linfold.core.data.rows import Rows
from linfold.core.design.design_info import DesignInfo
from linfold.core.recipe import Recipe
from linfold.core.search import ScoredFit, Search
from linfold.core.selection.metrics import HIGHER_IS_BETTER
from linfold.core.storage.cache import digest
from linfold.core.training.limits import why_no_inference
from linfold.datasets.io.databases import is_database
from linfold.datasets.io.table import Table, open_table
from linfold.datasets.prepare import Dataset, level_notes, prepare
from linfold.datasets.schema.inference import Schema, infer_schema
from linfold.datasets.schema.roles import columns_in_use
from linfold.errors import InputError, LinfoldError
from linfold.flows.planning.candidates import Candidate, candidates_of
from linfold.flows.planning.recipes import metric_of, recipe_of, roles_of, split_of
from linfold.flows.predict import read_options, selection_of
from linfold.flows.registry.promotion import check_conditions
from linfold.flows.report import artifacts
from linfold.flows.report.page import check_destination
from linfold.flows.runtime.cluster import require_visible
from linfold.flows.runtime.run import Run
from linfold.flows.tracking.records import METRIC_TAG, ROWS_TAG
from linfold.flows.train.state import JobState, only_new_files, why_all_files
from linfold.job import Job


@dataclass(frozen=True)
class Loaded:
    table: Table
    test: Table | None
    schema: Schema
    candidates: list[Candidate]
    metric: str
    state: JobState


@dataclass(frozen=True)
class Comparison:
    """Every candidate, fitted and scored on one split. A job with one model has one candidate."""

    loaded: Loaded
    dataset: Dataset
    ranked: list[ScoredFit[Candidate]]
    """Best first."""
    failures: dict[Candidate, LinfoldError]
    signatures: dict[str, str]
    scored: Rows
    new_files: tuple[str, ...] | None
    """The locations of those that were scored, where an incremental run has left others unread."""

    @property
    def tags(self) -> dict[str, str]:
        """What makes runs comparable."""
        rows = {ROWS_TAG.format(part): signature for part, signature in self.signatures.items()}
        return rows | {METRIC_TAG: self.loaded.metric}


def compare_candidates(run: Run, state: JobState, thorough: bool) -> Comparison:
    job = run.job
    loaded = run.stage("load", _load, job, state, thorough)
    run.log(artifacts.of_data(loaded.table, loaded.test))
    if not job.model:
        run.note(f"No --model is given, so the model is {loaded.candidates[0].model}.")
    dataset = run.stage("split", _split, job, loaded)
    run.note(*dataset.notes, *level_notes(loaded.schema, dataset))
    run.log(artifacts.of_split(job, loaded.candidates, dataset))
    recipes = {candidate: recipe_of(job, candidate, dataset.rows.design) for candidate in loaded.candidates}
    if job.robust or job.cluster:
        _check_errors_apply("--cluster" if job.cluster else "--robust", recipes.values(), dataset.rows.design)
    search = Search(dataset.rows, recipes)
    run.stage("resample", search.resample)
    run.stage("fit", search.fit)
    scored, signatures, new_files = dataset.rows, _row_signatures(job, loaded, dataset), None
    if job.incremental and (why := why_all_files(run, state, next(iter(search.fits.values())))):
        run.note(f"Read every file, since {why}.")
    elif job.incremental:
        dataset, scored, signatures, new_files = only_new_files(run, state, loaded.schema, dataset, signatures)
    if resumed := dict.fromkeys(state.cache.resumed):
        run.note(f"Resumed a run that did not end, with its {', '.join(resumed)}.")
    ranked = run.stage("evaluate", search.rank, scored, loaded.metric)
    return Comparison(loaded, dataset, ranked, search.failures, signatures, scored, new_files)


def _check_errors_apply(option: str, recipes: Iterable[Recipe], design: DesignInfo) -> None:
    """Before the fit, which may take hours."""
    obstacles = [why_no_inference(recipe, design) for recipe in recipes]
    if all(obstacles):
        raise InputError(f"{option} needs standard errors, and there are none, since {obstacles[0]}. Leave it out.")


def _load(job: Job, state: JobState, thorough: bool) -> Loaded:
    if job.metric and job.metric not in HIGHER_IS_BETTER:
        raise InputError(f"--metric {job.metric} is unknown. Use one of: {', '.join(HIGHER_IS_BETTER)}.")
    check_conditions(job.require or ())
    if any(map(is_database, job.test or ())) != bool(job.test_table or job.test_query):
        raise InputError("To test on a database, give its URL as --test, and also --test-table or --test-query.")
    roles, options = roles_of(job), read_options(job)
    opening = partial(open_table, options=options, target=roles.target, features=roles.named_features)
    table = opening(list(job.data), target_file=job.target_file, selection=selection_of(job))
    test = opening(list(job.test), selection=selection_of(job, is_test=True)) if job.test else None
    inputs = [Path(f.path) for t in filter(None, (table, test)) for f in (*t.files, *t.unread) if f.is_local]
    for option, location in (("--save", job.save), ("--report", job.report)):
        if location:
            check_destination(option, location, inputs)
    for opened in filter(None, (table, test)):
        require_visible(opened)
        # The champion may use other columns, and must meet the same snapshot.
        opened.expect(opened.columns if job.promote else columns_in_use(table, roles))
    # A NaN that only the fit came upon would change the profile of every file.
    found = infer_schema(state.open(table, test), roles, thorough or job.incremental, state.cache)
    candidates = candidates_of(job, found.targets)
    _check_metric(job.metric, candidates[0])
    return Loaded(table, test, found, candidates, metric_of(job, candidates), state)


def _check_metric(metric: str | None, candidate: Candidate) -> None:
    """Or the first model would become a champion that no other could be compared with."""
    if metric in (None, "deviance") or candidate.spec.target == "optional":
        return
    if metric == "gini" and not candidate.on_classes and candidate.family in (None, "gaussian"):
        raise InputError("--metric gini needs a --family whose target is never negative. Use rmse, mae or r2.")
    if (metric in ("rmse", "mae", "r2", "gini")) == candidate.on_classes:
        usual = "balanced_accuracy, f1, roc_auc or log_loss" if candidate.on_classes else "rmse, mae, r2 or deviance"
        raise InputError(f"--metric {metric} does not apply to these models. Use one such as {usual}.")


def _split(job: Job, loaded: Loaded) -> Dataset:
    candidates = loaded.candidates
    dataset = prepare(loaded.schema, split_of(job, candidates), candidates[0].on_classes, loaded.test)
    return replace(dataset, rows=dataset.rows.cached()) if len(candidates) > 1 else dataset


def _row_signatures(job: Job, loaded: Loaded, dataset: Dataset) -> dict[str, str]:
    """A digest of all that decides which rows are in train, cv and test."""
    encoder, parts = dataset.encoder, dataset.rows.split
    dropping = (encoder.inputs, encoder.weight, *(job.cluster or ())) if job.missing == "drop" else ()
    reading = (encoder.targets, read_options(job), dropping)
    assignment = (loaded.table.fingerprint, parts.test_size, parts.seed, parts.unsplit, job.group, job.time)
    return {
        "train": digest([reading, assignment]),
        "cv": digest([reading, assignment, parts.validations]),
        "test": digest([reading, loaded.test.fingerprint if loaded.test else assignment]),
    }
