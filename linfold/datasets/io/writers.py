"""Writes tables as CSV or Parquet, whole or not at all."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pyarrow import csv

from linfold.core.storage.records import atomic_write
from linfold.credentials import conceal
from linfold.datasets.cells.text import is_text
from linfold.errors import InputError, LinfoldError

_FORMULA = r"^\s*(?:=.|[+\-@].*[(|!&^*/+\-=])"
_NUMBER = r"^\s*[+-]?[\d.,]+[eE][+-]?\d+\s*$"


@dataclass(frozen=True)
class Format:
    render: Callable[[pa.RecordBatch], tuple[Any, int]]
    """The work that any thread can do for a batch, and how many cells it had to escape."""
    writer: Callable[[IO[bytes], pa.Schema], AbstractContextManager[Callable[[Any], object]]]


def format_of(path: str | Path) -> Format:
    name = str(path).lower()
    if "://" in name:
        raise InputError(f"Cannot write to {conceal(str(path))}: only a local file can be replaced whole.")
    if name.endswith((".parquet", ".pq")):
        return Format(_as_it_is, _parquet_writer)
    for suffix, delimiter in ((".csv", ","), (".tsv", "\t")):
        for compression in (None, "gzip"):
            if name.endswith(suffix + (".gz" if compression else "")):
                render = partial(_render_csv, delimiter, compression)
                return Format(render, partial(_csv_writer, render))
    raise InputError(f"Cannot tell the format of {path}. End its name with .csv, .tsv, .csv.gz or .parquet.")


@contextmanager
def replacing(path: str | Path) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` once the block has succeeded."""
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
def _parquet_writer(file: IO[bytes], schema: pa.Schema) -> Iterator[Callable[[Any], object]]:
    repeating = [field.name for field in schema if not pa.types.is_floating(field.type)]
    with pq.ParquetWriter(file, schema, use_dictionary=repeating) as writer:
        yield writer.write_batch


def _csv_writer(
    render: Callable[[pa.RecordBatch], tuple[Any, int]], file: IO[bytes], schema: pa.Schema
) -> AbstractContextManager[Callable[[Any], object]]:
    file.write(render(pa.record_batch([[name] for name in schema.names], schema.names))[0])
    return nullcontext(file.write)


def _render_csv(delimiter: str, compression: str | None, batch: pa.RecordBatch) -> tuple[pa.Buffer, int]:
    """Text that a spreadsheet would run as a formula gets an apostrophe, its mark for "this is text"."""
    columns, escaped, needs_quotes = [], 0, False
    for field, cells in zip(batch.schema, batch.columns, strict=True):
        if pa.types.is_nested(field.type) or pa.types.is_binary(field.type):
            raise InputError(f"CSV cannot hold the {field.type} values of {field.name!r}. Write Parquet.")
        if pa.types.is_boolean(field.type):
            cells = pc.if_else(cells, "True", "False")
        elif is_text(field.type):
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
