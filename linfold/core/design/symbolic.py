"""A computation on one row, as a graph of a few operations that SQL, ONNX and Python can all carry out.

A node is a number, a condition or a column's text. A missing number makes arithmetic missing and comparisons false.
SQL leaves the negation of such a comparison unknown, so a graph that negates one tests `is_missing` beside it.
"""

import math
import operator
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import count
from typing import Any, NamedTuple, Protocol

import numpy as np

from linfold.core.types import Floats

RESPELLED_NUMBER = r"0[0-9]+|[0-9.+\-eE]*[.+\-eE][0-9.+\-eE]*"
"""Text such as 007 or 7.0, which may be another spelling of a level."""
ARITHMETIC: dict[str, Callable[..., float]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "power": math.pow,
    "log": math.log,
    "exp": math.exp,
    "sqrt": math.sqrt,
    "abs": abs,
    "floor": lambda value: value // 1,
    "min": min,
    "max": max,
}
CONDITIONS: dict[str, Callable[..., bool]] = {
    "less": operator.lt,
    "less_equal": operator.le,
    "equal": operator.eq,
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.not_,
    "is_missing": math.isnan,
    "is_respelled_number": lambda text: bool(re.fullmatch(RESPELLED_NUMBER, text)),
}
INPUTS = ("number", "seconds", "text")
"""Ways to read the raw column that `data` names. Seconds are since 1970. Text is trimmed, and empty if missing.

A cell that is no number or time reads as infinity.
"""

_serials = count()

type Operand = Node | float


