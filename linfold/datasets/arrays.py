"""NumPy, SciPy and Dask arrays as rows. Arrays in memory are viewed, not copied."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from dask.delayed import delayed
from scipy.sparse import csr_array, issparse

from linfold.core import engine
from linfold.core.block import Block
from linfold.core.data.rows import Rows
from linfold.core.design.design_info import DesignInfo, number_terms
from linfold.core.design.terms import SparseColumns
from linfold.core.engine import Partition
from linfold.core.jit import kernel
from linfold.core.types import Array, Ints, Mask
from linfold.datasets.io.lazy import (
    as_partitions,
    check_length,
    check_paired,
    chunks_like,
    delayed_rows,
    is_lazy,
    row_chunks,
)
from linfold.errors import InputError

WIDEST_LABEL_RANGE = 1 << 16
"""Integer labels that span no more than this are encoded by a table."""
DENSE_VALUES = 1 << 21
"""Sparse rows are expanded, and dense ones compressed, this many values at a time."""


def array_rows(X: Any, y: Any, weight: Any, offset: Any, as_classes: bool) -> tuple[Rows, Array | None]:
    """The rows, and the sorted classes in the type of `y`. Any of the columns beside `X` may be None."""
    columns = {"y": y, "sample_weight": weight, "offset": offset}
    design = _design_info(X, y)
    if not is_lazy(X):
        y, weight, offset = (_column(name, values, X.shape[0]) for name, values in columns.items())
        classes, labels = encode_labels(y) if as_classes else (None, None)
        block = replace(_block(X, None if as_classes else y, weight, offset), labels=labels)
        return Rows.of(block, with_classes(design, classes)).map(_computable), classes

    chunks, lengths = row_chunks(X)
    beside = [chunks_like(name, values, lengths) for name, values in columns.items()]
    classes, counts = _count_labels(beside[0]) if as_classes else (None, np.array(lengths)[:, None])
    given = tuple(values is not None for values in columns.values())
    inputs = zip(chunks, *filter(None, beside), strict=True)
    starts = np.cumsum([0, *lengths])
    partitions = (
        Partition(partial(_read, classes, given, at), chunk) for at, chunk in zip(starts, inputs, strict=False)
    )
    cell_counts = np.stack([counts, np.zeros_like(counts)], axis=1)
    return Rows(tuple(partitions), with_classes(design, classes), cell_counts, is_weighted=weight is not None), classes


def array_blocks(X: Any, offset: Any, design: DesignInfo) -> list[Partition[Block]]:
    """Rows to predict, dense or sparse as `design` is. A lazy array has one partition for each chunk of rows."""
    check_paired(X, offset=offset)
    if is_lazy(X) and offset is None and np.isnan(X.shape[0]):  # counting the rows would compute them
        read = partial(_read, None, (False, False, False), 0)
        partitions: Sequence[Partition[Block]] = [Partition(read, (chunk,)) for chunk in delayed_rows(X)]
    else:
        partitions = array_rows(X, None, None, offset, as_classes=False)[0].partitions
    return [partition.then(partial(_stored_like, design)) for partition in partitions]


def encode_labels(y: Array) -> tuple[Array, Ints]:
    """The sorted classes, and each row's index among them, in time linear in the rows."""
    if y.dtype.kind == "f":
        whole = _whole_numbers(y)
        classes, codes = encode_labels(whole)
        return classes.astype(y.dtype), codes
    if y.dtype.kind in "biu" and len(y) and (span := int(y.max()) - int(low := y.min())) < WIDEST_LABEL_RANGE:
        codes = np.subtract(y, low, dtype=np.int32, casting="unsafe")
        present = np.zeros(span + 1, bool)
        _mark(codes, present)
        classes = np.add(np.flatnonzero(present), low, dtype=y.dtype if y.dtype != bool else int, casting="unsafe")
        return classes.astype(y.dtype), codes if present.all() else (present.cumsum(dtype=np.int32) - 1).take(codes)
    if y.dtype.kind in "SU":
        classes = np.sort(np.unique_values(y))
        return classes, np.searchsorted(classes, y).astype(np.int32)
    from pandas import factorize

    codes, classes = factorize(y, sort=True)
    if codes.min(initial=0) < 0:
        raise InputError(f"y has no label in the row with index {codes.argmin()}: drop the rows without one.")
    if len({isinstance(label, str) for label in classes}) > 1:
        raise InputError(f"Unknown label type: y mixes {classes[0]!r} with {classes[-1]!r}. Use text or numbers.")
    return classes, codes.astype(np.int32)


@kernel
def _mark(codes: Ints, present: Mask) -> None:
    for code in codes:
        present[code] = True


def class_codes(y: Any) -> tuple[Array, Any]:
    """`encode_labels` for a vector of any kind. A lazy one takes a pass, and gives lazy codes."""
    if not is_lazy(y):
        return encode_labels(np.asarray(y))
    import dask.array

    chunks = delayed_rows(y)
    classes, counts = _count_labels(chunks)
    codes = (delayed(_codes_among)(classes, chunk) for chunk in chunks)
    sized = zip(codes, counts.sum(axis=1).tolist(), strict=True)
    return classes, dask.array.concatenate([dask.array.from_delayed(chunk, (size,), np.int32) for chunk, size in sized])


