"""Writes tables as CSV or Parquet, whole or not at all."""

import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import IO, Any
from uuid import uuid4

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from fsspec.implementations.local import LocalFileSystem
from pyarrow import csv

from linfold.core.engine.resources import scratch_directory
from linfold.core.storage.records import atomic_write
from linfold.credentials import conceal, masked, secrets_in
from linfold.datasets.cells.text import is_text
from linfold.datasets.io.databases import is_database
from linfold.datasets.io.files import REQUEST_THREADS, File, is_web
from linfold.datasets.io.listing import connect
from linfold.errors import InputError, LinfoldError, UnavailableError

_FORMULA = r"^\s*(?:=.|[+\-@].*[(|!&^*/+\-=])"
_NUMBER = r"^\s*[+-]?[\d.,]+[eE][+-]?\d+\s*$"


@dataclass(frozen=True)
class Format:
    render: Callable[[pa.RecordBatch], tuple[Any, int]]
    """The work that any thread can do for a batch, and how many cells it had to escape."""
    writer: Callable[[IO[bytes], pa.Schema], AbstractContextManager[Callable[[Any], object]]]


def format_of(path: str | Path) -> Format:
    name = str(path).lower()
    if name.endswith((".parquet", ".pq")):
        return Format(_as_it_is, parquet_writer)
    for suffix, delimiter in ((".csv", ","), (".tsv", "\t")):
        for compression in (None, "gzip"):
            if name.endswith(suffix + (".gz" if compression else "")):
                render = partial(_render_csv, delimiter, compression)
                return Format(render, partial(_csv_writer, render))
    raise InputError(
        f"Cannot tell the format of {conceal(str(path))}. End its name with .csv, .tsv, .csv.gz or .parquet."
    )


@dataclass(frozen=True)
class Destination:
    """A place to write to, here or on a server."""

    location: str
    """For messages: without credentials."""
    system: Any = field(repr=False)
    path: str = field(repr=False)
    secrets: tuple[str, ...] = field(repr=False)

    @staticmethod
    def of(location: str) -> Destination:
        if is_web(location) or is_database(location):
            raise InputError(f"Cannot write to {conceal(location)}. Name a path, or a store such as s3://bucket/name.")
        system, path = connect(location)
        path = os.path.realpath(path) if isinstance(system, LocalFileSystem) else path.rstrip("/")
        return Destination(conceal(location), system, path, tuple(secrets_in(location)))

    @property
    def is_local(self) -> bool:
        return isinstance(self.system, LocalFileSystem)

    def holds(self, file: File) -> bool:
        path = os.path.realpath(file.path) if file.is_local else file.path
        return type(file.system) is type(self.system) and f"{path}/".startswith(f"{self.path}/")

    @contextmanager
    def created(self, path: str) -> Iterator[IO[bytes]]:
        self._make_folder(path)
        with self.system.open(path, "wb") as file:
            yield file
            if self.is_local:
                file.flush()
                os.fsync(file.fileno())

    def move(self, source: str, path: str) -> None:
        """A store of objects can only copy, and leaves the source for its caller to remove."""
        self._make_folder(path)
        (self.system.cp_file if self.system.async_impl else self.system.mv)(source, path)

    def remove(self, paths: Iterable[str]) -> None:
        with ThreadPoolExecutor(REQUEST_THREADS) as pool:
            list(pool.map(self.system.rm_file, paths))

    def remove_folder(self, path: str) -> None:
        """fsspec's own `rm` would take a name such as run[1] on a server for a pattern."""
        self.system.invalidate_cache()
        if self.system.async_impl:
            self.remove(self.system.find(path))
        else:
            self.system.rm(path, recursive=True)

    def _make_folder(self, path: str) -> None:
        if not self.system.async_impl:  # a store of objects has none, and would make a misspelt bucket
            self.system.makedirs(os.path.dirname(path), exist_ok=True)

    @contextmanager
    def explained(self) -> Iterator[None]:
        try:
            yield
        except LinfoldError, MemoryError:
            raise
        except Exception as error:
            if self.is_local and not isinstance(error, OSError):
                raise
            reason = masked(getattr(error, "strerror", None) or str(error), self.secrets).rstrip(".")
            is_wrong = isinstance(error, PermissionError | FileNotFoundError | NotADirectoryError | FileExistsError)
            kind = InputError if is_wrong else LinfoldError if self.is_local else UnavailableError
            raise kind(f"Cannot write {self.location}: {reason}.") from None


