"""Gets each problem's totals the cheapest way: from earlier runs, from one pass, or from as few as memory allows."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import astuple
from functools import cache, partial, reduce
from operator import add
from typing import Any

import numpy as np

from linfold.core import engine
from linfold.core.block import Block
from linfold.core.data.problems import Problems
from linfold.core.data.rows import Rows
from linfold.core.design.design_info import DesignInfo
from linfold.core.design.remapping import Remapping
from linfold.core.engine.keyed import Keyed
from linfold.core.storage.cache import Codec
from linfold.core.storage.records import Record
from linfold.core.summaries.moments import Moments
from linfold.core.summaries.pools import CellMoments, PoolMoments, Pools, Totals, cell_moments

MOST_KEPT_BYTES = 64 << 20
"""Past this, writing a pass's result down would slow every run for the sake of the few that are killed."""
_MOMENT_ARRAYS = ("weight", "origin", "offset", "scatter")


def totals_of(rows: Rows, problems: Problems) -> Iterator[Totals | None]:
    """Each problem's totals in turn: from one pass, or from several where the pools would outgrow memory."""
    pools = Pools(problems, rows.design)
    if len(problems) > 1 and pools.nbytes > engine.summary_budget():
        yield from totals_of(rows, problems[: len(problems) // 2])
        yield from totals_of(rows, problems[len(problems) // 2 :])
        return
    summary = _summary(rows, problems, pools)
    yield from (pools.totals(summary, index) for index in range(len(problems)))


def _summary(rows: Rows, problems: Problems, pools: Pools) -> PoolMoments:
    if rows.files and not problems.has_draws:
        return pools.gather(moments_by_file(rows))
    read = partial(problems.within(rows).fold, pools.summarize, "moments")
    if not rows.cache.is_on or pools.nbytes > MOST_KEPT_BYTES:
        return read()
    key = rows.lineage, rows.design.slot_names, problems.weights, [draw and astuple(draw) for draw in problems.draws]
    return Keyed(_unpack(rows.cache.resume("moments", key, lambda: _pack(read()))))


def files_at_once(rows: Rows) -> int:
    """How many files' moments fit in memory together: none, where the rows are very wide and have many classes."""
    size = rows.design.width + len(rows.design.targets) + 2
    return engine.summary_budget() // (8 * rows.split.folds * rows.design.strata * size**2)


def fold_by_file[S](rows: Rows, summarize: Callable[[Block], S], empty: S, codec: Codec[S], *key: object) -> S:
    """A sum over the training rows that reads only new files. `key` is all that it depends on but the rows."""
    partitions = [partition.then(partial(_summed, summarize, empty)) for partition in rows.partitions]
    files = [file.keyed(rows.lineage, *key) for file in rows.files]
    summaries = [summary for _, summary in rows.cache.summaries(codec, files, partitions, files_at_once(rows))]
    if rows.cell_counts[(end := files[-1].partitions.stop) :, : rows.split.folds].any():  # test files train in a refit
        summaries.append(engine.fold(partitions[end:], _itself, codec.kind))
    return reduce(add, summaries, empty)


def moments_by_file(rows: Rows) -> CellMoments:
    """Of the training cells. A file's moments outlast new classes, new levels and new fills."""
    design, labels = rows.design, rows.split.labels or (None,)
    described, remapping_from = design.as_json(), cache(lambda old: Remapping.between(DesignInfo.of_json(old), design))

    def pack(cells: CellMoments) -> Record:
        named = {(cell // len(labels), labels[cell % len(labels)]): moments for cell, moments in cells.items()}
        return {"design": described, **_pack(named)}

    def unpack(record: Record) -> CellMoments | None:
        cells = Keyed({part * len(labels) + labels.index(label): moments for (part, label), moments in _unpack(record)})
        if record["design"] == described:
            return cells
        remapping = remapping_from(record["design"])
        if remapping.is_void or any(moments.is_nonzero(remapping.lost) for moments in cells.values()):
            return None
        return Keyed({cell: moments.mapped(remapping.matrix) for cell, moments in cells.items()})

    return fold_by_file(rows, partial(cell_moments, design, rows.split.folds), Keyed(), Codec("moments", pack, unpack))


def _summed[S](summarize: Callable[[Block], S], empty: S, blocks: Iterable[Block]) -> Iterator[S]:
    yield reduce(add, (summarize(block) for block in blocks if len(block)), empty)


def _itself[S](summary: S) -> S:
    return summary


def _pack(named: Mapping[tuple[Any, ...], Moments]) -> Record:
    parts = named.values()
    arrays = {name: np.concatenate([getattr(part, name) for part in parts] or [[]]) for name in _MOMENT_ARRAYS}
    arrays["row_sums"] = np.array([[part.count, part.log_weight] for part in parts])
    return {"names": list(named), "groups": [len(part.weight) for part in parts], **arrays}


def _unpack(record: Record) -> Iterator[tuple[Any, Moments]]:
    ends, width = np.cumsum(record["groups"]), record["scatter"].shape[-1]
    for index, (name, groups) in enumerate(zip(record["names"], record["groups"], strict=True)):
        span, scatter = slice(ends[index] - groups, ends[index]), record["scatter"][index * width :][:width]
        weight, origin, offset = (record[field][span] for field in _MOMENT_ARRAYS[:3])
        yield tuple(name), Moments(weight, origin, offset, scatter, *record["row_sums"][index])
