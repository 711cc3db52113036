"""Gets each problem's totals the cheapest way: from earlier runs, from one pass, or from as few as memory allows."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import astuple
from functools import partial
from typing import Any

import numpy as np

from linfold.core import engine
from linfold.core.problems import Problems
from linfold.core.records import Record
from linfold.core.rows import Rows
from linfold.core.summaries.keyed import Keyed
from linfold.core.summaries.moments import Moments
from linfold.core.summaries.pools import PoolMoments, Pools, Totals

MOST_KEPT_BYTES = 64 << 20
"""Past this, writing a pass's result down would slow every run for the sake of the few that are killed."""


def totals_of(rows: Rows, problems: Problems) -> Iterator[Totals | None]:
    """Each problem's totals in turn: from one pass, or from several where the pools would outgrow memory."""
    pools = Pools(problems, rows.layout)
    if len(problems) > 1 and pools.nbytes > engine.summary_budget():
        yield from totals_of(rows, problems[: len(problems) // 2])
        yield from totals_of(rows, problems[len(problems) // 2 :])
        return
    summary = _summary(rows, problems, pools)
    yield from (pools.totals(summary, index) for index in range(len(problems)))


def _summary(rows: Rows, problems: Problems, pools: Pools) -> PoolMoments:
    if rows.past.cell_moments and not problems.has_draws:
        return pools.gather(rows.past.cell_moments(rows))
    journal, read = rows.past.unfinished, partial(problems.within(rows).fold, pools.summarize, "moments")
    if not journal.folder or pools.nbytes > MOST_KEPT_BYTES:
        return read()
    key = rows.past.lineage, rows.layout.terms, problems.weights, [draw and astuple(draw) for draw in problems.draws]
    return Keyed(unpack_moments(journal.remembered("moments", key, lambda: pack_moments(read()))))


def pack_moments(named: Mapping[tuple[Any, ...], Moments]) -> Record:
    parts = named.values()
    fields = ("weight", "origin", "offset", "scatter")
    arrays = {name: np.concatenate([getattr(part, name) for part in parts] or [[]]) for name in fields}
    arrays["row_sums"] = np.array([[part.count, part.log_weight] for part in parts])
    return {"names": list(named), "groups": [len(part.weight) for part in parts], **arrays}


def unpack_moments(record: Record) -> Iterator[tuple[Any, Moments]]:
    ends, width = np.cumsum(record["groups"]), record["scatter"].shape[-1]
    row_sums = record.get("row_sums", np.full((len(ends), 2), np.nan))  # the first release stored none
    for index, (name, groups) in enumerate(zip(record["names"], record["groups"], strict=True)):
        own, scatter = slice(ends[index] - groups, ends[index]), record["scatter"][index * width :][:width]
        weight, origin, offset = (record[field][own] for field in ("weight", "origin", "offset"))
        yield tuple(name), Moments(weight, origin, offset, scatter, *row_sums[index])
