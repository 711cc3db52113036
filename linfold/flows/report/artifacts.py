"""The tags, metrics and artifacts that a run records about its job, data and fit."""

import csv
import io
import json
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import tomli_w

from linfold import __version__
from linfold.core.design.design_info import DesignInfo
from linfold.core.inference import Inference
from linfold.core.prediction.intervals import WIDEST_STORED
from linfold.core.prediction.model import Model
from linfold.core.prediction.rules import Anomaly
from linfold.core.search import ScoredFit
from linfold.core.selection.metrics import ClassScores, Scores
from linfold.core.types import Array
from linfold.datasets.io.table import Table
from linfold.datasets.predictions import prediction_schema
from linfold.datasets.prepare import Dataset
from linfold.flows.planning.candidates import Candidate
from linfold.flows.planning.recipes import split_of
from linfold.flows.report.model_cards import ratios
from linfold.flows.results import CandidateResult
from linfold.flows.tracking.records import Entry, as_params
from linfold.job import Job

MOST_LISTED_COEFFICIENTS = 200_000
_TYPES = {pa.bool_(): "boolean", pa.int64(): "long", pa.float64(): "double"}


def of_job(job: Job, **resolved: Any) -> Entry:
    """Training from the stored file leaves the registry and any saved copy of this run's model alone."""
    options = job.options() | resolved
    kept = {
        name: value
        for name, value in options.items()
        if name not in ("register", "promote", "require", "save", "report")
    }
    if not job.compares:
        kept.pop("metric", None)  # it judged the promotion only
    return Entry(files={"job.toml": f"# linfold {__version__}\n{tomli_w.dumps(kept)}"})


def of_data(table: Table, test: Table | None = None) -> Entry:
    tables = {"data": table} | ({"test": test} if test else {})
    files = [(role, f.location, f.size, f.stamp) for role, source in tables.items() for f in source.files]
    selected = {
        "linfold.where": table.filtered and table.filtered.condition,
        "linfold.delta_version": table.delta_version,
    }
    return Entry(
        tags={f"linfold.{role}_fingerprint": source.fingerprint for role, source in tables.items()}
        | as_params({name: value for name, value in selected.items() if value is not None}),
        files={"files.csv": as_csv(("role", "location", "bytes", "stamp"), files)},
    )


def of_split(job: Job, candidates: Sequence[Candidate], dataset: Dataset) -> Entry:
    """The job once more, now with what was left to defaults and to the data."""
    split = dataset.rows.split
    resolved = {
        "model": list(dict.fromkeys(candidate.model for candidate in candidates)),
        "family": next((candidate.family for candidate in candidates if candidate.family), None),
        "cv": split.cv or None,
        "test_size": None if job.test else split.test_size,
    }
    resolved = {name: value for name, value in resolved.items() if value is not None and getattr(job, name) is None}
    # Samplers draw fold by fold, so a candidate that is trained alone needs the folds of its comparison.
    lacks_folds = job.resample and split.folds != split_of(job, candidates).folds
    folds = {"cv": split.folds - split.by_time} if lacks_folds else {}
    return Entry(as_params(resolved), metrics=row_counts(dataset), files=of_job(job, **resolved | folds).files)


def row_counts(dataset: Dataset) -> dict[str, float]:
    return {f"rows_{kind}": count for kind, count in dataset.counts.items()}


def of_fit(scored: ScoredFit[Candidate]) -> Entry:
    fit, design, rebalanced = scored.fit, scored.fit.predictor.design, scored.fit.plan.rebalanced
    metrics = dict(scored.metrics)
    series: dict[str, Sequence[float]] = {"loss": fit.losses}
    files = confusions(scored.scores, design)
    if isinstance(fit.threshold, float):
        metrics["threshold"] = fit.threshold
    if scored.overdispersion is not None:
        metrics["fit_overdispersion"] = scored.overdispersion
    if scored.notes:
        files["notes.txt"] = "\n".join([*scored.notes, ""])
    if design.classes:
        counts = zip(design.classes, rebalanced.before, rebalanced.after, strict=True)
        files["classes.csv"] = as_csv(("class", "training_rows", "after_resampling"), counts)
    if (path := fit.path) is not None:
        curves: dict[str, Array]
        curves = {"alpha": path.alphas, "train_loss": path.train_loss, "validation_loss": path.validation_loss}
        metrics["chosen_alpha"] = fit.alpha
        series |= {f"path_{name}": values.tolist() for name, values in curves.items()}
        curves["nonzero_terms"] = path.coef[:, fit.predictor.has_coefficient].any(axis=2).sum(axis=1)
        files["penalty_path.csv"] = as_csv(curves, zip(*curves.values(), strict=True))
    if (code := fit.predictor.code) is not None:
        columns = range(code.shape[1])
        files["code.csv"] = _by_class(design, ("class", *columns), code)
        accuracies = {
            f"{part}_accuracy": scores.column_accuracy
            for part, scores in scored.scores.items()
            if isinstance(scores, ClassScores) and scores.column_accuracy is not None
        }
        files["code_columns.csv"] = as_csv(("column", *accuracies), zip(columns, *accuracies.values(), strict=True))
    return Entry(metrics=metrics, series=series, files=files)


