"""The table of fits that share a pass."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from linfold.core.block import Block, copies_of
from linfold.core.data.draws import Draw
from linfold.core.data.rows import Rows
from linfold.core.types import Array, Floats, Ints, Mask


@dataclass(frozen=True, eq=False)
class Problems:
    """One entry per code column, fold, penalty and ensemble member.

    All four only change which rows count, how much, and with which outcome, so solvers need not tell them apart.
    """

    weights: Floats
    """(problems, parts, classes): the factor on each cell's rows; 0 leaves them out."""
    outcomes: Ints
    """(problems, classes): each class's binary target in the problem, or for a softmax its index."""
    targets: Ints
    """(problems,): the column of a numeric or multi-label target."""
    draws: Array
    """(problems,): a `Draw` that further weights each row, or None."""

    @staticmethod
    def single(weights: Floats, outcomes: Ints | None = None, draw: Draw | None = None) -> Problems:
        outcomes = np.zeros(weights.shape[1], np.int32) if outcomes is None else outcomes
        return Problems(weights[None], outcomes[None], np.zeros(1, np.int64), np.array([draw]))

    @staticmethod
    def join(tables: Sequence[Problems]) -> Problems:
        columns = zip(*((t.weights, t.outcomes, t.targets, t.draws) for t in tables), strict=True)
        return Problems(*map(np.concatenate, columns))

    def __len__(self) -> int:
        return len(self.weights)

    def __getitem__(self, which: slice | Array | list[int]) -> Problems:
        which = np.array(which, np.int64) if isinstance(which, list) else which
        return Problems(self.weights[which], self.outcomes[which], self.targets[which], self.draws[which])

    @property
    def by_cell(self) -> Floats:
        """(cells, problems) weights."""
        return self.weights.reshape(len(self), -1).T

    @property
    def used(self) -> Mask:
        """The (parts, classes) cells that any of them takes rows from."""
        return np.asarray(self.weights.any(axis=0))

    @property
    def has_draws(self) -> bool:
        return any(draw is not None for draw in self.draws)

    def by_draw(self) -> dict[Draw | None, list[int]]:
        members: dict[Draw | None, list[int]] = {}
        for index, draw in enumerate(self.draws):
            members.setdefault(draw, []).append(index)
        return members

    def sizes(self, rows: Rows) -> Ints:
        """How many of the rows each problem takes."""
        return np.einsum("pfc,fc->p", self.weights > 0, rows.counts)  # type: ignore[no-any-return]

    def within(self, rows: Rows) -> Rows:
        """The partitions that matter to these problems, numbered if a draw needs that."""
        return (rows.numbered() if self.has_draws else rows).holding(self.used)

    def row_weights(self, index: int, block: Block) -> Floats:
        cells = block.cells(self.weights.shape[2])
        weights = self.weights[index].ravel()[cells]
        drawn = drawn_weights(block, cells, self.draws[index])
        return weights if drawn is None else weights * drawn  # type: ignore[no-any-return]


def drawn_weights(block: Block, cells: Ints, draw: Draw | None) -> Floats | None:
    """The rows' own weights, or those of their copies in `draw`; None stands for all ones."""
    if draw is None:
        return block.weight
    if block.weight is None:
        assert block.ordinal is not None
        return draw.multiplicity(cells, block.ordinal).astype(np.float64)
    assert block.copies is not None
    return draw.copies_taken(cells, block.copies) * (block.weight / copies_of(block))


def alike(patterns: Array) -> tuple[Ints, list[Ints]]:
    """Group the equal rows of `patterns`: each row's group, or −1 where it is all zero, and each group's rows."""
    groups: dict[bytes, list[int]] = {}
    for index in np.flatnonzero(patterns.any(axis=1)).tolist():
        groups.setdefault(patterns[index].tobytes(), []).append(index)
    group_of = np.full(len(patterns), -1, np.int64)
    for group, members in enumerate(groups.values()):
        group_of[members] = group
    return group_of, [np.array(members) for members in groups.values()]
