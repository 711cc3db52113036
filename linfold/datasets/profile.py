"""What a survey shows of a table's columns: their kinds, labels and oddities."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TypeVar

import pyarrow as pa

from linfold.core import engine
from linfold.core.model.encoder import MISSING_LEVEL, Encoder, NumberColumn, TargetColumn
from linfold.core.types import Label
from linfold.datasets.cells import ANY_NUMBER, matches
from linfold.datasets.ledger import Ledger
from linfold.datasets.roles import Roles, draft
from linfold.datasets.survey import Survey, survey
from linfold.datasets.table import Table
from linfold.datasets.tally import Counts
from linfold.datasets.values import CellError, Extractor, HiddenMissing

T = TypeVar("T")

FEW_LEVELS = 20


@dataclass(frozen=True, eq=False)
class Profile:
    survey: Survey
    roles: Roles
    targets: tuple[TargetColumn, ...]
    """Each with its distinct values as labels, or none if there are more than `MOST_CLASSES`."""
    notes: tuple[str, ...]


def retrying(work: Callable[[bool], T]) -> T:
    """`work(thorough=False)`, and again with a thorough profile if it meets a NaN that no metadata showed."""
    try:
        return work(False)
    except HiddenMissing:
        return work(True)


def profile(table: Table, roles: Roles, thorough: bool = False, ledger: Ledger | None = None) -> Profile:
    """One pass. Of typed sources it skips, unless `thorough`, the numeric columns with no known nulls."""
    roles = replace(roles, target=roles.target or [name for name in table.target if name not in roles.drop])
    table = table.by_name()
    plan = draft(table, roles)
    try:
        found = survey(table, plan.extractor, thorough, ledger)
    except CellError as error:
        if error.column not in plan.unsure or any(map(str.isdigit, error.cell)):
            raise
        return profile(table, replace(roles, categorical=[*roles.categorical, error.column]), thorough, ledger)
    _refuse_numbers_among_words(found, roles)
    counted = zip(plan.extractor.encoder.targets, found.tally.total.labels, strict=True)
    notes = (*(note for source in table.sources[:1] for note in source.notes), *plan.notes)
    targets = tuple(_described(target, counts) for target, counts in counted)
    spellings = {**found.tally.levels, **{target.name: target.labels for target in targets if target.kind == "text"}}
    return Profile(found, roles, targets, (*notes, *_case_notes(spellings)))


def _refuse_numbers_among_words(found: Survey, roles: Roles) -> None:
    """The first rows of a column of numbers may be mostly a word, such as "pending". Its levels give it away."""
    for name, counts in found.tally.levels.items():
        if len(counts) > FEW_LEVELS and name not in roles.categorical and not found.table.is_categorical(name):
            is_number = matches(pa.array(counts.keys() - {MISSING_LEVEL}), ANY_NUMBER)
            if 0.9 < is_number.mean() < 1:
                as_numbers = Extractor(Encoder(numbers=(NumberColumn(name=name),)), found.extractor.na_values)
                engine.fold([piece.batches.map(as_numbers) for piece in found.table.scan([name])], len, None)


def _case_notes(spellings: Mapping[str, Iterable[Label]]) -> Iterator[str]:
    for name, values in spellings.items():
        first: dict[str, Label] = {}
        for value in sorted(values):
            if (other := first.setdefault(str(value).casefold(), value)) != value:
                yield f"Column {name!r} has both {other!r} and {value!r}, which count as different."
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
