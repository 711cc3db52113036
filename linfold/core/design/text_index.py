"""Finds strings among known ones. Arrow's `index_in` would build its hash table again for every batch."""

import numpy as np
import pyarrow as pa

from linfold.core.jit import kernel
from linfold.core.random import Keys, hash_text, text_buffers
from linfold.core.types import Array, Ints


class TextIndex:
    """A hash table with linear probing, of distinct strings without nulls."""

    def __init__(self, known: pa.Array) -> None:
        self.text, self.table = text_buffers(known), np.full(1 << (2 * len(known)).bit_length(), -1, np.int32)
        _insert(hash_text(known), self.table)

    def find(self, values: pa.Array) -> Ints:
        """The position of each, or −1."""
        values = values.cast(pa.string())
        found = np.full(len(values), -1, np.int32)
        _find(hash_text(values), *text_buffers(values), self.table, *self.text, found)
        return found


@kernel
def _insert(hashes: Keys, table: Ints) -> None:
    for position in range(len(hashes)):
        at = np.int64(hashes[position] & np.uint64(len(table) - 1))
        while table[at] >= 0:
            at = (at + 1) & (len(table) - 1)
        table[at] = position


@kernel
def _find(
    hashes: Keys, characters: Array, ends: Ints, table: Ints, known: Array, known_ends: Ints, found: Ints
) -> None:
    for row in range(len(hashes)):
        at, length = np.int64(hashes[row] & np.uint64(len(table) - 1)), ends[row + 1] - ends[row]
        while table[at] >= 0 and found[row] < 0:
            start, same = known_ends[table[at]], 0
            if known_ends[table[at] + 1] - start == length:
                while same < length and known[start + same] == characters[ends[row] + same]:
                    same += 1
                if same == length:
                    found[row] = table[at]
            at = (at + 1) & (len(table) - 1)
