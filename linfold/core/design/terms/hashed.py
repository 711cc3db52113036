"""Levels hashed into a fixed number of slots, so that no dictionary of them is learned or stored."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np
import pyarrow as pa
from pydantic import Field, SkipValidation

from linfold.core.design.frame import Frame
from linfold.core.design.symbolic import SymbolicEntries, SymbolicRow, as_node
from linfold.core.design.terms.levels import Levels
from linfold.core.design.terms.number import MISSING_LEVEL
from linfold.core.design.terms.term import Term, TrainingColumns
from linfold.core.random import hash_text
from linfold.core.types import Ints

MOST_BUCKETS = 1 << 24


class Hashed(Levels):
    """A value's level is its hash modulo `buckets`. Solvers treat it as any other categorical term."""

    kind: Literal["hashed"] = "hashed"  # type: ignore[assignment]
    buckets: int
    levels: SkipValidation[Sequence[str]] = Field(default=(), exclude=True)  # type: ignore[assignment]

    def model_post_init(self, context: Any) -> None:
        object.__setattr__(self, "levels", _BucketNames(self.buckets))

    def learn(self, training: TrainingColumns) -> Self:
        return self

    def shares(self, training: TrainingColumns) -> tuple[float, ...]:
        return (1 / self.buckets,) * self.buckets

    def encode(self, frame: Frame, out: Ints) -> None:
        cells = frame.levels[self.of]
        hashes = np.append(hash_text(cells.values), hash_text(pa.array([MISSING_LEVEL])))
        cells.recoded((hashes % np.uint64(self.buckets)).astype(np.int32), out)

    def slots_in(self, later: Self) -> Sequence[int | None]:
        return Term.slots_in(self, later)

    def symbolic(self, row: SymbolicRow) -> SymbolicEntries:
        return SymbolicEntries(row.computed_slot(self.of, self._bucket), {0: as_node(1)})

    def _bucket(self, level: str) -> int:
        return int(hash_text(pa.array([level], pa.string()))[0]) % self.buckets

    def rating_axes(self) -> list[list[tuple[str | float, int]]]:
        return Term.rating_axes(self)


@dataclass(frozen=True)
class _BucketNames(Sequence[str]):
    size: int

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, at: Any) -> Any:
        found = range(self.size)[at]
        return tuple(map("#{}".format, found)) if isinstance(found, range) else f"#{found}"
