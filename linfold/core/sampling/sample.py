"""A bounded random sample of the rows, the same for any partitioning."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from linfold.core.block import Block
from linfold.core.rows import Rows
from linfold.core.sampling.chance import key_of, mix, uniform
from linfold.core.types import Floats


@dataclass(frozen=True, eq=False)
class Sample:
    """Bounded by its rates, which are chosen from the census. A lower rate picks a subset of the same rows."""

    blocks: tuple[Block, ...]

    @staticmethod
    def of(block: Block, rates: Floats) -> Sample:
        """Keep each row of a numbered block with its cell's (parts, classes) probability."""
        assert block.ordinal is not None
        cells = block.cells(rates.shape[1])
        keys = mix(key_of("sample"), np.arange(rates.size))
        chance = uniform(keys.take(cells) if rates.size > 1 else keys, block.ordinal)
        kept = block[np.flatnonzero(chance < rates.ravel().take(cells))]
        return Sample((replace(kept, dense=np.ascontiguousarray(kept.dense), records=None),))

    def __add__(self, other: Sample) -> Sample:
        return Sample(self.blocks + other.blocks)

    def as_block(self) -> Block:
        return Block.stack(self.blocks)


def rates_for(rows: Rows, size: int) -> Floats:
    """Rates that take about `size` rows, evenly."""
    return np.full(rows.counts.shape, min(size / max(rows.counts.sum(), 1), 1.0))


def draw_sample(rows: Rows, size: int) -> Block:
    return rows.numbered().fold(partial(Sample.of, rates=rates_for(rows, size)), "sample").as_block()
