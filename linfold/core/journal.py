"""What earlier runs found out, kept so that this one need not read the rows for it again."""

from __future__ import annotations

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from hashlib import sha256
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, TypeVar
from zipfile import BadZipFile

from linfold.core.records import Record, read_record, write_record

if TYPE_CHECKING:
    from linfold.core.block import Block
    from linfold.core.rows import Rows
    from linfold.core.summaries.pools import CellMoments

S = TypeVar("S")

FORMAT_VERSION = 2
"""A profile of version 1 lacks some counts, which have defaults."""


@dataclass(frozen=True, eq=False)
class Journal:
    """A folder of records, each under a kind and a key that holds all that it depends on.

    Every record can be computed again, so one that is damaged, or that the disk has no room for, only costs
    time. Without a folder, nothing is kept.
    """

    folder: Path | None = None
    recalled: list[str] = field(default_factory=list)
    """The kind of each record that was found."""
    _used: set[Path] = field(default_factory=set)

    def recall(self, kind: str, key: object) -> Record | None:
        with suppress(OSError, BadZipFile):
            if self.folder and (record := read_record(self._path(kind, key))).pop("version") <= FORMAT_VERSION:
                self.recalled.append(kind)
                return record
        return None

    def keep(self, kind: str, key: object, record: Record) -> None:
        if self.folder:
            with suppress(OSError):
                self.folder.mkdir(parents=True, exist_ok=True)
                write_record(self._path(kind, key), {"version": FORMAT_VERSION, **record})

    def remembered(self, kind: str, key: object, compute: Callable[[], Record]) -> Record:
        if (record := self.recall(kind, key)) is None:
            self.keep(kind, key, record := compute())
        return record

    def has(self, kind: str, key: object) -> bool:
        return self.folder is not None and self._path(kind, key).exists()

    def forget_unused(self) -> None:
        for path in set(self.folder.glob("*") if self.folder else ()) - self._used:
            path.unlink()

    def _path(self, kind: str, key: object) -> Path:
        assert self.folder is not None
        self._used.add(path := self.folder / f"{digest([kind, key])}.npz")
        return path


class ByFile(Protocol):
    """Sums over the training rows that read only the files whose share is not kept."""

    def __call__(self, rows: Rows) -> CellMoments:
        """The moments of the training cells."""

    def fold(
        self,
        rows: Rows,
        summarize: Callable[[Block], S],
        empty: S,
        purpose: str,
        key: object,
        pack: Callable[[S], Record],
        unpack: Callable[[Record], S | None],
    ) -> S:
        """Any other summary. `key` is all that it depends on but the rows."""


@dataclass(frozen=True, eq=False)
class Past:
    """What earlier runs of a job left for its rows."""

    unfinished: Journal = field(default_factory=Journal)
    """Of a run on these very rows that did not reach its end."""
    coefficients: Journal = field(default_factory=Journal)
    """Of the latest run, whose rows may have been others."""
    cell_moments: ByFile | None = None
    """Adds up the training cells' moments, reading only the files that are new."""
    lineage: tuple[str, ...] = ()
    """What has been done to the rows since they were encoded."""

    def after(self, change: str) -> Past:
        return replace(self, lineage=(*self.lineage, change))


def digest(key: object) -> str:
    """Of JSON values and arrays. Anything else counts by its repr."""
    text = json.dumps(key, sort_keys=True, default=lambda v: v.tolist() if hasattr(v, "tolist") else repr(v))
    return sha256(text.encode()).hexdigest()[:24]
