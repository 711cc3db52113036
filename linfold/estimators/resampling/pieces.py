"""Picks and joins the rows of arrays, sparse matrices and frames alike, for the samplers."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy.sparse import issparse, vstack

from linfold.core.types import Array, Ints
from linfold.datasets.io.lazy import is_lazy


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
    if (
        isinstance(kind, pd.CategoricalDtype)
        and not (found := pd.Index(list(values)).dropna()).isin(kind.categories).all()
    ):
        return pd.CategoricalDtype(found, kind.ordered)
    return kind


def labels_like(example: Any, labels: Array) -> Any:
    return pd.Series(labels, name=example.name, dtype=example.dtype) if hasattr(example, "iloc") else np.asarray(labels)


def joined(pieces: Sequence[Any]) -> Any:
    if hasattr(pieces[0], "iloc"):
        return pd.concat(pieces, ignore_index=True)
    return vstack(pieces, format="csr") if issparse(pieces[0]) else np.concatenate(pieces)


def joined_lazily(chunks: list[Any], example: Any, tail: tuple[int, ...], lengths: Sequence[float] = ()) -> Any:
    """A Dask frame, series or array of delayed chunks like `example`, whose shape past the rows is `tail`."""
    if hasattr(example, "iloc"):
        import dask.dataframe

        return dask.dataframe.from_delayed(chunks, meta=example)
    import dask.array

    sized = zip(chunks, lengths or [np.nan] * len(chunks), strict=True)
    return dask.array.concatenate([dask.array.from_delayed(own, (size, *tail), meta=example) for own, size in sized])
