"""One row's raw cells as nodes, read by the rules that `Parser` applies to a batch."""

import re
import unicodedata
from collections.abc import Callable, Mapping
from contextlib import suppress
from decimal import Decimal
from math import nan

import numpy as np
import pyarrow as pa

from linfold.core.design.encoder import LevelColumn, NumberColumn
from linfold.core.design.expression import Call, Expression, IsLevel, band_names, spelled
from linfold.core.design.symbolic import Node, any_of, as_node, choose, lookup, take
from linfold.core.design.terms import MISSING_LEVEL, POOLED_LEVEL
from linfold.core.prediction.model import Model
from linfold.datasets.cells.levels import to_levels
from linfold.datasets.cells.notation import Notation
from linfold.datasets.cells.numbers import missing_codes
from linfold.datasets.cells.text import BadCell
from linfold.datasets.cells.times import MICROSECONDS_A_DAY, to_days
from linfold.datasets.schema.parser import markers_of, ordinal_markers
from linfold.export.functions import FUNCTIONS, LARGEST


class Row:
    """A `SymbolicRow`. As it is read, it collects the conditions under which `predict` would refuse it."""

    def __init__(self, model: Model) -> None:
        self.model, self.encoder = model, model.encoder
        self.na_values = self.encoder.options.na_values or ()
        self.inputs: dict[tuple[str, str], Node] = {}
        """By column and way of reading it."""
        self.refusals: dict[str, Node] = {}
        """By reason."""
        self._numbers = {column.name: column for column in (*self.encoder.operands, *self.encoder.numbers)}
        self._levels = {column.name: column for column in (*self.encoder.text_operands, *self.encoder.categorical)}
        self._values: dict[Expression, tuple[Node, Node]] = {}
        self._filled: dict[str, Node] = {}
        self._slots: dict[str, list[tuple[Mapping[str, int], int, Node]]] = {}

    def number(self, name: str) -> Node:
        if name not in self._filled:
            value, is_missing = self._value(self.encoder.expressions.get(name, name))
            fill = None if self.encoder.missing == "error" else self.model.design.fills.get(name)
            self._filled[name] = self.required(name) if fill is None else choose(is_missing, fill, value)
        return self._filled[name]

    def is_missing(self, name: str) -> Node:
        return self._value(self.encoder.expressions.get(name, name))[1]

    def required(self, name: str) -> Node:
        """A number for which nothing may stand in."""
        value, self.refusals[f"{name!r} is missing"] = self._value(self.encoder.expressions.get(name, name))
        return value

    def slot(self, name: str, slots: Mapping[str, int], unseen: int) -> Node:
        earlier = self._slots.setdefault(name, [])
        for *same, node in earlier:
            if same == [slots, unseen]:
                return node
        missing = -1 if self.encoder.missing == "error" else slots.get(MISSING_LEVEL, unseen)
        if (expression := self.encoder.expressions.get(name)) is None:
            node = self._matched(self._levels[name], slots, unseen, missing)
        else:
            value, is_missing = self._value(expression)
            if isinstance(expression, Call) and expression.function == "cut":
                found = take(value, np.array([slots.get(band, unseen) for band in band_names(expression)], float))
            else:
                found = lookup(value, _by_number(slots, is_exact=False) or {}, unseen)
            node = choose(is_missing, missing, found)
        if missing < 0:
            self.refusals[f"{name!r} is missing"], node = node < 0, choose(node < 0, 0, node)
        earlier.append((slots, unseen, node))
        return node

    def computed_slot(self, name: str, slot_of: Callable[[str], int]) -> Node:
        column = self._levels[name]
        markers = {"", *self.na_values, *(() if column.is_literal else markers_of(column))}

        def slot(text: str) -> int:
            is_plain = not column.is_time and (not column.is_numeric or re.fullmatch(r"0|-?[1-9][0-9]*", text))
            if self.encoder.missing == "error" if text in markers else not is_plain:
                raise ValueError("Only a batch can read this cell.")
            return slot_of(MISSING_LEVEL if text in markers else text)

        return Node("call", self._input(name, "text"), data=slot)

    def _value(self, expression: Expression) -> tuple[Node, Node]:
        """And whether it is missing, in which case the value may be anything."""
        if expression not in self._values:
            self._values[expression] = self._computed(expression)
        return self._values[expression]

    def _computed(self, expression: Expression) -> tuple[Node, Node]:
        if isinstance(expression, str):
            value = self._read(self._numbers.get(expression) or NumberColumn(name=expression))
        elif isinstance(expression, IsLevel):
            value = self._matched(self._levels[expression.column], {expression.level: 1}, 0, nan)
        elif isinstance(expression, Call):
            parts = list(map(self._value, expression.arguments))
            is_missing = any_of(dict.fromkeys(missing for value, missing in parts if value.operation != "constant"))
            value, domain = FUNCTIONS[expression.function].guarded(*(value for value, _ in parts))
            if domain is not None:
                self.refusals[f"{spelled(expression)} has no finite value"] = ~is_missing & ~domain
            return value, is_missing
        else:
            value = as_node(expression)
        return value, value.is_missing()

    def _input(self, name: str, kind: str) -> Node:
        if (name, kind) not in self.inputs:
            self.inputs[name, kind] = node = Node(kind, data=name)
            if kind != "text":
                reason = f"{name!r} is not a {'finite number' if kind == 'number' else 'time with the year first'}"
                self.refusals[reason] = ~(node.is_missing() | (abs(node) <= LARGEST))
        return self.inputs[name, kind]

    def _read(self, column: NumberColumn) -> Node:
        if column.order:
            order = to_levels(pa.array(column.order), (), Notation()).values.to_pylist()
            ranks = {level: rank for rank, level in enumerate(order)}
            markers = ordinal_markers(column, self.na_values)
            rank = self._matched(LevelColumn(name=column.name, is_numeric=True), ranks, -1, nan, markers)
            self.refusals[f"{column.name!r} is not one of its ordered levels"] = rank < 0
            return rank
        if column.is_time:
            value = (self._input(column.name, "seconds") * 1e6 + 0.5) // 1 / MICROSECONDS_A_DAY
            codes = [days for marker in self.na_values for days in _by_time({marker: 0}) or ()]
        else:
            value, codes = self._input(column.name, "number"), missing_codes(self.na_values, pa.float64())
        return choose(any_of(map(value.equals, dict.fromkeys(codes))), nan, value) if codes else value

    def _matched(
        self,
        column: LevelColumn,
        values: Mapping[str, float],
        unknown: float,
        missing: float,
        markers: tuple[str, ...] | None = None,
    ) -> Node:
        """The entry of `values` for the cell's level. Numbers and times match by value, where doubles can hold them."""
        if markers is None:
            markers = (*self.na_values, *(() if column.is_literal else markers_of(column)))
        by_value = _by_time(values) if column.is_time else _by_number(values) if column.is_numeric else None
        if by_value is not None:
            value = self._read(NumberColumn(name=column.name, is_time=column.is_time))
            return choose(value.is_missing(), missing, lookup(value, by_value, unknown))
        text, spellings = self._input(column.name, "text"), dict(values)
        longest = max(map(len, filter(str.isdecimal, values)), default=0)
        for level, entry in values.items():
            if not level.isascii():
                spellings.setdefault(unicodedata.normalize("NFD", level), entry)
            elif column.is_numeric and level.isdecimal():
                spellings.setdefault(level.zfill(longest), entry)
        spellings |= dict.fromkeys(sorted(["", *markers]), missing)
        if not (column.is_numeric and any(character.isdecimal() for level in values for character in level)):
            return lookup(text, spellings, unknown)
        found = lookup(text, spellings, -2)
        is_respelled = found.equals(-2) & Node("is_respelled_number", text)
        self.refusals[f"{column.name!r} has a number that is spelled unlike its levels"] = is_respelled
        return choose(found.equals(-2), unknown, found)


