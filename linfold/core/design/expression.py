"""A small closed tree over numeric columns. It is stored as data, and nothing in it is ever executed as code."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from linfold.core.design.frame import Frame
from linfold.core.design.value import Value
from linfold.core.types import Floats


class Call(Value):
    function: str
    """A key of `FUNCTIONS`."""
    arguments: tuple[Expression, ...]


Expression = str | float | Call
"""A column's name, a constant or a function of other expressions."""


class Function(NamedTuple):
    compute: Callable[..., Any]
    precedence: int | None = None
    """Of an operator, which is written between its arguments. A higher one binds more tightly."""


FUNCTIONS = {
    "<": Function(np.less, 1),
    "<=": Function(np.less_equal, 1),
    ">": Function(np.greater, 1),
    ">=": Function(np.greater_equal, 1),
    "==": Function(np.equal, 1),
    "!=": Function(np.not_equal, 1),
    "+": Function(np.add, 2),
    "-": Function(np.subtract, 2),
    "*": Function(np.multiply, 3),
    "/": Function(np.divide, 3),
    "^": Function(np.power, 4),
}


def evaluate(expression: Expression, frame: Frame) -> Floats:
    """(n,) values, where true is 1. Those that are not finite are left for the caller to report."""
    if isinstance(expression, str):
        return frame.number(expression)
    if not isinstance(expression, Call):
        return np.broadcast_to(expression, len(frame))
    with np.errstate(all="ignore"):
        values = FUNCTIONS[expression.function].compute(*(evaluate(part, frame) for part in expression.arguments))
    return np.asarray(values, np.float64)


def columns_in(expression: Expression) -> tuple[str, ...]:
    if isinstance(expression, Call):
        return tuple(dict.fromkeys(name for part in expression.arguments for name in columns_in(part)))
    return (expression,) if isinstance(expression, str) else ()


def spelled(expression: Expression, within: int | None = None) -> str:
    """As a formula would write it, inside an operator of precedence `within`. A lone column keeps its name."""
    if isinstance(expression, str):
        return expression if within is None or re.fullmatch(r"[^\W\d][\w.]*", expression) else f"`{expression}`"
    if not isinstance(expression, Call):
        return repr(expression).removesuffix(".0")
    precedence, parts = FUNCTIONS[expression.function].precedence, expression.arguments
    if precedence is None:
        return f"{expression.function}({', '.join(spelled(part, 0) for part in parts)})"
    left, right = (precedence + 1, precedence) if expression.function == "^" else (precedence, precedence + 1)
    text = f"{spelled(parts[0], left)} {expression.function} {spelled(parts[1], right)}"
    return f"({text})" if (within or 0) > precedence else text
