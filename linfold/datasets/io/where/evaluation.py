"""Evaluates SQL over Arrow columns, in a DuckDB that can reach nothing else."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal

import duckdb
import pyarrow as pa
import pyarrow.compute as pc

from linfold.datasets.cells.levels import to_levels
from linfold.datasets.cells.notation import QUANTITY, Notation, quantities
from linfold.datasets.cells.numbers import to_numbers
from linfold.datasets.cells.text import BOOLEAN, MARKERS, NUMBER_MARKERS, decoded, is_text, matches, tidy
from linfold.datasets.cells.times import ANY_TIME, to_moments
from linfold.errors import InputError

EVIDENCE_CELLS = 200

OperandKind = Literal["number", "time", "boolean", "text"]
_SPELLINGS: dict[OperandKind, str] = {"time": ANY_TIME, "number": QUANTITY, "boolean": BOOLEAN}


def sealed_duckdb(path: str = ":memory:", **settings: Any) -> duckdb.DuckDBPyConnection:
    """A connection that opens no other file, fetches no extension and cannot be told otherwise."""
    switches = ("enable_external_access", "autoinstall_known_extensions", "autoload_known_extensions")
    config = {**dict.fromkeys((*switches, "python_enable_replacements"), False), **settings}
    connection = duckdb.connect(path, read_only=path != ":memory:", config=config)
    if connection.sql("SELECT NOT current_setting('lock_configuration')").fetchall()[0][0]:  # connections share it
        connection.execute("SET GLOBAL TimeZone = 'UTC'; SET lock_configuration = true")
    return connection


@cache
def _database() -> duckdb.DuckDBPyConnection:
    return sealed_duckdb(threads=1)  # each caller brings its own thread


def evaluate(expressions: Sequence[str], columns: Mapping[str, pa.Array], rows: int) -> list[pa.Array]:
    table = pa.table(columns or {"rows": pa.nulls(rows)})
    try:
        with _database().cursor() as cursor:
            selected = ", ".join(f"({sql}) AS result{index}" for index, sql in enumerate(expressions))
            results = cursor.from_arrow(table).project(selected).to_arrow_table()
    except duckdb.Error as error:
        reason = str(error).partition("\n")[0]
        raise InputError(f"--where cannot be evaluated: {reason!r}. Check the types of what it compares.") from None
    return [cells.combine_chunks() for cells in results.columns]


@dataclass(frozen=True)
class Operand:
    """One way in which a condition uses a column."""

    column: str
    kind: OperandKind | None
    """What to make of text. None leaves that to its spelling."""

    @property
    def alias(self) -> str:
        """DuckDB would confuse names that differ only in case."""
        return f"{self.kind or 'any'}_{self.column.encode().hex()}"


@dataclass(frozen=True)
class CellReader:
    """Gives cells the types that a condition compares, with NULL wherever a fit would find a missing value."""

    na_values: tuple[str, ...] = ()
    literals: frozenset[str] = frozenset()
    """The condition's own strings. If it asks for 'NA', then that is a value."""

    def __call__(self, cells: pa.Array, kind: OperandKind | None, notation: Notation | None) -> pa.Array:
        """Cells with a `notation` come from a format without types."""
        cells = decoded(cells)
        if pa.types.is_float16(cells.type):
            cells = cells.cast(pa.float32())
        if kind == "boolean" and pa.types.is_integer(cells.type):  # SQLite has no other booleans
            return pc.not_equal(self(cells, None, None), 0)
        if pa.types.is_floating(cells.type) or (self.na_values and pa.types.is_integer(cells.type)):
            return pc.if_else(to_numbers(cells, Notation(), self.na_values).is_null(nan_is_null=True), None, cells)
        if not is_text(cells.type):
            return cells
        if notation is not None and kind is None:
            if not len(first := tidy(cells, (*NUMBER_MARKERS, *self.na_values)).drop_null()[:EVIDENCE_CELLS]):
                return pa.nulls(len(cells))
            kind = next((kind for kind, pattern in _SPELLINGS.items() if matches(first, pattern).mean() > 0.5), None)
        if kind == "time":
            return to_moments(cells, self.na_values)
        if kind in ("number", "boolean"):
            numbers = self._numbers(cells, notation or Notation())
            return pc.not_equal(numbers, 0) if kind == "boolean" else numbers
        markers = [m for m in (*(MARKERS if notation else ()), *self.na_values) if m not in self.literals]
        if notation is None:
            return pc.if_else(pc.is_in(cells, pa.array(markers, cells.type)), None, cells) if markers else cells
        levels = to_levels(cells, markers)
        text = levels.values.take(pa.array(levels.codes, mask=levels.codes < 0))
        return pc.if_else(pc.equal(cells, ""), "", text) if "" in self.literals else text

    def _numbers(self, text: pa.Array, notation: Notation) -> pa.Array:
        first = tidy(text[:EVIDENCE_CELLS], (*NUMBER_MARKERS, *self.na_values))
        unit = next(filter(None, quantities(first)["unit"].to_pylist()), "") if first.null_count < len(first) else ""
        numbers = self(to_numbers(text, notation, self.na_values, unit, needs_unit=True), None, None)
        if (pc.max(pc.abs(numbers)).as_py() or 0) >= 2**53:  # long identifiers, which a float would round
            with suppress(pa.ArrowInvalid):
                return pc.if_else(numbers.is_null(), None, tidy(text, ())).cast(pa.decimal128(38, 0))
        return numbers
