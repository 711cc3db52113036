"""Tall-skinny QR: a square root of the Gram matrix that never squares the condition number."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from linfold.core.block import Block
from linfold.core.layout import Layout
from linfold.core.linalg.tile import tiles
from linfold.core.types import Floats


@dataclass(frozen=True, eq=False)
class Triangle:
    """R with RᵀR = XᵀWX."""

    upper: Floats

    @staticmethod
    def of(block: Block, layout: Layout, weights: Floats, centre: Floats | None) -> Triangle:
        """Over the columns [1 | design − centre], or without a centre [0 | design]. Only dense columns shift."""
        width = 1 + layout.width
        shifts = None if centre is None else centre[None, : len(layout.dense)]
        total = Triangle(np.zeros((0, width)))
        for tile in tiles(block, layout, np.flatnonzero(weights), 1, shifts, outputs=min(width, 32)):
            tile.dense[:, 0] = centre is not None
            total += Triangle(tile.expanded(width) * np.sqrt(weights[tile.rows])[:, None])
        return total

    def __add__(self, other: Triangle) -> Triangle:
        return Triangle(np.asarray(np.linalg.qr(np.vstack([self.upper, other.upper]), mode="r")))
