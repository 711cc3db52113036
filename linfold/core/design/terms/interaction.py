"""The product of levels with other levels, a number or a spline. It is never expanded into dense columns."""

from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property, reduce
from itertools import product
from math import prod
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import Field

from linfold.core.design.frame import Frame
from linfold.core.design.symbolic import SymbolicEntries, SymbolicRow
from linfold.core.design.terms.hashed import Hashed
from linfold.core.design.terms.levels import Levels, fill_with_mean
from linfold.core.design.terms.number import Number
from linfold.core.design.terms.spline import Spline
from linfold.core.design.terms.term import BasisTerm, Entries, TrainingColumns
from linfold.core.types import Floats, Mask
from linfold.errors import InputError

MARGIN_KNOTS = 12
FEW_VALUES = 32
"""A column with no more than these, such as the day of the month, has a knot at each in a smooth interaction."""
MOST_SLOTS = 10_000_000

Factor = Annotated[Levels | Hashed | Number | Spline, Field(discriminator="kind")]


class Interaction(BasisTerm):
    """One slot for each combination of its factors' slots, with the last factor varying fastest."""

    kind: Literal["interaction"] = "interaction"
    factors: tuple[Factor, ...]
    contrasts: tuple[bool, ...] = ()
    """For each factor, whether its base level is left out, since another term stands for it."""
    is_shrunk: bool = False
    is_absorbed: bool = False
    shares: tuple[tuple[float, ...], ...] = ()
    """For each factor, the share of the training rows in each of its levels."""

    @property
    def name(self) -> str:
        names = [factor.of for factor in self.factors]
        return f"s({', '.join(names)})" if self.is_shrunk else ":".join(names)

    @property
    def key(self) -> Hashable:
        # Rows of a base level leave no trace, so with another base it is another term.
        bases = [f.levels[f.base_slot(np.ones(f.width))] for f in self.factors if isinstance(f, Levels) and f.levels]
        return self.kind, *(factor.key for factor in self.factors), *bases * any(self.contrasts)

    @property
    def inputs(self) -> tuple[str, ...]:
        return tuple(factor.of for factor in self.factors)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(factor.width for factor in self.factors)

    @property
    def width(self) -> int:
        return prod(self.shape)

    @property
    def slot_names(self) -> Sequence[str]:
        return list(map(":".join, product(*(factor.slot_names for factor in self.factors))))

    @property
    def is_smooth(self) -> bool:
        return self.is_shrunk

    @property
    def is_fixed_effect(self) -> bool:
        return self.is_absorbed

    @property
    def is_standardized(self) -> bool:
        return not self.is_shrunk and isinstance(self.factors[-1], Number)

    @property
    def quantile_inputs(self) -> tuple[str, ...]:
        return tuple(name for factor in self.factors for name in factor.quantile_inputs)

    @cached_property
    def is_fitted(self) -> Mask:
        """All but the slots of base levels that are left out."""
        masks = [np.ones(width, bool) for width in self.shape]
        for mask, factor, is_contrast in zip(masks, self.factors, self.contrasts, strict=False):
            if is_contrast and isinstance(factor, Levels):
                mask[factor.base_slot(mask)] = False
        return np.asarray(reduce(np.logical_and.outer, masks).ravel())

    @property
    def is_shown(self) -> Mask:
        return np.asarray(reduce(np.logical_and.outer, (f.is_shown for f in self.factors)).ravel() & self.is_fitted)

    def learn(self, training: TrainingColumns) -> Self:
        factors = [as_margin(factor, training) for factor in self.factors]
        if (width := prod(factor.width for factor in factors)) > MOST_SLOTS:
            raise InputError(f"{self.name} has {width:,} cells, and the limit is {MOST_SLOTS:,}. Use --max-levels.")
        levels = () if self.is_shrunk else (factor for factor in factors if isinstance(factor, Levels))
        return self.changed(factors=factors, shares=[factor.shares(training) for factor in levels])

    def entries(self, frame: Frame) -> Entries:
        slots, values = self.factors[0].entries(frame)
        for factor in self.factors[1:]:
            more, shape = factor.entries(frame), (-1, len(frame))
            slots = (slots[:, None] * np.int32(factor.width) + more.slots).reshape(shape if len(frame) else (0, 0))
            values = (values[:, None] * more.values).reshape(slots.shape)
        return Entries(slots, values * self.is_fitted[slots] if any(self.contrasts) else values)

    def symbolic(self, row: SymbolicRow) -> SymbolicEntries:
        """Slots that are not fitted have coefficients of zero."""
        first, values = self.factors[0].symbolic(row)
        for factor in self.factors[1:]:
            more = factor.symbolic(row)
            first = first * factor.width + more.first
            values = {a * factor.width + b: values[a] * more.values[b] for a in values for b in more.values}
        return SymbolicEntries(first, values)

    def rating_axes(self) -> list[list[tuple[str | float, int]]]:
        return [axis for factor in self.factors for axis in factor.rating_axes()]

    def with_shares(self, shares: Mapping[str, Floats]) -> Self:
        known = zip(self.factors, self.shares, strict=False)
        return self.model_copy(update={"shares": [shares[f.of][:-1] if f.of in shares else rows for f, rows in known]})

    def fill_unseen(self, effects: Floats, means: Floats, separated: Mask | None) -> None:
        if self.is_absorbed:
            fill_with_mean(effects, means, separated)
            return
        cells = effects.reshape(*effects.shape[:-1], *self.shape).copy()
        for axis, shares in enumerate(self.shares, effects.ndim - 1):
            by_level = np.moveaxis(cells, axis, -1)
            by_level[..., np.r_[shares, 0] <= 0] = (by_level[..., :-1] @ np.array(shares))[..., None]
        effects[:] = cells.reshape(effects.shape)

    def penalty_bases(self, means: Floats) -> list[Floats | None]:
        """The Kronecker product of its factors' penalties."""
        cells, axes = np.abs(means).reshape(self.shape), range(len(self.factors))
        margins = (cells.sum(axis=tuple(other for other in axes if other != axis)) + 1e-300 for axis in axes)
        return [factor.penalty_bases(margin)[0] for factor, margin in zip(self.factors, margins, strict=True)]

    def slots_in(self, later: Self) -> Sequence[int | None]:
        moves = [old.slots_in(new) for old, new in zip(self.factors, later.factors, strict=True)]  # type: ignore[arg-type]
        return [None if None in cell else int(np.ravel_multi_index(cell, later.shape)) for cell in product(*moves)]  # type: ignore[arg-type]


def as_margin(factor: Factor, training: TrainingColumns) -> Factor:
    """As it has learned for an interaction, in which a spline has fewer knots."""
    if not isinstance(factor, Spline):
        return factor.learn(training)
    distinct = len(training.distributions[factor.of][0])
    return factor.learn(training, FEW_VALUES if distinct <= FEW_VALUES else MARGIN_KNOTS)
