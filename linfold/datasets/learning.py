"""What an encoder learns from the training rows: levels, pools, means and the positive labels."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from operator import add

import numpy as np

from linfold.core.design.design_info import in_storage_order
from linfold.core.design.encoder import Encoder, LevelColumn, TargetColumn
from linfold.core.design.terms import POOLED_LEVEL, AnyTerm, Missing, Number
from linfold.core.design.terms.term import Commonest, TrainingColumns
from linfold.core.engine.keyed import Keyed
from linfold.core.storage.cache import Codec
from linfold.core.storage.records import Record
from linfold.core.summaries.histogram import KNOT_VALUES, Histogram
from linfold.core.summaries.level_counts import LevelCounts
from linfold.core.types import Floats, Ints, Label
from linfold.datasets.cells.text import NUMBER_MARKERS
from linfold.datasets.encode import label_indices
from linfold.datasets.schema.inference import Schema
from linfold.datasets.schema.parser import ParsedRows
from linfold.datasets.schema.profile import count_levels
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
    levels: LevelCounts = field(default_factory=LevelCounts)
    sums: Keyed[str, Floats] = field(default_factory=Keyed)
    """For each numeric column: the weighted sum and the weight of its values, and how many are missing."""
    histograms: Keyed[str, Histogram] = field(default_factory=Keyed)

    def __add__(self, other: TrainingProfile) -> TrainingProfile:
        levels = self.levels + other.levels
        counts = self.cell_counts + other.cell_counts
        return TrainingProfile(counts, levels, self.sums + other.sums, self.histograms + other.histograms)


def summarize_training(assignment: SplitAssignment, schema: Schema, incomplete: frozenset[str]) -> TrainingProfile:
    """From the profile where that is enough, or else from a second pass over the columns in question."""
    profiled, split, levels = assignment.profiled, assignment.rule.split, assignment.profiled.profile.levels
    all_numbers = frozenset(column.name for column in profiled.parser.encoder.numbers)
    # The fit gives the mean of a column that has a slope of its own, should new rows need it.
    wanted = incomplete | all_numbers - {term.of for term in schema.terms if isinstance(term, Number)}
    quantiles = sorted({name for term in schema.terms for name in term.quantile_inputs})
    rarest = min((min(counts.values()) for counts in levels.values() if counts), default=np.inf)
    needs_counts = bool(levels) and (schema.roles.pools or schema.roles.formula)
    # A level with many rows is all but certain to have some in training.
    levels_are_known = not split.test_size or (not needs_counts and split.test_size**rarest < NEGLIGIBLE_CHANCE)
    is_incremental = profiled.cache.is_incremental
    if assignment.is_by_position and levels_are_known and not (wanted or quantiles or is_incremental):
        return TrainingProfile(tuple(assignment.cell_counts()), levels)
    summed = all_numbers if is_incremental else wanted  # a later file may have missing values in any
    summarize = partial(_summarize, (split.parts, assignment.counts.shape[1]), sorted(summed), quantiles)
    labels = split.labels or (None,)
    codec = Codec("profile training rows", partial(_pack, labels), partial(_unpack, labels))
    partitions = assignment.assigned(profiled.values(summed.union(quantiles)))
    files = [file.keyed(sorted(summed), *quantiles) for file in assignment.files]
    training: TrainingProfile = profiled.cache.fold(codec, files, [part.then(summarize) for part in partitions])
    return replace(training, sums=Keyed({name: sums for name, sums in training.sums.items() if name in wanted}))


def _pack(labels: Sequence[Label | None], training: TrainingProfile) -> Record:
    sums = {name: sums.tolist() for name, sums in training.sums.items()}
    histograms = {name: [h.values.tolist(), h.rows.tolist(), h.step] for name, h in training.histograms.items()}
    counts = {"labels": labels, "census": np.array(training.cell_counts), "levels": dict(training.levels)}
    return {**counts, "sums": sums, "histograms": histograms}


def _unpack(labels: Sequence[Label | None], record: Record) -> TrainingProfile:
    """Other files may have brought classes, or taken them away."""
    place = {label: index for index, label in enumerate(record["labels"])}
    cell_counts = np.pad(record["census"], ((0, 0), (0, 0), (0, 1)))[..., [place.get(label, -1) for label in labels]]
    stored = record["histograms"].items()
    return TrainingProfile(
        tuple(cell_counts),
        LevelCounts.of_stored(record["levels"]),
        Keyed({name: np.array(sums) for name, sums in record["sums"].items()}),
        Keyed({name: Histogram(np.array(v), np.array(rows), step, KNOT_VALUES) for name, (v, rows, step) in stored}),
    )


def _summarize(
    shape: tuple[int, int], summed: Sequence[str], quantiles: Sequence[str], batches: Iterable[ParsedRows]
) -> Iterator[TrainingProfile]:
    def summarize(rows: ParsedRows) -> TrainingProfile:
        assert rows.part is not None
        cells = rows.part if rows.labels is None else rows.part * shape[1] + rows.labels
        cell_counts = np.bincount(cells, minlength=shape[0] * shape[1]).reshape(shape)
        numbers = rows.numbers[:, [rows.positions[name] for name in (*summed, *quantiles)]]
        rows = replace(rows, numbers=numbers, sparse=None)[rows.part < shape[0] - 1]
        values, ranked = np.hsplit(rows.numbers, [len(summed)])
        weight, is_missing = np.ones(len(rows)) if rows.weight is None else rows.weight, np.isnan(values)
        sums = np.c_[weight @ np.where(is_missing, 0, values), weight @ ~is_missing, is_missing.sum(axis=0)]
        histograms = (Histogram.of(column, rows.weight, KNOT_VALUES) for column in ranked.T)
        by_name = Keyed(zip(summed, sums, strict=True)), Keyed(zip(quantiles, histograms, strict=True))
        return TrainingProfile((cell_counts,), count_levels(rows), *by_name)

    training = reduce(add, map(summarize, batches), TrainingProfile())
    yield replace(training, cell_counts=(sum(training.cell_counts, np.zeros(shape, np.int64)),))


def learn(
    encoder: Encoder,
    terms: Sequence[AnyTerm],
    training: TrainingProfile,
    roles: Roles,
    commonest: Mapping[str, Commonest],
) -> tuple[Encoder, list[str]]:
    """The encoder with its terms and fills, and notes on them."""
    sums = {c.name: training.sums[c.name].tolist() for c in encoder.numbers if c.name in training.sums}
    fills = {name: total / weight if weight else 0.0 for name, (total, weight, _) in sums.items()}
    flagged: dict[str, float] = {}
    for name, (_, weight, missing) in sums.items():
        # `x` and `log(x)` are missing in the same rows, so one indicator serves both.
        twins = (other for other, count in flagged.items() if count == missing and encoder.expressions)
        if missing and weight and all({*encoder.raw([name])}.isdisjoint(encoder.raw([twin])) for twin in twins):
            flagged[name] = missing
    distributions = {name: (histogram.values, histogram.rows) for name, histogram in training.histograms.items()}
    columns = TrainingColumns(training.levels, distributions, roles.min_level_count, roles.max_levels, commonest)
    learned = in_storage_order(term.learn(columns) for term in (*terms, *(Missing(of=name) for name in flagged)))
    levels = dict(training.levels) | {name: chosen.rows for name, chosen in commonest.items()}
    categorical = [_with_literals(column, levels.get(column.name, Counter())) for column in encoder.categorical]
    encoder = encoder.changed(categorical=categorical, terms=learned, fills=fills)
    pooled = {term.name: len(term.pooled) for term in encoder.design.categorical}
    pooled |= {name: chosen.pooled_levels for name, chosen in commonest.items()}
    return encoder, [
        f"Pooled {counted(n, 'rare level')} of {name!r} as {POOLED_LEVEL}." for name, n in pooled.items() if n
    ]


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
    sums = [partition.then(partial(_weigh, column, target)) for partition in found.values(numbers)]
    return found.cache.fold(codec, files, sums)


def _weigh(column: int, target: TargetColumn, batches: Iterable[ParsedRows]) -> Iterator[Floats]:
    sums = (np.bincount(label_indices(target, values.targets[column]), values.weight, 2) for values in batches)
    yield np.sum([np.zeros(2), *sums], axis=0)
