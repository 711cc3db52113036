"""Finds the values that no model can use, and names the column and the first row."""

from collections.abc import Callable

import numpy as np

from linfold.core.block import Block
from linfold.core.design.design_info import DesignInfo
from linfold.core.types import Array, Floats, Ints, Mask
from linfold.errors import InputError
from linfold.wording import listed

CODE_ROWS = 4096
"""Of each block, that are searched for codes. That finds any in more than a row in a thousand."""
NINES = frozenset(sign * (10.0**digits - 1) for digits in range(3, 16) for sign in (1, -1))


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


def check_roles(block: Block, design: DesignInfo) -> None:
    """Weights, offsets and targets are narrow, so they are always checked."""
    if block.weight is not None:
        usable = (block.weight >= 0) & (block.weight < np.inf)
        refuse(block, design.weight, block.weight, ~usable, "weights must be finite and not negative")
    if block.offset is not None:
        refuse(block, design.offset, block.offset, ~np.isfinite(block.offset), "offsets must be finite")
    check_targets(block, design, np.isfinite, "targets must be finite")


def check_targets(block: Block, design: DesignInfo, allowed: Callable[[Array], Mask], remedy: str) -> None:
    if block.target is not None:
        for name, values in zip(design.targets, block.target.T, strict=True):
            refuse(block, name, values, ~allowed(values), remedy)


def check_features(block: Block, design: DesignInfo, computed: Array) -> None:
    """Features are searched only when something `computed` from them is not finite, which saves a scan."""
    if np.isfinite(computed).all():
        return
    remedy = "features must be finite (no NaN or infinity) and below 1e150 in size"
    rows, columns = np.nonzero(~(np.abs(block.dense, dtype=np.float64) < 1e150))
    if len(rows):
        raise _complaint(block, design.dense[columns[0]], rows[0], block.dense[rows[0], columns[0]], remedy)
    if block.sparse is not None:
        entries = block.sparse.tocoo()
        for at in np.flatnonzero(~(np.abs(entries.data, dtype=np.float64) < 1e150))[:1]:
            name = design.slot_names[design.level_starts[-1] + entries.col[at]]
            raise _complaint(block, name, entries.row[at], entries.data[at], remedy)
    raise InputError("The values are too large to compute with: rescale the largest columns.")


def likely_missing_codes(block: Block, design: DesignInfo, rows: Ints, sizes: Floats) -> frozenset[tuple[str, float]]:
    """(column, value) where a value such as -999 or 9999999 stands far apart from the rest of a dense column.

    `sizes` are the columns' spreads, which rule most of them out unseen.
    """
    found = set()
    if len(columns := np.flatnonzero(sizes > 20)):
        sample = block.dense[np.ix_(rows[:: -(-len(rows) // CODE_ROWS)], columns)]
        for ends in (sample.min(axis=0), sample.max(axis=0)):
            for at in (at for at, end in enumerate(ends.tolist()) if end in NINES or abs(end) >= 1e20):
                code, values = float(ends[at]), sample[:, at].astype(np.float64)
                others = values[values != code]
                gap = 4 if code in NINES and len(others) < len(values) - 1 else 1e4
                if len(others) and (gap * np.abs(others).max() < abs(code) or code < 0 <= others.min()):
                    found.add((design.dense[columns[at]], code))
    return frozenset(found)


def missing_code_notes(codes: frozenset[tuple[str, float]]) -> list[str]:
    return [
        f"The value {code:.15g} in {listed(sorted(name for name, value in codes if value == code))} looks like a code "
        "for a missing value, but was fitted as a number. If it is one, name it with --na-values."
        for code in sorted({code for _, code in codes})
    ]
