"""What all readers of cells share: tidying and matching text, and the spellings of a missing value."""

from collections.abc import Sequence
from string import ascii_lowercase

import pyarrow as pa
import pyarrow.compute as pc

from linfold.core.types import Mask

WORD_MARKERS = ("NA", "N/A", "n/a")
"""Where blanks stand beside these, they mean something else, such as Namibia or "not applicable"."""
MARKERS = (*WORD_MARKERS, "NaN", "nan", "NULL", "null", "?", "#N/A", "<NA>", "\\N")
"""Spellings of a missing value, besides a blank."""
DOT_MARKERS = (".", "..", *(f".{letter}" for letter in ascii_lowercase))
"""Those of Stata, SAS and statistical offices."""
NUMBER_MARKERS = (*MARKERS, *DOT_MARKERS, "None", "none", "na", "Null")
"""The last are ordinary words in a column of text."""

BOOLEAN = "(?i:true|false)"
INFINITY = "[+-]?(?i:inf|infinity)"


class BadCell(Exception):
    """A cell that cannot be read. Whoever knows the file and the column turns it into a message."""

    def __init__(self, row: int, complaint: str) -> None:
        self.row, self.complaint = row, complaint


def is_text(kind: pa.DataType) -> bool:
    types = pa.types
    return bool(types.is_string(kind) or types.is_large_string(kind) or types.is_string_view(kind))


def matches(text: pa.Array, pattern: str) -> Mask:
    found = pc.match_substring_regex(text, f"^(?:{pattern})$").fill_null(False)
    return found.to_numpy(zero_copy_only=False)  # type: ignore[no-any-return]


def tidy(cells: pa.Array, markers: Sequence[str]) -> pa.Array:
    """As text without padding, where blanks and `markers` are null."""
    text = pc.utf8_trim_whitespace(cells.cast(pa.string()))
    return pc.if_else(pc.is_in(text, pa.array(["", *markers])), None, text)


def decoded(cells: pa.Array) -> pa.Array:
    return cells.dictionary_decode() if pa.types.is_dictionary(cells.type) else cells


def parsed(text: pa.Array, kind: pa.DataType) -> pa.Array | None:
    """The cells as `kind` if Arrow can read them all as they are, which is far quicker to learn than any pattern."""
    try:
        text[:16].cast(kind)  # Arrow goes on to the end after a failure, and slowly
        return text.cast(kind)
    except pa.ArrowInvalid:
        return None
