"""A categorical term: one slot for each level of a column."""

from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from typing import Literal, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from linfold.core.design.frame import Frame
from linfold.core.design.symbolic import SymbolicEntries, SymbolicRow, as_node
from linfold.core.design.terms.number import MISSING_LEVEL
from linfold.core.design.terms.term import Entries, Term, TrainingColumns
from linfold.core.design.text_index import TextIndex
from linfold.core.types import Array, Floats, Ints, Mask
from linfold.errors import InputError
from linfold.wording import listed

POOLED_LEVEL = "(other)"

_FALSE, _TRUE = ("false", "False", "FALSE", "0"), ("true", "True", "TRUE", "1")
_BOOLEANS = {"false": _FALSE, "0": _FALSE, "true": _TRUE, "1": _TRUE}


class Levels(Term):
    """Slot `i` is `levels[i]`, and one more stands for any unseen level. A missing value is a level like any other."""

    kind: Literal["levels"] = "levels"
    of: str
    levels: tuple[str, ...] = ()
    pooled: tuple[str, ...] = ()
    """Rare values that share `POOLED_LEVEL`."""
    pools_unseen: bool = False
    """There were too many rare values to list, so every value that is no level shares `POOLED_LEVEL`."""
    is_numeric: bool = False
    """The levels sort by value, so that 10 follows 9."""
    order: tuple[str, ...] = ()
    """The column's own order, which goes before that."""
    base: str | None = None
    """The base level, if the user chose it."""
    is_shrunk: bool = False
    """The effects are penalised as random effects would be, and there is no base level."""
    is_absorbed: bool = False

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

    @property
    def is_shown(self) -> Mask:
        return np.arange(self.width) < len(self.levels)

    @property
    def is_smooth(self) -> bool:
        return self.is_shrunk

    @property
    def is_fixed_effect(self) -> bool:
        return self.is_absorbed

    def base_slot(self, shares: Array) -> int:
        """The level that the others are measured against: the chosen one, or else the first with training weight."""
        if self.base is not None and self.base in self.levels and shares[slot := self.levels.index(self.base)] > 0:
            return slot
        return int((shares > 0).argmax())

    def learn(self, training: TrainingColumns) -> Self:
        if (chosen := training.commonest.get(self.of)) is not None:
            kept, pooled = list(chosen.rows), [POOLED_LEVEL] * bool(chosen.pooled_levels)
        elif not (training.min_level_count or training.max_levels):
            kept, pooled = list(training.levels[self.of]), []
        else:
            counts = training.levels[self.of]
            commonest = sorted(counts, key=lambda level: (-counts[level], level))
            kept = [name for name in commonest if counts[name] >= (training.min_level_count or 0)][
                : training.max_levels
            ]
            pooled = sorted(commonest[len(kept) :])

        levels = self._sorted(list({*kept, POOLED_LEVEL}) if pooled else kept)
        learned = self.changed(levels=levels, pooled=pooled, pools_unseen=bool(chosen and pooled))
        if self.base is None:
            return learned
        if (slot := learned.slot_of_value().get(self.base)) is None or self.base in pooled:
            raise InputError(
                f"--base: {self.of!r} has no level {self.base!r} in training, but {listed(learned.levels)}."
            )
        return learned.changed(base=learned.levels[slot])

    def _sorted(self, levels: list[str]) -> list[str]:
        """In the column's own order, else by value, else as text. Missing and pooled values come last."""
        names = pa.array(levels, pa.string())
        keys = [pc.is_in(names, pa.array([MISSING_LEVEL, POOLED_LEVEL]))]
        if self.order:
            keys.append(pc.index_in(names, pa.array(self.order)))
        if self.is_numeric:
            is_number = pc.match_substring_regex(names, r"^-?(\d+\.?\d*|\.\d+)$")
            keys.append(pc.if_else(is_number, names, None).cast(pa.float64()))
        table = pa.record_batch([*keys, names], list(map(str, range(len(keys) + 1))))
        order = pc.sort_indices(table, [(name, "ascending") for name in table.schema.names])
        return names.take(order).to_numpy(False).tolist()  # type: ignore[no-any-return]

    def shares(self, training: TrainingColumns) -> tuple[float, ...]:
        """Of the training rows, in each level."""
        chosen, slots = training.commonest.get(self.of), self.slot_of_value()
        counts = chosen.rows + Counter({POOLED_LEVEL: chosen.pooled_rows}) if chosen else training.levels[self.of]
        return tuple(np.bincount([slots[value] for value in counts], list(counts.values())) / counts.total())

    def fill_unseen(self, effects: Floats, means: Floats, separated: Mask | None) -> None:
        fill_with_mean(effects, means, separated)

    def slot_of_value(self) -> dict[str, int]:
        """For every value that training saw, in each spelling that a format may give it."""
        slots = dict(zip(self.levels, range(len(self.levels)), strict=True))
        slots |= dict.fromkeys(self.pooled, slots.get(POOLED_LEVEL, 0))
        if all(value.lower() in _BOOLEANS or value == MISSING_LEVEL for value in slots):
            return {alias: slot for value, slot in slots.items() for alias in _BOOLEANS.get(value.lower(), ())} | slots
        return slots

    @cached_property
    def _lookup(self) -> tuple[TextIndex, Ints, int]:
        """The known values, their slots followed by that of unseen ones, and the slot of a missing value."""
        slots = self.slot_of_value()
        unseen = slots[POOLED_LEVEL] if self.pools_unseen else len(self.levels)
        ordered = np.array([*slots.values(), unseen], np.int32)
        return TextIndex(pa.array(list(slots), pa.string())), ordered, slots.get(MISSING_LEVEL, unseen)

    def encode(self, frame: Frame, out: Ints) -> None:
        cells, (known, slots, missing) = frame.levels[self.of], self._lookup
        cells.recoded(np.append(slots[known.find(cells.values)], missing), out)

    def entries(self, frame: Frame) -> Entries:
        self.encode(frame, slots := np.empty(len(frame), np.int32))
        return Entries(slots[None], np.ones((1, len(frame))))

    def slots_in(self, later: Self) -> Sequence[int | None]:
        if self.pools_unseen or later.pools_unseen:
            return super().slots_in(later)
        slots, unseen = later.slot_of_value(), len(later.levels)

        def slot_of(level: str) -> int | None:
            members = self.pooled if level == POOLED_LEVEL and self.pooled else (level,)
            found = {slots.get(member, unseen) for member in members}
            return found.pop() if len(found) == 1 else None

        knows_more = not slots.keys() <= self.slot_of_value().keys()
        return [*map(slot_of, self.levels), None if knows_more else unseen]

    def symbolic(self, row: SymbolicRow) -> SymbolicEntries:
        unseen = int(self._lookup[1][-1])
        return SymbolicEntries(row.slot(self.of, self.slot_of_value(), unseen), {0: as_node(1)})

    def rating_axes(self) -> list[list[tuple[str | float, int]]]:
        slots = self.slot_of_value()
        return [
            [
                *((level, slots[level]) for level in dict.fromkeys(self.levels + self.pooled)),
                ("(unseen)", int(self._lookup[1][-1])),
            ]
        ]


def fill_with_mean(effects: Floats, shares: Floats, separated: Mask | None) -> None:
    """Unseen levels get the weighted mean effect. Levels that are `separated` have no finite effect to average."""
    counted = shares
    # Where it is the base level that has run away, all the others count as separated.
    if separated is not None and ((finite := shares * ~separated).sum() > 0.5 or np.count_nonzero(finite) > 1):
        counted = finite / finite.sum()
    effects[..., shares <= 0] = (effects @ counted)[..., None]
