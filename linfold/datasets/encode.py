"""From values to a block, by what an encoder has learned. Training and prediction share this path."""

from __future__ import annotations

import numpy as np
import pyarrow as pa
from scipy.sparse import csr_array

from linfold.core.block import Block
from linfold.core.jit import kernel
from linfold.core.model.encoder import MISSING_LEVEL, POOLED_LEVEL, Encoder, LevelColumn, TargetColumn
from linfold.core.model.model import Model
from linfold.core.types import Floats, Ints
from linfold.datasets.levels import Coded
from linfold.datasets.values import Values
from linfold.errors import InputError

_FALSE, _TRUE = ("false", "False", "FALSE", "0"), ("true", "True", "TRUE", "1")
_SPELLINGS = {"false": _FALSE, "0": _FALSE, "true": _TRUE, "1": _TRUE}


class Encode:
    def __init__(self, encoder: Encoder, means: Floats | None = None) -> None:
        """`means` fill the numeric columns that had no missing value in training."""
        self.encoder = encoder
        fills = np.array([np.nan if column.fill is None else column.fill for column in encoder.numbers])
        self.fills = fills if means is None else np.where(np.isnan(fills), means[: len(fills)], fills)
        self.flagged = [index for index, column in enumerate(encoder.numbers) if column.indicator]
        self.sparse_numbers = np.array(encoder.sparse_numbers, np.int32)
        self.lookups = {column.name: _Lookup(column) for column in encoder.categorical}

    @staticmethod
    def like(model: Model) -> Encode:
        return Encode(model.encoder, model.predictor.feature_mean)

    def is_view(self, holes: frozenset[str]) -> bool:
        """Whether a block's numbers are those of its values, not a copy."""
        return not (holes or self.flagged or self.encoder.products)

    def __call__(self, values: Values, source: str, first_record: int) -> Block:
        codes = target = None
        if self.lookups:
            codes = np.empty((len(values), len(self.lookups)), np.int32)
            for column, (name, lookup) in zip(codes.T, self.lookups.items(), strict=True):
                lookup.fill(values.levels[name], column)
        if values.targets and values.labels is None:
            pairs = zip(self.encoder.targets, values.targets, strict=True)
            columns = [label_indices(t, cells) if t.labels else np.asarray(cells) for t, cells in pairs]
            target = columns[0][:, None] if len(columns) == 1 else np.column_stack(columns)
        return Block(
            dense=values.numbers if self.is_view(values.holes) else self._dense(values),
            codes=codes,
            sparse=self._sparse(values.sparse, source) if self.encoder.sparse else None,
            labels=values.labels,
            target=None if target is None else target.astype(np.float64, copy=False),
            weight=values.weight,
            offset=values.offset,
            exposure=values.exposure,
            part=values.part,
            source=source,
            records=values.records + first_record,
        )

    def _dense(self, values: Values) -> Floats:
        columns, products = self.encoder.numbers, self.encoder.products
        dense = np.empty((len(values), len(self.encoder.layout.dense)), order="F")
        linear, terms, flags = np.split(dense, [len(columns), len(columns) + len(products)], axis=1)
        linear[:] = values.numbers
        flags[:] = np.isnan(linear[:, self.flagged])
        for index in (index for index, column in enumerate(columns) if column.name in values.holes):
            linear[np.isnan(linear[:, index]), index] = self.fills[index]
        # One pow is accurate to the last bit, where repeated products would round at every step.
        with np.errstate(over="ignore", invalid="ignore"):
            powers = {(i, p): linear[:, i] ** p for i, p in {factor for term in products for factor in term}}
            for column, (first, *others) in zip(terms.T, products, strict=True):
                column[:] = powers[first]
                for factor in others:
                    column *= powers[factor]
        return dense

    def _sparse(self, sparse: csr_array | None, source: str) -> csr_array:
        """Columns that training never saw have no effect."""
        start = self.encoder.sparse_start
        if sparse is None:
            raise InputError(f"The model takes sparse rows, which {source} does not hold. Give a LIBSVM file.")
        if sparse.indices.min(initial=start) < start:
            raise InputError(f"{source} has feature index 0, but the training data counts from 1. Renumber it.")
        slots = sparse.indices - start
        if len(used := self.sparse_numbers):
            slots, numbers = np.searchsorted(used, slots).astype(slots.dtype), slots
            is_known = used.take(slots, mode="clip") == numbers
        else:
            is_known = slots < self.encoder.sparse
        ends = np.append(0, np.cumsum(is_known))[sparse.indptr].astype(sparse.indptr.dtype)
        return csr_array((sparse.data[is_known], slots[is_known], ends), (sparse.shape[0], self.encoder.sparse))


class _Lookup:
    """Level codes. A missing value is a level like any other: its own, pooled or unseen."""

    def __init__(self, column: LevelColumn) -> None:
        known = (*column.levels, *column.pooled)
        pool = column.levels.index(POOLED_LEVEL) if column.pooled else 0
        codes = [*range(len(column.levels)), *[pool] * len(column.pooled)]
        # Booleans are True, true or 1 as a format has it.
        booleans = [(_SPELLINGS.get(level.lower()), code) for level, code in zip(known[:3], codes, strict=False)]
        is_boolean = all(level.lower() in _SPELLINGS or level == MISSING_LEVEL for level in known[:4])
        aliases = {alias: code for spellings, code in booleans * is_boolean for alias in spellings or ()}
        self.known = pa.array([*known, *aliases], pa.string())
        self.missing = known.index(MISSING_LEVEL) if MISSING_LEVEL in known else -1
        self.codes = np.array([*codes, *aliases.values(), len(column.levels)], np.int32)

    def fill(self, cells: Coded, out: Ints) -> None:
        cells.recoded(self.codes[cells.places(self.known, unknown=-1, missing=self.missing)], out)


def label_indices(target: TargetColumn, cells: Coded | Floats) -> Ints:
    """Each row's position among the target's labels, which the profile has shown to include them all."""
    if isinstance(cells, Coded):
        return cells.recoded(cells.places(pa.array(target.labels, pa.string()), unknown=-1, missing=-1))
    known = np.array(target.labels, np.float64)
    order = np.argsort(known).astype(np.int32)
    return _find(np.ascontiguousarray(cells), known[order], order)


@kernel
def _find(cells: Floats, ascending: Floats, positions: Ints) -> Ints:
    """A binary search for all cells abreast and without branches, which labels in random order would mispredict."""
    found, size = np.zeros(len(cells), np.int32), len(ascending)
    while size > 1:
        half = size // 2
        for row in range(len(cells)):
            found[row] += half * (ascending[np.uint32(found[row] + half)] <= cells[row])
        size -= half
    for row in range(len(cells)):
        found[row] = positions[np.uint32(found[row])]
    return found
