"""A batch's cells, read according to their roles. A run keeps these in place of the text it has parsed."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy.sparse import csr_array

from linfold.core.block import nbytes_of
from linfold.core.design.encoder import Encoder, LevelColumn, NumberColumn, ReadOptions, TargetColumn
from linfold.core.design.expression import Call, Expression, UndefinedError, band_names, columns_in, evaluate, spelled
from linfold.core.design.frame import Coded, Frame
from linfold.core.random import Keys, hash_text
from linfold.core.summaries.distinct import Distinct
from linfold.core.types import Array, Floats, Ints, Mask
from linfold.datasets.cells.levels import to_levels
from linfold.datasets.cells.notation import Notation, notation_of
from linfold.datasets.cells.numbers import are_numbers, to_numbers
from linfold.datasets.cells.text import DOT_MARKERS, MARKERS, BadCell, decoded, is_text, tidy
from linfold.datasets.cells.times import to_days
from linfold.datasets.io.source import Batch, matrix_names
from linfold.errors import InputError

EVIDENCE_CELLS = 2_000
_ROW_FIELDS = (
    "numbers",
    "sparse",
    "weight",
    "offset",
    "exposure",
    "group",
    "time",
    "records",
    "labels",
    "part",
    "clusters",
)


class HiddenMissing(Exception):
    """A column that the profile did not read has missing values after all. `retrying` starts again."""


class CellError(InputError):
    """A cell of `column` cannot be read."""

    column: str
    cell: str | None


@dataclass(frozen=True, eq=False)
class ParsedRows:
    numbers: Array
    """(n, d), where a missing value is NaN."""
    positions: dict[str, int]
    """Of each numeric column."""
    with_missing: frozenset[str]
    """The numeric columns with a missing value."""
    levels: dict[str, Coded]
    targets: tuple[Coded | Floats, ...]
    sparse: csr_array | None
    weight: Floats | None
    offset: Floats | None
    group: Keys | None
    time: Floats | None
    records: Ints
    """Row numbers, counted from the end of the batch before."""
    scanned: int
    """How many rows that spans. Those that are not here are blank, unlabelled, incomplete or fail a condition."""
    unlabelled: int = 0
    incomplete: int = 0
    exposure: Floats | None = None
    distinct: dict[str, Distinct] = field(default_factory=dict)
    markers: frozenset[tuple[str, str]] = frozenset()
    """Each column of levels with each spelling of a missing value in it."""
    headers: int = 0
    labels: Ints | None = None
    part: Ints | None = None
    clusters: Keys | None = None
    uncounted: frozenset[str] = frozenset()
    """The columns of levels that a profile does not list."""

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, rows: Mask | slice) -> ParsedRows:
        kept = {name: values[rows] for name, values in self._columns().items()}
        levels = {name: cells[rows] for name, cells in self.levels.items()}
        return replace(self, levels=levels, targets=tuple(cells[rows] for cells in self.targets), **kept)

    def _columns(self) -> dict[str, Any]:
        return {name: values for name in _ROW_FIELDS if (values := getattr(self, name)) is not None}

    @property
    def nbytes(self) -> int:
        return sum(map(nbytes_of, (*self._columns().values(), *self.levels.values(), *self.targets)))


@dataclass(frozen=True)
class Parser:
    """Reads the columns that an encoder names, refuses bad cells, and drops the rows that cannot be used."""

    encoder: Encoder
    na_values: tuple[str, ...]
    group: LevelColumn | None = None
    time: NumberColumn | None = None
    keeps_rows: bool = False
    """For predictions, which need one row out for each row in."""
    unprofiled: frozenset[str] = frozenset()
    """Numeric columns that are believed to have no missing value."""
    identifiers: tuple[str, ...] = ()
    """Columns of which only the distinct values are counted."""
    needs_units: bool = False
    """In training, a number without its column's unit may be in another."""
    clusters: tuple[LevelColumn, ...] = ()

    @staticmethod
    def for_new_rows(encoder: Encoder, options: ReadOptions, keeps_rows: bool = False) -> Parser:
        """What the model's options say holds too, unless the new data's say otherwise."""
        if options.decimal:
            encoder = encoder.changed(dialect=encoder.dialect.changed(decimal=options.decimal, grouped=True))
        na_values = tuple(dict.fromkeys([*(encoder.options.na_values or ()), *(options.na_values or ())]))
        return Parser(encoder, na_values, keeps_rows=keeps_rows)

    @cached_property
    def names(self) -> list[str]:
        """Of all that it gives, some of which may be computed from the columns."""
        encoder = self.encoder
        others = [
            column.name for column in (*encoder.targets, self.group, self.time, *self.clusters) if column is not None
        ]
        return [
            *encoder.features,
            *filter(None, (encoder.offset, encoder.exposure)),
            *others,
            *filter(None, [encoder.weight]),
        ]

    @cached_property
    def columns(self) -> list[str]:
        return list(self.encoder.raw(self.names))

    @property
    def scanned(self) -> list[str]:
        return [*self.columns, *self.identifiers]

    def only(self, numbers: frozenset[str]) -> Parser:
        """Without the other numeric features."""
        kept = tuple(column for column in self.encoder.numbers if column.name in numbers)
        return replace(self, encoder=self.encoder.changed(numbers=kept))

    def __call__(self, batch: Batch) -> ParsedRows:
        encoder, missing_cells = self.encoder, _MissingCells(batch)
        numbers = self._matrix(batch, missing_cells)
        levels = {c.name: missing_cells.coded(c.name, self._levels(batch, c)) for c in encoder.categorical}
        targets = tuple(self._target(batch, target, missing_cells) for target in encoder.targets)
        weight, offset, exposure = (
            None if name is None else self._floats(batch, NumberColumn(name=name), missing_cells)
            for name in (encoder.weight, encoder.offset, encoder.exposure)
        )
        time = None if self.time is None else self._floats(batch, self.time, missing_cells)
        group = None
        if self.group is not None:
            group = _hashes(missing_cells.coded(self.group.name, self._levels(batch, self.group)))
        clusters = [
            _cluster_keys(levels.get(c.name) or missing_cells.coded(c.name, self._levels(batch, c)))
            for c in self.clusters
        ]

        blank, unlabelled, incomplete = self._unusable(missing_cells)
        kept = ~(blank | unlabelled | incomplete)
        if weight is not None:
            _refuse(batch, encoder.weight, kept & (weight < 0), "is negative. Weights must be zero or more")
        if exposure is not None:
            remedy = "is not positive, and the target is divided by the exposure. Remove such rows"
            _refuse(batch, encoder.exposure, kept & (exposure <= 0), remedy)
        with_missing = frozenset(
            c.name for c in encoder.numbers if c.name in missing_cells and (missing_cells[c.name] & kept).any()
        )
        records, scanned = batch.skipped + batch.rows, batch.skipped + len(batch) + batch.left_out
        features = numbers, self._positions, with_missing, levels
        values = ParsedRows(*features, targets, batch.sparse, weight, offset, group, time, records, scanned)
        distinct = {name: Distinct.of(tidy(batch[name], MARKERS).drop_null()) for name in self.identifiers}
        markers = frozenset() if self.keeps_rows else self._markers_in(missing_cells, ~blank)
        values = replace(values, exposure=exposure, distinct=distinct, markers=markers, headers=batch.headers)
        uncounted = frozenset(column.name for column in encoder.categorical if not column.is_counted)
        values = replace(values, clusters=np.column_stack(clusters) if clusters else None, uncounted=uncounted)
        if kept.all():
            return values
        return replace(values[kept], unlabelled=int(unlabelled.sum()), incomplete=int(incomplete.sum()))

    def _unusable(self, missing_cells: _MissingCells) -> tuple[Mask, Mask, Mask]:
        """Rows that are blank, that lack a target, or that `missing` drops. Each is in one of the three."""
        encoder, batch = self.encoder, missing_cells.batch
        targets = [target.name for target in encoder.targets]
        blank = np.zeros(len(batch), bool)
        if batch.has_blank_rows and not self.keeps_rows:
            blank = missing_cells.in_all(self.names)
            for name in set(batch.columns.schema.names) - batch.keys if blank.any() else ():  # NA is not blank
                blank &= tidy(batch[name], ()).is_null().to_numpy(zero_copy_only=False)
        unlabelled = missing_cells.in_any(targets) & ~blank
        usable = ~(blank | unlabelled)
        drops = encoder.missing == "drop" and not self.keeps_rows
        for name in (name for name in self.names if name in missing_cells and (missing_cells[name] & usable).any()):
            if encoder.missing == "error":
                remedy = "Fill it in" + ("" if self.keeps_rows else ", or choose --missing impute or drop")
                _refuse(batch, name, missing_cells[name] & usable, f"is missing, and --missing is error. {remedy}")
            if name in self.unprofiled:
                raise HiddenMissing(f"Column {name!r} of {batch.location} has missing values; profile it first.")
            if not drops and name not in encoder.features:
                remedy = "Fill it in" + ("" if self.keeps_rows else ", or drop such rows with --missing drop")
                _refuse(
                    batch, name, missing_cells[name] & usable, f"is missing, and only features are imputed. {remedy}"
                )
        return blank, unlabelled, usable & missing_cells.in_any(self.names if drops else ())

    def _markers_in(self, missing_cells: _MissingCells, rows: Mask) -> frozenset[tuple[str, str]]:
        words: list[LevelColumn | TargetColumn] = [target for target in self.encoder.targets if target.kind == "text"]
        words += [column for column in self.encoder.categorical if not (column.is_numeric or column.is_time)]
        words = [column for column in words if column.name not in self.encoder.expressions]
        names = [column.name for column in words if column.name in missing_cells and not column.is_literal]
        spellings = {
            name: tidy(pc.unique(missing_cells.batch[name].filter(missing_cells[name] & rows)), ()) for name in names
        }
        return frozenset((name, cell or "") for name, cells in spellings.items() for cell in cells.to_pylist())

    @cached_property
    def _positions(self) -> dict[str, int]:
        return {column.name: index for index, column in enumerate(self.encoder.numbers)}

    @cached_property
    def _plain_names(self) -> list[str] | None:
        """The numeric columns, if a stored number stands for itself in all of them."""
        numbers = self.encoder.numbers
        is_plain = not (self.na_values or self.encoder.expressions or any(c.order or c.is_time for c in numbers))
        return [column.name for column in numbers] if is_plain else None

    def _matrix(self, batch: Batch, missing_cells: _MissingCells) -> Array:
        columns = self.encoder.numbers
        if not columns or not len(batch):
            return np.empty((len(batch), len(columns)))
        if batch.matrix is not None and self._plain_names == matrix_names(len(columns)):
            matrix = batch.matrix[:, : len(columns)]
        else:
            matrix = self._side_by_side(batch)
        if matrix.dtype.kind != "f" or matrix.itemsize < 4:
            matrix = matrix.astype(np.float64)
        with np.errstate(all="ignore"):
            if not np.isfinite(matrix.sum()):  # the one scan that clean data pays for
                for index in np.flatnonzero(~np.isfinite(matrix.sum(axis=0))):
                    missing_cells.floats(columns[index].name, matrix[:, index])
        return matrix

    def _side_by_side(self, batch: Batch) -> Array:
        """Columns that are stored as numbers keep the narrowest float type that holds them all."""
        if self._plain_names is not None and batch.matrix is None:
            with suppress(pa.ArrowTypeError, pa.ArrowNotImplementedError):
                return _as_matrix(batch.columns.select(self._plain_names))
        cells = [self._numbers(batch, column) for column in self.encoder.numbers]
        return _as_matrix(pa.record_batch(cells, [""] * len(cells)))

    def _numbers(self, batch: Batch, column: NumberColumn) -> pa.Array:
        if (expression := self.encoder.expressions.get(column.name)) is not None:
            return pa.array(self._computed(batch, expression))
        cells = batch[column.name]
        with _reading(batch, column.name):
            if column.is_time:
                return to_days(cells, self.na_values)
            if not column.order:
                unit = self.encoder.units.get(column.name, "")
                return to_numbers(cells, self._notation(batch, cells), self.na_values, unit, self.needs_units)
            order = to_levels(pa.array(column.order), (), Notation()).values
            levels = to_levels(cells, ordinal_markers(column, self.na_values), self._notation(batch, cells))
            ranks = levels.recoded(levels.places(order, unknown=-2, missing=-1))
            if (ranks == -2).any():
                known = ", ".join(column.order)
                raise BadCell(int(ranks.argmin()), f"is not one of the ordered levels {known}. Add it to --ordinal")
            return pa.array(ranks.astype(np.float64), mask=ranks < 0)

    def _computed(self, batch: Batch, expression: Expression) -> Floats:
        used, unnoted = columns_in(expression), _MissingCells(batch)
        numbers = {c.name: self._floats(batch, c, unnoted) for c in self.encoder.operands if c.name in used}
        levels = {c.name: self._levels(batch, c) for c in self.encoder.text_operands if c.name in used}
        matrix = np.reshape(list(numbers.values()), (len(numbers), len(batch))).T
        try:
            return evaluate(expression, Frame(matrix, {name: at for at, name in enumerate(numbers)}, levels))
        except UndefinedError as error:
            values = " and ".join(repr(f"{value:g}") for value in error.arguments)
            raise InputError(
                f"{batch.place(error.row)}: {spelled(error.call)} has no finite value for {values}. Correct the row, "
                "or bound the argument, as in log(max(x, 1))."
            ) from None

    def _floats(self, batch: Batch, column: NumberColumn, missing_cells: _MissingCells) -> Floats:
        cells = self._numbers(batch, column)
        return missing_cells.floats(column.name, cells.to_numpy(zero_copy_only=False, writable=True))

    def _notation(self, batch: Batch, cells: pa.Array) -> Notation:
        """Text in a format with types has only its own column for evidence."""
        trained, notation = self.encoder.dialect, batch.notation
        if notation is None:
            first = decoded(cells[:EVIDENCE_CELLS])
            if not is_text(first.type) or (trained.decimal != "," and are_numbers(first)):
                return Notation(grouped=trained.grouped and trained.decimal == ".")
            notation = notation_of(first)
        return notation.or_else(trained)

    def _levels(self, batch: Batch, column: LevelColumn) -> Coded:
        if (expression := self.encoder.expressions.get(column.name)) is not None:
            values = self._computed(batch, expression)
            if isinstance(expression, Call) and expression.function == "cut":
                return Coded(np.nan_to_num(values, nan=-1).astype(np.int32), pa.array(band_names(expression)))
            return to_levels(pa.array(values + 0.0), (), Notation())  # which turns −0 into 0
        markers, cells = self.na_values, batch[column.name]
        # A model from a format with nulls may meet text, where NA is missing unless it is one of the levels.
        if not column.is_literal or (batch.notation is not None and self.encoder.terms):
            markers += self._markers.get(column.name) or markers_of(column)
        with _reading(batch, column.name):
            return to_levels(
                cells, markers, self._notation(batch, cells) if column.is_numeric else None, column.is_time
            )

    @cached_property
    def _markers(self) -> dict[str, tuple[str, ...]]:
        return {column.name: markers_of(column) for column in self.encoder.categorical}

    def _target(self, batch: Batch, target: TargetColumn, missing_cells: _MissingCells) -> Coded | Floats:
        if target.kind != "text":
            return self._floats(batch, NumberColumn(name=target.name), missing_cells)
        column = LevelColumn(name=target.name, is_literal=target.is_literal, literals=target.literals)
        return missing_cells.coded(target.name, self._levels(batch, column))


