"""Turns a formula, in the notation of R, into terms.

formulaic parses the algebra of terms, and Python's parser the arguments of functions. Neither runs anything: the
trees are translated node by node, and a node that is not known here is an error.
"""

import ast
import keyword
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from difflib import get_close_matches
from functools import cache, reduce
from itertools import pairwise, product
from typing import Any, Literal, cast

from linfold.core.design.expression import FUNCTIONS, Call, Expression, IsLevel, band_names, columns_in, name_of
from linfold.core.design.terms import AnyTerm, Interaction, Levels, Number, Spline
from linfold.errors import InputError

LONGEST_FORMULA = 100_000
MOST_TERMS = 10_000
HIGHEST_POWER = 20

_QUOTED = r"`[^`]*`|'[^']*'|\"[^\"]*\""
_TOKEN = re.compile(rf"{_QUOTED}|\d[\w.]*|[^\W\d][\w.]*|\^")
_ALIASES = {"TRUE": "True", "FALSE": "False", "^": "**", "pmin": "min", "pmax": "max", "factor": "C", "as.factor": "C"}
_ALIASES |= {f"np.{name}": name for name in FUNCTIONS} | {"np.minimum": "min", "np.maximum": "max"}
_OPERATORS: dict[type, str] = {
    ast.Add: "+",
    ast.Sub: "-",
    ast.Mult: "*",
    ast.Div: "/",
    ast.Pow: "^",
    ast.BitAnd: "&",
    ast.BitOr: "|",
    ast.Lt: "<",
    ast.LtE: "<=",
    ast.Gt: ">",
    ast.GtE: ">=",
    ast.Eq: "==",
    ast.NotEq: "!=",
}
_BASES = {"C": "C(x)", "cut": "cut(x, [21, 26])", "poly": "poly(x, 3)", "s": "s(x) or s(a, b)", "offset": "offset(x)"}
_NAME_FIXED_EFFECTS = "In the formula, name each fixed effect after the |: a column, or several as in a:b."
_ANY_COLUMN = "\0"
_NO_KEYWORD = "\u200b"
"""Ends a name such as `class`, from which formulaic would take the backticks."""


@dataclass(frozen=True)
class _Factor:
    """What a formula writes between its colons."""

    basis: str
    """A key of `_BASES`, or nothing for a column or an expression as it stands."""
    of: tuple[Expression, ...]
    setting: int = 0
    """A polynomial's degree, or a smooth's direction."""
    as_levels: tuple[Expression, ...] = ()
    """Those of its parts that C() makes levels."""

    @property
    def margins(self) -> list[_Factor]:
        """A smooth of each part."""
        return [_Factor("s", (part,), self.setting, self.as_levels) for part in self.of]


type _Terms = list[list[_Factor]]


@dataclass(frozen=True)
class Expansion:
    """The terms of a formula, and the columns that they take, in the order of their first use."""

    terms: list[AnyTerm] = field(default_factory=list)
    numbers: dict[str, Expression] = field(default_factory=dict)
    levels: dict[str, Expression] = field(default_factory=dict)


