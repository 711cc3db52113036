"""From a profiled table to rows that a model can be fitted to or scored on."""

import shlex
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from operator import add

import numpy as np

from linfold.core import engine
from linfold.core.data.rows import Rows
from linfold.core.data.split import Split
from linfold.core.design.design_info import MANY_LEVELS, DesignInfo
from linfold.core.design.encoder import Encoder, TargetColumn
from linfold.core.design.terms import SparseColumns
from linfold.core.prediction.model import Model
from linfold.core.summaries.incremental import files_at_once
from linfold.core.summaries.level_counts import LevelCounts
from linfold.core.types import Ints
from linfold.datasets.cells.identifiers import UNIQUE_SHARE, is_entity
from linfold.datasets.io.table import Table
from linfold.datasets.learning import learn, positive_label, summarize_training
from linfold.datasets.pooling import commonest_levels
from linfold.datasets.schema.inference import Schema
from linfold.datasets.schema.parser import Parser
from linfold.datasets.schema.profile import MOST_CLASSES, LevelLimitError, Profile
from linfold.datasets.schema.profiling import ProfiledTable, profile_table
from linfold.datasets.splitting import SplitAssignment, SplitRule
from linfold.errors import InputError
from linfold.wording import counted, listed

MOST_SPARSE_COLUMNS = 50_000_000
FEW_SPARSE_COLUMNS = 1 << 16
"""Up to this, a sparse column that no row uses costs little, and keeps its place among the coefficients."""
SMALL_SHARE = 0.15
"""Data within this share of the memory limit may be kept twice: as parsed, and encoded."""


@dataclass(frozen=True, eq=False)
class Dataset:
    rows: Rows
    encoder: Encoder
    counts: dict[str, int]
    """The rows that were read, that train, that test and that were dropped."""
    notes: tuple[str, ...]
    unseen: Counter[str]
    """For each column, the rows with a level that training did not have."""
    unlabelled: int = 0
    """The rows that were dropped for lack of a target."""


def prepare(
    schema: Schema, split: Split, as_classes: bool, test: Table | None = None, trains_on_test: bool = False
) -> Dataset:
    """Split the rows, and learn the encoding from those that train. `test` takes the place of a hold-out.

    This reads nothing, unless means, pools, rare levels or a split by group or time need a second profile.
    """
    found, roles = schema.profiled, schema.roles
    targets = _targets(schema, as_classes)
    encoder, profile = found.parser.encoder.changed(targets=targets), found.profile
    # One more file may turn the labels from integers into floats, which must not move any row.
    labels = tuple(label if isinstance(label, str) else float(label) for label in encoder.design.classes)
    split = replace(split, labels=labels, test_size=split.test_size if test is None else 0.0)
    cuts = None if roles.time is None else found.profile.timeline.cuts(split.time_quantiles)
    assignment = _with_every_class(SplitAssignment(found, SplitRule(split, _classes(encoder), cuts)))
    assignments = [assignment]
    if test is not None:
        parser = Parser(encoder, found.parser.na_values, clusters=found.parser.clusters * trains_on_test)
        tested = profile_table(test, parser, True) if trains_on_test else _profile_new_rows(test, parser, True)
        _check_labels(tested, encoder)
        assignments.append(SplitAssignment(tested, replace(assignment.rule, is_test=not trains_on_test)))
        profile = replace(profile, levels=LevelCounts()) + tested.profile if trains_on_test else profile

    with_missing = frozenset().union(*(each.profiled.profile.with_missing for each in assignments))
    trained = [each for each in assignments if not each.rule.is_test]
    training = reduce(add, (summarize_training(each, schema, with_missing) for each in trained))
    cell_counts = np.concatenate(
        [training.cell_counts, *(each.cell_counts() for each in assignments if each.rule.is_test)]
    )
    _check_split(schema, assignment, cell_counts.sum(axis=0))
    terms = [_sparse_term(profile)] if found.table.sources[0].is_sparse else []
    crowded = [c.name for c in encoder.categorical if not c.is_counted and c.name not in roles.hash]
    encoder, notes = learn(encoder, [*schema.terms, *terms], training, roles, commonest_levels(trained, crowded, roles))
    if imputed := [name for name in encoder.fills if name in with_missing]:
        notes.append(f"Filled missing values of {listed(imputed)} with the training mean.")
    if len(encoder.design.classes) == 2:
        encoder = encoder.changed(positive=positive_label(found, targets[0], roles.positive))
    elif roles.positive is not None and not encoder.is_multilabel:
        raise InputError("--positive needs a target with two classes. Leave it out.")
    if unsplit := assignment.rule.split.unsplit:
        rare = listed([encoder.design.classes[index] for index in unsplit])
        notes.append(f"No row of {rare} is tested, since none would be left to train on.")
    dataset = _dataset(assignments, encoder, encoder.design, cell_counts, [*schema.notes, *notes])
    files = assignment.files if found.cache.is_incremental and files_at_once(dataset.rows) else ()
    rows = replace(
        dataset.rows, cache=found.cache, files=tuple(files), terms=roles.terms, clusters=tuple(roles.cluster)
    )
    return replace(dataset, rows=rows)


