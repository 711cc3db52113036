"""What each column is for: as the user says, and otherwise as its type and first rows suggest."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from math import comb
from typing import Literal

import pyarrow as pa
import pyarrow.compute as pc

from linfold.core.model.encoder import Encoder, LevelColumn, Missing, NumberColumn, TargetColumn, TargetKind
from linfold.core.types import Label
from linfold.datasets.cells import ANY_NUMBER, BOOLEAN, INFINITY, NUMBER_MARKERS, are_numbers, is_text, matches, tidy
from linfold.datasets.formats.header import is_unnamed
from linfold.datasets.table import Table
from linfold.datasets.values import Extractor
from linfold.errors import InputError
from linfold.wording import listed

MOST_TERMS = 100_000
"""Numeric columns and their products."""
SAMPLE_ROWS = 10_000
SAMPLE_CELLS = 500_000
IDENTIFIER_SHARE = 0.95
"""Text identifies rows when this share of its values differ, among at least `IDENTIFIER_ROWS`."""
IDENTIFIER_ROWS = 10

Kind = Literal["number", "digits", "boolean", "text", "code", "identifier", "time", "blank", "unusable"]
"""Digits are whole numbers that a number would respell: 007, or those too long for a float.
Codes are whole numbers that a format with types has stored as text, as it would postcodes."""

_MONTH = "(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\\.?"
_DAYS = (
    r"\d{4}[-/.]\d\d?[-/.]\d\d?",
    r"\d\d?[-/.]\d\d?[-/.]\d{4}",
    r"\d\d?/\d\d?/\d\d",
    rf"\d\d?[- ]{_MONTH}[- ]\d{{2,4}}",
    rf"{_MONTH} \d\d?,? \d{{4}}",
)
_TIME = rf"(?:{'|'.join(_DAYS)})(?:[T ,]+\d\d?:.*)?"
_MONEY = rf"\(?-?[$€£¥]?\s?{ANY_NUMBER}\s?[%$€£¥)-]?|\p{{Nd}}[\p{{Nd}}.．]*"
_MEASURE = rf"{ANY_NUMBER}\s?[\pL°/²³]{{1,7}}"
_DIGITS = r"0\d+|\d{16,}"


@dataclass(frozen=True)
class Roles:
    target: Sequence[str] = ()
    features: Sequence[str] | None = None
    drop: Sequence[str] = ()
    categorical: Sequence[str] = ()
    ordinal: Mapping[str, Sequence[Label]] = field(default_factory=dict)
    weight: str | None = None
    offset: str | None = None
    exposure: str | None = None
    group: str | None = None
    time: str | None = None
    missing: Missing = "impute"
    degree: int = 1
    min_level_count: int | None = None
    max_levels: int | None = None
    positive: Label | None = None

    @property
    def reserved(self) -> list[str]:
        """The columns with a role other than feature."""
        return [*self.target, *filter(None, (self.weight, self.offset, self.exposure, self.group, self.time))]


@dataclass(frozen=True)
class Draft:
    """How to read the columns; their levels and means are still to be learned."""

    extractor: Extractor
    unsure: frozenset[str]
    """Columns taken for numbers although their first rows were blank."""
    notes: tuple[str, ...]


def draft(table: Table, roles: Roles) -> Draft:
    candidates = _candidates(table, roles)
    kinds, is_whole = _kinds(table, [*candidates, *roles.reserved], roles.target)
    numbers, levels = [], []
    left_out: dict[str, list[str]] = {}
    for name in candidates:
        kind, is_chosen = kinds[name], roles.features is not None
        if name in roles.ordinal:
            numbers.append(NumberColumn(name=name, order=_order(name, roles.ordinal[name])))
        elif kind == "unusable" and (is_chosen or name in roles.categorical):
            raise InputError(f"Column {name!r} holds {table.types[name][0]} values. Turn them into numbers or text.")
        elif name not in roles.categorical and not is_chosen and (why := _why_not(table, name, kind, is_whole)):
            left_out.setdefault(why, []).append(name)
        elif name in roles.categorical or kind in ("text", "code", "identifier"):
            is_numeric = kind in ("number", "digits", "boolean")
            levels.append(LevelColumn(name=name, is_numeric=is_numeric, is_literal=not _is_untyped(table, name)))
        else:
            numbers.append(NumberColumn(name=name, is_time=kind == "time"))
    notes = [f"Left out {listed(names)}: {why}." for why, names in left_out.items()]
    if coded := [c.name for c in levels if c.name not in roles.categorical and kinds[c.name] == "code"]:
        notes.append(f"Took {listed(coded)} for levels, being stored as text. Store them as numbers if they are.")
    if is_whole and all(kind == "blank" for kind in kinds.values()):
        raise InputError(f"There are no rows in {table.sources[0].location}. Give data with rows.")
    if not (numbers or levels or table.sources[0].is_sparse):
        raise InputError(" ".join([f"{table.sources[0].location} has no feature columns.", *notes]))
    if (terms := comb(len(numbers) + roles.degree, roles.degree) - 1) > MOST_TERMS:
        raise InputError(
            f"{len(numbers):,} numeric columns at degree {roles.degree} make {terms:,} terms, and the limit is "
            f"{MOST_TERMS:,}. Lower --degree, choose columns with --features, or give sparse data as LIBSVM."
        )
    if roles.degree > 1 and not numbers:
        raise InputError("--degree applies to dense numeric columns, and this data has none. Leave it out.")
    if (roles.min_level_count or roles.max_levels) and not levels:
        raise InputError("There are no levels to pool. Name the columns that hold levels with --categorical.")
    encoder = Encoder(
        numbers=tuple(numbers),
        categorical=tuple(levels),
        degree=roles.degree,
        missing=roles.missing,
        targets=tuple(_target(table, name, kinds[name], name in roles.categorical) for name in roles.target),
        weight=roles.weight,
        offset=roles.offset,
        exposure=roles.exposure,
        options=table.options,
    )
    group = time = None
    if roles.group is not None:
        group = LevelColumn(name=roles.group, is_numeric=kinds[roles.group] in ("number", "digits"))
    if roles.time is not None:
        time = NumberColumn(name=roles.time, is_time=kinds[roles.time] not in ("number", "digits"))
    extractor = Extractor(encoder, table.options.na_values or (), group=group, time=time)
    unsure = frozenset(column.name for column in numbers if kinds[column.name] == "blank" and not column.order)
    return Draft(extractor, unsure, tuple(notes))


def _candidates(table: Table, roles: Roles) -> list[str]:
    table.require([*roles.reserved, *(roles.features or ()), *roles.categorical, *roles.ordinal])
    table.require(name for name in roles.drop if name not in table.types)  # one file may lack it
    for names, problem in (
        (roles.target, "is named twice in --target"),
        (roles.features or (), "is named twice in --features"),
        ([*roles.target, *(roles.features or ())], "is both the target and a feature"),
        ([*roles.target, *roles.ordinal], "is the target, which --ordinal does not apply to"),
        ([*{*roles.categorical}, *roles.ordinal], "is in both --categorical and --ordinal"),
        ([*{*roles.drop}, *{*(roles.features or ()), *roles.target}], "is both used and dropped"),
    ):
        if twice := [name for name, count in Counter(names).items() if count > 1]:
            raise InputError(f"Column {twice[0]!r} {problem}. Give it one role.")
    if roles.group is not None and roles.time is not None:
        raise InputError("Rows are split by --group or by --time, not both. Leave one out.")
    taken = {*roles.reserved, *roles.drop}
    names = [name for name in table.columns if name not in taken] if roles.features is None else list(roles.features)
    if unused := [name for name in (*roles.categorical, *roles.ordinal) if name not in {*names, *roles.target}]:
        raise InputError(f"Column {unused[0]!r} is not a feature, so it has no levels. Add it to --features.")
    # Some files may end their lines with a delimiter, and others not.
    return [n for n in names if not is_unnamed(n) or all(n in source.schema.names for source in table.sources)]


def _why_not(table: Table, name: str, kind: Kind, is_whole: bool) -> str | None:
    if is_unnamed(name):
        return "no name in the header"
    if name in table.sources[0].keys and len({source.keys.get(name) for source in table.sources}) == 1:
        return "the same folder key for every file"
    return {
        "time": "dates or times (name in --features or --categorical to use)",
        "identifier": "text that differs in nearly every row (name in --categorical to use)",
        "unusable": "neither numbers nor text",
        "blank": "no values" if is_whole else None,
    }.get(kind)


def _order(name: str, levels: Sequence[Label]) -> tuple[str, ...]:
    order = tuple(str(level).strip() for level in levels)
    if len(set(order)) < max(len(order), 2):
        raise InputError(f"--ordinal needs two or more different levels for {name!r}, as in '{name}=S,M,L'.")
    return order


def _target(table: Table, name: str, kind: Kind, is_categorical: bool) -> TargetColumn:
    """Numbers count as floats until the profile has seen them all."""
    if kind in ("unusable", "time") and not is_categorical:
        raise InputError(f"The target {name!r} holds neither numbers nor labels. Choose another with --target.")
    is_typed_number = not any(is_text(_values(t)) for t in table.types[name])
    if kind in ("text", "code", "identifier", "digits") or (is_categorical and not is_typed_number):
        return TargetColumn(name=name, kind="text", is_literal=is_categorical or not _is_untyped(table, name))
    is_float = any(pa.types.is_floating(_values(t)) for t in table.types[name])
    target_kind: TargetKind = "boolean" if kind == "boolean" else "float" if is_float else "integer"
    return TargetColumn(name=name, kind=target_kind)


def _is_untyped(table: Table, name: str) -> bool:
    return any(source.is_text or name in source.keys for source in table.sources)


def _values(kind: pa.DataType) -> pa.DataType:
    return kind.value_type if pa.types.is_dictionary(kind) else kind


def _kinds(table: Table, names: Sequence[str], targets: Sequence[str]) -> tuple[dict[str, Kind], bool]:
    """Each column's kind, and whether the rows that showed it were all the rows."""
    kinds = {name: _typed_kind(table.types[name], name in targets) for name in names}
    spelled = [name for name, kind in kinds.items() if kind is None]
    samples, is_whole = _first_rows(table, spelled) if spelled else ({}, False)
    return {n: kind or _spelled_kind(samples[n], _is_untyped(table, n)) for n, kind in kinds.items()}, is_whole


