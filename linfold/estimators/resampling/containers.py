"""Takes a sampler's input apart, into rows or into numbers and level codes, and puts it back in its own kind."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from dask.base import compute
from dask.delayed import delayed
from scipy.sparse import issparse, vstack

from linfold.core.block import Block
from linfold.core.design.design_info import DesignInfo, number_terms
from linfold.core.design.terms import Levels
from linfold.core.types import Array, Ints
from linfold.datasets.io.lazy import is_lazy
from linfold.errors import InputError
from linfold.estimators.inputs import Inputs
from linfold.estimators.outputs import delayed_each, joined_lazily


def plain(values: Any) -> Any:
    """NumPy, compressed rows, pandas or Dask."""
    if issparse(values):
        return values.tocsr()
    if is_lazy(values) or hasattr(values, "iloc"):
        return values
    return values.to_pandas() if hasattr(values, "to_pandas") else np.asarray(values)


def as_given(values: Any, given: Any) -> Any:
    """Undoes `plain`."""
    library = type(given).__module__.partition(".")[0]
    if isinstance(given, pd.DataFrame) and isinstance(values, pd.Series):
        return values.to_frame()
    if library == "polars":
        return type(given)(values)
    if library == "pyarrow":
        import pyarrow as pa

        if values.ndim == 1:
            return pa.array(np.asarray(values), given.type)
        return type(given).from_pandas(values, preserve_index=False)
    return values.tolist() if isinstance(given, list) else values.asformat(given.format) if issparse(given) else values


def take(values: Any, rows: Ints) -> Any:
    return getattr(values, "iloc", values)[rows]


def no_labels(y: Any, classes: Array) -> Any:
    """An empty vector of the kind, name and type of `y`."""
    example = getattr(y, "_meta", y)
    return example.iloc[:0].astype(known_type(example.dtype, classes)) if hasattr(example, "iloc") else classes[:0]


def known_type(kind: Any, values: Any) -> Any:
    """A Dask frame may not know its own categories."""
    if not isinstance(kind, pd.CategoricalDtype):
        return kind
    found = pd.Index(list(values)).dropna()
    return kind if found.isin(kind.categories).all() else pd.CategoricalDtype(found, kind.ordered)


def labels_like(example: Any, labels: Array) -> Any:
    return pd.Series(labels, name=example.name, dtype=example.dtype) if hasattr(example, "iloc") else np.asarray(labels)


def joined(pieces: Sequence[Any]) -> Any:
    if hasattr(pieces[0], "iloc"):
        return pd.concat(pieces, ignore_index=True)
    return vstack(pieces, format="csr") if issparse(pieces[0]) else np.concatenate(pieces)


@dataclass(frozen=True, eq=False)
class SmoteColumns:
    example: Any
    """No rows, with the columns and types of the output."""
    levels: dict[int, pd.Index]
    """The values of each categorical column, by its position."""

    @staticmethod
    def of(X: Any, categorical: list[int]) -> SmoteColumns:
        """Numbers become floats, so that a point between two integers is not truncated."""
        example = X._meta if is_lazy(X) else X[:0]
        found = [_distinct(X.iloc[:, index] if hasattr(X, "iloc") else X[:, index]) for index in categorical]
        levels = dict(zip(categorical, map(pd.Index, compute(*found)), strict=True))
        if not hasattr(X, "iloc"):
            return SmoteColumns(example.astype(object if levels and X.dtype.kind in "OSU" else _float(X.dtype)), levels)
        numeric = {name: kind for at, (name, kind) in enumerate(example.dtypes.items()) if at not in levels}
        for name, kind in numeric.items():
            if not pd.api.types.is_numeric_dtype(kind):
                raise InputError(f"Column {name!r} holds {kind}, not numbers: use SMOTENC, and name it as categorical.")
        kinds = {example.columns[at]: known_type(example.dtypes.iloc[at], known) for at, known in levels.items()}
        return SmoteColumns(example.astype(kinds | {name: _float(kind) for name, kind in numeric.items()}), levels)

    @property
    def numeric(self) -> list[int]:
        return [index for index in range(self.example.shape[1]) if index not in self.levels]

    def design(self, design: DesignInfo) -> DesignInfo:
        names = [str(name) for name in getattr(self.example, "columns", design.dense)]
        categorical = (Levels(of=names[index], levels=tuple(map(str, known))) for index, known in self.levels.items())
        return replace(design, terms=(*number_terms(names[index] for index in self.numeric), *categorical))

    def to_numbers(self, X: Any) -> Array:
        """Floats throughout: the numeric columns, then the codes."""
        frame = pd.DataFrame(X)
        numbers = frame.iloc[:, self.numeric].to_numpy(np.float64, na_value=np.nan)
        return np.column_stack([numbers, *(known.get_indexer(frame.iloc[:, at]) for at, known in self.levels.items())])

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
        for number, (index, known) in enumerate(self.levels.items()):
            assert block.codes is not None
            columns[index] = known[block.codes[:, number]]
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
    for column in chosen.tolist():
        if column not in (range(-len(names), len(names)) if by_position else names) or chosen.dtype == bool:
            raise InputError(f"categorical_features has {column!r}, which is not among the {len(names)} columns of X.")
    positions = sorted({column % len(names) if by_position else names.index(column) for column in chosen.tolist()})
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


def as_dask_frame(reading: Any, y: Any) -> tuple[Any, Any]:
    """The encoded features of `linfold.read(...)`, with levels as categories, and the labels."""
    from linfold.estimators.tables import with_table  # slow to import, and arrays do without it

    roles = reading.roles
    if roles.terms != "linear":
        raise InputError("A sampler returns the rows as they are, so --terms is for the model that is fitted to them.")
    if roles.weight or roles.offset or roles.exposure or reading.table.sources[0].is_sparse:
        raise InputError("A sampler returns only dense X and y: for this data, use linfold.train with resample.")
    data = with_table(Inputs(reading, y), "class", lambda data: data)
    design, name = data.rows.design, data.rows.design.targets[0]
    nothing = Block(np.empty((0, len(design.dense))), np.empty((0, len(design.categorical)), np.int32))
    decode = partial(_decoded, design, data.classes, replace(nothing, labels=np.empty(0, np.int32)))
    chunks, example = delayed_each(data.rows.partitions, decode), decode([])
    features = [delayed(pd.DataFrame.drop)(chunk, columns=name) for chunk in chunks]
    labels = [chunk[name] for chunk in chunks]
    return joined_lazily(features, example.drop(columns=name), ()), joined_lazily(labels, example[name], ())


def _decoded(design: DesignInfo, classes: Any, nothing: Block, blocks: Iterable[Block]) -> pd.DataFrame:
    block = Block.stack(list(blocks) or [nothing])
    columns = dict(zip(design.dense, block.dense.T.astype(np.float64), strict=True))
    for index, column in enumerate(design.categorical):
        assert block.codes is not None
        columns[column.name] = pd.Categorical.from_codes(block.codes[:, index], column.levels)
    first = design.width - design.sparse
    for slot in np.flatnonzero(design.is_shown[first:]):  # the columns of a formula's interactions and splines
        values = np.empty(0) if block.sparse is None else block.sparse[:, [slot]].toarray()[:, 0]
        columns[design.slot_names[first + slot]] = values
    return pd.DataFrame(columns | {design.targets[0]: classes[block.labels]})
