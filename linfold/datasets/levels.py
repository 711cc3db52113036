"""Reads a column's cells as levels, whether its source holds types or only text."""

from __future__ import annotations

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from linfold.core.jit import kernel
from linfold.core.types import Ints, Mask
from linfold.datasets.cells import BOOLEAN, matches, tidy
from linfold.datasets.notation import Notation
from linfold.datasets.times import plain_times

_PLAIN_OR_HUGE = r"0|-?[1-9]\d*|.*[eE][+-]?\d{3,}"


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


def to_levels(cells: pa.Array, markers: Sequence[str], numbers: Notation | None = None, times: bool = False) -> Coded:
    """Levels match as trimmed, composed Unicode; given a notation for `numbers`, or with `times`, by value."""
    if pa.types.is_floating(cells.type):
        cells = pc.if_else(pc.is_nan(cells), None, cells)
    coded = cells if pa.types.is_dictionary(cells.type) else cells.dictionary_encode()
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
