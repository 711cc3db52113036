"""Whether columns that the moments show as collinear are exactly so, judged file by file.

Moments cannot tell a total of other columns from one that is off in its eighth digit. A full fit asks TSQR, which
reads all the rows. An incremental fit asks each file once whether the relation holds in its rows.
"""

from functools import partial
from operator import itemgetter

import numpy as np

from linfold.core.block import Block
from linfold.core.data.rows import Rows
from linfold.core.design.design_info import DesignInfo
from linfold.core.linalg.factor import EPSILON, Factor
from linfold.core.linalg.tile import tiles
from linfold.core.storage.cache import Codec
from linfold.core.storage.records import Record
from linfold.core.summaries.columns import ColumnStats
from linfold.core.summaries.incremental import fold_by_file
from linfold.core.types import Floats

ROUNDING = 256 * EPSILON
"""Of a relation's terms, for each unit of the independent columns' condition."""
MOST_ROUNDING = 1e-10


def is_exactly_collinear(rows: Rows, factor: Factor, columns: ColumnStats, intercept: bool) -> bool:
    """False unless the rows keep summaries by file. Relations among levels alone are exact by their nature."""
    if not rows.files or factor.is_full_rank:
        return False
    design, null = rows.design, factor.null_space()
    numeric = np.flatnonzero(design.is_numeric & null.any(axis=1))
    if not len(numeric):
        return True
    null = null[:, null[numeric].any(axis=0)]
    sizes = (np.abs(columns.mean) + np.sqrt(columns.variance)) @ np.abs(null)
    tolerance = min(ROUNDING * factor.condition, MOST_ROUNDING) * sizes
    count = partial(_exceptions, design, rows.split.folds, null, columns.mean @ null * intercept, tolerance)
    relations = null[numeric] / np.linalg.norm(null[numeric], axis=1, keepdims=True)
    key = [design.slot_names[slot] for slot in numeric], int(np.linalg.matrix_rank(relations, 1e-6))
    return not fold_by_file(rows, count, 0, Codec("collinearity", _pack, itemgetter("exceptions")), key)


def _exceptions(design: DesignInfo, folds: int, null: Floats, constant: Floats, tolerance: Floats, block: Block) -> int:
    trains = np.ones(len(block), bool) if block.part is None else block.part < folds
    chosen = np.flatnonzero(trains & (block.weight is None or block.weight > 0))
    pieces = tiles(block, design, chosen, outputs=null.shape[1])
    return sum(int(np.sum(np.abs(tile.times(np.ascontiguousarray(null)) - constant) > tolerance)) for tile in pieces)


def _pack(exceptions: int) -> Record:
    return {"exceptions": exceptions}
