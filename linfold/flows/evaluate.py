"""The evaluation flow: how far new rows have drifted and, where they have labels, a model's scores on them."""

from collections import Counter
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from linfold.core.block import Block
from linfold.core.data.checks import check_roles
from linfold.core.data.problems import Problems
from linfold.core.design.terms import Levels, Number, SparseColumns
from linfold.core.design.terms.term import DenseTerm
from linfold.core.engine.keyed import Keyed
from linfold.core.prediction.model import Model
from linfold.core.selection.metrics import Scores, metrics_of
from linfold.core.selection.scoring import Overview, score, tested
from linfold.core.selection.stability import Bins, Monitor
from linfold.core.storage.cache import digest
from linfold.core.summaries.columns import ColumnStats
from linfold.core.summaries.pools import Pools
from linfold.core.types import Floats
from linfold.datasets.io.table import Table
from linfold.datasets.prepare import Dataset, labelled_rows, unlabelled_rows
from linfold.datasets.schema.parser import CellError, Parser
from linfold.datasets.schema.profiling import NoTargetError
from linfold.datasets.segments import Key, score_segments, segment_sizes
from linfold.errors import InputError
from linfold.flows.predict import open_model, table_for
from linfold.flows.report import artifacts, runs
from linfold.flows.results import Drift, EvaluationResult, GroupResult, group_table
from linfold.flows.runtime.run import Run
from linfold.flows.tracking.records import METRIC_TAG, ROWS_TAG, Entry
from linfold.wording import listed

NO_DISTRIBUTIONS = (
    "This model carries no training distributions, so there is no population stability index. Release 0.1.0 stores "
    "none, nor does an incremental run without new files. Train it again, or give an estimator's `save` its "
    "`training_rows`."
)


@dataclass(frozen=True, eq=False)
class _Loaded:
    model: Model
    table: Table
    labelled: Dataset | None
    watched: Dataset
    """The rows whose drift is measured, which include those that await their labels."""
    sizes: Counter[Key]
    """Of the groups."""

    def parser(self, dataset: Dataset) -> Parser:
        encoder = dataset.encoder if self.has_weights(dataset) else dataset.encoder.changed(weight=None)
        return Parser.for_new_rows(encoder, self.table.options)

    def has_weights(self, dataset: Dataset) -> bool:
        return dataset.encoder.weight in self.table.types


@dataclass(frozen=True, eq=False)
class _Evaluated:
    scores: dict[str, Scores]
    overview: Overview | None
    drifts: list[Drift]
    score_psi: float | None
    groups: list[GroupResult] | None


def evaluate(location: str, run: Run) -> EvaluationResult:
    loaded = run.stage("load", _load, run, location)
    found, dataset = run.stage("evaluate", _evaluate, run, loaded), loaded.labelled or loaded.watched
    result = EvaluationResult(
        run_id=run.id,
        flow_run_id=run.flow_run_id,
        rows=dict(dataset.counts),
        passes=run.meter.passes,
        metrics=metrics_of(found.scores),
        drift=found.drifts,
        score_psi=found.score_psi,
        groups=found.groups,
        seconds=run.seconds,
        notes=run.notes,
    )
    run.log(_of_drift(result))
    runs.attach(run, runs.of_evaluation(run.job, result, loaded.model, dataset, found.scores, found.overview))
    return result


def _load(run: Run, location: str) -> _Loaded:
    model = open_model(location)
    table, encoder = table_for(model, run.job), model.encoder
    table.expect([*Parser.for_new_rows(encoder, table.options).columns, *(run.job.by or ())])
    run.log(artifacts.of_data(table))
    sizes = segment_sizes(table, run.job.by) if run.job.by else Counter()
    targets, labelled = encoder.raw(target.name for target in encoder.targets), None
    try:
        if not targets or any(name in table.types for name in targets):
            labelled = labelled_rows(table, model)
    except NoTargetError:
        pass
    if labelled is None:
        run.note(f"The data has no values of {listed(targets)}, so only drift is measured.")
        watched = unlabelled_rows(table, model)
    else:
        watched = _with_unlabelled(run, table, model, labelled) if labelled.unlabelled else labelled
        tags = {
            ROWS_TAG.format("test"): digest([table.fingerprint, encoder.design.targets, labelled.counts]),
            METRIC_TAG: "balanced_accuracy" if encoder.design.classes else "deviance",
        }
        run.log(Entry(tags=tags))
    run.note(*(labelled or watched).notes)
    run.log(Entry(metrics=artifacts.row_counts(labelled or watched)))
    return _Loaded(model, table, labelled, watched, sizes)


def _with_unlabelled(run: Run, table: Table, model: Model, labelled: Dataset) -> Dataset:
    try:
        watched = unlabelled_rows(table, model)
    except CellError as error:
        run.note(f"Drift leaves out the rows without a target, in some of which {error.column!r} cannot be used.")
        return labelled
    run.note("Drift includes the rows without a target.")
    return watched


