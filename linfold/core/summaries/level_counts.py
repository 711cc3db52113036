"""The rows of each level of some columns. Batches are merged in Arrow, and only their total becomes Python's."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from linfold.core.design.frame import Coded
from linfold.core.types import Ints

BACKLOG = 4
"""Pieces are merged once they list this many times the values of the longest."""


class _Piece(NamedTuple):
    values: pa.Array
    rows: Ints


class LevelCounts(Mapping[str, Counter[str]]):
    """By column."""

    def __init__(self, pieces: Mapping[str, list[_Piece]] | None = None) -> None:
        self._pieces, self._counters = dict(pieces or {}), dict[str, Counter[str]]()

    @staticmethod
    def of(columns: Mapping[str, Coded], missing: str) -> LevelCounts:
        def counted(cells: Coded) -> list[_Piece]:
            rows, values = cells.count_each(), pa.concat_arrays([cells.values.cast(pa.string()), pa.array([missing])])
            return [_Piece(values.filter(rows > 0), rows[rows > 0])]

        return LevelCounts({name: counted(cells) for name, cells in columns.items()})

    @staticmethod
    def of_stored(columns: Mapping[str, Mapping[str, int]]) -> LevelCounts:
        def piece(rows: Mapping[str, int]) -> _Piece:
            return _Piece(pa.array(list(rows), pa.string()), np.array(list(rows.values()), np.int64))

        return LevelCounts({name: [piece(rows)] for name, rows in columns.items()})

    def __add__(self, other: LevelCounts) -> LevelCounts:
        names = self._pieces | other._pieces
        total = LevelCounts({name: self._pieces.get(name, []) + other._pieces.get(name, []) for name in names})
        for name, pieces in total._pieces.items():
            sizes = [len(piece.rows) for piece in pieces]
            if sum(sizes) > BACKLOG * max(sizes) or len(sizes) > BACKLOG**2:
                total._merged(name)
        return total

    def exceeds(self, name: str, levels: int) -> bool:
        return sum(len(piece.rows) for piece in self._pieces[name]) > levels and len(self._merged(name).rows) > levels

    def _merged(self, name: str) -> _Piece:
        values, rows = zip(*self._pieces[name], strict=True)
        coded = pa.concat_arrays(values).dictionary_encode()
        sums = np.bincount(coded.indices.to_numpy(), np.concatenate(rows), len(coded.dictionary))
        self._pieces[name] = [_Piece(coded.dictionary, sums.astype(np.int64))]
        return self._pieces[name][0]

    def __getitem__(self, name: str) -> Counter[str]:
        if name not in self._counters:
            values, rows = self._merged(name)
            self._counters[name] = Counter(dict(zip(values.to_numpy(False).tolist(), rows.tolist(), strict=True)))
        return self._counters[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._pieces)

    def __len__(self) -> int:
        return len(self._pieces)
