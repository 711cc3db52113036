"""Counts a column's distinct values in bounded space."""

from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from linfold.core.random import Keys, hash_text

KEPT_HASHES = 1 << 14


@dataclass(frozen=True, eq=False)
class Distinct:
    """A k-minimum-values sketch: exact up to `KEPT_HASHES` values, and then with a standard error of 0.8%."""

    hashes: Keys = field(default_factory=lambda: np.empty(0, np.uint64))
    rows: int = 0

    @staticmethod
    def of(text: pa.Array) -> Distinct:
        """Of strings without nulls."""
        return Distinct(hash_text(text), len(text)) + Distinct()

    def __add__(self, other: Distinct) -> Distinct:
        hashes = np.sort(np.append(self.hashes, other.hashes))
        is_new = np.append(True, hashes[1:] != hashes[:-1])[: len(hashes)]
        return Distinct(hashes[is_new][:KEPT_HASHES].copy(), self.rows + other.rows)

    @property
    def count(self) -> int:
        if len(self.hashes) < KEPT_HASHES:
            return len(self.hashes)
        return min(round((KEPT_HASHES - 1) * 2.0**64 / float(self.hashes[-1])), self.rows)
