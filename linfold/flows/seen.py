"""Which rows a model trained on, known by their values, so that no copy, shuffle or append hides one."""

from __future__ import annotations

import io
from dataclasses import dataclass
from functools import partial

import numpy as np

from linfold.core.block import Block
from linfold.core.rows import Rows
from linfold.core.sampling.chance import Keys, key_of, mix
from linfold.core.types import Array, Mask
from linfold.errors import InputError

SEEN_FILE = "seen_rows.npz"
FORMAT_VERSION = 1
KEPT = 1 << 20


@dataclass(frozen=True, eq=False)
class Seen:
    """The `KEPT` smallest hashes of the rows as the model encodes them.

    Past that many rows it speaks only for rows that hash as low, which are a fair sample.
    """

    hashes: Keys

    @staticmethod
    def in_rows(rows: Rows, with_test: bool) -> Seen:
        return rows.fold(partial(_seen_in, rows.split.test + with_test), "remember the training rows")

    def __add__(self, other: Seen) -> Seen:
        return Seen(_smallest(np.concatenate([self.hashes, other.hashes])))

    def lacks(self, block: Block) -> Mask:
        """The rows that are certainly new."""
        hashes = row_hashes(block)
        at = np.searchsorted(self.hashes, hashes)
        is_past = at == len(self.hashes)
        return np.where(is_past, len(self.hashes) < KEPT, self.hashes.take(at, mode="clip") != hashes)

    def to_bytes(self) -> bytes:
        np.savez(buffer := io.BytesIO(), version=FORMAT_VERSION, hashes=self.hashes)
        return buffer.getvalue()

    @staticmethod
    def from_bytes(content: bytes) -> Seen:
        stored = np.load(io.BytesIO(content))
        if stored["version"] != FORMAT_VERSION:
            raise InputError(f"Its {SEEN_FILE} was written by another version of linfold.")
        return Seen(stored["hashes"])


def _seen_in(parts: int, block: Block) -> Seen:
    hashes = row_hashes(block)
    return Seen(_smallest(hashes if block.part is None else hashes[block.part < parts]))


def _smallest(hashes: Keys) -> Keys:
    ordered = np.sort(hashes, kind="stable")  # merges sorted runs in linear time
    return np.delete(ordered, np.flatnonzero(ordered[1:] == ordered[:-1]))[:KEPT]


def row_hashes(block: Block) -> Keys:
    """A sum of one key for each column and value."""
    hashes = np.zeros(len(block), np.uint64)
    for name in ("dense", "codes", "labels", "target"):
        if (values := getattr(block, name)) is not None:
            values = values.reshape(len(block), values.size // len(block))
            hashes += _keys(name, np.arange(values.shape[1]), values).sum(axis=1)
    if (sparse := block.sparse) is not None:
        keys = _keys("sparse", sparse.indices, sparse.data)
        hashes += np.diff(np.cumulative_sum(keys, include_initial=True)[sparse.indptr])
    return hashes


def _keys(name: str, columns: Array, values: Array) -> Keys:
    return mix(mix(key_of(name), columns), np.asarray(values, np.float64).view(np.uint64))
