"""Infers a table's schema: how each column is read, and the labels of its targets."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from unicodedata import normalize

import pyarrow as pa

from linfold.core import engine
from linfold.core.data.rows import SMALLEST_PARTITION_BYTES
from linfold.core.design.encoder import Encoder, NumberColumn, TargetColumn
from linfold.core.design.terms import MISSING_LEVEL, AnyTerm
from linfold.core.storage.cache import SummaryCache
from linfold.core.types import Label
from linfold.datasets.cells.identifiers import MOST_LEVELS, why_not_levels
from linfold.datasets.cells.notation import ANY_NUMBER
from linfold.datasets.cells.text import WORD_MARKERS, matches
from linfold.datasets.io.table import Table
from linfold.datasets.schema.kinds import FEW_LEVELS
from linfold.datasets.schema.parser import CellError, HiddenMissing, Parser
from linfold.datasets.schema.plan import Corrections, ReadingPlan, check_features, plan_reading
from linfold.datasets.schema.profile import Counts, LevelLimitError
from linfold.datasets.schema.profiling import ProfiledTable, profile_table
from linfold.datasets.schema.roles import Roles, columns_in_use

_ALL_DIFFER = MOST_LEVELS, MOST_LEVELS


@dataclass(frozen=True, eq=False)
class Schema:
    profiled: ProfiledTable
    roles: Roles
    targets: tuple[TargetColumn, ...]
    """Each with its distinct values as labels, or none if there are more than `MOST_CLASSES`."""
    terms: tuple[AnyTerm, ...]
    notes: tuple[str, ...]
    distinct: Mapping[str, tuple[int, int]]
    """For each column that was left out as an identifier: how many values it has, in how many rows."""


def retrying[T](work: Callable[[bool], T]) -> T:
    """`work(thorough=False)`, and again with a thorough profile if it meets a NaN that no metadata showed."""
    try:
        return work(False)
    except HiddenMissing:
        return work(True)


def infer_schema(table: Table, roles: Roles, thorough: bool = False, cache: SummaryCache | None = None) -> Schema:
    """One pass, or another where it shows that the first rows misled.

    Of typed sources it skips, unless `thorough`, the numeric columns with no known nulls.
    """
    roles = replace(roles, target=roles.target or [name for name in table.target if name not in roles.drop])
    table, corrections = table.by_name(), Corrections()
    table.expect(columns_in_use(table, roles))
    if (roles.cluster or roles.pools) and table.cut_at is None:  # a partition's sums by key can be as large as it is
        cut_at = max(engine.summary_budget() // 4, SMALLEST_PARTITION_BYTES)
        table = replace(table, cut_at=cut_at) if cut_at < table.partition_bytes else table
    while True:
        plan = plan_reading(table, roles, corrections)
        check_features(table, roles, plan)
        try:
            found = profile_table(table, plan.parser, thorough, cache, **roles.term_options)
        except CellError as error:
            is_new = error.column not in corrections.unread and error.cell is not None
            corrections = replace(corrections, unread={**corrections.unread, error.column: str(error.cell)})
            if not is_new or plan_reading(table, roles, corrections).parser == plan.parser:
                raise
        except LevelLimitError as error:
            if plan.possible_ids.get(error.column):
                corrections = replace(corrections, distinct={**corrections.distinct, error.column: _ALL_DIFFER})
            elif roles.pools:
                corrections = replace(corrections, uncounted=corrections.uncounted | {error.column})
            else:
                raise
        else:
            if corrections == (corrections := _revised(corrections, plan, found, roles)):
                break
    check_features(table, roles, replace(plan, parser=found.parser))
    _refuse_numbers_among_words(found, roles)
    counted = zip(plan.parser.encoder.targets, found.profile.total.labels, strict=True)
    notes = (*table.notes, *plan.notes)
    targets = tuple(_described(target, counts) for target, counts in counted)
    numeric = {column.name for column in plan.parser.encoder.categorical if column.is_numeric}
    words = {name: counts for name, counts in found.profile.levels.items() if name not in numeric}
    spellings = {**words, **{target.name: target.labels for target in targets if target.kind == "text"}}
    distinct = plan.identifiers | {name: (sketch.count, sketch.rows) for name, sketch in found.profile.distinct.items()}
    return Schema(found, roles, targets, plan.terms, (*notes, *_spelling_notes(spellings)), distinct)


def _revised(corrections: Corrections, plan: ReadingPlan, found: ProfiledTable, roles: Roles) -> Corrections:
    """The findings, with any that all the rows add."""
    profile, distinct, literals = found.profile, dict(corrections.distinct), dict(corrections.literals)
    for name in plan.possible_ids.keys() - distinct.keys():
        if name in profile.distinct:
            counts = profile.distinct[name].count, profile.distinct[name].rows
            if why_not_levels(plan.possible_ids[name], *counts, roles.pools) != why_not_levels(
                plan.possible_ids[name], *_ALL_DIFFER
            ):
                distinct[name] = counts
        elif levels := profile.levels.get(name):
            counts = len(levels) - (MISSING_LEVEL in levels), levels.total() - levels[MISSING_LEVEL]
            if why_not_levels(plan.possible_ids[name], *counts, roles.pools):
                distinct[name] = counts
    for name, spelling in sorted(profile.markers):
        if (
            name not in roles.hash
            and spelling in WORD_MARKERS
            and spelling not in found.parser.na_values
            and (name, "") in profile.markers
        ):
            literals[name] = (*literals.get(name, ()), spelling)
    return replace(corrections, distinct=distinct, literals=literals)


def _refuse_numbers_among_words(found: ProfiledTable, roles: Roles) -> None:
    """The first rows of a column of numbers may be mostly a word, such as "pending". Its levels give it away."""
    for name, counts in found.profile.levels.items():
        is_guessed = name in found.table.types and name not in roles.categorical
        is_text = is_guessed and not (found.table.is_categorical(name) or found.table.is_numeric(name))
        if len(counts) > FEW_LEVELS and is_text:
            is_number = matches(pa.array(counts.keys() - {MISSING_LEVEL}), ANY_NUMBER)
            if 0.9 < is_number.mean() < 1:
                as_numbers = Parser(Encoder(numbers=(NumberColumn(name=name),)), found.parser.na_values)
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