def labelled_rows(table: Table, model: Model) -> Dataset:
    """New rows, encoded as the model's were, all in the test part."""
    encoder, notes = model.encoder, [*table.notes]
    if is_weightless := encoder.weight is not None and encoder.weight not in table.types:
        notes.append(f"There is no column {encoder.weight!r}, so every row has weight 1.")
    reading = encoder.changed(weight=None) if is_weightless else encoder
    found = _profile_new_rows(table, Parser.for_new_rows(reading, table.options), thorough=encoder.missing == "drop")
    found = replace(found, parser=replace(found.parser, unprofiled=frozenset()))  # the model has every mean
    _check_labels(found, encoder)
    assignment = SplitAssignment(found, SplitRule(Split(), _classes(encoder), is_test=True))
    return _dataset([assignment], encoder, model.design, assignment.cell_counts(), notes)


def unlabelled_rows(table: Table, model: Model) -> Dataset:
    """For drift, which needs no offset or exposure either: they may come as late as the labels."""
    return labelled_rows(table, replace(model, encoder=model.encoder.changed(targets=(), offset=None, exposure=None)))


def _profile_new_rows(table: Table, parser: Parser, thorough: bool) -> ProfiledTable:
    """Their levels are counted only to tell of unseen ones, so they may be any number."""
    try:
        return profile_table(table, parser, thorough)
    except LevelLimitError as error:
        uncounted = parser.encoder.without_counts([error.column])
    return _profile_new_rows(table, replace(parser, encoder=uncounted), thorough)


def unseen_notes(unseen: Mapping[str, int]) -> list[str]:
    return [
        f"Gave the mean effect of {name!r} to {counted(rows, 'row')} with a level unseen in training."
        for name, rows in unseen.items()
        if rows
    ]


def header_notes(count: int) -> list[str]:
    return [f"Skipped {counted(count, 'repeat')} of the header."] if count else []


def level_notes(schema: Schema, dataset: Dataset) -> list[str]:
    """How many levels each column has, and which entities the split has on both sides."""
    profile, split, roles = schema.profiled.profile, dataset.rows.split, schema.roles
    sizes = {column.name: len(column.levels) for column in dataset.rows.design.categorical}
    notes = [f"Levels: {listed(list(sizes), 50, lambda name: f'{name!r} {sizes[name]:,}')}."] if sizes else []
    if roles.group is None and roles.time is None and (split.test_size or split.folds > 1):
        counts = {name: (len(levels), levels.total()) for name, levels in profile.levels.items()} | dict(
            schema.distinct
        )
        notes += [
            f"Rows with the same {name!r} are on both sides of the split. If the model will meet new ones, give "
            f"--group {shlex.quote(name)} for honest scores."
            for name, (distinct, rows) in counts.items()
            if distinct < UNIQUE_SHARE * rows and (is_entity(name) or distinct > MANY_LEVELS) and distinct > 2
        ]
    return notes


def _dataset(
    assignments: Sequence[SplitAssignment],
    encoder: Encoder,
    design: DesignInfo,
    cell_counts: Ints,
    notes: Sequence[str],
) -> Dataset:
    profiles = [assignment.profiled.profile for assignment in assignments]
    partitions = [partition for assignment in assignments for partition in assignment.blocks(design, encoder.targets)]
    nbytes = max(sum(profile.nbytes for profile in profiles), 8 * int(cell_counts.sum()) * len(encoder.design.dense))
    if nbytes < SMALL_SHARE * engine.memory_limit():
        partitions = [replace(partition, in_memory=False) for partition in partitions]
    rows = Rows(tuple(partitions), encoder.design, cell_counts, assignments[0].rule.split)
    rows = replace(rows, is_weighted=encoder.weight is not None, has_exposure=encoder.exposure is not None)

    unlabelled, incomplete = sum(t.unlabelled for t in profiles), sum(t.incomplete for t in profiles)
    dropped = {"without a target": unlabelled, "with a missing value": incomplete}
    unseen: Counter[str] = Counter()
    for column in design.categorical:
        found = [profile.levels[column.name] for profile in profiles if column.name in profile.levels]
        if found and cell_counts[:, -1].any():  # only test rows can have a level that training lacks
            known = column.slot_of_value()
            unseen[column.name] = sum(n for levels in found for level, n in levels.items() if level not in known)
    counts = {
        "read": int(cell_counts.sum()) + unlabelled + incomplete,
        "train": int(cell_counts[:, :-1].sum()),
        "test": int(cell_counts[:, -1].sum()),
        "dropped": unlabelled + incomplete,
    }
    drops = [f"Dropped {counted(count, 'row')} {why}." for why, count in dropped.items() if count]
    headers = header_notes(sum(profile.headers for profile in profiles))
    return Dataset(rows, encoder, counts, (*notes, *headers, *drops, *unseen_notes(unseen)), +unseen, unlabelled)


