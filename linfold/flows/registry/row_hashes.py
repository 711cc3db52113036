"""Which rows a model trained on, known by their values, so that no copy, shuffle or append hides one."""

import io
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy.sparse import csr_array

from linfold.core.block import Block
from linfold.core.design.encoder import Encoder
from linfold.core.design.terms import Missing
from linfold.core.random import Keys, key_of, mix
from linfold.core.storage.cache import Codec
from linfold.core.storage.migrations import row_hashes_from_version_1
from linfold.core.storage.records import Record
from linfold.core.summaries.incremental import fold_by_file
from linfold.core.types import Array, Label, Mask
from linfold.datasets.prepare import Dataset
from linfold.errors import InputError

ROW_HASHES_FILE = "seen_rows.npz"
FORMAT_VERSION = 2
KEPT = 1 << 20
PURPOSE = "hash the training rows"
_LARGEST = 2**64 - 1


@dataclass(frozen=True, eq=False)
class RowHashes:
    """The hashes of the training rows up to `limit`, which is lowered to keep at most `KEPT`.

    It speaks only for rows that hash as low, which are a fair sample.
    """

    hashes: Keys
    limit: int = _LARGEST
    by_position: bool = False
    """The hashes are of the values as they are encoded, and not by the names of their columns and levels."""

    @staticmethod
    def of(dataset: Dataset) -> RowHashes:
        """An incremental job keeps each file's hashes, with some to spare for when other files have gone."""
        rows, hasher = dataset.rows, RowHasher(dataset.encoder)
        limit = min(2 * KEPT * _LARGEST // max(dataset.counts["train"], 1), _LARGEST)
        summarize = partial(_hashes_in, hasher, rows.split.test, limit)
        if rows.files:
            return fold_by_file(rows, summarize, RowHashes(np.empty(0, np.uint64)), _CODEC, hasher.key)
        return rows.fold(summarize, PURPOSE)

    def __add__(self, other: RowHashes) -> RowHashes:
        return _smallest(np.concatenate([self.hashes, other.hashes]), min(self.limit, other.limit))

    def finder(self, encoder: Encoder) -> Callable[[Block], Mask]:
        """Finds the rows that are certainly new, in blocks of the model's `encoder`."""
        return partial(self._lacks, _hashes_by_position if self.by_position else RowHasher(encoder))

    def _lacks(self, hasher: Callable[[Block], Keys], block: Block) -> Mask:
        hashes = hasher(block)
        is_absent = np.searchsorted(self.hashes, hashes, "right") == np.searchsorted(self.hashes, hashes)
        return np.asarray(is_absent & (hashes <= np.uint64(self.limit)))

    def to_bytes(self) -> bytes:
        np.savez(buffer := io.BytesIO(), version=FORMAT_VERSION, hashes=self.hashes, limit=np.uint64(self.limit))
        return buffer.getvalue()

    @staticmethod
    def from_bytes(content: bytes) -> RowHashes:
        stored = dict(np.load(io.BytesIO(content)))
        if stored["version"] > FORMAT_VERSION:
            raise InputError(f"Its {ROW_HASHES_FILE} needs a newer linfold.")
        return _unpack(row_hashes_from_version_1(stored) if stored["version"] == 1 else stored)


def _unpack(record: Record) -> RowHashes:
    return RowHashes(record["hashes"], int(record["limit"]), record.get("by_position", False))


_CODEC = Codec[RowHashes](PURPOSE, lambda kept: {"hashes": kept.hashes, "limit": kept.limit}, _unpack)


def _hashes_in(hasher: RowHasher, test_part: int, limit: int, block: Block) -> RowHashes:
    hashes = hasher(block)
    return _smallest(hashes if block.part is None else hashes[block.part < test_part], limit)


def _smallest(hashes: Keys, limit: int) -> RowHashes:
    ordered = np.sort(hashes[hashes <= np.uint64(limit)], kind="stable")  # merges sorted runs in linear time
    distinct = np.delete(ordered, np.flatnonzero(ordered[1:] == ordered[:-1]))
    return RowHashes(distinct[:KEPT], int(distinct[KEPT - 1]) if len(distinct) > KEPT else limit)


class RowHasher:
    """A sum of one key for each column and value. New levels, classes and means change no row's hash."""

    def __init__(self, encoder: Encoder) -> None:
        design = encoder.design
        self.sparse = encoder.sparse.indices if encoder.sparse else np.arange(design.sparse)
        flags = {
            t.of: slots.start for t, slots in zip(design.terms, design.slots, strict=True) if isinstance(t, Missing)
        }
        self.slots = list(design.plain_slots.values())
        self.numbers = np.array([key_of(name)[0] for name in design.plain_slots], np.uint64)
        self.flags = {at: flags[name] for at, name in enumerate(design.plain_slots) if name in flags}
        self.levels = [_label_keys(term.name, (*term.levels, None)) for term in design.categorical]
        self.classes = _label_keys("", design.classes)
        # Splines and interactions add nothing where their columns are terms too, and rows may come without them.
        own_terms = {*design.plain_slots, *(term.of for term in design.categorical)}
        self.has_entries = bool(encoder.sparse) or not own_terms.issuperset(encoder.features)
        self.key = [(term.name, term.levels) for term in design.categorical if term.pooled], design.label_pairs
        """What the hashes do depend on: which levels are outside a pool, and which label of a target is positive."""

    def __call__(self, block: Block) -> Keys:
        keys = mix(self.numbers, _bits(block.dense[:, self.slots]))
        keys[:, list(self.flags)] *= block.dense[:, list(self.flags.values())] == 0
        hashes: Keys = keys.sum(axis=1, dtype=np.uint64)
        if block.codes is not None:
            for level_keys, codes in zip(self.levels, block.codes.T, strict=True):
                hashes += level_keys[codes]
        if block.labels is not None:
            hashes += self.classes[block.labels]
        if block.target is not None:
            hashes += _by_column("target", block.target)
        if block.sparse is not None and self.has_entries:
            hashes += _by_entry(block.sparse, self.sparse[block.sparse.indices])
        return hashes


def _label_keys(column: str, labels: tuple[Label | None, ...]) -> Keys:
    spellings = (label if isinstance(label, str | None) else float(label) for label in labels)
    return np.array([key_of(column, spelling)[0] for spelling in spellings], np.uint64)


def _hashes_by_position(block: Block) -> Keys:
    hashes = np.zeros(len(block), np.uint64)
    for name in ("dense", "codes", "labels", "target"):
        if (values := getattr(block, name)) is not None:
            hashes += _by_column(name, values.reshape(len(block), values.size // len(block)))
    return hashes if block.sparse is None else hashes + _by_entry(block.sparse, block.sparse.indices)


def _by_column(name: str, values: Array) -> Keys:
    return np.asarray(mix(mix(key_of(name), np.arange(values.shape[1])), _bits(values)).sum(axis=1))


def _by_entry(sparse: csr_array, columns: Array) -> Keys:
    keys = mix(mix(key_of("sparse"), columns), _bits(sparse.data))
    return np.asarray(np.diff(np.cumulative_sum(keys, include_initial=True).take(sparse.indptr)))


def _bits(values: Array) -> Keys:
    return np.asarray(values, np.float64).view(np.uint64)
