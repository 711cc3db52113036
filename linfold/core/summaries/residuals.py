"""XᵀW(y − Xβ) in double-double arithmetic, which refinement needs: the terms cancel almost entirely.

A double-double is an unevaluated sum of two floats. It carries about 32 digits on every processor.
"""

from dataclasses import dataclass

import numpy as np

from linfold.core.block import Block
from linfold.core.design.design_info import DesignInfo
from linfold.core.jit import fused_multiply_add, strict_kernel
from linfold.core.linalg.loops import Compressed
from linfold.core.linalg.tile import tiles
from linfold.core.types import Floats


@dataclass(frozen=True, eq=False)
class Residuals:
    sums: Floats
    """(targets, 2 + width, 2): Σ w r, then Σ w r x for each column, then Σ w r², as double-doubles."""

    @staticmethod
    def of(block: Block, design: DesignInfo, weights: Floats, targets: Floats, coef: Floats) -> Residuals:
        """`coef` is (targets, 1 + width), intercept first."""
        sums = np.zeros((len(coef), 2 + design.width, 2))
        for tile in tiles(block, design, np.flatnonzero(weights), lead=1):
            tile.dense[:, 0] = 1
            empty = np.zeros(len(tile.dense) + 1, np.uint64), np.empty(0, np.uint32), np.empty(0)
            for target, target_coef, into in zip(targets[tile.rows].T.copy(), coef, sums, strict=True):
                _accumulate(tile.dense, tile.compressed or empty, weights[tile.rows], target, target_coef, into)
        return Residuals(sums)

    def __add__(self, other: Residuals) -> Residuals:
        sums = self.sums.copy()
        _add_all(sums.reshape(-1, 2), other.sums.reshape(-1, 2))
        return Residuals(sums)

    @property
    def squares(self) -> Floats:
        return self.sums[:, -1].sum(axis=1)

    def centred(self, mean: Floats) -> Floats:
        """(targets, 1 + width): Σ w r, then Σ w r (x − mean), rounded only at the end."""
        sums = self.sums[:, :-1].copy()
        for target_sums in sums:
            _subtract_multiples(target_sums, mean)
        return sums.sum(axis=2)


@strict_kernel
def _plus_product(high: float, low: float, factor: float, other_high: float, other_low: float) -> tuple[float, float]:
    """(high + low) + factor × (other_high + other_low), with both rounding errors caught exactly."""
    product = factor * other_high
    product_error = fused_multiply_add(factor, other_high, -product) + factor * other_low
    total = high + product
    moved = total - high
    return total, low + (((high - (total - moved)) + (product - moved)) + product_error)


@strict_kernel
def _accumulate(dense: Floats, rest: Compressed, weights: Floats, target: Floats, coef: Floats, sums: Floats) -> None:
    starts, slots, values = rest
    for i in range(len(dense)):
        high, low = target[i], 0.0
        for j in range(dense.shape[1]):
            high, low = _plus_product(high, low, -dense[i, j], coef[j], 0.0)
        for k in range(starts[i], starts[i + 1]):
            high, low = _plus_product(high, low, -values[k], coef[slots[k]], 0.0)
        high, low = _plus_product(high, 0.0, 1.0, low, 0.0)
        residual = high
        high, low = _plus_product(0.0, 0.0, weights[i], high, low)
        for j in range(dense.shape[1]):
            sums[j, 0], sums[j, 1] = _plus_product(sums[j, 0], sums[j, 1], dense[i, j], high, low)
        for k in range(starts[i], starts[i + 1]):
            slot = slots[k]
            sums[slot, 0], sums[slot, 1] = _plus_product(sums[slot, 0], sums[slot, 1], values[k], high, low)
        sums[-1, 0], sums[-1, 1] = _plus_product(sums[-1, 0], sums[-1, 1], residual, high, low)


@strict_kernel
def _add_all(sums: Floats, others: Floats) -> None:
    for j in range(len(sums)):
        sums[j, 0], sums[j, 1] = _plus_product(sums[j, 0], sums[j, 1], 1.0, others[j, 0], others[j, 1])


@strict_kernel
def _subtract_multiples(sums: Floats, mean: Floats) -> None:
    for j in range(1, len(sums)):
        sums[j, 0], sums[j, 1] = _plus_product(sums[j, 0], sums[j, 1], -mean[j - 1], sums[0, 0], sums[0, 1])
