"""How text writes numbers: the decimal mark, the groups of thousands, and a sign or unit beside them."""

import re
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from linfold.core.design.encoder import Dialect
from linfold.datasets.cells.text import matches, tidy
from linfold.errors import InputError

_EXPONENT = r"(?:[eE][+-]?\d+)?"
_SPACES = " '’\u00a0\u202f"


@dataclass(frozen=True)
class Notation:
    decimal: str = "."
    grouped: bool = False
    """A lone group, as in 1,234 beside a decimal point, is a thousand."""
    is_shown: bool = False
    """Some number, or the user, settled the decimal mark."""
    is_ambiguous: bool = False
    """Nothing did, and 1,234 or 1.234 may well be a thousand, so neither is accepted."""
    delimiter: str | None = None
    is_sheet: bool = False
    """The text stands for a workbook's cells, which hold 13.5% as 0.135."""

    @staticmethod
    def named(decimal: str) -> Notation:
        if decimal not in (".", ","):
            raise InputError(f"--decimal takes '.' or ',', not {decimal!r}.")
        return Notation(decimal, grouped=True, is_shown=True)

    def or_else(self, trained: Dialect) -> Notation:
        """A file's own evidence comes first, and then that of the training text."""
        if self.is_shown:
            return replace(self, grouped=self.grouped or (trained.grouped and trained.decimal == self.decimal))
        # Semicolons are the custom where the comma is the decimal mark, so such a file has another origin.
        is_foreign = self.delimiter == ";" != trained.delimiter and trained.decimal == "."
        if trained.decimal is None or is_foreign:
            return self
        return Notation(trained.decimal, trained.grouped, is_shown=True, is_sheet=self.is_sheet)

    @property
    def separators(self) -> str:
        return f"[{',' if self.decimal == '.' else '.'}{_SPACES}]"

    @property
    def pattern(self) -> str:
        whole = r"\d+"
        if self.grouped:
            thousands, lakhs = rf"\d{{0,2}}(?:{self.separators}\d{{3}})+", r"\d?(?:,\d\d)+,\d{3}"
            whole = rf"(?:\d+|[1-9]{thousands}{f'|[1-9]{lakhs}' * (self.decimal == '.')})"
        return rf"[+\-−]?(?:{whole}(?:[{self.decimal}]\d*)?|[{self.decimal}]\d+){_EXPONENT}"


ANY_NUMBER = f"(?:{Notation('.', True).pattern}|{Notation(',', True).pattern})"
THOUSAND_OR_FRACTION = r"[+\-−]?[1-9]\d{0,2}[.,]\d{3}"

SYMBOL = r"(?:[%‰]|[A-Z]{0,3}\p{Sc})"
_CURRENCY = r"USD|EUR|GBP|CHF|INR|JPY|CNY|CAD|AUD|BRL|MXN|SEK|NOK|DKK|PLN|ZAR|Rs\.?|Rp|RM|kr\.?"
_LETTER = "A-Za-z°µÀ-ɏΑ-ӿ℃ぁ-힣"  # a pattern with all of Unicode's takes milliseconds to compile
_WORD = rf"(?:(?:sq|cu|per)\.? |/ ?)?[{_LETTER}][{_LETTER}/²³.]*[23]?(?: old| ago| per [a-z]+)?|[\"″]"
_GAP = "[ \u00a0\u202f]*"
QUANTITY = (
    rf"(?P<open>\(?)(?P<sign>[+\-−]?)(?P<prefix>(?:{SYMBOL}|{_CURRENCY})?){_GAP}(?P<number>{ANY_NUMBER})"
    rf"(?P<gap>{_GAP})(?P<suffix>(?:{SYMBOL}|{_WORD})?)(?P<close>\)?)"
)
"""A number with any sign or unit. Accounts put a negative one in brackets."""


def without_accounting(text: pa.Array) -> pa.Array:
    """Excel's accounting format writes a loss as `$(600)`, and zero as `$ -`."""
    if not pc.any(pc.match_substring_regex(text, r".[(]|.-$")).as_py():
        return text
    text = pc.replace_substring_regex(text, rf"^({SYMBOL}){_GAP}\(", r"(\1")
    return pc.replace_substring_regex(text, rf"^({SYMBOL}){_GAP}-$", r"\1 0")


def quantities(text: pa.Array) -> dict[str, pa.Array]:
    """The parts of `QUANTITY`, and the whole `unit`. All are null for any other text."""
    found = pc.extract_regex(without_accounting(text), f"^{QUANTITY}$")
    parts = dict(zip(found.type.names, found.flatten(), strict=True))
    return parts | {"unit": pc.binary_join_element_wise(parts["prefix"], parts["suffix"], "")}


def unit_key(unit: str) -> str:
    """The same for `month` and `Months`, but not for `mW` and `MW`, or for `Mb` and `MB`."""
    word = unit.rstrip(".")
    if re.fullmatch(r".?|[mM](Wh?|V|A|J|Hz|Pa)|[MGT][bB](ps|/s)?", word):
        return word
    return word.casefold().removesuffix("s" * (len(word) > 2))


def notation_of(cells: pa.Array, width: int = 1, delimiter: str | None = None) -> Notation:
    """The notation that most of the cells agree with. They are rows of `width`, end to end."""
    if not pc.any(pc.match_substring_regex(cells, r"[.,]\d")).as_py():
        return Notation(delimiter=delimiter)
    cells, dollars = tidy(cells, ()), np.zeros((1, width), bool)
    # A point before a word proves little: 1.6 TDI is an engine, in any language.
    if (is_quantity := matches(cells, rf".*(?:{SYMBOL}|{_CURRENCY}).*|.*\d,\d.*[{_LETTER}]\.?")).any():
        # These currencies have no thousandths, and their countries no decimal comma.
        dollars = matches(cells, r"[-(]?(?:[$£₹¥₩]|Rs\.?) ?\d{1,3},\d{3}\)?").reshape(-1, width)
        cells = pc.replace_with_mask(cells, pa.array(is_quantity), quantities(cells.filter(is_quantity))["number"])
    point, comma, grouped_point, grouped_comma = (
        matches(cells, Notation(mark, grouped).pattern).reshape(-1, width) for grouped in (False, True) for mark in ".,"
    )
    points = (grouped_point & ~grouped_comma).sum() + (dollars.sum() if delimiter != ";" else 0)
    commas = (grouped_comma & ~grouped_point).sum()
    if not points and not commas:
        # 1,234 may always be a thousand. So may 1.234 where semicolons are the custom, and 1.200 beside 950.
        has_whole, has_point = (point & comma).any(axis=0), (point & ~comma).any(axis=0)
        has_zero = matches(cells, r".*\.\d\d0").reshape(-1, width).any(axis=0)
        is_ambiguous = (comma & ~point).any() or (has_point & ((has_whole & has_zero) | (delimiter == ";"))).any()
        return Notation(is_ambiguous=bool(is_ambiguous), delimiter=delimiter)
    mark, plain, grouped = (",", comma, grouped_comma) if commas > points else (".", point, grouped_point)
    # A lone such number, or a few among thousands that are not set apart, were more likely pasted from elsewhere.
    set_apart, thousands = (grouped & ~plain).sum(axis=0), matches(cells, r"[+\-−]?\d{4}.*").reshape(-1, width)
    against = (plain & thousands).sum(axis=0) + (plain.any(axis=0) & ~dollars.any(axis=0))
    return Notation(mark, bool((set_apart > against).any()), is_shown=True, delimiter=delimiter)
