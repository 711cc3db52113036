"""Reads a column's cells as dates, times of day or durations."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from linfold.datasets.cells.text import NUMBER_MARKERS, BadCell, matches, parsed, tidy

MICROSECONDS_A_DAY = 86_400e6
_MONTH = "(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\\.?"
_DAYS = (
    r"\d{4}[-/.]\d\d?[-/.]\d\d?",
    r"\d\d?[-/.]\d\d?[-/.]\d{4}",
    r"\d\d?/\d\d?/\d\d",
    rf"\d\d?[- ]{_MONTH}[- ]\d{{2,4}}",
    rf"{_MONTH} \d\d?,? \d{{4}}",
)
_CLOCK = (
    r"(?:(?P<days>\d+) days?,? )?(?P<hours>\d{1,3}):(?P<minutes>[0-5]\d)(?::(?P<seconds>[0-5]\d(?:\.\d+)?))?"
    r"\pZ?(?:(?P<half>[AaPp])\.?[Mm]\.?|h|Uhr)?"
)
ANY_TIME = rf"(?:{'|'.join(_DAYS)})(?:[T ,]+\d\d?:.*)?|{_CLOCK}"


def to_days(cells: pa.Array, na_values: Sequence[str]) -> pa.Array:
    """Days since 1970, where no zone means UTC. A time of day counts from midnight."""
    moments = _microseconds(cells, na_values)
    for value in na_values if pa.types.is_temporal(cells.type) else ():
        with suppress(BadCell):
            moments = pc.if_else(pc.equal(moments, _microseconds(pa.array([value]), ())[0]), None, moments)
    return pc.divide(moments.cast(pa.float64(), safe=False), MICROSECONDS_A_DAY)


def to_moments(text: pa.Array, na_values: Sequence[str]) -> pa.Array:
    """Timestamps in UTC, or times of day."""
    is_clock = matches(tidy(text, (*NUMBER_MARKERS, *na_values)).drop_null()[:1], _CLOCK).any()
    return _microseconds(text, na_values).cast(pa.time64("us") if is_clock else pa.timestamp("us"))


def plain_times(text: pa.Array) -> pa.Array:
    """One spelling for each time, without its trailing zeros. Dates with the year last stay as they are."""
    try:
        spelled = _microseconds(text, ()).cast(pa.timestamp("us")).cast(pa.string())
    except BadCell:
        return text
    surplus = r"^1970-01-01 |(:00)?\.0+$" if matches(text, _CLOCK).any() else r"( 00:00)?(:00)?\.0+$"
    is_long = matches(text, _CLOCK) & ~matches(spelled, "1970-01-01 .*")  # a duration of a day or more
    return pc.if_else(is_long, text, pc.replace_substring_regex(spelled, surplus, ""))


def _microseconds(cells: pa.Array, na_values: Sequence[str]) -> pa.Array:
    kind, types = cells.type, pa.types
    if types.is_time(kind) or types.is_duration(kind):
        return cells.cast((pa.time64 if types.is_time(kind) else pa.duration)("us"), safe=False).cast(pa.int64())
    if not (types.is_timestamp(kind) or types.is_date(kind)):
        text = tidy(cells, (*NUMBER_MARKERS, "NaT", *na_values))
        if matches(text.drop_null()[:1], _CLOCK).any():
            return _parse_clocks(text)
        cells = _parse_dates(text)
    return cells.cast(pa.timestamp("us", getattr(cells.type, "tz", None)), safe=False).cast(pa.int64())


def _parse_clocks(text: pa.Array) -> pa.Array:
    found = pc.extract_regex(text, f"^{_CLOCK}$")
    if found.null_count > text.null_count:
        row = pc.index(pc.and_(found.is_null(), text.is_valid()), True).as_py()
        raise BadCell(row, "is not a time of day like the others. Write times like 14:05 or 2:05 PM")
    *numbers, half = (part.fill_null("") for part in found.flatten())
    days, hours, minutes, seconds = (pc.utf8_lpad(part, 1, "0").cast(pa.float64()).to_numpy() for part in numbers)
    hours = np.where(matches(half, "."), hours % 12 + 12 * matches(half, "[Pp]"), hours)
    microseconds = np.round(1e6 * (((24 * days + hours) * 60 + minutes) * 60 + seconds)).astype(np.int64)
    return pa.array(microseconds, mask=text.is_null().to_numpy(zero_copy_only=False))


def _parse_dates(text: pa.Array) -> pa.Array:
    """Most columns are in ISO 8601 throughout, and respelling a cell takes many times as long as reading it."""
    kind = pa.timestamp("us", "UTC")
    for plain in (pa.timestamp("us"), kind):
        if (moments := parsed(text, plain)) is not None:
            return moments
    for pattern, replacement in (
        (r"^(\d{4})/(\d\d)/", r"\1-\2-"),
        (r"^(\d{4}-\d\d)$", r"\1-01"),
        (r"^(\d{4}-\d\d-\d\d)$", r"\1T00:00"),
        (r"(\.\d{6})\d+", r"\1"),
        (r"([T ]\d\d[\d:.]*)(?: ?UTC)?$", r"\1Z"),
    ):
        text = pc.replace_substring_regex(text, pattern, replacement)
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
