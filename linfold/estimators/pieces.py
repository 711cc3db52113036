"""Picks and joins the rows of arrays, sparse matrices and frames alike, for the samplers."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy.sparse import issparse, vstack

from linfold.core.types import Array, Ints
from linfold.datasets.arrays import is_lazy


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

        return pa.array(values) if values.ndim == 1 else type(given).from_pandas(values, preserve_index=False)
    return values.tolist() if isinstance(given, list) else values.asformat(given.format) if issparse(given) else values


def take(values: Any, rows: Ints) -> Any:
    return getattr(values, "iloc", values)[rows]


def labels_like(y: Any, labels: Array) -> Any:
    """A series with the name and type of `y`, if that is one."""
    y = getattr(y, "_meta", y)
    if not isinstance(y, pd.Series):
        return np.asarray(labels)
    return pd.Series(labels, name=y.name).astype(y.dtype if len(getattr(y.dtype, "categories", "-")) else object)


def joined(pieces: Sequence[Any]) -> Any:
    if hasattr(pieces[0], "iloc"):
        return pd.concat(pieces, ignore_index=True)
    return vstack(pieces, format="csr") if issparse(pieces[0]) else np.concatenate(pieces)


def joined_lazily(chunks: list[Any], example: Any, tail: tuple[int, ...], lengths: Sequence[float] = ()) -> Any:
    """A Dask frame, series or array of delayed chunks like `example`, whose shape past the rows is `tail`."""
    if hasattr(example, "iloc"):
        import dask.dataframe

        return dask.dataframe.from_delayed(chunks, meta=example, verify_meta=False)
    import dask.array

    sized = zip(chunks, lengths or [np.nan] * len(chunks), strict=True)
    return dask.array.concatenate([dask.array.from_delayed(own, (size, *tail), meta=example) for own, size in sized])
