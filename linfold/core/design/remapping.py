"""Carries moments over to a design that has learned new levels, columns or fills."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.sparse import coo_array

from linfold.core.design.design_info import DesignInfo
from linfold.core.design.terms import Missing, Number
from linfold.core.types import Mask


@dataclass(frozen=True, eq=False)
class Remapping:
    """One design matrix as a linear function of an earlier one."""

    matrix: coo_array
    """(earlier width, width)"""
    lost: Mask
    """The earlier slots that have no equal. Rows that are zero in all of them are remapped exactly."""
    is_void: bool = False
    """No rows can be remapped, as when a term is new or a target's labels have swapped."""

    @staticmethod
    def between(old: DesignInfo, new: DesignInfo) -> Remapping:
        successors: dict[Hashable, Any] = {
            term.key: (term, slots.start) for term, slots in zip(new.terms, new.slots, strict=True)
        }
        moves: list[tuple[int, int, float]] = []
        flags: dict[str, int] = {}
        known, lost = {term.key for term in old.terms}, np.zeros(old.width, bool)
        is_void = old.label_pairs != new.label_pairs
        is_void |= any(term.key not in known and not isinstance(term, Missing) for term in new.terms)
        for term, slots in zip(old.terms, old.slots, strict=True):
            later, start = successors.get(term.key, (None, 0))
            for slot, place in enumerate(term.slots_in(later) if later else [None] * term.width, slots.start):
                moves += [] if place is None else [(slot, start + place, 1.0)]
                lost[slot] = place is None
            flags |= {term.of: slots.start} if isinstance(term, Missing) else {}
        # A new fill moves a plain slope's column by a multiple of the indicator, but no other term's.
        others = (t for t in new.terms if not isinstance(t, Number | Missing))
        derived = {name for term in others for name in term.inputs}
        for name, fill in old.fills.items():
            shift = new.fills.get(name, fill) - fill
            if name in flags and name in derived:
                lost[flags[name]] |= bool(shift)
            elif name in flags:
                moves.append((flags[name], new.plain_slots[name], shift))
            elif not fill:  # a blank column was filled without a trace
                is_void |= bool(shift) or Missing(of=name).key in successors
        sources, places, factors = zip(*moves, strict=True)
        return Remapping(coo_array((factors, (sources, places)), (old.width, new.width)), lost, is_void)
