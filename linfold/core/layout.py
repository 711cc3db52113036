"""What the columns of a block mean, and where each sits in the design matrix."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from linfold.core.types import Ints, Label, Mask

MANY_LEVELS = 256
"""Past this, solvers keep a column's block of the Hessian apart from the rest."""


@dataclass(frozen=True)
class Categorical:
    """A column of unordered levels. Code `i` is `levels[i]`; code `len(levels)` is any unseen level."""

    name: str
    levels: tuple[str, ...]


@dataclass(frozen=True)
class Layout:
    """The design matrix is [dense | one slot per level code | sparse]; the intercept is kept apart.

    Solvers eliminate a last categorical column cheaply, so columns of very many levels belong at the end.
    """

    dense: tuple[str, ...] = ()
    indicators: int = 0
    """How many of the last dense columns flag missing values. Like levels, they are never standardised."""
    categorical: tuple[Categorical, ...] = ()
    sparse: int = 0
    sparse_numbers: tuple[int, ...] = ()
    """The number in each sparse column's name, where unused columns were left out."""
    targets: tuple[str, ...] = ("y",)
    classes: tuple[Label, ...] = ()
    """The sorted labels of a class target; empty for numeric and multi-label targets."""
    positive: int = 1
    """Which of two classes is the positive one."""
    weight: str = "sample_weight"
    offset: str = "offset"

    @cached_property
    def level_starts(self) -> Ints:
        """The first slot of each categorical column, then the first slot of the sparse part."""
        sizes = [len(self.dense), *(len(column.levels) + 1 for column in self.categorical)]
        return np.cumsum(sizes, dtype=np.int64)

    @property
    def level_slots(self) -> list[slice]:
        return [slice(*ends) for ends in zip(self.level_starts[:-1], self.level_starts[1:], strict=True)]

    @cached_property
    def width(self) -> int:
        return int(self.level_starts[-1]) + self.sparse

    @property
    def strata(self) -> int:
        """How many classes rows are counted by; numeric targets are all one class."""
        return max(len(self.classes), 1)

    @cached_property
    def terms(self) -> tuple[str, ...]:
        """A name for every slot."""
        levels = (f"{c.name}={level}" for c in self.categorical for level in (*c.levels, "(unseen)"))
        return (*self.dense, *levels, *(f"x{index}" for index in self.sparse_numbers or range(self.sparse)))

    @cached_property
    def is_term(self) -> Mask:
        """Which slots users see as coefficients: all but those of unseen levels."""
        mask = np.ones(self.width, dtype=bool)
        mask[self.level_starts[1:] - 1] = False
        return mask

    @cached_property
    def is_numeric(self) -> Mask:
        """Which slots standardising rescales."""
        mask = np.ones(self.width, dtype=bool)
        mask[len(self.dense) - self.indicators : self.level_starts[-1]] = False
        return mask