@dataclass(frozen=True)
class Formula:
    text: str
    responses: dict[str, Expression]
    """By name. A formula such as `~ a + b` has none."""
    offset: Expression | None
    has_intercept: bool
    has_dot: bool
    inputs: tuple[str, ...]
    """The columns that its terms name."""
    mentioned: tuple[str, ...]
    """Those that it names otherwise, as to take them out."""
    only_levels: tuple[str, ...]
    """Those that it uses only as fixed effects or in C()."""

    @staticmethod
    @cache
    def parse(text: str) -> Formula:
        left, right, fixed, has_intercept = _parse(text, [_ANY_COLUMN])
        if any(len(term) > 1 or term[0].basis for term in left):
            raise InputError("In the formula, the left of ~ takes columns or expressions of them, such as y or log(y).")
        offsets = [term[0].of[0] for term in right if term[0].basis == "offset"]
        used = [factor for term in (*right, *fixed) for factor in term if factor.basis != "offset"]
        inputs = dict.fromkeys(name for factor in used for part in factor.of for name in columns_in(part))
        others = [f for term in right for f in term if f.basis != "C" or not isinstance(f.of[0], str)]
        others += [f for term in fixed for f in term if not isinstance(f.of[0], str)]
        maybe_numbers = {name for factor in others for part in factor.of for name in columns_in(part)}
        if _ANY_COLUMN in maybe_numbers:
            maybe_numbers |= inputs.keys() - {factor.of[0] for term in fixed for factor in term}
        return Formula(
            text,
            {name_of(term[0].of[0]): term[0].of[0] for term in left},
            reduce(lambda a, b: Call(function="+", arguments=(a, b)), offsets) if offsets else None,
            has_intercept,
            inputs.pop(_ANY_COLUMN, False) is None,
            tuple(inputs),
            tuple(name for name in _names_in(text) if name not in inputs),
            tuple(name for name in inputs if name not in maybe_numbers),
        )

    @property
    def targets(self) -> tuple[str, ...]:
        """The columns that the responses are computed from."""
        return tuple(dict.fromkeys(name for response in self.responses.values() for name in columns_in(response)))

    def expand(self, others: Sequence[str], is_levels: Callable[[str], bool]) -> Expansion:
        """`others` are the columns that a dot stands for."""
        _, named, fixed, _ = _parse(self.text, [_ANY_COLUMN])
        monotone = [factor for term in named for factor in term if factor.basis == "s" and factor.setting]
        taken = {factor.of[0] for term in (*fixed, monotone) for factor in term}
        right = _parse(self.text, [name for name in others if name not in taken])[1] if self.has_dot else named
        written = [term for term in right if term[0].basis != "offset"]
        _check_monotone(monotone, written)
        builder = _Builder(expansion := Expansion(), is_levels)
        builder.spanned[()] += [{name_of(factor.of[0]) for factor in term} for term in fixed]
        builder.spanned[()] += [set()] * self.has_intercept
        for term in written:
            builder.span_main_effects(term)
        for term in written:
            builder.add(term)
        for term in fixed:
            builder.add_fixed_effect(term)
        if len(expansion.terms) > MOST_TERMS:
            raise InputError(f"The formula has {len(expansion.terms):,} terms, and the limit is {MOST_TERMS:,}.")
        return expansion


class _Builder:
    def __init__(self, expansion: Expansion, is_levels: Callable[[str], bool]) -> None:
        self.expansion, self.is_levels, self.keys = expansion, is_levels, set[object]()
        self.spanned = defaultdict[tuple[str, ...], list[set[str]]](list)
        """For each product of numbers, the sets of columns of levels that the terms so far cross it with."""

    def span_main_effects(self, factors: Sequence[_Factor]) -> None:
        """Those that a smooth term brings with it."""
        if any(factor.basis == "s" for factor in factors):
            for margin in (margin for factor in factors for margin in factor.margins):
                if self._has_levels(margin):
                    self.spanned[()].append({name_of(margin.of[0])})
                elif not margin.setting:
                    self.spanned[name_of(margin.of[0]),].append(set())

    def add(self, factors: Sequence[_Factor]) -> None:
        smooths = [factor for factor in factors if factor.basis == "s"]
        if smooths and len(factors) > 1:
            if len(factors) > 2 or any(len(factor.of) > 1 or factor.setting for factor in smooths):
                raise InputError("In the formula, a smooth interacts with one other column, as in s(a, b) or s(a):g.")
            self._add_pair(*factors)
        elif smooths and len(smooths[0].of) == 2:
            self._add_pair(*smooths[0].margins)
        elif smooths:
            self._add_smooth(smooths[0])
        else:
            levels = {name_of(f.of[0]): self._levels(f.of[0]) for f in factors if self._has_levels(f)}
            names = [
                f"poly({name_of(f.of[0])}, {f.setting})" if f.basis == "poly" else name_of(f.of[0]) for f in factors
            ]
            power_of = ":".join(names) if any(factor.basis == "poly" for factor in factors) and not levels else None
            for numbers in product(*(_powers(factor) for factor in factors if not self._has_levels(factor))):
                spanned = self.spanned[tuple(sorted(map(name_of, numbers)))]
                for coding in list(_codings(list(levels), set(), spanned)) or [dict.fromkeys(levels, True)]:
                    coded = {term: coding[name] for name, term in levels.items() if name in coding}
                    self._add_product(numbers, coded, power_of)
                if levels or not spanned:
                    spanned.append(set(levels))

    def add_fixed_effect(self, factors: Sequence[_Factor]) -> None:
        """Numbers count as levels. It takes the place of the same term before the |."""
        parts = tuple(dict.fromkeys(self._levels(factor.of[0]) for factor in factors))
        term = parts[0] if len(parts) == 1 else Interaction(factors=parts)
        terms = self.expansion.terms
        terms[:] = [*(other for other in terms if other.key != term.key), term.changed(is_absorbed=True)]

    def _add_product(self, numbers: Sequence[Expression], levels: dict[Levels, bool], power_of: str | None) -> None:
        slope = [self._number(*numbers).changed(power_of=power_of)] if numbers else []
        parts: list[Levels | Number] = [*levels, *slope]
        contrasts = (*levels.values(), *[False] * len(slope))
        self._append(parts[0] if len(parts) == 1 else Interaction(factors=tuple(parts), contrasts=contrasts))

    def _add_smooth(self, factor: _Factor) -> None:
        expression, direction = factor.of[0], cast("Literal[-1, 0, 1]", factor.setting)
        if not self._has_levels(factor):
            slope = self._number(expression)
            if not direction:
                self._append(slope)
            self._append(Spline(of=slope.of, direction=direction))
        elif direction:
            raise InputError(f"In the formula, {name_of(expression)!r} has levels, which no order makes monotone.")
        else:
            self._append(self._levels(expression).changed(is_shrunk=True))

    def _add_pair(self, *factors: _Factor) -> None:
        """With its main effects, since a smooth interaction holds only what they cannot."""
        margins: list[Levels | Number | Spline] = []
        for factor in factors:
            if factor.basis == "poly":
                raise InputError("In the formula, a smooth cannot interact with poly(). Write s(a, b).")
            self.add([factor])
            if self._has_levels(factor):
                margins.append(self._levels(factor.of[0]))
            else:
                slope = self._number(factor.of[0])
                margins.append(Spline(of=slope.of) if factor.basis == "s" else slope)
        self._append(Interaction(factors=tuple(margins), is_shrunk=True))

    def _has_levels(self, factor: _Factor) -> bool:
        part = factor.of[0]
        if isinstance(part, Call) and part.function == "cut":
            return True
        return part in factor.as_levels or (factor.basis != "poly" and isinstance(part, str) and self.is_levels(part))

    def _number(self, *parts: Expression) -> Number:
        name = ":".join(map(name_of, parts))
        self.expansion.numbers[name] = reduce(lambda a, b: Call(function="*", arguments=(a, b)), parts)
        return Number(of=name)

    def _levels(self, expression: Expression) -> Levels:
        self.expansion.levels[name := name_of(expression)] = expression
        is_banded = isinstance(expression, Call) and expression.function == "cut"
        return Levels(of=name, order=tuple(band_names(expression)) if is_banded else ())  # type: ignore[arg-type]

    def _append(self, term: AnyTerm) -> None:
        """Once. A shrunk term takes the place of the same one unshrunk."""
        terms = self.expansion.terms
        if term.key not in self.keys:
            self.keys.add(term.key)
            terms.append(term)
        elif term.is_smooth:
            terms[:] = [term if other.key == term.key and not other.is_smooth else other for other in terms]