def confusions(scores: Mapping[str, Scores], design: DesignInfo) -> dict[str, str]:
    return {
        f"confusion_{part}.csv": _by_class(design, ("true / predicted", *design.classes), scored.confusion)
        for part, scored in scores.items()
        if isinstance(scored, ClassScores) and scored.confusion is not None
    }


def _by_class(design: DesignInfo, header: Sequence[Any], matrix: Array) -> str:
    return as_csv(header, ((label, *row) for label, row in zip(design.classes, matrix.tolist(), strict=True)))


def of_terms(model: Model, inference: Inference | None) -> Entry:
    """The coefficients: with their errors and tests, or else a column for each class, target or code column."""
    predictor = model.predictor
    if (table := model.stored_table()) is not None:
        tables = {"coefficients.csv": table} | ({"term_tests.csv": inference.term_tests} if inference else {})
        if inference and len(table) <= 1 + WIDEST_STORED:
            tables["covariance.csv"] = inference.covariance_matrix()
        return Entry(
            metrics={f"fit_{name}": value for name, value in table.attrs.items()},
            files={name: as_csv(("term", *t.columns), t.itertuples(name=None)) for name, t in tables.items() if len(t)},
        )
    slots, width = np.flatnonzero(predictor.is_listed), len(predictor.intercept)
    if isinstance(predictor.rule, Anomaly) or (width > 1 and len(slots) * width > MOST_LISTED_COEFFICIENTS):
        return Entry()
    table = predictor.table()
    if ratio := ratios(predictor):
        blanks = np.full(len(predictor.smooth_terms), np.nan)
        table.insert(1, ratio[0].replace(" ", "_"), np.r_[ratio[1][np.r_[0, 1 + slots]], blanks])
    return Entry(files={"coefficients.csv": as_csv(("term", *table.columns), table.itertuples(name=None))})


def of_candidates(candidates: Sequence[CandidateResult]) -> Entry:
    keys = list(dict.fromkeys(key for one in candidates for key in one.metrics))
    rows = ((one.name, one.run_id, *map(one.metrics.get, keys), one.error) for one in candidates)
    return Entry(files={"leaderboard.csv": as_csv(("candidate", "run_id", *keys, "error"), rows)})


def as_csv(header: Iterable[Any], rows: Iterable[Iterable[Any]]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(_as_cell, row) for row in (header, *rows))
    return text.getvalue()


def _as_cell(value: Any) -> Any:
    """An apostrophe keeps a spreadsheet from running a name such as =1+1 as a formula.

    It is stricter than the rule for predictions, where a label such as -1 must be read back as it was.
    """
    if isinstance(value, float) and math.isnan(value):
        return None
    return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")) else value


def signature_of(model: Model) -> dict[str, str] | None:
    """For `ModelSignature.from_dict`. A model of sparse rows has no columns to name."""
    encoder = model.encoder
    if encoder.sparse:
        return None
    spelled = {c.name for c in (*encoder.numbers, *encoder.operands) if c.order or c.is_time}
    spelled |= {c.name for c in (*encoder.categorical, *encoder.text_operands)}
    inputs = {name: "string" if name in spelled or name in encoder.units else "double" for name in encoder.inputs}
    outputs = {field.name: _TYPES.get(field.type, "string") for field in prediction_schema(model)}
    return {"inputs": _described(inputs), "outputs": _described(outputs)}


def _described(types: dict[str, str]) -> str:
    return json.dumps([{"name": name, "type": kind, "required": True} for name, kind in types.items()])
