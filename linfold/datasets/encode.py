"""From parsed values to a block. Training and prediction share this path."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from linfold.core.block import Block
from linfold.core.design.design_info import DesignInfo
from linfold.core.design.encoder import TargetColumn
from linfold.core.design.frame import Coded, Frame
from linfold.core.jit import kernel
from linfold.core.types import Floats, Ints
from linfold.datasets.schema.parser import ParsedRows


def to_block(design: DesignInfo, targets: Sequence[TargetColumn], values: ParsedRows, source: str, first: int) -> Block:
    """`first` is the number of the batch's first record in its source."""
    fills, target = {name: design.fills.get(name, np.nan) for name in values.with_missing}, None
    if values.targets and values.labels is None:
        pairs = zip(targets, values.targets, strict=True)
        columns = [label_indices(column, cells) if column.labels else np.asarray(cells) for column, cells in pairs]
        target = (columns[0][:, None] if len(columns) == 1 else np.column_stack(columns)).astype(float, copy=False)
    block = design.encode(Frame(values.numbers, values.positions, values.levels, values.sparse, fills, source))
    roles = {name: getattr(values, name) for name in ("labels", "weight", "offset", "exposure", "part", "clusters")}
    return replace(block, target=target, records=values.records + first, **roles)


def label_indices(target: TargetColumn, cells: Coded | Floats) -> Ints:
    """Each row's position among the target's labels, which the profile has shown to include them all."""
    if isinstance(cells, Coded):
        return cells.recoded(cells.places(pa.array(target.labels, pa.string()), unknown=-1, missing=-1))
    known = np.array(target.labels, np.float64)
    order = np.argsort(known).astype(np.int32)
    return _find(np.ascontiguousarray(cells), known[order], order)


@kernel
def _find(cells: Floats, ascending: Floats, positions: Ints) -> Ints:
    """A binary search for all cells abreast and without branches, which labels in random order would mispredict."""
    found, size = np.zeros(len(cells), np.int32), len(ascending)
    while size > 1:
        half = size // 2
        for row in range(len(cells)):
            found[row] += half * (ascending[np.uint32(found[row] + half)] <= cells[row])
        size -= half
    for row in range(len(cells)):
        found[row] = positions[np.uint32(found[row])]
    return found
