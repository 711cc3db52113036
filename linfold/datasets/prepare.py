"""From a profiled table to rows that a model can be fitted to or scored on."""

from __future__ import annotations

import shlex
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from operator import add

import numpy as np

from linfold.core import engine
from linfold.core.design.design_info import MANY_LEVELS, DesignInfo
from linfold.core.design.encoder import Encoder, TargetColumn
from linfold.core.design.terms import SparseColumns
from linfold.core.model.model import Model
from linfold.core.rows import Rows
from linfold.core.selection.split import Split
from linfold.core.summaries.incremental import files_at_once
from linfold.core.types import Ints
from linfold.datasets.dealing import Dealer, Rule
from linfold.datasets.identifiers import UNIQUE_SHARE, is_entity
from linfold.datasets.learning import learn, summarize_training
from linfold.datasets.positive import positive_label
from linfold.datasets.profile import Profile
from linfold.datasets.survey import Survey, survey
from linfold.datasets.table import Table
from linfold.datasets.tally import MOST_CLASSES, Tally
from linfold.datasets.values import Extractor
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


def prepare(
    profile: Profile, split: Split, as_classes: bool, test: Table | None = None, trains_on_test: bool = False
) -> Dataset:
    """Deal the rows, and learn the encoding from those that train. `test` takes the place of a hold-out.

    This reads nothing, unless means, pools, rare levels or a split by group or time need a second profile.
    """
    found, roles = profile.survey, profile.roles
    targets = _targets(profile, as_classes)
    encoder, tally = found.extractor.encoder.changed(targets=targets), found.tally
    # One more file may turn the labels from integers into floats, which must not move any row.
    labels = tuple(label if isinstance(label, str) else float(label) for label in encoder.layout.classes)
    split = replace(split, labels=labels, test_size=split.test_size if test is None else 0.0)
    cuts = None if roles.time is None else found.tally.timeline.cuts(split.time_quantiles)
    dealer = _with_every_class(Dealer(found, Rule(split, _classes(encoder), cuts)))
    dealers = [dealer]
    if test is not None:
        tested = survey(test, Extractor(encoder, found.extractor.na_values), thorough=True)
        _check_labels(tested, encoder)
        dealers.append(Dealer(tested, replace(dealer.rule, is_test=not trains_on_test)))
        tally = tally + tested.tally if trains_on_test else tally

    holes = frozenset().union(*(each.survey.tally.holes for each in dealers))
    pools = bool(roles.min_level_count or roles.max_levels)
    training = reduce(add, (summarize_training(each, holes, pools) for each in dealers if not each.rule.is_test))
    census = np.concatenate([training.census, *(each.census() for each in dealers if each.rule.is_test)])
    _check_split(profile, dealer, census.sum(axis=0))
    encoder, notes = learn(encoder, training, roles, [_sparse_term(tally)] if found.table.sources[0].is_sparse else [])
    if len(encoder.layout.classes) == 2:
        encoder = encoder.changed(positive=positive_label(found, targets[0], roles.positive))
    elif roles.positive is not None and not encoder.is_multilabel:
        raise InputError("--positive needs a target with two classes. Leave it out.")
    if unsplit := dealer.rule.split.unsplit:
        rare = listed([encoder.layout.classes[index] for index in unsplit])
        notes.append(f"No row of {rare} is tested, since none would be left to train on.")
    dataset = _dataset(dealers, encoder, encoder.layout, census, [*profile.notes, *notes])
    files = dealer.files if found.cache.is_incremental and files_at_once(dataset.rows) else ()
    return replace(dataset, rows=replace(dataset.rows, cache=found.cache, files=tuple(files)))


def labelled_rows(table: Table, model: Model) -> Dataset:
    """New rows, encoded as the model's were, all in the test part."""
    encoder, notes = model.encoder, [*table.notes]
    if is_weightless := encoder.weight is not None and encoder.weight not in table.types:
        notes.append(f"There is no column {encoder.weight!r}, so every row has weight 1.")
    reading = encoder.changed(weight=None) if is_weightless else encoder
    found = survey(table, Extractor.for_new_rows(reading, table.options), thorough=encoder.missing == "drop")
    found = replace(found, extractor=replace(found.extractor, unprofiled=frozenset()))  # the model has every mean
    _check_labels(found, encoder)
    dealer = Dealer(found, Rule(Split(), _classes(encoder), is_test=True))
    return _dataset([dealer], encoder, model.design, dealer.census(), notes)


def unseen_notes(unseen: Mapping[str, int]) -> list[str]:
    return [
        f"Gave the mean effect of {name!r} to {counted(rows, 'row')} with a level unseen in training."
        for name, rows in unseen.items()
        if rows
    ]


def header_notes(count: int) -> list[str]:
    return [f"Skipped {counted(count, 'repeat')} of the header."] if count else []


