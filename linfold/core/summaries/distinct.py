"""Counts a column's distinct values in bounded space."""

from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from linfold.core.jit import kernel
from linfold.core.random import Keys, mix
from linfold.core.types import Array, Ints

KEPT_HASHES = 1 << 14


@dataclass(frozen=True, eq=False)
class Distinct:
    """A k-minimum-values sketch: exact up to `KEPT_HASHES` values, and then with a standard error of 0.8%."""

    hashes: Keys = field(default_factory=lambda: np.empty(0, np.uint64))
    rows: int = 0

    @staticmethod
    def of(text: pa.Array) -> Distinct:
        """Of strings without nulls."""
        _, offsets, characters = text.buffers()
        ends = np.frombuffer(offsets or bytes(4), np.int32)[text.offset :][: len(text) + 1]
        return Distinct(_hash(np.frombuffer(characters or b"", np.uint8).copy(), ends.copy()), len(text)) + Distinct()

    def __add__(self, other: Distinct) -> Distinct:
        hashes = np.sort(np.append(self.hashes, other.hashes))
        is_new = np.append(True, hashes[1:] != hashes[:-1])[: len(hashes)]
        return Distinct(hashes[is_new][:KEPT_HASHES].copy(), self.rows + other.rows)

    @property
    def count(self) -> int:
        if len(self.hashes) < KEPT_HASHES:
            return len(self.hashes)
        return min(round((KEPT_HASHES - 1) * 2.0**64 / float(self.hashes[-1])), self.rows)


@kernel
def _hash(characters: Array, ends: Ints) -> Keys:
    """FNV-1a, mixed so that the hashes are uniform."""
    hashes = np.empty(len(ends) - 1, np.uint64)
    for row in range(len(hashes)):
        bits = np.uint64(0xCBF29CE484222325)
        for character in characters[ends[row] : ends[row + 1]]:
            bits = (bits ^ np.uint64(character)) * np.uint64(0x100000001B3)
        hashes[row] = mix(bits, 1)  # type: ignore[arg-type]
    return hashes
