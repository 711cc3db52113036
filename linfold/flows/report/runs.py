"""What the report of each kind of run holds."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from markupsafe import Markup

from linfold.core.design.encoder import Encoder
from linfold.core.prediction.model import Model
from linfold.core.prediction.predictor import Predictor
from linfold.core.prediction.rules import Regression
from linfold.core.search import ScoredFit
from linfold.core.selection.metrics import Scores
from linfold.core.selection.scoring import Overview
from linfold.core.types import Floats
from linfold.credentials import conceal
from linfold.datasets.prepare import Dataset
from linfold.flows.planning.candidates import Candidate
from linfold.flows.report.chart import BLUE
from linfold.flows.report.drift_cards import drift_cards, drift_excerpt
from linfold.flows.report.effect_cards import effect_cards, fit_cards, lift_cards
from linfold.flows.report.effects import Effects, Variances
from linfold.flows.report.markup import ReportTable, bar, card, name, number, part_of, tag
from linfold.flows.report.model_cards import (
    SHOWN_TERMS,
    balance_cards,
    code_cards,
    coefficient_cards,
    fitting_cards,
    table_values,
)
from linfold.flows.report.page import FILE, Report
from linfold.flows.report.row_cards import PARTS, sample_cards, score_cards
from linfold.flows.results import CandidateResult, EvaluationResult, Metrics, TrainingResult
from linfold.flows.runtime.run import Run
from linfold.job import Job
from linfold.wording import listed

NAMED_SOURCES = 3
_few = partial(listed, most=NAMED_SOURCES, spell=str)


def attach(run: Run, report: Report) -> None:
    """The page goes to MLflow, and the summary to Prefect."""
    run.defer(report.entry())
    url = run.store.run_url(run.id, f"/artifacts/{FILE}")
    run.summarize(f"{report.markdown()}\n\n[The whole report, in MLflow](<{url}>)")


def of_training(
    job: Job,
    result: TrainingResult,
    dataset: Dataset,
    winner: ScoredFit[Candidate],
    published: Model,
    posterior: Variances | None,
) -> Report:
    """After a refit, the coefficients are those of the `published` model, and all else is of the one scored.

    A penalised fit may have `posterior` variances.
    """
    facts = _facts(job, dataset, winner) | {"passes": str(result.passes), "run": result.run_id}
    if published.stored_table() is None and winner.candidate.takes_penalty and len(published.predictor.intercept) == 1:
        facts["intervals"] = (
            f"{'for effects only' if posterior else 'none'}, since {published.about.get('no_intervals')}"
        )
    if job.refit:
        facts["refit"] = "the coefficients are of a fit on all rows; the scores are from before it"
    variances = posterior or _variances(published)
    cards, excerpts = list(_fit_cards(dataset, winner, published, variances)), []
    cards += _term_test_cards(published)
    if result.candidates:
        excerpts.append(_candidate_table(result.candidates, result.metric))
        cards.insert(0, _leaderboard(excerpts[0], result.candidates))
    subject = _subject(job, dataset.encoder)
    return Report(result.model, subject, facts, result.metrics, result.notes, cards, excerpts, _family(published))


def _variances(model: Model) -> Variances | None:
    """From its covariance. A model too wide to carry that has them only for contrasts of one coefficient."""
    predictor = model.predictor
    if (table := model.stored_table()) is None or predictor.design.is_smooth:
        return None
    errors = table_values(predictor, table, ["std_err"])[1:, 0]

    def variances(contrasts: Floats) -> Floats:
        is_used = (contrasts != 0) & predictor.has_coefficient
        squares = np.where(is_used, contrasts * errors, 0) ** 2
        if model.uncertainty is None:
            return np.where(is_used.sum(axis=1) > 1, np.nan, squares.sum(axis=1))[None]
        spread = np.sum((contrasts @ model.uncertainty.root[1:]) ** 2, axis=1)
        return np.where(np.isnan(squares).any(axis=1), np.nan, spread)[None]

    return variances


def _term_test_cards(model: Model) -> Iterator[Markup]:
    if tests := model.about.get("term_tests"):
        rows = [(name(term), test["df"], number(test["p_value"], 2)) for term, test in tests.items()]
        table = ReportTable(("term", "coefficients", "p"), rows[:SHOWN_TERMS])
        caption = "Wald's test that all of a term's coefficients are zero." + part_of(
            len(table.rows), len(rows), "terms"
        )
        yield card("Joint tests", caption, table.html())


def _family(model: Model) -> str | None:
    rule = model.predictor.rule
    return rule.family if isinstance(rule, Regression) and rule.family != "gaussian" else None


def name_of(model: Model) -> str:
    """Estimators save models without a kind."""
    return " ".join(filter(None, [model.about.get("model", None if _family(model) else "model"), _family(model)]))


def of_model(model: Model, metrics: Metrics) -> Report:
    """From its file alone."""
    predictor = model.predictor
    cards = [*effect_cards(Effects(model.encoder, predictor, _variances(model), None))]
    cards += [*coefficient_cards(predictor, model.stored_table()), *_term_test_cards(model)]
    facts = {"features": _few(model.encoder.inputs), "terms": number(int(predictor.is_listed.sum()))}
    subject = _few(predictor.design.targets) or "anomalies"
    return Report(name_of(model), subject, facts, metrics, [], [*cards, *code_cards(predictor, {})], (), _family(model))


def with_outcome(report: Report, result: TrainingResult) -> Report:
    """With what is known only once the model has been delivered."""
    registry = {"registry": result.registration.describe()} if result.registration else {}
    return replace(report, facts={**report.facts, "passes": str(result.passes), **registry})


def of_candidate(job: Job, dataset: Dataset, scored: ScoredFit[Candidate]) -> Report:
    """Without intervals, which could take a pass for each candidate."""
    model = Model(dataset.encoder, scored.with_original_columns().predictor)
    cards, facts = list(_fit_cards(dataset, scored, model, None)), _facts(job, dataset, scored)
    subject = _subject(job, dataset.encoder)
    return Report(scored.candidate.name, subject, facts, scored.metrics, scored.notes, cards, (), _family(model))


def of_evaluation(
    job: Job,
    result: EvaluationResult,
    model: Model,
    dataset: Dataset,
    scores: Mapping[str, Scores],
    overview: Overview | None,
) -> Report:
    cards = list(drift_cards(result))
    if overview is not None:
        cards += [
            *score_cards(scores, model.predictor),
            *sample_cards(overview.sample, dataset.rows.split.test, model.encoder, model.predictor),
            *_term_cards(model, model.predictor, scores, overview, None),
            *code_cards(model.predictor, scores),
            *coefficient_cards(model.predictor, None),
        ]
    facts = _facts(job, dataset) | {"passes": str(result.passes), "run": result.run_id}
    excerpt = drift_excerpt(result)
    title = f"evaluation of {model.about.get('model', 'a model')}"
    return Report(
        title, _subject(job, model.encoder), facts, result.metrics, result.notes, cards, [excerpt], _family(model)
    )


def _fit_cards(
    dataset: Dataset, scored: ScoredFit[Candidate], published: Model, variances: Variances | None
) -> Iterator[Markup]:
    predictor = scored.fit.predictor
    yield from balance_cards(scored.fit)
    if scored.overview is not None:
        yield from sample_cards(scored.overview.sample, dataset.rows.split.test, dataset.encoder, predictor)
    yield from score_cards(scored.scores, predictor)
    yield from _term_cards(published, predictor, scored.scores, scored.overview, variances)
    yield from coefficient_cards(published.predictor, published.stored_table())
    yield from fitting_cards(scored.with_original_columns())
    yield from code_cards(predictor, scored.scores)


def _term_cards(
    model: Model,
    scored: Predictor,
    scores: Mapping[str, Scores],
    overview: Overview | None,
    variances: Variances | None,
) -> Iterator[Markup]:
    """The effects are those of `model`, which may be a refit of the predictor that was `scored`."""
    breakdowns = overview.breakdowns[scored] if overview else {}
    effects = Effects(model.encoder, model.predictor, variances, breakdowns.get("train"))
    if not (part := next((part for part in PARTS if part in breakdowns), "")):
        yield from effect_cards(effects)
        return
    breakdown = breakdowns[part]
    rows = f"{breakdown.rows:,} " + f"of {scores[part].rows:,} " * (breakdown.rows < scores[part].rows) + PARTS[part]
    yield from lift_cards(scored, breakdown, rows)
    yield from effect_cards(effects)
    yield from fit_cards(scored, effects.columns, breakdown, rows)


def _subject(job: Job, encoder: Encoder) -> str:
    sources = _few([conceal(source).rstrip("/").rpartition("/")[2] for source in job.data])
    return f"{_few([target.name for target in encoder.targets]) or 'anomalies'} in {sources}"


def _facts(job: Job, dataset: Dataset, scored: ScoredFit[Candidate] | None = None) -> dict[str, str]:
    encoder = dataset.encoder
    columns = {
        "numeric": len(encoder.numbers),
        "of levels": len(encoder.categorical),
        "sparse": encoder.sparse.count if encoder.sparse else 0,
    }
    facts = {
        "data": _few(list(map(conceal, job.data))),
        "rows": ", ".join(f"{count:,} {kind}" for kind, count in dataset.counts.items() if count),
        "features": ", ".join(f"{count:,} {kind}" for kind, count in columns.items() if count),
    }
    if scored is not None:
        predictor, threshold = scored.fit.predictor, scored.fit.threshold
        facts["terms"] = number(int(predictor.is_listed.sum()))
        facts["terms"] += f", and {len(predictor.smooth_terms):,} smooth" * predictor.design.is_smooth
        if (dispersion := scored.overdispersion) is not None:
            facts["overdispersion"] = f"{number(dispersion)} (Pearson's χ² for each degree of freedom)"
        if len(classes := predictor.design.classes) == 2 and scored.candidate.classifies:
            facts["positive class"] = str(classes[predictor.design.positive])
        if isinstance(threshold, float):
            facts["threshold"] = number(threshold)
    return facts


def _candidate_table(candidates: Sequence[CandidateResult], metric: str) -> ReportTable:
    keys = [key for part in ("cv", "test") if (key := f"{part}_{metric}") in candidates[0].metrics]
    rows = [(one.name + " (failed)" * bool(one.error), *map(one.metrics.get, keys)) for one in candidates]
    return ReportTable(("candidate", *keys), rows)


def _leaderboard(table: ReportTable, candidates: Sequence[CandidateResult]) -> Markup:
    scores = [one.metrics.get(table.header[1], 0) for one in candidates]
    largest = max(map(abs, scores)) or 1
    rows = [
        (row[0], tag("span", one.error, class_="error") if one.error else bar(max(score, 0) / largest, BLUE), *row[1:])
        for row, one, score in zip(table.rows, candidates, scores, strict=True)
    ]
    shown = ReportTable((table.header[0], "", *table.header[1:]), rows).html("terms ranked")
    caption = "Ranked on validation rows. The rest of this page is of the winner; each child run has its own."
    return card("Leaderboard", caption, shown, table.size(4))