def _typed_kind(kinds: Sequence[pa.DataType], is_target: bool) -> Kind | None:
    """None for text, which may spell anything."""
    types = pa.types
    if not is_target and any(map(types.is_dictionary, kinds)):
        return "text"
    kinds = [_values(kind) for kind in kinds if not types.is_null(kind)]
    if not kinds or any(map(is_text, kinds)):
        return None
    if all(map(types.is_boolean, kinds)):
        return "boolean"
    if all(types.is_timestamp(kind) or types.is_date(kind) for kind in kinds):
        return "time"
    tests = (types.is_integer, types.is_floating, types.is_decimal, types.is_boolean)
    return "number" if all(any(test(kind) for test in tests) for kind in kinds) else "unusable"


def _first_rows(table: Table, names: Sequence[str]) -> tuple[dict[str, pa.Array], bool]:
    """The cells that are not missing. How many rows are read depends on the table alone."""
    left = min(SAMPLE_ROWS, max(SAMPLE_CELLS // len(names), 100))
    markers = (*NUMBER_MARKERS, *(table.options.na_values or ()))
    cells: dict[str, list[pa.Array]] = {name: [pa.array([], pa.string())] for name in names}
    for batch in (batch for piece in table.scan(names) for batch in piece.read_here()):
        for name in names:
            cells[name].append(tidy(batch[name][:left], markers).drop_null())
        left -= len(batch)
        if left < 0:
            break
    return {name: pa.concat_arrays(parts) for name, parts in cells.items()}, left >= 0


def _spelled_kind(cells: pa.Array, is_untyped: bool) -> Kind:
    """Text that is mostly numbers counts as numbers, so that a stray word is an error and not a level."""
    if not len(cells):
        return "blank"

    def share(pattern: str) -> float:
        return float(matches(cells, pattern).mean())

    if is_untyped and share(_DIGITS) and share(r"\d+") == 1:
        return "digits"
    if is_untyped and are_numbers(cells):
        return "number"
    if share(_TIME) > 0.5:
        return "time"
    distinct = pc.count_distinct(cells).as_py()
    is_code = not is_untyped and share(r"[+-]?\d+") == 1
    if not is_code:
        if share(f"{ANY_NUMBER}|{INFINITY}|{_MONEY}") > 0.5:
            return "number"
        if distinct > 20 and share(_MEASURE) > 0.9 and len(_units(cells)) == 1:
            return "number"
    if is_untyped and share(BOOLEAN) == 1:
        return "boolean"
    if len(cells) >= IDENTIFIER_ROWS and distinct >= IDENTIFIER_SHARE * len(cells):
        return "identifier"
    return "code" if is_code else "text"


def _units(cells: pa.Array) -> set[str]:
    return {re.sub(r"^[-+\d.,\s]+", "", cell) for cell in cells.to_pylist()} - {""}
