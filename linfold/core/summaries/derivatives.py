"""The loss, gradient and Hessian of many problems, from one pass."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array, hstack

from linfold.core.block import Block
from linfold.core.data.problems import Problems, alike, drawn_weights
from linfold.core.design.design_info import DesignInfo
from linfold.core.jit import kernel
from linfold.core.linalg.loops import sort_by_group
from linfold.core.linalg.tile import MOST_TILE_ROWS, Grams, tiles
from linfold.core.losses.logistic import Softmax
from linfold.core.losses.loss import Loss, RowDerivatives
from linfold.core.types import Array, Floats, Ints

NEGLIGIBLE_CURVATURE = 1e-20
"""Floors single-precision weights, whose products would otherwise be subnormal and slow."""
_ONES = np.ones(MOST_TILE_ROWS)


class HessianPrecision(IntEnum):
    """Whether a pass should compute a problem's Hessian, and in which floating-point precision."""

    NONE = 0
    SINGLE = 1
    """Twice as fast, and enough to choose a step where the Hessian is well conditioned."""
    DOUBLE = 2


@dataclass(frozen=True, eq=False)
class HessianStructure:
    """The coordinates of a fit: [1 | columns − centre], once for each output of the loss."""

    design: DesignInfo
    loss: Loss
    centre: Floats
    head: int
    """How many leading columns of the curvature are kept whole."""
    coupled: bool
    """Keep the curvature between a softmax's outputs, not just within each."""
    needs_centring: bool = True
    """Some column's mean is so far beyond its spread that products with it would lose digits."""
    signed: bool = False
    """The loss is not convex: keep the positive and the negative curvature as a Gram matrix each."""
    with_roots: bool = False
    """Also take the curvature's square root, by TSQR."""
    saturation: float = 0.0
    """Leave out of the derivatives the rows that are predicted so well that theirs are below this."""
    taken_from: tuple[DesignInfo, Ints] | None = None
    """Where the design has only some of the blocks' columns: their design info, and which of its slots."""
    hessian_places: Ints | None = None
    """Where the Hessian leaves out some levels: the place in it of each coefficient, or −1. It is `head` wide."""

    def zero_grams(self, count: int) -> Grams:
        return Grams.zeros(count, self.width if self.hessian_places is None else self.head, self.head, self.with_roots)

    @property
    def width(self) -> int:
        return 1 + self.design.width

    @property
    def grams(self) -> int:
        """Weighted Gram matrices per problem."""
        outputs = self.loss.outputs
        return outputs * (outputs - 1) // 2 if self.coupled else outputs * (1 + self.signed)

    def raw(self, theta: Floats) -> Floats:
        """(outputs, width) coefficients of the columns as they are."""
        coef = theta.reshape(-1, self.width).copy()
        coef[:, 0] -= coef[:, 1:] @ self.centre
        return coef

    def centred(self, coef: Floats) -> Floats:
        theta = coef.copy()
        theta[:, 0] += coef[:, 1:] @ self.centre
        return theta.ravel()


@dataclass(frozen=True, eq=False)
class Derivatives:
    loss: Floats
    """(problems,)"""
    gradient: Floats
    """(problems, outputs, width)"""
    hessian: Grams
    """`HessianStructure.grams` matrices for each problem that asked, in turn."""

    def __add__(self, other: Derivatives) -> Derivatives:
        with np.errstate(over="ignore", invalid="ignore"):  # the line search rejects such points
            hessian = self.hessian + other.hessian
            return Derivatives(self.loss + other.loss, self.gradient + other.gradient, hessian)


@dataclass(frozen=True, eq=False)
class _ProblemGroup:
    """The problems that a set of cells takes part in. A row is evaluated for those alone."""

    problems: Ints
    weights: Floats
    """(this group's cells, its problems)"""
    outcomes: Floats
    targets: Ints
    draws: Ints


class _Point(NamedTuple):
    """Where a group's problems are evaluated."""

    coef: Floats
    """(width, problems × outputs)"""
    requests: Sequence[tuple[HessianPrecision, Ints, Ints]]
    """For each precision: which of these problems ask for it, and where their Gram matrices go."""