def _classes(encoder: Encoder) -> TargetColumn | None:
    return encoder.targets[0] if encoder.design.classes else None


def _targets(schema: Schema, as_classes: bool) -> tuple[TargetColumn, ...]:
    targets = schema.targets
    for target in targets:
        if not as_classes and target.kind == "text":
            examples = f", such as {listed(target.labels[:3])}" if target.labels else ""
            raise InputError(
                f"The target {target.name!r} holds text{examples}, and this model needs numbers. Choose "
                "--model logistic or lda."
            )
        if as_classes and not target.labels:
            raise InputError(
                f"The target {target.name!r} has over {MOST_CLASSES:,} different values, the limit for classes. "
                "Choose another --target, or --model linear for numbers."
            )
        if as_classes and target.kind == "float" and max(abs(float(label)) for label in target.labels) >= 2**53:
            raise InputError(f"The labels of {target.name!r} are too large to tell apart. Store them as text.")
    if not as_classes:
        return tuple(target.changed(labels=()) for target in targets)
    if len(targets) == 1:
        return targets
    return tuple(_one_of_several(schema, target) for target in targets)


def _one_of_several(schema: Schema, target: TargetColumn) -> TargetColumn:
    """With its labels in the order negative, positive."""
    if len(target.labels) != 2:
        raise InputError(
            f"Each of several class targets needs two values, and {target.name!r} has {len(target.labels)}: "
            f"{listed(target.labels)}. Train on it alone, or leave it out of --target."
        )
    index = positive_label(schema.profiled, target, schema.roles.positive)
    return target.changed(labels=(target.labels[1 - index], target.labels[index]))


def _sparse_term(profile: Profile) -> SparseColumns:
    (first, last), used = profile.sparse, profile.sparse_indices
    width, numbers = max(last - first + 1, 1), []
    if used is not None and width > max(FEW_SPARSE_COLUMNS, 2 * len(used)):
        width, numbers = len(used), (used - first).tolist()
    if width > MOST_SPARSE_COLUMNS:
        raise InputError(f"The data has {width:,} sparse columns; the limit is {MOST_SPARSE_COLUMNS:,}. Drop some.")
    return SparseColumns(count=width, start=first, used=tuple(numbers))


def _with_every_class(assignment: SplitAssignment) -> SplitAssignment:
    if not assignment.is_by_position or not assignment.rule.split.test_size:
        return assignment
    absent = np.flatnonzero(assignment.cell_counts()[:, :-1].sum(axis=(0, 1)) == 0)
    return replace(
        assignment, rule=replace(assignment.rule, split=replace(assignment.rule.split, unsplit=tuple(absent.tolist())))
    )


def _check_split(schema: Schema, assignment: SplitAssignment, counts: Ints) -> None:
    """Groups and times can be too few, or too uneven, for every part to get rows."""
    column, split, classes = schema.roles.time or schema.roles.group, assignment.rule.split, assignment.rule.classes
    if assignment.is_by_position:
        return
    if not counts[: split.parts if split.test_size else split.folds].sum(axis=1).all():
        raise InputError(
            f"Column {column!r} has too few different values to give rows to every part of the split. Lower --cv, "
            "change --test-size or --seed, or give test data with --test."
        )
    if classes is not None and not (trained := counts[:-1].sum(axis=0)).all():
        raise InputError(
            f"Split by {column!r}, label {classes.labels[int(trained.argmin())]!r} occurs only in test rows. "
            "Remove its rows, or change --test-size or --seed."
        )


def _check_labels(found: ProfiledTable, encoder: Encoder) -> None:
    location = found.table.sources[0].location if len(found.table.sources) == 1 else "The test data"
    for target, counts in zip(encoder.targets, found.profile.total.labels, strict=True):
        if target.labels and (counts is None or counts.keys() - set(target.labels)):
            new = sorted((counts or {}).keys() - set(target.labels))
            shown = listed([int(n) if isinstance(n, float) and n.is_integer() else n for n in new]) or "many"
            raise InputError(
                f"{location} has labels in {target.name!r} that training never saw: {shown}. Remove those rows, "
                f"or train with them; the known labels are {listed(target.labels)}."
            )
