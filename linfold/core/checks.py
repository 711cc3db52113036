"""Finds the values that no model can use, and names the column and the first row."""

from collections.abc import Callable

import numpy as np

from linfold.core.block import Block
from linfold.core.layout import Layout
from linfold.core.types import Array, Mask
from linfold.errors import InputError


def refuse(block: Block, column: str, values: Array, bad: Mask, remedy: str) -> None:
    """Raise for the first row that is `bad`, if any is."""
    if bad.any():
        row = int(bad.argmax())
        raise _complaint(block, column, row, values[row], remedy)


def _complaint(block: Block, column: str, row: int, value: float, remedy: str) -> InputError:
    record = row if block.records is None else int(block.records[row])
    place = f"row {record + 1} of {block.source}" if block.source else f"the row with index {record}"
    shown = repr(f"{value:g}") if np.isfinite(value) else "NaN" if np.isnan(value) else f"{value:g}"
    return InputError(f"Column {column!r} is {shown} in {place}: {remedy}.")


def check_roles(block: Block, layout: Layout) -> None:
    """Weights, offsets and targets are narrow, so they are always checked."""
    if block.weight is not None:
        usable = (block.weight >= 0) & (block.weight < np.inf)
        refuse(block, layout.weight, block.weight, ~usable, "weights must be finite and not negative")
    if block.offset is not None:
        refuse(block, layout.offset, block.offset, ~np.isfinite(block.offset), "offsets must be finite")
    check_targets(block, layout, np.isfinite, "targets must be finite")


def check_targets(block: Block, layout: Layout, allowed: Callable[[Array], Mask], remedy: str) -> None:
    if block.target is not None:
        for name, values in zip(layout.targets, block.target.T, strict=True):
            refuse(block, name, values, ~allowed(values), remedy)


def check_features(block: Block, layout: Layout, computed: Array) -> None:
    """Features are searched only when something `computed` from them is not finite, which saves a scan."""
    if np.isfinite(computed).all():
        return
    remedy = "features must be finite (no NaN or infinity) and below 1e150 in size"
    rows, columns = np.nonzero(~(np.abs(block.dense, dtype=np.float64) < 1e150))
    if len(rows):
        raise _complaint(block, layout.dense[columns[0]], rows[0], block.dense[rows[0], columns[0]], remedy)
    if block.sparse is not None:
        entries = block.sparse.tocoo()
        for at in np.flatnonzero(~(np.abs(entries.data, dtype=np.float64) < 1e150))[:1]:
            raise _complaint(
                block,
                layout.terms[layout.level_starts[-1] + entries.col[at]],
                entries.row[at],
                entries.data[at],
                remedy,
            )
    raise InputError("The values are too large to compute with: rescale the largest columns.")
