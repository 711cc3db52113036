"""The evaluation flow: a model's scores on new labelled rows, and how far their features have drifted."""

import numpy as np

from linfold.core.prediction.model import Model
from linfold.core.selection.metrics import Scores, metrics_of
from linfold.core.selection.scoring import Overview, score, tested
from linfold.core.storage.cache import digest
from linfold.core.summaries.columns import ColumnStats
from linfold.datasets.prepare import Dataset, labelled_rows
from linfold.flows.predict import open_model, table_for
from linfold.flows.report import artifacts, runs
from linfold.flows.results import Drift, EvaluationResult
from linfold.flows.runtime.run import Run
from linfold.flows.tracking.records import METRIC_TAG, ROWS_TAG, Entry


def evaluate(location: str, run: Run) -> EvaluationResult:
    model, dataset = run.stage("load", _load, run, location)
    scores, overview = run.stage("evaluate", _evaluate, run, model, dataset)
    assert overview.columns is not None
    drifts = drift(model, overview.columns)
    table = artifacts.as_csv(("feature", "shift", "spread"), ((d.feature, d.shift, d.spread) for d in drifts))
    largest = max((abs(one.shift) for one in drifts), default=0)
    run.log(Entry(metrics={"largest_drift": largest}, files={"drift.csv": table}))
    result = EvaluationResult(
        run_id=run.id,
        flow_run_id=run.flow_run_id,
        rows=dict(dataset.counts),
        passes=run.meter.passes,
        metrics=metrics_of(scores),
        drift=drifts,
        seconds=run.seconds,
        notes=run.notes,
    )
    runs.attach(run, runs.of_evaluation(run.job, result, model, dataset, scores, overview))
    return result


def _load(run: Run, location: str) -> tuple[Model, Dataset]:
    model = open_model(location)
    table = table_for(model, run.job)
    run.log(artifacts.of_data(table))
    dataset = labelled_rows(table, model)
    run.note(*dataset.notes)
    tags = {
        ROWS_TAG.format("test"): digest([table.fingerprint, model.encoder.design.targets, dataset.counts]),
        METRIC_TAG: "balanced_accuracy" if model.encoder.design.classes else "deviance",
    }
    run.log(Entry(tags=tags, metrics=artifacts.row_counts(dataset)))
    return model, dataset


def _evaluate(run: Run, model: Model, dataset: Dataset) -> tuple[dict[str, Scores], Overview]:
    [scores], overview = score(dataset.rows, [model.predictor])
    tested(scores)
    run.log(Entry(metrics=metrics_of(scores), files=artifacts.confusions(scores, dataset.rows.design)))
    return scores, overview


def drift(model: Model, columns: ColumnStats) -> list[Drift]:
    """For numbers the standardised change of the mean; for levels the total variation distance."""
    design, mean, variance = model.predictor.design, columns.mean, columns.variance
    change = mean - model.predictor.feature_mean
    deviation = np.sqrt(model.predictor.feature_variance)
    scale = np.where(deviation > 0, deviation, 1)  # a constant's change stays in its own units
    drifts, sparse = [], design.sparse * bool(model.encoder.sparse)
    for slot in (*range(len(design.dense)), *range(design.width - sparse, design.width)):
        spread = float(np.sqrt(variance[slot]) / scale[slot]) if deviation[slot] else None
        drifts.append(Drift(design.slot_names[slot], float(change[slot] / scale[slot]), spread))
    for column, slots in zip(design.categorical, design.level_slots, strict=True):
        drifts.append(Drift(column.name, float(np.abs(change[slots]).sum() / 2), None))
    return sorted(drifts, key=lambda one: -abs(one.shift))
