"""The columns of a sparse matrix or a LIBSVM file, as they are."""

from collections.abc import Sequence
from functools import cached_property
from typing import Literal, Self

import numpy as np
from scipy.sparse import csr_array

from linfold.core.design.frame import Frame
from linfold.core.design.symbolic import SymbolicEntries, SymbolicRow
from linfold.core.design.terms.term import Term
from linfold.core.types import Ints
from linfold.errors import InputError


class SparseColumns(Term):
    kind: Literal["sparse"] = "sparse"
    count: int
    start: int = 0
    """The index that the source gives to its first column."""
    used: tuple[int, ...] = ()
    """The columns that have a slot, counted from that index, where they are few among many."""

    @property
    def name(self) -> str:
        return "the sparse columns"

    @property
    def inputs(self) -> tuple[str, ...]:
        return ()

    @property
    def slot_names(self) -> Sequence[str]:
        return [f"x{index}" for index in self.used or range(self.count)]

    @property
    def width(self) -> int:
        return self.count

    @property
    def is_standardized(self) -> bool:
        return True

    @cached_property
    def indices(self) -> Ints:
        """The source's index of each slot."""
        return self.start + (np.array(self.used) if self.used else np.arange(self.count))

    def encode(self, frame: Frame) -> csr_array:
        """Columns that training never saw have no effect."""
        if (matrix := frame.sparse) is None:
            raise InputError(f"The model takes sparse rows, which {frame.source} does not hold. Give a LIBSVM file.")
        if matrix.indices.min(initial=self.start) < self.start:
            raise InputError(f"{frame.source} has feature index 0, but the training data counts from 1. Renumber it.")
        if self.used:
            slots = np.searchsorted(self.indices, matrix.indices).astype(matrix.indices.dtype)
            is_known = self.indices.take(slots, mode="clip") == matrix.indices
        else:
            is_known = (slots := matrix.indices - self.start) < self.count
        ends = np.append(0, np.cumsum(is_known))[matrix.indptr].astype(matrix.indptr.dtype)
        return csr_array((matrix.data[is_known], slots[is_known], ends), (matrix.shape[0], self.count))

    def slots_in(self, later: Self) -> Sequence[int | None]:
        slots = {index: slot for slot, index in enumerate(later.indices.tolist())}
        return list(map(slots.get, self.indices.tolist()))

    def symbolic(self, row: SymbolicRow) -> SymbolicEntries:
        raise InputError("SQL and ONNX cannot express the sparse columns, which have no names. Export a .csv table.")

    def rating_axes(self) -> list[list[tuple[str | float, int]]]:
        return [[(f"(per unit of {name})", slot) for slot, name in enumerate(self.slot_names)]]
