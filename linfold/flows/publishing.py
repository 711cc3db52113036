"""A fit as a model in MLflow and its registry."""

from dataclasses import replace

from linfold.core.model.model import Model
from linfold.core.training import Fit, refit
from linfold.datasets.prepare import Dataset
from linfold.errors import LinfoldError, UnpublishedError
from linfold.flows import evidence, report
from linfold.flows.contest import Contest
from linfold.flows.delivery import Delivery
from linfold.flows.promotion import Challenger
from linfold.flows.results import Standing, Training
from linfold.flows.run import Run
from linfold.flows.seen import SEEN_FILE, Seen
from linfold.flows.tracking.records import Entry


def publish(run: Run, contest: Contest, standings: list[Standing] | None) -> Training:
    job, dataset, winner = run.job, contest.dataset, contest.trials[0]
    run.note(*winner.notes)
    run.log(Entry(tags=contest.tags | {"linfold.model": winner.candidate.name}))
    run.log(evidence.of_trial(winner))
    fit = winner.described(refit(dataset.rows, winner.fit) if job.refit else winner.fit)
    if fit.failure:
        raise fit.failure
    held_out = None if job.test else contest.signatures["test"]  # a test file may repeat training rows
    model = model_of(dataset, fit, None if job.refit else held_out)
    if job.save:
        model.save(job.save)  # first, so that no fault of a server can lose it
    inference = evidence.inference_of(fit, job.robust)
    run.log(evidence.of_terms(fit.predictor, inference))
    challenger = None
    if job.register:
        seen = Seen.in_rows(dataset.rows, with_test=job.refit)
        run.log(Entry(files={SEEN_FILE: seen.to_bytes()}))
        if job.promote:
            seen = Seen.in_rows(dataset.rows, with_test=False) if job.refit else seen
            challenger = Challenger(model_of(dataset, winner.fit, held_out), seen, contest.loaded.metric)
    intercept, coefficients = fit.predictor.named_coefficients() or (None, None)
    result = Training(
        run_id=run.id,
        flow_run_id=run.flow_run_id,
        model=winner.candidate.name,
        model_uri="",
        rows=dict(dataset.counts),
        passes=run.meter.passes,
        metrics=winner.metrics,
        metric=contest.loaded.metric,
        alpha=fit.alpha if fit.path else None,
        intercept=intercept,
        coefficients=coefficients,
        candidates=standings,
        registration=None,
        seconds=run.seconds,
        notes=run.notes,
    )
    delivery, fault = Delivery(run.id, job, model, challenger), None
    try:
        run.flush()
        sent = delivery.send(dataset)
        result = replace(result, model_uri=sent.model_uri, registration=sent.registration, passes=run.meter.passes)
    except LinfoldError as error:
        run.is_cut_off, fault = True, error
    report.attach(run, report.of_training(job, result, dataset, winner, fit.predictor, inference))
    if fault:
        kept = delivery.keep(run.unlogged + run.closing_entry())
        remedy = f"The model is kept at {kept}. Finish the run with `linfold publish {run.id}`."
        raise UnpublishedError(f"{str(fault).rstrip('.')}. {remedy}", run.id)
    return result


def model_of(dataset: Dataset, fit: Fit, held_out: str | None) -> Model:
    """`held_out` is the signature of the rows that a split kept from the fit."""
    about = {"model": fit.recipe.model, "family": [fit.recipe.family, fit.recipe.power], "held_out": held_out}
    return Model(dataset.encoder, fit.predictor, about)
