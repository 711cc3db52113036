"""Reads a column's cells as numbers, whether its source holds types or only text."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from linfold.datasets.cells.notation import ANY_NUMBER, THOUSAND_OR_FRACTION, Notation, quantities, unit_key
from linfold.datasets.cells.text import (
    BOOLEAN,
    INFINITY,
    NUMBER_MARKERS,
    BadCell,
    decoded,
    is_text,
    matches,
    parsed,
    tidy,
)

_AS_LEVELS = "name the column in --categorical if it holds levels"


def are_numbers(text: pa.Array) -> bool:
    return parsed(text, pa.float64()) is not None


def to_numbers(
    cells: pa.Array, notation: Notation, na_values: Sequence[str], unit: str = "", needs_unit: bool = False
) -> pa.Array:
    """As float64, where a missing value is null or NaN. Text has `unit` in every cell or, unless it needs it, none."""
    cells = decoded(cells)
    codes = missing_codes(na_values, cells.type)
    if is_text(cells.type) or pa.types.is_temporal(cells.type):
        cells = cells.cast(pa.string())
        if unit:
            cells = tidy(cells, (*NUMBER_MARKERS, *na_values))
            if unit == "%" and notation.is_sheet and (is_bare := matches(cells, r"-?\d*[.,]?\d*[1-9]\d*")).any():
                remedy = "Save the sheet as CSV, which writes percentages with their sign"
                raise BadCell(int(is_bare.argmax()), f"could be a percentage or its hundredth. {remedy}")
            cells = _without_unit(cells, unit, needs_unit, (0.0, *codes))
        cells = _parse(cells, notation, na_values)
    elif pa.types.is_decimal(cells.type):
        cells = cells.cast(pa.string()).cast(pa.float64())  # a direct cast is not correctly rounded
    elif cells.type != pa.float64():
        cells = cells.cast(pa.float64(), safe=False)
    return pc.if_else(pc.is_in(cells, pa.array(codes)), None, cells) if codes else cells


def missing_codes(na_values: Sequence[str], kind: pa.DataType) -> list[float]:
    """The numbers among them, also as a narrower float rounds them."""
    codes: list[float] = []
    for value in (value for value in na_values if not re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", value)):
        with suppress(ValueError), np.errstate(over="ignore"):
            code = float(value.replace("−", "-").replace(",", "."))
            # A column may have been float32 once. But 999999999 rounds to a billion, which could be a value.
            stored = np.float64 if code.is_integer() and abs(code) < 2**53 else np.float32
            rounded = float((kind.to_pandas_dtype() if kind in (pa.float16(), pa.float32()) else stored)(code))
            codes += [code, rounded] if np.isfinite(rounded) and rounded else [code]
    return codes


def _without_unit(text: pa.Array, unit: str, needs_unit: bool, unitless: Sequence[float]) -> pa.Array:
    # Most columns spell the unit alike in every cell, and the full pattern costs several times the parse.
    if pc.all(pc.or_(pc.starts_with(text, unit), pc.ends_with(text, unit))).as_py():
        bare = pc.utf8_trim_whitespace(pc.replace_substring(text, unit, "", max_replacements=1))
        if are_numbers(bare) or matches(bare, ANY_NUMBER).sum() == len(bare) - bare.null_count:
            return bare
    parts = quantities(text)
    same = [
        spelling
        for spelling in pc.unique(parts["unit"]).drop_null().to_pylist()
        if unit_key(spelling) == unit_key(unit)
    ]
    has_unit = pc.is_in(parts["unit"], pa.array(same, pa.string()))
    is_other = pc.and_not(parts["unit"].is_valid(), has_unit)
    for cell in pc.unique(text.filter(is_other)).to_pylist() if needs_unit or same else ():
        if not (re.fullmatch(r"-?[\d.]+", cell) and cell.count(".") < 2 and float(cell) in unitless):
            raise BadCell(
                pc.index(text, cell).as_py(),
                f"is not in {unit!r}, the unit of the column. Write all its values in one unit, or leave it out "
                f"with --drop, or {_AS_LEVELS}",
            )
    sign = pc.if_else(pc.equal(parts["open"], "("), "-", parts["sign"])
    is_whole = pc.equal(pc.binary_length(parts["open"]), pc.binary_length(parts["close"]))
    return pc.if_else(pc.and_kleene(has_unit, is_whole), pc.binary_join_element_wise(sign, parts["number"], ""), text)


def _parse(text: pa.Array, notation: Notation, na_values: Sequence[str]) -> pa.Array:
    """Each step costs about as much as the parse itself, so clean columns leave early."""
    if notation.is_ambiguous and (ambiguous := matches(tidy(text, na_values), THOUSAND_OR_FRACTION)).any():
        remedy = "Name the decimal mark with --decimal . or --decimal ,"
        raise BadCell(int(ambiguous.argmax()), f"could be a fraction or in the thousands. {remedy}")
    if (numbers := _ungrouped(text, notation)) is not None:
        return numbers
    text = tidy(text, (*NUMBER_MARKERS, *na_values))
    if (numbers := _ungrouped(text, notation)) is not None:
        return numbers
    is_good = matches(text, f"{replace(notation, grouped=True).pattern}|{BOOLEAN}|{INFINITY}")
    if not notation.grouped:  # 1,234.5 and 1 234 can be nothing else, but 1,234 can
        is_good &= ~matches(text, THOUSAND_OR_FRACTION.replace("[.,]", "," if notation.decimal == "." else r"\."))
    if (is_bad := ~is_good & text.is_valid().to_numpy(zero_copy_only=False)).any():
        raise BadCell(row := int(is_bad.argmax()), _why_not_a_number(text[row : row + 1], notation))
    text = pc.ascii_lower(pc.replace_substring_regex(text, notation.separators, ""))
    for old, new in ((notation.decimal, "."), ("−", "-"), ("true", "1"), ("false", "0")):
        text = pc.replace_substring(text, old, new)
    return text.cast(pa.float64())


def _ungrouped(text: pa.Array, notation: Notation) -> pa.Array | None:
    """The numbers, if they have nothing but digits, a sign, the decimal mark and an exponent."""
    if notation.decimal == ".":
        return parsed(text, pa.float64())
    if pc.any(pc.match_substring(text, ".")).as_py():
        return None
    return parsed(pc.replace_substring(text, ",", "."), pa.float64())


def _why_not_a_number(cell: pa.Array, notation: Notation) -> str:
    if matches(cell, ANY_NUMBER).all():
        mark = "point" if notation.decimal == "." else "comma"
        return (
            f"is not written like the other numbers, which have a decimal {mark}. Write them all "
            "alike, or name the decimal mark with --decimal, which also lets thousands be set apart"
        )
    if quantities(cell)["unit"][0].as_py():
        return (
            "is not a number like the others of the column, in training. Write them all in one unit, or list it in "
            f"--na-values if it means missing, or {_AS_LEVELS}"
        )
    return f"is not a number. Correct it, or list it in --na-values if it means missing, or {_AS_LEVELS}"
