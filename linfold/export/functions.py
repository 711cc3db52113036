"""The functions of formulas and links, from the few operations that every format has. All are good to rounding."""

import operator
import sys
from collections.abc import Callable
from functools import cache
from math import factorial, log, nan, sqrt
from typing import NamedTuple

from numpy.polynomial import Chebyshev, Polynomial
from scipy.special import erfcx

from linfold.core.design.symbolic import Node, Operand, apply, as_node, choose, greatest, least, total

LARGEST = sys.float_info.max


def exp(x: Node) -> Node:
    """PostgreSQL takes an underflow for an error."""
    return choose(x < -700, 0, apply("exp", x))


def log1p(x: Node) -> Node:
    """Kahan's correction for the rounding of 1 + x."""
    rounded = x + 1
    return choose(rounded.equals(1), x, apply("log", rounded) * (x / choose(rounded.equals(1), 1, rounded - 1)))


def one_minus_exp(x: Node) -> Node:
    """1 − exp(−x), for x ≥ 0."""
    series = _polynomial([(-1) ** n / factorial(n + 1) for n in range(8)], greatest(least(x, 1), 1e-30))
    return choose(x < 0.02, x * series, 1 - exp(-x))


def logistic(x: Node) -> tuple[Node, Node]:
    """1 − μ and μ."""
    odds = exp(-abs(x))
    return choose(x > 0, odds, 1) / (odds + 1), choose(x > 0, 1, odds) / (odds + 1)


def normal(x: Node) -> tuple[Node, Node]:
    """1 − Φ and Φ, by Shepherd and Laframboise's expansion, since few databases have an error function."""
    z = least(abs(x) / sqrt(2), 30)
    tail = exp(-(z * z)) * (_polynomial(_erfc_series(), (z - 3.75) / (z + 3.75)) / (4 * z + 2))
    return choose(x > 0, tail, 1 - tail), choose(x > 0, 1 - tail, tail)


@cache
def _erfc_series() -> list[float]:
    series = Chebyshev.interpolate(lambda t: (1 + 2 * (z := 3.75 * (1 + t) / (1 - t))) * erfcx(z), 22)
    return list(map(float, series.convert(kind=Polynomial).coef))


def _polynomial(coefficients: list[float], x: Node) -> Node:
    """Lowest power first."""
    value = as_node(0)
    for coefficient in reversed(coefficients):
        value = value * x + coefficient
    return value


def _log10(x: Node) -> Node:
    """Whole at the powers of ten, where a band or a comparison may begin."""
    quotient = apply("log", x) / log(10)
    nearest = least((quotient + 0.5) // 1, 308)
    return choose(apply("power", 10, nearest).equals(x), nearest, quotient)


def date_of(days: Node) -> tuple[Node, Node, Node]:
    """The year, month and day, by Hinnant's algorithm. Its years begin in March, and its eras last 400 of them."""
    since_zero = days // 1 + 719468
    of_era = since_zero % 146097
    year = (of_era - of_era // 1460 + of_era // 36524 - of_era // 146096) // 365
    of_year = of_era - (365 * year + year // 4 - year // 100)
    month = (5 * of_year + 2) // 153
    whole_year = year + since_zero // 146097 * 400 + choose(month < 10, 0, 1)
    return whole_year, month + choose(month < 10, 3, -9), of_year - (153 * month + 2) // 5 + 1


def days_of(year: Node, month: Node, day: Node) -> Node:
    """Since 1970."""
    year, month = year - choose(month < 3, 1, 0), (month + 9) % 12
    return total([365 * year, year // 4, -(year // 100), year // 400, (153 * month + 2) // 5, day - 719469])


class Function(NamedTuple):
    compute: Callable[..., Node]
    domain: Callable[..., Node] | None = None
    """Where it has a finite value, if not everywhere."""

    def guarded(self, *arguments: Node) -> tuple[Node, Node | None]:
        """Its value, which is missing outside its domain, where some databases would fail; and that domain."""
        if self.domain is None or all(argument.operation == "constant" for argument in arguments):
            return self.compute(*arguments), None
        domain = self.domain(*arguments)
        return self.compute(*(a if a.operation == "constant" else choose(domain, a, nan) for a in arguments)), domain


def _indicator(test: Callable[[Node, Node], Node], true: Operand = 1, false: Operand = 0) -> Function:
    return Function(lambda a, b: choose(test(a, b), true, false))


def _has_power(base: Node, power: Node) -> Node:
    return (base > 0) | ((base < 0) & (power // 1).equals(power)) | (base.equals(0) & (power >= 0))


FUNCTIONS = {
    "|": _indicator(lambda a, b: a.equals(0) & b.equals(0), 0, 1),
    "&": _indicator(lambda a, b: a.equals(0) | b.equals(0), 0, 1),
    "<": _indicator(operator.lt),
    "<=": _indicator(operator.le),
    ">": _indicator(operator.gt),
    ">=": _indicator(operator.ge),
    "==": _indicator(Node.equals),
    "!=": _indicator(Node.equals, 0, 1),
    "+": Function(operator.add),
    "-": Function(operator.sub),
    "*": Function(operator.mul),
    "/": Function(operator.truediv, lambda _, divisor: abs(divisor) > 0),
    "^": Function(operator.pow, _has_power),
    "log": Function(lambda x: apply("log", x), lambda x: x > 0),
    "log10": Function(_log10, lambda x: x > 0),
    "log1p": Function(log1p, lambda x: x > -1),
    "sqrt": Function(lambda x: apply("sqrt", x), lambda x: x >= 0),
    "exp": Function(exp, lambda x: x <= log(LARGEST)),
    "abs": Function(abs),
    "min": Function(least),
    "max": Function(greatest),
    "year": Function(lambda days: date_of(days)[0]),
    "month": Function(lambda days: date_of(days)[1]),
    "day": Function(lambda days: date_of(days)[2]),
    "weekday": Function(lambda days: (days // 1 + 3) % 7),
    "hour": Function(lambda days: (days % 1 * 24 + 1e-8) // 1 % 24),
    "cut": Function(lambda x, *cuts: total(choose(x >= cut, 1, 0) for cut in cuts)),
}
"""Those of `linfold.core.design.expression`, by the same names."""
