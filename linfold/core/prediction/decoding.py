"""From the margins of a code's columns to classes and their probabilities."""

from functools import cached_property

import numpy as np
from scipy.special import expit

from linfold.core.jit import kernel
from linfold.core.losses.elementary import exp_of_negative, log1p_of_fraction
from linfold.core.recipe import Decoding
from linfold.core.types import Floats, Ints

_HAMMING, _EUCLIDEAN, _LOSS, _ODDS, _MARGIN = range(5)
TIE_BREAK = 5
"""Summed margins move a score by less than one over this, which cannot overturn half a vote."""
COUPLING_ROUNDS = 12


class Decoder:
    """Margins are (rows, columns) log-odds of each column's +1 outcome."""

    def __init__(self, code: Ints) -> None:
        self.code = code
        classes, columns = np.nonzero(code)
        self.starts = np.searchsorted(classes, np.arange(len(code) + 1)).astype(np.uint64)
        # Where each class finds its cost, among those of all +1 outcomes followed by those of all −1 outcomes.
        self.entries = (columns + code.shape[1] * (code[classes, columns] < 0)).astype(np.uint32)
        self.used = np.count_nonzero(code, axis=1)
        self.is_one_vs_rest = bool(code.shape[0] == code.shape[1] and (code == 2 * np.eye(len(code)) - 1).all())

    def distances(self, margins: Floats, decoding: Decoding) -> Floats:
        """(rows, classes). A 0 in a word adds ½ to Hamming's and 1 to the squared Euclidean distance.

        Euclidean distance is to the expected sign, 2p − 1. The loss is the mean logistic loss of a class's
        own columns.
        """
        unused = self.code.shape[1] - self.used
        if decoding == "hamming":
            return self._summed(margins, _HAMMING) + unused / 2  # type: ignore[no-any-return]
        if decoding == "euclidean":
            return self._summed(margins, _EUCLIDEAN) + unused  # type: ignore[no-any-return]
        return self._summed(margins, _LOSS) / self.used  # type: ignore[no-any-return]

    def scores(self, margins: Floats, decoding: Decoding) -> Floats:
        """Higher for nearer classes. Hamming's ties go to the class with the larger summed margin."""
        if self.is_one_vs_rest:
            return margins  # every decoding picks the largest
        scores = -self.distances(margins, decoding)
        if decoding == "hamming":
            summed = self._summed(margins, _MARGIN)
            scores += summed / (TIE_BREAK * (np.abs(summed) + 1))
        return scores

    def nearest(self, margins: Floats, decoding: Decoding) -> Ints:
        """The class with the highest score. Only rows with a tie need theirs worked out."""
        if decoding != "hamming" or self.is_one_vs_rest:
            return np.asarray(self.scores(margins, decoding).argmax(axis=1))
        distances = self.distances(margins, decoding)
        first: Ints = distances.argmin(axis=1)
        tied = np.flatnonzero(first != len(self.code) - 1 - distances[:, ::-1].argmin(axis=1))
        first[tied] = self.scores(margins[tied], decoding).argmax(axis=1)
        return first

    def probabilities(self, margins: Floats) -> Floats:
        """Pairwise coupling, generalised to columns of many against many."""
        if self.is_one_vs_rest:
            return normalised(expit(np.maximum(margins, -700)))
        # Price et al.: 1/pₖ = 1 + Σ odds against k, exact for one against one. Others meet each rival often.
        shares = normalised(1 / (1 + self._summed(margins, _ODDS) / self.meetings))
        if np.count_nonzero(self.code) > 2 * self.code.shape[1]:
            _bradley_terry(expit(margins), self.starts, self.entries, shares)
        return shares

    @cached_property
    def meetings(self) -> Floats:
        """How often each class meets a rival, on average."""
        plus, minus = self.code > 0, self.code < 0
        return (plus @ minus.sum(axis=0) + minus @ plus.sum(axis=0)) / (len(self.code) - 1)

    def _summed(self, margins: Floats, kind: int) -> Floats:
        sums = np.empty((len(margins), len(self.code)))
        _sum_costs(margins, kind, self.starts, self.entries, sums)
        return sums


def normalised(shares: Floats) -> Floats:
    """In place. NumPy's own sum is slow along short rows."""
    shares /= (shares @ np.ones(shares.shape[1]))[:, None]
    return shares


@kernel
def _sum_costs(margins: Floats, kind: int, starts: Ints, entries: Ints, sums: Floats) -> None:
    columns = margins.shape[1]
    costs = np.empty(2 * columns)
    plus, minus = costs[:columns], costs[columns:]
    for i in range(len(margins)):
        row = margins[i]
        if kind == _HAMMING:
            for j in range(columns):
                minus[j] = 1.0 if row[j] > 0 else 0.0
                plus[j] = 1.0 - minus[j]
        elif kind == _MARGIN:
            for j in range(columns):
                plus[j], minus[j] = row[j], -row[j]
        elif kind == _EUCLIDEAN:
            for j in range(columns):
                small = exp_of_negative(-abs(row[j]))
                likelihood = (1.0 if row[j] > 0 else small) / (1.0 + small)
                plus[j], minus[j] = 4 * (1 - likelihood) ** 2, 4 * likelihood**2
        elif kind == _LOSS:
            for j in range(columns):
                common = log1p_of_fraction(exp_of_negative(-abs(row[j])))
                plus[j] = common + (0.0 if row[j] > 0 else -row[j])
                minus[j] = common + (row[j] if row[j] > 0 else 0.0)
        else:
            for j in range(columns):
                small = exp_of_negative(-abs(row[j]))
                large = 1.0 / small
                plus[j], minus[j] = small if row[j] > 0 else large, large if row[j] > 0 else small
        for k in range(sums.shape[1]):
            total = 0.0
            for at in range(starts[k], starts[k + 1]):
                total += costs[entries[at]]
            sums[i, k] = total


@kernel
def _bradley_terry(wins: Floats, starts: Ints, entries: Ints, shares: Floats) -> None:
    """Improve `shares` towards those whose outcomes' ratios best match the columns' (Huang, Weng and Lin)."""
    columns = wins.shape[1]
    outcomes, gains, losses = np.empty(2 * columns), np.empty(2 * columns), np.empty(2 * columns)
    for i in range(len(wins)):
        for _ in range(COUPLING_ROUNDS):
            outcomes[:] = 1e-300
            for k in range(shares.shape[1]):
                for at in range(starts[k], starts[k + 1]):
                    outcomes[entries[at]] += shares[i, k]
            for j in range(columns):
                gains[j], gains[columns + j] = wins[i, j] / outcomes[j], (1 - wins[i, j]) / outcomes[columns + j]
                losses[j] = losses[columns + j] = 1 / (outcomes[j] + outcomes[columns + j])
            total = 0.0
            for k in range(shares.shape[1]):
                gain = loss = 1e-300
                for at in range(starts[k], starts[k + 1]):
                    gain, loss = gain + gains[entries[at]], loss + losses[entries[at]]
                shares[i, k] *= gain / loss
                total += shares[i, k]
            for k in range(shares.shape[1]):
                shares[i, k] = max(shares[i, k] / total, 1e-150)
