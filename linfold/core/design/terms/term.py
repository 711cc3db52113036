"""What every kind of term provides."""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np

from linfold.core.design.frame import Frame
from linfold.core.design.symbolic import SymbolicEntries, SymbolicRow
from linfold.core.design.value import Value
from linfold.core.types import Floats, Ints, Mask
from linfold.errors import InputError


class Commonest(NamedTuple):
    """The levels that escape pooling, in a column with too many to list."""

    rows: Counter[str]
    pooled_levels: int
    pooled_rows: int


@dataclass(frozen=True)
class TrainingColumns:
    """What terms may learn from: summaries of the training rows, and the options that limit levels."""

    levels: Mapping[str, Counter[str]] = field(default_factory=dict)
    """By column, the rows of each level."""
    distributions: Mapping[str, tuple[Floats, Floats]] = field(default_factory=dict)
    """For each of the terms' `quantile_inputs`: its values in order, perhaps rounded, and the weight of each."""
    min_level_count: int | None = None
    max_levels: int | None = None
    commonest: Mapping[str, Commonest] = field(default_factory=dict)
    """In place of `levels`, for some columns."""


class Entries(NamedTuple):
    """The (k, n) slots in which each of n rows may be other than zero, in rising order, and its values there."""

    slots: Ints
    values: Floats


class Term(Value):
    """One effect in a model. It owns some adjacent columns of the design matrix, called its slots."""

    @property
    def name(self) -> str:
        """For people. Two terms may share one, as the levels and the slope of a column do."""
        raise NotImplementedError

    @property
    def key(self) -> Hashable:
        """Identifies the term from one run to the next, whatever it has learned."""
        return type(self).__name__, self.name

    @property
    def inputs(self) -> tuple[str, ...]:
        """The encoder's columns that it is computed from."""
        raise NotImplementedError

    @property
    def slot_names(self) -> Sequence[str]:
        return (self.name,)

    @property
    def width(self) -> int:
        return len(self.slot_names)

    @property
    def shape(self) -> tuple[int, ...]:
        """Of its coefficients, which for an interaction have an axis for each factor."""
        return (self.width,)

    @property
    def is_shown(self) -> Mask:
        """Which slots users see as coefficients."""
        return np.ones(self.width, bool)

    @property
    def is_standardized(self) -> bool:
        """Whether --alpha penalises its coefficients as if its slots had unit variance."""
        return False

    @property
    def quantile_inputs(self) -> tuple[str, ...]:
        """The numeric columns whose distribution it learns from."""
        return ()

    @property
    def is_smooth(self) -> bool:
        """Whether it has a penalty of its own, whose strength is chosen from the data."""
        return False

    @property
    def is_fixed_effect(self) -> bool:
        """Whether it stands after the | of a formula, and so is left out of the table."""
        return False

    def penalty_bases(self, means: Floats) -> list[Floats | None]:
        """Given the mean of each slot: for each axis of the coefficients, the basis in which that penalty is a ridge.

        None stands for the identity.
        """
        return [None]

    def learn(self, training: TrainingColumns) -> Self:
        return self

    def with_shares(self, shares: Mapping[str, Floats]) -> Self:
        """Given, for each column that is a categorical term, the share of the training weight in each slot."""
        return self

    def fill_unseen(self, effects: Floats, means: Floats, separated: Mask | None) -> None:
        """Set the (..., width) coefficients of slots that no training row had, given the mean of each slot."""

    def slots_in(self, later: Self) -> Sequence[int | None]:
        """Where each slot is in a term with the same key that learned from other rows; None where it has no equal."""
        return range(self.width) if self == later else [None] * self.width

    def symbolic(self, row: SymbolicRow) -> SymbolicEntries:
        """Its slots in one row, from which SQL, ONNX and the prediction of single rows all follow."""
        raise InputError(f"SQL and ONNX cannot express the term {self.name!r}. Score with `linfold predict`.")

    def rating_axes(self) -> list[list[tuple[str | float, int]]]:
        """For each axis of its coefficients, the lines of a rating table: a level or knot, and its place there."""
        raise InputError(f"A rating table cannot express the term {self.name!r}. Score with `linfold predict`.")


class DenseTerm(Term):
    @property
    def is_standardized(self) -> bool:
        return True

    def encode(self, frame: Frame, out: Floats) -> None:
        """Fill `out`, which is (n, width)."""
        raise NotImplementedError


class BasisTerm(Term):
    """Each row is zero in all but a few of its slots, so a block stores it in its sparse part."""

    def entries(self, frame: Frame) -> Entries:
        raise NotImplementedError
