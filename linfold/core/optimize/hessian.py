"""A problem's Hessian, or as much of it as memory allows, and the Newton step that it gives."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from linfold.core import engine
from linfold.core.design.design_info import MANY_LEVELS, DesignInfo
from linfold.core.linalg.factor import Factor, Hessian
from linfold.core.linalg.tile import Grams, stacked_root, symmetric
from linfold.core.losses.loss import Loss
from linfold.core.optimize.lasso import minimize_with_l1
from linfold.core.optimize.objective import Objective
from linfold.core.summaries.derivatives import HessianStructure
from linfold.core.summaries.triangle import can_take_root
from linfold.core.types import Floats, Mask

WIDEST_HESSIAN = 3000
"""Past this many coefficients, factorising costs more than the passes that it saves."""
SOUND_CONDITION = 1e13
"""Up to here, a Gram matrix keeps enough digits for Newton's method."""
MOST_ROOT_VALUES = 30_000_000
LEAST_SPREAD = 1e-8
"""A column's weighted variance, as a share of its mean square about the centre."""


def choose_structure(design: DesignInfo, loss: Loss, centre: Floats, has_l1: bool) -> HessianStructure:
    """Keep the whole Hessian where it is small, and otherwise its narrow columns and a diagonal."""
    width, outputs, budget = 1 + design.width, loss.outputs, engine.summary_budget()
    if outputs > 1 and outputs * width <= WIDEST_HESSIAN and 4 * (outputs * width) ** 2 <= budget:
        return HessianStructure(design, loss, centre, width, True)
    wide = [1 + int(slots.start) for slots in design.level_slots if slots.stop - slots.start > MANY_LEVELS]
    heads = [width, *wide[::-1], 1 + int(design.level_starts[-1]), 1 + len(design.dense)]
    if not has_l1 and _tail_is_diagonal(design, heads[1]):
        heads = heads[1:]
    affordable = (head for head in heads if head <= WIDEST_HESSIAN and 8 * outputs * width * head <= budget)
    return HessianStructure(design, loss, centre, next(affordable, 0), False)


def _tail_is_diagonal(design: DesignInfo, head: int) -> bool:
    """A row has one level of a column, so that column's own block of the Hessian is diagonal."""
    return bool(design.categorical) and not design.sparse and head == 1 + design.level_starts[-2]


def is_complete(structure: HessianStructure, has_l1: bool) -> bool:
    """Whether the design's curvature is the whole Hessian, in a form that the step can use."""
    whole = structure.head == structure.width or (not has_l1 and _tail_is_diagonal(structure.design, structure.head))
    return whole and (structure.coupled or structure.loss.outputs == 1)


def has_affordable_root(structure: HessianStructure) -> bool:
    values = structure.grams * structure.loss.outputs * structure.width**2
    return structure.head == structure.width and can_take_root(structure.design) and values <= MOST_ROOT_VALUES


def hessian_cost(structure: HessianStructure) -> float:
    """Roughly what measuring the curvature adds to a pass, in gradient passes."""
    if structure.head < structure.width:
        return 0.0  # a diagonal, or the counts of a column of many levels, for which no sample would do
    dense, coded = 1 + len(structure.design.dense), len(structure.design.categorical) + np.sqrt(structure.design.sparse)
    # Nanoseconds a row, as measured on one core; only their ratio matters.
    gram, gradient = dense**2 / 28 + coded * (dense + coded), dense / 2.5 + 4 * coded + 8
    return float(structure.grams * gram / (structure.loss.outputs * gradient))


def suits_single_precision(spreads: Floats) -> bool:
    """Whether the squares of columns with these spreads stay well within its range."""
    return bool(1e-6 < spreads.min() <= spreads.max() < 1e9)


@dataclass(frozen=True, eq=False)
class _SchurFactor:
    """[[A, Bᵀ], [B, D]] with D diagonal, solved through the Schur complement A − BᵀD⁻¹B."""

    factor: Factor
    cross: Floats | None
    """D⁻¹B"""
    inverse_tail: Floats

    @staticmethod
    def of(columns: Floats, tail: Floats, l2: Floats, free: Mask, eliminate: bool) -> _SchurFactor:
        head = columns.shape[1]
        corner = columns[:head].copy()
        corner.flat[:: head + 1] += l2[:head]
        if not len(tail):
            return _SchurFactor(Factor.of_gram(corner, free), None, tail)
        tail = tail + l2[head:]
        inverse_tail = np.divide(1, tail, out=np.zeros(len(tail)), where=free[head:] & (tail > 0))
        if not eliminate:
            return _SchurFactor(Factor.of_gram(corner, free[:head]), None, inverse_tail)
        cross = columns[head:] * inverse_tail[:, None]
        factor = Factor.of_gram(corner - cross.T @ columns[head:], free[:head], corner.diagonal())
        return _SchurFactor(factor, cross, inverse_tail)

    def solve(self, right: Floats) -> Floats:
        if not len(self.inverse_tail):
            return self.factor.solve(right)
        top, rest = right[: self.factor.size], right[self.factor.size :]
        if self.cross is None:
            return np.concatenate([self.factor.solve(top), self.inverse_tail * rest])
        top = self.factor.solve(top - rest @ self.cross)
        return np.concatenate([top, self.inverse_tail * rest - self.cross @ top])