def _check_monotone(monotone: Sequence[_Factor], terms: _Terms) -> None:
    """Any other term of the same number could turn the curve back."""
    for smooth, factor in product(monotone, (factor for term in terms for factor in term)):
        if factor != smooth and smooth.of[0] in factor.of:
            raise InputError(
                f"In the formula, {name_of(smooth.of[0])!r} has a monotone smooth and another term, with which its "
                "effect need not be monotone. Keep one of them."
            )


def _codings(undecided: list[str], contrasts: set[str], spanned: Sequence[set[str]]) -> Iterator[dict[str, bool]]:
    """Products that add the cells of some columns of levels to the `spanned` ones, and nothing twice, as patsy's do.

    Each says of its columns whether they leave out their base level. Those in `contrasts` do. All of a column's levels
    are its contrasts plus the same product without it, so a product that overlaps earlier ones is split in that way.
    """

    def is_spanned(columns: set[str]) -> bool:
        return any(columns <= earlier for earlier in spanned)

    if not is_spanned(contrasts):
        yield dict.fromkeys(undecided, False) | dict.fromkeys(contrasts, True)
    elif not is_spanned(whole := {*contrasts, *undecided}):
        split = max(undecided, key=lambda name: is_spanned(whole - {name}))
        rest = [name for name in undecided if name != split]
        yield from _codings(rest, contrasts, spanned)
        yield from _codings(rest, contrasts | {split}, spanned)


def _powers(factor: _Factor) -> list[Expression]:
    higher = range(2, factor.setting + 1 if factor.basis == "poly" else 0)
    return [factor.of[0], *(Call(function="^", arguments=(factor.of[0], float(power))) for power in higher)]


