"""The ordered terms of a model, and the slots of the design matrix that each one fills."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache, cached_property
from itertools import accumulate, pairwise

import numpy as np
from pydantic import TypeAdapter
from scipy.sparse import hstack

from linfold.core.block import Block
from linfold.core.design.frame import Frame
from linfold.core.design.terms import AnyTerm, Levels, Number
from linfold.core.design.terms.term import CodedTerm, DenseTerm, SparseTerm, Term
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
        """Which slots users see as coefficients: all but those of unseen levels."""
        mask = np.ones(self.width, dtype=bool)
        mask[self.level_starts[1:] - 1] = False
        return mask

    @cached_property
    def is_numeric(self) -> Mask:
        """Which slots standardising rescales."""
        flags = np.array([term.is_standardized for term in self.terms], bool)
        return flags.repeat([term.width for term in self.terms])

    @cached_property
    def plain_slots(self) -> dict[str, int]:
        """The slot of each numeric column that is a term as it stands."""
        spans = zip(self.terms, self.slots, strict=True)
        return {term.of: slots.start for term, slots in spans if isinstance(term, Number) and isinstance(term.of, str)}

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
        parts = [term.encode(frame) for term in self.terms if isinstance(term, SparseTerm)] if self.sparse else []
        sparse = hstack(parts, "csr") if len(parts) > 1 else next(iter(parts), None)
        return Block(dense, codes if self.categorical else None, sparse, source=frame.source)


@cache
def _adapter() -> TypeAdapter[DesignInfo]:
    return TypeAdapter(DesignInfo)


def number_terms(names: Iterable[str]) -> tuple[Number, ...]:
    return tuple(Number(of=name) for name in names)


def in_storage_order(terms: Iterable[AnyTerm]) -> tuple[AnyTerm, ...]:
    """Terms of very many levels come last among the categorical ones, since solvers eliminate the last cheaply."""

    def rank(term: Term) -> tuple[bool, int]:
        return isinstance(term, SparseTerm), max(term.width - 1, MANY_LEVELS) if isinstance(term, CodedTerm) else 0

    return tuple(sorted(terms, key=rank))
