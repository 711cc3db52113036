"""Finds a text table's header, the row that names the columns we want, and how its numbers are written."""

import csv
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice, takewhile
from statistics import mode
from typing import Any

import pyarrow as pa

from linfold.core.design.encoder import Dialect, ReadOptions
from linfold.datasets.cells.identifiers import is_id
from linfold.datasets.cells.notation import ANY_NUMBER, Notation, notation_of
from linfold.errors import InputError

HEADER_ROWS = 100
NOTATION_CELLS = 50_000

_DELIMITERS = ",;\t| "
_NUMBER = re.compile(ANY_NUMBER)
_FRACTION = re.compile(r"(?m)(?:^|,) *[+-]?(?:(?:0|\d{4,})?\.\d+|\d+\.(?:\d\d?|\d{4,})) *(?:,|\r?$)")
_UNKNOWN = Dialect()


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
    quote: str | None = '"'
    is_first: bool = True
    """Only titles come before it."""
    written: tuple[str, ...] = ()
    """Its cells as the file has them, if it has any."""
    numeric: tuple[int, ...] = ()
    """The columns in which most of the first rows have numbers."""
    is_quote_named: bool = False
    values: frozenset[tuple[int, str]] = frozenset()
    """The names that records hold too, each with its column: `male` may be a column and one of its levels."""


def is_unnamed(name: str) -> bool:
    return bool(re.fullmatch(r"\(column \d+\)", name))


def find_header(
    lines: Sequence[str],
    options: ReadOptions,
    wanted: Collection[str],
    target: Collection[str],
    location: str,
    trained: Dialect = _UNKNOWN,
) -> Header:
    given = {"\\t": "\t", "tab": "\t", "space": " "}.get(options.delimiter or "", options.delimiter)
    if given is not None and len(given.encode()) != 1:
        raise InputError(f"--delimiter takes one character, such as ';' or tab, not {given!r}.")
    if options.quote not in (None, "none") and (len(str(options.quote).encode()) != 1 or options.quote == given):
        raise InputError(f"--quote takes none, or one character that is not the delimiter, not {options.quote!r}.")
    names, text = {*wanted, *(options.columns or ())}, "".join(lines)
    delimiters = given or [mark for mark in _DELIMITERS if mark == "," or mark in text]
    quotes = {mark: options.quote or (trained.quote if mark == trained.delimiter else None) for mark in delimiters}
    headers = [
        _read_as(mark, None if quote == "none" else quote or '"', lines, options, names, target)
        for mark, quote in quotes.items()
    ]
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
            f"{location} has no header{missing}; its first row is {', '.join(header.names)[:200]!r}. Check the "
            "name, or name the columns of a file without a header with --columns."
        )
    return replace(header, is_quote_named=bool(quotes[header.delimiter]))


