"""Reads a column's cells as levels, whether its source holds types or only text."""

import re
import unicodedata
from collections.abc import Sequence
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from linfold.core.design.frame import Coded
from linfold.datasets.cells.notation import Notation
from linfold.datasets.cells.text import BOOLEAN, matches, tidy
from linfold.datasets.cells.times import plain_times

FEW_CELLS = 1000
_PLAIN_OR_HUGE = r"0|-?[1-9]\d*|.*[eE][+-]?\d{3,}"


def to_levels(cells: pa.Array, markers: Sequence[str], numbers: Notation | None = None, times: bool = False) -> Coded:
    """Levels match as trimmed, composed Unicode; given a notation for `numbers`, or with `times`, by value."""
    if pa.types.is_floating(cells.type):
        cells = pc.if_else(pc.is_nan(cells), None, cells)
    coded = cells if pa.types.is_dictionary(cells.type) else _dictionary_encoded(cells)
    values = tidy(coded.dictionary, markers)
    if not pc.all(pc.string_is_ascii(values), min_count=0).as_py():
        values = pa.array([v and unicodedata.normalize("NFC", v) for v in values.to_pylist()], pa.string())
    if times:
        values = tidy(plain_times(values), markers)
    elif numbers is not None and not pa.types.is_integer(coded.dictionary.type):
        values = tidy(_plain_numbers(values, numbers), markers)
    codes = (coded.indices.cast(pa.int32()).fill_null(-1) if coded.null_count else coded.indices).to_numpy()
    if codes.min(initial=0) < -1 or (len(codes) and int(codes.max()) >= len(values)):  # compiled loops index by them
        raise pa.ArrowInvalid("A code has no level.")
    if not values.null_count:
        return Coded(codes.astype(np.int32), values)
    renumbered = np.where(values.is_null().to_numpy(zero_copy_only=False), -1, np.arange(len(values)))
    return Coded(np.append(renumbered, -1).astype(np.int32).take(codes), values.fill_null(""))


def _dictionary_encoded(cells: pa.Array) -> pa.DictionaryArray:
    """Identifiers are often integers in a short range, which need no hashing."""
    if pa.types.is_signed_integer(cells.type) and len(cells) > FEW_CELLS and not cells.null_count:
        numbers = cells.to_numpy()
        if (span := int(numbers.max()) - (low := int(numbers.min())) + 1) < 8 * len(cells):
            offsets, is_present = numbers.astype(np.int64, copy=False) - low, np.zeros(span, bool)
            is_present[offsets] = True
            codes = (np.cumsum(is_present, dtype=np.int32) - 1).take(offsets)
            return pa.DictionaryArray.from_arrays(codes, np.flatnonzero(is_present) + low, safe=False)
    return cells.dictionary_encode()


def _plain_numbers(values: pa.Array, notation: Notation) -> pa.Array:
    is_odd = pa.array(matches(values, f"{notation.pattern}|{BOOLEAN}") & ~matches(values, _PLAIN_OR_HUGE))
    plain = [_plain_number(value, notation) for value in values.filter(is_odd).to_pylist()]
    return pc.replace_with_mask(values, is_odd, pa.array(plain, pa.string()))


def _plain_number(value: str, notation: Notation) -> str:
    if value.isalpha():
        return value.lower()
    digits = re.sub(notation.separators, "", value).replace(notation.decimal, ".").replace("−", "-")
    plain = format(Decimal(digits), "f")
    return plain.rstrip("0").rstrip(".") if "." in plain else plain
