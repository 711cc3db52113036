"""Turns a sampler's input into numbers and level codes, and synthetic rows back into the input's own kind."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from dask.base import compute

from linfold.core.block import Block
from linfold.core.design.design_info import DesignInfo, number_terms
from linfold.core.design.terms import Levels
from linfold.core.types import Array
from linfold.datasets.io.lazy import is_lazy
from linfold.errors import InputError
from linfold.estimators.resampling.pieces import known_type


@dataclass(frozen=True, eq=False)
class Columns:
    example: Any
    """No rows, with the columns and types of the output."""
    levels: dict[int, pd.Index]
    """The values of each categorical column, by its position."""

    @staticmethod
    def of(X: Any, categorical: list[int]) -> Columns:
        """Numbers become floats, so that a point between two integers is not truncated."""
        example = X._meta if is_lazy(X) else X[:0]
        found = [_distinct(X.iloc[:, index] if hasattr(X, "iloc") else X[:, index]) for index in categorical]
        levels = dict(zip(categorical, map(pd.Index, compute(*found)), strict=True))
        if not hasattr(X, "iloc"):
            return Columns(example.astype(object if levels and X.dtype.kind in "OSU" else _float(X.dtype)), levels)
        numeric = {name: kind for at, (name, kind) in enumerate(example.dtypes.items()) if at not in levels}
        for name, kind in numeric.items():
            if not pd.api.types.is_numeric_dtype(kind):
                raise InputError(f"Column {name!r} holds {kind}, not numbers: use SMOTENC, and name it as categorical.")
        kinds = {example.columns[at]: known_type(example.dtypes.iloc[at], own) for at, own in levels.items()}
        return Columns(example.astype(kinds | {name: _float(kind) for name, kind in numeric.items()}), levels)

    @property
    def numeric(self) -> list[int]:
        return [index for index in range(self.example.shape[1]) if index not in self.levels]

    def design(self, design: DesignInfo) -> DesignInfo:
        names = [str(name) for name in getattr(self.example, "columns", design.dense)]
        categorical = (Levels(of=names[index], levels=tuple(map(str, own))) for index, own in self.levels.items())
        return replace(design, terms=(*number_terms(names[index] for index in self.numeric), *categorical))

    def to_numbers(self, X: Any) -> Array:
        """Floats throughout: the numeric columns, then the codes."""
        frame = pd.DataFrame(X)
        numbers = frame.iloc[:, self.numeric].to_numpy(np.float64, na_value=np.nan)
        return np.column_stack([numbers, *(own.get_indexer(frame.iloc[:, at]) for at, own in self.levels.items())])

    def split(self, block: Block) -> Block:
        size = len(self.numeric)
        codes = np.ascontiguousarray(block.dense[:, size:], np.int32) if self.levels else None
        return replace(block, dense=block.dense[:, :size], codes=codes)

    def cast(self, X: Any) -> Any:
        return X.astype(self.example.dtypes if hasattr(X, "iloc") else self.example.dtype)

    def restore(self, blocks: Iterable[Block]) -> Any:
        block = Block.stack(list(blocks))
        if not self.levels and not hasattr(self.example, "iloc"):
            values = block.dense if block.sparse is None else type(self.example)(block.sparse)
            return values.astype(self.example.dtype, copy=False)
        columns = dict(zip(self.numeric, block.dense.T, strict=True))
        for number, (index, own) in enumerate(self.levels.items()):
            assert block.codes is not None
            columns[index] = own[block.codes[:, number]]
        frame = pd.DataFrame(dict(sorted(columns.items())))
        if hasattr(self.example, "iloc"):
            return self.cast(frame.set_axis(self.example.columns, axis=1))
        return frame.to_numpy(self.example.dtype)


def categorical_positions(chosen: Any, X: Any) -> list[int]:
    """From indices, names, a mask, or "auto" for a frame's text and category columns."""
    names = list(getattr(X, "columns", range(X.shape[1])))
    if isinstance(chosen, str) and chosen == "auto" and hasattr(X, "columns"):
        chosen = [not pd.api.types.is_numeric_dtype(kind) for kind in X.dtypes]
    chosen = np.atleast_1d(chosen)
    if chosen.dtype == bool and len(chosen) == len(names):
        chosen = np.flatnonzero(chosen)
    by_position = chosen.dtype.kind in "iu"
    for own in chosen.tolist():
        if own not in (range(-len(names), len(names)) if by_position else names) or chosen.dtype == bool:
            raise InputError(f"categorical_features has {own!r}, which is not among the {len(names)} columns of X.")
    positions = sorted({own % len(names) if by_position else names.index(own) for own in chosen.tolist()})
    if not 0 < len(positions) < len(names):
        raise InputError(
            f"SMOTENC needs both numeric and categorical columns, and {len(positions)} of {len(names)} feature(s) are "
            "categorical. For numbers alone, use SMOTE."
        )
    return positions


def _distinct(values: Any) -> Any:
    if not is_lazy(values):
        return pd.unique(values)
    return values.unique() if hasattr(values, "unique") else np.unique(values)


def _float(kind: Any) -> Any:
    return np.float32 if kind == np.float32 else np.float64
