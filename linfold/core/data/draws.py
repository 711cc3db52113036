"""Random under- and over-sampling as integer weights, which copy nothing."""

from dataclasses import dataclass

import numpy as np

from linfold.core.jit import kernel
from linfold.core.random import Keys, key_of, mix, one_per_window, uniform
from linfold.core.types import Floats, Ints


@dataclass(frozen=True, eq=False)
class Draw:
    """Takes exactly `quotas` rows from the `counts` in each (part, class) cell.

    Every row is taken `quota // count` times, and a random `quota % count` of them once more.
    """

    counts: Ints
    quotas: Ints
    seed: int
    member: int = 0

    @property
    def shares(self) -> Floats:
        """The mean multiplicity in each cell."""
        return self.quotas / np.maximum(self.counts, 1)

    def multiplicity(self, cells: Ints, ordinal: Ints) -> Ints:
        """How often each row is taken, given its cell and its position in that cell."""
        return _times_taken(cells, ordinal, *self._by_cell())

    def copies_taken(self, cells: Ints, copies: Ints) -> Ints:
        """The sum of `multiplicity` over each of the (n, 2) ranges of positions, however long they are."""
        return _taken_between(cells, copies, *self._by_cell())

    def _by_cell(self) -> tuple[Keys, Ints]:
        counts = np.maximum(self.counts.ravel(), 1)
        whole, extra = np.divmod(self.quotas.ravel(), counts)
        keys = mix(key_of("draw", self.seed, self.member), np.arange(len(counts)))
        # Windows differ in length by a row; turning them by a random amount evens out every row's chance.
        turn = (uniform(~keys, counts) * counts).astype(np.int64)
        return keys, np.column_stack([counts, whole, extra, turn])


@kernel
def _times_taken(cells: Ints, ordinal: Ints, keys: Keys, by_cell: Ints) -> Ints:
    times = np.empty(len(cells), np.int64)
    for row, cell in enumerate(cells):
        count, times[row], extra, turn = by_cell[cell, 0], by_cell[cell, 1], by_cell[cell, 2], by_cell[cell, 3]
        if extra:
            turned = ordinal[row] + turn
            times[row] += one_per_window(keys[cell], turned - count * (turned >= count), extra, count)[0]
    return times


@kernel
def _taken_between(cells: Ints, copies: Ints, keys: Keys, by_cell: Ints) -> Ints:
    times = np.zeros(len(cells), np.int64)
    for row, cell in enumerate(cells):
        count, whole, extra, turn = by_cell[cell, 0], by_cell[cell, 1], by_cell[cell, 2], by_cell[cell, 3]
        for end in range(2):
            laps, turned = divmod(copies[row, end] + turn, count)
            earlier = whole * copies[row, end] + extra * laps + one_per_window(keys[cell], turned, extra, count)[1]
            times[row] += earlier if end else -earlier
    return times
