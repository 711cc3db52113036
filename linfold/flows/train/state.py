"""What a job keeps between runs: the work of one that did not end, and with --incremental each file's summaries."""

import json
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from linfold import __version__
from linfold.core.storage.cache import SummaryCache, digest
from linfold.core.storage.records import atomic_write
from linfold.datasets.io.source import Source
from linfold.datasets.io.table import Table
from linfold.errors import InputError
from linfold.flows.home import home, locked
from linfold.job import Job

STEADY_PARTITION_BYTES = 16 << 20
"""Kept summaries count rows by partition, so a file must be cut alike however many others join it."""
UNFINISHED_DAYS = 7
UNUSED_DAYS = 100
"""Enough for a quarterly job."""

_OWNER_FILE = "job.json"
_BESIDE_THE_FIT = {
    "data",
    "experiment",
    "register",
    "promote",
    "require",
    "save",
    "scheduler",
    "workers",
    "memory_limit",
    "scratch",
}


class JobState:
    def __init__(self, job: Job, folder: Path | None) -> None:
        self.job, self.folder = job, folder
        self.cache, self.versions = SummaryCache(), dict[Source, str]()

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
        return table

    def new_sources(self) -> set[Source]:
        """Those that had to be read, or that the last run to finish did not have."""
        known = set((self.cache.load("finished", ()) or {}).get("files", ())) - self.cache.files_read
        return {source for source, version in self.versions.items() if version not in known}

    def finish(self) -> None:
        if self.cache.is_incremental:
            self.cache.save("finished", (), {"files": list(self.versions.values())})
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
