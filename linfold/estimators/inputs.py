"""Whatever `fit` and `predict` are given, as rows."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import numpy as np
from scipy.sparse import issparse
from sklearn.exceptions import DataConversionWarning
from sklearn.utils import check_array

from linfold.core.block import Block
from linfold.core.engine import Partition
from linfold.core.model.encoder import Encoder
from linfold.core.rows import Rows
from linfold.core.types import Array
from linfold.datasets.arrays import array_rows, is_lazy
from linfold.errors import InputError

T = TypeVar("T")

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


@dataclass(frozen=True, eq=False)
class Features:
    """Rows to predict."""

    partitions: Sequence[Partition[Block]]
    lengths: Sequence[float] | None
    """For lazy input, the rows of each partition, NaN where unknown."""


def is_table(X: Any) -> bool:
    """`linfold.read(...)`, or a data frame of any library unless it is just numbers in numbered columns."""
    if not hasattr(type(X), "columns"):
        return is_reading(X)
    is_numbered = hasattr(X, "iloc") and not is_lazy(X) and X.columns.dtype.kind == "i"
    return not (is_numbered and all(kind.kind in "biuf" for kind in X.dtypes))


def is_reading(X: Any) -> bool:
    return "roles" in getattr(type(X), "__dataclass_fields__", ())


def with_data(inputs: Inputs, target: Target, work: Callable[[Data], T]) -> T:
    """Run `work` on the rows; again, if it meets missing values that a table's metadata hid."""
    y = None if target == "none" else inputs.y
    if y is None and target != "none" and not is_reading(inputs.X):
        raise InputError("This estimator requires y to be passed, but the target y is None.")
    X = inputs.X if is_table(inputs.X) else as_matrix(inputs.X)
    weight, offset = as_vector(WEIGHT, inputs.weight, X), as_vector(OFFSET, inputs.offset, X)
    y = None if y is None else as_target(y, target)
    if is_table(X):
        from linfold.estimators.tables import with_table  # slow to import, and arrays do without it

        return with_table(Inputs(X, y, weight, offset), target, work)
    if y is not None and y.ndim == 2 and hasattr(y, "columns"):
        y = y.to_dask_array() if is_lazy(y) else np.asarray(y)
    is_flat = y is not None and y.ndim == 1
    rows, classes = array_rows(X, y, weight, offset, as_classes=target.startswith("class") and is_flat)
    encoder = Encoder.plain(rows.layout)
    if target == "classes" and not is_flat:
        encoder = encoder.changed(targets=tuple(t.changed(kind="integer", labels=(0, 1)) for t in encoder.targets))
    encoder = encoder.changed(weight=None if weight is None else WEIGHT, offset=None if offset is None else OFFSET)
    return work(Data(rows, encoder, classes, None, is_flat))


def as_matrix(X: Any) -> Any:
    """A 2-D array of real numbers. Its values are not read: the solvers report those that are not finite."""
    if is_lazy(X):
        X = X.to_dask_array() if hasattr(X, "to_dask_array") else X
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
