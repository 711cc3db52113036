"""What an encoder learns from the training rows: levels, pools, means and the positive labels."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from operator import add

import numpy as np

from linfold.core.design.design_info import in_storage_order, number_terms
from linfold.core.design.encoder import Encoder, LevelColumn, TargetColumn
from linfold.core.design.terms import POOLED_LEVEL, AnyTerm, Levels, Missing, Polynomial, SparseColumns
from linfold.core.design.terms.term import TrainingColumns
from linfold.core.storage.cache import Codec
from linfold.core.storage.records import Record
from linfold.core.types import Floats, Ints, Label
from linfold.datasets.cells.text import NUMBER_MARKERS
from linfold.datasets.encode import label_indices
from linfold.datasets.schema.parser import ParsedRows
from linfold.datasets.schema.profile import add_levels, count_levels
from linfold.datasets.schema.profiling import ProfiledTable
from linfold.datasets.schema.roles import Roles
from linfold.datasets.splitting import SplitAssignment
from linfold.errors import InputError
from linfold.wording import counted, listed

NEGLIGIBLE_CHANCE = 1e-9


@dataclass(frozen=True, eq=False)
class TrainingProfile:
    """A summary of the training rows."""

    cell_counts: tuple[Ints, ...] = ()
    """(parts, classes) for each partition."""
    levels: dict[str, Counter[str]] = field(default_factory=dict)
    sums: dict[str, Floats] = field(default_factory=dict)
    """For each numeric column: the weighted sum and the weight of its values, and how many are missing."""

    def __add__(self, other: TrainingProfile) -> TrainingProfile:
        sums = {name: self.sums.get(name, 0) + other.sums.get(name, 0) for name in {**self.sums, **other.sums}}
        return TrainingProfile(self.cell_counts + other.cell_counts, add_levels(self.levels, other.levels), sums)  # type: ignore[arg-type]


def summarize_training(assignment: SplitAssignment, with_missing: frozenset[str], pools: bool) -> TrainingProfile:
    """From the profile where that is enough, or else from a second pass over the columns in question."""
    profiled, split, levels, wanted = (
        assignment.profiled,
        assignment.rule.split,
        assignment.profiled.profile.levels,
        with_missing,
    )
    rarest = min((min(counts.values()) for counts in levels.values() if counts), default=np.inf)
    # A level with many rows is all but certain to have some in training.
    levels_are_known = not split.test_size or (not pools and split.test_size**rarest < NEGLIGIBLE_CHANCE)
    if profiled.cache.is_incremental:
        with_missing = frozenset(
            column.name for column in profiled.parser.encoder.numbers
        )  # a later file may have some
    elif assignment.is_by_position and levels_are_known and not with_missing:
        return TrainingProfile(tuple(assignment.cell_counts()), levels)
    parser, partitions = profiled.values(with_missing)
    numbers = {c.name: index for index, c in enumerate(parser.encoder.numbers) if c.name in with_missing}
    summarize = partial(_summarize, (split.parts, assignment.counts.shape[1]), numbers)
    labels = split.labels or (None,)
    codec = Codec("profile training rows", partial(_pack, labels), partial(_unpack, labels))
    summaries = [partition.then(summarize) for partition in assignment.assigned(partitions)]
    training = profiled.cache.fold(codec, [file.keyed(sorted(with_missing)) for file in assignment.files], summaries)
    return replace(training, sums={name: sums for name, sums in training.sums.items() if name in wanted})


def _pack(labels: Sequence[Label | None], training: TrainingProfile) -> Record:
    sums = {name: sums.tolist() for name, sums in training.sums.items()}
    return {"labels": labels, "census": np.array(training.cell_counts), "levels": training.levels, "sums": sums}


def _unpack(labels: Sequence[Label | None], record: Record) -> TrainingProfile:
    """Other files may have brought classes, or taken them away."""
    place = {label: index for index, label in enumerate(record["labels"])}
    cell_counts = np.pad(record["census"], ((0, 0), (0, 0), (0, 1)))[..., [place.get(label, -1) for label in labels]]
    levels = {name: Counter(counts) for name, counts in record["levels"].items()}
    return TrainingProfile(tuple(cell_counts), levels, {name: np.array(sums) for name, sums in record["sums"].items()})


def _summarize(
    shape: tuple[int, int], numbers: dict[str, int], batches: Iterable[ParsedRows]
) -> Iterator[TrainingProfile]:
    def summarize(values: ParsedRows) -> TrainingProfile:
        assert values.part is not None
        cells = values.part if values.labels is None else values.part * shape[1] + values.labels
        cell_counts = np.bincount(cells, minlength=shape[0] * shape[1]).reshape(shape)
        is_training = values.part < shape[0] - 1
        values = replace(values, numbers=values.numbers[:, list(numbers.values())], sparse=None)[is_training]
        weight = np.ones(len(values)) if values.weight is None else values.weight
        is_missing = np.isnan(values.numbers)
        sums = np.c_[weight @ np.where(is_missing, 0, values.numbers), weight @ ~is_missing, is_missing.sum(axis=0)]
        return TrainingProfile((cell_counts,), count_levels(values), dict(zip(numbers, sums, strict=True)))

    training = reduce(add, map(summarize, batches), TrainingProfile())
    yield replace(training, cell_counts=(sum(training.cell_counts, np.zeros(shape, np.int64)),))


def learn(
    encoder: Encoder, training: TrainingProfile, roles: Roles, sparse: Sequence[SparseColumns]
) -> tuple[Encoder, list[str]]:
    """The encoder with its terms and fills, and notes on them."""
    names = [column.name for column in encoder.numbers]
    sums = {name: training.sums[name].tolist() for name in names if name in training.sums}
    fills = {name: total / weight if weight else 0.0 for name, (total, weight, _) in sums.items()}
    terms: list[AnyTerm] = [*number_terms(names), *[Polynomial(of=(*names,), degree=roles.degree)] * (roles.degree > 1)]
    terms += [Missing(of=name) for name, (_, weight, missing) in sums.items() if missing and weight]
    terms += [Levels(of=column.name, is_numeric=column.is_numeric) for column in encoder.categorical]
    columns = TrainingColumns(training.levels, roles.min_level_count, roles.max_levels)
    learned = in_storage_order(term.learn(columns) for term in (*terms, *sparse))
    categorical = [_with_literals(column, training.levels[column.name]) for column in encoder.categorical]
    encoder = encoder.changed(categorical=categorical, terms=learned, fills=fills)
    pooling = (term for term in encoder.design.categorical if term.pooled)
    notes = [f"Pooled {counted(len(t.pooled), 'rare level')} of {t.name!r} as {POOLED_LEVEL}." for t in pooling]
    return encoder, notes + [f"Filled missing values of {listed(list(fills))} with the training mean."] * bool(fills)


def _with_literals(column: LevelColumn, levels: Counter[str]) -> LevelColumn:
    """A level such as NA, from a format with nulls of its own, stays one when new rows come as text."""
    return column.changed(literals=[cell for cell in NUMBER_MARKERS if cell in levels]) if column.is_literal else column


def find_label(labels: Sequence[Label], wanted: Label) -> int:
    """The position of a label, given as itself or as text."""
    spellings = [str(label) for label in labels]
    if str(wanted) in spellings:
        return spellings.index(str(wanted))
    if not isinstance(labels[0], str):
        text = str(wanted).strip().lower()
        number = {"true": "1", "false": "0"}.get(text, text)
        for index, label in enumerate(labels):
            if number.lstrip("+-").replace(".", "", 1).isdecimal() and float(number) == label:
                return index
    raise InputError(f"There is no label {wanted!r}. The labels are {listed(labels, 30)}.")


_TRUE_LIKE = ("1", "1.0", "true", "yes", "y", "t")


def positive_label(found: ProfiledTable, target: TargetColumn, wanted: Label | None) -> int:
    """The one asked for, else the true-like one, else the rarer. No split has a say, so a refit keeps it."""
    if wanted is not None:
        return find_label(target.labels, wanted)
    true_like = [index for index, label in enumerate(target.labels) if str(label).lower() in _TRUE_LIKE]
    if len(true_like) == 1:
        return true_like[0]
    first, second = _label_weights(found, target)
    return int(second <= first * (1 + 1e-12))  # the order of summing must not break a tie


def _label_weights(found: ProfiledTable, target: TargetColumn) -> Floats:
    """From the profile's counts, or with weights from a pass over the few columns that it read."""
    column = [column.name for column in found.parser.encoder.targets].index(target.name)
    if found.parser.encoder.weight is None:
        counts = found.profile.total.labels[column]
        assert counts is not None
        return np.array([counts[label] for label in target.labels], np.float64)
    files = [file.keyed("label weights", column, target.labels) for file in found.files]
    codec = Codec[Floats]("profile", lambda weights: {"weights": weights}, lambda record: record["weights"])
    numbers = None if found.parser.encoder.missing == "drop" else frozenset[str]()
    sums = [partition.then(partial(_weigh, column, target)) for partition in found.values(numbers)[1]]
    return found.cache.fold(codec, files, sums)


def _weigh(column: int, target: TargetColumn, batches: Iterable[ParsedRows]) -> Iterator[Floats]:
    sums = (np.bincount(label_indices(target, values.targets[column]), values.weight, 2) for values in batches)
    yield np.sum([np.zeros(2), *sums], axis=0)
