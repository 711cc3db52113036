"""Dask arrays and frames as delayed chunks of rows, in an order that is the same each time they are computed.

X and y are separate collections, so that order is all that pairs a row with its label.
"""

import copy
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any
from uuid import uuid4

import numpy as np
from dask.delayed import Delayed
from dask.highlevelgraph import HighLevelGraph

from linfold.core import engine
from linfold.core.engine import Partition
from linfold.errors import InputError

_SHUFFLE = re.compile(r"(diskshuffle|p2pshuffle|hashjoinp2p|taskshuffle|simpleshuffle)-\w+")


def is_lazy(values: object) -> bool:
    return hasattr(values, "__dask_graph__")


def delayed_rows(values: Any) -> list[Any]:
    if hasattr(values, "chunks"):
        rows = values if values.numblocks[1:] in ((), (1,)) else values.rechunk({1: -1})
    else:
        # Dask plans X and y apart. Even simplifying moves the cuts of a sort, and optimising joins partitions.
        rows = values if _shuffles(values) else values.simplify()
    chunks = rows.to_delayed(optimize_graph=False)  # fusing would compute twice what X and y have in common
    chunks = chunks if isinstance(chunks, list) else list(chunks.ravel())
    if not chunks or not (changes := _in_order(chunks[0].dask)):
        return chunks
    layer = f"in-order-{uuid4().hex}"
    graph = HighLevelGraph.from_collections(layer, {**chunks[0].dask, **changes})
    return [Delayed(chunk.key, graph, layer=layer) for chunk in chunks]


def _in_order(graph: Mapping[Any, Any]) -> dict[Any, Any]:
    """The tasks that make Dask's shuffle on disk repeatable. It appends partitions as they come; its others sort."""
    changes: dict[Any, Any] = {}
    for key in graph:
        name = key[0] if isinstance(key, tuple) and isinstance(key[0], str) else ""
        if name.startswith("shuffle-partition-") and key[1]:
            changes[key] = (_after, (name, key[1] - 1), graph[key])
        elif name.startswith("zpartd-") and isinstance(graph[key], tuple):
            store = copy.copy(graph[key][0])
            store.buffer = False  # what it has buffered would come back before what it has spilled
            changes[key] = (store,)
    return changes


def _after(_: object, result: object) -> object:
    return result


def row_chunks(X: Any) -> tuple[list[Any], tuple[int, ...]]:
    """The delayed row chunks of a Dask array or frame, and their lengths, which may take a pass."""
    chunks = delayed_rows(X)
    if hasattr(X, "chunks") and not np.isnan(X.shape[0]):
        return chunks, X.chunks[0]
    return chunks, lengths_of(chunks, "lengths")


def lengths_of(chunks: Iterable[Any], purpose: str | None) -> tuple[int, ...]:
    return tuple(engine.each(as_partitions(chunks), _length, purpose))


def as_partitions(chunks: Iterable[Any]) -> list[Partition[Any]]:
    return [Partition(_alone, (chunk,)) for chunk in chunks]


def _alone(chunk: Any) -> list[Any]:
    return [chunk]


def _length(chunks: Iterable[Any]) -> int:
    return sum(chunk.shape[0] for chunk in chunks)


def as_array(values: Any, lengths: tuple[float, ...] = ()) -> Any:
    """A Dask frame or series as an array, with the rows of `delayed_rows`."""
    import dask.array

    chunks, example, name = delayed_rows(values), np.asarray(values._meta), f"rows-{uuid4().hex}"
    tasks = {(name, index, *[0] * (example.ndim - 1)): (np.asarray, chunk.key) for index, chunk in enumerate(chunks)}
    sizes = (lengths or (np.nan,) * len(chunks), *((size,) for size in example.shape[1:]))
    return dask.array.Array({**chunks[0].dask, **tasks}, name, sizes, meta=example)


def chunks_like(name: str, values: Any, lengths: tuple[int, ...]) -> list[Any]:
    """Delayed NumPy chunks of these lengths, however `values` is chunked; none for None."""
    if values is None:
        return []
    import dask.array

    if not is_lazy(values):
        values = dask.array.from_array(np.asarray(values), chunks=-1, name=False)
    elif not isinstance(values, dask.array.Array):
        values = as_array(values, lengths_of(delayed_rows(values), None))
    elif np.isnan(values.shape[0]):
        values = values.copy().compute_chunk_sizes()
    check_length(name, values.shape[0], sum(lengths))
    return delayed_rows(values.rechunk({0: lengths}))


def computed(values: Any) -> Any:
    """In memory, in the order of `delayed_rows`. What is not lazy stays as it is."""
    if not is_lazy(values):
        return values
    chunks = [chunk for listed in engine.each(as_partitions(delayed_rows(values)), list, None) for chunk in listed]
    if hasattr(values, "chunks"):
        return np.concatenate(chunks)
    import pandas as pd

    return pd.concat(chunks)


def check_length(name: str, length: int, rows: int) -> None:
    if length != rows:
        raise InputError(f"Found inconsistent numbers of samples: {name} has {length} rows and X has {rows}.")


def check_paired(X: Any, **beside: Any) -> None:
    """Rows that went through a shuffle can only be paired with others that went through the same."""
    for name, values in beside.items():
        if values is not None and not _is_shuffled_alike(X, values):
            raise InputError(
                f"X and {name} did not go through the same Dask joins, sorts and shuffles, which reorder rows, so "
                f"their rows cannot be paired. Take both from one Dask frame; if you call persist(), call it on "
                "that frame, before you take them."
            )


def _is_shuffled_alike(first: Any, second: Any) -> bool:
    ours, theirs = _shuffles(first), _shuffles(second)
    if ours == theirs or not (ours and theirs):
        return ours == theirs
    # An array is optimised as it is made, which renames its shuffles. Only those of a sort then give another order.
    is_array = hasattr(first, "chunks") or hasattr(second, "chunks")
    is_sorted = any("set_partitions_pre" in name for name in _task_counts(first))
    return is_array and not is_sorted and set(ours.values()) == set(theirs.values())


def _shuffles(values: Any) -> dict[str, int]:
    """The name of each shuffle, and its partitions."""
    return {name: count for name, count in _task_counts(values).items() if _SHUFFLE.fullmatch(name)}


def _task_counts(values: Any) -> Counter[str]:
    graph = values.__dask_graph__() if is_lazy(values) else ()
    return Counter(key[0] for key in graph if isinstance(key, tuple) and isinstance(key[0], str))