def _codes_among(classes: Array, y: Any) -> Ints:
    present, codes = encode_labels(np.asarray(y))
    return np.searchsorted(classes, present).astype(np.int32)[codes]


def _whole_numbers(y: Array) -> Ints:
    with np.errstate(invalid="ignore"):
        whole = y.astype(np.int64)
    for row in np.flatnonzero(whole != y)[:1]:
        if not np.isfinite(y[row]):
            shown = "NaN" if np.isnan(y[row]) else "infinity"
            raise InputError(f"Input y contains {shown} in the row with index {row}: drop the rows without a label.")
        raise InputError(f"Unknown label type: continuous. y holds {y[row]:g}, and a classifier needs classes.")
    return whole


def _count_labels(chunks: list[Any]) -> tuple[Array, Ints]:
    """The classes, and (chunks, classes) counts, from a pass over the labels alone."""
    found = engine.each(as_partitions(chunks), _count_chunk, "labels")
    classes, _ = encode_labels(np.concatenate([present for present, _ in found if len(present)] or [found[0][0]]))
    counts = np.zeros((len(chunks), len(classes)), np.int64)
    for row, (present, sizes) in zip(counts, found, strict=True):
        row[np.searchsorted(classes, present)] = sizes
    return classes, counts


def _count_chunk(chunks: Iterable[Any]) -> tuple[Array, Ints]:
    (chunk,) = chunks
    classes, codes = encode_labels(np.asarray(chunk))
    return classes, np.bincount(codes)


def _read(classes: Array | None, given: tuple[bool, ...], start: int, X: Any, *beside: Any) -> list[Block]:
    present = iter(beside)
    y, weight, offset = (np.asarray(next(present)) if is_given else None for is_given in given)
    block = _computable(_block(X, y if classes is None else None, weight, offset, start))
    return [block if classes is None else replace(block, labels=_codes_among(classes, y))]


def _design_info(X: Any, y: Any) -> DesignInfo:
    targets = () if y is None else ("y",) if y.ndim == 1 else tuple(f"y{index}" for index in range(y.shape[1]))
    if issparse(getattr(X, "_meta", X)):
        return DesignInfo((SparseColumns(count=X.shape[1]),), targets=targets)
    return DesignInfo(number_terms(f"x{index}" for index in range(X.shape[1])), targets=targets)


def with_classes(design: DesignInfo, classes: Array | None) -> DesignInfo:
    if classes is None:
        return design
    labels = (label.item() if isinstance(label, np.generic) else label for label in classes)
    return replace(
        design, classes=tuple(label if isinstance(label, int | float | str) else str(label) for label in labels)
    )


def _column(name: str, values: Any, rows: int) -> Any:
    if values is None:
        return None
    values = np.asarray(values)
    check_length(name, len(values), rows)
    return values


def _block(X: Any, target: Any, weight: Any, offset: Any, start: int = 0) -> Block:
    rows, sparse = X.shape[0], None
    if issparse(X):
        X, sparse = np.empty((rows, 0)), csr_array(X, dtype=np.float64)
        if not sparse.has_canonical_format:
            sparse = sparse.copy()
            sparse.sum_duplicates()
    return Block(
        np.asarray(X),
        sparse=sparse,
        target=_floats("y", target[:, None] if target is not None and target.ndim == 1 else target),
        weight=_floats("sample_weight", weight),
        offset=_floats("offset", offset),
        records=np.arange(start, start + rows, dtype=np.min_scalar_type(-start - rows - 1)),
    )


def _floats(name: str, values: Array | None) -> Array | None:
    if values is not None and values.dtype.kind == "c":
        raise InputError(f"Complex data not supported: {name} must hold real numbers.")
    try:
        return None if values is None else np.ascontiguousarray(values, np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must hold numbers: {error}.") from None


def _computable(block: Block) -> Block:
    """Compiled loops take native integers, float32 and float64. Other types are widened a block at a time."""
    kind = block.dense.dtype
    if kind.isnative and (kind.kind in "iu" or kind.char in "fd"):
        return block
    return replace(block, dense=block.dense.astype(np.float64))


def _stored_like(design: DesignInfo, blocks: Iterable[Block]) -> Iterable[Block]:
    step = max(DENSE_VALUES // design.width, 1)
    for block in blocks:
        if (block.sparse is not None) == bool(design.sparse):
            yield block
            continue
        for piece in (block[start : start + step] for start in range(0, len(block), step)):
            if piece.sparse is None:
                yield replace(piece, dense=piece.dense[:, :0], sparse=csr_array(piece.dense, dtype=np.float64))
            else:
                yield replace(piece, dense=piece.sparse.toarray(), sparse=None)
