"""Reads a column's cells as numbers, times or levels, whether its source holds types or only text."""

from __future__ import annotations

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from linfold.core.jit import kernel
from linfold.core.types import Ints, Mask

MARKERS = ("NA", "N/A", "n/a", "NaN", "nan", "NULL", "null", "?", "#N/A", "<NA>", "\\N")
"""Spellings of a missing value, besides a blank."""
NUMBER_MARKERS = (*MARKERS, "None", "none", "na", "Null")
"""These are ordinary words in a column of text."""

_EXPONENT = r"(?:[eE][+-]?\d+)?"
_THOUSAND_OR_FRACTION = r"[+-]?[1-9]\d{0,2}[.,]\d{3}"
_PLAIN_OR_HUGE = r"0|-?[1-9]\d*|.*[eE][+-]?\d{3,}"
_SPACES = " '’\u00a0\u202f"
_MICROSECONDS_A_DAY = 86_400e6


class BadCell(Exception):
    """A cell that cannot be read. Whoever knows the file and the column turns it into a message."""

    def __init__(self, row: int, complaint: str) -> None:
        self.row, self.complaint = row, complaint


@dataclass(frozen=True)
class Notation:
    """How a text file writes numbers."""

    decimal: str = "."
    grouped: bool = False
    """Thousands may be set apart, as in 1,234.5 or 1.234,5."""
    is_doubtful: bool = False
    """The first numbers did not show whether 1,234 or 1.234 is a thousand, so neither is accepted."""

    @property
    def separators(self) -> str:
        return f"[{',' if self.decimal == '.' else '.'}{_SPACES}]"

    @property
    def pattern(self) -> str:
        whole = rf"(?:\d+|[1-9]\d{{0,2}}(?:{self.separators}\d{{3}})+)" if self.grouped else r"\d+"
        return rf"[+\-−]?(?:{whole}(?:[{self.decimal}]\d*)?|[{self.decimal}]\d+){_EXPONENT}"


ANY_NUMBER = f"(?:{Notation('.', True).pattern}|{Notation(',', True).pattern})"
BOOLEAN = "(?i:true|false)"
INFINITY = "[+-]?(?i:inf|infinity)"


@dataclass(frozen=True, eq=False)
class Coded:
    """Text cells as indices into `values`, which may repeat. A missing cell has −1."""

    codes: Ints
    values: pa.Array

    def __getitem__(self, rows: Mask | slice) -> Coded:
        return Coded(self.codes[rows], self.values)

    @property
    def nbytes(self) -> int:
        return int(self.codes.nbytes + self.values.nbytes)

    def counts(self, missing: str) -> Counter[str]:
        rows = _count(self.codes, len(self.values) + 1).tolist()
        counts: Counter[str] = Counter()
        for value, count in zip([*self.values.to_pylist(), missing], rows, strict=True):
            if count:
                counts[value] += count
        return counts

    def places(self, known: pa.Array, unknown: int, missing: int) -> Ints:
        """The position in `known` of each of the values, and last that of a missing one."""
        return np.append(pc.index_in(self.values, known).fill_null(unknown).to_numpy(), missing)

    def recoded(self, places: Ints, out: Ints | None = None) -> Ints:
        """Each cell's entry of `places`."""
        out = np.empty(len(self.codes), np.int32) if out is None else out
        _recode(self.codes, places.astype(np.int32), out)
        return out


# NumPy's own `bincount` and `take` first widen the codes, which takes longer than the work.
# A missing cell's code, −1, indexes the last entry.
@kernel
def _count(codes: Ints, size: int) -> Ints:
    counts = np.zeros(size, np.int64)
    for code in codes:
        counts[code] += 1
    return counts


@kernel
def _recode(codes: Ints, places: Ints, out: Ints) -> None:
    for row, code in enumerate(codes):
        out[row] = places[code]


def is_text(kind: pa.DataType) -> bool:
    types = pa.types
    return bool(types.is_string(kind) or types.is_large_string(kind) or types.is_string_view(kind))


def matches(text: pa.Array, pattern: str) -> Mask:
    found = pc.match_substring_regex(text, f"^(?:{pattern})$").fill_null(False)
    return found.to_numpy(zero_copy_only=False)  # type: ignore[no-any-return]


def are_numbers(text: pa.Array) -> bool:
    """Whether all are plain numbers, which is far quicker to learn than any pattern."""
    with suppress(pa.ArrowInvalid):
        text[:16].cast(pa.float64())  # Arrow goes on to the end after a failure, and slowly
        text.cast(pa.float64())
        return True
    return False


def tidy(cells: pa.Array, markers: Sequence[str]) -> pa.Array:
    """As text without padding, where blanks and `markers` are null."""
    text = pc.utf8_trim_whitespace(cells.cast(pa.string()))
    return pc.if_else(pc.is_in(text, pa.array(["", *markers])), None, text)


def to_numbers(cells: pa.Array, notation: Notation, na_values: Sequence[str]) -> pa.Array:
    """As float64, where a missing value is null or NaN."""
    if pa.types.is_dictionary(cells.type):
        cells = cells.dictionary_decode()
    if is_text(cells.type) or pa.types.is_temporal(cells.type):
        cells = _parse_numbers(cells.cast(pa.string()), notation, na_values)
    elif pa.types.is_decimal(cells.type):
        cells = cells.cast(pa.string()).cast(pa.float64())  # a direct cast is not correctly rounded
    elif cells.type != pa.float64():
        cells = cells.cast(pa.float64(), safe=False)
    if codes := [float(value) for value in na_values if re.fullmatch(r"[+-]?\d+\.?\d*", value)]:
        cells = pc.if_else(pc.is_in(cells, pa.array(codes)), None, cells)
    return cells


