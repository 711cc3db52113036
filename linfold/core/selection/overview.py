"""What the scoring pass learns of the rows themselves, whatever the models."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from linfold.core.block import BLOCK_BYTES, Block
from linfold.core.data.problems import Problems
from linfold.core.data.rows import Rows
from linfold.core.data.sample import Sample, rates_for
from linfold.core.engine.keyed import Keyed
from linfold.core.summaries.columns import ColumnStats
from linfold.core.summaries.pools import Pools

SAMPLED_ROWS = 1500


@dataclass(frozen=True, eq=False)
class Overview:
    sample: Block
    """For plots. It is even, except that a rare class gets enough rows to be seen."""
    columns: ColumnStats | None
    """Of the training rows as they are, which a reweighted fit never sees; if none train, of the rest."""
    training_rows: int


class Onlooker:
    """Summarises numbered blocks for an `Overview`."""

    def __init__(self, rows: Rows) -> None:
        design, counts = rows.design, rows.counts
        size = min(SAMPLED_ROWS, BLOCK_BYTES // (8 * len(design.dense) + 1))
        least = size / (4 * design.strata) / np.maximum(counts.sum(axis=0), 1)
        self.rates = rates_for(rows, size).clip(min=least).clip(max=1)
        trains = np.ones(counts.shape) * (np.arange(len(counts)) < rows.split.folds)[:, None]
        self.training_rows = int(np.sum(counts * trains))
        described = Problems.single(trains if self.training_rows else 1 - trains)
        is_needed = design.classes or rows.has_exposure or not self.training_rows
        self.pools = Pools(described, design, diagonal=True) if is_needed else None

    def summarize(self, block: Block) -> Keyed[Any, Any]:
        moments = {"moments": self.pools.summarize(block)} if self.pools else {}
        return Keyed({"sample": Sample.of(block, self.rates), **moments})

    def overview(self, found: Keyed[Any, Any]) -> Overview:
        totals = self.pools.totals(found["moments"], 0) if self.pools else None
        return Overview(found["sample"].as_block(), totals.columns if totals else None, self.training_rows)
