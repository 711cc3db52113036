"""Excel and OpenDocument workbooks. A sheet is read as the delimited text that it would be saved as."""

import csv
import io
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import pyarrow as pa
from python_calamine import CalamineError, CalamineWorkbook, CellError, SheetTypeEnum, SheetVisibleEnum

from linfold.core.design.encoder import Dialect, ReadOptions
from linfold.datasets.cells.notation import Notation, notation_of
from linfold.datasets.io.files import File
from linfold.datasets.io.formats.delimited import Delimited
from linfold.datasets.io.formats.header import HEADER_ROWS, find_header
from linfold.datasets.io.formats.lines import Text
from linfold.errors import InputError
from linfold.wording import listed

Cells = Sequence[Sequence[Any]]


def open_sheet(
    file: File, options: ReadOptions, features: Collection[str], target: Collection[str], trained: Dialect
) -> Delimited:
    """The sheet that is asked for, or else the one that names the features or, without any, the target."""
    options, wanted = options.changed(delimiter=",", quote='"'), [*target, *features]
    with file.open(in_order=True) as raw:
        try:
            book = CalamineWorkbook.from_filelike(io.BytesIO(raw.read()))
            name = _choose(book, options, features or target, file.location)
            rows = _cells(book, name)
        except CalamineError as error:
            raise InputError(
                f"{file.location} is no workbook that can be read ({str(error)!r}). Save it again without a "
                "password; if it is an archive, end its name with .zip."
            ) from None
    if len(book.sheet_names) > 1:
        file = replace(file, location=f"{file.location}, sheet {name}")
    # Numbers that were typed as text have a notation, which the true numbers then take too.
    typed = pa.array([cell for row in rows[: 10 * HEADER_ROWS] for cell in row if isinstance(cell, str)], pa.string())
    notation = Notation.named(options.decimal) if options.decimal else notation_of(typed).or_else(trained)
    text = Text(file, "utf-8", _as_text(rows, notation).encode())
    if not text.head().strip(b'\r\n ",'):
        raise InputError(f"{file.location} is empty. Give a sheet with rows.")
    sheet = Delimited(text, text.head(), options, wanted, target)
    sheet.notation = replace(notation, is_shown=not notation.is_ambiguous, is_sheet=True)
    return sheet


def _choose(book: CalamineWorkbook, options: ReadOptions, wanted: Collection[str], location: str) -> str:
    if options.sheet is not None:
        if options.sheet not in book.sheet_names:
            raise InputError(f"{location} has no sheet {options.sheet!r}. Its sheets are {listed(book.sheet_names)}.")
        return options.sheet
    shown = (SheetTypeEnum.WorkSheet, SheetVisibleEnum.Visible)
    names = [sheet.name for sheet in book.sheets_metadata if (sheet.typ, sheet.visible) == shown] or book.sheet_names
    if len(names) == 1:
        return names[0]
    ranks = {name: _rank(_cells(book, name, HEADER_ROWS), options, wanted) for name in names}
    best = [name for name, rank in ranks.items() if rank == max(ranks.values())]
    if len(best) > 1:
        verb = "name" if ranks[best[0]][0] else "all lack"
        fault = f"{verb} the column {next(iter(wanted))!r}" if wanted else "could be the data"
        raise InputError(f"The sheets {listed(best)} of {location} {fault}. Choose one with --sheet.")
    return best[0]


def _rank(rows: Cells, options: ReadOptions, wanted: Collection[str]) -> tuple[int, bool]:
    """The names in its header, and whether that tops its table: a sheet of notes lists the columns downwards."""
    lines = _as_text(rows, Notation()).splitlines(keepends=True)
    with suppress(InputError):
        header = find_header(lines, options, wanted, (), "")
        return header.named, header.is_first and bool(header.names)
    return 0, False


def _cells(book: CalamineWorkbook, name: str, limit: int | None = None) -> Cells:
    return book.get_sheet_by_name(name, load_merged_cells=False).to_python(
        skip_empty_area=False, nrows=limit, preserve_errors=True
    )


def _as_text(rows: Cells, notation: Notation) -> str:
    def spelled(cell: Any) -> Any:
        if not isinstance(cell, float):
            return cell.value if isinstance(cell, CellError) else cell
        digits = repr(cell).removesuffix(".0")
        return (digits + "0" * (notation.is_ambiguous and digits[-4:-3] == ".")).replace(".", notation.decimal)

    csv.writer(text := io.StringIO()).writerows(map(spelled, row) if row.count("") < len(row) else () for row in rows)
    return text.getvalue()
