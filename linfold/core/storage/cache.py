"""Summaries kept on disk, so that a later run need not read the rows for them again."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial, reduce
from hashlib import sha256
from operator import add
from pathlib import Path
from typing import NamedTuple
from zipfile import BadZipFile

from linfold.core import engine
from linfold.core.engine import Partition
from linfold.core.engine.keyed import Keyed
from linfold.core.storage.migrations import summary_from_version_1
from linfold.core.storage.records import Record, read_record, write_record

FORMAT_VERSION = 2


class FileSpan(NamedTuple):
    """The partitions of one file, or of a whole table where files are not kept apart."""

    partitions: slice
    version: str
    """Changes whenever the file does."""
    key: object = None
    """All else that a summary of these partitions depends on."""

    def keyed(self, *more: object) -> FileSpan:
        return self._replace(key=(self.key, *more))

    @property
    def identity(self) -> object:
        return self.version, self.partitions.stop - self.partitions.start, self.key


@dataclass(frozen=True)
class Codec[S]:
    """How one kind of summary is stored."""

    kind: str
    pack: Callable[[S], Record]
    unpack: Callable[[Record], S | None]
    """None where the record no longer serves."""


@dataclass(frozen=True, eq=False)
class SummaryCache:
    """Records, each under a kind and a key that holds all that it depends on. Without a folder, nothing is kept.

    Every record can be computed again, so one that is damaged, or that the disk has no room for, only costs time.
    """

    resume_folder: Path | None = None
    """For one version of the data, until a run on it has ended."""
    incremental_folder: Path | None = None
    """For all the runs of an incremental job. Records that hold for any data go here, if there is one."""
    resumed: list[str] = field(default_factory=list)
    """The kind of each record that an unfinished run had left."""
    files_read: set[str] = field(default_factory=set)
    """The versions of the files whose summaries had to be computed."""
    full_passes: list[str] = field(default_factory=list)
    """The purpose of each pass over the rows that no summary could spare."""
    _used: set[Path] = field(default_factory=set)

    @property
    def is_on(self) -> bool:
        return self.resume_folder is not None

    @property
    def is_incremental(self) -> bool:
        return self.incremental_folder is not None

    def load(self, kind: str, key: object, lasting: bool = True) -> Record | None:
        """A record is `lasting` unless it holds only for this version of the data."""
        with suppress(OSError, BadZipFile):
            if (path := self._path(kind, key, lasting)) and (record := read_record(path))["version"] <= FORMAT_VERSION:
                self.resumed.extend([kind] * (path.parent == self.resume_folder))
                return record if record["version"] > 1 else summary_from_version_1(kind, record)
        return None

    def save(self, kind: str, key: object, record: Record, lasting: bool = True) -> None:
        if path := self._path(kind, key, lasting):
            with suppress(OSError):
                path.parent.mkdir(parents=True, exist_ok=True)
                write_record(path, {"version": FORMAT_VERSION, **record})

    def resume(self, kind: str, key: object, compute: Callable[[], Record]) -> Record:
        """What an unfinished run on the same data computed, if it got that far."""
        if (record := self.load(kind, key, lasting=False)) is None:
            self.save(kind, key, record := compute(), lasting=False)
        return record

    def has(self, kind: str, file: FileSpan) -> bool:
        return (path := self._path(kind, file.identity, True)) is not None and path.exists()

    def summaries[S](
        self, codec: Codec[S], files: Sequence[FileSpan], partitions: Sequence[Partition[S]], at_once: int = 1000
    ) -> Iterator[tuple[int, S]]:
        """The sum over each file's partitions, with the index of its first: those that were kept, then the rest."""
        unread = []
        for file in files:
            record = self.load(codec.kind, file.identity)
            if record is None or (summary := codec.unpack(record)) is None:
                unread.append(file)
            else:
                yield file.partitions.start, summary
        for first in range(0, len(unread), at_once):
            batch = {file.partitions.start: file for file in unread[first : first + at_once]}
            tagged = [p.map(partial(_tagged, at)) for at, file in batch.items() for p in partitions[file.partitions]]
            found: Keyed[int, S] = engine.fold(tagged, Keyed, codec.kind)
            for start, file in batch.items():
                self.files_read.add(file.version)
                if self.is_on:
                    self.save(codec.kind, file.identity, codec.pack(found[start]))
                yield start, found[start]

    def fold[S](self, codec: Codec[S], files: Sequence[FileSpan], partitions: Sequence[Partition[S]]) -> S:
        """The sum over all the partitions, in their order."""
        return reduce(add, (summary for _, summary in sorted(self.summaries(codec, files, partitions))))

    def remove_unused(self) -> None:
        for path in set(self.incremental_folder.glob("*") if self.incremental_folder else ()) - self._used:
            path.unlink()

    def _path(self, kind: str, key: object, lasting: bool) -> Path | None:
        if (folder := (lasting and self.incremental_folder) or self.resume_folder) is None:
            return None
        self._used.add(path := folder / f"{digest([kind, key])}.npz")
        return path


def _tagged[S](number: int, summary: S) -> Keyed[int, S]:
    return Keyed({number: summary})


def digest(key: object) -> str:
    """Of JSON values and arrays. Anything else counts by its repr."""
    text = json.dumps(key, sort_keys=True, default=lambda v: v.tolist() if hasattr(v, "tolist") else repr(v))
    return sha256(text.encode()).hexdigest()[:24]