def markers_of(column: LevelColumn) -> tuple[str, ...]:
    markers = {*MARKERS, *(DOT_MARKERS if column.is_numeric else ())}
    return tuple(markers.difference(column.literals))


def ordinal_markers(column: NumberColumn, na_values: Sequence[str]) -> tuple[str, ...]:
    return tuple(marker for marker in (*MARKERS, *DOT_MARKERS, *na_values) if marker not in column.order)


class _MissingCells(dict[str, Mask]):
    """Where each column of a batch is missing; a complete column has no entry."""

    def __init__(self, batch: Batch) -> None:
        self.batch = batch

    def floats(self, name: str, cells: Floats) -> Floats:
        if not np.isfinite(cells).all():
            _refuse(self.batch, name, np.isinf(cells), "is infinite. Replace it with a number, or a blank")
            self[name] = np.isnan(cells)
        return cells

    def coded(self, name: str, cells: Coded) -> Coded:
        if cells.codes.min(initial=0) < 0:
            self[name] = cells.codes < 0
        return cells

    def in_any(self, names: Sequence[str]) -> Mask:
        return self._combined(np.any, [name for name in names if name in self])

    def in_all(self, names: Sequence[str]) -> Mask:
        return self._combined(np.all, names if self.keys() >= set(names) else ())

    def _combined(self, combine: Callable[..., Mask], names: Sequence[str]) -> Mask:
        return combine([self[name] for name in names], axis=0) if names else np.zeros(len(self.batch), bool)


