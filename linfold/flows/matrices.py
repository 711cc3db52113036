"""The small tables that a user supplies: a code matrix or a cost matrix, with a row for each class."""

import csv
import math
from collections.abc import Sequence

import fsspec

from linfold.core.recipe import Matrix
from linfold.core.types import Label
from linfold.datasets.prepare import find_label
from linfold.errors import InputError

Cells = list[list[str]]


def read_code(location: str, classes: Sequence[Label]) -> Matrix:
    """Rows are in the order of the sorted labels, unless each begins with its label. A header is skipped."""
    _, rows = _read(location, classes)
    if any(row[0].lstrip("+-").removesuffix(".0") not in ("0", "1") for row in rows):
        rows = _by_label(location, rows, classes)
    return _numbers(location, rows)


def read_costs(location: str, classes: Sequence[Label]) -> Matrix:
    """Rows and columns follow the sorted labels, unless a first column or a header names them."""
    header, rows = _read(location, classes)
    count = len(classes)
    if len(rows[0]) not in (count, count + 1):
        raise InputError(f"{location} has {len(rows[0])} columns, but needs one for each of {count} classes.")
    names = header[-count:]
    if len(rows[0]) > count:
        rows = _by_label(location, rows, classes)
    elif names:
        rows = _by_label(location, [[name, *row] for name, row in zip(names, rows, strict=True)], classes)
    if names:
        columns = _by_label(location, [list(column) for column in zip(names, *rows, strict=True)], classes)
        rows = [list(row) for row in zip(*columns, strict=True)]
    return _numbers(location, rows)


def _read(location: str, classes: Sequence[Label]) -> tuple[list[str], Cells]:
    """The header, if there is one, and the rows."""
    try:
        with fsspec.open(location, "rt", encoding="utf-8-sig") as file:
            lines = [line.strip(" \r\n") for line in file if line.strip(",; \t\r\n")]
    except (OSError, UnicodeError) as error:
        raise InputError(f"Cannot read {location} as a CSV file in UTF-8: {error}.") from None
    delimiter = next((mark for mark in "\t;," if any(mark in line for line in lines)), " ")
    cells = [[cell.strip() for cell in row] for row in csv.reader(lines, delimiter=delimiter, skipinitialspace=True)]
    if len(cells) - len(classes) not in (0, 1):
        raise InputError(f"{location} has {len(cells)} rows, but needs one for each of {len(classes)} classes.")
    header, rows = cells[0] if len(cells) > len(classes) else [], cells[-len(classes) :]
    if len({len(row) for row in rows}) > 1 or 0 < len(header) < len(rows[0]) - 1:
        raise InputError(f"The rows of {location} differ in length.")
    return header, rows


def _by_label(location: str, rows: Cells, classes: Sequence[Label]) -> Cells:
    try:
        placed = {find_label(classes, label): rest for label, *rest in rows}
    except InputError as error:
        raise InputError(f"In {location}: {error}") from None
    if len(placed) < len(classes):
        raise InputError(f"{location} names a class twice.")
    return [placed[index] for index in range(len(classes))]


def _numbers(location: str, rows: Cells) -> Matrix:
    def number(cell: str) -> float:
        try:
            if math.isfinite(value := float(cell)):
                return value
        except ValueError:
            pass
        raise InputError(f"{location} holds {cell!r} where a number such as 1 or 0.5 belongs.")

    return tuple(tuple(map(number, row)) for row in rows)
