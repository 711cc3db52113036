"""Finds a text table's header, the row that names the columns we want, and how its numbers are written."""

from __future__ import annotations

import csv
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from statistics import mode

import pyarrow as pa

from linfold.core.model.encoder import ReadOptions
from linfold.datasets.cells import ANY_NUMBER, Notation, matches, tidy
from linfold.errors import InputError

HEADER_ROWS = 100
NOTATION_CELLS = 50_000

_DELIMITERS = ",;\t| "
_NUMBER = re.compile(ANY_NUMBER)


@dataclass(frozen=True)
class Header:
    names: tuple[str, ...]
    delimiter: str
    lines: int
    """How many lines come before the first record."""
    named: int
    """How many of the wanted names it holds."""
    fits: bool
    """It is as wide as the rows below it."""


def is_unnamed(name: str) -> bool:
    return bool(re.fullmatch(r"\(column \d+\)", name))


def find_header(
    lines: Sequence[str], options: ReadOptions, wanted: Collection[str], target: Collection[str], location: str
) -> Header:
    given = {"\\t": "\t", "tab": "\t", "space": " "}.get(options.delimiter or "", options.delimiter)
    if given is not None and len(given.encode()) != 1:
        raise InputError(f"--delimiter takes one character, such as ';' or tab, not {given!r}.")
    names, text = {*wanted, *(options.columns or ())}, "".join(lines)
    delimiters = given or [mark for mark in _DELIMITERS if mark == "," or mark in text]
    headers = [_read_as(delimiter, lines, options, names, target) for delimiter in delimiters]
    # Spaces also lie between the words of titles and names, so they must do better than any other.
    header = max(
        (h for h in headers if given or h.delimiter != " " or h.fits),
        key=lambda h: (h.named, h.fits, h.delimiter != " ", len(h.names)),
    )
    if options.columns and not header.named and not header.fits:
        raise InputError(
            f"--columns gives {len(options.columns)} names, but the rows of {location} have another number "
            "of fields. Give one name for each field, and --delimiter if it is unusual."
        )
    if not header.named and not options.columns and any(map(_NUMBER.fullmatch, header.names)):
        missing = f" that names {next(iter(wanted))!r}" if wanted else ""
        raise InputError(
            f"{location} has no header{missing}; its first row is {', '.join(header.names)[:200]}. Check the "
            "name, or name the columns of a file without a header with --columns."
        )
    return header


def _read_as(
    delimiter: str, lines: Sequence[str], options: ReadOptions, wanted: set[str], target: Collection[str]
) -> Header:
    skipped = options.skip_rows or 0
    rows = [(cells, skipped + end) for cells, end in _rows(lines[skipped:], delimiter, HEADER_ROWS)]
    if not rows:
        return Header((), delimiter, len(lines), 0, True)
    body = [cells for cells, _ in rows[len(rows) // 2 :]]
    width, filled = mode(map(len, body)), mode(map(_filled, body))

    # Titles and notes above the header are narrower than the table, and records below it hold numbers.
    first = next(row for row in rows if _filled(row[0]) >= filled) if options.skip_rows is None else rows[0]
    candidates = [row for row in rows if row is first or not any(map(_NUMBER.fullmatch, row[0]))]
    cells, end = max(
        candidates if options.skip_rows is None else [first],
        key=lambda row: (len(wanted.intersection(row[0])), _filled(row[0]) >= filled, -row[1]),
    )
    if end == first[1] or wanted.isdisjoint(cells):
        cells, end = _respelled(first[0], wanted), first[1]
    named = len(wanted.intersection(cells))
    if options.columns and 2 * named <= len(options.columns):
        cells, named = list(options.columns), 0
        if width == len(cells) - len(target) and (width > 1 or delimiter == ","):  # new rows to predict
            cells = [name for name in cells if name not in target]
        titles = [end for row, end in rows if _filled(row) == 1 < filled and end < first[1]]
        end = max(titles, default=skipped) if options.skip_rows is None else skipped

    # A delimiter at the end of the header, or of the rows, adds an empty column.
    fits = max(_filled(cells), filled) <= min(len(cells), width)
    if fits:
        cells = (cells + [""] * width)[:width]
    names = tuple(cell or f"(column {index + 1})" for index, cell in enumerate(cells))
    return Header(names, delimiter, end, named, fits)


def _respelled(cells: Sequence[str], wanted: set[str]) -> list[str]:
    """A name that only one cell matches, and only in another case, stands for that cell."""
    absent = {name.casefold(): name for name in wanted.difference(cells)}
    folded = Counter(map(str.casefold, cells))
    return [absent.get(c.casefold(), c) if folded[c.casefold()] == 1 and c not in wanted else c for c in cells]


def _rows(lines: Sequence[str], delimiter: str, limit: int) -> list[tuple[list[str], int]]:
    """The first rows that are not blank, each with the number of its last line."""
    composed = (unicodedata.normalize("NFC", line) for line in lines)
    trimmed = map(str.strip, composed) if delimiter == " " else composed
    reader, rows = csv.reader(trimmed, delimiter=delimiter, skipinitialspace=True), []
    with suppress(csv.Error):  # the parser proper will name the line
        for row in islice((row for row in reader if any(map(str.strip, row))), limit):
            rows.append((list(map(str.strip, row)), reader.line_num))
    return rows


def _filled(cells: Sequence[str]) -> int:
    """The width of a row without its empty last cells."""
    return next((len(cells) - index for index, cell in enumerate(reversed(cells)) if cell), 0)


def find_notation(lines: Sequence[str], header: Header, decimal: str | None) -> Notation:
    """The notation that most of the first numbers agree with."""
    if decimal is not None:
        if decimal not in (".", ","):
            raise InputError(f"--decimal takes '.' or ',', not {decimal!r}.")
        return Notation(decimal, grouped=True)
    body, width = lines[header.lines :], max(len(header.names), 1)
    if header.delimiter == "," and '"' not in "".join(body):
        return Notation()
    rows = [row for row, _ in _rows(body, header.delimiter, NOTATION_CELLS // width + 1) if len(row) == width]
    return notation_of(rows, width, header.delimiter)


def notation_of(rows: Sequence[Sequence[str]], width: int, delimiter: str) -> Notation:
    cells = tidy(pa.array([cell for row in rows for cell in row], pa.string()), ())
    point, comma, grouped_point, grouped_comma = (
        matches(cells, Notation(mark, grouped).pattern).reshape(-1, width) for grouped in (False, True) for mark in ".,"
    )
    points, commas = (grouped_point & ~grouped_comma).sum(), (grouped_comma & ~grouped_point).sum()
    if not points and not commas:
        # 1,234 may always be a thousand. So may 1.234 beside whole numbers, where semicolons are the custom.
        has_whole, has_point = (point & comma).any(axis=0), (point & ~comma).any(axis=0)
        is_doubtful = (comma & ~point).any() or (delimiter == ";" and (has_whole & has_point).any())
        return Notation(is_doubtful=bool(is_doubtful))
    mark, plain, grouped = (",", comma, grouped_comma) if commas > points else (".", point, grouped_point)
    # A few such numbers are more likely to be pasted from elsewhere than to be the file's style.
    return Notation(mark, grouped=bool(((grouped & ~plain).sum(axis=0) > plain.sum(axis=0)).any()))
