"""What a job keeps between runs, and so which files a run need not read.

It keeps the work of a run that did not end, and with --incremental each file's summaries.
"""

import json
import os
import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np

from linfold import __version__
from linfold.core.data.rows import Rows
from linfold.core.storage.cache import SummaryCache, digest
from linfold.core.storage.records import atomic_write
from linfold.core.training import Fit
from linfold.datasets.io.source import Source
from linfold.datasets.io.table import Table
from linfold.datasets.prepare import Dataset
from linfold.datasets.schema.inference import Schema
from linfold.errors import InputError
from linfold.flows.home import home, locked
from linfold.flows.report import artifacts
from linfold.flows.runtime.run import Run
from linfold.flows.tracking.records import Entry
from linfold.job import RESOURCES, Job
from linfold.wording import counted

STEADY_PARTITION_BYTES = 16 << 20
"""Kept summaries count rows by partition, so a file must be cut alike however many others join it."""
UNFINISHED_DAYS = 7
UNUSED_DAYS = 100
"""Enough for a quarterly job."""

_OWNER_FILE = "job.json"
_BESIDE_THE_FIT = {"data", "experiment", "register", "promote", "require", "save", "report", *RESOURCES}


class JobState:
    def __init__(self, job: Job, folder: Path | None) -> None:
        self.job, self.folder = job, folder
        self.cache, self.versions = SummaryCache(), dict[Source, str]()
        self.unfiltered = dict[Source, str]()
        """The versions that they would have without the job's condition."""

    def open(self, table: Table, test: Table | None) -> Table:
        """Chooses the cache for this version of the data, and gives the table as it must then be cut."""
        files = [*table.files, *(test.files if test else ())]
        # Without a stamp, as from some web servers, nothing tells one version of a file from the next.
        if self.folder is None or not table.files or not all(file.stamp for file in files):
            return table
        version = [__version__, self.job.options()["data"], table.fingerprint, test and test.fingerprint]
        unfinished = self.folder / "unfinished" / digest(version)
        for other in set(self.folder.glob("unfinished/*")) - {unfinished}:
            shutil.rmtree(other)
        self.cache = SummaryCache(unfinished, self.folder / "files" if self.job.incremental else None)
        if self.job.incremental:
            table = replace(table, cut_at=STEADY_PARTITION_BYTES)
            self.versions = {source: table.version(source) for source in table.sources}
            whole = replace(table, filtered=None)
            self.unfiltered = {source: whole.version(source) for source in table.sources if table.filtered}
        return table

    def new_sources(self) -> set[Source]:
        """Those that had to be read, or that the last run to finish did not have."""
        known = set((self.cache.load("finished", ()) or {}).get("files", ())) - self.cache.files_read
        return {source for source, version in self.versions.items() if version not in known}

    def cut_anew(self) -> set[Source]:
        """Those that the last run to finish had too, but of which the condition then chose other rows."""
        last = self.cache.load("finished", ()) or {}
        known, whole = set(last.get("files", ())), set(last.get("unfiltered", ()))
        return {s for s, version in self.unfiltered.items() if version in whole and self.versions[s] not in known}

    def finish(self) -> None:
        if self.cache.is_incremental:
            versions = {"files": list(self.versions.values()), "unfiltered": list(self.unfiltered.values())}
            self.cache.save("finished", (), versions)
            self.cache.remove_unused()
        self.abandon()

    def abandon(self) -> None:
        if self.folder is not None:
            shutil.rmtree(self.folder / "unfinished", ignore_errors=True)


@dataclass(frozen=True)
class _Owner:
    """The job that a folder of state belongs to."""

    options: str
    """A digest of those that affect the fit."""
    data: list[str]
    version: int = 1

    @staticmethod
    def of(folder: Path) -> _Owner | None:
        with suppress(OSError, ValueError, TypeError):
            return _Owner(**json.loads((folder / _OWNER_FILE).read_text()))
        return None


def _is_gone(place: str) -> bool:
    """Only a local path is known to be, and only while its folder holds others: a disk may be unmounted."""
    if set("*?[:") & set(place) or os.path.lexists(place):
        return False
    with suppress(OSError), os.scandir(Path(place).parent) as entries:
        return any(entries)
    return False


