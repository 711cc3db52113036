"""The parsed columns that terms are computed from."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy.sparse import csr_array

from linfold.core.jit import kernel
from linfold.core.types import Array, Floats, Ints, Mask


@dataclass(frozen=True, eq=False)
class Frame:
    """Some rows, by column name."""

    numbers: Array
    """(n, d), where a missing value is NaN."""
    positions: Mapping[str, int]
    """Of each numeric column in `numbers`."""
    levels: Mapping[str, Coded] = field(default_factory=dict)
    sparse: csr_array | None = None
    fills: Mapping[str, float] = field(default_factory=dict)
    """For each numeric column with missing values here, the number that stands for them."""
    source: str = ""

    def __len__(self) -> int:
        return len(self.numbers)

    def number(self, name: str) -> Floats:
        """With its missing values filled."""
        values = np.asarray(self.numbers[:, self.positions[name]], np.float64)
        return np.where(np.isnan(values), self.fills[name], values) if name in self.fills else values

    def is_missing(self, name: str) -> Mask:
        return np.isnan(self.numbers[:, self.positions[name]])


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

    def count_each(self) -> Ints:
        """The cells of each of the values, and last the missing ones."""
        counts = np.zeros(len(self.values) + 1, np.int64)
        _count(self.codes, counts)
        return counts

    def counts(self, missing: str) -> Counter[str]:
        rows = self.count_each().tolist()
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
def _count(codes: Ints, counts: Ints) -> None:
    for code in codes:
        counts[code] += 1


@kernel
def _recode(codes: Ints, places: Ints, out: Ints) -> None:
    for row, code in enumerate(codes):
        out[row] = places[code]
