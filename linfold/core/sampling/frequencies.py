"""Weights as frequencies: a row of weight n stands for n copies of itself, which samplers choose among.

A weight that is not whole is shared by the next whole number of copies, so rows of weight up to 1 are one copy each.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from linfold.core import engine
from linfold.core.block import Block
from linfold.core.data.checks import check_roles
from linfold.core.data.rows import Rows
from linfold.core.design.design_info import DesignInfo
from linfold.core.engine import Partition
from linfold.core.jit import kernel
from linfold.core.summaries.incremental import moments_by_file
from linfold.core.types import Floats, Ints
from linfold.errors import InputError

MOST_COPIES = 2**31
"""Beyond the rows themselves. Samplers multiply two such counts in 64 bits, so past this a copy weighs more than 1."""


@dataclass(frozen=True, eq=False)
class Frequencies:
    rows: Rows
    """Where they are weighted: only those of some weight, each with its `copies`."""
    weights: Floats
    """(parts, classes)"""
    copies: Ints
    """(parts, classes)"""

    @staticmethod
    def of(rows: Rows, unit: float = 1.0) -> Frequencies:
        """Weighted rows take a pass. `unit` is the most that one copy weighs."""
        if not rows.is_weighted:
            return Frequencies(rows, rows.counts.astype(np.float64), rows.counts)
        weights, copies, cell_counts = _count(rows, unit)
        if not cell_counts[:, : rows.split.folds].any():
            raise InputError("No training row has a weight above zero: check the weights and the split.")
        if (copies - cell_counts).sum() > MOST_COPIES:
            return Frequencies.of(rows, 2 * weights.sum() / MOST_COPIES)
        copies = copies.astype(np.int64)
        steps = (partial(_with_copies, unit, before) for before in np.cumsum(copies, axis=0) - copies)
        partitions = tuple(map(Partition.then, rows.partitions, steps))
        counted = replace(rows, partitions=partitions, cell_counts=cell_counts.astype(np.int64))
        return Frequencies(counted, weights.sum(axis=0), copies.sum(axis=0))


def cell_weights(rows: Rows, from_moments: bool = False) -> Floats:
    """(parts, classes). `from_moments` takes those of the training cells from kept summaries, where there are any."""
    if not rows.is_weighted:
        return rows.counts.astype(np.float64)
    if not (from_moments and rows.files):
        return np.asarray(_count(rows, 1.0)[0].sum(axis=0))
    weights = np.zeros(rows.counts.shape)
    for cell, moments in moments_by_file(rows).items():
        weights.flat[cell] = moments.total
    return weights


def _count(rows: Rows, unit: float) -> Floats:
    """(3, partitions, parts, classes): the weight, the copies and the rows of some weight."""
    sums = engine.each(rows.partitions, partial(_sums, rows.design, rows.counts.size, unit), "class weights")
    return np.reshape(sums, (-1, 3, *rows.counts.shape)).swapaxes(0, 1)


def _sums(design: DesignInfo, size: int, unit: float, blocks: Iterable[Block]) -> Floats:
    sums = np.zeros((3, size))
    for block in filter(len, blocks):
        assert block.weight is not None
        check_roles(block, design)
        cells = block.cells(design.strata)
        sums += [
            np.bincount(cells, values, size)
            for values in (block.weight, np.ceil(block.weight / unit), block.weight > 0)
        ]
    return sums


def _with_copies(unit: float, before: Ints, blocks: Iterable[Block]) -> Iterator[Block]:
    seen = before.flatten()
    for block in blocks:
        assert block.weight is not None
        copies = _count_off(block.cells(before.shape[1]), np.ceil(block.weight / unit).astype(np.int64), seen)
        yield replace(block, copies=copies)[slice(None) if block.weight.all() else np.flatnonzero(block.weight)]


@kernel
def _count_off(cells: Ints, counts: Ints, seen: Ints) -> Ints:
    copies = np.empty((len(cells), 2), np.int64)
    for row, cell in enumerate(cells):
        copies[row, 0] = seen[cell]
        seen[cell] += counts[row]
        copies[row, 1] = seen[cell]
    return copies
