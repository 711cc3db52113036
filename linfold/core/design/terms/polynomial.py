"""The products and powers of some numbers."""

from collections import Counter
from collections.abc import Hashable, Sequence
from functools import cached_property, reduce
from itertools import combinations_with_replacement
from operator import mul
from typing import Literal, Self

import numpy as np

from linfold.core.design.frame import Frame
from linfold.core.design.symbolic import SymbolicEntries, SymbolicRow
from linfold.core.design.terms.term import DenseTerm
from linfold.core.types import Floats


class Polynomial(DenseTerm):
    """Every monomial of degree 2 to `degree`. Those of degree 1 are terms of their own."""

    kind: Literal["polynomial"] = "polynomial"
    of: tuple[str, ...]
    degree: int

    @property
    def name(self) -> str:
        return f"poly({', '.join(self.of)}, {self.degree})"

    @property
    def key(self) -> Hashable:
        return frozenset(self.of), self.degree

    @property
    def inputs(self) -> tuple[str, ...]:
        return self.of

    @cached_property
    def monomials(self) -> list[tuple[tuple[str, int], ...]]:
        """Each as its factors with their powers."""
        degrees = range(2, self.degree + 1)
        return [tuple(Counter(parts).items()) for d in degrees for parts in combinations_with_replacement(self.of, d)]

    @cached_property
    def slot_names(self) -> Sequence[str]:
        return ["*".join(part + f"^{p}" * (p > 1) for part, p in factors) for factors in self.monomials]

    def encode(self, frame: Frame, out: Floats) -> None:
        values, needed = {part: frame.number(part) for part in self.of}, {f for m in self.monomials for f in m}
        # One pow is accurate to the last bit, where repeated products would round at every step.
        with np.errstate(over="ignore", invalid="ignore"):
            powers = {(part, power): values[part] ** power for part, power in needed}
            for column, (first, *others) in zip(out.T, self.monomials, strict=True):
                column[:] = powers[first]
                for factor in others:
                    column *= powers[factor]

    def slots_in(self, later: Self) -> Sequence[int | None]:
        slots = {frozenset(factors): slot for slot, factors in enumerate(later.monomials)}
        return [slots[frozenset(factors)] for factors in self.monomials]

    def symbolic(self, row: SymbolicRow) -> SymbolicEntries:
        powers = ([row.number(part) ** power for part, power in factors] for factors in self.monomials)
        return SymbolicEntries.dense(*(reduce(mul, factors) for factors in powers))

    def rating_axes(self) -> list[list[tuple[str | float, int]]]:
        return [[(f"(per unit of {name})", slot) for slot, name in enumerate(self.slot_names)]]