def _parse_numbers(text: pa.Array, notation: Notation, na_values: Sequence[str]) -> pa.Array:
    """Each step costs about as much as the parse itself, so clean columns leave early."""
    if notation.is_doubtful and (doubtful := matches(tidy(text, ()), _THOUSAND_OR_FRACTION)).any():
        remedy = "Name the decimal mark with --decimal . or --decimal ,"
        raise BadCell(int(doubtful.argmax()), f"could be a fraction or in the thousands. {remedy}")
    if notation.decimal == ".":
        with suppress(pa.ArrowInvalid):
            return text.cast(pa.float64())
    text = tidy(text, (*NUMBER_MARKERS, *na_values))
    if notation.decimal == ".":
        with suppress(pa.ArrowInvalid):
            return text.cast(pa.float64())
    if (row := _first_unlike(text, f"{notation.pattern}|{BOOLEAN}|{INFINITY}")) is not None:
        raise BadCell(row, _why_not_a_number(text[row].as_py(), notation))
    if notation.grouped:
        text = pc.replace_substring_regex(text, notation.separators, "")
    text = pc.ascii_lower(text)
    for old, new in ((notation.decimal, "."), ("−", "-"), ("true", "1"), ("false", "0")):
        text = pc.replace_substring(text, old, new)
    return text.cast(pa.float64())


def _why_not_a_number(cell: str, notation: Notation) -> str:
    if re.fullmatch(ANY_NUMBER, cell, re.ASCII):
        mark = "point" if notation.decimal == "." else "comma"
        return (
            f"is not written like the file's other numbers, which have a decimal {mark}. Write them all "
            "alike, or name the decimal mark with --decimal, which also lets thousands be set apart"
        )
    return (
        "is not a number. Correct it, or list it in --na-values if it means missing, or name the column "
        "in --categorical if it holds levels"
    )


def to_days(cells: pa.Array, na_values: Sequence[str]) -> pa.Array:
    """Dates and times as days since 1970. One without a zone counts as UTC."""
    if not (pa.types.is_timestamp(cells.type) or pa.types.is_date(cells.type)):
        cells = _parse_times(tidy(cells, (*NUMBER_MARKERS, "NaT", *na_values)))
    moments = cells.cast(pa.timestamp("us", getattr(cells.type, "tz", None)), safe=False)
    return pc.divide(moments.cast(pa.int64()).cast(pa.float64(), safe=False), _MICROSECONDS_A_DAY)


def _parse_times(text: pa.Array) -> pa.Array:
    for pattern, replacement in (
        (r"^(\d{4})/(\d\d)/", r"\1-\2-"),
        (r"^(\d{4}-\d\d)$", r"\1-01"),
        (r"^(\d{4}-\d\d-\d\d)$", r"\1T00:00"),
        (r"(\.\d{6})\d+", r"\1"),
        (r"([T ]\d\d:[\d:.]+)(?: ?UTC)?$", r"\1Z"),
    ):
        text = pc.replace_substring_regex(text, pattern, replacement)
    kind = pa.timestamp("us", "UTC")
    with suppress(pa.ArrowInvalid):
        return text.cast(kind)
    for row, cell in enumerate(text):
        try:
            cell.cast(kind)
        except pa.ArrowInvalid:
            raise BadCell(
                row, "is not a date with the year first. Write times like 2026-01-31 or 2026-01-31 14:05"
            ) from None
    raise AssertionError("some cell failed to parse")


def to_levels(cells: pa.Array, markers: Sequence[str], numbers: Notation | None = None) -> Coded:
    """Levels match as trimmed, composed Unicode; given a notation, those that are numbers match by value."""
    if pa.types.is_floating(cells.type):
        cells = pc.if_else(pc.is_nan(cells), None, cells)
    coded = cells if pa.types.is_dictionary(cells.type) else cells.dictionary_encode()
    values = tidy(coded.dictionary, markers)
    if not pc.all(pc.string_is_ascii(values), min_count=0).as_py():
        values = pa.array([v and unicodedata.normalize("NFC", v) for v in values.to_pylist()], pa.string())
    if numbers is not None and not pa.types.is_integer(coded.dictionary.type):
        is_odd = pa.array(matches(values, f"{numbers.pattern}|{BOOLEAN}") & ~matches(values, _PLAIN_OR_HUGE))
        plain = [_plain_number(value, numbers) for value in values.filter(is_odd).to_pylist()]
        values = pc.replace_with_mask(values, is_odd, pa.array(plain, pa.string()))
    codes = (coded.indices.cast(pa.int32()).fill_null(-1) if coded.null_count else coded.indices).to_numpy()
    if codes.min(initial=0) < -1 or (len(codes) and int(codes.max()) >= len(values)):  # compiled loops index by them
        raise pa.ArrowInvalid("A code has no level.")
    if not values.null_count:
        return Coded(codes.astype(np.int32), values)
    renumbered = np.where(values.is_null().to_numpy(zero_copy_only=False), -1, np.arange(len(values)))
    return Coded(np.append(renumbered, -1).astype(np.int32).take(codes), values.fill_null(""))


def _plain_number(value: str, notation: Notation) -> str:
    if value.isalpha():
        return value.lower()
    digits = re.sub(notation.separators, "", value).replace(notation.decimal, ".").replace("−", "-")
    plain = format(Decimal(digits), "f")
    return plain.rstrip("0").rstrip(".") if "." in plain else plain


def _first_unlike(text: pa.Array, pattern: str) -> int | None:
    row = pc.index(pc.match_substring_regex(text, f"^(?:{pattern})$"), False).as_py()
    return None if row < 0 else int(row)