def level_notes(profile: Profile, dataset: Dataset) -> list[str]:
    """How many levels each column has, and which entities the split has on both sides."""
    tally, split, roles = profile.survey.tally, dataset.rows.split, profile.roles
    sizes = {column.name: len(column.levels) for column in dataset.rows.layout.categorical}
    notes = [f"Levels: {listed(list(sizes), 50, lambda name: f'{name!r} {sizes[name]:,}')}."] if sizes else []
    if roles.group is None and roles.time is None and (split.test_size or split.folds > 1):
        counts = {name: (len(levels), levels.total()) for name, levels in tally.levels.items()} | dict(profile.distinct)
        notes += [
            f"Rows with the same {name!r} are on both sides of the split. If the model will meet new ones, give "
            f"--group {shlex.quote(name)} for honest scores."
            for name, (distinct, rows) in counts.items()
            if distinct < UNIQUE_SHARE * rows and (is_entity(name) or distinct > MANY_LEVELS) and distinct > 2
        ]
    return notes


def _dataset(
    dealers: Sequence[Dealer], encoder: Encoder, design: DesignInfo, census: Ints, notes: Sequence[str]
) -> Dataset:
    tallies = [dealer.survey.tally for dealer in dealers]
    partitions = [partition for dealer in dealers for partition in dealer.blocks(design, encoder.targets)]
    nbytes = max(sum(tally.nbytes for tally in tallies), 8 * int(census.sum()) * len(encoder.layout.dense))
    if nbytes < SMALL_SHARE * engine.memory_limit():
        partitions = [replace(partition, in_memory=False) for partition in partitions]
    rows = Rows(tuple(partitions), encoder.layout, census, dealers[0].rule.split)
    rows = replace(rows, is_weighted=encoder.weight is not None, has_exposure=encoder.exposure is not None)

    unlabelled, incomplete = sum(t.unlabelled for t in tallies), sum(t.incomplete for t in tallies)
    dropped = {"without a target": unlabelled, "with a missing value": incomplete}
    unseen: Counter[str] = Counter()
    for column in design.categorical:
        known = column.slot_of_value()
        unseen[column.name] = sum(
            n for t in tallies for level, n in t.levels[column.name].items() if level not in known
        )
    counts = {
        "read": int(census.sum()) + unlabelled + incomplete,
        "train": int(census[:, :-1].sum()),
        "test": int(census[:, -1].sum()),
        "dropped": unlabelled + incomplete,
    }
    drops = [f"Dropped {counted(count, 'row')} {why}." for why, count in dropped.items() if count]
    headers = header_notes(sum(tally.headers for tally in tallies))
    return Dataset(rows, encoder, counts, (*notes, *headers, *drops, *unseen_notes(unseen)), +unseen)


def _classes(encoder: Encoder) -> TargetColumn | None:
    return encoder.targets[0] if encoder.layout.classes else None


def _targets(profile: Profile, as_classes: bool) -> tuple[TargetColumn, ...]:
    targets = profile.targets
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
    return tuple(_one_of_several(profile, target) for target in targets)


def _one_of_several(profile: Profile, target: TargetColumn) -> TargetColumn:
    """With its labels in the order negative, positive."""
    if len(target.labels) != 2:
        raise InputError(
            f"Each of several class targets needs two values, and {target.name!r} has {len(target.labels)}: "
            f"{listed(target.labels)}. Train on it alone, or leave it out of --target."
        )
    index = positive_label(profile.survey, target, profile.roles.positive)
    return target.changed(labels=(target.labels[1 - index], target.labels[index]))


def _sparse_term(tally: Tally) -> SparseColumns:
    (first, last), used = tally.sparse, tally.sparse_indices
    width, numbers = max(last - first + 1, 1), []
    if used is not None and width > max(FEW_SPARSE_COLUMNS, 2 * len(used)):
        width, numbers = len(used), (used - first).tolist()
    if width > MOST_SPARSE_COLUMNS:
        raise InputError(f"The data has {width:,} sparse columns; the limit is {MOST_SPARSE_COLUMNS:,}. Drop some.")
    return SparseColumns(count=width, start=first, used=tuple(numbers))


def _with_every_class(dealer: Dealer) -> Dealer:
    if not dealer.is_by_position or not dealer.rule.split.test_size:
        return dealer
    absent = np.flatnonzero(dealer.census()[:, :-1].sum(axis=(0, 1)) == 0)
    return replace(dealer, rule=replace(dealer.rule, split=replace(dealer.rule.split, unsplit=tuple(absent.tolist()))))


def _check_split(profile: Profile, dealer: Dealer, counts: Ints) -> None:
    """Groups and times can be too few, or too uneven, for every part to get rows."""
    column, split, classes = profile.roles.time or profile.roles.group, dealer.rule.split, dealer.rule.classes
    if dealer.is_by_position:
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


def _check_labels(found: Survey, encoder: Encoder) -> None:
    location = found.table.sources[0].location if len(found.table.sources) == 1 else "The test data"
    for target, counts in zip(encoder.targets, found.tally.total.labels, strict=True):
        if target.labels and (counts is None or counts.keys() - set(target.labels)):
            new = sorted((counts or {}).keys() - set(target.labels))
            shown = listed([int(n) if isinstance(n, float) and n.is_integer() else n for n in new]) or "many"
            raise InputError(
                f"{location} has labels in {target.name!r} that training never saw: {shown}. Remove those rows, "
                f"or train with them; the known labels are {listed(target.labels)}."
            )
