"""Chooses a table's terms: those of its formula, or else one for each feature."""

from collections.abc import Callable, Mapping
from typing import Any

from linfold.core.design.design_info import number_terms
from linfold.core.design.encoder import Encoder, LevelColumn, NumberColumn, TargetColumn
from linfold.core.design.expression import (
    DATE_PARTS,
    Call,
    IsLevel,
    columns_in,
    is_condition,
    name_of,
    spelled,
    subexpressions,
)
from linfold.core.design.formula import Formula
from linfold.core.design.terms import AnyTerm, Hashed, Interaction, Levels, Polynomial
from linfold.datasets.schema.roles import Roles
from linfold.errors import InputError
from linfold.wording import listed


def choose_terms(
    encoder: Encoder, roles: Roles, as_levels: Callable[[str], LevelColumn], orders: Mapping[str, tuple[str, ...]]
) -> tuple[Encoder, tuple[AnyTerm, ...]]:
    """The terms, and the encoder with the columns that they take. `as_levels` reads a numeric column as levels."""
    if (formula := roles.parsed_formula) is not None:
        encoder, terms = _expanded(formula, encoder, roles, as_levels)
    else:
        names = tuple(column.name for column in encoder.numbers)
        terms = [*number_terms(names), *[Polynomial(of=names, degree=roles.degree)] * (roles.degree > 1)]
        terms += [Levels(of=column.name) for column in encoder.categorical]
    columns = {column.name: column for column in encoder.categorical}
    for name in roles.base.keys() - columns.keys():
        known = f"Those with levels are {listed(list(columns))}" if columns else "Name it in --categorical"
        raise InputError(f"--base names {name!r}, which is no term with levels. {known}.")

    for name in roles.hash.keys() - columns.keys():
        raise InputError(f"--hash names {name!r}, which is no term with levels. Write it in the formula as it stands.")

    def described(term: Any) -> Any:
        if isinstance(term, Interaction):
            return term.changed(factors=list(map(described, term.factors)))
        if not isinstance(term, Levels):
            return term
        if term.of in roles.hash:
            return Hashed(**term.model_dump(exclude={"kind"}), buckets=roles.hash[term.of])
        base, order = roles.base.get(term.of), term.order or orders.get(term.of, ())
        return term.changed(
            is_numeric=columns[term.of].is_numeric, order=order, base=None if base is None else str(base)
        )

    return encoder, tuple(map(described, terms))


def _expanded(
    formula: Formula, encoder: Encoder, roles: Roles, as_levels: Callable[[str], LevelColumn]
) -> tuple[Encoder, list[AnyTerm]]:
    numbers, levels = {c.name: c for c in encoder.numbers}, {c.name: c for c in encoder.categorical}
    others = [name for name in encoder.features if name not in roles.no_features]
    expansion = formula.expand([name for name in others if name in (roles.features or others)], levels.__contains__)
    offset = {} if formula.offset is None else {name_of(formula.offset): formula.offset}
    wanted = expansion.numbers | expansion.levels | formula.responses | offset
    expressions = {name: expression for name, expression in wanted.items() if not isinstance(expression, str)}
    if clash := expressions.keys() & encoder.raw([*encoder.features, *roles.reserved]):
        raise InputError(f"The formula has both a column and an expression called {min(clash)!r}. Rename the column.")
    texts = {name for name, column in levels.items() if not (column.is_numeric or column.is_time)}
    texts |= {target.name for target in encoder.targets if target.kind == "text"}

    def as_number(name: str) -> NumberColumn:
        if name in texts:
            raise InputError(f"The formula computes with {name!r}, which holds text. Rank its levels with --ordinal.")
        return numbers.get(name) or NumberColumn(name=name, is_time=name in levels and levels[name].is_time)

    def as_text(name: str) -> LevelColumn:
        return LevelColumn(name=name, is_numeric=True) if name in expressions else levels.get(name) or as_levels(name)

    parts = [part for expression in expressions.values() for part in subexpressions(expression)]
    operands = {part: as_number(part) for part in parts if isinstance(part, str)}
    for call in (part for part in parts if isinstance(part, Call) and part.function in DATE_PARTS):
        if not any(operands[name].is_time for name in columns_in(call) if name in operands):
            raise InputError(f"In the formula, {spelled(call)} needs a column of dates or times, such as 2026-01-31.")
    stored = {target.name: target for target in encoder.targets}
    targets = [
        stored.get(name) or TargetColumn(name=name, kind="boolean" if is_condition(response) else "integer")
        for name, response in formula.responses.items()
    ]
    expanded = encoder.changed(
        numbers=[NumberColumn(name=name) if name in expressions else as_number(name) for name in expansion.numbers],
        categorical=list(map(as_text, expansion.levels)),
        expressions=expressions,
        operands=list(operands.values()),
        text_operands=list(map(as_text, dict.fromkeys(part.column for part in parts if isinstance(part, IsLevel)))),
        targets=targets or encoder.targets,
        offset=next(iter(offset), encoder.offset),
        has_intercept=formula.has_intercept,
    )
    return expanded, expansion.terms
