"""What every kind of term provides."""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, Self

from scipy.sparse import csr_array

from linfold.core.design.frame import Frame
from linfold.core.design.value import Value
from linfold.core.types import Floats, Ints


@dataclass(frozen=True)
class TrainingColumns:
    """What terms may learn from: summaries of the training rows, and the options that limit levels."""

    levels: Mapping[str, Counter[str]]
    """By column, the rows of each level."""
    min_level_count: int | None = None
    max_levels: int | None = None


class Term(Value):
    """One effect in a model. It owns some adjacent columns of the design matrix, called its slots."""

    is_standardized: ClassVar[bool] = True
    """Whether a penalty applies to the coefficients of its slots at unit variance, or as they are."""

    @property
    def name(self) -> str:
        """For people. Two terms may share one, as a column `a*b` and the product of `a` and `b` do."""
        raise NotImplementedError

    @property
    def key(self) -> Hashable:
        """Identifies the term from one run to the next, whatever it has learned."""
        return type(self).__name__, self.name

    @property
    def inputs(self) -> tuple[str, ...]:
        """The columns that it is computed from."""
        raise NotImplementedError

    @property
    def slot_names(self) -> Sequence[str]:
        return (self.name,)

    @property
    def width(self) -> int:
        return len(self.slot_names)

    def learn(self, training: TrainingColumns) -> Self:
        return self

    def slots_in(self, later: Self) -> Sequence[int | None]:
        """Where each slot is in a term with the same key that learned from other rows; None where it has no equal."""
        return range(self.width) if self == later else [None] * self.width


class DenseTerm(Term):
    def encode(self, frame: Frame, out: Floats) -> None:
        """Fill `out`, which is (n, width)."""
        raise NotImplementedError


class CodedTerm(Term):
    """Each row is 1 in one slot and 0 in the rest, so only the slot's number is stored."""

    is_standardized = False

    def encode(self, frame: Frame, out: Ints) -> None:
        """Fill `out`, which is (n,)."""
        raise NotImplementedError


class SparseTerm(Term):
    def encode(self, frame: Frame) -> csr_array:
        """(n, width), with each row's entries in the order of their slots."""
        raise NotImplementedError