class FactoredHessian:
    """The Hessian of the loss plus the L2 penalty, factorised when first needed."""

    def __init__(self, structure: HessianStructure, objective: Objective, grams: Grams) -> None:
        self.structure, self.objective, has_l1 = structure, objective, objective.has_l1
        self.is_complete = is_complete(structure, has_l1)
        self.eliminates = self.is_complete and structure.head < structure.width
        self.measured = grams
        self.grams = _assemble_softmax(grams, structure, has_l1) if structure.coupled else grams

    @cached_property
    def blocks(self) -> list[_SchurFactor]:
        if self.grams.roots is not None:
            total = self.grams.diagonal[0, :: self.structure.width, None]
            uncentred = (total * np.r_[0, self.structure.centre] ** 2).ravel()
            return [_SchurFactor(self.dense.factor(self.objective.free, uncentred), None, np.empty(0))]
        count = len(self.grams.tail)
        l2, free = self.objective.l2.reshape(count, -1), self.objective.free.reshape(count, -1)
        pieces = zip(self.grams.columns, self.grams.tail, l2, free, strict=True)
        return [_SchurFactor.of(*piece, self.eliminates) for piece in pieces]

    @cached_property
    def dense(self) -> Hessian:
        """Only where the curvature is one dense block."""
        roots = self.grams.roots
        return Hessian(symmetric(self.grams.columns[0]), self.objective.l2, None if roots is None else roots[0])

    @cached_property
    def diagonal(self) -> Floats:
        return self.grams.diagonal.ravel() + self.objective.l2

    @cached_property
    def independent(self) -> Mask:
        """The coefficients that a solve moves: one of each aliased set is left out, and any without curvature."""
        parts = []
        for block in self.blocks:
            head = np.zeros(block.factor.size, bool)
            head[block.factor.order[: block.factor.rank]] = True
            parts += [head, block.inverse_tail > 0]
        return np.concatenate(parts)

    @cached_property
    def rank(self) -> int:
        return sum(block.factor.rank + int(np.count_nonzero(block.inverse_tail)) for block in self.blocks)

    @cached_property
    def condition(self) -> float:
        return max(block.factor.condition if block.factor.is_full_rank else np.inf for block in self.blocks)

    @property
    def is_well_conditioned(self) -> bool:
        """Whether it tells all the terms that have curvature apart, with digits to spare."""
        return self.condition < SOUND_CONDITION

    def on(self, which: Mask) -> FactoredHessian:
        """That of some coefficients alone, without an L1 penalty."""
        objective = replace(self.objective, free=self.objective.free & which, l1=0 * self.objective.l1)
        return FactoredHessian(self.structure, objective, self.measured)

    def deciding(self, theta: Floats, gradient: Floats) -> FactoredHessian:
        """The part on which the optimum depends: under an L1 penalty, the coefficients off zero or nearly so."""
        objective, structure = self.objective, self.structure
        if not objective.has_l1:
            return self
        contending = ((theta != 0) | (np.abs(gradient) >= 0.9999 * objective.l1)).reshape(-1, structure.width)
        contending[:, 1:] &= objective.columns.free(structure.design, bool(objective.free[0]), penalised=False)
        return self.on(contending.ravel())

    def solve(self, right: Floats) -> Floats:
        if len(self.blocks) == 1:
            return self.blocks[0].solve(right)
        pieces = right.reshape(len(self.blocks), -1)
        return np.concatenate([block.solve(piece) for block, piece in zip(self.blocks, pieces, strict=True)])

    @cached_property
    def inverse_diagonal(self) -> Floats:
        """Only where the curvature is one dense block."""
        root = self.blocks[0].factor.inverse_root()
        return np.asarray(np.vecdot(root, root))

    def null_space(self) -> Floats:
        """Only where the curvature is complete."""
        (block,) = self.blocks
        top = block.factor.null_space()
        return top if block.cross is None else np.vstack([top, np.round(-block.cross @ top, 12)])


