"""What a column holds, as its type or its first rows show."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import pyarrow as pa
import pyarrow.compute as pc

from linfold.datasets.cells.notation import ANY_NUMBER, QUANTITY, SYMBOL, quantities, unit_key, without_accounting
from linfold.datasets.cells.numbers import are_numbers
from linfold.datasets.cells.text import BOOLEAN, INFINITY, NUMBER_MARKERS, is_text, matches, tidy
from linfold.datasets.cells.times import ANY_TIME
from linfold.datasets.io.table import Table

SAMPLE_ROWS = 10_000
SAMPLE_CELLS = 500_000
FEW_LEVELS = 20
FEW_UNITS = 5
FEW_CODES = 100
"""Up to so many values such as 12A or RM101 are taken for codes, since levels then do little harm."""

Kind = Literal["number", "digits", "boolean", "text", "code", "time", "blank", "unusable"]
"""Digits are whole numbers that a number would respell: 007, or those too long for a float.
Codes are whole numbers that a format with types has stored as text, as it would postcodes."""

_MONEY = rf"\(?[+\-−]?{SYMBOL}?\pZ?{ANY_NUMBER}\pZ?(?:{SYMBOL}|-)?\)?|\p{{Nd}}[\p{{Nd}}.．]*"
_DIGITS = r"0\d+|\d{16,}"
_LABEL = r"0\d+\D*|.*\d(?i:xx+|st|nd|rd|th)|[12]\d\d0s"
"""Like 007A, a masked postcode 100xx, 3rd and 1990s, which only look like quantities."""
_COMMON_UNIT = r"(?i:[kcm]m|[km]g|[md]l|lbs?|oz|ft|[kmgt]b|kwh?|[kmg]?hz|cc|hp|ms|min|hrs?|yrs?|mph|°[cf]?)|[gmhl℃\"″]"
_PLAIN_PREFIX = rf"[(+\-−]*(?:{SYMBOL}|[A-Za-z]+\.?\pZ|[A-Z]{{3}}|Rs\.).*"


@dataclass(frozen=True)
class FirstRows:
    """The first cells of some columns, as text, without those that are missing."""

    cells: dict[str, pa.Array]
    is_whole: bool
    """They are all the rows."""

    @staticmethod
    def of(table: Table, names: Sequence[str], later: Mapping[str, str]) -> FirstRows:
        """How many rows are read depends on the table alone. `later` adds a cell from further on."""
        if not names:
            return FirstRows({}, False)
        left = min(SAMPLE_ROWS, max(SAMPLE_CELLS // len(names), 100))
        markers = (*NUMBER_MARKERS, *(table.options.na_values or ()))
        cells: dict[str, list[pa.Array]] = {
            name: [tidy(pa.array([later.get(name)], pa.string()), ()).drop_null()] for name in names
        }
        for batch in (batch for piece in table.scan(names) for batch in piece.read_here()):
            for name in names:
                cells[name].append(tidy(batch[name][:left], markers).drop_null())
            left -= len(batch)
            if left < 0:
                break
        return FirstRows({name: pa.concat_arrays(parts) for name, parts in cells.items()}, left >= 0)


def value_type(kind: pa.DataType) -> pa.DataType:
    return kind.value_type if pa.types.is_dictionary(kind) else kind


def typed_kind(stored: Sequence[pa.DataType]) -> Kind | None:
    """None for text, which may spell anything."""
    types = pa.types
    kinds = [value_type(kind) for kind in stored if not types.is_null(kind)]
    if not kinds or any(map(is_text, kinds)):
        return None
    if all(map(types.is_boolean, kinds)):
        return "boolean"
    if all(types.is_temporal(kind) and not types.is_interval(kind) for kind in kinds):
        return "time"
    tests = (types.is_integer, types.is_floating, types.is_decimal, types.is_boolean)
    return "number" if all(any(test(kind) for test in tests) for kind in kinds) else "unusable"


def spelled_kind(cells: pa.Array, is_untyped: bool, is_target: bool) -> tuple[Kind, str]:
    """The kind, and any unit. Text that is mostly numbers counts as numbers, so that a stray word is an error."""
    if not len(cells):
        return "blank", ""

    def share(pattern: str) -> float:
        return float(matches(cells, pattern).mean())

    if is_untyped and are_numbers(cells):
        return "digits" if share(_DIGITS) and share(r"\d+") == 1 else "number", ""
    if share(r"\P{Nd}*") >= 0.5 > share(INFINITY):  # words, which spares them every other pattern
        return "boolean" if is_untyped and share(BOOLEAN) == 1 else "text", ""
    if share(ANY_TIME) > 0.5:
        # A few values may be classes, or ratios such as 70:30 and 1:10.
        is_label = share(r"\d+:\d+") == 1 and (is_target or share(r"([01]\d|2[0-3]):[0-5]\d") < 1)
        return "text" if is_label and pc.count_distinct(cells).as_py() <= FEW_LEVELS else "time", ""
    if not is_untyped and share(r"[+-]?\d+") == 1:
        return "code", ""
    cells = without_accounting(cells)
    if share(f"{INFINITY}|{_MONEY}") > 0.5 or (share(QUANTITY) > 0.9 and _are_quantities(cells, is_target)):
        units = Counter(quantities(cells.filter(~matches(cells, r"0([.,]0*)?")))["unit"].drop_null().to_pylist())
        is_bare = 2 * units[""] >= units.total()
        return "number", "" if is_bare else max(sorted(filter(None, units)), key=units.__getitem__)
    return "text", ""


def _are_quantities(cells: pa.Array, is_target: bool) -> bool:
    """Numbers with a word. They may instead be levels, such as 4G, 2 weeks beside 1 month, or the seat 12A."""
    parts = quantities(cells)
    units = {unit_key(unit) for unit in pc.unique(parts["unit"]).drop_null().to_pylist() if unit}
    if matches(cells, _LABEL).any() or len(units) > FEW_UNITS:
        return False
    is_plain = matches(parts["gap"], ".+") | matches(parts["suffix"], _COMMON_UNIT) | matches(cells, _PLAIN_PREFIX)
    distinct, has_fraction = pc.count_distinct(cells).as_py(), matches(parts["number"], r".*[.,].*").any()
    if distinct > FEW_LEVELS:
        is_scaled = len(units) > 1 and units <= set("kKMB")
        return bool((len(units) == 1 and distinct > FEW_CODES) or is_scaled or is_plain.any() or has_fraction)
    is_plain |= matches(cells, "0") | (matches(parts["prefix"], ".+") & has_fraction)
    return not is_target and len(units) == 1 and bool(is_plain.all())
