"""pandas, Polars and Arrow tables, viewed in place, and Dask data frames, computed once."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from linfold.core import engine
from linfold.core.engine import Partition
from linfold.datasets.io.lazy import check_length, chunks_like, delayed_rows, is_lazy, lengths_of
from linfold.datasets.io.source import Batch, Piece, Source, batches_of, even_spans, without_views
from linfold.errors import InputError

NAME = "the data frame"


def is_frame(data: object) -> bool:
    """Whether `data` is a pandas, Polars, Arrow or Dask table; it imports none of them."""
    library = {kind.__module__.partition(".")[0] for kind in type(data).__mro__}
    has_columns = hasattr(type(data), "columns") and getattr(data, "ndim", 2) == 2
    return has_columns and bool(library & {"pandas", "polars", "pyarrow", "dask"})


def frame_source(frame: Any, extra: Mapping[str, Any], name: str = NAME) -> Source:
    return DaskFrame(frame, extra) if hasattr(frame, "dask") else LocalFrame(_to_table(frame, extra), name)


class LocalFrame(Source):
    def __init__(self, table: pa.Table, name: str) -> None:
        super().__init__(name, table.schema, 8 * table.num_rows * table.num_columns)
        self.table = table

    def incomplete(self) -> set[str]:
        return {name for name, cells in zip(self.schema.names, self.table, strict=True) if cells.null_count}

    def pieces(self, columns: Sequence[str], size: int) -> list[Piece]:
        pieces = []
        for span, nbytes in even_spans(self.table.num_rows, size // self.row_bytes, self.row_bytes):
            # A table without columns would reach a worker without its rows.
            rows = self.table.slice(span.start, len(span)).select(columns or self.schema.names[:1])
            if engine.cluster() is not None:
                rows = rows.take(np.arange(len(span)))  # a view would be sent with all that it is cut from
            read = partial(_batches, rows, self.location, span.start)
            pieces.append(Piece(self, Partition(read, in_memory=True), nbytes))
        return pieces


class DaskFrame(Source):
    """Extra columns are matched by position, however they are chunked."""

    is_costly = True

    def __init__(self, frame: Any, extra: Mapping[str, Any]) -> None:
        partitions = delayed_rows(frame)
        lengths = lengths_of(partitions, None) if extra else ()
        chunked = {name: _chunked(name, values, lengths) for name, values in extra.items()}
        examples = {name: example for name, (_, example) in chunked.items()}
        super().__init__(NAME, _to_table(frame._meta, examples).schema, nbytes=0)  # it has partitions of its own
        self.extra = list(extra)
        self.chunks = list(zip(partitions, *(chunks for chunks, _ in chunked.values()), strict=True))

    def pieces(self, columns: Sequence[str], size: int) -> list[Piece]:
        return [
            Piece(self, Partition(partial(_partition, columns, self.extra, index), inputs), nbytes=0)
            for index, inputs in enumerate(self.chunks)
        ]


def _chunked(name: str, values: Any, lengths: tuple[int, ...]) -> tuple[list[Any], Any]:
    """Delayed chunks of these lengths, and an empty example of them."""
    example = getattr(values, "_meta", None)
    if hasattr(values, "to_dask_array") and not isinstance(values.dtype, np.dtype):
        values = values.astype(object)
    if not hasattr(example, "iloc"):
        example = np.empty(0, (values if is_lazy(values) else np.asarray(values)).dtype)
    return chunks_like(name, values, lengths), example


def _partition(columns: Sequence[str], extra: list[str], index: int, frame: Any, *more: Any) -> Iterator[Batch]:
    table = _to_table(frame, dict(zip(extra, more, strict=True)))
    return _batches(table.select(columns), f"{NAME}'s partition {index}", 0)


def _batches(table: pa.Table, location: str, before: int) -> Iterator[Batch]:
    start = 0
    for batch in map(Batch, batches_of(table)):
        yield replace(batch, location=location, start=start, rows_before=partial(int, before))
        start += len(batch)


def _to_table(frame: Any, extra: Mapping[str, Any]) -> pa.Table:
    if hasattr(frame, "iloc"):
        names = [str(name) for name in frame.columns]
        table = pa.table([_to_array(cells) for _, cells in frame.items()], names)
    else:
        table = pa.table(frame.collect() if hasattr(frame, "collect") else frame)
    for name, values in extra.items():
        check_length(name, len(values), table.num_rows)
        table = table.append_column(name, _to_array(values))
    return without_views(table)


def _to_array(values: Any) -> Any:
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values
    if hasattr(values, "to_arrow"):
        return values.to_arrow()
    if not len(values) and getattr(values, "dtype", None) == np.dtype(object):
        return pa.array([], pa.string())
    if getattr(values, "dtype", None) == np.dtype(float) and not np.isnan(np.asarray(values).min(initial=0)):
        return pa.array(np.asarray(values))  # Arrow's own search for NaN takes longer than a prediction
    if hasattr(values, "cat"):
        levels, codes = values.cat.categories, values.array.codes
        levels = levels.map(str) if levels.dtype.name.startswith(("interval", "period")) else levels  # of `pandas.cut`
        missing = codes < 0 if codes.min(initial=0) < 0 else None
        names = pa.chunked_array(_to_array(levels.to_series())).combine_chunks()
        return pa.DictionaryArray.from_arrays(pa.array(codes, mask=missing), names, ordered=True, safe=False)
    try:
        return pa.array(values, from_pandas=True)
    except pa.ArrowNotImplementedError:
        raise InputError(f"A column holds {values.dtype} values. Turn them into real numbers or text.") from None
    except UnicodeEncodeError:
        raise InputError("A column holds text that is not valid Unicode. Decode it again.") from None
    except pa.ArrowInvalid, pa.ArrowTypeError, OverflowError:  # several types, such as 1.5 and "?", or a long integer
        from pandas import isna

        return pa.array([None if isna(value) is True else str(value) for value in values], pa.string())
