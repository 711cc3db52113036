"""Parses a SQL condition, checks that it only compares a row's own values, and fixes its relative dates."""

import re
from collections.abc import Iterator
from datetime import UTC, date, datetime

import sqlglot
from sqlglot import exp

from linfold.datasets.io.where.evaluation import Operand, OperandKind, evaluate
from linfold.errors import InputError

DIALECT = "duckdb"
LONGEST = 100_000
RANGES = (exp.LT, exp.LTE, exp.GT, exp.GTE)

_DATE = re.compile(r"\d{4}-\d\d-\d\d")
_OF_TEXT = "lower upper trim ltrim rtrim length substring left right replace concat split_part strpos contains"
_OF_TEXT += " starts_with ends_with regexp_matches regexp_full_match regexp_extract md5 strptime"
_OF_TIMES = "year quarter month week weekofyear day dayofmonth dayofweek dayofyear isodow hour minute second"
_OF_TIMES += " extract date_part date_trunc date_diff last_day strftime"
_OF_NUMBERS = "abs sign round floor ceil sqrt power exp ln log isnan isfinite make_date"
_FUNCTIONS: dict[str, OperandKind | None] = {
    **dict.fromkeys(_OF_TEXT.split(), "text"),
    **dict.fromkeys(_OF_TIMES.split(), "time"),
    **dict.fromkeys(_OF_NUMBERS.split(), "number"),
    **dict.fromkeys(("coalesce", "nullif", "least", "greatest")),
}
"""Each with what it takes. None reads a file, a setting or the clock, and none is random."""
_OPERATORS = (exp.Binary, exp.Unary, exp.Between, exp.In, exp.Case, exp.If, exp.Cast, exp.Tuple)
_LEAVES = (exp.Column, exp.Identifier, exp.Literal, exp.Boolean, exp.Null, exp.Interval, exp.Var, exp.DataType)
_COMPARISONS = (*RANGES, exp.EQ, exp.NEQ, exp.NullSafeEQ, exp.NullSafeNEQ, exp.Between, exp.In)


def at_present(sql: str) -> str:
    """With today's date and the time, in UTC, in place of `current_date` and `now()`."""
    return printed(_checked(sql))


def parse(sql: str) -> exp.Expr:
    """With each date worked out, as in `dt >= DATE '2026-01-01'`."""
    return _checked(sql).transform(_worked_out)


def outline(sql: str) -> str:
    """What stays the same while a window slides: the condition without its dates and the ends of its ranges."""

    def blanked(node: exp.Expr) -> exp.Expr:
        is_end = isinstance(node.parent, (*RANGES, exp.Between))
        is_moving = isinstance(node, exp.Literal) and (is_end or _DATE.match(node.name))
        return exp.Placeholder() if is_moving else node

    return printed(_checked(sql).transform(blanked))


def printed(node: exp.Expr) -> str:
    return node.sql(DIALECT, comments=False)


def conjuncts(node: exp.Expr) -> Iterator[exp.Expr]:
    node = node.unnest()
    if isinstance(node, exp.And):
        yield from (part for side in node.flatten() for part in conjuncts(side))
    else:
        yield node


def is_moment(node: exp.Expr) -> bool:
    return isinstance(node, exp.Cast) and node.to.is_type(*exp.DataType.TEMPORAL_TYPES)


def operand_of(column: exp.Column) -> Operand:
    """What surrounds a column says how to read it, where it is stored as text."""
    node: exp.Expr = column
    while isinstance(node.parent, exp.Paren):
        node = node.parent
    parent = node.parent
    kind: OperandKind | None = None
    if parent is None or isinstance(parent, exp.Connector | exp.Not):
        kind = "boolean"
    elif isinstance(parent, _COMPARISONS):
        others = [other.unnest() for other in parent.iter_expressions() if other is not node]
        if any(map(is_moment, others)):
            kind = "time"
        elif any(other.is_number for other in others):
            kind = "number"
        elif any(isinstance(other, exp.Boolean) for other in others):
            kind = "boolean"
        elif not isinstance(parent, (*RANGES, exp.Between)):
            kind = "text" if any(other.is_string and not _DATE.match(other.name) for other in others) else None
    elif isinstance(parent, exp.Cast):
        kind = "time" if is_moment(parent) else "text" if parent.to.is_type(*exp.DataType.TEXT_TYPES) else None
    elif isinstance(parent, exp.Like | exp.ILike | exp.DPipe) or (
        isinstance(parent, exp.Is) and isinstance(parent.expression, exp.Null)
    ):
        kind = "text"
    elif isinstance(parent, exp.Func):
        kind = _FUNCTIONS.get(_function_name(parent))
    return Operand(column.name, kind)


def _checked(sql: str) -> exp.Expr:
    example = "Give a SQL condition, such as \"dt >= current_date - 90 AND country = 'FR'\"."
    if not isinstance(sql, str) or not sql.strip() or len(sql) > LONGEST:
        raise InputError(f"--where takes text of up to {LONGEST:,} characters. {example}")
    try:
        tree = sqlglot.parse_one(sql, dialect=DIALECT).transform(_with_clock, _now())
    except (sqlglot.errors.SqlglotError, RecursionError) as error:
        near = "".join(f" near {fault['highlight']!r}" for fault in getattr(error, "errors", ())[:1])
        raise InputError(f"--where cannot be read{near}. {example}") from None
    for node in tree.walk():
        if isinstance(node, exp.Column) and node.table:
            name = ".".join(part.name for part in node.parts)
            raise InputError(f'--where names a column with a dot in it. Put it in double quotes: "{name}".')
        if not _is_allowed(node):
            raise InputError(
                f"--where cannot use {printed(node)[:60]!r}. It takes one condition on a row's own values, with "
                f"SQL's operators and the functions {', '.join(sorted(_FUNCTIONS))}."
            )
    return tree


def _is_allowed(node: exp.Expr) -> bool:
    if isinstance(node, exp.Dot) or (isinstance(node, exp.In) and not node.expressions):
        return False
    if isinstance(node, (*_OPERATORS, *_LEAVES, exp.DataTypeParam)):
        return True
    return isinstance(node, exp.Func) and _function_name(node) in _FUNCTIONS


def _function_name(node: exp.Func) -> str:
    return printed(node).partition("(")[0].lower()


def _now() -> datetime:
    return datetime.now(UTC).replace(tzinfo=None, microsecond=0)


def _with_clock(node: exp.Expr, now: datetime) -> exp.Expr:
    if isinstance(node, exp.CurrentDate) and not node.this:
        return _literal(now.date())
    is_now = isinstance(node, exp.Anonymous) and printed(node).lower() == "now()"
    return _literal(now) if is_now or isinstance(node, exp.CurrentTimestamp | exp.Localtimestamp) else node


def _worked_out(node: exp.Expr) -> exp.Expr:
    is_value = isinstance(node, exp.Func | exp.Add | exp.Sub | exp.Paren) and not isinstance(node, exp.If)
    if not is_value or node.find(exp.Column):
        return node
    value = evaluate([printed(node)], {}, 1)[0][0].as_py()
    if isinstance(value, datetime) and value.tzinfo:
        value = value.astimezone(UTC).replace(tzinfo=None)
    return _literal(value) if isinstance(value, date) else exp.convert(value) if type(value) is int else node


def _literal(moment: date) -> exp.Expr:
    return exp.cast(exp.Literal.string(str(moment)), "timestamp" if isinstance(moment, datetime) else "date")
