"""Which files an incremental run reads and scores, and why, where it has to read them all."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from linfold.core.data.rows import Rows
from linfold.core.storage.cache import digest
from linfold.core.training import Fit
from linfold.datasets.prepare import Dataset
from linfold.datasets.schema.inference import Schema
from linfold.flows.report import artifacts
from linfold.flows.runtime.run import Run
from linfold.flows.tracking.records import Entry
from linfold.flows.train.state import JobState
from linfold.wording import counted


def why_all_files(run: Run, state: JobState, fit: Fit) -> str | None:
    """None if the kept summaries were enough."""
    plan = fit.plan
    if not state.cache.is_incremental:
        return "the data has no size or time of change to tell its versions apart"
    if run.job.compares:
        return "candidates are ranked on all the rows"
    if plan.loss is not None:
        return f"a {fit.recipe.model} model has no summary that spares its rows; it started from any earlier fit"
    if plan.request.problems.has_draws or "smote" in fit.recipe.rebalance.method:
        return "new rows change which of the old ones are resampled"
    if not plan.rows.files:
        return "no summary of each file could be kept for this job"
    return _need(state.cache.full_passes)


def _need(purposes: Sequence[str]) -> str | None:
    others = list(dict.fromkeys(purposes))
    if {"TSQR", "residuals"} & set(others):
        return "nearly collinear columns, or a nearly perfect fit, would cost the summaries too many digits"
    return f"a step needs the rows themselves ({', '.join(others)})" if others else None


def only_new_files(
    run: Run, state: JobState, schema: Schema, dataset: Dataset, signatures: dict[str, str]
) -> tuple[Dataset, Rows, dict[str, str], tuple[str, ...] | None]:
    """The counts, the rows to score, their signatures and, if older files are left unread, the new ones' locations."""
    profiled, rows, new = schema.profiled, dataset.rows, state.new_sources()
    is_old = np.array([source not in new for source in profiled.sources])
    unread = sum(counts.counted for counts, old in zip(profiled.profile.partition_counts, is_old, strict=True) if old)
    dataset = replace(dataset, counts=dataset.counts | {"read": dataset.counts["read"] - unread})
    run.defer(Entry(metrics=artifacts.row_counts(dataset)))
    scope = " The model is that of all the files; the scores are of the rows that were read." * bool(is_old.any())
    run.note(f"Read {len(new):,} of {len(profiled.table.sources):,} files.{scope}")
    if not is_old.any():
        return dataset, rows, signatures, None
    names = sorted(source.name for source in new)
    changed = ("train", "cv") if run.job.test else signatures
    signatures = signatures | {part: digest([signatures[part], names]) for part in changed}
    scored = rows.picking(np.pad(~is_old, (0, len(rows.cell_counts) - len(is_old)), constant_values=True))
    return dataset, scored, signatures, tuple(sorted(source.location for source in new))


@contextmanager
def noting_rereads(run: Run, state: JobState, new_files: tuple[str, ...] | None) -> Iterator[None]:
    """Tells of older files that the steps after scoring read after all."""
    first = len(state.cache.full_passes)
    yield
    if new_files is None:
        return
    if need := _need(state.cache.full_passes[first:]):
        run.note(f"Read every file after the fit, since {need}.")
    elif older := {s.location for s, v in state.versions.items() if v in state.cache.files_read}.difference(new_files):
        run.note(f"Read {counted(len(older), 'older file')} after the fit, to keep summaries that were missing.")
