"""What a saved model or a tracked run holds, and its report. No data is read."""

import re
from pathlib import Path

from linfold.core.prediction.model import Model
from linfold.core.selection.metrics import HIGHER_IS_BETTER, PARTS
from linfold.errors import InputError, LinfoldError
from linfold.flows.predict import open_model
from linfold.flows.report import runs
from linfold.flows.report.description import describe
from linfold.flows.report.page import FILE, check_destination, write_page
from linfold.flows.results import Shown
from linfold.flows.tracking.recorder import open_store
from linfold.flows.tracking.records import ERROR_TAG, PastRun

SHOWN_TERMS = 100
_RUN_ID = re.compile(r"[0-9a-f]{6,32}")


def show(source: str, report: str | None = None) -> Shown:
    """`source` is a model's file or URI, or a run's id or the start of one. Its report is written to `report`."""
    if report:
        check_destination("--report", report, [Path(source)])
    model, run = _open(source)
    run_id = run.run_id if run else model.about.get("run_id") if model else None
    scores = run.metrics if run else model.about.get("metrics", {}) if model else {}
    names = ("deviance", "gini") * ("train_gini" in scores or "test_gini" in scores) + (*HIGHER_IS_BETTER,)
    metrics = {key: scores[key] for part in PARTS for name in names if (key := f"{part}_{name}") in scores}
    notes = [f"The run failed: {run.tags[ERROR_TAG]}"] if run and ERROR_TAG in run.tags else []
    if report:
        try:
            page = _stored_report(run_id)
        except LinfoldError as error:
            if model is None:
                raise
            notes.append(f"{error} The report is of the model alone, without what its rows showed.")
            page = runs.of_model(model, metrics).html()
        write_page(report, page)
    return Shown(
        **vars(describe(model.predictor, model.stored_table(), SHOWN_TERMS)) if model else {},
        model=runs.name_of(model) if model else None,
        targets=list(model.predictor.design.targets) if model else [],
        metrics=metrics,
        run_id=run_id,
        model_uri=run.model_uri if run else None,
        report=report or (open_store().artifact_location(run.run_id, FILE) if run and not notes else None),
        notes=notes,
    )


def _open(source: str) -> tuple[Model | None, PastRun | None]:
    """A file carries its own scores, and so needs no MLflow."""
    if _RUN_ID.fullmatch(source) and not Path(source).exists():
        run = open_store().find_run(source)
        return open_model(run.model_uri) if run.model_uri else None, run
    return open_model(source), open_store().run_of_model(source) if ":/" in source else None


def _stored_report(run_id: str | None) -> str:
    if run_id is None:
        raise InputError("The model names no run.")
    return open_store().run_file(run_id, FILE).decode()