@contextmanager
def state_of(job: Job) -> Iterator[JobState]:
    """One run at a time has a job's state. Of two at once, an incremental one waits, and another does without."""
    options = job.options()
    given = {name: options[name] for name in job.model_dump(exclude_defaults=True).keys() - _BESIDE_THE_FIT}
    if job.where is not None:
        from linfold.datasets.io.where.condition import outline

        given["where"] = outline(job.where)  # each file's version holds the part of it that matters to that file
    folder, owner = home() / "state" / digest([_places(options["data"]), given]), _Owner(digest(given), options["data"])
    with ExitStack() as stack:
        state = JobState(job, folder if _acquire(stack, folder, wait=job.incremental) else None)
        if state.folder:
            if job.incremental and not (folder / "files").exists():
                _inherit(folder, owner)
            with suppress(OSError), atomic_write(folder / _OWNER_FILE) as draft:
                draft.write_text(json.dumps(asdict(owner)))
            stack.callback(_remove_if_empty, folder)
        _remove_unusable(folder.parent)
        try:
            yield state
            state.finish()
        except InputError:
            state.abandon()  # the same job on the same data would only fail again
            raise


def _places(data: list[str]) -> list[str]:
    """The same while files come and go, even if a shell has listed them one by one."""
    files = [path for path in data if os.path.isfile(path)]
    return sorted({*data}.difference(files)) + ([os.path.commonpath(map(os.path.dirname, files))] if files else [])


def _acquire(stack: ExitStack, folder: Path, wait: bool) -> bool:
    while True:
        folder.mkdir(parents=True, exist_ok=True)
        try:
            stack.enter_context(locked(folder, wait))
            return True
        except BlockingIOError:
            return False
        except FileNotFoundError:  # its last holder removed it
            continue


def _inherit(folder: Path, owner: _Owner) -> None:
    """Start from the summaries of the job with the same options whose list of data is most like this one's.

    A window that has slid replaces it. One of another length may be another job, which keeps its own.
    """
    ours = set(owner.data)
    others = {path: _Owner.of(path) for path in folder.parent.glob("*") if path != folder}
    lists = {path: set(other.data) for path, other in others.items() if other and other.options == owner.options}
    likeness = {path: len(ours & theirs) / len(ours | theirs) for path, theirs in lists.items() if ours & theirs}
    if not likeness:
        return
    nearest = max(likeness, key=likeness.__getitem__)
    with suppress(OSError), locked(nearest, wait=False):
        if ours - lists[nearest] and abs(len(ours) - len(lists[nearest])) <= 1 + len(ours) // 10:
            (nearest / "files").rename(folder / "files")
            shutil.rmtree(nearest)
        else:
            shutil.copytree(nearest / "files", folder / "files")


def _remove_if_empty(folder: Path) -> None:
    if not any(path.is_dir() for path in folder.glob("*")):
        shutil.rmtree(folder, ignore_errors=True)


def _remove_unusable(root: Path) -> None:
    """The state of jobs whose data is gone or that no longer run. A mistake here would only cost time."""
    for folder in root.glob("*"):
        with suppress(OSError), locked(folder, wait=False):
            if folder.is_file():  # the lock file of release 0.1.0
                folder.unlink()
                continue
            owner, days = _Owner.of(folder), (time.time() - folder.stat().st_mtime) / 86400
            is_stale = days > (UNUSED_DAYS if (folder / "files").exists() else UNFINISHED_DAYS)
            if is_stale or (owner and all(map(_is_gone, owner.data))):
                shutil.rmtree(folder)


def why_all_files(run: Run, state: JobState, fit: Fit) -> str | None:
    """None if the kept summaries were enough."""
    plan = fit.plan
    if not state.cache.is_incremental:
        return "the data has no size or time of change to tell its versions apart"
    if run.job.compares:
        return "candidates are ranked on all the rows"
    if fit.predictor.design.is_smooth:
        return "new rows move the knots and the smoothing of every smooth term"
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
    if again := state.cut_anew():
        run.note(
            f"Read {counted(len(again), 'unchanged file')} again, such as {min(s.location for s in again)}, since "
            "--where has moved, and only the rows show which still match. To spare that, keep each date in a file of "
            "its own: in Parquet, or in a folder such as dt=2027-01-31/."
        )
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