def _parse(text: str, others: Sequence[str]) -> tuple[_Terms, _Terms, _Terms, bool]:
    """The terms on the left, on the right and after a |, and whether there is an intercept."""
    from formulaic.parser import DefaultFormulaParser

    _check_size(text)
    if re.search(r"\|\s*$|\|[^()]*\^\s*[^\d\s][^()]*$", _without_quoted(text)):  # fixest writes a^b
        raise InputError(_NAME_FIXED_EFFECTS)
    # A column that a dot stands for may have a name that no formula could spell.
    context = {"__formulaic_variables_available__": list(others)}
    with _explained(text):
        sides: Any = DefaultFormulaParser().get_terms(_TOKEN.sub(_as_python, text), context=context)
        left, right = (sides.lhs, sides.rhs) if hasattr(sides, "rhs") else ((), sides.root)
        right, *fixed = right if isinstance(right, tuple) else [right]
        if (isinstance(left, tuple) and left) or len(fixed) > 1:
            raise InputError("The formula takes one |, before its fixed effects, as in 'y ~ x | a + b:c'.")
        sides = left, right, *(fixed or [()])
        factors = [[[_factor(f) for f in term.factors] for term in side if str(term) != "1"] for side in sides]
    if any(f.basis not in ("", "C") or f.of == (_ANY_COLUMN,) for term in factors[2] for f in term):
        raise InputError(_NAME_FIXED_EFFECTS)
    if any(len(term) > 1 and factor.basis == "offset" for term in factors[1] for factor in term):
        raise InputError("In the formula, offset() is a term of its own, and interacts with nothing.")
    return factors[0], factors[1], factors[2], any(str(term) == "1" for term in right)


def _names_in(text: str) -> list[str]:
    """The columns that stand outside any function."""
    from formulaic.parser.algos.tokenize import tokenize

    tokens = tokenize(_TOKEN.sub(_as_python, text))
    return [t.token.removesuffix(_NO_KEYWORD) for t in tokens if t.kind is t.Kind.NAME and t.token != "."]


def _check_size(text: str) -> None:
    """Products of sums can stand for billions of terms."""
    if len(text) > LONGEST_FORMULA or "~" not in text:
        raise InputError(f"The formula takes up to {LONGEST_FORMULA:,} characters with a ~, as in 'y ~ a + log(b)'.")
    algebra = _without_quoted(text)
    while algebra != (algebra := re.sub(r"[\w.]+\s*\((?:[^()]|\([^()]*\))*\)", "x", algebra)):
        pass
    crossings = max(map(str.count, re.split(r"\+(?![^()]*\))", algebra), "*" * len(algebra)))
    powers = [
        (group.count("+") + 1) ** min(int(n), 99)
        for group, n in re.findall(r"(\(.*?\))\s*(?:\^|\*\*)\s*(\d+)", algebra)
    ]
    if 2**crossings > MOST_TERMS or max(powers, default=0) > 100 * MOST_TERMS:
        raise InputError(f"The formula stands for over {MOST_TERMS:,} terms, the limit. Cross fewer columns.")


def _without_quoted(text: str) -> str:
    return re.sub(_QUOTED, "x", text)


def _as_python(token: re.Match[str]) -> str:
    """R's `^` is a power, and its names may hold a dot or be one of Python's words."""
    word, is_called = token[0], token.string[token.end() :].lstrip().startswith("(")
    if word in _ALIASES and (is_called or word in ("TRUE", "FALSE", "^")):
        return _ALIASES[word]
    if word not in ("True", "False", "in") and keyword.iskeyword(word.strip("`")):
        return f"`{word.strip('`')}{_NO_KEYWORD}`"
    return f"`{word}`" if word[0] not in "`'\"0123456789" and "." in word and not is_called else word


@contextmanager
def _explained(text: str) -> Iterator[None]:
    from formulaic.errors import FormulaicError

    try:
        yield
    except FormulaicError as error:
        cause, _, place = re.sub(r"\x1b\[[\d;]*m", "", str(error)).partition("\n\n")
        marked = place.translate({ord("⧛"): ">>>", ord("⧚"): "<<<"}) or text
        raise InputError(f"{cause.rstrip('.')}, in the formula: {marked}") from None
    except SyntaxError as error:
        source, at = (error.text or "").rstrip(), max((error.offset or 1) - 1, 0)
        raise InputError(
            f"{error.msg.rstrip('.').capitalize()}, in the formula: {source[:at]}>>>{source[at:]}<<<"
        ) from None
    except RecursionError, MemoryError:
        raise InputError("The formula is nested too deeply.") from None


def _factor(factor: Any) -> _Factor:
    if factor.eval_method.value == "lookup":
        return _Factor("", (factor.expr.removesuffix(_NO_KEYWORD),))
    quoted: dict[str, str] = {}

    def stand_for(token: re.Match[str]) -> str:
        if not token[0].startswith("`"):
            return token[0]
        quoted[name := f"__{len(quoted)}__"] = token[0][1:-1].removesuffix(_NO_KEYWORD)
        return name

    return _Translator(factor.expr, quoted).factor(ast.parse(re.sub(_QUOTED, stand_for, factor.expr), mode="eval").body)


