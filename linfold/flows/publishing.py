"""A fit as a model in MLflow and its registry."""

import tempfile
from dataclasses import asdict
from pathlib import Path

from linfold.core.model.model import Model
from linfold.core.training import Fit
from linfold.datasets.prepare import Dataset
from linfold.flows.promotion import judge
from linfold.flows.results import Promotion, Registration
from linfold.flows.run import Run
from linfold.flows.seen import SEEN_FILE, Seen
from linfold.flows.tracking.records import Entry, as_params


def model_of(dataset: Dataset, fit: Fit, held_out: str | None) -> Model:
    """`held_out` is the signature of the rows that a split kept from the fit."""
    about = {
        "model": fit.recipe.model,
        "family": [fit.recipe.family, fit.recipe.power],
        "held_out": held_out,
    }
    return Model(dataset.encoder, fit.predictor, about)


def log_model(run: Run, run_id: str, model: Model) -> str:
    with tempfile.TemporaryDirectory() as folder:
        model.save(path := Path(folder, "model"))
        return run.store.log_model(run_id, path.read_bytes(), () if model.encoder.sparse else model.encoder.inputs)


def register(run: Run, dataset: Dataset, challenger: Model, metric: str, model_uri: str) -> Registration:
    """`challenger` is the published model as it was before any refit on the test rows."""
    job, store, name = run.job, run.store, str(run.job.register)
    seen = Seen.in_rows(dataset.rows, with_test=job.refit)
    run.log(Entry(files={SEEN_FILE: seen.to_bytes()}))
    version = store.register(name, model_uri, run.id)
    if not job.promote:
        return Registration(name, version)
    if job.refit:
        seen = Seen.in_rows(dataset.rows, with_test=False)
    while True:  # another run may move the alias while we judge
        champion = store.champion(name)
        promotion = (
            Promotion(True, "Promoted: there was no champion.")
            if champion is None
            else judge(run, dataset, challenger, seen, metric, champion)
        )
        if not promotion.promoted or store.crown(name, version, champion):
            break
    record = as_params({f"promotion.{key}": value for key, value in asdict(promotion).items()})
    store.tag_version(name, version, record)
    scores = {"promotion_score": promotion.score, "promotion_champion_score": promotion.champion_score}
    run.log(Entry(tags=record, metrics={key: value for key, value in scores.items() if value is not None}))
    return Registration(name, version, promotion)
