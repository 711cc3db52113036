"""The stages from loading to scoring, for every candidate of a job."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from linfold.core.data.rows import Rows
from linfold.core.design.design_info import DesignInfo
from linfold.core.optimize.curvature import WIDEST_HESSIAN
from linfold.core.recipe import Recipe
from linfold.core.search import ScoredFit, Search
from linfold.datasets.prepare import Dataset, level_notes
from linfold.errors import InputError, LinfoldError
from linfold.flows import evidence
from linfold.flows.candidates import Candidate
from linfold.flows.incremental import only_new_files, why_all_files
from linfold.flows.loading import Loaded, load, row_signatures, split
from linfold.flows.plan import recipe_of
from linfold.flows.run import Run
from linfold.flows.state import State
from linfold.flows.tracking.records import METRIC_TAG, ROWS_TAG


@dataclass(frozen=True)
class Contest:
    """Every candidate, fitted and scored on one split. A job with one model is a contest of one."""

    loaded: Loaded
    dataset: Dataset
    trials: list[ScoredFit[Candidate]]
    """Best first."""
    failures: dict[Candidate, LinfoldError]
    signatures: dict[str, str]
    scored: Rows
    new_files: tuple[str, ...] | None
    """The locations of those that were scored, where an incremental run has left others unread."""

    @property
    def tags(self) -> dict[str, str]:
        """What makes runs comparable."""
        rows = {ROWS_TAG.format(part): signature for part, signature in self.signatures.items()}
        return rows | {METRIC_TAG: self.loaded.metric}


def hold_contest(run: Run, state: State, thorough: bool) -> Contest:
    job = run.job
    loaded = run.stage("load", load, job, state, thorough)
    run.log(evidence.of_data(loaded.table, loaded.test))
    if not job.model:
        run.note(f"No --model is given, so the model is {loaded.candidates[0].model}.")
    dataset = run.stage("split", split, job, loaded)
    run.note(*dataset.notes, *level_notes(loaded.schema, dataset))
    run.log(evidence.of_split(job, loaded.candidates, dataset))
    recipes = {candidate: recipe_of(job, candidate, dataset.rows.design) for candidate in loaded.candidates}
    if job.robust:
        _check_robust(recipes.values(), dataset.rows.design)
    search = Search(dataset.rows, recipes)
    run.stage("resample", search.resample)
    run.stage("fit", search.fit)
    scored, signatures, new_files = dataset.rows, row_signatures(job, loaded, dataset), None
    if job.incremental and (why := why_all_files(run, loaded, next(iter(search.fits.values())))):
        run.note(f"Read every file, since {why}.")
    elif job.incremental:
        dataset, scored, signatures, new_files = only_new_files(run, loaded, dataset, signatures)
    if resumed := dict.fromkeys(state.cache.resumed):
        run.note(f"Resumed a run that did not end, with its {', '.join(resumed)}.")
    trials = run.stage("evaluate", search.rank, scored, loaded.metric)
    return Contest(loaded, dataset, trials, search.failures, signatures, scored, new_files)


def _check_robust(recipes: Iterable[Recipe], design: DesignInfo) -> None:
    """Before the fit, which may take hours."""
    is_plain = any(recipe.rebalance.method == "none" and recipe.priors is None for recipe in recipes)
    if not is_plain or design.width >= WIDEST_HESSIAN:
        raise InputError(
            f"--robust needs a fit without --resample or --priors, on fewer than {WIDEST_HESSIAN:,} terms; this job "
            f"has {design.is_shown.sum():,}. Leave it out."
        )
