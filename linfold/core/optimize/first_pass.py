"""The first pass of a likelihood fit: checks the rows, measures the columns and draws the samples."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from linfold.core import engine
from linfold.core.block import Block
from linfold.core.data.problems import Problems
from linfold.core.data.rows import Rows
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

    def reweigh(self, problems: Problems) -> Problems:
        """The same problems, with each row standing for those that were left out."""
        return replace(problems, weights=problems.weights / np.where(self.rates > 0, self.rates, 1))


def first_pass(rows: Rows, problems: Problems, loss: Loss) -> tuple[list[Totals | None], list[Stage]]:
    """Each problem's totals, and the stages: ever larger samples, and last all the rows.

    The totals have diagonal scatter. Where rows have offsets, the last target column is the offset.
    """
    pools, rates = Pools(problems, rows.design, diagonal=True), _sample_rates(rows, problems)
    summary = (rows.numbered() if rates else rows).fold(
        partial(_summarize, pools, loss, rates[0] if rates else None), "survey"
    )
    stages = [Stage(rows, np.ones(rows.counts.shape))]
    blocks = summary["sample"].blocks if rates else ()
    for own in rates:
        if len(stages) > 1:
            blocks = tuple(Sample.of(block, own).blocks[0] for block in blocks)
        stages.insert(0, Stage(_held(blocks, rows), own))
    return [pools.totals(summary["pools"], index) for index in range(len(problems))], stages


def _summarize(pools: Pools, loss: Loss, rates: Floats | None, block: Block) -> Keyed[str, Any]:
    summary: Keyed[str, Any] = Keyed()
    if rates is not None:
        summary["sample"] = Sample.of(block, rates)
    summary["pools"] = pools.summarize(block, with_offset=True)
    loss.check(block, pools.design)
    return summary


def _sample_rates(rows: Rows, problems: Problems) -> list[Floats]:
    """From the largest sample to the smallest; none where even the largest would save little."""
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
    return stages


def _held(blocks: tuple[Block, ...], rows: Rows) -> Rows:
    """The sample as rows on the driver, in one piece per thread."""
    pieces = min(engine.local_threads(), len(blocks))
    ends = np.linspace(0, len(blocks), pieces + 1).astype(int)
    groups = [blocks[start:end] for start, end in pairwise(ends)]
    # Small blocks would cut each class's rows into slivers; large ones are not worth copying again.
    merged = [group if rows.design.strata <= 2 and len(group) <= 16 else [Block.stack(group)] for group in groups]
    size = rows.counts.size
    cell_counts = [
        np.bincount(np.concatenate([b.cells(rows.design.strata) for b in g]), minlength=size) for g in merged
    ]
    partitions = tuple(Partition.of(*group) for group in merged)
    return replace(
        rows, partitions=partitions, cell_counts=np.reshape(cell_counts, (-1, *rows.counts.shape)), is_sample=True
    )
