"""Whatever `fit` and `predict` are given, as rows."""

import warnings
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from scipy.sparse import issparse
from sklearn.exceptions import DataConversionWarning
from sklearn.utils import check_array

from linfold.core.block import BLOCK_BYTES, Block
from linfold.core.data.rows import Rows
from linfold.core.design.design_info import number_terms
from linfold.core.design.encoder import Encoder
from linfold.core.engine import Partition
from linfold.core.types import Array
from linfold.datasets.arrays import array_rows
from linfold.datasets.io.lazy import as_array, is_lazy
from linfold.errors import InputError

Target = Literal["number", "numbers", "class", "classes", "none"]
"""What an estimator learns from. The plurals allow several columns: multi-output, or multi-label."""
WEIGHT, OFFSET = "sample_weight", "offset"


@dataclass(frozen=True, eq=False)
class Inputs:
    """The arguments of `fit`."""

    X: Any
    y: Any = None
    weight: Any = None
    offset: Any = None


@dataclass(frozen=True, eq=False)
class Data:
    rows: Rows
    encoder: Encoder
    classes: Array | None
    """In the type of the caller's labels."""
    columns: tuple[str, ...] | None
    """The features in the caller's order, where they have names."""
    is_flat: bool
    """The target came as one vector."""
    notes: Sequence[str] = ()
    is_numbered: bool = False
    """The features came as a frame whose columns are 0, 1, 2, ..."""


@dataclass(frozen=True, eq=False)
class Features:
    """Rows to predict."""

    partitions: Sequence[Partition[Block]]
    lengths: Sequence[float] | None
    """For lazy input, the rows of each partition, NaN where unknown."""


def is_table(X: Any) -> bool:
    """`linfold.read(...)`, or a data frame of any library unless it is just numbers in columns 0, 1, 2, ..."""
    if not hasattr(type(X), "columns"):
        return is_reading(X)
    return not (integer_labels(X) == list(range(len(X.columns))) and all(kind.kind in "biuf" for kind in X.dtypes))


def integer_labels(X: Any) -> list[int] | None:
    """Those of a pandas frame's columns, if they are integers."""
    is_pandas = hasattr(type(X), "columns") and hasattr(X, "iloc") and not is_lazy(X)
    return X.columns.tolist() if is_pandas and X.columns.dtype.kind in "iu" else None


def arranged(X: Any, encoder: Encoder, is_numbered: bool) -> Any:
    """Rows to predict, with the columns of training in their order wherever names will not match them."""
    if (labels := integer_labels(X)) is not None:
        if is_numbered and sorted(labels) == list(range(len(labels))):
            return X.sort_index(axis=1)
        if {*map(str, labels)}.isdisjoint(encoder.features):
            return X.set_axis(range(len(labels)), axis=1)
    elif encoder.sparse and (used := encoder.sparse.used) and issparse(X) and X.shape[1] > used[-1]:
        return X.tocsr()[:, list(used)]
    return X


def is_reading(X: Any) -> bool:
    """Told by name, since importing the class loads every file reader, and arrays need none."""
    return (type(X).__module__, type(X).__name__) == ("linfold.datasets.reading", "Reading")


def array_data(inputs: Inputs, target: Target, names: tuple[str, ...] | None) -> Data:
    """`names` are those of a frame that the array stands for."""
    y, is_flat = inputs.y, inputs.y is not None and inputs.y.ndim == 1
    given = list(getattr(y, "columns", [y.name] if hasattr(y, "to_frame") else []))
    if hasattr(y, "columns"):
        y = as_array(y) if is_lazy(y) else np.asarray(y)
    rows, classes = array_rows(inputs.X, y, inputs.weight, inputs.offset, target.startswith("class") and is_flat)
    if names is not None:
        targets = tuple(free_name(name, names) for name in given or rows.design.targets)
        rows = replace(rows, design=replace(rows.design, terms=number_terms(names), targets=targets))
    encoder = Encoder.plain(rows.design)
    if target == "classes" and not is_flat:
        encoder = encoder.changed(targets=tuple(t.changed(kind="integer", labels=(0, 1)) for t in encoder.targets))
    weight = None if inputs.weight is None else free_name(WEIGHT, names or ())
    offset = None if inputs.offset is None else free_name(OFFSET, names or ())
    return Data(rows, encoder.changed(weight=weight, offset=offset, missing="error"), classes, names, is_flat)


def free_name(name: object, taken: Collection[str]) -> str:
    """For a column that came as an argument of its own, and may have no name or a feature's."""
    name = "y" if name is None else str(name)
    return free_name(f"{name}_", taken) if name in taken else name


def as_number_array(frame: Any) -> Array | None:
    """A pandas frame of plain numbers as one array, if that is a view or small. It spares the trip through Arrow."""
    if is_lazy(frame) or not hasattr(frame, "iloc") or not frame.size or not frame.columns.is_unique:
        return None
    is_numeric = all(isinstance(kind, np.dtype) and kind.kind in "iuf" for kind in set(frame.dtypes))
    if not is_numeric or frame.columns.inferred_type != "string":
        return None
    # Columns that lie in one block give the same memory each time; others are copied.
    is_view = np.may_share_memory(frame.iloc[:1].to_numpy(), frame.iloc[:1].to_numpy())
    return frame.to_numpy() if is_view or 8 * frame.size <= BLOCK_BYTES else None


def as_matrix(X: Any) -> Any:
    """A 2-D array of real numbers. Its values are not read: the solvers report those that are not finite."""
    if is_lazy(X):
        X = as_array(X) if hasattr(X, "to_dask_array") else X
        if X.ndim != 2 or X.dtype.kind == "c":
            raise InputError(f"X must be a 2-D array of real numbers, not a {X.ndim}-D array of {X.dtype}.")
        return X.copy().compute_chunk_sizes() if np.isnan(X.shape[1]) else X
    if type(X) is np.ndarray and X.ndim == 2 and X.size and X.dtype.kind in "biuf":
        return X
    return check_array(_unmasked(X), accept_sparse="csr", ensure_all_finite=False, input_name="X")


def as_target(y: Any, target: Target) -> Any:
    """With one dimension or, where `target` allows several columns, two. pandas and Dask values stay as they are."""
    if not is_lazy(y) and not hasattr(y, "iloc"):
        y = y.toarray() if issparse(y) else y.to_pandas() if hasattr(y, "columns") else np.asarray(_unmasked(y))
    columns = 1 if y.ndim != 2 else y.shape[1]
    if y.ndim not in (1, 2) or columns == 0 or (columns > 1 and target in ("number", "class")):
        raise InputError(f"y should be a 1d array, got an array of shape {y.shape} instead.")
    if y.ndim == 1 or columns > 1 or target == "numbers":
        return y
    message = "A column-vector y was passed when a 1d array was expected. Pass y.ravel() instead."
    warnings.warn(message, DataConversionWarning, stacklevel=5)
    return getattr(y, "iloc", y)[:, 0]


def as_vector(name: str, values: Any, X: Any) -> Any:
    if values is None:
        return None
    values = values if is_lazy(values) else np.asarray(_unmasked(values))
    if values.ndim == 0 and not is_lazy(X) and not is_reading(X):
        return np.full(X.shape[0], values)
    if values.ndim != 1:
        raise InputError(f"{name} must have one number for each row, not shape {values.shape}.")
    return values


def _unmasked(values: Any) -> Any:
    """What lies under a mask is missing, not data."""
    return values.astype(float).filled(np.nan) if np.ma.is_masked(values) else values
