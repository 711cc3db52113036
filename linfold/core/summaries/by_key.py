"""Sums for each of any number of keys, such as clusters or levels: one pass, and an external merge where needed."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pyarrow as pa
from scipy.sparse import csr_array, vstack

from linfold.core import engine
from linfold.core.block import nbytes_of
from linfold.core.engine import Partition
from linfold.core.engine.keyed import Keyed
from linfold.core.random import Keys
from linfold.core.types import Floats, Ints


@dataclass(frozen=True, eq=False)
class SumsByKey:
    keys: Keys
    """Hashes, which rise."""
    dense: Floats
    """(keys, columns)"""
    sparse: csr_array | None = None
    names: pa.Array | None = None
    """The text that each key is the hash of."""

    @staticmethod
    def of(keys: Keys, dense: Floats, sparse: csr_array | None = None, names: pa.Array | None = None) -> SumsByKey:
        """Of rows in any order, whose keys may repeat."""
        ordered = keys[order := np.argsort(keys)]
        starts = np.flatnonzero(np.append(True, ordered[1:] != ordered[:-1])[: len(keys)])
        adder = csr_array((np.ones(len(keys)), order, np.append(starts, len(keys))), (len(starts), len(keys)))
        return SumsByKey(
            ordered[starts],
            adder @ dense,
            None if sparse is None else adder @ sparse,
            None if names is None else names.take(order[starts]),
        )

    def __add__(self, other: SumsByKey) -> SumsByKey:
        return SumsByKey.of(
            np.concatenate([self.keys, other.keys]),
            np.concatenate([self.dense, other.dense]),
            None if self.sparse is None else vstack([self.sparse, other.sparse], format="csr"),
            None if self.names is None else pa.concat_arrays([self.names, other.names]),
        )

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, rows: Ints) -> SumsByKey:
        sparse = None if self.sparse is None else self.sparse[rows]
        return SumsByKey(
            self.keys[rows], self.dense[rows], sparse, None if self.names is None else self.names.take(rows)
        )

    @property
    def nbytes(self) -> int:
        return sum(nbytes_of(part) for part in (self.keys, self.dense, self.sparse, self.names) if part is not None)

    def shards(self, count: int) -> Iterator[SumsByKey]:
        """Cut at the same keys whatever it holds."""
        cuts = np.searchsorted(self.keys, np.array([2**64 * at // count for at in range(count)], np.uint64))
        return (self[np.arange(*ends)] for ends in pairwise([*cuts, len(self)]))


def total_bytes[K](sums: Keyed[K, SumsByKey]) -> int:
    return sum(part.nbytes for part in sums.values())


def merge_in_shards[K](runs: Iterable[Keyed[K, SumsByKey]], most_bytes: int) -> Iterator[tuple[K, SumsByKey]]:
    """The sum of the runs, in shards that share no key and that each fit in memory.

    `most_bytes` is what the runs would take if no key repeated. What memory cannot hold waits in the engine's cache.
    """
    budget, held = engine.summary_budget(), Keyed[K, SumsByKey]()
    places: list[tuple[K, int]] = []

    def spilled() -> Iterator[SumsByKey]:
        nonlocal held
        for run in runs:
            held += run
            if places or total_bytes(held) > budget:
                while held:
                    name, sums = held.popitem()
                    for at, shard in enumerate(sums.shards(most_bytes // budget + 1)):
                        places.append((name, at))
                        yield shard

    waiting = defaultdict[tuple[K, int], list[Partition[SumsByKey]]](list)
    for partition, place in zip(engine.keep(spilled()), places, strict=True):
        waiting[place].append(partition)
    yield from held.items()
    for (name, _), partitions in waiting.items():
        yield name, engine.fold(partitions, _itself, None)


def _itself(sums: SumsByKey) -> SumsByKey:
    return sums