def _as_matrix(columns: pa.RecordBatch) -> Array:
    return np.asarray(columns.to_tensor(null_to_nan=True, row_major=False).to_numpy())


def _hashes(groups: Coded) -> Keys:
    from pandas.util import hash_array  # SipHash with a fixed key: the same in every process

    names = np.append(groups.values.to_numpy(zero_copy_only=False), "")
    return hash_array(names, categorize=False)[groups.codes]  # type: ignore[no-any-return]


def _cluster_keys(cells: Coded) -> Keys:
    """Far quicker than `_hashes`, which must stay since it decides the splits of earlier runs."""
    return np.append(hash_text(cells.values), np.uint64(0))[cells.codes]


def _refuse(batch: Batch, name: str | None, bad: Mask, complaint: str) -> None:
    if bad.any():
        with _reading(batch, str(name)):
            raise BadCell(int(bad.argmax()), complaint)


@contextmanager
def _reading(batch: Batch, name: str) -> Iterator[None]:
    try:
        yield
    except BadCell as bad:
        value = batch[name][bad.row].as_py() if name in batch.columns.schema.names or batch.matrix is not None else None
        shown = "the value" if value in (None, "") else repr(str(value).strip()[:60])
        error = CellError(f"{batch.place(bad.row)}, column {name!r}: {shown} {bad.complaint}.")
        error.column, error.cell = name, value if isinstance(value, str) else None
        raise error from None
    except pa.ArrowNotImplementedError, pa.ArrowInvalid:
        kind = batch[name].type
        raise InputError(
            f"{batch.location}, column {name!r}: its {kind} values cannot be used. Convert them."
        ) from None
