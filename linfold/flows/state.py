"""What a job keeps between runs: the work of one that did not end, and with --incremental each file's summaries."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from filelock import FileLock, Timeout

from linfold import __version__
from linfold.core.journal import Journal, Past, digest
from linfold.datasets.ledger import STEADY_PARTITION_BYTES, Ledger
from linfold.datasets.source import Source
from linfold.datasets.table import Table
from linfold.errors import InputError
from linfold.flows.home import home
from linfold.job import Job

_BESIDE_THE_FIT = {
    "data",
    "experiment",
    "register",
    "promote",
    "save",
    "scheduler",
    "workers",
    "memory_limit",
    "scratch",
}


@dataclass(frozen=True, eq=False)
class Memory:
    """What is known of one version of the data."""

    table: Table
    ledger: Ledger
    past: Past

    def new_sources(self) -> set[Source]:
        """Those that had to be read, or that the last run to finish did not have."""
        earlier = set((self.ledger.journal.recall("finished", ()) or {}).get("files", ()))
        return self.ledger.read | {s for s in self.table.sources if self.ledger.version(self.table, s) not in earlier}

    @property
    def resumed(self) -> list[str]:
        """The kinds of work that were taken over from an unfinished run."""
        return list(dict.fromkeys(self.past.unfinished.recalled))


class State:
    def __init__(self, job: Job, folder: Path | None) -> None:
        self.job, self.folder = job, folder
        self.memory: Memory | None = None

    def open(self, table: Table, test: Table | None) -> Memory:
        unfinished = lasting = Journal()
        files = [*table.files, *(test.files if test else ())]
        # Without a stamp, as from some web servers, nothing tells one version of a file from the next.
        if self.folder is not None and table.files and all(file.stamp for file in files):
            version = [__version__, self.job.options()["data"], table.fingerprint, test and test.fingerprint]
            unfinished = lasting = Journal(self.folder / "unfinished" / digest(version))
            for other in set(self.folder.glob("unfinished/*")) - {unfinished.folder}:
                shutil.rmtree(other)
            if self.job.incremental:
                table, lasting = replace(table, cut_at=STEADY_PARTITION_BYTES), Journal(self.folder / "files")
        by_file = self.job.incremental and lasting.folder is not None
        self.memory = Memory(table, Ledger(lasting, by_file), Past(unfinished, lasting))
        return self.memory

    def finish(self) -> None:
        if self.memory is not None and self.job.incremental:
            table, ledger = self.memory.table, self.memory.ledger
            ledger.journal.keep("finished", (), {"files": [ledger.version(table, s) for s in table.sources]})
            ledger.journal.forget_unused()
        self.abandon()

    def abandon(self) -> None:
        if self.folder is not None:
            shutil.rmtree(self.folder / "unfinished", ignore_errors=True)
            with suppress(OSError):
                self.folder.rmdir()  # unless it holds the files' summaries


@contextmanager
def state_of(job: Job) -> Iterator[State]:
    """One run at a time has a job's state. Of two at once, an incremental one waits, and another does without."""
    folder = home() / "state" / _identity(job)
    lock = FileLock(folder.with_suffix(".lock"))
    with suppress(Timeout):
        lock.acquire(blocking=job.incremental)
    state = State(job, folder if lock.is_locked else None)
    try:
        yield state
        state.finish()
    except InputError:
        state.abandon()  # the same job on the same data would only fail again
        raise
    finally:
        lock.release()


def _identity(job: Job) -> str:
    """The same while files come and go, even if a shell has listed them one by one."""
    options = job.options()
    given = job.model_dump(exclude_defaults=True).keys() - _BESIDE_THE_FIT
    files = [path for path in options["data"] if os.path.isfile(path)]
    places = sorted({*options["data"]}.difference(files))
    places += [os.path.commonpath(map(os.path.dirname, files))] if files else []
    return digest([places, {name: options[name] for name in given}])