@dataclass(frozen=True)
class _Translator:
    """From Python's tree of one factor to an expression."""

    text: str
    quoted: dict[str, str]

    def factor(self, node: ast.expr) -> _Factor:
        match node:
            case ast.Call(ast.Name("offset"), [inner], []):
                return _Factor("offset", (self.expression(inner),))
            case ast.Call(ast.Name("poly"), [inner, ast.Constant(int(degree))], []) if 0 < degree <= HIGHEST_POWER:
                return _Factor("poly", (self.expression(inner),), degree)
            case ast.Call(ast.Name("s"), [_] | [_, _] as parts, []):
                margins = list(map(self._margin_factor, parts))
                as_levels = tuple(part for margin in margins for part in margin.as_levels)
                return _Factor("s", tuple(dict.fromkeys(margin.of[0] for margin in margins)), 0, as_levels)
            case ast.Call(ast.Name("s"), [inner], [ast.keyword("increasing" | "decreasing" as way, ast.Constant(on))]):
                return _Factor("s", (self.expression(inner),), (1 if way == "increasing" else -1) * (on is True))
        return self._margin_factor(node)

    def _margin_factor(self, node: ast.expr) -> _Factor:
        match node:
            case ast.Call(ast.Name("C"), [inner], []):
                return _Factor("C", parts := self._margin_factor(inner).of, as_levels=parts)
        if not columns_in(expression := self._margin(node)):
            raise self._error("is a constant, which is no term")
        return _Factor("", (expression,))

    def _margin(self, node: ast.expr) -> Expression:
        match node:
            case ast.Call(
                ast.Name("cut"), [inner, ast.List(edges) | ast.Tuple(edges) | ast.Call(ast.Name("c"), edges)], []
            ):
                cuts = [cut for cut in map(self.expression, edges) if isinstance(cut, float)]
                if not cuts or len(cuts) < len(edges) or any(low >= high for low, high in pairwise(cuts)):
                    raise self._error("needs a list of rising numbers")
                return Call(function="cut", arguments=(self.expression(inner), *cuts))
        return self.expression(node)

    def expression(self, node: ast.expr) -> Expression:
        match node:
            case ast.Name(name):
                return self.quoted.get(name, name)
            case ast.Constant(int(number) | float(number)) if abs(number) < 1e300 and math.isfinite(number):
                return float(number)
            case ast.UnaryOp(ast.UAdd(), inner) | ast.Call(ast.Name("I"), [inner], []):
                return self.expression(inner)
            case ast.UnaryOp(ast.USub(), inner):
                value = self.expression(inner)
                return -value if isinstance(value, float) else Call(function="*", arguments=(-1.0, value))
            case ast.Compare(ast.Name() as column, [ast.Eq() | ast.NotEq() as sign], [ast.Constant(str(level))]):
                test = IsLevel(column=str(self.expression(column)), level=level)
                return test if isinstance(sign, ast.Eq) else Call(function="==", arguments=(test, 0.0))
            case ast.BinOp(left, sign, right) | ast.Compare(left, [sign], [right]) if type(sign) in _OPERATORS:
                return Call(function=_OPERATORS[type(sign)], arguments=(self.expression(left), self.expression(right)))
            case ast.Call(ast.Name(name), parts, keywords):
                return self._call(name, parts, keywords)
        raise self._error(f"holds {ast.unparse(node)!r}, which is not a column, a number, arithmetic or a function")

    def _call(self, name: str, parts: Sequence[ast.expr], keywords: Sequence[ast.keyword]) -> Expression:
        if name in _BASES:
            raise self._error(f"must have the form {_BASES[name]}, and stand as a term")
        if name not in FUNCTIONS:
            known = [*_BASES, "I", *(function for function in FUNCTIONS if function.isalnum() and function != "cut")]
            close = get_close_matches(name, known, 1)
            remedy = f"Did you mean {close[0]}?" if close else f"The functions are {', '.join(known)}"
            raise self._error(f"calls {name}, which is unknown. {remedy}")
        if keywords or (len(parts) != 1 if FUNCTIONS[name].arity else len(parts) < 2):
            raise self._error(
                f"must give {name} {'one argument' if FUNCTIONS[name].arity else 'two or more arguments'}"
            )
        return Call(function=name, arguments=tuple(map(self.expression, parts)))

    def _error(self, complaint: str) -> InputError:
        return InputError(f"In the formula, >>>{self.text}<<< {complaint}{'' if complaint.endswith('?') else '.'}")
