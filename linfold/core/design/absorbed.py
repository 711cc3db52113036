"""Splits a design into the terms whose levels are absorbed, and the columns that are kept."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from linfold.core.block import Block
from linfold.core.design.design_info import DesignInfo
from linfold.core.jit import kernel
from linfold.core.types import Array, Floats, Ints, Mask


@dataclass(frozen=True, eq=False)
class AbsorbedTerms:
    """Terms that put a 1 in one slot of each row. Their slots are called levels, and numbered through all of them.

    Coefficients are counted as the solvers count them, with the intercept first.
    """

    spans: tuple[slice, ...]
    """The coefficients of each term, from the narrowest to the widest. The intercept may be a term of one level."""
    names: tuple[str, ...]
    is_fixed_effect: tuple[bool, ...]
    level_starts: Ints
    """The design's, which tell where a block stores each term."""
    kept: Ints
    """The coefficients of the other columns: all the dense ones, and those of the rest that are free."""
    width: int
    """Of all the coefficients."""

    @staticmethod
    def of(design: DesignInfo, places: Iterable[int], free: Mask, with_intercept: bool = False) -> AbsorbedTerms:
        """`places` are among the design's terms."""
        places = sorted(places, key=lambda place: design.terms[place].width)
        spans = [slice(1 + design.slots[place].start, 1 + design.slots[place].stop) for place in places]
        is_kept = free | (np.arange(len(free)) <= len(design.dense))
        for span in [slice(0, 1), *spans]:
            is_kept[span] = False
        return AbsorbedTerms(
            (*[slice(0, 1)] * with_intercept, *spans),
            (*["intercept"] * with_intercept, *(design.terms[place].name for place in places)),
            (*[False] * with_intercept, *(design.terms[place].is_fixed_effect for place in places)),
            design.level_starts,
            np.flatnonzero(is_kept),
            len(free),
        )

    @cached_property
    def starts(self) -> Ints:
        """The first level of each term, and then the number of levels."""
        return np.cumsum([0, *(span.stop - span.start for span in self.spans)])

    @property
    def size(self) -> int:
        return int(self.starts[-1])

    @property
    def levels(self) -> list[slice]:
        """Of each term."""
        return [slice(*ends) for ends in pairwise(self.starts.tolist())]

    @cached_property
    def kept_places(self) -> Ints:
        """Of each coefficient in [1 | kept columns], or −1."""
        places = np.full(self.width, -1)
        places[self.kept] = 1 + np.arange(len(self.kept))
        return places

    def pairs(self) -> Iterator[tuple[int, int]]:
        """Of terms, the narrower first. Those with the widest term come first."""
        return ((narrow, wide) for wide in reversed(range(len(self.spans))) for narrow in reversed(range(wide)))

    def by_level(self, coefficients: Array) -> Array:
        return np.concatenate([coefficients[span] for span in self.spans])

    def by_coefficient(self, levels: Floats, kept: Array | float) -> Floats:
        values = np.zeros(self.width)
        values[self.kept] = kept
        for span, part in zip(self.spans, self.levels, strict=True):
            values[span] = levels[part]
        return values

    def codes(self, block: Block) -> Ints:
        """(rows, terms): each row's levels."""
        codes, firsts = np.empty((len(block), len(self.spans)), np.uint32), [span.start - 1 for span in self.spans]
        columns = np.where(np.isin(firsts, self.level_starts[:-1]), np.searchsorted(self.level_starts, firsts), -1)
        stored = np.empty((len(block), 0), np.int32) if block.codes is None else block.codes
        _number_levels(stored, columns, self.starts, codes)
        for column, span, start in zip(codes.T, self.spans, self.starts.tolist(), strict=False):
            if (first := span.start - 1 - int(self.level_starts[-1])) >= 0:
                assert block.sparse is not None
                slots = block.sparse.indices
                column[:] = slots[(slots >= first) & (slots < first + span.stop - span.start)] + (start - first)
        return codes


@kernel
def _number_levels(stored: Ints, columns: Ints, starts: Ints, codes: Ints) -> None:
    """A term whose column is −1 gets its first level."""
    for row in range(len(codes)):
        for term in range(len(columns)):
            codes[row, term] = starts[term] + (stored[row, columns[term]] if columns[term] >= 0 else 0)