def replacing(path: str | Path) -> AbstractContextManager[IO[bytes]]:
    """A file that takes the place of `path` once the block has succeeded."""
    return _uploading(Destination.of(str(path))) if "://" in str(path) else _renaming(path)


@contextmanager
def _uploading(destination: Destination) -> Iterator[IO[bytes]]:
    """Through the scratch disk, since closing a file on a server would publish however much had been written."""
    folder, name = os.path.split(destination.path)
    draft, system = f"{folder}/.{name}.{uuid4().hex}", destination.system
    with destination.explained(), destination.created(draft):  # so that a wrong place fails before the work
        pass
    try:
        with tempfile.TemporaryDirectory(dir=scratch_directory()) as scratch:
            with _Explained(whole := Path(scratch, "whole"), "xb", scratch) as file:
                yield file  # type: ignore[misc]
            with destination.explained():
                system.put_file(str(whole), draft)
                destination.move(draft, destination.path)
    finally:
        with suppress(Exception):
            system.rm_file(draft)


@contextmanager
def _renaming(path: str | Path) -> Iterator[IO[bytes]]:
    final = Path(path).resolve()
    if final.is_dir() or not final.parent.is_dir():
        raise InputError(f"Cannot write {path}. Name a file in a folder that exists.")
    with atomic_write(final) as unfinished, _Explained(unfinished, "xb", str(path)) as file:
        yield file  # type: ignore[misc]


class _Explained:
    """A file whose own failures, and none of the reading that goes on around it, are put down to the disk."""

    closed = False

    def __init__(self, path: Path, mode: str, shown: str) -> None:
        self.shown = shown
        self.file = self._attempt(open, path, mode, 0)

    def __enter__(self) -> _Explained:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        with self.file:
            if failure is None:
                self._attempt(os.fsync, self.file.fileno())

    def write(self, data: Any) -> None:
        rest = memoryview(data).cast("B")
        while rest:
            rest = rest[self._attempt(self.file.write, rest) :]

    def _attempt(self, action: Callable[..., Any], *arguments: object) -> Any:
        try:
            return action(*arguments)
        except OSError as error:
            raise LinfoldError(
                f"Cannot write {self.shown}: {error.strerror}. Nothing was kept; free some space or choose "
                "another place."
            ) from None


def _as_it_is(batch: pa.RecordBatch) -> tuple[pa.RecordBatch, int]:
    return batch, 0


@contextmanager
def parquet_writer(file: IO[bytes], schema: pa.Schema) -> Iterator[Callable[[Any], object]]:
    repeating = [column.name for column in schema if not pa.types.is_floating(column.type)]
    with pq.ParquetWriter(file, schema, use_dictionary=repeating) as writer:
        yield writer.write


def _csv_writer(
    render: Callable[[pa.RecordBatch], tuple[Any, int]], file: IO[bytes], schema: pa.Schema
) -> AbstractContextManager[Callable[[Any], object]]:
    file.write(render(pa.record_batch([[name] for name in schema.names], schema.names))[0])
    return nullcontext(file.write)


def _render_csv(delimiter: str, compression: str | None, batch: pa.RecordBatch) -> tuple[pa.Buffer, int]:
    """Text that a spreadsheet would run as a formula gets an apostrophe, its mark for "this is text"."""
    columns, escaped, needs_quotes = [], 0, False
    for column, cells in zip(batch.schema, batch.columns, strict=True):
        if pa.types.is_nested(column.type) or pa.types.is_binary(column.type):
            raise InputError(f"CSV cannot hold the {column.type} values of {column.name!r}. Write Parquet.")
        if pa.types.is_boolean(column.type):
            cells = pc.if_else(cells, "True", "False")
        elif is_text(column.type):
            is_formula = pc.and_not(pc.match_substring_regex(cells, _FORMULA), pc.match_substring_regex(cells, _NUMBER))
            if count := pc.sum(is_formula).as_py():
                cells, escaped = pc.if_else(is_formula, pc.utf8_replace_slice(cells, 0, 0, "'"), cells), escaped + count
            needs_quotes |= bool(pc.any(pc.match_substring_regex(cells, f'["\r\n{delimiter}]')).as_py())
        columns.append(cells)
    sink = pa.BufferOutputStream()
    options = csv.WriteOptions(
        include_header=False, delimiter=delimiter, quoting_style="needed" if needs_quotes else "none"
    )
    csv.write_csv(pa.record_batch(columns, batch.schema.names), sink, options)
    text = sink.getvalue()
    return (text if compression is None else pa.compress(text, compression)), escaped  # gzip members may be joined
