"""How each column is read: as its role says, and otherwise as its name, type and first rows suggest."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import comb

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from linfold.core.design.encoder import Dialect, Encoder, LevelColumn, NumberColumn, TargetColumn, TargetKind
from linfold.core.design.terms import AnyTerm
from linfold.core.types import Floats, Label
from linfold.datasets.cells.identifiers import (
    are_serial_dates,
    is_id,
    is_suspect,
    is_written_index,
    numbers_rows,
    why_not_levels,
)
from linfold.datasets.cells.levels import to_levels
from linfold.datasets.cells.notation import Notation, notation_of, quantities
from linfold.datasets.cells.numbers import are_numbers
from linfold.datasets.cells.text import is_text, matches
from linfold.datasets.io.formats.header import NOTATION_CELLS, is_unnamed
from linfold.datasets.io.table import Table
from linfold.datasets.schema.kinds import FirstRows, Kind, spelled_kind, typed_kind, value_type
from linfold.datasets.schema.parser import Parser
from linfold.datasets.schema.roles import Roles, candidates_of
from linfold.datasets.schema.terms import choose_terms
from linfold.errors import InputError
from linfold.wording import listed

MOST_TERMS = 100_000
"""Numeric columns and their products."""

_NUMBERS = ("number", "digits", "boolean")


@dataclass(frozen=True)
class Corrections:
    """What a profile of all the rows showed, where the first rows had suggested otherwise."""

    distinct: Mapping[str, tuple[int, int]] = field(default_factory=dict)
    """How many values a column has, in how many rows."""
    literals: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    unread: Mapping[str, str] = field(default_factory=dict)
    """For a column, a cell that could not be read as the first rows had suggested."""
    uncounted: frozenset[str] = frozenset()
    """Columns that are to be pooled, and have too many levels for a profile to list."""


@dataclass(frozen=True)
class ReadingPlan:
    """How to read the columns; their levels and means are still to be learned."""

    parser: Parser
    possible_ids: dict[str, bool]
    """Columns that are levels or identifiers as their values repeat or not, and whether each holds numbers."""
    identifiers: dict[str, tuple[int, int]]
    """Those that are left out, with the counts of values and rows that they were judged by."""
    terms: tuple[AnyTerm, ...]
    """Which have yet to learn their levels and knots."""
    notes: tuple[str, ...]


def plan_reading(table: Table, roles: Roles, corrections: Corrections) -> ReadingPlan:
    candidates, left_out = candidates_of(table, roles)
    columns = _Columns(table, roles, candidates, corrections.unread)
    named = {*roles.named_features, *roles.categorical, *roles.ordinal, *roles.hash}
    numbers, levels, possible_ids, identifiers = [], [], {}, {}
    for name in candidates:
        kind, is_levels = columns.kinds[name], name in roles.categorical or table.is_categorical(name)
        is_named = name in named
        if kind == "unusable" and is_named:
            raise InputError(f"Column {name!r} holds {table.types[name][0]} values. Turn them into numbers or text.")
        why = None if is_named else columns.why_not(name)
        if not (why or is_named or is_levels) and (kind in ("text", "code") or columns.is_numeric_id(name)):
            possible_ids[name], is_levels = kind in _NUMBERS, True
            counts = corrections.distinct.get(name) or columns.distinct(name)
            if why := why_not_levels(possible_ids[name], *counts, roles.pools):
                identifiers[name] = counts
        if why:
            left_out.setdefault(why, []).append(name)
        elif name in roles.ordinal:
            numbers.append(NumberColumn(name=name, order=_order(name, roles.ordinal[name])))
        elif name in roles.hash:
            levels.append(columns.as_hashed(name))
        elif is_levels or kind in ("text", "code"):
            levels.append(columns.as_levels(name).changed(literals=corrections.literals.get(name, ())))
        else:
            numbers.append(NumberColumn(name=name, is_time=kind == "time"))
    targets = [columns.as_target(name).changed(literals=corrections.literals.get(name, ())) for name in roles.target]
    measured = {*(column.name for column in numbers), *roles.reserved} - {*roles.categorical, *roles.ordinal}
    measured -= {*roles.cluster} - {column.name for column in numbers}
    encoder = Encoder(
        numbers=tuple(numbers),
        categorical=tuple(levels),
        missing=roles.missing,
        targets=tuple(targets),
        weight=roles.weight,
        offset=roles.offset,
        exposure=roles.exposure,
        options=table.options,
        dialect=columns.dialect(),
        units={name: unit for name, unit in columns.units.items() if name in measured},
    )
    notes = (
        *(f"Left out {listed(names)}: {why}." for why, names in left_out.items()),
        *_notes(encoder, roles, columns),
    )
    encoder, terms = choose_terms(encoder, roles, columns.as_levels, columns.category_orders())
    encoder = encoder.without_counts(corrections.uncounted)
    if columns.sample.is_whole and all(kind == "blank" for kind in columns.kinds.values()):
        raise InputError(table.no_rows(table.sources[0].location))
    clusters = tuple(map(columns.as_levels, roles.cluster))
    parser = Parser(encoder, table.options.na_values or (), needs_units=True, clusters=clusters)
    if not columns.sample.is_whole:
        parser = replace(parser, identifiers=tuple(name for name in identifiers if name not in corrections.distinct))
    if roles.group is not None:
        parser = replace(parser, group=LevelColumn(name=roles.group, is_numeric=columns.is_plain(roles.group)))
    if roles.time is not None:
        is_time = columns.kinds[roles.time] not in _NUMBERS
        parser = replace(parser, time=NumberColumn(name=roles.time, is_time=is_time))
    if encoder.dialect.decimal == "." and not table.options.decimal:
        columns.refuse_grouping_points(encoder.units)
    return ReadingPlan(parser, possible_ids, identifiers, terms, notes)


def check_features(table: Table, roles: Roles, plan: ReadingPlan) -> None:
    numbers, levels = plan.parser.encoder.numbers, plan.parser.encoder.categorical
    if (terms := comb(len(numbers) + roles.degree, roles.degree) - 1) > MOST_TERMS:
        raise InputError(
            f"{len(numbers):,} numeric columns at degree {roles.degree} make {terms:,} terms, and the limit is "
            f"{MOST_TERMS:,}. Lower --degree, choose columns with --features, or give sparse data as LIBSVM."
        )
    if plan.parser.identifiers:  # which may yet prove to be levels
        return
    if roles.formula is not None and table.sources[0].is_sparse:
        raise InputError("--formula names columns, and LIBSVM data has none. Leave it out.")
    is_null_model = (formula := roles.parsed_formula) is not None and formula.has_intercept and not formula.has_dot
    if not (numbers or levels or table.sources[0].is_sparse or (is_null_model and roles.target)):
        raise InputError(" ".join([f"{table.sources[0].location} has no feature columns.", *plan.notes]))
    if roles.degree > 1 and not numbers:
        raise InputError("--degree applies to dense numeric columns, and this data has none. Leave it out.")
    if roles.pools and all(column.name in roles.hash for column in levels):
        raise InputError("There are no levels to pool. Name the columns that hold levels with --categorical.")


def _notes(encoder: Encoder, roles: Roles, columns: _Columns) -> list[str]:
    notes = [f"Read {name!r} as numbers, without their {unit!r}." for name, unit in encoder.units.items()]
    guessed = [c.name for c in encoder.categorical if c.name not in {*roles.categorical, *roles.hash}]
    guessed = [name for name in guessed if not columns.table.is_categorical(name)]
    if coded := [name for name in guessed if columns.kinds[name] == "code"]:
        notes.append(f"Took {listed(coded)} for levels, being stored as text. Store them as numbers if they are.")
    if ids := [name for name in guessed if columns.kinds[name] in _NUMBERS]:
        notes.append(f"Took {listed(ids)} for levels, being named as an id (name in --features to fit a slope).")
    labelled: list[LevelColumn | TargetColumn] = [*encoder.categorical, *encoder.targets]
    for column in labelled:
        if column.literals:
            notes.append(
                f"Column {column.name!r} has blanks, so {listed(column.literals)} is a value there (name it in "
                "--na-values if it means missing)."
            )
    return notes


def _order(name: str, levels: Sequence[Label]) -> tuple[str, ...]:
    order = tuple(str(level).strip() for level in levels)
    if len(set(order)) < max(len(order), 2):
        raise InputError(f"--ordinal needs two or more different levels for {name!r}, as in '{name}=S,M,L'.")
    return order


class _Columns:
    """The kinds of a table's columns, and what follows from them."""

    def __init__(self, table: Table, roles: Roles, candidates: Sequence[str], unread: Mapping[str, str]) -> None:
        self.table, self.roles, self.candidates = table, roles, candidates
        typed = {name: typed_kind(table.types[name]) for name in (*candidates, *roles.reserved)}
        typed |= {name: typed[name] or "text" for name in candidates if table.is_categorical(name)}
        suspects = [name for name in candidates if roles.features is None and is_suspect(name)]
        sampled = [name for name, kind in typed.items() if not kind or (kind == "number" and name in suspects)]
        self.sample = FirstRows.of(table, sampled, unread)
        found = {
            name: (kind, "")
            if kind
            else spelled_kind(self.sample.cells[name], self.is_untyped(name), name in roles.target)
            for name, kind in typed.items()
        }
        self.kinds: dict[str, Kind] = {name: kind for name, (kind, _) in found.items()}
        self.units = {name: unit for name, (_, unit) in found.items() if unit}
        self.whole_numbers = {name: values for name in suspects if (values := self._whole_numbers(name)) is not None}

    def _whole_numbers(self, name: str) -> Floats | None:
        if self.kinds[name] not in ("number", "digits") or not are_numbers(cells := self.sample.cells[name]):
            return None
        values: Floats = cells.cast(pa.float64()).to_numpy()
        return values if len(values) and np.array_equal(values, np.abs(values.round())) else None

    def is_untyped(self, name: str) -> bool:
        return any(source.is_text or name in source.keys for source in self.table.sources)

    def is_plain(self, name: str) -> bool:
        """Numbers or booleans, without a unit."""
        return self.kinds[name] in _NUMBERS and name not in self.units

    def is_numeric_id(self, name: str) -> bool:
        return name in self.whole_numbers and is_id(name)

    def distinct(self, name: str) -> tuple[int, int]:
        return pc.count_distinct(cells := self.sample.cells[name]).as_py(), len(cells)

    def why_not(self, name: str) -> str | None:
        """Why a column that the user did not name is no feature, however many values it has."""
        table, kind = self.table, self.kinds[name]
        if is_unnamed(name) and kind != "blank":
            return "no name in the header (name in --features to use)"
        if name in table.index or is_written_index(name):
            return "the index of a data frame (name in --features to use)"
        if name in table.sources[0].keys and len({source.keys.get(name) for source in table.sources}) == 1:
            return "the same folder key for every file"
        if table.is_categorical(name) and kind != "unusable":
            return None
        is_numbering = name in self.whole_numbers and not is_id(name) and len(self.candidates) > 1
        if is_numbering and numbers_rows(name, self.whole_numbers[name]):
            return "a numbering of the rows (name in --features to use)"
        if name in self.whole_numbers and are_serial_dates(name, self.whole_numbers[name]):
            kind = "time"
        return {
            "time": "dates or times (name in --features or --categorical to use)",
            "unusable": "neither numbers nor text",
            "blank": "no values" if self.sample.is_whole or is_unnamed(name) else None,
        }.get(kind)

    def as_levels(self, name: str) -> LevelColumn:
        is_time = self.kinds[name] == "time"
        return LevelColumn(
            name=name, is_numeric=self.is_plain(name), is_time=is_time, is_literal=not self.is_untyped(name)
        )

    def as_hashed(self, name: str) -> LevelColumn:
        """Read alike whatever the format: NA is missing, and digits are a number even where they are stored as text."""
        is_numeric = self.is_plain(name) or self.kinds[name] == "code"
        return LevelColumn(name=name, is_numeric=is_numeric, is_time=self.kinds[name] == "time", is_counted=False)

    def category_orders(self) -> dict[str, tuple[str, ...]]:
        """The order of the levels, where the data has one: in an ordered dictionary, or a pandas categorical."""
        table, source = self.table, self.table.sources[0]
        is_pandas = bool(source.schema.pandas_metadata)
        kinds = {name: table.types[name][0] for name in self.candidates if table.is_categorical(name)}
        names = [name for name, kind in kinds.items() if pa.types.is_dictionary(kind) and (is_pandas or kind.ordered)]
        for batch in (batch for piece in (table.scan(names)[:1] if names else ()) for batch in piece.read_here()):
            notations = {name: Notation() if self.is_plain(name) else None for name in names}
            coded = {name: to_levels(batch[name][:0], (), notation) for name, notation in notations.items()}
            return {name: tuple(cells.values.to_pylist()) for name, cells in coded.items()}
        return {}

    def as_target(self, name: str) -> TargetColumn:
        """Numbers count as floats until the profile has seen them all."""
        kind, is_categorical = self.kinds[name], name in self.roles.categorical
        if kind in ("unusable", "time") and not is_categorical:
            raise InputError(
                f"The target {name!r} holds neither numbers nor labels. Choose another with --target, or name it in "
                "--categorical if its values are classes."
            )
        types = [value_type(stored) for stored in self.table.types[name]]
        if kind in ("text", "code", "digits") or (is_categorical and any(map(is_text, types))):
            return TargetColumn(name=name, kind="text", is_literal=is_categorical or not self.is_untyped(name))
        is_float = any(map(pa.types.is_floating, types))
        target_kind: TargetKind = "boolean" if kind == "boolean" else "float" if is_float else "integer"
        return TargetColumn(name=name, kind=target_kind)

    def refuse_grouping_points(self, names: Iterable[str]) -> None:
        """Amounts are often pasted from elsewhere, so other columns say little about `2.850 €` beside `950 €`."""
        for name in names:
            numbers = quantities(self.sample.cells[name])["number"].drop_null()
            if not matches(numbers, ".*,.*").any() and notation_of(numbers).is_ambiguous:
                raise InputError(
                    f"The points in column {name!r} could set thousands apart, though other numbers have a decimal "
                    "point. If so, take them out; if not, give --decimal ."
                )

    def dialect(self) -> Dialect:
        """The notation that the user named, or that all the files which show one agree on."""
        table, notations = self.table, [source.notation for source in self.table.sources if source.notation]
        if table.options.decimal:
            notations = [Notation.named(table.options.decimal)]
        elif not notations:
            spelled = [self.sample.cells[name] for name in self.sample.cells if self.kinds[name] == "number"]
            firsts = [cells[: NOTATION_CELLS // len(spelled) + 1] for cells in spelled]
            notations = [notation_of(pa.concat_arrays(firsts))] if firsts else []
        shown = [notation for notation in notations if notation.is_shown]
        marks = {notation.decimal for notation in shown}
        first = next((source for source in table.sources if source.notation in shown), table.sources[0])
        return Dialect(
            delimiter=first.delimiter,
            quote=table.options.quote,
            encoding=next((source.legacy_encoding for source in table.sources if source.legacy_encoding), None),
            decimal=marks.pop() if len(marks) == 1 else None,
            grouped=any(notation.grouped for notation in shown),
        )
