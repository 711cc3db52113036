"""What an encoder learns from the training rows: levels, pools, means and the positive labels."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from operator import add

import numpy as np

from linfold.core.layout import MANY_LEVELS
from linfold.core.model.encoder import MISSING_LEVEL, POOLED_LEVEL, Encoder, LevelColumn, NumberColumn
from linfold.core.records import Record
from linfold.core.types import Floats, Ints, Label
from linfold.datasets.dealing import Dealer
from linfold.datasets.ledger import Step
from linfold.datasets.roles import Roles
from linfold.datasets.tally import add_levels, count_levels
from linfold.datasets.values import Values
from linfold.errors import InputError
from linfold.wording import counted, listed

NEGLIGIBLE_CHANCE = 1e-9


@dataclass(frozen=True, eq=False)
class Training:
    """A summary of the training rows."""

    census: tuple[Ints, ...] = ()
    """(parts, classes) for each partition."""
    levels: dict[str, Counter[str]] = field(default_factory=dict)
    sums: dict[str, Floats] = field(default_factory=dict)
    """For each numeric column: the weighted sum and the weight of its values, and how many are missing."""

    def __add__(self, other: Training) -> Training:
        sums = {name: self.sums.get(name, 0) + other.sums.get(name, 0) for name in {**self.sums, **other.sums}}
        return Training(self.census + other.census, add_levels(self.levels, other.levels), sums)  # type: ignore[arg-type]


def summarize_training(dealer: Dealer, holes: frozenset[str], pools: bool) -> Training:
    """From the profile where that is enough, or else from a second pass over the columns in question."""
    survey, split, levels, wanted = dealer.survey, dealer.rule.split, dealer.survey.tally.levels, holes
    rarest = min((min(counts.values()) for counts in levels.values() if counts), default=np.inf)
    # A level with many rows is all but certain to have some in training.
    levels_are_known = not split.test_size or (not pools and split.test_size**rarest < NEGLIGIBLE_CHANCE)
    if survey.ledger.by_file:
        holes = frozenset(column.name for column in survey.extractor.encoder.numbers)  # a later file may have some
    elif dealer.is_by_position and levels_are_known and not holes:
        return Training(tuple(dealer.census()), levels)
    extractor, partitions = survey.values(holes)
    numbers = {c.name: index for index, c in enumerate(extractor.encoder.numbers) if c.name in holes}
    summarize = partial(_summarize, (split.parts, dealer.counts.shape[1]), numbers)
    labels = split.labels or (None,)
    step = Step(
        "profile training rows",
        lambda span: (dealer.key(span), sorted(holes)),
        partial(_pack, labels),
        partial(_unpack, labels),
    )
    summaries = [partition.then(summarize) for partition in dealer.dealt(partitions)]
    training = survey.ledger.fold(step, survey.table, survey.sources, summaries)
    return replace(training, sums={name: sums for name, sums in training.sums.items() if name in wanted})


def _pack(labels: Sequence[Label | None], training: Training) -> Record:
    sums = {name: sums.tolist() for name, sums in training.sums.items()}
    return {"labels": labels, "census": np.array(training.census), "levels": training.levels, "sums": sums}


def _unpack(labels: Sequence[Label | None], record: Record) -> Training:
    """Other files may have brought classes, or taken them away."""
    place = {label: index for index, label in enumerate(record["labels"])}
    census = np.pad(record["census"], ((0, 0), (0, 0), (0, 1)))[..., [place.get(label, -1) for label in labels]]
    levels = {name: Counter(counts) for name, counts in record["levels"].items()}
    return Training(tuple(census), levels, {name: np.array(sums) for name, sums in record["sums"].items()})


def _summarize(shape: tuple[int, int], numbers: dict[str, int], batches: Iterable[Values]) -> Iterator[Training]:
    def summarize(values: Values) -> Training:
        assert values.part is not None
        cells = values.part if values.labels is None else values.part * shape[1] + values.labels
        census = np.bincount(cells, minlength=shape[0] * shape[1]).reshape(shape)
        is_training = values.part < shape[0] - 1
        values = replace(values, numbers=values.numbers[:, list(numbers.values())], sparse=None)[is_training]
        weight = np.ones(len(values)) if values.weight is None else values.weight
        is_missing = np.isnan(values.numbers)
        sums = np.c_[weight @ np.where(is_missing, 0, values.numbers), weight @ ~is_missing, is_missing.sum(axis=0)]
        return Training((census,), count_levels(values), dict(zip(numbers, sums, strict=True)))

    training = reduce(add, map(summarize, batches), Training())
    yield replace(training, census=(sum(training.census, np.zeros(shape, np.int64)),))


def learn(encoder: Encoder, training: Training, roles: Roles) -> tuple[Encoder, list[str]]:
    """The encoder with its levels and fills, and notes on them."""
    numbers = [_filled(column, training.sums.get(column.name)) for column in encoder.numbers]
    levels = [_with_levels(column, training.levels[column.name], roles) for column in encoder.categorical]
    notes = [
        f"Pooled {counted(len(c.pooled), 'rare level')} of {c.name!r} as {POOLED_LEVEL}." for c in levels if c.pooled
    ]
    if imputed := [column.name for column in numbers if column.fill is not None]:
        notes.append(f"Filled missing values of {listed(imputed)} with the training mean.")
    levels.sort(key=lambda column: max(len(column.levels), MANY_LEVELS))  # solvers eliminate the last one cheaply
    return encoder.changed(numbers=numbers, categorical=levels), notes


def _filled(column: NumberColumn, sums: Floats | None) -> NumberColumn:
    if sums is None:
        return column
    total, weight, missing = map(float, sums)
    return column.changed(fill=total / weight if weight else 0.0, indicator=bool(missing and weight))


def _with_levels(column: LevelColumn, counts: Counter[str], roles: Roles) -> LevelColumn:
    def position(level: str) -> tuple[bool, float, str]:
        is_number = column.is_numeric and level.removeprefix("-").replace(".", "", 1).isdecimal()
        return level in (MISSING_LEVEL, POOLED_LEVEL), float(level) if is_number else np.inf, level

    commonest = sorted(counts, key=lambda level: (-counts[level], level))
    kept = [level for level in commonest if counts[level] >= (roles.min_level_count or 0)][: roles.max_levels]
    pooled = sorted(commonest[len(kept) :])
    levels = {*kept, POOLED_LEVEL} if pooled else kept
    return column.changed(levels=sorted(levels, key=position), pooled=pooled)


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