class Differentiator:
    """Works out which rows each problem takes, once for any number of passes."""

    def __init__(self, structure: HessianStructure, problems: Problems) -> None:
        self.structure, self.count = structure, len(problems)
        members, by_cell = problems.by_draw(), problems.by_cell
        self.draws, draw_of = list(members), np.zeros(len(problems), np.int64)
        for number, indices in enumerate(members.values()):
            draw_of[indices] = number
        self.group_of_cell, cell_groups = alike(by_cell > 0)
        self.place_of_cell = np.zeros(len(self.group_of_cell), np.int64)
        self.groups = []
        for cells in cell_groups:
            self.place_of_cell[cells] = np.arange(len(cells))
            (some,) = by_cell[cells[0]].nonzero()
            outcomes = problems.outcomes[some, cells[:, None] % structure.design.strata].astype(np.float64, order="C")
            weights = np.ascontiguousarray(by_cell[cells[:, None], some])
            self.groups.append(_ProblemGroup(some, weights, outcomes, problems.targets[some], draw_of[some]))

    def at(self, thetas: Floats, precisions: Array) -> Callable[[Block], Derivatives]:
        """What summarises a block at one of `thetas` for each problem."""
        structure, points = self.structure, []
        asking = precisions.nonzero()[0]
        places = np.zeros((self.count, structure.grams), np.int64)
        places[asking] = np.arange(len(asking) * structure.grams).reshape(len(asking), structure.grams)
        for group in self.groups:
            asked = precisions[group.problems]
            which = [(HessianPrecision(kind), (asked == kind).nonzero()[0]) for kind in sorted({*asked.tolist()} - {0})]
            requests = [(precision, some, places[group.problems[some]].ravel()) for precision, some in which]
            points.append(_Point(thetas[group.problems].reshape(-1, structure.width).T.copy(), requests))
        return partial(self._summarize, points, len(asking))

    def _summarize(self, points: list[_Point], asking: int, block: Block) -> Derivatives:
        structure = self.structure
        if structure.taken_from is not None:
            block = _some_columns(block, *structure.taken_from)
        gradient = np.zeros((self.count, structure.loss.outputs, structure.width))
        total = Derivatives(np.zeros(self.count), gradient, structure.zero_grams(asking * structure.grams))
        cells = block.cells(structure.design.strata)
        drawn = [drawn_weights(block, cells, draw) for draw in self.draws]
        row_weights = None
        if any(weights is not None for weights in drawn):
            row_weights = np.column_stack([np.ones(len(block)) if w is None else w for w in drawn])
        order, starts = sort_by_group(cells, self.group_of_cell, len(self.groups))
        for group, point, (start, end) in zip(self.groups, points, pairwise(starts.tolist()), strict=True):
            rows = order[start:end]
            if row_weights is not None:
                rows = rows[row_weights[rows].any(axis=1)]
            if len(rows):
                with np.errstate(over="ignore", invalid="ignore"):  # the line search rejects such points
                    self._add(block, cells, rows, row_weights, group, point, total)
        return total

    def _add(
        self,
        block: Block,
        cells: Ints,
        rows: Ints,
        drawn: Floats | None,
        group: _ProblemGroup,
        point: _Point,
        total: Derivatives,
    ) -> None:
        structure, loss, count = self.structure, self.structure.loss, len(group.problems)
        total_loss, gradient = np.zeros(count), np.zeros(point.coef.shape)
        # A wide Hessian is costly to copy, so a group that has all of it adds to it in place.
        is_whole = len(point.requests) == 1 and len(point.requests[0][2]) == len(total.hessian.tail)
        grams = [total.hessian] if is_whole else [structure.zero_grams(len(at)) for *_, at in point.requests]
        widest = max([3 * count * loss.outputs, *(len(gram.tail) // 4 for gram in grams)])
        # Without curvature to form, and where centring would save no digits, the rows are used as they lie.
        plain = not grams and not structure.needs_centring
        lead, shifts, coef = (0, None, point.coef[1:]) if plain else (1, structure.centre[None], point.coef)
        intercepts = point.coef[0] - structure.centre @ point.coef[1:] if plain else 0
        for tile in tiles(block, structure.design, rows, lead, shifts, outputs=widest):
            if not plain:
                tile.dense[:, 0] = 1
            predictor = tile.times(coef)
            if plain:
                predictor += intercepts
            if block.offset is not None:
                predictor += tile.pick(block.offset)[:, None]
            target, weight = np.empty((2, len(predictor), count))
            _look_up(tile.pick(cells), self.place_of_cell, group.outcomes, group.weights, target, weight)
            if drawn is not None:
                weight *= tile.pick(drawn).take(group.draws, axis=1)
            if block.target is not None:
                target = tile.pick(block.target)
                target = target if target.shape[1] == count == 1 else target.take(group.targets, axis=1)
            derivatives = loss.derivatives(predictor, target, weight)
            if structure.saturation:
                _drop_saturated(derivatives, predictor, target, structure.saturation * weight, loss)
            total_loss += _ONES[: len(weight)] @ derivatives.loss
            tile.add_transposed_times(derivatives.gradient, gradient[1 - lead :])
            if plain:
                gradient[0] += _ONES[: len(weight)] @ derivatives.gradient
            if grams and structure.hessian_places is not None:
                tile = tile.among(structure.hessian_places)
            for (precision, asking, _), into in zip(point.requests, grams, strict=True):
                if structure.coupled and isinstance(loss, Softmax):
                    weights = loss.couplings(_of(predictor, asking, count), _of(weight, asking, count))
                else:
                    weights = _of(derivatives.hessian, asking, count)
                if structure.signed:
                    weights = np.maximum(weights[..., None] * [1, -1], 0).reshape(len(weights), -1)
                if precision is HessianPrecision.SINGLE:
                    tile.add_grams(weights * (weights >= NEGLIGIBLE_CURVATURE), into, np.float32)
                else:
                    tile.add_grams(weights, into)
        if plain:
            gradient[1:] -= np.outer(structure.centre, gradient[0])
        total.loss[group.problems] += total_loss
        total.gradient[group.problems] += gradient.T.reshape(count, loss.outputs, -1)
        for (_, _, where), gram in () if is_whole else zip(point.requests, grams, strict=True):
            total.hessian.add_at(where, gram)


def _some_columns(block: Block, design: DesignInfo, slots: Ints) -> Block:
    """With the chosen levels as sparse columns."""
    dense, parts = len(design.dense), [] if block.sparse is None else [block.sparse]
    if block.codes is not None:
        indices, starts = block.codes + design.level_starts[:-1] - dense, np.arange(len(block) + 1)
        entries = np.ones(indices.size), indices.ravel(), starts * indices.shape[1]
        parts.insert(0, csr_array(entries, (len(block), design.level_starts[-1] - dense)))
    sparse = hstack(parts, "csr")[:, slots[slots >= dense] - dense].sorted_indices() if any(slots >= dense) else None
    return replace(block, dense=block.dense.take(slots[slots < dense], axis=1), codes=None, sparse=sparse)


def _drop_saturated(
    derivatives: RowDerivatives, probabilities: Floats, target: Floats, least: Floats, loss: Loss
) -> None:
    """Only a target at an end of its range can be approached without ever being reached."""
    least = least.repeat(loss.outputs, axis=1)
    is_saturated = (np.abs(derivatives.gradient) < least) & (np.abs(derivatives.hessian) < least)
    if isinstance(loss, Softmax):
        probabilities[is_saturated] = 0
    else:
        is_saturated &= (target <= 0) | (target >= 1)
    derivatives.gradient[is_saturated] = derivatives.hessian[is_saturated] = 0


@kernel
def _look_up(
    cells: Ints, place_of_cell: Ints, outcomes: Floats, weights: Floats, target: Floats, weight: Floats
) -> None:
    if target.shape[1] == 1:
        for i in range(len(cells)):
            place = np.uint64(place_of_cell[np.uint32(cells[i])])
            target[i, 0], weight[i, 0] = outcomes[place, 0], weights[place, 0]
        return
    for i in range(len(cells)):
        place = place_of_cell[cells[i]]
        for j in range(target.shape[1]):
            target[i, j], weight[i, j] = outcomes[place, j], weights[place, j]


def _of(values: Floats, problems: Ints, count: int) -> Floats:
    """The columns that belong to some of `count` problems."""
    if len(problems) == count:
        return values
    return values.reshape(len(values), count, -1).take(problems, axis=1).reshape(len(values), -1)
