"""A fit as a model in MLflow and its registry."""

import tempfile
from dataclasses import asdict
from pathlib import Path

from linfold.core.model.model import Model
from linfold.core.training import Fit, refit
from linfold.datasets.prepare import Dataset
from linfold.flows import evidence
from linfold.flows.contest import Contest
from linfold.flows.promotion import judge
from linfold.flows.results import Promotion, Registration, Standing, Training
from linfold.flows.run import Run
from linfold.flows.seen import SEEN_FILE, Seen
from linfold.flows.tracking.records import Entry, as_params


def publish(run: Run, contest: Contest, standings: list[Standing] | None) -> Training:
    job, dataset, winner = run.job, contest.dataset, contest.trials[0]
    run.note(*winner.notes)
    run.log(Entry(tags=contest.tags | {"linfold.model": winner.candidate.name}))
    run.log(evidence.of_trial(winner))
    fit = refit(dataset.rows, winner.fit) if job.refit else winner.fit
    if fit.failure:
        raise fit.failure
    held_out = None if job.test else contest.signatures["test"]  # a test file may repeat training rows
    model = model_of(dataset, fit, None if job.refit else held_out)
    if job.save:
        model.save(job.save)  # first, so that no fault of a server can lose it
    model_uri = log_model(run, run.id, model)
    run.log(evidence.of_coefficients(fit, job.robust))
    challenger = model_of(dataset, winner.fit, held_out)
    intercept, coefficients = fit.predictor.named_coefficients() or (None, None)
    return Training(
        run_id=run.id,
        flow_run_id=run.flow_run_id,
        model=winner.candidate.name,
        model_uri=model_uri,
        rows=dict(dataset.counts),
        passes=run.meter.passes,
        metrics=winner.metrics,
        metric=contest.loaded.metric,
        alpha=fit.alpha if fit.path else None,
        intercept=intercept,
        coefficients=coefficients,
        candidates=standings,
        registration=register(run, dataset, challenger, contest.loaded.metric, model_uri) if job.register else None,
        seconds=run.seconds,
        notes=run.notes,
    )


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
