"""The winning fit becomes a model: first on disk, then in MLflow and its registry."""

from dataclasses import replace

from prefect import get_run_logger

from linfold.core.prediction.model import Model
from linfold.core.training import Fit
from linfold.datasets.prepare import Dataset
from linfold.errors import LinfoldError, UnpublishedError
from linfold.flows import evidence, report
from linfold.flows.contest import Contest
from linfold.flows.delivery import ChildRun, Delivery, final_state, verdict_entry, waiting_runs
from linfold.flows.home import home
from linfold.flows.incremental import noting_rereads
from linfold.flows.promotion import Challenger
from linfold.flows.refitting import refit_on_all_rows
from linfold.flows.requirements import unmet
from linfold.flows.results import Published, Standing, Training
from linfold.flows.run import Run
from linfold.flows.seen import SEEN_FILE, Seen
from linfold.flows.tracking.records import Entry
from linfold.wording import counted


def publish(run: Run, contest: Contest, children: list[ChildRun]) -> Training:
    """All that may fail for reasons of its own comes first, so that a failed run replaces nothing."""
    job, dataset, winner = run.job, contest.dataset, contest.trials[0]
    run.note(*winner.notes)
    run.defer(Entry(tags=contest.tags | {"linfold.model": winner.candidate.name}) + evidence.of_trial(winner))
    with noting_rereads(run, contest.loaded, contest.new_files):
        final, fit = (
            refit_on_all_rows(contest.loaded, winner) if job.refit else (dataset, winner.with_original_columns())
        )
        run.note(*fit.notes)
        if fit.failure:
            raise fit.failure
        inference = evidence.inference_of(fit, job.robust)
        seen = Seen.of(final) if job.register else None
        challenger = _challenger(run, contest, None if job.refit else seen) if job.promote else None
    if job.robust and inference is None:
        run.note(f"--robust does not apply to the winner, {winner.candidate.name}.")
    if waiting := waiting_runs():
        run.note(f"{counted(len(waiting), 'earlier run')} could not be published. Run `linfold publish`.")
    run.defer(evidence.of_terms(fit.predictor, inference) + Entry(files={SEEN_FILE: seen.to_bytes()} if seen else {}))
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
        alpha=fit.alpha if winner.fit.path else None,
        intercept=intercept,
        coefficients=coefficients,
        candidates=[child.standing() for child in children] or None,
        registration=None,
        seconds=run.seconds,
        notes=run.notes,
    )
    page = report.of_training(job, result, dataset, winner, fit.predictor, inference)
    model = model_of(final, fit, None if job.refit else _held_out(run, contest))
    entry = run.unlogged + run.closing_entry() + page.entry()
    sent, standings = _deliver(run, Delivery(run.id, run.flow_run_id, job, model, entry, challenger, children), contest)
    result = replace(result, model_uri=sent.model_uri, registration=sent.registration, candidates=standings or None)
    report.attach(run, report.with_outcome(page, replace(result, passes=run.meter.passes)))
    return result


def _held_out(run: Run, contest: Contest) -> str | None:
    return None if run.job.test else contest.signatures["test"]  # a test file may repeat training rows


def _challenger(run: Run, contest: Contest, seen: Seen | None) -> Challenger:
    job, dataset, winner = run.job, contest.dataset, contest.trials[0]
    model = model_of(dataset, winner.with_original_columns(), _held_out(run, contest))
    reasons = tuple(unmet(job.require or (), winner.metrics | evidence.row_counts(dataset)))
    files = None if job.test else contest.new_files
    return Challenger(model, seen or Seen.of(dataset), contest.loaded.metric, reasons, files)


def _deliver(run: Run, delivery: Delivery, contest: Contest) -> tuple[Published, list[Standing]]:
    try:
        kept = run.until_ended.enter_context(delivery.kept())
        remedy = f" The model is kept at {kept}. Finish the run with `linfold publish {run.id}`."
        run.unlogged = Entry()
    except (OSError, LinfoldError):  # --save and MLflow may have room
        run.note(f"Cannot keep the model in {home()}. Check that its disk has room.")
        remedy = ""
    if run.job.save:
        try:
            delivery.model.save(run.job.save)
        except LinfoldError as error:
            raise LinfoldError(f"{error}{remedy}") from None
    try:
        sent, standings = delivery.send(contest.scored)
    except LinfoldError as error:
        if not remedy:
            raise
        raise UnpublishedError(f"{str(error).rstrip('.')}.{remedy}", run.id) from None
    run.is_delivered, run.final_state = True, final_state(sent.registration)
    if registration := sent.registration:
        run.version = registration.name, registration.version
        run.defer(verdict_entry(registration.promotion))
        if registration.promotion and registration.promotion.held:
            get_run_logger().warning("%s", registration.promotion.reason)
    return sent, standings


def model_of(dataset: Dataset, fit: Fit, held_out: str | None) -> Model:
    """`held_out` is the signature of the rows that a split kept from the fit."""
    about = {"model": fit.recipe.model, "family": [fit.recipe.family, fit.recipe.power], "held_out": held_out}
    return Model(dataset.encoder.changed(**dict.fromkeys(fit.recipe.ignored)), fit.predictor, about)
