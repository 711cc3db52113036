"""A small closed tree over raw columns. It is stored as data, and nothing in it is ever executed as code."""

import re
from collections.abc import Callable, Iterator
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from linfold.core.design.frame import Frame
from linfold.core.design.value import Value
from linfold.core.types import Floats


class Call(Value):
    function: str
    """A key of `FUNCTIONS`."""
    arguments: tuple[Expression, ...]


class IsLevel(Value):
    """1 where a column of text has this value, and otherwise 0."""

    column: str
    level: str


Expression = str | float | Call | IsLevel
"""A numeric column's name, a constant, or a function of columns. It is missing wherever any of its columns is."""


class Function(NamedTuple):
    compute: Callable[..., Any]
    arity: int | None = 1
    """None for two or more arguments."""
    precedence: int | None = None
    """Of an operator, which is written between its arguments. A higher one binds more tightly."""


def _months(days: Floats) -> Any:
    return np.floor(np.nan_to_num(days)).astype("datetime64[D]").astype("datetime64[M]")


DATE_PARTS = {
    "year": Function(lambda days: _months(days).astype(int) // 12 + 1970),
    "month": Function(lambda days: _months(days).astype(int) % 12 + 1),
    "day": Function(lambda days: np.floor(days) - _months(days).astype("datetime64[D]").astype(int) + 1),
    "weekday": Function(lambda days: (np.floor(days) + 3) % 7),
    # Days since 1970 hold a time to about a microsecond, which must not tip a full hour into the one before.
    "hour": Function(lambda days: np.floor(days % 1 * 24 + 1e-8) % 24),
}
"""Of times, which are days since 1970 in UTC. Monday is weekday 0."""
CONDITIONS = {
    "|": Function(np.logical_or, 2, 1),
    "&": Function(np.logical_and, 2, 2),
    "<": Function(np.less, 2, 3),
    "<=": Function(np.less_equal, 2, 3),
    ">": Function(np.greater, 2, 3),
    ">=": Function(np.greater_equal, 2, 3),
    "==": Function(np.equal, 2, 3),
    "!=": Function(np.not_equal, 2, 3),
}
FUNCTIONS = {
    **CONDITIONS,
    "+": Function(np.add, 2, 4),
    "-": Function(np.subtract, 2, 4),
    "*": Function(np.multiply, 2, 5),
    "/": Function(np.divide, 2, 5),
    "^": Function(np.power, 2, 6),
    "log": Function(np.log),
    "log10": Function(np.log10),
    "log1p": Function(np.log1p),
    "sqrt": Function(np.sqrt),
    "exp": Function(np.exp),
    "abs": Function(np.abs),
    "min": Function(lambda *values: reduce(np.minimum, values), None),
    "max": Function(lambda *values: reduce(np.maximum, values), None),
    **DATE_PARTS,
    "cut": Function(lambda values, *cuts: sum(values >= cut for cut in cuts), None),
}
"""`cut` gives the number of a value's band, from 0."""


class UndefinedError(ArithmeticError):
    """A function has no finite value in some row, as the logarithm has none of a negative number."""

    def __init__(self, row: int, call: Call, arguments: list[float]) -> None:
        self.row, self.call, self.arguments = row, call, arguments


def evaluate(expression: Expression, frame: Frame) -> Floats:
    """(n,) values, where true is 1 and a missing value is NaN."""
    if isinstance(expression, str):
        return frame.number(expression)
    if isinstance(expression, IsLevel):
        cells = frame.levels[expression.column]
        return np.array([1, 0, np.nan])[cells.recoded(cells.places(pa.array([expression.level]), 1, missing=2))]
    if not isinstance(expression, Call):
        return np.broadcast_to(expression, len(frame))
    arguments = [evaluate(part, frame) for part in expression.arguments]
    with np.errstate(all="ignore"):
        values = np.asarray(FUNCTIONS[expression.function].compute(*arguments), np.float64)
    is_missing = reduce(np.logical_or, map(np.isnan, arguments))
    if (is_undefined := ~(np.isfinite(values) | is_missing)).any():
        raise UndefinedError(row := int(is_undefined.argmax()), expression, [part[row] for part in arguments])
    values[is_missing] = np.nan
    return values


def subexpressions(expression: Expression) -> Iterator[Expression]:
    """Itself first."""
    yield expression
    for part in expression.arguments if isinstance(expression, Call) else ():
        yield from subexpressions(part)


def columns_in(expression: Expression) -> tuple[str, ...]:
    leaves = (part.column if isinstance(part, IsLevel) else part for part in subexpressions(expression))
    return tuple(dict.fromkeys(leaf for leaf in leaves if isinstance(leaf, str)))


def is_condition(expression: Expression) -> bool:
    return isinstance(expression, IsLevel) or (isinstance(expression, Call) and expression.function in CONDITIONS)


def name_of(expression: Expression) -> str:
    """As a term of a formula: `x`, `log(x)` or `I(a / b)`."""
    if isinstance(expression, str):
        return expression
    is_function = isinstance(expression, Call) and FUNCTIONS[expression.function].precedence is None
    return spelled(expression) if is_function else f"I({spelled(expression)})"


def spelled(expression: Expression, within: int = 0) -> str:
    """As a formula would write it, inside an operator of precedence `within`."""
    if isinstance(expression, str):
        return expression if re.fullmatch(r"[^\W\d][\w.]*", expression) else f"`{expression}`"
    if isinstance(expression, IsLevel):
        text, precedence = f"{spelled(expression.column)} == {expression.level!r}", 3
    elif not isinstance(expression, Call):
        text, precedence = repr(expression).removesuffix(".0"), 5 if expression < 0 else 9
    elif (operator := FUNCTIONS[expression.function].precedence) is None:
        first, *rest = map(spelled, expression.arguments)
        parts = [first, f"[{', '.join(rest)}]"] if expression.function == "cut" else [first, *rest]
        return f"{expression.function}({', '.join(parts)})"
    else:
        (left, right), is_power, precedence = expression.arguments, expression.function == "^", operator
        sign = "^" if is_power else f" {expression.function} "
        text = spelled(left, operator + is_power) + sign + spelled(right, operator + (not is_power))
    return f"({text})" if within > precedence else text


def band_names(cut: Call) -> list[str]:
    """Bands are closed on the left, and open at both ends."""
    edges = list(map(spelled, cut.arguments[1:]))
    return [f"<{edges[0]}", *map("[{}, {})".format, edges, edges[1:]), f">={edges[-1]}"]
