"""The small tables that a user supplies: a code matrix or a cost matrix, with a row for each class."""

import csv
import math
import re
from collections.abc import Sequence
from contextlib import suppress

import pyarrow as pa

from linfold.core.recipe import Matrix
from linfold.core.types import Label
from linfold.datasets.cells.notation import Notation, notation_of
from linfold.datasets.cells.numbers import to_numbers
from linfold.datasets.cells.text import BadCell
from linfold.datasets.io.formats.lines import Text
from linfold.datasets.io.listing import find_files
from linfold.datasets.learning import find_label
from linfold.errors import InputError

Cells = list[list[str]]

_SIGN = re.compile(r"[+\-−]?[01]([.,]0*)?")
_ABOVE_LABELS = ("", "class", "label")


def read_code(location: str, classes: Sequence[Label]) -> Matrix:
    """Rows are in the order of the sorted labels, unless each begins with its label. A header is skipped."""
    header, rows, delimiter = _read(location, classes)
    if header and all(map(_SIGN.fullmatch, header)):
        raise _miscounted(location, len(rows) + 1, classes)
    firsts = [row[0] for row in rows]
    is_headed_so = bool(header) and (len(header) < len(rows[0]) or header[0].lower() in _ABOVE_LABELS)
    if is_headed_so or not all(map(_SIGN.fullmatch, firsts)):
        rows = _by_label(location, rows, classes)
    elif {first.lstrip("+") for first in firsts} == set(map(str, classes)):
        raise InputError(
            f"The first column of {location} could be labels or code. Begin each row with its label, under a "
            "header that begins with 'class'."
        )
    return _numbers(location, rows, delimiter)


def read_costs(location: str, classes: Sequence[Label]) -> Matrix:
    """Rows and columns follow the sorted labels, unless a first column or a header names them."""
    header, rows, delimiter = _read(location, classes)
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
    return _numbers(location, rows, delimiter)


def _read(location: str, classes: Sequence[Label]) -> tuple[list[str], Cells, str]:
    """The header, if there is one, the rows and their delimiter."""
    file, *others = find_files([location])
    if others:
        raise InputError(f"{file.location} is one of several files. Name the one that holds the matrix.")
    lines = [line.strip(" ") for line in Text.of(file).whole().splitlines() if line.strip(",; \t\x1a")]
    delimiter = next((mark for mark in "\t;|," if mark in "".join(lines[-len(classes) :])), " ")
    cells = [[cell.strip() for cell in row] for row in csv.reader(lines, delimiter=delimiter, skipinitialspace=True)]
    for row in cells:
        while row and not row[-1]:
            row.pop()
    while len(cells) > len(classes) and len(cells[0]) < 2:  # titles
        del cells[0]
    if len(cells) - len(classes) not in (0, 1):
        raise _miscounted(location, len(cells), classes)
    header, rows = cells[0] if len(cells) > len(classes) else [], cells[-len(classes) :]
    if len({len(row) for row in rows}) > 1 or not rows[0] or 0 < len(header) < len(rows[0]) - 1:
        raise InputError(f"The rows of {location} differ in length. Give every cell a value.")
    return header, rows, delimiter


def _miscounted(location: str, rows: int, classes: Sequence[Label]) -> InputError:
    return InputError(f"{location} has {rows} rows, but needs one for each of {len(classes)} classes.")


def _by_label(location: str, rows: Cells, classes: Sequence[Label]) -> Cells:
    try:
        placed = {find_label(classes, label): rest for label, *rest in rows}
    except InputError as error:
        raise InputError(f"In {location}: {error}") from None
    if len(placed) < len(classes):
        raise InputError(f"{location} names a class twice.")
    return [placed[index] for index in range(len(classes))]


def _numbers(location: str, rows: Cells, delimiter: str) -> Matrix:
    notation = notation_of(pa.array([cell for row in rows for cell in row]), len(rows[0]), delimiter)
    return tuple(tuple(_number(location, cell, notation) for cell in row) for row in rows)


def _number(location: str, cell: str, notation: Notation) -> float:
    with suppress(BadCell):
        value = to_numbers(pa.array([cell]), notation, ())[0].as_py()
        if value is not None and math.isfinite(value):
            return float(value)
    raise InputError(f"{location} holds {cell!r}. Write a plain number there, such as 1250 or 0.5.")
