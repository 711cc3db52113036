"""One pass, many models: every problem's moments from the moments of a few pools of rows."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

import numpy as np

from linfold.core.block import Block
from linfold.core.data.checks import check_roles
from linfold.core.data.draws import Draw
from linfold.core.data.problems import Problems, alike, drawn_weights
from linfold.core.data.rows import Rows
from linfold.core.design.design_info import DesignInfo
from linfold.core.engine.keyed import Keyed
from linfold.core.linalg.loops import sort_by_group
from linfold.core.summaries.columns import ColumnStats
from linfold.core.summaries.moments import Moments
from linfold.core.types import Floats, Ints

PoolMoments = Keyed[tuple[int, int], Moments]
CellMoments = Keyed[int, Moments]


@dataclass(frozen=True, eq=False)
class Totals:
    """What a problem's rows add up to."""

    moments: Moments
    """With one group for each outcome."""
    design: DesignInfo
    class_weight: Floats
    classes: Ints
    """Those that take part."""
    class_sums: Floats
    """(those classes, width): the weighted sum of each column."""

    @cached_property
    def columns(self) -> ColumnStats:
        return ColumnStats.of(self.moments, self.design)

    def label_share(self, target: int) -> float:
        """The mean of a target column; or where there are two outcomes, the share of the second."""
        moments = self.moments
        return float(moments.weight[1] / moments.total if len(moments.weight) == 2 else moments.mean[0, target])


Scoring = list[Totals | None]
"""The totals of each problem's validation rows, where it has any."""


@dataclass(frozen=True, eq=False)
class _Pooling:
    """Cells that every problem weights in the same proportion share a pool, and so one scatter matrix.

    Plain LDA has one pool; OvO has one per class; cross-validation has one per fold.
    """

    draw: Draw | None
    pool_of_cell: Ints
    cell_weight: Floats
    group_of_cell: Ints
    """Within a pool, each class keeps its own mean."""
    classes: list[Ints]
    factors: Floats
    """(problems, pools)"""

    @staticmethod
    def of(problems: Problems, draw: Draw | None) -> _Pooling:
        strata = problems.weights.shape[2]
        cell_weight = problems.by_cell.max(axis=1)
        relative = problems.by_cell / np.where(cell_weight > 0, cell_weight, 1)[:, None]
        pool_of_cell, pools = alike(relative)
        group_of_cell, classes = np.zeros(len(relative), np.int32), []
        for cells in pools:
            labels, group_of_cell[cells] = np.unique(cells % strata, return_inverse=True)
            classes.append(labels)
        factors = relative[[cells[0] for cells in pools]].T
        return _Pooling(draw, pool_of_cell, cell_weight, group_of_cell, classes, factors)


class Pools:
    """Summarises blocks for a table of problems, then adds up each problem's share."""

    def __init__(self, problems: Problems, design: DesignInfo, diagonal: bool = False) -> None:
        self.design, self.diagonal, self.outcomes = design, diagonal, problems.outcomes
        members = problems.by_draw()
        self.poolings = [_Pooling.of(problems[indices], draw) for draw, indices in members.items()]
        self.places = {index: (n, at) for n, indices in enumerate(members.values()) for at, index in enumerate(indices)}
        """Each problem's pooling, and its place there."""

    @property
    def nbytes(self) -> int:
        width = self.design.width + len(self.design.targets)
        pools = [labels for pooling in self.poolings for labels in pooling.classes]
        return 8 * width * sum((1 if self.diagonal else width) + 2 * len(labels) for labels in pools)

    def summarize(self, block: Block, with_offset: bool = False) -> PoolMoments:
        check_roles(block, self.design)
        if with_offset and block.offset is not None:
            lead = [] if block.target is None else [block.target]
            block = replace(block, target=np.column_stack([*lead, block.offset]))
        cells, summary = block.cells(self.design.strata), PoolMoments()
        for number, pooling in enumerate(self.poolings):
            weights = drawn_weights(block, cells, pooling.draw)
            if not {*pooling.cell_weight.tolist()} <= {0, 1}:
                weights = pooling.cell_weight[cells] * (1 if weights is None else weights)
            order, starts = sort_by_group(cells, pooling.pool_of_cell, len(pooling.classes))
            groups = pooling.group_of_cell.take(cells)
            for pool, labels in enumerate(pooling.classes):
                if len(rows := _weighing(order[starts[pool] : starts[pool + 1]], weights)):
                    moments = Moments.of(block, self.design, rows, weights, groups, len(labels), self.diagonal)
                    summary[number, pool] = moments
        return summary

    def gather(self, cells: CellMoments) -> PoolMoments:
        """The same summary, from that of each cell."""
        summary = PoolMoments()
        for number, pooling in enumerate(self.poolings):
            for pool, labels in enumerate(pooling.classes):
                if pooled := [cell for cell in np.flatnonzero(pooling.pool_of_cell == pool).tolist() if cell in cells]:
                    factors, groups = pooling.cell_weight[pooled].tolist(), pooling.group_of_cell[pooled]
                    summary[number, pool] = Moments.combine([cells[c] for c in pooled], factors, groups, len(labels))
        return summary

    def totals(self, summary: PoolMoments, problem: int) -> Totals | None:
        """None where the problem has no row of positive weight."""
        number, place = self.places[problem]
        pooling, outcomes = self.poolings[number], self.outcomes[problem]
        pools = [pool for pool in np.flatnonzero(pooling.factors[place]).tolist() if (number, pool) in summary]
        if not pools:
            return None
        parts, factors = [summary[number, pool] for pool in pools], pooling.factors[place, pools].tolist()
        labels = np.concatenate([pooling.classes[pool] for pool in pools])
        weights = np.concatenate([part.weight * factor for part, factor in zip(parts, factors, strict=True)])
        moments = Moments.combine(parts, factors, outcomes[labels], int(outcomes.max()) + 1)
        classes, design = np.unique(labels), self.design
        means = np.concatenate([part.mean for part in parts])[:, len(moments.scatter) - design.width :]
        class_sums = ((classes[:, None] == labels) * weights) @ means
        return Totals(moments, design, np.bincount(labels, weights, design.strata).astype(float), classes, class_sums)


def diagonal_totals(rows: Rows, problems: Problems) -> list[Totals | None]:
    """Each problem's, with diagonal scatter, from one pass."""
    pools = Pools(problems, rows.design, diagonal=True)
    summary = problems.within(rows).fold(pools.summarize, "scales")
    return [pools.totals(summary, index) for index in range(len(problems))]


def cell_moments(design: DesignInfo, parts: int, block: Block) -> CellMoments:
    """Of each class in the first `parts` parts: finer than any pools, so that they serve whatever comes later."""
    check_roles(block, design)
    cells, count = block.cells(design.strata), parts * design.strata
    order, starts = sort_by_group(np.minimum(cells, count), np.r_[:count, -1], count)
    chosen = enumerate(_weighing(order[start:end], block.weight) for start, end in pairwise(starts))
    return Keyed({cell: Moments.of(block, design, rows, block.weight) for cell, rows in chosen if len(rows)})


def _weighing(rows: Ints, weights: Floats | None) -> Ints:
    return rows if weights is None else rows[weights[rows] > 0]
