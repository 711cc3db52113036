"""Tells the columns that identify rows or entities from those that measure them.

Numbers are judged by their name first, since years and the settings of an experiment count up as row numbers do.
"""

import re

import numpy as np

from linfold.core.types import Floats

MOST_LEVELS = 1_000_000
UNIQUE_SHARE = 0.95
FEWEST_ROWS = 10
"""In fewer, any column may differ in every row."""
MOST_NUMBERED_LEVELS = 1_000
"""A numeric id with more values is left out. As levels it would slow a fit many times over, unasked."""

_ENTITY = (
    "account|applicant|borrower|buyer|card|client|cust|customer|device|driver|employee|household|member|participant"
    "|patient|person|player|respondent|seller|session|speaker|student|subject|user|visitor"
)
_RECORD = (
    f"{_ENTITY}|application|case|claim|contract|entry|event|invoice|item|line|listing|loan|movie|obs|observation|order"
    "|passenger|policy|product|record|ref|reference|row|sample|seq|sequence|serial|shop|store|ticket|transaction"
)
_ID = (
    rf"(.* )?(id|uid|uuid|guid)|([a-z]+ )?id [a-z]+|({_RECORD}|object)id( \d)?|.*(编号|編號|番号|번호)|ид|идентификатор"
)
_ABOUT_IDS = (
    r".*\b(n|num|count|total|has|is|valid|same|unique|distinct|per|age|days|len|length|score"
    r"|[cm]m|inch|width|size|diameter)\b.*"  # an inner diameter is an ID too
)
_NUMBERING = (
    rf"(({_RECORD}|encounter|s|sl|sr|lfd) ?)?(code )?(no|nr|nbr|nro|num|number|numero|nummer|key|index|idx)"
    rf"|({_RECORD}) ?code|level 0|row ?(name|label)?s?|record|obs|observation|case|serial|seqn?|pk|[fp]id|mrn|instant"
    r"|序号|序號|номер|#|№|n[°º]"
)
_COUNT_OR_NUMBERING = "num|number|obs|observation"
_DATE = r"(.* )?(?<!\bto )(date|datum|fecha|dt)|date .*|day"
_WRITTEN_INDEX = r"Unnamed(: |\.\.)\d+(\.\d+|_[xy])*|__index_level_\d+__|__null_dask_index__|\.\.\.1"
_READ_BACK = r"X(\.\d+)?"
"""R's names for row names that it has read back, and also a textbook's for its regressors."""


def _words(name: str) -> str:
    """`PassengerId`, `IDpol` and `loan_id` in lower case, with a space between their words."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=^ID)(?=[a-z]{2})", " ", name)
    return " ".join(re.split(r"[\s_.\-]+", spaced.casefold())).strip()


def is_written_index(name: str) -> bool:
    """The names that pandas, Dask and R give to an index that had none."""
    return bool(re.fullmatch(_WRITTEN_INDEX, name))


def is_id(name: str) -> bool:
    return bool(re.fullmatch(_ID, words := _words(name))) and not re.fullmatch(_ABOUT_IDS, words)


def is_entity(name: str) -> bool:
    """Whether it may name someone with several rows, who would be new to a model in use."""
    return bool(re.fullmatch(rf"({_ENTITY}) ?(id|no|number|name|key|code)?", _words(name)))


def is_suspect(name: str) -> bool:
    """Whether whole numbers under this name may be something other than a measurement."""
    return bool(is_id(name) or re.fullmatch(_READ_BACK, name) or re.fullmatch(f"{_NUMBERING}|{_DATE}", _words(name)))


def are_serial_dates(name: str, values: Floats) -> bool:
    """A spreadsheet saves a date that lost its format as days since 1900."""
    return bool(re.fullmatch(_DATE, _words(name)) and values.min() >= 20_000 and values.max() <= 60_000)


def numbers_rows(name: str, values: Floats) -> bool:
    """For a name such as `index` or `invoice_no`, which could be a measurement's, by the first whole `values`."""
    if re.fullmatch(_READ_BACK, name):
        steps = np.diff(values, prepend=0)
        return len(values) >= 100 and bool((steps == 1 if name == "X" else steps > 0).all())
    if not re.fullmatch(_NUMBERING, words := _words(name)):
        return False
    counts_up = len(values) > 3 and np.mean(np.diff(values) == 1) > 0.9  # starting again in each file
    may_count = re.fullmatch(_COUNT_OR_NUMBERING, words)
    return bool(counts_up) or (not may_count and is_unique(len(np.unique(values)), len(values)))


def is_unique(distinct: int, rows: int) -> bool:
    return rows >= FEWEST_ROWS and distinct >= UNIQUE_SHARE * rows


def why_not_levels(is_number: bool, distinct: int, rows: int, is_pooled: bool = False) -> str | None:
    """For text, or numbers named as an id."""
    if is_number:
        is_few = distinct <= min(MOST_NUMBERED_LEVELS, rows / 2)
        return None if is_few else "an id, not a measurement (name in --categorical or --features to use)"
    if is_unique(distinct, rows):
        return "text that differs in nearly every row (name in --categorical to use)"
    is_crowded = distinct > MOST_LEVELS and not is_pooled
    return f"over {MOST_LEVELS:,} different values (give --max-levels or --hash to use)" if is_crowded else None
