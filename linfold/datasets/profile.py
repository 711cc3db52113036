"""What a survey shows of a table's columns: their kinds, labels and oddities."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TypeVar
from unicodedata import normalize

import pyarrow as pa

from linfold.core import engine
from linfold.core.design.encoder import Encoder, NumberColumn, TargetColumn
from linfold.core.design.terms import MISSING_LEVEL
from linfold.core.storage.cache import SummaryCache
from linfold.core.types import Label
from linfold.datasets.cells import WORD_MARKERS, matches
from linfold.datasets.draft import Draft, Findings, check_features, draft
from linfold.datasets.identifiers import why_not_levels
from linfold.datasets.kinds import FEW_LEVELS
from linfold.datasets.notation import ANY_NUMBER
from linfold.datasets.roles import Roles
from linfold.datasets.survey import Survey, survey
from linfold.datasets.table import Table
from linfold.datasets.tally import MOST_LEVELS, Counts, LevelLimitError
from linfold.datasets.values import CellError, Extractor, HiddenMissing

T = TypeVar("T")

_ALL_DIFFER = MOST_LEVELS, MOST_LEVELS


@dataclass(frozen=True, eq=False)
class Profile:
    survey: Survey
    roles: Roles
    targets: tuple[TargetColumn, ...]
    """Each with its distinct values as labels, or none if there are more than `MOST_CLASSES`."""
    notes: tuple[str, ...]
    distinct: Mapping[str, tuple[int, int]]
    """For each column that was left out as an identifier: how many values it has, in how many rows."""


def retrying(work: Callable[[bool], T]) -> T:
    """`work(thorough=False)`, and again with a thorough profile if it meets a NaN that no metadata showed."""
    try:
        return work(False)
    except HiddenMissing:
        return work(True)


def profile(table: Table, roles: Roles, thorough: bool = False, cache: SummaryCache | None = None) -> Profile:
    """One pass, or another where it shows that the first rows misled.

    Of typed sources it skips, unless `thorough`, the numeric columns with no known nulls.
    """
    roles = replace(roles, target=roles.target or [name for name in table.target if name not in roles.drop])
    table, findings = table.by_name(), Findings()
    while True:
        plan = draft(table, roles, findings)
        check_features(table, roles, plan)
        try:
            found = survey(table, plan.extractor, thorough, cache, **roles.term_options)
        except CellError as error:
            is_new = error.column not in findings.unread and error.cell is not None
            findings = replace(findings, unread={**findings.unread, error.column: str(error.cell)})
            if not is_new or draft(table, roles, findings).extractor == plan.extractor:
                raise
        except LevelLimitError as error:
            if not plan.doubted.get(error.column):
                raise
            findings = replace(findings, distinct={**findings.distinct, error.column: _ALL_DIFFER})
        else:
            if findings == (findings := _revised(findings, plan, found)):
                break
    check_features(table, roles, replace(plan, extractor=found.extractor))
    _refuse_numbers_among_words(found, roles)
    counted = zip(plan.extractor.encoder.targets, found.tally.total.labels, strict=True)
    notes = (*table.notes, *plan.notes)
    targets = tuple(_described(target, counts) for target, counts in counted)
    spellings = {**found.tally.levels, **{target.name: target.labels for target in targets if target.kind == "text"}}
    distinct = plan.identifiers | {name: (own.count, own.rows) for name, own in found.tally.distinct.items()}
    return Profile(found, roles, targets, (*notes, *_spelling_notes(spellings)), distinct)


def _revised(findings: Findings, plan: Draft, found: Survey) -> Findings:
    """The findings, with any that all the rows add."""
    tally, distinct, literals = found.tally, dict(findings.distinct), dict(findings.literals)
    for name in plan.doubted.keys() - distinct.keys():
        if name in tally.distinct:
            counts = tally.distinct[name].count, tally.distinct[name].rows
            if why_not_levels(plan.doubted[name], *counts) != why_not_levels(plan.doubted[name], *_ALL_DIFFER):
                distinct[name] = counts
        elif levels := tally.levels.get(name):
            counts = len(levels) - (MISSING_LEVEL in levels), levels.total() - levels[MISSING_LEVEL]
            if why_not_levels(plan.doubted[name], *counts):
                distinct[name] = counts
    for name, spelling in sorted(tally.markers):
        if spelling in WORD_MARKERS and spelling not in found.extractor.na_values and (name, "") in tally.markers:
            literals[name] = (*literals.get(name, ()), spelling)
    return Findings(distinct, literals, findings.unread)


def _refuse_numbers_among_words(found: Survey, roles: Roles) -> None:
    """The first rows of a column of numbers may be mostly a word, such as "pending". Its levels give it away."""
    for name, counts in found.tally.levels.items():
        if len(counts) > FEW_LEVELS and name not in roles.categorical and not found.table.is_categorical(name):
            is_number = matches(pa.array(counts.keys() - {MISSING_LEVEL}), ANY_NUMBER)
            if 0.9 < is_number.mean() < 1:
                as_numbers = Extractor(Encoder(numbers=(NumberColumn(name=name),)), found.extractor.na_values)
                engine.fold([piece.batches.map(as_numbers) for piece in found.table.scan([name])], len, None)


def _spelling_notes(spellings: Mapping[str, Iterable[Label]]) -> Iterator[str]:
    for name, values in spellings.items():
        first: dict[str, Label] = {}
        for value in sorted(values):
            if (other := first.setdefault(normalize("NFKC", str(value)).casefold().rstrip("."), value)) != value:
                yield f"Column {name!r} has both {other!r} and {value!r}, which count as different values."
                break


def _described(target: TargetColumn, counts: Counts) -> TargetColumn:
    labels = sorted(counts or ())
    if target.kind == "text":
        return target.changed(labels=labels)
    numbers = list(map(float, labels))
    if target.kind == "boolean" and counts is not None and set(numbers) <= {0, 1}:
        return target.changed(labels=list(map(bool, numbers)))
    if target.kind != "float" and numbers and all(n.is_integer() and abs(n) < 2**53 for n in numbers):
        return target.changed(kind="integer", labels=list(map(int, numbers)))
    return target.changed(kind="float", labels=numbers)
