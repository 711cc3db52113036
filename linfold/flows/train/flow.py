"""The training flow: compare the candidates, then publish the winner, first to disk and then to MLflow."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np
from prefect import get_run_logger
from scipy.special import chdtrc

from linfold.core.block import Block
from linfold.core.data.split import Split
from linfold.core.inference import Inference, coefficient_table, with_inference
from linfold.core.inference.ridge import ridge_variances
from linfold.core.inference.smooth_terms import Posterior
from linfold.core.prediction.model import Model
from linfold.core.search import ScoredFit
from linfold.core.selection.stability import sample_of, with_distributions
from linfold.core.training import Fit, refit
from linfold.datasets.prepare import Dataset, prepare
from linfold.datasets.schema.inference import retrying
from linfold.errors import InputError, LinfoldError, UnpublishedError
from linfold.flows.home import home
from linfold.flows.planning.candidates import Candidate
from linfold.flows.registry.delivery import ChildRun, Delivery, final_state, promotion_entry, waiting_runs
from linfold.flows.registry.promotion import Challenger, unmet
from linfold.flows.registry.row_hashes import ROW_HASHES_FILE, RowHashes
from linfold.flows.report import artifacts, runs
from linfold.flows.report.description import describe
from linfold.flows.report.page import FILE, write_page
from linfold.flows.results import CandidateResult, Published, TrainingResult
from linfold.flows.runtime.run import Run
from linfold.flows.tracking.records import ERROR_TAG, Entry, as_params
from linfold.flows.train.comparison import Comparison, Loaded, compare_candidates
from linfold.flows.train.state import noting_rereads, state_of
from linfold.wording import counted

PRINTED_TERMS = 15
NOTABLE_OVERDISPERSION = 1.25


def train(run: Run) -> TrainingResult:
    if run.job.by:
        raise InputError("--by applies only to `linfold evaluate`. Leave it out of a training job.")
    with state_of(run.job) as state:
        run.log(artifacts.of_job(run.job))
        comparison = retrying(partial(compare_candidates, run, state))
        children = _child_runs(run, comparison) if len(comparison.loaded.candidates) > 1 else []
        result = run.stage("publish", _publish, run, comparison, children)
    return replace(result, passes=run.meter.passes)


def _child_runs(run: Run, comparison: Comparison) -> list[ChildRun]:
    """A Prefect task for each candidate, which fails if it did. MLflow gets their runs with the winner."""
    children: list[ChildRun] = []

    def record(candidate: Candidate, outcome: ScoredFit[Candidate] | LinfoldError) -> None:
        job, dataset = candidate.alone(run.job), comparison.dataset
        entry = Entry(as_params(job.options()), run.tags | comparison.tags)
        entry += artifacts.of_split(job, [candidate], dataset)
        if isinstance(outcome, LinfoldError):
            reason = run.redactor.stored(outcome)
            children.append(ChildRun(candidate.name, entry + Entry(tags={ERROR_TAG: reason}), None))
            run.note(f"Candidate {candidate.name} failed: {reason}")
            raise outcome
        entry += artifacts.of_fit(outcome) + runs.of_candidate(job, dataset, outcome).entry()
        model = _model_of(dataset, outcome.with_original_columns(), None)
        model = with_distributions(model, outcome.overview.training_sample) if outcome.overview else model
        children.append(ChildRun(candidate.name, entry, model))

    for scored in comparison.ranked:
        run.stage(f"candidate {scored.candidate.name}", record, scored.candidate, scored)
    for candidate, error in comparison.failures.items():
        with suppress(type(error)):
            run.stage(f"candidate {candidate.name}", record, candidate, error)
    return children


def _publish(run: Run, comparison: Comparison, children: list[ChildRun]) -> TrainingResult:
    """All that may fail for reasons of its own comes first, so that a failed run replaces nothing."""
    job, dataset, winner = run.job, comparison.dataset, comparison.ranked[0]
    run.note(*winner.fit.plan.rebalanced.notes)  # the fit's own follow, from the one that is published
    run.defer(Entry(tags=comparison.tags | {"linfold.model": winner.candidate.name}) + artifacts.of_fit(winner))
    with noting_rereads(run, comparison.loaded.state, comparison.new_files):
        final, fit = _refit(comparison.loaded, winner) if job.refit else (dataset, winner.with_original_columns())
        run.note(*fit.notes)
        if fit.failure:
            raise fit.failure
        inference = coefficient_table(fit, job.robust) if fit.has_inference else None
        posterior = Posterior.of(fit)
        smooth_table = posterior.table() if posterior else None
        sample = winner.overview.training_sample if winner.overview else None
        sample = _sample_of(final, comparison) if job.refit else sample
        trained_on = RowHashes.of(final) if job.register else None
        challenger = _challenger(run, comparison, None if job.refit else trained_on) if job.promote else None
    if inference is not None:
        run.note(*inference.notes, *() if job.robust or job.cluster else _overdispersion_notes(fit, inference))
    elif job.robust or job.cluster or (winner.candidate.takes_penalty and smooth_table is None):
        run.note(f"There are no standard errors, since {fit.why_no_inference}.")
    if waiting := waiting_runs():
        run.note(f"{counted(len(waiting), 'earlier run')} could not be published. Run `linfold publish`.")
    model = _model_of(final, fit, None if job.refit else _held_out(run, comparison))
    model = with_inference(model, inference or str(fit.why_no_inference))
    model = model if smooth_table is None else model.with_table(smooth_table, smooth_table.attrs)
    model.about.update(run_id=run.id, metrics=winner.metrics)
    run.defer(artifacts.of_terms(model, inference))
    run.defer(Entry(files={ROW_HASHES_FILE: trained_on.to_bytes()} if trained_on else {}))
    result = TrainingResult(
        **vars(describe(fit.predictor, model.stored_table(), PRINTED_TERMS)),
        run_id=run.id,
        flow_run_id=run.flow_run_id,
        model=winner.candidate.name,
        model_uri="",
        rows=dict(dataset.counts),
        passes=run.meter.passes,
        metrics=winner.metrics,
        metric=comparison.loaded.metric,
        alpha=fit.alpha if winner.fit.path else None,
        overdispersion=winner.overdispersion,
        report=job.report or run.store.artifact_location(run.id, FILE),
        candidates=[child.result() for child in children] or None,
        registration=None,
        seconds=run.seconds,
        notes=run.notes,
    )
    variances = posterior.variances if posterior else None if sample is None else ridge_variances(fit, sample)
    page = runs.of_training(job, result, dataset, winner, model, variances)
    model = model if sample is None else with_distributions(model, sample)
    entry = run.unlogged + run.closing_entry() + page.entry()
    delivery = Delivery(run.id, run.flow_run_id, job, model, entry, challenger, children)
    if job.report:  # now, so that it is there even if MLflow is not
        write_page(job.report, page.html())
    sent, candidates = _deliver(run, delivery, comparison)
    result = replace(result, model_uri=sent.model_uri, registration=sent.registration, candidates=candidates or None)
    runs.attach(run, page := runs.with_outcome(page, replace(result, passes=run.meter.passes)))
    if job.report:
        with suppress(LinfoldError):  # the earlier page lacks only the registry's verdict
            write_page(job.report, page.html())
    return result


def _overdispersion_notes(fit: Fit, inference: Inference) -> Iterator[str]:
    """Where it is both large and beyond chance."""
    family, ratio = fit.recipe.family, inference.statistics.get("overdispersion", 0)
    degrees = inference.statistics["residual_degrees_of_freedom"]
    if family != "quasipoisson" and ratio > NOTABLE_OVERDISPERSION and chdtrc(degrees, ratio * degrees) < 1e-3:
        remedy = "--family quasipoisson or --robust" if family == "poisson" else "--robust"
        yield (
            f"The counts are overdispersed: they vary {ratio:.3g} times as much as the {family} family allows, so "
            f"the standard errors may be too small. Give {remedy}."
        )


def _sample_of(refitted: Dataset, comparison: Comparison) -> Block | None:
    """A refit encodes the rows anew. As for its scores, an incremental run reads no older file for this."""
    rows, new = refitted.rows, comparison.new_files
    if new is not None:
        is_new = [source.location in new for source in comparison.loaded.schema.profiled.sources]
        rows = rows.picking(np.pad(is_new, (0, len(rows.partitions) - len(is_new))))
    return sample_of(rows) if rows.counts.any() else None


def _held_out(run: Run, comparison: Comparison) -> str | None:
    return None if run.job.test else comparison.signatures["test"]  # a test file may repeat training rows


def _challenger(run: Run, comparison: Comparison, trained_on: RowHashes | None) -> Challenger:
    job, dataset, winner = run.job, comparison.dataset, comparison.ranked[0]
    model = _model_of(dataset, winner.with_original_columns(), _held_out(run, comparison))
    reasons = tuple(unmet(job.require or (), winner.metrics | artifacts.row_counts(dataset)))
    files = None if job.test else comparison.new_files
    return Challenger(model, trained_on or RowHashes.of(dataset), comparison.loaded.metric, reasons, files)


def _deliver(run: Run, delivery: Delivery, comparison: Comparison) -> tuple[Published, list[CandidateResult]]:
    try:
        kept = run.until_ended.enter_context(delivery.kept())
        remedy = f" The model is kept at {kept}. Finish the run with `linfold publish {run.id}`."
        run.unlogged = Entry()
    except OSError, LinfoldError:  # --save and MLflow may have room
        run.note(f"Cannot keep the model in {home()}. Check that its disk has room.")
        remedy = ""
    if run.job.save:
        try:
            delivery.model.save(run.job.save)
        except LinfoldError as error:
            raise LinfoldError(f"{error}{remedy}") from None
    try:
        sent, candidates = delivery.send(comparison.scored)
    except LinfoldError as error:
        if not remedy:
            raise
        raise UnpublishedError(f"{str(error).rstrip('.')}.{remedy}", run.id) from None
    run.is_delivered, run.final_state = True, final_state(sent.registration)
    if registration := sent.registration:
        run.version = registration.name, registration.version
        run.defer(promotion_entry(registration.promotion))
        if registration.promotion and registration.promotion.held:
            get_run_logger().warning("%s", registration.promotion.reason)
    return sent, candidates


def _model_of(dataset: Dataset, fit: Fit, held_out: str | None) -> Model:
    """`held_out` is the signature of the rows that a split kept from the fit."""
    about = {"model": fit.recipe.model, "family": [fit.recipe.family, fit.recipe.power], "held_out": held_out}
    return Model(dataset.encoder.changed(**dict.fromkeys(fit.recipe.ignored)), fit.predictor, about)


def _refit(loaded: Loaded, winner: ScoredFit[Candidate]) -> tuple[Dataset, Fit]:
    """The fit of a job without a hold-out, at the chosen penalty and threshold, and the rows as it encodes them.

    Levels, pools and fills are learned again, since test rows have levels and gaps of their own.
    """
    dataset = prepare(loaded.schema, Split(), winner.candidate.on_classes, loaded.test, trains_on_test=True)
    return dataset, refit(dataset.rows, winner.fit).with_original_columns()
