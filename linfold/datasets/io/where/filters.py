"""A condition as the readers apply it: first to files, then to row groups, and last to the rows that are in doubt."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from sqlglot import exp

from linfold.core.design.encoder import Dialect
from linfold.core.types import Mask
from linfold.datasets.cells.notation import Notation
from linfold.datasets.cells.text import MARKERS, BadCell, is_text
from linfold.datasets.io.source import Batch, Bounds
from linfold.datasets.io.where.condition import conjuncts, operand_of, parse, printed
from linfold.datasets.io.where.evaluation import CellReader, Operand, evaluate
from linfold.datasets.io.where.pruning import on_bounds, on_rows
from linfold.errors import InputError


@dataclass(frozen=True)
class Clause:
    """One of the conditions that AND joins."""

    text: str
    operands: tuple[Operand, ...]
    sql: str
    may_hold: str
    must_hold: str

    @staticmethod
    def of(node: exp.Expr) -> Clause:
        operands = tuple(dict.fromkeys(map(operand_of, node.find_all(exp.Column))))
        return Clause(printed(node), operands, on_rows(node), *on_bounds(node))


@dataclass(frozen=True)
class Filter:
    text: str
    """The whole condition, with its dates worked out."""
    clauses: tuple[Clause, ...]
    reader: CellReader
    trained: Dialect

    @staticmethod
    def of(sql: str, na_values: tuple[str, ...], trained: Dialect) -> Filter:
        tree = parse(sql)
        literals = frozenset(node.name for node in tree.find_all(exp.Literal) if node.is_string)
        return Filter(printed(tree), tuple(map(Clause.of, conjuncts(tree))), CellReader(na_values, literals), trained)

    @property
    def operands(self) -> list[Operand]:
        return list(dict.fromkeys(operand for clause in self.clauses for operand in clause.operands))

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(operand.column for operand in self.operands))

    @property
    def key(self) -> object:
        """All that decides which rows it keeps."""
        return [clause.text for clause in self.clauses], sorted(
            self.reader.literals & {"", *MARKERS, *self.reader.na_values}
        )

    def without(self, is_settled: Mask) -> Filter:
        return replace(
            self, clauses=tuple(c for c, settled in zip(self.clauses, is_settled, strict=True) if not settled)
        )

    def judge(self, count: int, bounds_of: Callable[[str], Bounds | None]) -> tuple[Mask, Mask]:
        """For so many sets of rows: (count,) whether any row may match, and (count, clauses) whether all must."""
        known = {name: bounds_of(name) for name in self.columns}
        undecided = np.ones(count, bool), np.zeros((count, len(self.clauses)), bool)
        if not count or not any(known.values()):
            return undecided
        try:
            columns = {
                f"{operand.alias}_{name}": cells
                for operand in self.operands
                for name, cells in self._bounds(operand, known[operand.column] or Bounds.unknown(count)).items()
            }
            verdicts = evaluate([sql for c in self.clauses for sql in (c.may_hold, c.must_hold)], columns, count)
        except BadCell, InputError:  # if that is the rows' fault too, reading them will say where
            return undecided
        found = np.array([cells.to_numpy(zero_copy_only=False) for cells in verdicts], bool).T
        return found[:, ::2].all(axis=1), found[:, 1::2]

    def _bounds(self, operand: Operand, bounds: Bounds) -> dict[str, pa.Array]:
        low, high, is_complete = bounds.low, bounds.high, bounds.is_complete
        if is_text(low.type) and operand.kind not in ("text", None):  # as text, 10 comes before 9
            low = high = pc.if_else(bounds.is_constant, low, None)
            is_complete = is_complete & bounds.is_constant
        notation = Notation() if bounds.is_spelled else None
        low, high = (self.reader(cells, operand.kind, notation) for cells in (low, high))
        is_complete = is_complete & (not self.reader.na_values) & low.is_valid().to_numpy(zero_copy_only=False)
        return {"low": low, "high": high, "complete": pa.array(is_complete), "constant": pa.array(bounds.is_constant)}

    def __call__(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        operands = self.operands
        for batch in filter(None, batches):
            columns = {operand.alias: self._cells(batch, operand) for operand in operands}
            kept = np.ones(len(batch), bool)
            results = evaluate([clause.sql for clause in self.clauses], columns, len(batch))
            for clause, holds in zip(self.clauses, results, strict=True):
                if not pa.types.is_boolean(holds.type) and holds.null_count < len(holds):
                    raise InputError(f"--where needs a condition, and {clause.text!r} is neither true nor false.")
                kept &= holds.cast(pa.bool_()).fill_null(False).to_numpy(zero_copy_only=False)
            yield batch if kept.all() else batch.take(np.flatnonzero(kept))  # even if empty, to number later rows

    def _cells(self, batch: Batch, operand: Operand) -> pa.Array:
        notation = batch.notation and batch.notation.or_else(self.trained)
        if operand.column in batch.keys or batch.sparse is not None:
            notation = Notation()
        cells = batch[operand.column]
        try:
            return self.reader(cells, operand.kind, notation)
        except BadCell as bad:
            raise InputError(
                f"{batch.place(bad.row)}, column {operand.column!r}: --where cannot compare "
                f"{str(cells[bad.row].as_py())[:60]!r}, which {bad.complaint.partition('. ')[0]}. Correct it, list it "
                "in --na-values if it means missing, or compare the column with text in single quotes."
            ) from None