def _assemble_softmax(pairs: Grams, structure: HessianStructure, has_l1: bool) -> Grams:
    """The Hessian Σ (eₖ − eₗ)(eₖ − eₗ)ᵀ ⊗ Gₖₗ over pairs of classes, made definite.

    Adding one vector to every class changes no probability. The steps never do that, so any curvature
    may stand in those directions; only with an L1 penalty do the slopes' matter.
    """
    classes, width = structure.loss.outputs, structure.width
    hessian = np.zeros((classes, width, classes, width))
    later, earlier = np.tril_indices(classes, -1)
    hessian[later, :, earlier] = hessian[earlier, :, later] = -symmetric(pairs.columns)
    every = np.arange(classes)
    hessian[every, :, every] = -hessian.sum(axis=2)
    slots = np.arange(1 if has_l1 else width)
    common = np.einsum("kjkj->j", hessian)[slots] / classes**2
    hessian[:, slots, :, slots] += common[:, None, None]
    roots = None
    if pairs.roots is not None:
        edges = np.eye(classes)[later] - np.eye(classes)[earlier]
        rows = np.einsum("ek,eij->eikj", edges, pairs.roots).reshape(-1, classes * width)
        roots = stacked_root(rows, np.tile(np.eye(len(slots), width) * np.sqrt(common)[:, None], classes))[None]
    return Grams(hessian.reshape(1, classes * width, -1), np.zeros((1, 0)), roots)


def centring_error(structure: HessianStructure, objective: Objective, grams: Grams) -> Floats | None:
    """The weighted mean of each centred column, where it swamps a dense one's spread. None if it nowhere does.

    Rows with a huge value, such as a code for "missing", drag a column's mean far from the others. Once they are
    predicted for certain, the centred column looks constant in the rest, and would be taken as aliased.
    """
    if not (structure.head and objective.free[0]):
        return None
    dense = slice(1, 1 + len(structure.design.dense))
    first, diagonal = grams.columns[:, :, 0].sum(axis=0), grams.columns.diagonal(axis1=1, axis2=2).sum(axis=0)
    if not 0 < first[0] < np.inf:
        return None
    is_off = objective.free[dense] & ((first[dense] / np.sqrt(first[0])) ** 2 > (1 - LEAST_SPREAD) * diagonal[dense])
    if not is_off.any():
        return None
    return np.pad(first[dense] / first[0] * is_off, (0, structure.design.width - len(is_off)))


class Step(NamedTuple):
    """The full step from a point."""

    direction: Floats
    target: Floats
    decrement: float
    """The decrease that the step's slope promises: gᵀH⁻¹g."""
    error_scale: Floats
    size: float
    """The largest move, relative to `error_scale`."""
    is_solved: bool = True
    """False if its target fails the optimality conditions of the quadratic model."""

    @staticmethod
    def to(target: Floats, theta: Floats, gradient: Floats, objective: Objective, direction: Floats) -> Step:
        decrement, error_scale = -objective.slope(theta, gradient, target), objective.error_scale(target)
        return Step(direction, target, decrement, error_scale, float((np.abs(direction) / error_scale).max()))

    def distance_from(self, theta: Floats) -> float:
        """Of its target, relative to `error_scale`."""
        return float((np.abs(self.target - theta) / self.error_scale).max())


def newton_step(theta: Floats, gradient: Floats, hessian: FactoredHessian) -> Step:
    """To the minimum of the quadratic model plus the L1 penalty. The curvature must be complete."""
    objective = hessian.objective
    if not objective.has_l1:
        direction = -hessian.solve(gradient)
        step = Step.to(theta + direction, theta, gradient, objective, direction)
        return step._replace(decrement=-float(gradient @ direction))  # even where θ is too coarse to take it
    target, is_solved = minimize_with_l1(hessian.dense, gradient, objective.l1, objective.free, theta)
    target = objective.balanced(target)
    return Step.to(target, theta, gradient, objective, target - theta)._replace(is_solved=is_solved)


@dataclass
class HessianEstimate:
    """The Hessian that `QuasiNewton` is using, and how far it can be trusted."""

    hessian: FactoredHessian
    measured_at: Floats
    share: float = 1.0
    """Of the rows, that it was measured on."""
    is_fresh: bool = True
    """It was computed at the present point."""
    decrements: list[float] = field(default_factory=list)
    """Of the steps taken with it."""