class Node:
    """`operation` is one of those above, "constant", or the name of a function below that gives a node `data`."""

    __slots__ = ("arguments", "data", "operation", "serial")
    __array_ufunc__ = None  # so that a NumPy number on the left defers to these operators

    def __init__(self, operation: str, *arguments: Operand, data: Any = None) -> None:
        self.operation, self.data = operation, data
        self.arguments: tuple[Node, ...] = tuple(map(as_node, arguments))
        self.serial = next(_serials)

    def __add__(self, other: Operand) -> Node:
        return self if _is(other, 0) else as_node(other) if _is(self, 0) else apply("add", self, other)

    def __mul__(self, other: Operand) -> Node:
        if _is(self, 0) or _is(other, 0):
            return as_node(0)
        return self if _is(other, 1) else as_node(other) if _is(self, 1) else apply("multiply", self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __sub__(self, other: Operand) -> Node:
        return self if _is(other, 0) else apply("subtract", self, other)

    def __rsub__(self, other: float) -> Node:
        return apply("subtract", other, self)

    def __neg__(self) -> Node:
        return self * -1

    def __truediv__(self, other: Operand) -> Node:
        return self if _is(other, 1) else apply("divide", self, other)

    def __rtruediv__(self, other: float) -> Node:
        return apply("divide", other, self)

    def __floordiv__(self, other: float) -> Node:
        return apply("floor", self / other)

    def __mod__(self, other: float) -> Node:
        return self - self // other * other

    def __pow__(self, other: Operand) -> Node:
        return self if _is(other, 1) else apply("power", self, other)

    def __abs__(self) -> Node:
        return apply("abs", self)

    def __lt__(self, other: Operand) -> Node:
        return Node("less", self, other)

    def __le__(self, other: Operand) -> Node:
        return Node("less_equal", self, other)

    def __gt__(self, other: Operand) -> Node:
        return Node("less", other, self)

    def __ge__(self, other: Operand) -> Node:
        return Node("less_equal", other, self)

    def __and__(self, other: Node) -> Node:
        return Node("and", self, other)

    def __or__(self, other: Node) -> Node:
        return Node("or", self, other)

    def __invert__(self) -> Node:
        return Node("not", self)

    def equals(self, other: Operand) -> Node:
        return Node("equal", self, other)

    def is_missing(self) -> Node:
        return Node("is_missing", self)


def as_node(value: Operand) -> Node:
    return value if isinstance(value, Node) else Node("constant", data=float(value))


def _is(value: Operand, number: float) -> bool:
    return (value.operation == "constant" and value.data == number) if isinstance(value, Node) else value == number


def apply(operation: str, *arguments: Operand) -> Node:
    """One of `ARITHMETIC`, which is carried out now if it can be."""
    node = Node(operation, *arguments)
    if all(argument.operation == "constant" for argument in node.arguments):
        return as_node(ARITHMETIC[operation](*(argument.data for argument in node.arguments)))
    return node


def choose(*cases: Operand) -> Node:
    """Conditions alternate with values, and the last value holds if no condition does. All of them may be computed."""
    return Node("choose", *cases) if len(cases) > 1 else as_node(cases[0])


def lookup(key: Node, table: Mapping[Any, float], default: float) -> Node:
    """By text or by number."""
    return Node("lookup", key, data=(table, default)) if table else as_node(default)


def take(index: Node, table: Floats) -> Node:
    if index.operation == "constant":
        return as_node(table[int(index.data)])
    return as_node(table[0]) if (table == table[0]).all() else Node("take", index, data=table)


def band(value: Node, cuts: Sequence[float]) -> Node:
    """How many of the rising `cuts` the value reaches. For a missing value it is any such count."""
    return Node("band", value, data=tuple(cuts)) if len(cuts) else as_node(0)


def label(index: Node, labels: Sequence[Any]) -> Node:
    """Text, integers, booleans or numbers, for an output."""
    return Node("label", index, data=tuple(labels))


def combined(combine: Callable[[Node, Node], Node], nodes: Sequence[Node]) -> Node:
    """In a balanced tree, since databases limit the depth of an expression."""
    half = len(nodes) // 2
    return combine(combined(combine, nodes[:half]), combined(combine, nodes[half:])) if half else nodes[0]


def total(nodes: Iterable[Operand]) -> Node:
    return combined(operator.add, list(map(as_node, nodes)) or [as_node(0)])


def any_of(conditions: Iterable[Node]) -> Node:
    return combined(operator.or_, list(conditions) or [as_node(0) > 0])


def least(*nodes: Operand) -> Node:
    return combined(lambda a, b: apply("min", a, b), list(map(as_node, nodes)))


def greatest(*nodes: Operand) -> Node:
    return combined(lambda a, b: apply("max", a, b), list(map(as_node, nodes)))


def in_order(results: Iterable[Node]) -> list[Node]:
    """These nodes and all that they are computed from, each after its arguments."""
    found, waiting = set[Node](), list(results)
    while waiting:
        if (node := waiting.pop()) not in found:
            found.add(node)
            waiting += node.arguments
    return sorted(found, key=operator.attrgetter("serial"))


class SymbolicRow(Protocol):
    """What `Frame` is to a batch of rows."""

    def number(self, name: str) -> Node:
        """With a missing value filled."""

    def is_missing(self, name: str) -> Node: ...

    def slot(self, name: str, slots: Mapping[str, int], unseen: int) -> Node:
        """That of the column's level. `slots` may name the missing level."""

    def computed_slot(self, name: str, slot_of: Callable[[str], int]) -> Node:
        """The same from a function of the level. Only Python can call one, so SQL and ONNX refuse it."""


class SymbolicEntries(NamedTuple):
    """A term's slots in one row: slot `first + step` holds `values[step]`, and the rest are zero."""

    first: Node
    values: Mapping[int, Node]

    @staticmethod
    def dense(*values: Node) -> SymbolicEntries:
        return SymbolicEntries(as_node(0), dict(enumerate(values)))

    def times(self, coef: Floats) -> Node:
        """The term's effect, given a coefficient for each slot."""
        reach = len(coef) - max(self.values)
        return total(value * take(self.first, np.array(coef[step:][:reach])) for step, value in self.values.items())
