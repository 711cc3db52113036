"""A categorical term: one slot for each level of a column."""

from collections.abc import Sequence
from functools import cached_property
from typing import Literal, Self

import numpy as np
import pyarrow as pa

from linfold.core.design.frame import Frame
from linfold.core.design.terms.number import MISSING_LEVEL
from linfold.core.design.terms.term import CodedTerm, TrainingColumns
from linfold.core.types import Floats, Ints

POOLED_LEVEL = "(other)"

_FALSE, _TRUE = ("false", "False", "FALSE", "0"), ("true", "True", "TRUE", "1")
_BOOLEANS = {"false": _FALSE, "0": _FALSE, "true": _TRUE, "1": _TRUE}


class Levels(CodedTerm):
    """Slot `i` is `levels[i]`, and one more stands for any unseen level. A missing value is a level like any other."""

    kind: Literal["levels"] = "levels"
    of: str
    levels: tuple[str, ...] = ()
    pooled: tuple[str, ...] = ()
    """Rare values that share `POOLED_LEVEL`."""
    is_numeric: bool = False
    """The levels sort by value, so that 10 follows 9."""

    @property
    def name(self) -> str:
        return self.of

    @property
    def inputs(self) -> tuple[str, ...]:
        return (self.of,)

    @property
    def slot_names(self) -> Sequence[str]:
        return [f"{self.name}={level}" for level in (*self.levels, "(unseen)")]

    @property
    def width(self) -> int:
        return len(self.levels) + 1

    def base_slot(self, shares: Floats) -> int:
        """The base level, which the others are measured against: the first with a share of the training weight."""
        return int((shares > 0).argmax())

    def learn(self, training: TrainingColumns) -> Self:
        counts = training.levels[self.name]
        commonest = sorted(counts, key=lambda level: (-counts[level], level))
        kept = [level for level in commonest if counts[level] >= (training.min_level_count or 0)][: training.max_levels]
        pooled = sorted(commonest[len(kept) :])
        return self.changed(levels=sorted({*kept, POOLED_LEVEL} if pooled else kept, key=self._rank), pooled=pooled)

    def _rank(self, level: str) -> tuple[bool, float, str]:
        is_number = self.is_numeric and level.removeprefix("-").replace(".", "", 1).isdecimal()
        return level in (MISSING_LEVEL, POOLED_LEVEL), float(level) if is_number else np.inf, level

    def slot_of_value(self) -> dict[str, int]:
        """For every value that training saw, in each spelling that a format may give it."""
        slots = {level: slot for slot, level in enumerate(self.levels)}
        slots |= dict.fromkeys(self.pooled, slots.get(POOLED_LEVEL, 0))
        if all(value.lower() in _BOOLEANS or value == MISSING_LEVEL for value in slots):
            return {alias: slot for value, slot in slots.items() for alias in _BOOLEANS.get(value.lower(), ())} | slots
        return slots

    @cached_property
    def _lookup(self) -> tuple[pa.Array, Ints, int]:
        """The known values, their slots followed by that of unseen ones, and the slot of a missing value."""
        slots, unseen = self.slot_of_value(), len(self.levels)
        ordered = np.array([*slots.values(), unseen], np.int32)
        return pa.array(slots, pa.string()), ordered, slots.get(MISSING_LEVEL, unseen)

    def encode(self, frame: Frame, out: Ints) -> None:
        cells, (known, slots, missing) = frame.levels[self.of], self._lookup
        found = slots[cells.places(known, unknown=-1, missing=-1)]
        found[-1] = missing
        cells.recoded(found, out)

    def slots_in(self, later: Self) -> Sequence[int | None]:
        slots, unseen = later.slot_of_value(), len(later.levels)

        def slot_of(level: str) -> int | None:
            members = self.pooled if level == POOLED_LEVEL and self.pooled else (level,)
            found = {slots.get(member, unseen) for member in members}
            return found.pop() if len(found) == 1 else None

        knows_more = not slots.keys() <= self.slot_of_value().keys()
        return [*map(slot_of, self.levels), None if knows_more else unseen]