def _own_levels(values: Mapping[str, float]) -> dict[str, float]:
    return {level: entry for level, entry in values.items() if level not in (MISSING_LEVEL, POOLED_LEVEL)}


def _by_number(values: Mapping[str, float], is_exact: bool = True) -> dict[float, float] | None:
    """None if some level is a word, or has more digits than a double."""
    table: dict[float, float] = {}
    for level, entry in _own_levels(values).items():
        spelling = {"true": "1", "false": "0"}.get(level.lower(), level)
        try:
            number = float(spelling)
        except ValueError:
            return None
        is_held = abs(number) < 2**53 and (len(spelling) < 16 or Decimal(repr(number)) == Decimal(spelling))
        if table.setdefault(number, entry) != entry or (is_exact and not is_held):
            return None
    # A column of single precision holds 0.1 as a slightly different double.
    singles = {float(np.float32(number)): entry for number, entry in table.items() if is_exact and number % 1}
    return singles | table


def _by_time(values: Mapping[str, float]) -> dict[float, float] | None:
    """In days. None if some level is not a time with the year first."""
    levels = _own_levels(values)
    with suppress(BadCell):
        days = to_days(pa.array(list(levels), pa.string()), ()).to_pylist()
        return None if None in days else dict(zip(days, levels.values(), strict=True))
    return None
