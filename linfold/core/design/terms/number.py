"""Terms of one slot: a slope, and the indicator of a missing value."""

from typing import Literal

import numpy as np

from linfold.core.design.frame import Frame
from linfold.core.design.symbolic import SymbolicEntries, SymbolicRow, choose
from linfold.core.design.terms.term import DenseTerm, Entries
from linfold.core.types import Floats

MISSING_LEVEL = "(missing)"


class Number(DenseTerm):
    """Ordered levels, times and expressions are read as numbers, so every numeric term takes them."""

    kind: Literal["number"] = "number"
    of: str
    power_of: str | None = None
    """The poly() of a formula that it is part of, whose powers are tested together."""

    @property
    def name(self) -> str:
        return self.of

    @property
    def inputs(self) -> tuple[str, ...]:
        return (self.of,)

    def encode(self, frame: Frame, out: Floats) -> None:
        out[:, 0] = frame.number(self.of)

    def entries(self, frame: Frame) -> Entries:
        return Entries(np.zeros((1, len(frame)), np.int32), frame.number(self.of)[None])

    def symbolic(self, row: SymbolicRow) -> SymbolicEntries:
        return SymbolicEntries.dense(row.number(self.of))

    def rating_axes(self) -> list[list[tuple[str | float, int]]]:
        return [[("(per unit)", 0)]]


class Missing(DenseTerm):
    kind: Literal["missing"] = "missing"
    of: str

    @property
    def is_standardized(self) -> bool:
        return False

    @property
    def name(self) -> str:
        return f"{self.of}={MISSING_LEVEL}"

    @property
    def inputs(self) -> tuple[str, ...]:
        return (self.of,)

    def encode(self, frame: Frame, out: Floats) -> None:
        out[:, 0] = frame.is_missing(self.of)

    def symbolic(self, row: SymbolicRow) -> SymbolicEntries:
        return SymbolicEntries.dense(choose(row.is_missing(self.of), 1, 0))

    def rating_axes(self) -> list[list[tuple[str | float, int]]]:
        return [[(MISSING_LEVEL, 0)]]
