"""Kish's design effect: how many times more a weighted sum varies than it would if its weights were counts of rows."""

from functools import partial

import numpy as np

from linfold.core.block import Block
from linfold.core.data.problems import Problems
from linfold.core.data.rows import Rows
from linfold.core.types import Floats

FEWEST_ONES = 0.02
"""Whole weights are counts of rows if this share of them is 1. Those of a survey are far larger."""


def design_effects(rows: Rows, problems: Problems) -> Floats:
    """Of each problem: one pass, unless all rows count alike. Resampling adds no information, so it counts too."""
    if not (rows.is_weighted or problems.has_draws) and np.isin(problems.weights, (0, 1)).all():
        return np.ones(len(problems))
    sums = problems.within(rows).fold(partial(_sums, problems), "weights")
    weight, squares, squares_of_copies, fractions, ones, count = sums.T
    are_counts = (fractions == 0) & (ones >= FEWEST_ONES * count)
    return np.asarray(np.where(are_counts, squares_of_copies, squares) / weight)


def _sums(problems: Problems, block: Block) -> Floats:
    exposure = np.ones(len(block)) if block.exposure is None else block.exposure  # which is information, not weight
    given = np.ones(len(block)) if block.weight is None else block.weight / exposure
    sums = np.empty((len(problems), 6))
    for index in range(len(problems)):
        is_used = (weights := problems.row_weights(index, block)) > 0
        weights, counts = weights[is_used], given[is_used]
        squares, is_whole = weights**2 / exposure[is_used], np.isclose(counts, counts.round(), atol=0)
        ones = is_whole & (counts < 1.5)
        sums[index] = weights.sum(), squares.sum(), (squares / counts).sum(), (~is_whole).sum(), ones.sum(), len(counts)
    return sums
