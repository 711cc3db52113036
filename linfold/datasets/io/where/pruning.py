"""What the least and greatest values of some rows prove about a condition, as SQL over those bounds."""

from functools import partial

from sqlglot import exp

from linfold.datasets.io.where.condition import RANGES, is_moment, operand_of, printed

MOST_LISTED = 200
"""A longer IN list is judged only where its column is constant."""

type Verdict = tuple[str, str]
"""Whether some row may meet the condition, and whether every row must. Neither is ever NULL."""


def on_rows(node: exp.Expr, suffix: str = "") -> str:
    """With each column under its operand's alias."""

    def renamed(part: exp.Expr) -> exp.Expr:
        return exp.column(operand_of(part).alias + suffix) if isinstance(part, exp.Column) else part

    renamed_node = node.transform(renamed)
    # DuckDB's // keeps the fraction of a float, and the whole numbers of a text file are floats.
    for division in reversed([*renamed_node.find_all(exp.IntDiv)]):
        dividend, divisor = exp.paren(division.this), exp.paren(division.expression)
        division.set("this", exp.paren(dividend - dividend % divisor))
    return printed(renamed_node)


def on_bounds(node: exp.Expr, negated: bool = False) -> Verdict:
    """Over the columns ALIAS_low, ALIAS_high, ALIAS_complete and ALIAS_constant of each operand."""
    node = node.unnest()
    if isinstance(node, exp.Not):
        return on_bounds(node.this, not negated)
    if isinstance(node, exp.And | exp.Or):
        return _joined([on_bounds(side, negated) for side in node.flatten()], isinstance(node, exp.And) != negated)
    aliases = sorted({operand_of(column).alias for column in node.find_all(exp.Column)})
    is_constant = " AND ".join(["true", *(f"{alias}_constant" for alias in aliases)])
    exact = f"coalesce({'NOT ' * negated}({on_rows(node, '_low')}), false)"
    may, must = _by_range(node, negated, aliases[0]) if len(aliases) == 1 else ("true", "false")
    otherwise = f"CASE WHEN {is_constant} THEN {exact} ELSE"
    return f"{otherwise} {may} END", f"{otherwise} {must} END"


def _by_range(node: exp.Expr, negated: bool, alias: str) -> Verdict:
    """A comparison of a rising function of one column with a constant turns at most once between the bounds."""
    within = partial(_between, negated=negated, alias=alias)
    if isinstance(node, exp.Is) and isinstance(node.this, exp.Column) and isinstance(node.expression, exp.Null):
        wants_nulls = negated == bool(node.args.get("negate"))
        return (f"NOT {alias}_complete", "false") if wants_nulls else ("true", f"{alias}_complete")
    if isinstance(node, (*RANGES, exp.EQ, exp.NEQ)):
        column, value = (node.left, node.right) if node.left.find(exp.Column) else (node.right, node.left)
        if _is_rising(column) and not value.find(exp.Column):
            if isinstance(node, RANGES):
                return _compared(node, negated, alias)
            return _between(column, value, value, negated != isinstance(node, exp.NEQ), alias)
    if isinstance(node, exp.Between | exp.In) and _is_rising(node.this) and len([*node.find_all(exp.Column)]) == 1:
        if isinstance(node, exp.Between) and not node.args.get("symmetric"):
            return within(node.this, node.args["low"], node.args["high"])
        if isinstance(node, exp.In) and len(node.expressions) <= MOST_LISTED:
            return _joined([within(node.this, value, value) for value in node.expressions], negated)
    return "true", "false"


def _is_rising(node: exp.Expr) -> bool:
    is_day = is_moment(node) and node.args["to"].is_type("date")
    return isinstance(node.this if is_day or isinstance(node, exp.Year) else node, exp.Column)


def _between(column: exp.Expr, low: exp.Expr, high: exp.Expr, negated: bool, alias: str) -> Verdict:
    sides = exp.GTE(this=column.copy(), expression=low.copy()), exp.LTE(this=column.copy(), expression=high.copy())
    return _joined([_compared(side, negated, alias) for side in sides], not negated)


def _compared(node: exp.Expr, negated: bool, alias: str) -> Verdict:
    def at(end: str, unknown: str) -> str:
        bound = exp.column(f"{alias}_{end}")
        placed = node.transform(lambda part: bound.copy() if isinstance(part, exp.Column) else part)
        return f"coalesce({'NOT ' * negated}({printed(placed)}), {unknown})"

    may = f"({at('low', 'true')} OR {at('high', 'true')})"
    return may, f"({at('low', 'false')} AND {at('high', 'false')} AND {alias}_complete)"


def _joined(verdicts: list[Verdict], needs_all: bool) -> Verdict:
    may, must = (f"({(' AND ' if needs_all else ' OR ').join(side)})" for side in zip(*verdicts, strict=True))
    return may, must
