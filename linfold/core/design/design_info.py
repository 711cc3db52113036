"""The ordered terms of a model, and the slots of the design matrix that each one fills."""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from itertools import accumulate, pairwise

import numpy as np
import pyarrow as pa
from pydantic import TypeAdapter
from scipy.sparse import csr_array

from linfold.core.block import Block
from linfold.core.design.frame import Coded, Frame
from linfold.core.design.terms import AnyTerm, Hashed, Levels, Number, SparseColumns, Spline
from linfold.core.design.terms.term import BasisTerm, DenseTerm, Term
from linfold.core.jit import kernel
from linfold.core.types import Floats, Ints, Label, Mask

MANY_LEVELS = 256
"""Past this, solvers keep a term's block of the Hessian apart from the rest."""


@dataclass(frozen=True)
class DesignInfo:
    """The design matrix is [dense | levels | sparse], and the intercept is kept apart."""

    terms: tuple[AnyTerm, ...] = ()
    """As `in_storage_order` gives them."""
    fills: Mapping[str, float] = field(default_factory=dict, hash=False)
    """The number that stands for a missing value in each of some numeric columns."""
    targets: tuple[str, ...] = ("y",)
    classes: tuple[Label, ...] = ()
    """The sorted labels of a class target; empty for numeric and multi-label targets."""
    positive: int = 1
    """Which of two classes is the positive one."""
    weight: str = "sample_weight"
    offset: str = "offset"
    has_intercept: bool = True
    """False where a formula leaves it out."""
    label_pairs: tuple[tuple[Label, ...], ...] = ()
    """For each of several two-valued targets, its labels for 0 and 1."""

    def as_json(self) -> str:
        return _adapter().dump_json(self, exclude={"positive"}).decode()

    @staticmethod
    def of_json(text: str) -> DesignInfo:
        return _adapter().validate_json(text)

    @cached_property
    def slots(self) -> list[slice]:
        """Of each term."""
        return [slice(*ends) for ends in pairwise(accumulate((term.width for term in self.terms), initial=0))]

    @cached_property
    def width(self) -> int:
        return self.slots[-1].stop if self.terms else 0

    @cached_property
    def slot_names(self) -> tuple[str, ...]:
        return tuple(name for term in self.terms for name in term.slot_names)

    def names_of(self, slots: Ints) -> list[str]:
        """Of rising slots. Only their own terms list their names, since a fixed effect may have millions."""
        by_term = np.split(slots, np.searchsorted(slots, [span.stop for span in self.slots]))
        found = ((t.slot_names, at - span.start) for t, span, at in zip(self.terms, self.slots, by_term) if len(at))  # noqa: B905
        return [names[slot] for names, places in found for slot in places.tolist()]

    @cached_property
    def dense(self) -> tuple[str, ...]:
        """The names of the slots that a block stores as plain numbers."""
        return tuple(name for term in self.terms if isinstance(term, DenseTerm) for name in term.slot_names)

    @cached_property
    def categorical(self) -> tuple[Levels, ...]:
        return tuple(term for term in self.terms if isinstance(term, Levels))

    @cached_property
    def sparse(self) -> int:
        """How many slots a block stores as a sparse matrix."""
        return self.width - int(self.level_starts[-1])

    @cached_property
    def level_starts(self) -> Ints:
        """The first slot of each categorical term, then the first slot of the sparse part."""
        return np.cumsum([len(self.dense), *(term.width for term in self.categorical)], dtype=np.int64)

    @property
    def level_slots(self) -> list[slice]:
        return [slice(*ends) for ends in pairwise(self.level_starts)]

    def base_slots(self, shares: Floats) -> list[int]:
        """Of each categorical term's base level, given the mean of every slot over the training rows."""
        spans = zip(self.categorical, self.level_slots, strict=True)
        return [int(slots.start) + term.base_slot(shares[slots]) for term, slots in spans]

    @property
    def strata(self) -> int:
        """How many classes rows are counted by; numeric targets are all one class."""
        return max(len(self.classes), 1)

    @cached_property
    def is_shown(self) -> Mask:
        """Which slots users see as coefficients. Those of unseen levels are not among them."""
        mask = np.ones(self.width, bool)
        for term, slots in self._past_dense:
            mask[slots] = term.is_shown
        return mask

    @cached_property
    def _past_dense(self) -> list[tuple[AnyTerm, slice]]:
        return [pair for pair in zip(self.terms, self.slots, strict=True) if not isinstance(pair[0], DenseTerm)]

    @cached_property
    def is_smooth(self) -> bool:
        return any(term.is_smooth for term, _ in self._past_dense)

    @cached_property
    def smooth_names(self) -> dict[Hashable, str]:
        """Of the smooth terms by their keys, as a formula writes them."""
        smooths = (term for term, _ in self._past_dense if term.is_smooth)
        return {term.key: f"s({term.of})" if isinstance(term, Levels) else term.name for term in smooths}

    @cached_property
    def is_in_smooth(self) -> Mask:
        """The slots of smooth terms. The slope beside a spline is part of its curve, and means nothing alone."""
        mask = np.zeros(self.width, bool)
        for term, slots in self._past_dense:
            mask[slots] = term.is_smooth
            if isinstance(term, Spline) and term.of in self.plain_slots:
                mask[self.plain_slots[term.of]] = True
        return mask

    @cached_property
    def has_fixed_effects(self) -> bool:
        return any(term.is_fixed_effect for term, _ in self._past_dense)

    @cached_property
    def is_fixed_effect(self) -> Mask:
        """Which slots tables of coefficients leave out."""
        return np.array([term.is_fixed_effect for term in self.terms], bool).repeat([term.width for term in self.terms])

    def fill_unseen(self, slopes: Floats, means: Floats, separated: Mask | None = None) -> None:
        """Give the slots that no training row had their (..., width) `slopes`, given the mean of every slot."""
        shares = {term.of: means[slots] for term, slots in zip(self.categorical, self.level_slots, strict=True)}
        for term, slots in self._past_dense:
            is_separated = None if separated is None else separated[slots]
            term.with_shares(shares).fill_unseen(slopes[..., slots], means[slots], is_separated)

    @cached_property
    def is_numeric(self) -> Mask:
        """Which slots standardising rescales."""
        flags = np.array([term.is_standardized for term in self.terms], bool)
        return flags.repeat([term.width for term in self.terms])

    @cached_property
    def plain_slots(self) -> dict[str, int]:
        """The slot of each numeric column that is a term as it stands."""
        spans = zip(self.terms, self.slots, strict=True)
        return {term.of: slots.start for term, slots in spans if isinstance(term, Number)}

    def encode(self, frame: Frame) -> Block:
        """Where the dense terms are just the frame's numbers, the block shares their memory."""
        is_view = not frame.fills and len(self.dense) == len(frame.positions) and self.plain_slots == frame.positions
        dense = frame.numbers if is_view else np.empty((len(frame), len(self.dense)), order="F")
        codes = np.empty((len(frame), len(self.categorical)), np.int32)
        for term, slots in () if is_view else zip(self.terms, self.slots, strict=True):
            if isinstance(term, DenseTerm):
                term.encode(frame, dense[:, slots])
        for term, column in zip(self.categorical, codes.T, strict=True):
            term.encode(frame, column)
        sparse = self._sparse_part(frame) if self.sparse else None
        return Block(dense, codes if self.categorical else None, sparse, source=frame.source)

    def completed(self, block: Block) -> Block:
        """A block of the design that this one extends, with the automatic terms, which come from its own columns."""
        if not self.sparse or (block.sparse is not None and block.sparse.shape[1] == self.sparse):
            return block
        return replace(block, sparse=self._sparse_part(self.frame_of(block)))

    def frame_of(self, block: Block) -> Frame:
        """The columns that are terms as they stand."""
        columns = zip(self.categorical, () if block.codes is None else block.codes.T, strict=False)
        levels = {t.of: Coded(codes, pa.array([*t.levels, ""])) for t, codes in columns if not isinstance(t, Hashed)}
        return Frame(block.dense, self.plain_slots, levels)

    def _sparse_part(self, frame: Frame) -> csr_array:
        if not len(frame):
            return csr_array((0, self.sparse))
        if isinstance(last := self.terms[-1], SparseColumns):
            return last.encode(frame)
        first = self.width - self.sparse
        parts = [(t.entries(frame), slots.start - first) for t, slots in self._past_dense if isinstance(t, BasisTerm)]
        count = sum(len(entries.slots) for entries, _ in parts)
        slots, values, at = np.empty((len(frame), count), np.int32), np.empty((len(frame), count)), 0
        for entries, start in parts:
            _place(*entries, start, at, slots, values)
            at += len(entries.slots)
        ends = np.arange(0, slots.size + 1, count, dtype=np.int32 if slots.size < 2**31 else np.int64)
        matrix = csr_array((values.ravel(), slots.ravel(), ends), (len(frame), self.sparse))
        matrix.eliminate_zeros()  # a value at a knot has one entry, and a Hessian costs the square of their number
        return matrix


@kernel
def _place(slots: Ints, values: Floats, start: int, at: int, all_slots: Ints, all_values: Floats) -> None:
    for row in range(slots.shape[1]):
        for k in range(len(slots)):
            all_slots[row, at + k], all_values[row, at + k] = start + slots[k, row], values[k, row]


@cache
def _adapter() -> TypeAdapter[DesignInfo]:
    return TypeAdapter(DesignInfo)


def number_terms(names: Iterable[str]) -> tuple[Number, ...]:
    return tuple(Number(of=name) for name in names)


def in_storage_order(terms: Iterable[AnyTerm]) -> tuple[AnyTerm, ...]:
    """Terms of very many levels come last among the categorical ones, since solvers eliminate the last cheaply."""

    def rank(term: Term) -> tuple[bool, int]:
        if isinstance(term, Levels):
            return False, max(len(term.levels), MANY_LEVELS)
        return not isinstance(term, DenseTerm), 0

    return tuple(sorted(terms, key=rank))
