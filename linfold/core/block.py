"""Some rows, in memory."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.sparse import csr_array, issparse, vstack

from linfold.core.types import Array, Floats, Ints

BLOCK_BYTES = 16 << 20
"""Sources aim for blocks of this size: large enough to hide Python's overhead, small beside any budget."""


@dataclass(frozen=True, eq=False)
class Block:
    """`n` rows, with the columns that a `DesignInfo` names."""

    dense: Array
    """(n, d) numbers of any real type and memory order; may be a view of the caller's array."""
    codes: Ints | None = None
    """(n, c) int32 level codes."""
    sparse: csr_array | None = None
    """(n, s) with sorted, distinct column indices in each row."""
    labels: Ints | None = None
    """(n,) int32 indices into the design's classes."""
    target: Floats | None = None
    """(n, t) numeric targets, or 0 and 1 for each of several labels."""
    weight: Floats | None = None
    offset: Floats | None = None
    exposure: Floats | None = None
    """(n,) above 0. The target is a total over this much time, area or trials."""
    clusters: Array | None = None
    """(n, ways) uint64: the hash of each row's cluster, for standard errors."""
    part: Ints | None = None
    """(n,) int32: which fold of the split each row is in, or its test part. Absent means part 0."""
    ordinal: Ints | None = None
    """(n,) each row's position among all the rows of its part and class; see `Rows.numbered`."""
    copies: Ints | None = None
    """(n, 2) the range of ordinals that a weighted row would have if it were repeated; see `Frequencies`."""
    source: str = ""
    records: Ints | None = None
    """(n,) record numbers within `source`, from 0. With it they are the row ids that messages cite."""

    def __len__(self) -> int:
        return len(self.dense)

    def __getitem__(self, rows: slice | Array) -> Block:
        return replace(self, **{name: pick(values, rows) for name, values in self._columns().items()})

    def _columns(self) -> dict[str, Any]:
        return {name: values for name, values in vars(self).items() if values is not None and name != "source"}

    @property
    def fields(self) -> list[str]:
        """Those that it has for each row."""
        return list(self._columns())

    @property
    def nbytes(self) -> int:
        return sum(map(nbytes_of, self._columns().values()))

    def as_rates(self) -> Block:
        """Targets per unit of exposure, weighted by it. The exposure stays, for what needs the totals back."""
        if self.exposure is None:
            return self
        target = None if self.target is None else self.target / self.exposure[:, None]
        return replace(self, target=target, weight=self.exposure * (1 if self.weight is None else self.weight))

    def cells(self, strata: int) -> Ints:
        """Each row's cell: its part × `strata` + its class."""
        if self.part is None:
            return np.zeros(len(self), np.int32) if self.labels is None else self.labels
        return self.part if self.labels is None else self.part * np.int32(strata) + self.labels

    @staticmethod
    def stack(blocks: Sequence[Block]) -> Block:
        """The rows of several blocks with the same fields, in order. Only test rows may lack clusters."""
        if any(block.clusters is None for block in blocks):
            blocks = [replace(block, clusters=None) for block in blocks]
        stacked: dict[str, Any] = {
            name: (vstack if name == "sparse" else np.concatenate)([getattr(block, name) for block in blocks])
            for name in blocks[0]._columns()
        }
        return replace(blocks[0], **stacked)


def copies_of(block: Block) -> Ints:
    return np.ones(len(block), np.int64) if block.copies is None else block.copies[:, 1] - block.copies[:, 0]


def nbytes_of(values: Any) -> int:
    parts = (values.data, values.indices, values.indptr) if issparse(values) else (values,)
    return sum(part.nbytes for part in parts)


def pick(values: Any, rows: slice | Array) -> Any:
    """`values[rows]`. `take` is up to several times quicker than indexing, but would copy a strided array whole."""
    if isinstance(values, np.ndarray) and isinstance(rows, np.ndarray) and rows.dtype != bool and values.flags.forc:
        return values.take(rows, axis=0) if values.flags.c_contiguous else values.T.take(rows, axis=1).T
    return values[rows]
