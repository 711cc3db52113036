"""Tall-skinny QR: a square root of the Gram matrix that never squares the condition number."""

from dataclasses import dataclass

import numpy as np

from linfold.core.block import Block
from linfold.core.design.design_info import DesignInfo
from linfold.core.linalg.tile import stacked_root, tiles
from linfold.core.types import Floats

TSQR_ABOVE = 1e10
"""The condition past which a Gram matrix is replaced by its square root."""
TSQR_WIDTH = 512
"""TSQR needs levels and sparse columns as dense ones, which past this many costs too much."""


@dataclass(frozen=True, eq=False)
class RFactor:
    """R with RᵀR = XᵀWX."""

    upper: Floats

    @staticmethod
    def of(block: Block, design: DesignInfo, weights: Floats, centre: Floats | None, targets: Floats) -> RFactor:
        """Over the columns [1 | design − centre | targets], or without a centre [0 | design | targets]."""
        width = 1 + design.width
        shifts = None if centre is None else centre[None]
        total = RFactor(np.zeros((0, width + targets.shape[1])))
        for tile in tiles(block, design, np.flatnonzero(weights), 1, shifts, outputs=min(width, 32)):
            tile.dense[:, 0] = centre is not None
            columns = np.hstack([tile.expanded(width), targets[tile.rows]])
            total += RFactor(columns * np.sqrt(weights[tile.rows])[:, None])
        return total

    def __add__(self, other: RFactor) -> RFactor:
        return RFactor(stacked_root(self.upper, other.upper))


def can_take_root(design: DesignInfo) -> bool:
    return design.width - len(design.dense) <= TSQR_WIDTH
