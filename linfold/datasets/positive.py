"""Which of a target's two labels is the positive one."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import partial

import numpy as np

from linfold.core.design.encoder import TargetColumn
from linfold.core.storage.cache import Codec
from linfold.core.types import Floats, Label
from linfold.datasets.encode import label_indices
from linfold.datasets.learning import find_label
from linfold.datasets.survey import Survey
from linfold.datasets.values import Values

_TRUE_LIKE = ("1", "1.0", "true", "yes", "y", "t")


def positive_label(found: Survey, target: TargetColumn, wanted: Label | None) -> int:
    """The one asked for, else the true-like one, else the rarer. No split has a say, so a refit keeps it."""
    if wanted is not None:
        return find_label(target.labels, wanted)
    true_like = [index for index, label in enumerate(target.labels) if str(label).lower() in _TRUE_LIKE]
    if len(true_like) == 1:
        return true_like[0]
    first, second = _label_weights(found, target)
    return int(second <= first * (1 + 1e-12))  # the order of summing must not break a tie


def _label_weights(found: Survey, target: TargetColumn) -> Floats:
    """From the profile's counts, or with weights from a pass over the few columns that it read."""
    column = [own.name for own in found.extractor.encoder.targets].index(target.name)
    if found.extractor.encoder.weight is None:
        counts = found.tally.total.labels[column]
        assert counts is not None
        return np.array([counts[label] for label in target.labels], np.float64)
    files = [file.keyed("label weights", column, target.labels) for file in found.files]
    codec = Codec[Floats]("profile", lambda weights: {"weights": weights}, lambda record: record["weights"])
    numbers = None if found.extractor.encoder.missing == "drop" else frozenset[str]()
    sums = [partition.then(partial(_weigh, column, target)) for partition in found.values(numbers)[1]]
    return found.cache.fold(codec, files, sums)


def _weigh(column: int, target: TargetColumn, batches: Iterable[Values]) -> Iterator[Floats]:
    sums = (np.bincount(label_indices(target, values.targets[column]), values.weight, 2) for values in batches)
    yield np.sum([np.zeros(2), *sums], axis=0)
