"""Which rows train, which validate and which test."""

from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property

import numpy as np

from linfold.core.jit import kernel
from linfold.core.random import Keys, key_of, mix, one_per_window, uniform
from linfold.core.types import Floats, Ints, Label

HOLDOUT_FOLDS = 5
"""Without cross-validation, the last of this many folds validates."""


@dataclass(frozen=True)
class Split:
    """Assigns rows to parts: the folds 0 to `folds` − 1, which hold the training rows, then `test`."""

    test_size: float = 0.0
    cv: int = 0
    holdout: bool = False
    """Validate on a fifth of the training rows, where `cv` is 0."""
    by_time: bool = False
    """Folds follow one another in time, and each is validated by a fit on the earlier ones only."""
    seed: int = 0
    unsplit: tuple[int, ...] = ()
    """Classes so rare that chance left them no training row. None of their rows is tested."""
    labels: tuple[Label, ...] = ()
    """The classes' own names key their draws, so that a new class moves no row of another."""

    @property
    def folds(self) -> int:
        return self.cv + self.by_time if self.cv else HOLDOUT_FOLDS if self.holdout else 1

    @property
    def test(self) -> int:
        return self.folds

    @property
    def parts(self) -> int:
        return self.folds + 1

    @property
    def validations(self) -> list[tuple[tuple[int, ...], int]]:
        """The folds that each validating fit trains on, and the fold that scores it."""
        scored = range(self.folds - (self.cv or self.holdout), self.folds)
        return [(tuple(f for f in range(k if self.by_time else self.folds) if f != k), k) for k in scored]

    def by_position(self, source: str, classes: Ints, ordinal: Ints) -> Ints:
        """Stratified parts, from each row's class and its position among that class's rows in its file.

        Each file gives each class's share to every part to within one row, and adding a file, or rows at
        the end of one, moves no other row.
        """
        names = self._label_keys if self.labels else np.arange(max([int(classes.max(initial=0)), *self.unsplit]) + 1)
        keys, picks = mix(key_of("split", self.seed, source), names), np.full(len(names), self._tested.numerator)
        picks[list(self.unsplit)] = 0
        classes = classes.astype(np.int32, copy=False)
        return _assign_parts(classes, ordinal, keys, picks, self._tested.denominator, self.folds)

    @cached_property
    def _tested(self) -> Fraction:
        return Fraction(self.test_size).limit_denominator(10**6)

    @cached_property
    def _label_keys(self) -> Keys:
        return np.concatenate([key_of(label) for label in self.labels])

    def counts_by_position(self, source: str, before: Ints, counts: Ints) -> Ints:
        """(parts, classes) counts for the `counts` rows of each class that follow `before` in a file.

        Whole periods of the pattern split evenly, so only the ends of each run need assigning; no data is read.
        """
        share, period = self._tested, self._tested.denominator * self.folds
        cell_counts = np.zeros((self.parts, len(counts)), np.int64)
        for label in np.flatnonzero(counts):
            start, end = int(before[label]), int(before[label] + counts[label])
            first = min(-(-start // period) * period, end)
            last = max(end // period * period, first)
            ends = np.r_[start:first, last:end].astype(np.int64)
            parts = self.by_position(source, np.full(len(ends), label), ends)
            cell_counts[:, label] = np.bincount(parts, minlength=self.parts)
            tested = 0 if label in self.unsplit else (last - first) // share.denominator * share.numerator
            cell_counts[: self.folds, label] += (last - first - tested) // self.folds
            cell_counts[self.test, label] += tested
        return cell_counts

    def by_group(self, groups: Keys) -> Ints:
        """Parts from a 64-bit hash of each row's group, so that a group is never split."""
        return self.by_cuts(self.time_quantiles, uniform(key_of("group", self.seed), groups))

    @property
    def time_quantiles(self) -> Floats:
        """The share of the rows that lies before each boundary between parts."""
        return np.arange(1, self.folds + 1) / self.folds * (1 - self.test_size)

    def by_cuts(self, cuts: Floats, values: Floats) -> Ints:
        """Parts from each row's value, such as its time, given those at `time_quantiles`. Ties stay together."""
        return np.searchsorted(cuts if self.test_size else cuts[:-1], values).astype(np.int32)


@kernel
def _assign_parts(classes: Ints, ordinal: Ints, keys: Keys, picks: Ints, out_of: int, folds: int) -> Ints:
    """The rows that are not tested cycle through the folds, and each cycle starts at a random fold."""
    parts = np.empty(len(classes), np.int32)
    for row, label in enumerate(classes):
        is_tested, tested_before = one_per_window(keys[label], ordinal[row], picks[label], out_of)
        if is_tested:
            parts[row] = folds
        elif folds > 1:
            cycle, place = divmod(ordinal[row] - tested_before, folds)
            parts[row] = (place + np.int64(uniform(~keys[label], cycle) * folds)) % folds
        else:
            parts[row] = 0
    return parts


@kernel
def count_off(cells: Ints, seen: Ints) -> Ints:
    """Each row's position among the rows of its cell, counting on from `seen`, which is advanced."""
    ordinal = np.empty(len(cells), np.int64)
    for row in range(len(cells)):
        ordinal[row] = seen[cells[row]]
        seen[cells[row]] += 1
    return ordinal