def _read_as(
    delimiter: str,
    quote: str | None,
    lines: Sequence[str],
    options: ReadOptions,
    wanted: set[str],
    target: Collection[str],
) -> Header:
    skipped = options.skip_rows or 0
    rows = [(cells, skipped + end) for cells, end in _rows(lines[skipped:], delimiter, quote, HEADER_ROWS)]
    if not rows:
        return Header((), delimiter, len(lines), 0, True, quote)
    body = [cells for cells, _ in rows[len(rows) // 2 :]]
    width, filled = mode(map(len, body)), mode(map(_filled, body))
    if (above := _above_row_names([cells for cells, _ in rows], width, wanted)) is not None:
        rows = [(["", *rows[above][0]], rows[above][1]), *rows[above + 1 :]]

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
    written = next((tuple(row) for row, last in rows if last == end and _filled(row) >= filled), ())
    records = [row for row, last in rows if last > end and len(row) == len(names)]
    counts = [sum(map(bool, map(_NUMBER.fullmatch, column))) for column in zip(*records[:10], strict=True)]
    numeric = tuple(index for index, count in enumerate(counts) if 2 * count > len(records[:10]))
    chosen = {*filter(None, written)}
    echoes = ([(index, cell) for index, cell in enumerate(row) if cell in chosen] for row in records)
    values = frozenset(echo for row in echoes if len(row) <= len(names) / 2 for echo in row)
    return Header(names, delimiter, end, named, fits, quote, end <= first[1], written, numeric, values=values)


def _above_row_names(rows: Sequence[Sequence[str]], width: int, wanted: set[str]) -> int | None:
    """R writes a header one field short, over rows that begin with their distinct names."""
    folded = set(map(str.casefold, wanted))
    above = next((index for index, row in enumerate(rows) if not folded.isdisjoint(map(str.casefold, row))), None)
    if above is None or len(rows[above]) != width - 1:
        return None
    records = list(takewhile(lambda row: len(row) == width, rows[above + 1 :]))
    names = {row[0] for row in records if not re.fullmatch(r"|[+-]?\d*[.,]\d+|-\d+", row[0])}
    if is_id(rows[above][0]) and len({row[1] for row in records if "." not in row[1]}) < len(records):
        return None  # the first field is that id, and the surplus lies elsewhere
    is_title = not records or not folded.isdisjoint(map(str.casefold, records[0]))
    return above if not is_title and len(names) == len(records) and any(row[-1] for row in records) else None


def _respelled(cells: Sequence[str], wanted: set[str]) -> list[str]:
    """A name that only one cell matches, and only in another case, stands for that cell."""
    absent = {name.casefold(): name for name in wanted.difference(cells)}
    folded = Counter(map(str.casefold, cells))
    return [absent.get(c.casefold(), c) if folded[c.casefold()] == 1 and c not in wanted else c for c in cells]


def _rows(lines: Sequence[str], delimiter: str, quote: str | None, limit: int) -> list[tuple[list[str], int]]:
    """The first rows that are not blank, each with the number of its last line."""
    composed = (unicodedata.normalize("NFC", line) for line in lines)
    trimmed = map(str.strip, composed) if delimiter == " " else composed
    quoting: dict[str, Any] = {"quotechar": quote} if quote and quote != delimiter else {"quoting": csv.QUOTE_NONE}
    reader, rows = csv.reader(trimmed, delimiter=delimiter, skipinitialspace=True, **quoting), []
    with suppress(csv.Error):  # the parser proper will name the line
        for row in islice((row for row in reader if any(map(str.strip, row))), limit):
            rows.append((list(map(str.strip, row)), reader.line_num))
    return rows


def _filled(cells: Sequence[str]) -> int:
    """The width of a row without its empty last cells."""
    return next((len(cells) - index for index, cell in enumerate(reversed(cells)) if cell), 0)


def find_notation(
    lines: Sequence[str], header: Header, decimal: str | None, wanted: Collection[str], trained: Dialect
) -> Notation:
    """The notation that most of the first numbers agree with."""
    if decimal is not None:
        return Notation.named(decimal)
    body, width = lines[header.lines :], max(len(header.names), 1)
    if header.delimiter == "," and width > 1 and (header.quote or '"') not in (text := "".join(body)):
        if _FRACTION.search(text[:NOTATION_CELLS]):  # spares most files the rest
            return Notation(is_shown=True, delimiter=",")
        if "." not in text:
            return Notation(delimiter=",")
    rows = _rows(body, header.delimiter, header.quote, NOTATION_CELLS // width + 1)
    cells = pa.array([cell for row, _ in rows if len(row) == width for cell in row], pa.string())
    notation = notation_of(cells, width, header.delimiter)
    if notation.is_shown and header.delimiter == trained.delimiter and trained.decimal not in (None, notation.decimal):
        # A version 1.2 in a column that the model does not read is too little to overrule it.
        used = [name in wanted for name in header.names]
        chosen = notation_of(cells.filter(used * (len(cells) // width)), max(sum(used), 1), header.delimiter)
        return chosen if chosen.is_shown else replace(notation, is_ambiguous=True)
    return notation