def _evaluate(run: Run, loaded: _Loaded) -> _Evaluated:
    model, labelled, watched = loaded.model, loaded.labelled, loaded.watched
    monitor, scores, overview = Monitor(model), dict[str, Scores](), None
    if not monitor.bins:
        run.note(NO_DISTRIBUTIONS)
    if labelled is not None:
        [scores], overview = score(labelled.rows, [model.predictor], also=monitor if watched is labelled else None)
        tested(scores)
        run.log(Entry(metrics=metrics_of(scores), files=artifacts.confusions(scores, labelled.rows.design)))
    if overview is not None and watched is labelled:
        columns, counts = overview.columns, overview.also
    else:
        columns, counts = _drift_pass(watched, monitor)
    assert columns is not None
    indices = monitor.indices(counts, loaded.has_weights(watched))
    groups = _groups(run.job.by, loaded, monitor) if run.job.by else None
    return _Evaluated(scores, overview, drift(model, columns, indices), _largest(indices, of_scores=True), groups)


def _drift_pass(dataset: Dataset, monitor: Monitor) -> tuple[ColumnStats, Floats]:
    pools = Pools(Problems.single(np.ones(dataset.rows.counts.shape)), dataset.rows.design, diagonal=True)
    found = dataset.rows.fold(partial(_summarize, pools, monitor), "drift")
    if (totals := pools.totals(found["moments"], 0)) is None:
        raise InputError("No row has a weight above zero, so there is nothing to measure: check the weights.")
    return totals.columns, found["bins"]


def _summarize(pools: Pools, monitor: Monitor, block: Block) -> Keyed[str, Any]:
    check_roles(block, pools.design)
    return Keyed(moments=pools.summarize(block), bins=monitor(block))


def _groups(by: tuple[str, ...], loaded: _Loaded, monitor: Monitor) -> list[GroupResult]:
    watched = loaded.parser(loaded.watched)
    scored = None
    if loaded.labelled is not None:
        scored = watched if loaded.labelled is loaded.watched else loaded.parser(loaded.labelled)
    groups = []
    for key, segment in score_segments(loaded.table, by, loaded.sizes, loaded.model, watched, scored).items():
        indices = monitor.indices(segment.bin_counts, loaded.has_weights(loaded.watched))
        # Within its own groups a column has always changed, which says nothing.
        others = {bins: psi for bins, psi in indices.items() if bins.name not in by}
        metrics = metrics_of({"test": segment.scores} if segment.scores else {})
        psi = _largest(indices, of_scores=True), _largest(others, of_scores=False)
        groups.append(GroupResult(dict(zip(by, key, strict=True)), segment.rows, metrics, *psi))
    return groups


def _largest(indices: dict[Bins, float], of_scores: bool) -> float | None:
    return max((psi for bins, psi in indices.items() if (bins.term is None) == of_scores), default=None)


def drift(model: Model, columns: ColumnStats, indices: dict[Bins, float]) -> list[Drift]:
    """For numbers the standardised change of the mean; for levels the total variation distance."""
    design, variance = model.predictor.design, columns.variance
    change = columns.mean - model.predictor.feature_mean
    deviation = np.sqrt(model.predictor.feature_variance)
    scale = np.where(deviation > 0, deviation, 1)  # a constant's change stays in its own units
    watched, drifts = {bins.term: (bins.name, psi) for bins, psi in indices.items()}, []
    for at, (term, slots) in enumerate(zip(design.terms, design.slots, strict=True)):
        name, psi = watched.get(at, (term.name, None))
        if isinstance(term, DenseTerm | SparseColumns):
            for slot, slot_name in enumerate(term.slot_names, slots.start):
                spread = float(np.sqrt(variance[slot]) / scale[slot]) if deviation[slot] else None
                own = psi if isinstance(term, Number) else None
                drifts.append(Drift(slot_name, float(change[slot] / scale[slot]), spread, own))
        if isinstance(term, Levels):
            drifts.append(Drift(name, float(np.abs(change[slots]).sum() / 2), None, psi))
        elif psi is not None and not isinstance(term, Number):
            drifts.append(Drift(name, None, None, psi))
    return sorted(drifts, key=lambda one: -abs(one.shift or 0))


def _of_drift(result: EvaluationResult) -> Entry:
    drifts = result.drift
    metrics = {"largest_drift": max((abs(one.shift or 0) for one in drifts), default=0)}
    rows = [(one.feature, one.shift, one.spread, one.psi) for one in drifts]
    if result.score_psi is not None:
        metrics |= {"score_psi": result.score_psi, "largest_psi": max((one.psi or 0 for one in drifts), default=0)}
        rows.append(("(score)", None, None, result.score_psi))
    files = {"drift.csv": artifacts.as_csv(("feature", "shift", "spread", "psi"), rows)}
    if result.groups:
        files["groups.csv"] = artifacts.as_csv(*group_table(result))
    return Entry(metrics=metrics, files=files)
