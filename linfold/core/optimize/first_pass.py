"""The first pass of a likelihood fit: it checks the rows, measures the columns and draws nested samples."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from linfold.core import engine
from linfold.core.block import Block
from linfold.core.data.problems import Problems
from linfold.core.data.rows import Rows, stacked
from linfold.core.data.sample import Sample
from linfold.core.engine import Partition
from linfold.core.engine.keyed import Keyed
from linfold.core.losses.loss import Loss
from linfold.core.summaries.pools import Pools, Totals
from linfold.core.types import Floats

SAMPLE_SHARE = 1 / 16
ROWS_PER_COLUMN = 40
"""In each class of the largest sample: its Hessian is then good to a sixth or so."""
FEWEST_ROWS_PER_COLUMN = 6
SMALLEST_SAMPLE = 2000
STAGE_GROWTH = 6
SAMPLE_BYTES = 192 << 20


@dataclass(frozen=True, eq=False)
class Stage:
    """Rows to descend on, of which each cell was kept at its rate."""

    rows: Rows
    rates: Floats


def first_pass(rows: Rows, problems: Problems, loss: Loss) -> tuple[list[Totals | None], list[Stage]]:
    """Each problem's totals, and the stages: ever larger samples, and last all the rows.

    The totals have diagonal scatter. Where rows have offsets, the last target column is the offset.
    """
    pools, rates = Pools(problems, rows.design, diagonal=True), _sample_rates(rows, problems)
    is_drawn_here = bool(rates) and engine.cluster() is None
    summarize = partial(_summarize, pools, loss, rates[-1] if is_drawn_here else None)
    summary = (rows.numbered() if is_drawn_here else rows).fold(summarize, "first pass")
    if is_drawn_here:
        samples = samples_here(summary["sample"].blocks, rows, rates, engine.local_threads())
    else:
        samples = _samples_on_workers(rows, rates) if rates else []
    stages = [*samples, Stage(rows, np.ones(rows.counts.shape))]
    return [pools.totals(summary["pools"], index) for index in range(len(problems))], stages


def _summarize(pools: Pools, loss: Loss, rates: Floats | None, block: Block) -> Keyed[str, Any]:
    summary: Keyed[str, Any] = Keyed()
    if rates is not None:
        summary["sample"] = Sample.of(block, rates)
    summary["pools"] = pools.summarize(block, with_offset=True)
    loss.check(block, pools.design)
    return summary


def _sample_rates(rows: Rows, problems: Problems) -> list[Floats]:
    """From the smallest sample to the largest; none where even the largest would save little."""
    # The Hessian of a sample says too little of a smooth term's rare cells.
    if rows.design.is_smooth or rows.counts.sum() <= 3 * SMALLEST_SAMPLE:
        return []
    width, used = 1 + rows.design.width, problems.used
    counts = rows.counts * used
    thinned = [draw.shares for draw in problems.by_draw() if draw is not None]
    per_class = np.maximum((counts * np.minimum.reduce([np.ones(counts.shape), *thinned])).sum(axis=0), 1)
    wanted = max(ROWS_PER_COLUMN * width, 4000 // len(per_class))
    rates = np.clip(wanted / per_class, SAMPLE_SHARE, 1) * used
    row_bytes = 8 * (len(rows.design.dense) + len(rows.design.categorical) + 4) + min(rows.design.sparse, 1000)
    rates *= min(min(SAMPLE_BYTES, engine.memory_limit() / 8) / max((rates * counts).sum() * row_bytes, 1), 1)
    stages, larger = [], counts.sum()
    while (size := (rates * counts).sum()) < larger / 3 and size >= max(ROWS_PER_COLUMN * width, SMALLEST_SAMPLE):
        stages.append(rates)
        floor = np.minimum(FEWEST_ROWS_PER_COLUMN * width / per_class, rates)
        rates, larger = np.maximum(rates / STAGE_GROWTH, floor), size
    return stages[::-1]


def _thinned(rates: Floats, blocks: Iterable[Block]) -> list[Block]:
    return [Sample.of(block, rates).blocks[0] for block in blocks]


def samples_here(blocks: Sequence[Block], rows: Rows, rates: Sequence[Floats], threads: int) -> list[Stage]:
    """From the `blocks` of the largest. Each is in one piece per thread."""
    ends = np.linspace(0, len(blocks), min(threads, len(blocks)) + 1).astype(int)
    groups = [blocks[start:end] for start, end in pairwise(ends)]
    # Small blocks would cut each class's rows into slivers; large ones are not worth copying again.
    merged = [group if rows.design.strata <= 2 and len(group) <= 16 else [Block.stack(group)] for group in groups]
    cells = (np.concatenate([block.cells(rows.design.strata) for block in group]) for group in merged)
    counts = np.reshape([np.bincount(found, minlength=rows.counts.size) for found in cells], (-1, *rows.counts.shape))
    partitions = tuple(Partition.of(*group) for group in merged)
    smaller = samples_here(_thinned(rates[-2], blocks), rows, rates[:-1], threads) if len(rates) > 1 else []
    return [*smaller, Stage(replace(rows, partitions=partitions, cell_counts=counts, is_sample=True), rates[-1])]


def _samples_on_workers(rows: Rows, rates: Sequence[Floats]) -> list[Stage]:
    """Only the largest two are drawn, each beside its rows. A task that needs the others thins the second."""
    stages: list[Stage] = []
    partitions = rows.numbered().partitions
    for stage_rates in reversed(rates):
        if len(stages) < 2:
            thinned = (p.then(partial(_thinned, stage_rates)).then(stacked) for p in partitions)
            partitions = tuple(engine.cache([replace(p, in_memory=False) for p in thinned]))
        expected = np.ceil(rows.cell_counts * stage_rates).astype(np.int64)
        stages.append(Stage(replace(rows, partitions=partitions, cell_counts=expected, is_sample=True), stage_rates))
    return stages[::-1]
