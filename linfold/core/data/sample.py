"""A bounded random sample of the rows, the same for any partitioning."""

from dataclasses import dataclass, replace

import numpy as np

from linfold.core.block import Block
from linfold.core.jit import kernel
from linfold.core.random import Keys, key_of, mix, uniform
from linfold.core.types import Floats, Ints


@dataclass(frozen=True, eq=False)
class Sample:
    """Bounded by its rates, which are chosen from the cell counts. A lower rate picks a subset of the same rows."""

    blocks: tuple[Block, ...]

    @staticmethod
    def of(block: Block, rates: Floats) -> Sample:
        """Keep each row of a numbered block with its cell's (parts, classes) probability."""
        assert block.ordinal is not None
        keys = mix(key_of("sample"), np.arange(rates.size))
        kept = block[_sampled_rows(block.cells(rates.shape[1]), block.ordinal, keys, rates.ravel())]
        return Sample((replace(kept, dense=np.ascontiguousarray(kept.dense), records=None),))

    def __add__(self, other: Sample) -> Sample:
        return Sample(self.blocks + other.blocks)

    def as_block(self) -> Block:
        return Block.stack(self.blocks)


@kernel
def _sampled_rows(cells: Ints, ordinal: Ints, keys: Keys, rates: Floats) -> Ints:
    rows, count = np.empty(len(cells), np.int64), 0
    for row, cell in enumerate(cells):
        rows[count] = row
        count += int(uniform(keys[cell], ordinal[row]) < rates[cell])
    return rows[:count]
